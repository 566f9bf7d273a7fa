"""Scene cuts, as FFmpeg's `scdet` finds them in small copies of the frames.

Decoding takes nearly all the time. So a first pass leaves out the frames that no other depends on, and a second looks
at every frame only where the picture has changed much across such a gap.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import av
import numpy as np
from av.filter import Graph
from av.video.reformatter import Interpolation, VideoReformatter

from latentcache.media.video.decoding import VideoDecoder
from latentcache.media.video.timing import Ticks
from latentcache.sizes import Size

if TYPE_CHECKING:
    from latentcache.media.video.clips import Decoder

Span = tuple[float, float]  # in seconds. A cut is that between the frames on either side of it

# In percent of the range. FFmpeg's own 10 misses cuts after fast motion, and a missed cut costs more than a false one.
_THRESHOLD = 7
_SAMPLED = Size(128, 72)  # the pixels that are looked at; the filter averages four at a time, against grain
_FEW_FRAMES, _EVERY_FRAME = 1, 1000  # ticks a second
_RUN_UP = 0.25  # seconds before a span, since a cut is told from the motion before it


class _Comparison(NamedTuple):
    """How a frame differs from the one that was decoded before it."""

    span: Span
    steps: int  # from the one to the other; more than 1 if frames were left out
    difference: float
    score: float  # the lesser of the difference and of its change from the last one


def cuts_in(spans: Sequence[Span], opened: Callable[[], AbstractContextManager["Decoder"]]) -> list[Span]:
    """Return the cuts in some spans of the video that `opened` gives."""
    cuts, doubtful, last = [], [], _Comparison((0, 0), 1, 0, 0)
    with opened() as decoder:
        for change in _changes(_frames(decoder, spans, _FEW_FRAMES)):
            if change.steps == 1 and change.score >= _THRESHOLD and (last.steps == 1 or _rises(change, last, 1)):
                cuts.append(change.span)
            elif max(change.steps, last.steps) > 1 and (change.score >= _THRESHOLD or _rises(change, last, last.steps)):
                doubtful.append(change.span)
            last = change
    if doubtful := _within(spans, doubtful):
        with opened() as decoder:
            changes = _changes(_frames(decoder, doubtful, _EVERY_FRAME))
            cuts += _within(doubtful, [change.span for change in changes if change.score >= _THRESHOLD])
    return sorted(_within(spans, cuts))


def _rises(change: _Comparison, last: _Comparison, steps: int) -> bool:
    """Tell whether a change stands out from the motion before it, taken as so many steps."""
    return change.difference - last.difference / steps >= _THRESHOLD


def _within(spans: Sequence[Span], cuts: Iterable[Span]) -> list[Span]:
    begins, ends = np.array(spans).T
    return [cut for cut in cuts if ((begins < cut[1]) & (cut[0] < ends)).any()]


def _frames(decoder: "Decoder", spans: Sequence[Span], fps: int) -> Iterator[tuple[float, int, av.VideoFrame]]:
    """Yield the frames that are decoded to show these spans at a rate, each after its time and its `steps`."""
    bounds = ((max(begin - _RUN_UP, 0) * fps, end * fps) for begin, end in spans)
    ticks, before = Ticks([range(math.floor(begin), math.ceil(end) + 1) for begin, end in bounds], fps), 0.0
    for time, frame in decoder.frames(ticks):
        wanted = ticks.next_from(math.floor(before * fps))
        if frame is None or wanted == math.inf:
            return
        if wanted <= time * fps and isinstance(decoder, VideoDecoder):
            yield time, 1 + decoder.frames_between(before, time), frame
        elif wanted <= time * fps:
            pixels = np.ascontiguousarray(decoder.render(frame, _SAMPLED, (0, 0, 0))[..., :3])
            yield time, 1, av.VideoFrame.from_ndarray(pixels, "rgb24")
        before = time


def _changes(frames: Iterable[tuple[float, int, av.VideoFrame]]) -> Iterator[_Comparison]:
    graph, sampler, before = Graph(), VideoReformatter(), 0.0
    graph.threads = 1
    graph.link_nodes(
        graph.add_buffer(width=_SAMPLED.width, height=_SAMPLED.height, format="gbrp", time_base=Fraction(1)),
        graph.add("scale", "iw/2:ih/2:flags=area"),
        graph.add("format", "rgb24"),  # of YUV, it would compare only the brightness
        graph.add("scdet"),
        graph.add("buffersink"),
    ).configure()
    for time, steps, frame in frames:
        graph.vpush(sampler.reformat(frame, *_SAMPLED, "gbrp", interpolation=Interpolation.POINT, threads=1))
        found = graph.vpull().metadata
        yield _Comparison((before, time), steps, float(found["lavfi.scd.mafd"]), float(found["lavfi.scd.score"]))
        before = time
