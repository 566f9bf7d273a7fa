"""Columns and old indexes for synthetic caches, and a count of what is read."""

from dataclasses import replace

import numpy as np
import safetensors.numpy

from latentcache.cache import Cache, Column, Sample, ShardWriter, history, index, tables, writing
from latentcache.cache.column import text_id, texts_to_embed
from latentcache.cache.reader import read_header, read_rows, read_samples
from latentcache.cache.tensors import join_slots
from latentcache.hashing import digest, digest_json
from latentcache.storage import LocalStorage


class CountingStorage(LocalStorage):
    """A disk that counts the bytes which it gives of tars and indexes."""

    received = 0

    def read(self, name, start, stop):
        data = super().read(name, start, stop)
        self.received += len(data) * name.endswith((".tar", ".idx"))
        return data

    def read_into(self, name, targets):
        for length in LocalStorage(self.root).read_into(name, targets):  # on Windows that calls `read`
            self.received += length * name.endswith((".tar", ".idx"))
            yield length


def with_old_indexes(cache, positions):
    """The same cache, with indexes of version 1 for these shards and their column shards."""
    shards, column_tables = cache.shards.copy(), {column: table.copy() for column, table in cache.column_tables.items()}
    for position in positions:
        beside = filter(None, (cache.column_shard(position, each) for each in column_tables))
        if any(index.shared_slots(read_rows(cache.storage, shard)).any() for shard in beside):
            continue  # no release wrote such a tar
        for shard in filter(
            None, [cache.shard(position), *(cache.column_shard(position, each) for each in column_tables)]
        ):
            old, recipe = replace(shard, version=1, variants=0), read_header(cache.storage, shard.folder, shard.name)[1]
            rows = index.reseal(read_rows(cache.storage, shard), old)
            cache.storage.write(shard.index, index.pack_header(old, recipe) + rows)
        shards["variants"][position] = 0
        for table in (shards, *column_tables.values()):
            table["version"][position] = min(table["version"][position], 1)
    writing.publish(cache.storage, history.current_generation(cache.storage), cache.snapshot, shards, [], column_tables)
    return Cache(cache.storage)


def embed(text, encoder="a", width=6):
    """Values, and a length, that can be told from the text."""
    rng = np.random.default_rng(list(digest(f"{encoder} {text}".encode())))
    length = rng.integers(1, 6)
    return {"prompt_embeds": rng.random((length, width), np.float32), "prompt_mask": np.ones(length, bool)}


def add_text(cache, name, of, value_of, *, encoder="a", lines=False, width=6, without=(), tensors_of=None):
    """`value_of` gives the field's value from a sample's number, and `tensors_of` a text's embedding."""
    recipe = {"encoder": encoder}

    def slot(text):
        return text_id(digest_json(recipe), text), tensors_of(text) if tensors_of else embed(text, encoder, width)

    def slots(number):
        return None if number in without else list(map(slot, texts_to_embed(value_of(number), lines)))

    empty = _write(cache, "text", recipe, [(bytes(16), [slot("")])])
    return _add(cache, Column(name, "text", recipe, of, empty, lines=lines), slots)


def add_feature(cache, name, value_of, *, version=1, without=()):
    """`value_of` gives an array from a sample's number and a variant."""

    def slots(number):
        variants = range(cache.snapshot.variants)
        return None if number in without else [(b"x" * 16, {"feature": value_of(number, each)}) for each in variants]

    return _add(cache, Column(name, "feature", {"version": version}), slots)


def _add(cache, column, slots_of):
    table = []
    for shard in cache.shards_of():
        samples = list(read_samples(cache.storage, shard))
        rows = [(sample.key, slots_of(int(sample.described().path.removesuffix(".png")))) for sample in samples]
        column_shard = _write(cache, column.folder, column.recipe, rows)
        table.append(tables.column_shard_row(column_shard, shard.count, sum(slots is None for _, slots in rows)))
    writing.Commit.open_existing(cache).amend(cache.column_tables | {column: np.array(table, tables.COLUMN_SHARDS)})
    return Cache(cache.storage)


def _write(cache, folder, recipe, rows):
    count = max(len(slots or ()) for _, slots in rows)
    if not count:
        return None
    with ShardWriter(cache.storage, folder, digest_json(recipe), history.current_generation(cache.storage)) as writer:
        for key, slots in rows:
            ids = b"".join(id for id, _ in slots or ()).ljust(16 * count, b"\0")
            files = [safetensors.numpy.save(tensors) for _, tensors in slots or ()]
            writer.add(Sample.build(key, key, ids, join_slots(files + [None] * (count - len(files))), {}, ""))
        return writer.close()
