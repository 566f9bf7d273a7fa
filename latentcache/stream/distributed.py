"""A stream on several ranks: which share of each batch is this process's, and whether the ranks agree.

They must open the same stream, and begin each loop at the same step. When a loop begins, nothing tells a look at one
batch from training, and a barrier would hang whenever only some ranks look. So from its second batch on, for a few
steps, each rank posts the progress of its loop in the job's key-value store, and reads that of others.
"""

import functools
import json
import logging
import os
import secrets
import time
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import torch.distributed as dist

from latentcache.cache import Cache
from latentcache.cache.cache import snapshot_number
from latentcache.checks import whole_number
from latentcache.errors import LatentCacheError, UsageError
from latentcache.hashing import digest_json
from latentcache.ranks import LAUNCHERS, compute_once, forget_result, get_or_set, launcher_number

logger = logging.getLogger(__name__)

# Ranks open their streams in the same order, so the count pairs them up.
_streams_opened: Counter[tuple[str, int]] = Counter()
_looks: Counter[tuple[str, int]] = Counter()  # for snapshots, likewise
_PROCESS = secrets.token_hex(8)

WATCHED_STEPS = 32
_WAIT_SECONDS = 5.0  # for ranks that are behind. In training the step itself would wait for them
_REPORTING_RANKS = 8  # the ranks that report. Any rank that differs from the others differs from one of these
_POLL_SECONDS = 0.001
RESULT_SECONDS = 600.0  # for which a result stays in the store, or a job that often refreshes would fill its memory


class Share(NamedTuple):
    """A process's data-parallel rank, and the number of ranks."""

    rank: int
    world_size: int


class LoopProgress(NamedTuple):
    """How far one rank has come in its current loop."""

    epoch: int
    step: int  # where it began
    taken: int  # batches, with the one that is being handed out
    loops: int  # that the stream has had before
    jumps: int  # that `set_epoch` and `load_state_dict` have made

    def began_with(self, other: "LoopProgress") -> bool:
        return (self.epoch, self.step) == (other.epoch, other.step)

    def contradicts(self, other: "LoopProgress") -> bool:
        """Return whether the loops began at different steps, beyond what one rank's being ahead can explain."""
        if self.began_with(other):
            return False
        if self.loops == other.loops == 0 and self.taken == other.taken == WATCHED_STEPS:
            return True
        early, late = sorted((self, other))
        return (early.epoch, early.jumps) == (late.epoch, late.jumps) and early.step + early.taken > late.step

    def is_behind(self, other: "LoopProgress") -> bool:
        """Return whether this loop's next steps may yet show a contradiction."""
        earlier_loop = self.epoch < other.epoch and self.loops < other.loops
        return not self.began_with(other) and (earlier_loop or self.taken < other.taken)


class _Rendezvous(NamedTuple):
    """Where a stream's ranks meet in the job's store, and what they must agree on."""

    key: str
    facts: dict[str, object]
    process: int


class Peers:
    """This process's rank among those that share a stream, and its checks against the others."""

    def __init__(
        self, rank: int | None, world_size: int | None, group: "dist.ProcessGroup | None", *, pinned: bool
    ) -> None:
        self._given = _given_share(rank, world_size, group)
        self._group_id = None if group is None else digest_json(dist.get_process_group_ranks(group)).hex()
        self.pinned, self._compared = pinned, False
        self._rendezvous: _Rendezvous | None = None
        self._board: _ProgressBoard | None = None
        self._wait_seconds = _WAIT_SECONDS
        self._computed: dict[str, float] = {}  # when, by the result's key
        self.refresh()

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_rendezvous": None, "_board": None, "_computed": {}}  # a copy goes its own way

    def refresh(self) -> Share:
        """Look up the share again, since a framework may start its ranks after the stream is made."""
        self.share = self._given or _launched_share()
        return self.share

    @property
    def due(self) -> bool:
        """Whether there are other ranks to compare with, for the first time."""
        return not self._compared and self.share.world_size > 1 and _is_connected()

    def store(self) -> "dist.Store | None":
        """Return the job's key-value store, or None if there are no other ranks to reach through it."""
        return _store() if self.share.world_size > 1 and _is_connected() else None

    def compute(self, key: str, work: Callable[[], bytes]) -> bytes:
        """Return the result of work that follows from its key, and that one rank does for all."""
        store, key = self.store(), f"latentcache/{key}"
        if store is None:
            return work()
        for old in [old for old, when in self._computed.items() if time.monotonic() - when > RESULT_SECONDS]:
            forget_result(store, old)
            del self._computed[old]

        def noted() -> bytes:
            result, self._computed[key] = work(), time.monotonic()
            return result

        return compute_once(store, key, noted)

    def find_snapshots(
        self, caches: Sequence[Cache], snapshot: int | str | None, stream: str, step: tuple[int, int]
    ) -> list[int]:
        """Return each cache's newest snapshot, or the one named, as the first rank to ask saw it.

        All ranks whose `stream` is the same agree, in whichever group, since tensor parallelism needs equal batches.
        """

        def look() -> bytes:
            return json.dumps([step, [snapshot_number(cache.storage, snapshot) for cache in caches]]).encode()

        if self.store() is None:
            return json.loads(look())[1]
        which = digest_json([stream, self.share.world_size, *(cache.snapshot.lineage for cache in caches)]).hex()
        _looks[which, self.share.rank] += 1
        theirs, numbers = json.loads(
            self.compute(f"newest/{_attempt()}/{which}/{_looks[which, self.share.rank]}", look)
        )
        if tuple(theirs) != step:
            raise LatentCacheError(
                f"The ranks are out of step: rank {self.share.rank} refreshes at step {step[1]} of epoch {step[0]}, "
                f"but another did at step {theirs[1]} of epoch {theirs[0]}. Call refresh on all ranks at the same step."
            )
        return numbers

    def compare(self, cache: Cache, facts: dict[str, object]) -> None:
        """Raise unless these facts are those of the first rank to open this stream.

        They go through the job's key-value store. A collective would hang whenever only some ranks open a stream.
        """
        # Given only a rank and a size, other processes may be other teams with other data.
        team = self._group_id or (cache.storage.root if self._given else "all")
        scope = f"{self.share.world_size}/{team}"
        _streams_opened[scope, self.share.rank] += 1
        self._rendezvous = _Rendezvous(f"{scope}/{_streams_opened[scope, self.share.rank]}", facts, os.getpid())
        _compare_facts(self._rendezvous)
        self._compared = True

    def watch(self, start: LoopProgress) -> Generator[None, None, None]:
        """Yield before each batch of a loop; raise if the other ranks began theirs at another step."""
        yield
        if not (self._rendezvous and self._can_use_store()):
            return
        # Meeting again finds the others even if this rank came first to a store that held an earlier attempt.
        board = self._board = _ProgressBoard(_store, _compare_facts(self._rendezvous), *self.share)
        wait_seconds = self._wait_seconds
        for taken in range(2, WATCHED_STEPS + 1):
            others_are_late = self._can_use_store() and not board.check(start._replace(taken=taken), wait_seconds)
            if others_are_late and wait_seconds:
                wait_seconds, self._wait_seconds = 0, wait_seconds / 2  # the others may never read this stream
            yield

    def withdraw(self) -> None:
        """Retract this rank's progress, which no longer holds once the stream is sent to another position."""
        if self._board and self._can_use_store():
            self._board.publish(None)

    def _can_use_store(self) -> bool:
        # A forked child must not use its parent's socket.
        return self._rendezvous is not None and self._rendezvous.process == os.getpid() and _is_connected()

    def warn_if_unchecked(self, cache: Cache) -> None:
        if self.share.world_size > 1 and not (self._compared or self.pinned):
            _warn_unchecked(cache.storage.root, cache.snapshot.number)


class _ProgressBoard:
    """The progress that one stream's ranks have posted in the job's key-value store."""

    def __init__(self, store: Callable[[], "dist.Store"], prefix: str, rank: int, world_size: int) -> None:
        self._store, self._rank = store, rank  # holding the store itself would keep it alive after its group
        self._keys = [f"{prefix}/loop/{reporter}" for reporter in range(min(world_size, _REPORTING_RANKS))]

    def publish(self, ours: LoopProgress | None) -> None:
        if self._rank < len(self._keys):
            self._store().set(self._keys[self._rank], json.dumps(ours))

    def check(self, ours: LoopProgress, wait_seconds: float) -> bool:
        """Raise if a rank contradicts this one. Return False if some stay behind for more than `wait_seconds`."""
        self.publish(ours)
        deadline = time.monotonic() + wait_seconds
        while not self._have_caught_up(ours):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _have_caught_up(self, ours: LoopProgress) -> bool:
        texts = [get_or_set(self._store(), key, "null") for key in self._keys]
        reports = [LoopProgress(*fields) if fields else None for fields in map(json.loads, texts)]
        for rank, theirs in enumerate(reports):
            if theirs and rank != self._rank and ours.contradicts(theirs):
                raise LatentCacheError(
                    f"The ranks are out of step: rank {self._rank} began this loop at step {ours.step} of epoch "
                    f"{ours.epoch}, but rank {rank} at step {theirs.step} of epoch {theirs.epoch}. Take batches and "
                    "load states on all ranks alike. After looking at a batch on one rank, call set_epoch there."
                )
        return all(theirs and not theirs.is_behind(ours) for theirs in reports)


def _given_share(rank: int | None, world_size: int | None, group: "dist.ProcessGroup | None") -> Share | None:
    if group is not None:
        if rank is not None or world_size is not None:
            raise UsageError("Give group, or rank and world_size, not both.")
        if not isinstance(group, dist.ProcessGroup):
            raise UsageError("group must be a process group that this rank belongs to, such as mesh.get_group('dp').")
        return Share(dist.get_rank(group), dist.get_world_size(group))
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise UsageError("Give rank and world_size together, or neither.")
    return _checked_share(whole_number("rank", rank, least=0), whole_number("world_size", world_size, least=1))


def _launched_share() -> Share:
    """Return this process's share by its process group, or else by its launcher's variables."""
    if _is_connected():
        return Share(dist.get_rank(), dist.get_world_size())
    for launcher in LAUNCHERS:
        if launcher.is_present():
            try:
                rank, world_size = launcher_number(launcher.rank), launcher_number(launcher.world_size)
            except UsageError as error:
                raise UsageError(f"{error} Unset it, or pass rank and world_size.") from None
            return _checked_share(rank, world_size)
    return Share(0, 1)


def _checked_share(rank: int, world_size: int) -> Share:
    if rank >= world_size:
        raise UsageError(f"rank must be less than world_size, but they are {rank} and {world_size}.")
    return Share(rank, world_size)


def _compare_facts(rendezvous: _Rendezvous) -> str:
    """Raise unless the facts are the first rank's. Return the stream's key in this attempt of the job."""
    key, rank = f"latentcache/stream/{_attempt()}/{rendezvous.key}", dist.get_rank()
    first_rank, theirs = json.loads(get_or_set(_store(), key, json.dumps([rank, rendezvous.facts])))
    for name, ours in rendezvous.facts.items():
        if theirs[name] != ours:
            remedy = "Pass snapshot= to pin one." if name == "snapshot" else "Give every rank the same options."
            raise LatentCacheError(
                f"The ranks disagree: rank {rank} has {name} {ours}, but rank {first_rank} has {theirs[name]}. {remedy}"
            )
    return key


def _attempt() -> int:
    """Return how often the job has been restarted.

    torchrun keeps its store over a restart, and its own count of them differs between nodes.
    A process that finds its rank claimed by another knows that the attempt is over, and begins the next for all.
    """
    store, key = _store(), "latentcache/stream/attempt"
    attempt = int(get_or_set(store, key, "0"))
    while get_or_set(store, f"{key}/{attempt}/{dist.get_rank()}", _PROCESS) != _PROCESS:
        attempt = int(store.compare_set(key, str(attempt), str(attempt + 1)))
    return attempt


def _store() -> "dist.Store":
    """Return the job's key-value store, to which torch has no public way."""
    return dist.distributed_c10d._get_default_store()


def _is_connected() -> bool:
    return dist.is_available() and dist.is_initialized()


@functools.cache
def _warn_unchecked(root: str, number: int) -> None:
    logger.warning(
        "Without a torch.distributed process group, the ranks cannot check that they opened the same snapshot of %s. "
        "This one has snapshot %d; pass snapshot= to pin it.",
        root,
        number,
    )
