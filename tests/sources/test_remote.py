"""Sources in a real MinIO."""

import random

import pytest

from latentcache.errors import BadInputError, LatentCacheError, MissingError
from latentcache.sources import open_sources
from latentcache.storage import open_storage
from latentcache.storage.remote import RemoteStorage
from tests.minio import minio  # noqa: F401
from tests.sources.datasets import IMAGES, PAIRS, PNG, img2dataset, layouts, pairs, parquet, read, tar, upload, zipped

LAYOUTS = layouts()


@pytest.fixture
def bucket(minio):  # noqa: F811
    return minio.bucket()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(bucket, layout):
    files, path = LAYOUTS[layout]
    assert pairs(read(f"{upload(f'{bucket}/data set', files)}/{path}")) == PAIRS


def test_stamps_follow_etags(bucket):
    (source,) = open_sources([upload(bucket, {"a.png": PNG, "a.txt": "one", "b.png": PNG})])
    before = list(source.units())
    assert None not in [unit.stamp for unit in before] and list(source.units()) == before
    upload(bucket, {"a.txt": "two"})
    assert [old == new for old, new in zip(before, source.units(), strict=True)] == [False, True]


def test_masks_and_missing_things(bucket):
    upload(bucket, {"images/a.jpg": PNG, "masks/a.png": IMAGES[1]})
    assert read(f"{bucket}/images", masks=f"{bucket}/masks")["a.jpg"].mask == IMAGES[1]
    for path in ("gone", "gone.tar", "images/*.tar"):
        with pytest.raises(MissingError):
            open_sources([f"{bucket}/{path}"])
    (source,) = open_sources([f"{bucket}/images"])
    (unit,) = source.units()
    open_storage(bucket).delete("images/a.jpg")
    assert "missing" in next(iter(source.read(unit))).problem


def large_files():
    rng = random.Random(0)
    rows = [(f"{number}.png", rng.randbytes(40_000), f"caption {number}") for number in range(300)]
    apart = {name: image for name, image, _ in rows} | {f"{name}.txt": caption for name, _, caption in rows}
    embedded = [{"image": image, "text": caption} for _, image, caption in rows]
    return rows, {
        "img2dataset.tar": (lambda: tar(img2dataset(rows)), 1),
        "folder.tar": (lambda: tar(apart), 2),
        "folder.zip": (lambda: zipped(apart), 1),
        "rows.parquet": (lambda: parquet(embedded, row_group_size=100), 1),
    }


@pytest.mark.parametrize("name", ["img2dataset.tar", "folder.tar", "folder.zip", "rows.parquet"])
def test_few_requests_and_few_passes(bucket, name, monkeypatch):
    rows, files = large_files()
    data, passes = files[name][0](), files[name][1]
    upload(bucket, {name: data})
    sizes, real = [], RemoteStorage.read

    def counted(*arguments):
        sizes.append(len(part := real(*arguments)))
        return part

    monkeypatch.setattr(RemoteStorage, "read", counted)
    assert pairs(read(bucket)) == sorted((image, caption) for _, image, caption in rows)
    assert len(sizes) <= 20
    assert sum(sizes) <= (passes + 0.3) * len(data)


def test_an_outage_is_never_a_skip(minio, bucket, monkeypatch):  # noqa: F811
    files = {"a.png": PNG, "b.png": PNG, "b.txt": "", "c.tar": tar({"a.png": PNG}), "d.zip": zipped({"a.png": PNG})}
    (source,) = open_sources([upload(bucket, files | {"e.parquet": parquet([{"image": PNG}])})])
    units = list(source.units())
    assert len(units) == 5
    monkeypatch.setenv("LATENTCACHE_RETRY_SECONDS", "0")
    minio.stop()
    try:
        for unit in units:
            with pytest.raises(LatentCacheError, match="Gave up") as caught:
                list(source.read(unit))
            assert not isinstance(caught.value, BadInputError)
    finally:
        minio.start()
