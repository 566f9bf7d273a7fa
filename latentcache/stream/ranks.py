"""Which share of each batch is this process's, and whether all ranks mean the same stream."""

import functools
import json
import logging
import os
import secrets
from collections import Counter
from collections.abc import Generator
from typing import NamedTuple

import torch.distributed as dist

from latentcache.cache import Cache
from latentcache.checks import whole_number
from latentcache.errors import LatentCacheError, UsageError
from latentcache.hashing import digest_json
from latentcache.stream.lockstep import PATIENCE_SECONDS, WATCHED_STEPS, LoopNotice, Witnesses

logger = logging.getLogger(__name__)

# torchrun and what wraps it, srun, mpirun. A batch script has SLURM_NTASKS too, but is one process.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)
_streams: Counter[tuple[str, int]] = Counter()  # ranks open theirs in the same order, so the count pairs them up
_PROCESS = secrets.token_hex(8)


class Share(NamedTuple):
    rank: int
    world_size: int


class _Meeting(NamedTuple):
    """Where a stream's ranks meet in the job's store, and what they must agree on."""

    key: str
    facts: dict[str, object]
    process: int


class Peers:
    """This process's place among the ranks that share a stream."""

    def __init__(
        self, rank: int | None, world_size: int | None, group: "dist.ProcessGroup | None", *, pinned: bool
    ) -> None:
        self._given = _given_share(rank, world_size, group)
        self._group_id = None if group is None else digest_json(dist.get_process_group_ranks(group)).hex()
        self._pinned, self._compared = pinned, False
        self._meeting: _Meeting | None = None
        self._witnesses: Witnesses | None = None
        self._patience = PATIENCE_SECONDS
        self.refresh()

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_meeting": None, "_witnesses": None}  # a copy goes its own way

    def refresh(self) -> Share:
        self.share = self._given or _launched_share()
        return self.share

    @property
    def due(self) -> bool:
        """Whether there are other ranks to compare with, for the first time."""
        return not self._compared and self.share.world_size > 1 and _is_connected()

    def store(self) -> "dist.Store | None":
        """The job's key-value store, if there are other ranks to meet there."""
        return _store() if self.share.world_size > 1 and _is_connected() else None

    def compare(self, cache: Cache, facts: dict[str, object]) -> None:
        """Raise unless these facts are those of the first rank to open this stream.

        They go through the job's key-value store. A collective would hang whenever only some ranks open a stream.
        """
        # Given only a rank and a size, other processes may be other teams with other data.
        team = self._group_id or (cache.storage.root if self._given else "all")
        scope = f"{self.share.world_size}/{team}"
        _streams[scope, self.share.rank] += 1
        self._meeting = _Meeting(f"{scope}/{_streams[scope, self.share.rank]}", facts, os.getpid())
        _meet(self._meeting)
        self._compared = True

    def watch(self, start: LoopNotice) -> Generator[None, None, None]:
        """Advanced before each batch of a loop, this raises if the other ranks began theirs at another place."""
        yield
        if not (self._meeting and self._can_meet()):
            return
        # Meeting again finds the others even if this rank came first to a store that held an earlier attempt.
        witnesses = self._witnesses = Witnesses(_store, _meet(self._meeting), *self.share)
        patience = self._patience
        for taken in range(2, WATCHED_STEPS + 1):
            others_are_late = self._can_meet() and not witnesses.check(start._replace(taken=taken), patience)
            if others_are_late and patience:
                patience, self._patience = 0, patience / 2  # the others may never read this stream
            yield

    def withdraw(self) -> None:
        """The stream was sent elsewhere, so its last loop no longer says where this rank is."""
        if self._witnesses and self._can_meet():
            self._witnesses.publish(None)

    def _can_meet(self) -> bool:
        # A forked child must not use its parent's socket.
        return self._meeting is not None and self._meeting.process == os.getpid() and _is_connected()

    def warn_if_unchecked(self, cache: Cache) -> None:
        if self.share.world_size > 1 and not (self._compared or self._pinned):
            _warn_unchecked(cache.storage.root, cache.snapshot.number)


def _meet(meeting: _Meeting) -> str:
    """Compare the facts, and give the stream's key in this attempt of the job."""
    key, rank = f"latentcache/stream/{_attempt()}/{meeting.key}", dist.get_rank()
    first_rank, theirs = json.loads(_store().compare_set(key, "", json.dumps([rank, meeting.facts])))
    for name, ours in meeting.facts.items():
        if theirs[name] != ours:
            remedy = "Pass snapshot= to pin one." if name == "snapshot" else "Give every rank the same options."
            raise LatentCacheError(
                f"The ranks disagree: rank {rank} has {name} {ours}, but rank {first_rank} has {theirs[name]}. {remedy}"
            )
    return key


def _attempt() -> int:
    """How often the job has been restarted. torchrun keeps its store then, and its own count differs between nodes.

    A process that finds its seat taken knows that the attempt is over, and begins the next for all.
    """
    store, key = _store(), "latentcache/stream/attempt"
    attempt = int(store.compare_set(key, "", "0"))
    while store.compare_set(f"{key}/{attempt}/{dist.get_rank()}", "", _PROCESS).decode() != _PROCESS:
        attempt = int(store.compare_set(key, str(attempt), str(attempt + 1)))
    return attempt


def _store() -> "dist.Store":
    """torch has no public way to the job's store."""
    return dist.distributed_c10d._get_default_store()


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
    return _checked(whole_number("rank", rank, least=0), whole_number("world_size", world_size, least=1))


def _launched_share() -> Share:
    if _is_connected():
        return Share(dist.get_rank(), dist.get_world_size())
    for rank, size in _LAUNCHERS:
        if rank in os.environ and size in os.environ:
            if not (os.environ[rank].isdecimal() and os.environ[size].isdecimal()):
                raise UsageError(f"{rank} and {size} must be whole numbers. Unset them, or pass rank and world_size.")
            return _checked(int(os.environ[rank]), int(os.environ[size]))
    return Share(0, 1)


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


def _checked(rank: int, world_size: int) -> Share:
    if rank >= world_size:
        raise UsageError(f"rank must be less than world_size, but they are {rank} and {world_size}.")
    return Share(rank, world_size)
