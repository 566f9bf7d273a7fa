import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from latentcache.errors import MissingError
from latentcache.storage import open_storage


def refuse_links(*_):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize("link", [os.link, refuse_links])
def test_one_creator_wins_with_or_without_hard_links(tmp_path, monkeypatch, link):
    monkeypatch.setattr(os, "link", link)
    storage = open_storage(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: storage.create("a/b", b"%d" % number), range(8)))
    assert sum(won) == 1
    assert storage.read("a/b", 0, 2**50) == b"%d" % won.index(True)
    assert os.listdir(tmp_path / "a") == ["b"]


@pytest.mark.parametrize("scheme", ["file", "local"])
def test_buffers_are_filled_as_far_as_the_file_goes(tmp_path, scheme):
    (tmp_path / "a").write_bytes(b"0123456789")
    storage, buffer = open_storage(f"{scheme}://{tmp_path}"), memoryview(bytearray(b"." * 9))
    assert list(storage.read_into("a", [(2, buffer[:3]), (8, buffer[3:7]), (20, buffer[7:])])) == [3, 2, 0]
    assert buffer == b"23489...."
    with pytest.raises(MissingError):
        list(storage.read_into("nothing", [(0, buffer)]))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(MissingError, match="nothing"):
        open_storage(tmp_path).read("nothing", 0, 1)


def test_bytes_that_mean_something_in_text_mode_are_kept(tmp_path):
    """Windows cuts a last Ctrl-Z from a file that is opened as text for reading and writing."""
    storage, data = open_storage(tmp_path), b"a\r\nb\n\x1a"
    storage.write("written", data)
    storage.create("created", data)
    assert storage.read("written", 0, 99) == storage.read("created", 0, 99) == data
