import shutil

import pytest
from typer.testing import CliRunner

from latentcache.cli import app
from tests.support import unavailable


@pytest.fixture
def cli():
    """Run a command in this process, and give its standard output. Errors are raised."""

    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or unavailable("chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def report(cli, tmp_path):
    def write(*arguments):
        cli("report", *arguments, "--out", tmp_path / "report.html")
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    return write
