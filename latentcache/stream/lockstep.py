"""Whether the ranks began a loop at the same place.

When a loop begins, nothing tells a look at one batch from training, and a barrier would hang whenever only some ranks
look. So from its second batch on, for a few steps, each rank posts a notice of its loop and reads those of others.
"""

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from latentcache.errors import LatentCacheError

if TYPE_CHECKING:
    from torch.distributed import Store

WATCHED_STEPS = 32
PATIENCE_SECONDS = 5.0  # for ranks that are behind. In training the step itself would wait for them
_WITNESSES = 8  # the ranks that report. Any rank that differs from the others differs from one of these
_POLL_SECONDS = 0.001


class LoopNotice(NamedTuple):
    """One rank's current loop."""

    epoch: int
    step: int  # where it began
    taken: int  # batches, with the one that is being handed out
    loops: int  # that the stream has had before
    jumps: int  # that `set_epoch` and `load_state_dict` have made

    def began_with(self, other: "LoopNotice") -> bool:
        return (self.epoch, self.step) == (other.epoch, other.step)

    def contradicts(self, other: "LoopNotice") -> bool:
        """Ranks may run at any speed, so a difference counts only if being ahead cannot explain it."""
        if self.began_with(other):
            return False
        if self.loops == other.loops == 0 and self.taken == other.taken == WATCHED_STEPS:
            return True
        early, late = sorted((self, other))
        return (early.epoch, early.jumps) == (late.epoch, late.jumps) and early.step + early.taken > late.step

    def is_behind(self, other: "LoopNotice") -> bool:
        """Whether its next steps may yet show a contradiction."""
        earlier_loop = self.epoch < other.epoch and self.loops < other.loops
        return not self.began_with(other) and (earlier_loop or self.taken < other.taken)


class Witnesses:
    """The notices of one stream's ranks, in the job's key-value store."""

    def __init__(self, store: Callable[[], "Store"], prefix: str, rank: int, world_size: int) -> None:
        self._store, self._rank = store, rank  # holding the store itself would keep it alive after its group
        self._keys = [f"{prefix}/loop/{witness}" for witness in range(min(world_size, _WITNESSES))]

    def publish(self, ours: LoopNotice | None) -> None:
        if self._rank < len(self._keys):
            self._store().set(self._keys[self._rank], json.dumps(ours))

    def check(self, ours: LoopNotice, patience: float) -> bool:
        """Raise if a rank contradicts this one. False if some stayed behind for longer than `patience` seconds."""
        self.publish(ours)
        deadline = time.monotonic() + patience
        while not self._have_caught_up(ours):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _have_caught_up(self, ours: LoopNotice) -> bool:
        texts = (self._store().compare_set(key, "", "null") for key in self._keys)  # `get` would wait for the key
        notices = [LoopNotice(*fields) if fields else None for fields in map(json.loads, texts)]
        for rank, theirs in enumerate(notices):
            if theirs and rank != self._rank and ours.contradicts(theirs):
                raise LatentCacheError(
                    f"The ranks are out of step: rank {self._rank} began this loop at step {ours.step} of epoch "
                    f"{ours.epoch}, but rank {rank} at step {theirs.step} of epoch {theirs.epoch}. Take batches and "
                    "load states on all ranks alike. After looking at a batch on one rank, call set_epoch there."
                )
        return all(theirs and not theirs.is_behind(ours) for theirs in notices)
