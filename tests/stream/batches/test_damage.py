"""Damaged caches, and well-formed ones from strangers."""

import json
import random
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch

from latentcache import LatentCacheError, LatentStream
from latentcache.cache import index
from latentcache.cache.reader import read_rows
from latentcache.errors import DamageError
from tests.caches import gc
from tests.stream.batches.handmade import with_old_indexes
from tests.synthetic import Part, assert_same, assert_true_latents, description, key, publish, real, write_cache


def flip(path, position, bit=0):
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)


def test_300_flips_and_truncations_never_give_a_wrong_value(tmp_path):
    write_cache(tmp_path, [Part(6), Part(3, (16, 48))], shard_samples=4, text=True)
    files = sorted(path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size)
    options, rng, caught = {"batch_size": 3, "caption_dropout": 0.2}, random.Random(0), 0
    expected = list(LatentStream(tmp_path, **options))
    for _ in range(300):
        path = rng.choice(files)
        original, batches = path.read_bytes(), []
        position = rng.randrange(len(original))
        flip(path, position, rng.randrange(8)) if rng.random() < 0.7 else path.write_bytes(original[:position])
        try:
            batches += LatentStream(tmp_path, **options)
        except LatentCacheError as error:
            caught += 1
            assert path.name in str(error)
            assert_same(batches, expected[: len(batches)])
        else:  # bytes that a stream never reads, such as the end of a tar
            assert_same(batches, expected)
        path.write_bytes(original)
    assert caught > 200


def test_damage_raises_at_its_own_step_with_shard_sample_and_remedy(tmp_path):
    cache = write_cache(tmp_path, [Part(12)])
    shard = cache.shard(0)
    flip(tmp_path / shard.tar, int(read_rows(cache.storage, shard)["offset"][9]) + 600)
    stream = LatentStream(cache, 2, shuffle=False)
    with pytest.raises(DamageError, match=rf"{shard.tar}.*{key(9).hex()}.*verify --repair"):
        list(stream)
    assert stream.step == 4


@pytest.mark.parametrize("file", ["tar", "index", "column shard"])
def test_up_to_n_damaged_samples_get_weight_0(tmp_path, rich, caplog, file):
    shutil.copytree(rich.storage.root, tmp_path, dirs_exist_ok=True)
    name = (
        rich.column_shard(1, rich.snapshot.column("text")).tar
        if file == "column shard"
        else getattr(rich.shard(1), file)
    )
    (tmp_path / name).unlink()  # samples 16 to 18
    with pytest.raises(DamageError, match=rf"{name}.*missing.*max_damaged=2"):
        list(LatentStream(tmp_path, 1, max_damaged=2))
    caplog.clear()
    stream = LatentStream(tmp_path, 1, max_damaged=3, posterior="sample")
    for _ in range(2):
        batches = list(stream)
        assert len(batches) == 26 and sorted(real(batches)) == [*range(16), *range(19, 26)]
        assert all(batch.keys() == batches[0].keys() for batch in batches)
        assert all(value.isfinite().all() for batch in batches for value in batch.values() if torch.is_tensor(value))
    assert caplog.text.count("weight 0") == 3


def with_header(change):
    def pack(arrays):
        data = safetensors.numpy.save(arrays)
        size = int.from_bytes(data[:8], "little")
        header = json.dumps({"latent": json.loads(data[8 : 8 + size])["latent"] | change}).encode()
        return len(header).to_bytes(8, "little") + header + data[8 + size :]

    return pack


FORGERIES = [
    {"pack": lambda _: b""},
    {"pack": lambda _: b"\xff" * 64},
    {"pack": lambda arrays: safetensors.numpy.save({"other": arrays["latent"]})},
    *({"pack": with_header({"shape": shape})} for shape in ([4, 4, 2], [1 << 40], [-4, -2, 4], "abc")),
    *({"pack": with_header({"data_offsets": offsets})} for offsets in ([64, 128], [-64, 0], [0])),
    {"pack": with_header({"dtype": "I16"})},
    {"describe": lambda *_: {}},
    *(
        {"describe": lambda *arguments, change=change: description(*arguments) | change}
        for change in ({"crops": []}, {"crops": [[0, 0, 0]] * 999}, {"original_size": [10**30, 1]}, {"target_size": 1})
    ),
]


@pytest.mark.parametrize("old", [[], [0]], ids=["index 2", "index 1"])
@pytest.mark.parametrize("forgery", FORGERIES)
def test_nonsense_under_a_right_checksum_is_damage(tmp_path, forgery, old):
    cache = with_old_indexes(write_cache(tmp_path, [Part(3)], **forgery), old)
    with pytest.raises(DamageError, match=cache.shard(0).name):
        list(LatentStream(cache, 2))


def test_another_writers_unaligned_header_is_read(tmp_path):
    for spaces in range(2):
        pack = with_header({"note": " " * spaces})
        cache = write_cache(tmp_path / str(spaces), [Part(2), Part(2, (1024, 512))], pack=pack)
        batches = list(LatentStream(cache, 2))
        assert len(real(batches)) == 4
        assert_true_latents(batches)


def test_claimed_counts_allocate_nothing(tmp_path):
    cache = write_cache(tmp_path, [Part(3)])
    table = np.repeat(cache.shards, 4000)
    table["count"], table["size"] = index.MAX_SAMPLES, 1 << 47  # a thousand million samples of 512 MB
    subsets = [replace(cache.snapshot.subsets[0], repeats=1_000_000)]
    tracemalloc.start()
    try:
        stream = LatentStream(publish(tmp_path, replace(cache.snapshot, subsets=subsets), table), 8)
        with pytest.raises(DamageError):
            next(iter(stream))
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("change", [{"channels": 1 << 40}, {"factor": 0}, {"factor": 5}, {"dtype": []}])
def test_a_recipe_that_does_not_fit_its_shards_is_damage(tmp_path, change):
    cache = write_cache(tmp_path, [Part(1)])
    forged = publish(tmp_path, replace(cache.snapshot, recipe=cache.snapshot.recipe | change), cache.shards)
    with pytest.raises(DamageError, match="recipe"):
        LatentStream(forged, max_damaged=9)


def test_another_shards_column_shard_is_noticed(tmp_path):
    cache = write_cache(tmp_path, [Part(6)], shard_samples=3, text=True)
    swapped = {column: table[::-1] for column, table in cache.column_tables.items()}
    with pytest.raises(DamageError, match="text embedding"):
        list(LatentStream(publish(tmp_path, cache.snapshot, cache.shards, swapped), 2))


@pytest.mark.parametrize("max_damaged", [0, 99])
def test_a_snapshot_that_gc_removed_is_not_called_damaged(tmp_path, max_damaged):
    old = write_cache(tmp_path, [Part(12)])
    stream = LatentStream(old, 2, max_damaged=max_damaged)
    next(iter(stream))
    write_cache(tmp_path, [Part(3)], first=100)
    gc(old.storage.root)
    for reader in (stream, old.samples(), old.skipped()):
        with pytest.raises(LatentCacheError, match=r"^Snapshot 1 of .* was removed .* `latentcache gc`"):
            list(reader)
    advised = LatentStream(tmp_path, 2, new_snapshot="next_epoch")
    advised.load_state_dict(stream.state_dict())
    assert sorted(real(advised)) == [100, 101, 102]
