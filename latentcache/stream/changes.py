"""An epoch whose data changes. Its rest is the selection "in the new data, and not yet seen".

The stages of an epoch say which positions of which orders have come. Going through them counts how often each sample
has, and the counts follow their samples, by key, from one snapshot to the next. One rank does that for all.
"""

import bz2
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
from safetensors.numpy import load, save

from latentcache.cache import Cache
from latentcache.cache.outline import Outline, read_keys
from latentcache.errors import DamageError, MissingError, UsageError
from latentcache.hashing import ID, IdLookup, digest
from latentcache.stream.distributed import Peers
from latentcache.stream.filter import listed_mix, select
from latentcache.stream.options import ScheduleOptions, SelectionOptions
from latentcache.stream.order.matches import Matches
from latentcache.stream.order.mix import Mix
from latentcache.stream.order.schedule import EpochOrder, Position
from latentcache.stream.state import Pin, Stage, foreign, is_named_by, pair_caches

_MOST_PATCH_BYTES = 128 << 10  # so that a state stays small. It takes about 100,000 removed samples
_SKIP = "call set_epoch({}) in place of loading the state, which skips the rest of its epoch"


class Rest(msgspec.Struct, frozen=True):
    """What an epoch had left when its data last changed."""

    earlier: tuple[Stage, ...]
    unseen: bytes  # for `Mix.rest`
    seen: bytes  # a packed `_Seen`, from which the next change goes on
    bucket_numbers: list[int]  # the number that each of the last stage's buckets now has; 0 if it is gone

    def of(self, mix: Mix) -> Mix:
        return mix.rest(np.frombuffer(self.unseen, np.uint8), len(self.earlier))


class Changes:
    """Takes one epoch through changes of its data."""

    def __init__(self, options: ScheduleOptions, epoch: int, peers: Peers) -> None:
        self._order, self._peers = EpochOrder(options, epoch), peers
        self._epoch, self._which = epoch, (options.seed, options.shuffle, epoch)

    def move(self, old: Mix, rest: Rest | None, position: Position, new: Mix) -> Rest:
        """Return what is left in a new mix, of an epoch that is at this position in the old one or its rest."""
        stage = Stage.of(old, position)
        stages = (*(rest.earlier if rest else ()), stage)
        return self._once(stages, new, lambda: self._step(old, rest, stage, new))

    def replay(self, stages: Sequence[Stage], new: Mix) -> Rest:
        """Return what a saved state's stages have left in a mix."""

        def work() -> Rest:
            mixes, rest = [new], None
            for stage in reversed(stages):  # a filter's matches follow from those of the next stage
                mixes.insert(0, self._restore(stage, mixes[0]))
            for stage, (old, following) in zip(stages, pairwise(mixes), strict=True):
                rest = self._step(old, rest, stage, following)
            assert rest is not None
            return rest

        return self._once(stages, new, work)

    def _once(self, stages: Sequence[Stage], new: Mix, work: Callable[[], Rest]) -> Rest:
        def encoded() -> bytes:
            try:
                return msgspec.msgpack.encode(work())
            except (DamageError, MissingError) as error:
                raise UsageError(
                    f"The samples that this epoch has seen cannot be told ({error.cause}). "
                    f"Restore that, or {_SKIP.format(self._epoch + 1)}."
                ) from None

        question = msgspec.msgpack.encode([str(self._which), stages, Stage.of(new, Position(0))])
        return msgspec.msgpack.decode(self._peers.compute(f"rest/{digest(question).hex()}", encoded), type=Rest)

    def _step(self, old: Mix, rest: Rest | None, stage: Stage, new: Mix) -> Rest:
        listed = rest.of(old) if rest else old
        stage.check_cursors(listed)
        moves = _moves(old.caches, new.caches)
        seen = _Seen.unpack(rest.seen) if rest else _Seen(np.zeros(sum(map(len, old.caches)), np.uint8), {})
        seen = seen.add(old.stored_rows(), self._order.taken(listed, stage.cursors, stage.lanes))
        seen = seen.follow(moves, new.caches)
        unseen = self._order.unseen(new, seen.times[new.stored_rows()])

        patch = b""
        if old.is_filtered:
            patch = bz2.compress(np.packbits(_is_read(old) ^ _is_read_later(moves, new)).tobytes())
        ended = Stage.of(old, Position(0, cursors=stage.cursors, lanes=stage.lanes))  # with the options that served
        ended = msgspec.structs.replace(ended, patch=patch if len(patch) <= _MOST_PATCH_BYTES else b"")
        numbers = [new.buckets.index(bucket) if bucket in new.buckets else 0 for bucket in old.buckets]
        return Rest((*(rest.earlier if rest else ()), ended), unseen.tobytes(), seen.pack(), numbers)

    def _restore(self, stage: Stage, following: Mix) -> Mix:
        """Return the mix that a stage had, given the next one."""
        indices = pair_caches(stage.pins, following.caches)
        caches = [_with_shards(pin, following.caches[index]) for pin, index in zip(stage.pins, indices, strict=True)]
        choices = [stage.choice()]
        if not stage.options:  # release 0.1 saved none
            choices.append(([following.labels[index] for index in indices], following.selection))
        for labels, options in choices:
            for attempt in self._attempts(stage, dict(zip(labels, caches, strict=True)), options, following):
                with suppress(UsageError, MissingError):
                    if stage.is_of(mix := attempt()):
                        return mix
        raise UsageError(f"{_why_unknown(stage)} Otherwise, {_SKIP.format(self._epoch + 1)}.")

    def _attempts(
        self, stage: Stage, caches: dict[str, Cache], options: SelectionOptions, following: Mix
    ) -> Iterator[Callable[[], Mix]]:
        """Yield the ways that may give a stage's mix, the cheapest first. Its fingerprints tell which does."""

        def patched() -> Mix:
            listed = [*caches.values()]
            is_read = _is_read_later(_moves(listed, following.caches), following)
            is_read ^= _unpack_patch(stage.patch, len(is_read))
            bits = [np.packbits(own, bitorder="little") for own in np.split(is_read, _first_rows(listed)[1:])]
            return listed_mix(caches, options, Matches(listed, bits), self._peers)

        def with_pinned_fields() -> Mix:
            pairs = zip(caches.items(), stage.pins, strict=True)
            pinned = {label: Cache(cache.storage, pin.number) for (label, cache), pin in pairs}
            return select(pinned, options, self._peers)

        if not stage.matches:  # a filter may still have left out whole subsets
            yield partial(listed_mix, caches, options, None, self._peers)
        if stage.patch:
            yield patched
        yield partial(select, caches, options, self._peers)
        yield with_pinned_fields
        yield partial(select, caches, options, self._peers, with_held_out=True)  # as release 0.1 did
        yield patched  # with no patch, which serves if the filter has lost no match since, as after an append


def require_same_latents(old: Cache, new: Cache) -> None:
    """Refuse to go on with a snapshot whose latents mean something else to the model that is being trained."""

    def meaning(cache: Cache) -> list[object]:
        recipe = cache.snapshot.recipe
        return [cache.snapshot.normalisation, *map(recipe.get, ("vae_weights", "channels", "factor"))]

    if meaning(old) != meaning(new):
        raise UsageError(
            f"Snapshot {new.snapshot.number} of {new.storage.root} has another VAE or normalisation than snapshot "
            f"{old.snapshot.number}, so one epoch cannot have both. Stay on snapshot {old.snapshot.number}."
        )


def _with_shards(pin: Pin, cache: Cache) -> Cache:
    """Return a snapshot of this cache that has the pin's shards, or else the outline of one."""
    if is_named_by(pin.checksum, cache):
        return cache
    try:
        older = Cache(cache.storage, pin.number)
    except MissingError:
        try:
            older = Outline(cache.storage, pin.number)
        except MissingError:
            raise MissingError(f"Snapshot {pin.number} of {cache.storage.root} is gone") from None
    if not is_named_by(pin.checksum, older):
        raise foreign(pin, cache)
    return older


def _why_unknown(stage: Stage) -> str:
    """Say why a stage's samples cannot be found again, and how to mend that."""
    numbers, options = " and ".join(str(pin.number) for pin in stage.pins), stage.options
    if "where" in options:
        return (
            f"This state's epoch began with where={options['where']!r} on snapshot {numbers}, whose fields are gone, "
            "so the samples that it has seen cannot be told. Load it on a copy of the cache that has that snapshot. "
            "Next time, let the job refresh and save before gc, or tag the snapshot."
        )
    if "selection" in options:
        return (
            f"This state's epoch began with the selection {options['selection']} of snapshot {numbers}, which has "
            "been replaced or removed. Put it back, and give the new selection another name."
        )
    return (
        f"This state does not say which samples of snapshot {numbers} its epoch had. Load it into a stream with the "
        "snapshot, subsets, repeats, weights and filter that it had, and then load that stream's state_dict()."
    )


class _Move:
    """Where one cache's samples are in another of its snapshots. Only the shards that differ have their keys read."""

    def __init__(self, old: Cache, new: Cache, index: int) -> None:
        """`index` is that of `new` among its mix's caches."""
        require_same_latents(old, new)
        self.old, self.new, self.index = old, new, index
        self._kept_as = IdLookup(new.shards["hash"]).find(old.shards["hash"])
        self._is_new = ~np.isin(np.arange(len(new.shards)), self._kept_as)

    @cached_property
    def departed(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows and keys of the old shards that are not kept."""
        return _rows_and_keys(self.old, self._kept_as < 0)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return the rows of these keys in the new shards, or -1."""
        if not len(keys):
            return np.zeros(0, np.int64)
        rows, lookup = self._arrived
        return rows[lookup.find(keys)]

    @cached_property
    def rows(self) -> np.ndarray:
        """For each old row: the new one, or -1."""
        old, new = (cache.shards["count"].astype(np.int64) for cache in (self.old, self.new))
        rows = np.repeat((np.cumsum(new) - new)[self._kept_as] - (np.cumsum(old) - old), old)
        rows += np.arange(len(rows))
        rows[self.departed[0]] = self.find(self.departed[1])
        return rows

    @cached_property
    def _arrived(self) -> tuple[np.ndarray, IdLookup]:
        rows, keys = _rows_and_keys(self.new, self._is_new)
        return np.append(rows, -1), IdLookup(keys)


def _moves(old: Sequence[Cache], new: Sequence[Cache]) -> list[_Move]:
    indices = pair_caches([*map(Pin.of, old)], new)
    return [_Move(cache, new[index], index) for cache, index in zip(old, indices, strict=True)]


def _rows_and_keys(cache: Cache, is_wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = np.flatnonzero(np.repeat(is_wanted, cache.shards["count"].astype(np.int64)))
    return rows, read_keys(cache, np.flatnonzero(is_wanted))


def _first_rows(caches: Sequence[Cache]) -> np.ndarray:
    return np.cumsum([0, *map(len, caches[:-1])])


class _Seen(NamedTuple):
    """How often each sample has come in an epoch."""

    times: np.ndarray  # for each stored row, through all the caches
    absent: dict[str, np.ndarray]  # "keys N" and "times N" of the samples that have left cache N, and may come back

    def add(self, rows: np.ndarray, taken: np.ndarray) -> "_Seen":
        times = self.times.astype(np.promote_types(self.times.dtype, taken.dtype))
        times[rows] += taken
        return self._replace(times=times)

    def follow(self, moves: Sequence[_Move], caches: Sequence[Cache]) -> "_Seen":
        """Return the counts for the rows of the new caches."""
        moved = _Seen(np.zeros(sum(map(len, caches)), self.times.dtype), {})
        befores = np.split(self.times, _first_rows([move.old for move in moves])[1:])
        afters = np.split(moved.times, _first_rows(caches)[1:])
        for number, (move, before) in enumerate(zip(moves, befores, strict=True)):
            after, stays = afters[move.index], move.rows >= 0
            after[move.rows[stays]] = before[stays]

            keys = self.absent.get(f"keys {number}", np.zeros(0, np.uint8)).view(ID)
            times, back_at = self.absent.get(f"times {number}", before[:0]), move.find(keys)
            is_back = back_at >= 0
            after[back_at[is_back]] = times[is_back]

            rows, departed_keys = move.departed
            leaves = ~stays[rows] & (before[rows] > 0)
            moved.absent[f"keys {move.index}"] = np.append(keys[~is_back], departed_keys[leaves]).view(np.uint8)
            moved.absent[f"times {move.index}"] = np.append(times[~is_back], before[rows[leaves]])
        return moved

    def pack(self) -> bytes:
        return zlib.compress(save({"times": self.times, **self.absent}), 1)

    @classmethod
    def unpack(cls, data: bytes) -> "_Seen":
        arrays = load(zlib.decompress(data))
        return cls(arrays.pop("times"), arrays)


# A filter's matches can be found again only while their fields are stored, and a takedown destroys those. So a stage
# keeps a patch: where its matches differ from those of the next stage, in few bits unless the filter changed.


def _is_read(mix: Mix) -> np.ndarray:
    """Tell for each stored row whether a mix has its sample."""
    is_read = np.zeros(sum(map(len, mix.caches)), bool)
    is_read[mix.stored_rows()] = True
    return is_read


def _is_read_later(moves: Sequence[_Move], new: Mix) -> np.ndarray:
    """Tell for each old row whether the new mix has its sample."""
    by_cache = np.split(_is_read(new), _first_rows(new.caches)[1:])
    return np.concatenate([by_cache[move.index][move.rows] & (move.rows >= 0) for move in moves])


def _unpack_patch(patch: bytes, rows: int) -> np.ndarray:
    try:
        bits = bz2.BZ2Decompressor().decompress(patch, rows // 8 + 1)
    except OSError:
        bits = b""  # the fingerprint will not fit
    return np.unpackbits(np.frombuffer(bits.ljust(1, b"\0"), np.uint8), count=rows).view(bool)
