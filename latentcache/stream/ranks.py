"""Which share of each batch is this process's, and whether all ranks mean the same stream."""

import functools
import json
import logging
import os
from collections import Counter
from typing import Any, NamedTuple

import torch.distributed as dist

from latentcache.errors import LatentCacheError, UsageError
from latentcache.hashing import digest_json
from latentcache.store import Cache
from latentcache.stream.options import whole_number

logger = logging.getLogger(__name__)

# torchrun and what wraps it, srun, mpirun. A batch script has SLURM_NTASKS too, but is one process.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)
_streams: Counter[tuple[str, int]] = Counter()  # ranks open theirs in the same order, so the count pairs them up


class Share(NamedTuple):
    rank: int
    world_size: int


class Peers:
    """This process's place among the ranks that share a stream."""

    def __init__(self, rank: int | None, world_size: int | None, group: Any, *, pinned: bool) -> None:
        self._given = _given_share(rank, world_size, group)
        self._members = None if group is None else digest_json(dist.get_process_group_ranks(group)).hex()
        self._pinned, self._compared = pinned, False
        self.refresh()

    def refresh(self) -> Share:
        self.share = self._given or _launched_share()
        return self.share

    @property
    def due(self) -> bool:
        """Whether there are other ranks to compare with, for the first time."""
        return not self._compared and self.share.world_size > 1 and _is_connected()

    def compare(self, cache: Cache, facts: dict[str, Any]) -> None:
        """Raise unless these facts are those of the first rank to open this stream.

        They go through the job's key-value store. A collective would hang whenever only some ranks open a stream.
        """
        # Given only a rank and a size, other processes may be other teams with other data.
        team = self._members or (cache.storage.root if self._given else "all")
        scope = f"latentcache/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{self.share.world_size}/{team}"
        _streams[scope, self.share.rank] += 1
        key, rank = f"{scope}/{_streams[scope, self.share.rank]}", dist.get_rank()
        store = dist.distributed_c10d._get_default_store()
        first, theirs = json.loads(store.compare_set(key, "", json.dumps([rank, facts])))
        for name, ours in facts.items():
            if theirs[name] != ours:
                remedy = "Pass snapshot= to pin one." if name == "snapshot" else "Give every rank the same options."
                raise LatentCacheError(
                    f"The ranks disagree: rank {rank} has {name} {ours}, but rank {first} has {theirs[name]}. {remedy}"
                )
        self._compared = True

    def warn_if_unchecked(self, cache: Cache) -> None:
        if self.share.world_size > 1 and not (self._compared or self._pinned):
            _warn_unchecked(cache.storage.root, cache.snapshot.number)


def _given_share(rank: int | None, world_size: int | None, group: Any) -> Share | None:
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
