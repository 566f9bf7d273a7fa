"""An index's rows as they arrive, and which of them are sound.

A row is sound if its checksum is right, its members add up to its span, its path lies inside its JSON, its pieces
inside its span, and that inside the tar.
"""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from latentcache.cache import index
from latentcache.cache.buffers import gather
from latentcache.cache.damage import damage
from latentcache.cache.index import CHECKSUM_BYTES, JSON, PATH, Shard
from latentcache.cache.ranges import NO_LIMIT, Map, RangedFile, Requests
from latentcache.cache.shard import MEMBERS, padded
from latentcache.errors import DamageError
from latentcache.storage import Storage

_GAP_SHARE = 0.04  # of a slot's size may be spent on rows that are not wanted, to spare a request

LocatedShard = tuple[Storage, Shard]


def consecutive_rows(shard: Shard, first: int, data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The whole rows in these bytes of an index, and which of them are sound."""
    width = shard.row_bytes
    rows = np.frombuffer(data, shard.row_dtype, len(data) // width)
    positions = np.arange(len(rows))
    starts, seeds = positions * width, index.row_seed(shard.name, first) + positions
    checksums = _row_checksums(data, starts, starts + (width - CHECKSUM_BYTES), seeds)
    return rows, _are_sound(rows, checksums, min(shard.size, NO_LIMIT))


def fetch_rows(
    shards: Sequence[LocatedShard], shard: np.ndarray, row: np.ndarray, run: Map
) -> tuple[np.ndarray, dict[int, DamageError]]:
    """Scattered rows, with zeros for those that are not sound, and the errors of those.

    They all come in the newest version and the greatest width, with zeros for what their own index lacks.
    """
    facts = [(each.row_bytes, index.row_seed(each.name, 0), min(each.size, NO_LIMIT)) for _, each in shards]
    widths, first_seeds, tar_sizes = np.array(facts, np.int64)[shard].T
    indexes = [RangedFile(storage, each.index, _gap(each), NO_LIMIT) for storage, each in shards]
    requests = Requests(indexes, shard, index.HEADER_BYTES + row * widths, widths)
    buffer = np.zeros(requests.size, np.uint8)  # a row that never arrives stays zero, which is not sound
    requests.read(buffer.data, run)

    rows = _of_one_type([each for _, each in shards], shard, buffer, requests.starts)
    checksums = _row_checksums(buffer.tobytes(), requests.starts, requests.ends - CHECKSUM_BYTES, first_seeds + row)
    unsound = np.flatnonzero(~_are_sound(rows, checksums, tar_sizes))
    rows[unsound] = np.zeros((), rows.dtype)
    return rows, {sample: row_damage(*shards[int(shard[sample])], row[sample]) for sample in unsound.tolist()}


def row_damage(storage: Storage, shard: Shard, row: int) -> DamageError:
    cause = f"row {row} is wrong or missing" if storage.exists(shard.index) else "it is missing"
    return damage(storage, shard.index, cause)


def _of_one_type(shards: Sequence[Shard], shard: np.ndarray, buffer: np.ndarray, starts: np.ndarray) -> np.ndarray:
    forms = [(each.version, each.tensor_count, each.variants) for each in shards]
    distinct = sorted(set(forms))
    widest = index.row_dtype(index.VERSION, max(form[1] for form in distinct), max(form[2] for form in distinct))
    if len(distinct) == 1 and shards[0].version == index.VERSION:
        return gather(buffer, starts, widest.itemsize).view(widest)[:, 0]
    rows, form_of = np.zeros(len(shard), widest), np.array([distinct.index(form) for form in forms])[shard]
    for number, form in enumerate(distinct):
        dtype, alike = index.row_dtype(*form), np.flatnonzero(form_of == number)
        narrow = gather(buffer, starts[alike], dtype.itemsize).view(dtype)[:, 0]
        for name in dtype.names or ():
            corner = rows[name][:, *map(slice, dtype[name].shape)]
            corner[alike] = narrow[name]
    return rows


def _gap(shard: Shard) -> int:
    return int(min(shard.size, NO_LIMIT) / shard.count / shard.tensor_count * _GAP_SHARE)


def _row_checksums(data: bytes, starts: np.ndarray, stops: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    rows = [data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
    return np.fromiter(map(xxh3_64_intdigest, rows, seeds.tolist()), np.uint64, len(rows))


def _are_sound(rows: np.ndarray, checksums: np.ndarray, tar_size: np.ndarray | int) -> np.ndarray:
    offsets, lengths = rows["offset"].astype(np.int64), rows["length"].astype(np.int64)
    member_lengths = np.array([rows[f"{member}_length"] for member in MEMBERS], np.int64)
    adds_up = (padded(member_lengths).sum(axis=0) == lengths) & (lengths <= index.MAX_SAMPLE_BYTES)
    inside = (offsets >= 0) & (offsets <= tar_size - lengths)
    if "pieces" in (rows.dtype.names or ()):
        starts = rows["pieces"]["offset"].astype(np.int64)
        stops = starts + rows["pieces"]["length"]
        inside &= (stops <= lengths[:, None]).all(axis=1)
        inside &= (starts[:, JSON] <= starts[:, PATH]) & (stops[:, PATH] <= stops[:, JSON])
    return (rows["row_checksum"] == checksums) & adds_up & inside
