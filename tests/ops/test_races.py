"""A command that another writer and `gc` overtake, at any moment, reports no damage and leaves none."""

import shutil
import threading
from itertools import count

import pyarrow as pa
import pytest

import latentcache as lc
from latentcache.storage import LocalStorage
from tests.caches import encode, faults, files, gc
from tests.support import make_folder, picture

SCORES = pa.table({"path": ["000.png", "001.png"], "score": [1, 2]})
COMMANDS = {
    "encode": lambda source, cache: encode(source, cache, threads=1),
    "add-table": lambda _, cache: lc.add_table(cache, SCORES.rename_columns(["path", "rank"])),
    "drop": lambda _, cache: lc.drop(cache, "score"),
    "verify": lambda _, cache: faults(cache),
}


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    """A source; its cache, which is out of date; and that cache after another writer's update and `gc`."""
    folder = tmp_path_factory.mktemp("race")
    source = make_folder(folder / "photos", 2, sizes=[(64, 64)])
    encode(source, folder / "before")
    lc.add_table(folder / "before", SCORES.append_column("other", [[3, 4]]))
    gc(folder / "before")
    picture(64, 64, 9).save(source / "001.png")
    encode(source, shutil.copytree(folder / "before", folder / "after"))
    gc(folder / "after")
    return source, folder / "before", folder / "after"


@pytest.mark.parametrize("command", COMMANDS)
def test_being_overtaken_before_any_read(command, states, tmp_path, monkeypatch, caplog):
    (source, before, after), read, lock, said = states, LocalStorage.read, threading.Lock(), set()
    for moment in count():
        cache, reads = shutil.copytree(before, tmp_path / str(moment)), count()

        def overtaken(self, *arguments, cache=cache, reads=reads, moment=moment):
            with lock:
                if next(reads) == moment:
                    shutil.copytree(after, cache, dirs_exist_ok=True)
                    for name in files(before).keys() - files(after).keys():
                        (cache / name).unlink(missing_ok=True)
            return read(self, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(LocalStorage, "read", overtaken)
            try:
                result = COMMANDS[command](source, cache)
                assert command != "verify" or result == []
            except lc.LatentCacheError as error:
                said.add(str(error).replace(str(cache), "CACHE"))
        assert faults(cache) == []
        if next(reads) <= moment:
            break
    assert moment > 5 and "damaged" not in caplog.text
    assert [text for text in said if "Another writer published" not in text] == []


def test_the_index_of_a_piece_that_the_winner_deleted_is_no_fault(states, tmp_path):
    _, before, after = states
    cache = shutil.copytree(after, tmp_path / "cache")
    [index] = before.glob("shards/*/*.idx")
    shutil.copy(index, late := cache / index.relative_to(before))
    assert faults(cache) == []
    gc(cache)
    assert not late.exists()
