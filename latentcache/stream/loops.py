"""A stream has one place, so only one loop at a time can move it."""

import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Generator
from typing import Self

from latentcache.errors import UsageError

_OVERTAKEN = (
    "Another loop has taken batches from this stream since this loop's last one, so samples would be lost or "
    "repeated. Do not nest loops over one stream or share it between threads: make a stream for each."
)
_FORKED = (
    "This loop over a stream began before the process forked, and its reading threads stayed in the parent. "
    "Begin a new loop in the child."
)


class Loops:
    """What the loops over one stream share. A copy of the stream has none."""

    def __init__(self) -> None:
        self.open: weakref.WeakSet[Loop] = weakref.WeakSet()
        # By process, since a fork copies a lock that is held, but not its holder.
        self.locks: defaultdict[int, threading.RLock] = defaultdict(threading.RLock)
        self.mover: object = None  # marks the loop that moved the stream last; None if the user did

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Loops, ()

    def close(self) -> None:
        for loop in list(self.open):
            loop.close()


class Loop:
    """The iterator of a stream. A new one takes over, and those before it must then not go on."""

    def __init__(self, loops: Loops, batches: Generator[object, None, None]) -> None:
        self._loops, self._batches = loops, batches
        self._mark = object()  # the stream must not hold the loop itself, or `break` would not end its threads
        self._process: int | None = None  # in which it is under way
        loops.open.add(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> object:
        loops, process = self._loops, os.getpid()
        if self._process not in (None, process):
            raise UsageError(_FORKED)
        with loops.locks[process]:
            if self not in loops.open:
                raise StopIteration
            try:
                if self._process and loops.mover not in (None, self._mark):
                    raise UsageError(_OVERTAKEN)
                self._process, loops.mover = process, self._mark
                return next(self._batches)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        with self._loops.locks[os.getpid()]:
            self._loops.open.discard(self)
            self._batches.close()
