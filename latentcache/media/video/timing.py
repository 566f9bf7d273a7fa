"""Which frame is shown at each tick. Tick `k` is `k / fps` seconds after a video's first frame."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from latentcache.sizes import Size

_ROUNDING = 0.001  # Matroska keeps its times in milliseconds
_MULTIPLES = (1, 2, 3, 4, 1 / 2)  # of the clips' rate, as after interpolation

T = TypeVar("T")


class VideoInfo(NamedTuple):
    size: Size  # as displayed: upright, and with square pixels
    duration: float  # seconds from the start of the first frame to the end of the last
    rate: float  # its own frames a second, as a mean over its opening
    revision: int = 0  # of the last change to decoding that gave this file other frames. It is a part of its clips' ids
    is_for_one_rate: bool = False  # whether `duration` may differ for clips of another rate


def frame_count(duration: float, fps: float) -> int:
    """Return the length of a video at this rate."""
    return max(1, math.floor(duration * fps + 0.5))


def first_tick(time: float, previous: float, fps: float) -> int:
    """Return the first tick at which the frame of this time, or a later one, is shown.

    The nearest frame wins, and the earlier of two that are equally near. None comes more than half a tick early, so a
    picture that is held for long stays until its time is up.
    """
    lead = min(time - previous, 1 / fps) / 2
    return math.ceil((time - max(lead - _ROUNDING, lead / 2)) * fps)


def rounding_correction(steps: Iterable[float], unit: float, fps: float | None) -> float | None:
    """Return the factor that undoes a writer's rounding of each frame's time, as of 62.5 ms to 62. None suits any rate.

    It differs from 1 where all `steps` are one number of whole `unit`s, or multiples of it, and that number is what the
    clips' rate, or a simple multiple of that, is rounded or cut to. Times that are rounded up and down in turn add up
    rightly as they are.
    """
    units = {round(step / unit, 3) for step in steps}
    least = min(units, default=0)
    if not (fps and least >= 1 and least % 1 == 0 and all(each % least == 0 for each in units)):
        return None
    is_whole_rate = round(1 / (least * unit), 3) % 1 == 0
    if is_whole_rate and unit < 0.01:  # 25 a second is meant, except that a GIF has no other way to say 24
        return None
    for multiple in _MULTIPLES[:1] if is_whole_rate else _MULTIPLES:
        exact = round(1 / (fps * multiple * unit), 9)
        if least != exact and least in (math.floor(exact), math.floor(exact + 0.5)) and 0.899 < least / exact < 1.101:
            return 1 / (fps * multiple * unit * least)
    return 1


class Ticks:
    """The ticks that some clip needs."""

    def __init__(self, wanted: Iterable[range], fps: float) -> None:
        self.fps = fps
        self._starts: list[int] = []
        self._stops: list[int] = []
        for ticks in sorted(wanted, key=lambda ticks: ticks.start):
            if self._stops and ticks.start <= self._stops[-1]:
                self._stops[-1] = max(self._stops[-1], ticks.stop)
            else:
                self._starts.append(ticks.start)
                self._stops.append(ticks.stop)

    def next_from(self, tick: int) -> float:
        """Return the first needed tick that is not before this one, or infinity."""
        index = bisect_right(self._stops, tick)
        return max(tick, self._starts[index]) if index < len(self._starts) else math.inf

    def take(self, previous: float, time: float, following: float) -> bool:
        """Return whether any needed tick shows the frame at `time`, given its neighbours' times."""
        return self.next_from(first_tick(time, previous, self.fps)) < first_tick(following, time, self.fps)

    def assign(self, frames: Iterable[tuple[float, T | None]]) -> Iterator[tuple[int, T]]:
        """Yield each needed tick with its frame. `frames` have their times, and end with the duration and None."""
        shown, since, tick = None, 0.0, self.next_from(0)
        for time, frame in frames:
            if shown is not None:
                if frame is not None and time <= since:
                    continue  # as a player drops a frame that is late
                stop = frame_count(time, self.fps) if frame is None else first_tick(time, since, self.fps)
                while tick < stop:
                    yield int(tick), shown
                    tick = self.next_from(int(tick) + 1)
                if tick == math.inf:
                    return
            shown, since = frame, time
