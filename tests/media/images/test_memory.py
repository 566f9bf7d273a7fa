"""Large inputs take bounded memory."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import latentcache as lc
from latentcache.media.images.decoding import MemoryBudget
from latentcache.pipeline import crops, image_pass, measuring
from latentcache.sources import sidecars
from latentcache.sources.tables import columns
from latentcache.storage import inputs
from tests.caches import assert_same, by_path, contents, encode, fresh
from tests.sources.datasets import encoded
from tests.support import ROOT, make_folder


def test_threads_never_hold_more_than_the_budget_and_all_get_their_turn():
    budget, held, peaks, lock = MemoryBudget(100), [], [], threading.Lock()

    def work(amount):
        with budget.holding(amount):
            with lock:
                held.append(amount)
                peaks.append(list(held))
            time.sleep(0.001)
            with lock:
                held.remove(amount)
            if amount % 7 == 0:
                raise ValueError

    with ThreadPoolExecutor(8) as pool:
        for amount in np.random.default_rng(0).integers(1, 130, 200).tolist():
            pool.submit(work, amount)
    assert len(peaks) == 200 and max(map(len, peaks)) > 1
    assert all(sum(amounts) <= 100 or len(amounts) == 1 for amounts in peaks)


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_large_images_take_turns(tmp_path):
    make_folder(tmp_path / "small", 1)
    (tmp_path / "large").mkdir()
    data = encoded(Image.new("RGB", (5000, 5000), "teal"), compress_level=1)  # 100 MB when decoded
    for number in range(4):
        (tmp_path / f"large/{number}.png").write_bytes(data + bytes([number]))
    program = f"""
import re
from latentcache.pipeline import crop_encoder
from tests.caches import encode
crop_encoder._DECODING_BYTES, crop_encoder._DECODING_BYTES_PER_CORE = 200 << 20, 0
for name in ("small", "large"):
    print(encode(f"{tmp_path}/{{name}}", f"{tmp_path}/{{name}}.cache", threads=4, device="cpu").encoded)
    print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10)
"""
    _, before, count, after = map(int, subprocess.check_output([sys.executable, "-c", program], cwd=ROOT).split())
    assert count == 4 and after - before < 180


def test_a_file_that_is_hashed_in_pieces_has_the_same_identity(tmp_path, monkeypatch):
    source = make_folder(tmp_path / "photos", 3)
    expected = fresh(source)
    monkeypatch.setattr(measuring, "_WHOLE_BYTES", 10)
    monkeypatch.setattr("latentcache.limits.MIB", 1000)
    encode(source, tmp_path / "cache")
    assert_same(contents(tmp_path / "cache"), expected)


def test_a_large_sidecar_is_parsed_once_and_not_copied(tmp_path, monkeypatch):
    source = make_folder(tmp_path / "photos", 1)
    metadata = {"boxes": [{"at": [number, 0.5], "é": None} for number in range(10_000)]}
    (source / "000.json").write_text(text := json.dumps(metadata))
    parses, parse = [], sidecars.parse_json
    monkeypatch.setattr(sidecars, "parse_json", lambda text: parses.append(len(text)) or parse(text))
    assert columns.describe(metadata, None, "").metadata["boxes"] is metadata["boxes"]
    encode(source, tmp_path / "cache")
    assert parses == [len(text)] and by_path(tmp_path / "cache")["000.png"]["metadata"] == metadata


@pytest.mark.parametrize("leaf", [1, [], {}, float("nan"), "\udcff", b"x", {"\udcff": 1}])
def test_the_short_way_gives_what_copying_does(leaf):
    value = leaf
    for depth in range(36):
        value = [value] if depth % 2 else {"a": value}
        try:
            expected = {"x": columns.plain(value, 1)}
        except lc.LatentCacheError:
            with pytest.raises(lc.LatentCacheError, match="nested"):
                columns.describe({"x": value}, None, "")
        else:
            assert columns.describe({"x": value}, None, "").metadata == expected


@pytest.mark.skipif(sys.platform != "linux", reason="open files are counted in /proc")
def test_files_that_are_read_together_fail_alone_and_are_all_closed(tmp_path):
    (tmp_path / "a").write_bytes(b"first")
    (tmp_path / "b").write_bytes(b"last")
    before = len(os.listdir("/proc/self/fd"))
    first, missing, folder, given, last = inputs.contents(
        [tmp_path / "a", tmp_path / "gone", tmp_path, b"x", tmp_path / "b"]
    )
    assert (first, given, last) == (b"first", b"x", b"last")
    assert "missing" in str(missing) and "not a regular file" in str(folder)
    assert len(os.listdir("/proc/self/fd")) == before


@pytest.mark.parametrize("archived", [False, True])
def test_small_images_in_large_files_are_not_all_held_at_once(tmp_path, monkeypatch, archived):
    source = make_folder(tmp_path / "photos", 24)
    for path in source.glob("*.png"):
        path.write_bytes(path.read_bytes() + bytes(100_000))
    (source / "005.png").write_bytes((source / "005.png").read_bytes()[:500] + bytes(100_000))
    source = shutil.make_archive(tmp_path / "all", "tar", source) if archived else source
    expected, held, decode = (
        fresh(source, threads=8),
        [],
        crops._decode_stills,
    )  # with many threads, each image is alone
    for module in (crops, image_pass):
        monkeypatch.setattr(module, "GROUP_BYTES", 250_000)
    monkeypatch.setattr(
        crops, "_decode_stills", lambda inputs, *rest: held.append(len(inputs)) or decode(inputs, *rest)
    )
    assert [skip.path for skip in encode(source, tmp_path / "cache", threads=1).skipped] == ["005.png"]
    assert held == [3] * 8
    assert_same(contents(tmp_path / "cache"), expected)
