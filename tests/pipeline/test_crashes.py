import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import latentcache as lc
from latentcache.storage import LocalStorage
from latentcache.storage.base import disk_errors
from tests.awkward import Awkward
from tests.caches import SMALL, SMALL_FLAGS, assert_fresh, assert_same, by_path, contents, encode, faults, fresh, gc
from tests.support import ROOT, make_folder, not_on_windows, picture, run

STORAGE_CALLS = ["read", "exists", "entries", "write", "create", "staging_path", "commit", "delete"]


@pytest.mark.parametrize("fault", ["once", "from then on", "after taking effect"])
def test_a_fault_at_every_storage_call_of_an_update(tmp_path, monkeypatch, fault):
    source, base = make_folder(tmp_path / "photos", 4, sizes=[(64, 64), (96, 64)]), tmp_path / "base"
    encode(source, base)
    before = contents(base)
    make_folder(source, 1, sizes=[(64, 64)], first=20)
    (source / "001.txt").write_text("edited")
    after = fresh(source)

    def faulty(method, calls, at):
        def call(storage, *arguments):
            number = next(calls)
            if number == at or (number > at and fault == "from then on"):
                if fault == "after taking effect":
                    method(storage, *arguments)
                with disk_errors("write", storage.root):
                    raise OSError(errno.ENOSPC, "No space left on device")
            return method(storage, *arguments)

        return call

    for at in itertools.count():
        cache, calls = shutil.copytree(base, tmp_path / f"cache{at}"), itertools.count()
        with monkeypatch.context() as patch:
            for name in STORAGE_CALLS:
                patch.setattr(LocalStorage, name, faulty(getattr(LocalStorage, name), calls, at))
            try:
                encode(source, cache)
            except lc.LatentCacheError as error:
                assert "No space left" in str(error)
        assert_same(contents(cache), before if lc.open(cache).snapshot.number == 1 else after)
        encode(source, cache)
        assert_same(contents(cache), after)
        assert faults(cache) == []
        if next(calls) <= at:
            break
    assert at > 40


def start_slow_run(tmp_path, prelude="", popen=None, **options):
    source = Awkward(make_folder(tmp_path / "photos", 60), tmp_path / "notes", delay=0.05)
    program = f"""
{prelude}
import latentcache as lc
from tests.awkward import Awkward
source = Awkward({str(source.folder)!r}, {str(source.notes)!r}, delay=0.05)
lc.encode(source, {str(tmp_path / "cache")!r}, threads=1, batch_size=1, **{SMALL | options!r})
"""
    process = subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, **popen or {"stderr": subprocess.DEVNULL})
    while source.reads() < 30:
        assert process.poll() is None
        time.sleep(0.01)
    return source, process


def assert_work_is_kept(source, cache, through_vae, in_flight):
    with pytest.raises(lc.LatentCacheError, match="no finished snapshot"):
        lc.open(cache)
    gc(cache)
    encode(source.folder, cache)
    assert 0 < through_vae() <= 60 - source.reads() + in_flight
    assert_fresh(source.folder, cache)
    assert len(list(cache.glob("shards/*/*.idx"))) == 3


@pytest.mark.parametrize(
    ("name", "options"),
    [("SIGINT", {}), ("SIGTERM", {}), ("SIGTERM", {"executor": "processes"}), ("SIGHUP", {})],
    ids=["ctrl-c", "sigterm", "sigterm with workers", "sighup"],
)
def test_a_stopped_run_keeps_its_work(tmp_path, through_vae, heeded_signals, name, options):
    source, process = start_slow_run(tmp_path, **options)
    process.send_signal(signal.Signals[name])
    assert process.wait(60) != 0
    assert_work_is_kept(source, tmp_path / "cache", through_vae, in_flight=5)


def test_a_killed_run_keeps_its_work(tmp_path, through_vae):
    source, process = start_slow_run(tmp_path, checkpoint_seconds=0.1)
    process.kill()
    assert process.wait(60) != 0
    assert_work_is_kept(source, tmp_path / "cache", through_vae, in_flight=15)


def test_closing_the_terminal_stops_a_run_with_workers_and_keeps_its_work(tmp_path, through_vae, heeded_signals):
    terminal, its_end = os.openpty()
    attached = {"stdin": its_end, "stderr": its_end, "start_new_session": True}
    take_terminal = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)"
    source, process = start_slow_run(tmp_path, take_terminal, attached, executor="processes")
    os.close(terminal), os.close(its_end)
    os.killpg(process.pid, signal.SIGHUP)  # as the shell would
    assert process.wait(60) not in (0, -signal.SIGHUP)
    encode(source.folder, tmp_path / "cache")
    assert 0 < through_vae() <= 60 - source.reads() + 5


@not_on_windows("has no SIGHUP")
def test_nohup_is_respected(tmp_path):
    source = make_folder(tmp_path / "photos", 2)
    hanging_up = Meddling(source, tmp_path / "notes", lambda: os.kill(os.getpid(), signal.SIGHUP))
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert encode(hanging_up, tmp_path / "cache").published
    finally:
        signal.signal(signal.SIGHUP, usual)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("moment", ["import", "os.scandir"])
def test_a_signal_before_the_scan_is_a_ctrl_c(tmp_path, heeded_signals, name, moment):
    source = make_folder(tmp_path / "photos", 1)
    program = f"""
import os, signal, sys
from latentcache.cli import main
def watch(event, arguments):
    if event == {moment!r} and str(arguments[0]).rstrip("/") in ("latentcache.pipeline", {str(source)!r}):
        os.kill(os.getpid(), signal.{name})
sys.addaudithook(watch)
main()
"""
    command = [sys.executable, "-c", program, "encode", source, tmp_path / "cache", *SMALL_FLAGS]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 130 and "Stopped." in result.stderr and "Traceback" not in result.stderr


@not_on_windows("has no limit on the size of a process's files")
def test_a_full_disk_is_one_clear_line_and_harms_nothing(tmp_path):
    import resource

    source, cache = make_folder(tmp_path / "photos", 3), tmp_path / "cache"
    encode(source, cache)
    make_folder(source, 30, first=10)
    limit = resource.RLIMIT_FSIZE, (30_000, 30_000)
    result = run("encode", source, cache, *SMALL_FLAGS, preexec_fn=lambda: resource.setrlimit(*limit))
    assert result.returncode == 1 and "Free some space" in result.stderr and "Traceback" not in result.stderr
    assert len(contents(cache)) == 3 and not list(cache.rglob("*.part"))
    encode(source, cache)
    assert_fresh(source, cache)


class Meddling(Awkward):
    """Does something between the scan and the encoding."""

    def __init__(self, folder, notes, action):
        super().__init__(folder, notes)
        self.actions = [action]

    def read(self, unit, names=None):
        if names and self.actions:
            self.actions.pop()()
        return super().read(unit, names)


def test_a_file_that_changes_after_the_scan_is_not_stored_as_the_old_one(tmp_path):
    folder, cache = make_folder(tmp_path / "photos", 3), tmp_path / "cache"
    original = (folder / "000.png").read_bytes()
    source = Meddling(folder, tmp_path / "notes", lambda: picture(96, 64, 77).save(folder / "000.png"))
    [skip] = encode(source, cache, threads=1).skipped
    assert skip.path == "000.png" and "changed" in skip.reason
    (folder / "000.png").write_bytes(original)
    assert encode(folder, cache).encoded == 1
    assert_fresh(folder, cache)


def test_of_two_writers_the_loser_is_told_and_keeps_its_work(tmp_path):
    folder, cache = make_folder(tmp_path / "photos", 6), tmp_path / "cache"
    rival = make_folder(tmp_path / "rival", 4)
    with pytest.raises(lc.LatentCacheError, match="Another writer"):
        encode(Meddling(folder, tmp_path / "notes", lambda: encode(rival, cache)), cache, threads=1)
    assert len(by_path(cache)) == 4 and faults(cache) == []
    assert encode(folder, cache).encoded == 0
    assert_fresh(folder, cache)
