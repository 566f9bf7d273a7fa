"""A stream's saved state, and the snapshots on which it resumes.

The state is plain JSON. Its keys never vary, because distributed checkpoints load only those they know.
So `selection` holds all that says which samples the epoch has: their fingerprints and then, as JSON, any options that
chose them and the stages that came before a change of data.
"""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from itertools import product
from operator import le
from typing import Any, NamedTuple, Self

import msgspec

from latentcache.cache import Cache
from latentcache.cache.outline import checksums_of, shards_checksum
from latentcache.errors import LatentCacheError, MissingError, UsageError
from latentcache.hashing import digest_json
from latentcache.redaction import without_secrets
from latentcache.stream.options import SelectionOptions
from latentcache.stream.order.mix import Mix
from latentcache.stream.order.schedule import PackPosition, Position

logger = logging.getLogger(__name__)

VERSION = 1
_MAX_LANES = 1 << 31
_NEW_MIX = "new_mix='restart' or 'continue' to go on with the new ones"

_SKIPPED = "Snapshot %d of %s is gone, so the rest of its epoch is skipped."


class Pin(NamedTuple):
    """The snapshot that one of a stream's caches was on."""

    number: int
    checksum: str  # of its shards
    lineage: str

    @classmethod
    def of(cls, cache: Cache) -> Self:
        return cls(cache.snapshot.number, shards_checksum(cache), cache.snapshot.lineage)


class Stage(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """A stretch of an epoch in which its data stayed the same."""

    pins: list[Pin]
    selection: str  # the mix's fingerprint
    matches: str  # the fingerprint of a filter's matches; empty if it left nothing out
    cursors: tuple[int, ...]  # at its end
    lanes: tuple[int, ...]
    options: dict[str, Any] = {}  # as `saved_options` gives them
    patch: bytes = b""  # see `changes.py`

    @classmethod
    def of(cls, mix: Mix, position: Position) -> Self:
        pins, cursors, lanes = [*map(Pin.of, mix.caches)], position.cursors, position.lanes
        return cls(pins, mix.fingerprint, mix.matches_fingerprint, cursors, lanes, saved_options(mix))

    def is_of(self, mix: Mix) -> bool:
        """Tell whether a mix has this stage's samples, in the same positions and as often."""
        return (
            (self.selection, self.matches) == (mix.fingerprint, mix.matches_fingerprint)
            and len(self.pins) == len(mix.caches)
            and all(is_named_by(pin.checksum, cache) for pin, cache in zip(self.pins, mix.caches, strict=True))
        )

    def choice(self) -> tuple[list[str], SelectionOptions]:
        """Return the caches' labels, and the options that chose among their samples."""
        options = dict(self.options)
        try:
            labels = [*map(str, options.pop("labels", range(len(self.pins))))]
            if len(labels) == len(set(labels)) == len(self.pins):
                return labels, SelectionOptions(**options)
        except (TypeError, UsageError):
            pass
        raise _invalid()

    def check_cursors(self, mix: Mix) -> None:
        if not (
            len(self.cursors) == len(self.lanes) == len(mix.buckets)
            and all(0 <= cursor <= total for cursor, total in zip(self.cursors, mix.totals.tolist(), strict=True))
            and all(0 < count < _MAX_LANES for count in self.lanes)
        ):
            raise _invalid()


class _Details(msgspec.Struct, omit_defaults=True):
    options: dict[str, Any] = {}
    earlier: tuple[Stage, ...] = ()
    normalisation: str = ""


def normalisation_id(mix: Mix) -> str:
    """Return a hash of a mix's normalisation, or nothing if that is its VAE's own."""
    snapshots = [cache.snapshot for cache in mix.caches]
    is_set = any(each.has_set_normalisation for each in snapshots)
    return digest_json(snapshots[0].normalisation.to_json()).hex()[:16] if is_set else ""


def saved_options(mix: Mix) -> dict[str, Any]:
    """Return the options that chose a mix's samples, as JSON and without those at their defaults."""
    given = mix.selection if mix.is_filtered else replace(mix.selection, where=None, selection=None)
    options = {
        each.name: getattr(given, each.name) for each in fields(given) if getattr(given, each.name) != each.default
    }
    for name in options.keys() & {"repeats", "weights"}:
        options[name] = {subset: float(amount) for subset, amount in options[name].items()}
    if given.subsets is not None:
        options["subsets"] = sorted(given.subsets)
    if given.selection is not None:
        options["selection"] = without_secrets(os.fspath(given.selection))
    if given.subsets or given.repeats or given.weights:
        options["labels"] = mix.labels
    return options


class State(NamedTuple):
    """What `state_dict` saves: a position, and enough to tell whether a stream has the same epoch."""

    position: Position
    just_finished: bool  # saved during the last step of the epoch before `position`
    seed: int
    shuffle: bool
    pins: list[Pin]
    selection: str  # the mix's fingerprint
    matches: str  # the fingerprint of a filter's matches; empty if it left nothing out
    options: dict[str, Any]  # that chose the samples
    earlier: tuple[Stage, ...]  # of this epoch
    normalisation: str = ""  # as `normalisation_id` gives it

    @property
    def stage(self) -> Stage:
        """The stage that is under way."""
        return Stage(self.pins, self.selection, self.matches, self.position.cursors, self.position.lanes, self.options)

    def to_json(self, *, packed: bool) -> dict[str, object]:
        """Return the state as plain JSON. Only a stream of packs has the key `packs`."""
        of_packs: dict[str, object] = {}
        if packed:
            packs = self.position.packs
            of_packs["packs"] = [*packs.limits, packs.taken, *packs.origin] if packs else []
        selection = f"{self.selection}-{self.matches}" if self.matches else self.selection
        if self.options or self.earlier or self.normalisation:
            selection += " " + msgspec.json.encode(_Details(self.options, self.earlier, self.normalisation)).decode()
        return of_packs | {
            "version": VERSION,
            "epoch": self.position.epoch,
            "step": self.position.step,
            "cursors": list(self.position.cursors),
            "lanes": list(self.position.lanes),
            "bucket": self.position.bucket,
            "run_left": self.position.run_left,
            "just_finished": self.just_finished,
            "seed": self.seed,
            "shuffle": self.shuffle,
            "snapshots": [pin.number for pin in self.pins],
            "checksums": [pin.checksum for pin in self.pins],
            "lineages": [pin.lineage for pin in self.pins],
            "selection": selection,
        }

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "State":
        try:
            version = value["version"]
            if version == VERSION:
                return cls._parse(value)
        except (LookupError, TypeError, ValueError, msgspec.DecodeError):
            raise _invalid() from None
        raise UsageError(f"This state has version {version!r}, not {VERSION}. Upgrade latentcache.")

    @classmethod
    def _parse(cls, value: Mapping[str, Any]) -> "State":
        position = Position(
            epoch=_count(value["epoch"]),
            step=_count(value["step"]),
            cursors=tuple(map(_count, value["cursors"])),
            lanes=tuple(map(_count, value["lanes"])),
            bucket=_count(value["bucket"]),
            run_left=_count(value["run_left"]),
            packs=_parse_packs(value["packs"]) if value.get("packs") else None,
        )
        pins = zip(value["snapshots"], value["checksums"], value["lineages"], strict=True)
        fingerprints, _, text = str(value["selection"]).partition(" ")
        selection, _, matches = fingerprints.partition("-")
        details = msgspec.json.decode(text or "{}", type=_Details)
        return cls(
            position=position,
            just_finished=bool(value["just_finished"]),
            seed=_count(value["seed"]),
            shuffle=bool(value["shuffle"]),
            pins=[Pin(_count(number), str(checksum), str(lineage)) for number, checksum, lineage in pins],
            selection=selection,
            matches=matches,
            options=details.options,
            earlier=details.earlier,
            normalisation=details.normalisation,
        )

    def check_normalisation(self, mix: Mix) -> None:
        """Refuse to go on with batches that are scaled otherwise than those that the model has been trained on."""
        if self.normalisation == normalisation_id(mix):
            return
        for pin, cache in product(self.pins, mix.caches):
            # The state of another cache is refused as such.
            if pin.lineage == cache.snapshot.lineage or is_named_by(pin.checksum, cache):
                raise UsageError(
                    f"Snapshot {cache.snapshot.number} of {cache.storage.root} has another normalisation than this "
                    f"state's snapshot {pin.number}. Pass snapshot={pin.number}, or set the earlier numbers again with "
                    "`latentcache normalise`. To train on with the new ones, call set_epoch and load no state."
                )

    def has_other_matches(self, mix: Mix) -> bool:
        """Return whether an epoch is under way whose filter kept other samples."""
        return bool(self.position.step) and self.matches != mix.matches_fingerprint

    def has_other_mix(self, mix: Mix) -> bool:
        """Return whether an epoch is under way that was made of other samples."""
        return self.has_other_matches(mix) or (bool(self.position.step) and self.selection != mix.fingerprint)

    def check(self, mix: Mix) -> None:
        """Raise unless the position is one in an epoch of these samples."""
        _, step, cursors, lanes, bucket, run_left, packs = self.position
        if not step:
            if cursors or lanes or bucket or run_left or packs or self.earlier:
                raise _invalid()
            return
        if self.has_other_matches(mix):
            raise UsageError(self._explain_other_matches(mix))
        if self.selection != mix.fingerprint:
            raise UsageError(
                "This state was saved in the middle of an epoch with other subsets, repeats, weights or order. "
                f"Pass the same ones, or {_NEW_MIX}."
            )
        self.stage.check_cursors(mix)
        if not (
            bucket < len(cursors) + bool(run_left)
            and (packs is None or (len(packs.origin) == len(cursors) and all(map(le, packs.origin, cursors))))
        ):
            raise _invalid()

    def refuse_caches(self, count: int) -> UsageError:
        """Return the error for a list of caches that has grown, or changed its order."""
        return UsageError(
            f"This state was saved in the middle of an epoch for {len(self.pins)} caches, but the stream reads "
            f"{'them in another order' if count == len(self.pins) else count}. "
            "Pass new_snapshot='now' to go on with the samples not yet seen, or 'next_epoch' to finish the epoch first."
        )

    def refuse_mix(self, error: UsageError) -> UsageError:
        """Return the error for options that select nothing in the older snapshots of the epoch."""
        return self._refuse(error, f"Pass the subsets and filter that it had, or {_NEW_MIX}.")

    def refuse_batches(self, error: UsageError) -> UsageError:
        """Return the error for older snapshots that lack a column or a field that batches are to hold."""
        following = f"set_epoch({self.position.epoch + 1})"
        return self._refuse(error, f"Finish the epoch without that, or call {following} in place of loading the state.")

    def _refuse(self, error: UsageError, remedy: str) -> UsageError:
        """Replace an error's own remedy, which is for the newest snapshot."""
        numbers = " and ".join(str(pin.number) for pin in self.pins)
        return UsageError(
            f"This state was saved in the middle of an epoch of snapshot {numbers}, "
            f"which the options do not fit ({error.cause}). {remedy}"
        )

    def _explain_other_matches(self, mix: Mix) -> str:
        if not mix.matches:
            then, remedy = "a filter", "Pass the same where or selection"
        else:
            then, remedy = "other samples than the filter now selects", "Pass the same filter and subsets"
            pairs = zip(self.pins, mix.caches, strict=True)
            if moved := [str(pin.number) for pin, cache in pairs if pin.number != cache.snapshot.number]:
                remedy += f" (and if the fields have changed, open snapshot {' and '.join(moved)}"
                remedy += " or pass new_snapshot='next_epoch' or 'now')"
        return f"This state was saved in the middle of an epoch with {then}. {remedy}, or {_NEW_MIX}."


def _parse_packs(values: list[object]) -> PackPosition:
    budget, most, patch, taken, *origin = map(_count, values)
    return PackPosition((budget, most, patch), tuple(origin), taken)


def _count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError
    return value


def _invalid() -> UsageError:
    return UsageError("This is not a stream's state. Pass what its state_dict() returned, unchanged.")


def pair_caches(pins: Sequence[Pin], caches: Sequence[Cache]) -> list[int]:
    """Return the index of each pin's cache in a list that may have grown since."""
    if len(pins) > len(caches):
        raise UsageError(
            f"This state is for {len(pins)} caches, but the stream reads {len(caches)}. "
            "To leave one out, keep it in the list, and name the others in subsets=."
        )
    free, indices = dict(enumerate(caches)), []
    for pin in pins:
        own = (
            at for at, each in free.items() if pin.lineage == each.snapshot.lineage or is_named_by(pin.checksum, each)
        )
        if (index := next(own, None)) is None:
            raise foreign(pin, next(iter(free.values())))
        indices.append(index)
        del free[index]
    return indices


def caches_for(saved: State, caches: Mapping[str, Cache], *, may_move: bool) -> dict[str, Cache] | None:
    """Return the state's caches as they are open where they fit it, and older snapshots where not.

    Return None if those are gone and the stream may move on.
    """
    labels, found = list(caches), {}
    for pin, index in zip(saved.pins, pair_caches(saved.pins, [*caches.values()]), strict=True):
        cache = _cache_for(caches[labels[index]], pin, may_move=may_move, mid_epoch=bool(saved.position.step))
        if cache is None:
            return None
        found[labels[index]] = cache
    return found


def pinned_caches(saved: State, caches: Mapping[str, Cache]) -> dict[str, Cache] | None:
    """Return the very snapshots that a state names, with the fields that they had, or None if one is gone."""
    found = dict(caches)
    for (label, cache), pin in zip(caches.items(), saved.pins, strict=True):
        if pin.lineage == cache.snapshot.lineage and pin.number != cache.snapshot.number:
            try:
                found[label] = Cache(cache.storage, pin.number)
            except MissingError:
                logger.warning(_SKIPPED, pin.number, cache.storage.root)
                return None
            if not is_named_by(pin.checksum, found[label]):  # a copy that has gone its own way since
                found[label] = cache
    return found


def _cache_for(cache: Cache, pin: Pin, *, may_move: bool, mid_epoch: bool) -> Cache | None:
    number, checksum, lineage = pin
    if is_named_by(checksum, cache):
        return cache
    root = cache.storage.root
    if lineage != cache.snapshot.lineage or number == cache.snapshot.number:
        raise foreign(pin, cache)
    if may_move and not mid_epoch:
        return cache
    moved = f"This state is for snapshot {number}, but the stream reads snapshot {cache.snapshot.number} of {root}."
    try:
        older = Cache(cache.storage, number)
    except MissingError:
        if not may_move:
            remedy = "Pass new_snapshot='now' to go on with the samples not yet seen, or 'next_epoch' to skip them."
            raise LatentCacheError(f"{moved} Snapshot {number} is gone. {remedy}") from None
        logger.warning(_SKIPPED, number, root)
        return None
    if not is_named_by(checksum, older):
        raise foreign(pin, cache)
    if shards_checksum(older) == shards_checksum(cache):
        return cache
    if not may_move:
        raise LatentCacheError(
            f"{moved} Open snapshot {number} to stay on it, or pass new_snapshot='now' to go on with the samples "
            "not yet seen, or 'next_epoch' to move once its epoch ends."
        )
    return older


def is_named_by(checksum: str, cache: Cache) -> bool:
    """Tell whether a saved checksum is this snapshot's."""
    return checksum in checksums_of(cache)


def foreign(pin: Pin, cache: Cache) -> UsageError:
    return UsageError(
        f"This state is for snapshot {pin.number} of another cache than {cache.storage.root}. Check the path."
    )


def mix_as_begun(saved: State, mix: Mix, with_held_out: Callable[[], Mix]) -> Mix:
    """Return the samples that a saved epoch began with. Release 0.1 kept the files that another cache holds out."""
    if len(mix.caches) == 1 or not saved.has_other_matches(mix):
        return mix
    older = with_held_out()
    return mix if saved.has_other_matches(older) else older
