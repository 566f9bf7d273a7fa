import io
import os
import random
import tarfile
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from latentcache.errors import UsageError
from latentcache.sources import open_sources
from latentcache.sources.archives.formats import Zip
from latentcache.storage.inputs import open_by_ranges
from tests.sources.datasets import (
    IMAGES,
    PAIRS,
    PNG,
    ROWS,
    captions,
    images,
    img2dataset,
    outcomes,
    pairs,
    parquet,
    read,
    tar,
    write,
    zipped,
)
from tests.support import need_links

DAMAGED = "!the archive is damaged or truncated; download or copy it again"


@pytest.mark.parametrize("kind", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_every_kind_of_tar(tmp_path, kind, mode):
    stems = ["v1.2 final", "猫", f"{'d' * 90}/{'e' * 90}", *(["n" * 300] if kind != tarfile.USTAR_FORMAT else [])]
    files = {f"{stem}.png": PNG for stem in stems} | {f"{stem}.txt": f"{stem}\r\n" for stem in stems}
    write(tmp_path, {"a.tar": tar(files, mode, format=kind)})
    assert outcomes(tmp_path / "a.tar") == {f"{stem}.png": stem for stem in stems}


def test_a_packed_folder_with_links(tmp_path):
    need_links(tmp_path)
    folder = write(tmp_path / "top", {"a.png": PNG, "b.txt": "hard", "sub/c.txt": "soft"})
    os.link(folder / "a.png", folder / "b.png")
    (folder / "sub/c.png").symlink_to("../a.png")
    (folder / "d.png").symlink_to("/nowhere/a.png")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(folder, "top")
    items = read(tmp_path / "a.tar")
    assert "broken link" in items.pop("top/d.png").problem
    assert {name: (item.image, item.caption) for name, item in items.items()} == {
        "top/a.png": (PNG, None),
        "top/b.png": (PNG, "hard"),
        "top/sub/c.png": (PNG, "soft"),
    }


def test_tars_that_reuse_keys(tmp_path):
    first, second = tar(img2dataset(ROWS[:2])), tar(img2dataset([("0.png", IMAGES[3], "again"), ROWS[2]]))
    assert len(pairs(read(write(tmp_path / "apart", {"0.tar": first, "1.tar": second})))) == 4
    found = outcomes(write(tmp_path, {"joined.tar": first + second}) / "joined.tar")
    assert list(found.values()) == [ROWS[0][2], ROWS[1][2], "!the archive has another file of this name", ROWS[2][2]]
    items = read(write(tmp_path, {"updated.tar": tar([("a.png", PNG), ("a.png", IMAGES[1])])}) / "updated.tar")
    assert items.pop("a.png").image == IMAGES[1]
    assert ["another file" in item.problem for item in items.values()] == [True]


def test_webdataset_fields_with_dots(tmp_path):
    write(tmp_path, {"a.tar": tar({"0.image.jpg": PNG, "0.depth.png": PNG, "0.txt": "zero", "0.5 b.png": PNG})})
    with pytest.raises(UsageError, match=r"'image\.jpg', 'depth\.png'\. Name one with --image-column"):
        read(tmp_path / "a.tar")
    assert outcomes(tmp_path / "a.tar", masks="depth")["0.image.jpg"] == "zero"
    for field in ("image", "image.jpg"):
        assert outcomes(tmp_path / "a.tar", image_column=field) == {"0.image.jpg": "zero"}


def test_img2dataset_metadata_travels(tmp_path):
    (item,) = read(write(tmp_path, {"0.tar": tar(img2dataset(ROWS[:1]))})).values()
    assert item.name == "0.tar/000000000.png"
    assert item.metadata == {"url": "https://example.com/0.png", "key": "000000000", "status": "success"}


@pytest.mark.parametrize("files", [img2dataset(ROWS), dict(sorted((images() | captions()).items()))])
def test_a_tar_cut_anywhere_gives_whole_samples_and_says_so(tmp_path, files):
    data, counts = tar(files), []
    for length in range(256, len(data.rstrip(b"\0")), 256 * 3):
        items = read(write(tmp_path, {"a.tar": data[:length]}))
        assert f"!{items['a.tar'].problem}" == DAMAGED
        good = pairs({name: item for name, item in items.items() if not item.problem})
        assert set(good) <= set(PAIRS)
        counts.append(len(good))
    assert counts == sorted(counts) and counts[-1] >= len(PAIRS) - 1


def test_bad_archives_are_listed(tmp_path):
    flipped = bytearray(zipped({"a.png": PNG}, zipfile.ZIP_STORED))
    flipped[100] ^= 1
    locked = bytearray(zipped({"a.png": PNG}))
    locked[locked.index(b"PK\1\2") + 8] |= 1
    files = {
        "cut.zip": (zipped(images())[:-30], "damaged"),
        "flipped.zip": (bytes(flipped), "damaged"),
        "locked.zip": (bytes(locked), "encrypted"),
        "bzip.zip": (zipped({"a.png": PNG}, zipfile.ZIP_BZIP2), "other than Deflate"),
        "nested.zip": (zipped({"a.zip": zipped({"a.png": PNG})}), "inside an archive"),
        "table.zip": (zipped({"a.png": PNG, "metadata.csv": "x"}), "metadata.csv"),
        "empty.tar": (b"", "empty"),
        "pointer.tar": ("version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        "noise.tar": (random.Random(0).randbytes(5000), "damaged"),
        "unfilled.tar": (bytes(9 << 20), "damaged"),
    }
    found = outcomes(write(tmp_path, {name: data for name, (data, _) in files.items()}))
    assert len(found) == len(files)
    for name, reason in found.items():
        assert files[name.partition("/")[0]][1] in reason


def test_zip_names_without_the_utf8_flag(tmp_path):
    data = zipped({"cafXX.png": PNG, "cafXX.txt": "found"}).replace(b"cafXX", "café".encode())
    assert outcomes(write(tmp_path, {"a.zip": data}) / "a.zip") == {"café.png": "found"}


@pytest.mark.parametrize("spelling", [b"cats\\a.png", b"c\xe4ts/a.png"])
def test_the_directory_names_a_zip_member_whatever_its_own_header_says(tmp_path, spelling):
    data = zipped({"cats/a.png": PNG, "cats/a.txt": "found"}).replace(b"cats/a.png", spelling, 1)
    assert outcomes(write(tmp_path, {"a.zip": data}) / "a.zip") == {"cats/a.png": "found"}


@pytest.mark.parametrize(("stem", "encoding"), [("白猫", "gbk"), ("表紙", "cp932")])  # 表 ends in a backslash's byte
def test_zip_names_in_a_stated_encoding(tmp_path, stem, encoding):
    listed = f"file_name,text\n{stem}.png,{stem}\ncafé.png,flagged\né.png,bare\n"
    files = {"XXXX.png": PNG, "café.png": PNG, "YY.png": PNG, "metadata.csv": listed}
    data = zipped(files).replace(b"XXXX.png", f"{stem}.png".encode(encoding)).replace(b"YY.png", "é.png".encode())
    found = outcomes(write(tmp_path, {"a.zip": data}) / "a.zip", text_encoding=encoding)
    assert found == {f"{stem}.png": stem, "café.png": "flagged", "é.png": "bare"}


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_any_stretch_of_a_zip_member_can_be_read(method):
    rng = random.Random(0)
    files = {"empty": b"", "zeros": bytes(3_000_000), "noise": rng.randbytes(300_000)}
    files["mixed"] = b"".join(rng.randbytes(rng.randrange(9000)) * rng.randrange(30) for _ in range(20))
    archive = Zip(io.BytesIO(zipped(files, method)), "a.zip")
    for member in archive.members(None):
        data, fetch = files[member.name], archive.reader(member)
        assert archive.read(member) == data
        for _ in range(20):
            start, stop = sorted(rng.choices(range(len(data) + 1), k=2))
            assert fetch(start, stop) == data[start:stop]


def test_zip_members_may_not_share_their_bytes(tmp_path):
    data = bytearray(zipped({"a.png": PNG, "b.png": PNG}))
    offset = data.rindex(b"PK\1\2") + 42
    data[offset : offset + 4] = bytes(4)
    assert outcomes(write(tmp_path, {"a.zip": bytes(data)}) / "a.zip") == {"a.png": DAMAGED, "b.png": None}


def test_a_thread_that_waits_for_a_zip_holds_up_no_other():
    data, waiting, go_on = zipped(images()), threading.Event(), threading.Event()

    class Stalling(io.BytesIO):
        def read(self, size=-1):
            if self.tell():  # past the glance at the start
                waiting.set()
                assert go_on.wait(10)
            return super().read(size)

    quick = Zip(io.BytesIO(data), "a.zip")
    members = quick.members(None)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(Zip(Stalling(data), "a.zip").read, members[1])
        assert waiting.wait(10)
        assert [quick.read(member) for member in members] == IMAGES
        go_on.set()
        assert slow.result() == IMAGES[1]


@pytest.mark.parametrize("claimed", [2**31, 1000])
def test_a_member_past_the_limit_costs_no_memory(tmp_path, claimed):
    data = bytearray(zipped({"a.png": bytes(1 << 25)}))
    size = data.index(b"PK\1\2") + 24
    data[size : size + 4] = claimed.to_bytes(4, "little")
    header = tarfile.TarInfo("a.png")
    header.size = 2**33
    write(tmp_path, {"a.zip": bytes(data), "b.tar": header.tobuf(tarfile.GNU_FORMAT)})
    os.truncate(tmp_path / "b.tar", 2**33 + 2048)
    tracemalloc.start()
    found = outcomes(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    too_large = "!the file is larger than the limit of 512 MiB"
    assert found == {"a.zip/a.png": too_large if claimed > 1000 else DAMAGED, "b.tar/a.png": too_large}
    assert peak < 2 << 20


@pytest.mark.parametrize("name", ["a.zip", "a.parquet"])
def test_a_large_file_is_shared_out(tmp_path, monkeypatch, name):
    monkeypatch.setattr("latentcache.sources.folder.PART_BYTES", 10_000)
    monkeypatch.setattr("latentcache.storage.inputs.SETTLE_NS", 0)
    rows = [{"image": image, "text": caption} for _, image, caption in ROWS]
    data = zipped(images() | captions()) if name == "a.zip" else parquet(rows, row_group_size=1)
    write(tmp_path, {name: data})
    (source,) = open_sources([tmp_path])
    assert sum(bool(list(source.read(unit))) for unit in source.units()) >= 3
    assert pairs(read(tmp_path)) == PAIRS
    assert outcomes(write(tmp_path, {name: data[:-30]})).keys() == {name}


def test_a_range_reader_is_a_file():
    rng = random.Random(0)
    data = rng.randbytes(3_000_000)
    file = open_by_ranges(lambda start, stop: data[start:stop], len(data))
    for _ in range(300):
        start, length = rng.randrange(len(data) + 100), rng.choice([0, 1, 512, 70_000, 900_000])
        file.seek(start)
        assert file.read(length) == data[start : start + length]
    assert file.seek(-5, io.SEEK_END) == len(data) - 5 and file.read() == data[-5:]
