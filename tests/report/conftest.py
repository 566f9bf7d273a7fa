import pytest
from typer.testing import CliRunner

from latentcache.cli import app


@pytest.fixture
def cli():
    """Run a command in this process, and give its standard output. Errors are raised."""

    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run
