"""Which samples of its caches a stream keeps, as a bit for each.

The bits come from `where`, or from a selection file that stores the result of one. Such a file has a line that says
what it is, a hash of all that follows, a line of JSON that names the snapshots, and each cache's bits.
"""

import functools
import json
import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from latentcache.arrays import all_bits
from latentcache.cache import Cache
from latentcache.cache.cache import holds_out, leaks
from latentcache.cache.outline import read_keys, shards_checksum
from latentcache.errors import DamageError, MissingError, UsageError
from latentcache.hashing import ID, digest, digest_json, first_words
from latentcache.phrases import counted
from latentcache.storage import Location, Storage, open_storage, split_location
from latentcache.stream.distributed import Peers
from latentcache.stream.options import SelectionOptions
from latentcache.stream.order.matches import Matches
from latentcache.stream.order.mix import Mix

logger = logging.getLogger(__name__)

_MAGIC = b"latentcache selection 1\n"
_MAX_HEADER_BYTES = 1 << 20
_REMEDY = "Make it again with save_selection."


def select(caches: Mapping[str, Cache], options: SelectionOptions, peers: Peers, with_held_out: bool = False) -> Mix:
    """Return the samples that the options choose. `with_held_out` keeps the files that another cache holds out."""
    listed = [*caches.values()]
    matches = _find_matches(listed, options, peers)
    if not (with_held_out or options.validation):
        matches = _without_held_out(listed, matches, peers)
    return listed_mix(caches, options, matches, peers)


def listed_mix(caches: Mapping[str, Cache], options: SelectionOptions, matches: Matches | None, peers: Peers) -> Mix:
    """Return the mix of these matches, listed in the order that the options ask for."""
    mix = Mix(caches, options, matches)
    if options.order == "key":
        dtype = np.min_scalar_type(mix.counts.sum())

        def sort() -> np.ndarray:
            return mix.key_order(np.concatenate([first_words(read_keys(each)) for each in mix.caches])).astype(dtype)

        question = f"keys {mix.fingerprint} {mix.matches_fingerprint} {[*map(shards_checksum, mix.caches)]}"
        mix.renumber(_compute_for_all_ranks(question, [], peers, sort).view(dtype))
    return mix


def _find_matches(caches: Sequence[Cache], options: SelectionOptions, peers: Peers) -> Matches | None:
    """Return the samples that `where` or `selection` keeps, or None without a filter."""
    if options.selection is not None:
        return Matches(caches, _read_selection(options.selection, caches))
    if options.where is not None:
        return Matches(caches, [_evaluate_where(cache, options.where, caches, peers) for cache in caches])
    return None


def _without_held_out(caches: Sequence[Cache], matches: Matches | None, peers: Peers) -> Matches | None:
    """Leave out the training samples whose files another of the caches holds out."""
    holders = list(filter(holds_out, caches))
    if len(caches) == 1 or not holders:
        return matches

    def find(cache: Cache) -> np.ndarray:
        others = [holder for holder in holders if holder is not cache]
        return _compute_for_all_ranks("held-out", [cache, *others], peers, lambda: leaks(cache, others))

    leaking = list(map(find, caches))
    count = sum(int(np.unpackbits(bits).sum()) for bits in leaking)
    if not count:
        return matches
    if peers.share.rank == 0:
        logger.warning("Leaving out %s whose files another cache holds out.", counted(count, "training sample"))
    kept = matches.bits() if matches else [all_bits(len(each)) for each in caches]
    return Matches(caches, [own & ~bits for own, bits in zip(kept, leaking, strict=True)])


def _evaluate_where(cache: Cache, where: str, mixed: Sequence[Cache], peers: Peers) -> np.ndarray:
    def evaluate() -> np.ndarray:
        from latentcache.cache.fields.sql import select

        return select(cache.fields, where, beside=[other.fields for other in mixed if other is not cache])

    if peers.store() is None and peers.share.world_size > 1 and cache.storage.remote:
        _warn_of_scans(cache.storage.root)
    return _compute_for_all_ranks(f"where {where}", [cache, *mixed], peers, evaluate)


def _compute_for_all_ranks(
    question: str, caches: Sequence[Cache], peers: Peers, work: Callable[[], np.ndarray]
) -> np.ndarray:
    """Return the bytes of an array that one rank of the job computes for all."""
    key = digest_json([question, *(each.snapshot.checksum for each in caches)]).hex()
    return np.frombuffer(peers.compute(f"where/{key}", lambda: work().tobytes()), np.uint8)


@functools.cache
def _warn_of_scans(root: str) -> None:
    logger.warning(
        "Without a torch.distributed process group, every rank reads the filter's fields from %s. Start the group "
        "before the stream is made, or call save_selection once and give the ranks selection= in place of where=.",
        root,
    )


def write_selection(location: Location, caches: Sequence[Cache], bits: Sequence[np.ndarray]) -> None:
    """Store each cache's bits in a selection file. Any other file of that name is left alone."""
    storage, name = _open_selection(location)
    if storage.exists(name) and storage.read(name, 0, len(_MAGIC)) != _MAGIC:
        raise UsageError(f"{location} exists and is not a selection, so it is not replaced. Choose another name.")
    header = [[cache.snapshot.number, shards_checksum(cache)] for cache in caches]
    body = b"".join([json.dumps(header).encode(), b"\n", *(piece.tobytes() for piece in bits)])
    storage.write(name, _MAGIC + digest(body) + body)


def _read_selection(location: Location, caches: Sequence[Cache]) -> list[np.ndarray]:
    """Return a bit for each sample of each cache."""
    storage, name = _open_selection(location)
    sizes = [-(-len(cache) // 8) for cache in caches]
    try:
        data = storage.read(name, 0, _MAX_HEADER_BYTES + sum(sizes))
    except MissingError:
        raise MissingError(f"There is no selection at {location}. Make it with save_selection.") from None
    if not data.startswith(_MAGIC):
        raise UsageError(f"{location} is not a selection. Make one with a stream's save_selection.")
    damaged = DamageError(f"The selection {location} is damaged. {_REMEDY}")
    start = len(_MAGIC) + ID.itemsize
    try:
        end = data.index(b"\n", start, _MAX_HEADER_BYTES)
        made_for = [(int(number), str(checksum)) for number, checksum in json.loads(data[start:end])]
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise damaged from None
    _require_same_shards(location, made_for, caches)  # first, since a larger cache's file has been read only in part
    bits = np.frombuffer(data, np.uint8)[end + 1 :]
    if len(bits) != sum(sizes) or digest(memoryview(data)[start:]) != data[len(_MAGIC) : start]:
        raise damaged
    return np.split(bits, np.cumsum(sizes)[:-1])


def _require_same_shards(location: Location, made_for: list[tuple[int, str]], caches: Sequence[Cache]) -> None:
    if len(made_for) != len(caches):
        raise UsageError(
            f"The selection {location} is for {len(made_for)} caches, but the stream reads {len(caches)}.", _REMEDY
        )
    for (number, checksum), cache in zip(made_for, caches, strict=True):
        if checksum != shards_checksum(cache):
            raise UsageError(
                f"The selection {location} was made for other samples than those of snapshot {cache.snapshot.number} "
                f"of {cache.storage.root}.",
                f"Open snapshot {number} of its cache, or make it again with save_selection.",
            )


def _open_selection(location: Location) -> tuple[Storage, str]:
    folder, name = split_location(location)
    if not name:
        raise UsageError(f"A selection is a file, such as 'good.selection', not '{location}'.")
    return open_storage(folder), name
