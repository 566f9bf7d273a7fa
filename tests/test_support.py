import pytest

from tests.support import shared


def test_ci_fails_without_the_shared_files(monkeypatch):
    for value, outcome in (("true", pytest.fail.Exception), ("", pytest.skip.Exception)):
        monkeypatch.setenv("CI", value)
        with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as caught:
            shared("absent")
        assert caught.type is outcome
