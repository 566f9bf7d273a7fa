"""Makes whole frames of interlaced ones, at the time of their first field."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, groupby

import av
from av.filter import Graph

Timed = tuple[int, av.VideoFrame]


def deinterlaced(frames: Iterable[Timed]) -> Iterator[Timed]:
    """Frames that are not flagged pass unchanged."""
    for _, run in groupby(frames, lambda timed: (timed[1].width, timed[1].height, timed[1].format.name)):
        for timed in run:
            if timed[1].interlaced_frame:
                yield from _filtered(timed, run)  # noqa: B031  (it takes the rest of the run)
            else:
                yield timed


def _filtered(first: Timed, rest: Iterator[Timed]) -> Iterator[Timed]:
    graph, (_, like) = Graph(), first
    graph.threads = 1
    graph.link_nodes(
        graph.add_buffer(width=like.width, height=like.height, format=like.format, time_base=Fraction(1)),
        graph.add("bwdif", "mode=send_frame:deint=interlaced"),
        graph.add("buffersink"),
    ).configure()
    times: deque[int] = deque()
    for time, frame in chain([first], rest, [(0, None)]):
        times.append(time)
        graph.vpush(frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                whole = graph.vpull()
                yield times.popleft(), whole
