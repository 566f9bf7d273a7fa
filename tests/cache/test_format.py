"""A reader written from docs/format.md alone, on a new cache and on one that the first release wrote."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load
from xxhash import xxh3_64_intdigest, xxh3_128_digest, xxh3_128_hexdigest

import latentcache as lc
from tests.caches import assert_fresh, encode, faults
from tests.support import make_folder

FORMAT_1 = Path(__file__).parent / "format1"


def read_by_the_specification(root):
    data = max(root.glob("snapshots/*.json")).read_bytes()
    snapshot = json.loads(data)
    assert data.endswith(xxh3_128_hexdigest(data[:-36]).encode() + b'"\n}\n')
    data = (root / snapshot["shards"]["name"]).read_bytes()
    assert xxh3_128_hexdigest(data) == snapshot["shards"]["hash"]
    table, recipe = load(data), json.dumps(snapshot["recipe"], sort_keys=True, separators=(",", ":")).encode()
    for row in range(snapshot["shards"]["rows"]):
        name = table["name"][row].tobytes().hex()
        base = root / f"shards/{table['width'][row]}x{table['height'][row]}/{name}"
        tar, index, seed = (
            base.with_suffix(".tar").read_bytes(),
            base.with_suffix(".idx").read_bytes(),
            int(name[-15:], 16),
        )
        count, tensors = int(table["count"][row]), int(table["tensor_count"][row])
        header = (b"LCIX", 1, tensors, count, len(tar), xxh3_128_digest(tar), xxh3_128_digest(recipe))
        assert struct.unpack("<4sHHIQ16s16sQ", index[:60]) == (*header, xxh3_64_intdigest(index[:52], seed))
        width = 72 + 16 * tensors
        for i in range(count):
            entry = index[60 + i * width :][:width]
            assert int.from_bytes(entry[-8:], "little") == xxh3_64_intdigest(entry[:-8], seed + 1 + i)
            key, _, offset, length, tensors_length, _, _, checksum = struct.unpack("<16s16sQIIIIQ", entry[:64])
            assert xxh3_64_intdigest(tar[offset : offset + length]) == checksum
            latent = load(tar[offset + 512 :][:tensors_length])["latent"].astype(np.float32)
            yield key.hex(), (latent - snapshot["normalisation"]["shift"][0]) * snapshot["normalisation"]["scale"][0]


@pytest.mark.parametrize("written", ["now", "by the first release"])
def test_the_specification_is_enough_to_read_a_cache(tmp_path, written):
    cache = FORMAT_1 / "cache"
    if written == "now":
        encode(make_folder(tmp_path / "photos"), cache := tmp_path / "cache", logvar=True)
    expected = dict(read_by_the_specification(cache))
    streamed = {batch["keys"][0]: batch["latents"][0].numpy() for batch in lc.LatentStream(cache, batch_size=1)}
    assert streamed.keys() == expected.keys() and len(expected) > 1
    for key, latent in expected.items():
        np.testing.assert_array_equal(streamed[key], latent)


def test_a_cache_of_the_first_release_is_whole_and_needs_no_encoding(tmp_path):
    source, cache = (shutil.copytree(FORMAT_1 / name, tmp_path / name) for name in ("photos", "cache"))
    assert faults(cache) == [] and len(lc.open(cache, "first")) == 3
    assert [skip.path for skip in lc.open(cache).skipped()] == ["empty.png"]
    assert lc.encode(source, cache).encoded == 0
    assert_fresh(source, cache, resolution=32, logvar=True, masks="alpha")
