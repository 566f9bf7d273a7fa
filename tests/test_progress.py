import re
import time

import pytest

from latentcache.progress import byte_progress, progress_bar


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr("latentcache.progress.LINE_SECONDS", 0.01)


def test_a_log_gets_whole_lines_with_the_time_left(hasty, capsys):
    with progress_bar("Encoding", 8, "images", shown=True) as bar:
        time.sleep(0.02)
        bar.update(2)
        assert re.fullmatch(r"Encoding: 2 of 8 images \(25%\) in 00:\d\d, .*, 00:\d\d left\n", capsys.readouterr().err)
        bar.update(6)
    rest = capsys.readouterr().err
    assert rest.splitlines()[-1].startswith("Encoding: 8 of 8 images (100%)") and "\r" not in rest


def test_so_it_does_of_bytes(hasty, capsys):
    with byte_progress("Copying") as show:
        time.sleep(0.02)
        show(1_000_000, 4_000_000)
    assert re.match(r"Copying: 1.00M of 4.00M B \(25%\) in .* left\n", capsys.readouterr().err)


@pytest.mark.parametrize("shown", [True, False])
def test_short_or_hidden_work_leaves_nothing_in_a_log(request, capsys, shown):
    if not shown:
        request.getfixturevalue("hasty")
    with progress_bar("Encoding", 8, "images", shown) as bar:
        time.sleep(0.02)
        bar.update(8)
    assert capsys.readouterr().err == ""
