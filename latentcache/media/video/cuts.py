"""Scene cuts, as FFmpeg's `scdet` finds them in small copies of the frames."""

from collections.abc import Iterable, Iterator
from fractions import Fraction

import av
import numpy as np
from av.filter import Graph
from av.video.reformatter import Interpolation, VideoReformatter

from latentcache.sizes import Size

# In percent of the range, by which a frame's change must exceed the last one's. FFmpeg's 10 misses cuts after fast
# motion, and a missed cut costs more than a false one.
_THRESHOLD = 7
SAMPLED = Size(192, 108)  # the pixels that are looked at; the filter then averages nine at a time, against grain


def cuts_among(frames: Iterable[tuple[float, av.VideoFrame | np.ndarray]]) -> Iterator[tuple[float, float]]:
    """Yield for each cut the times of the frames on either side. A frame is FFmpeg's, or pixels of `SAMPLED`."""
    graph, sampler, previous = Graph(), VideoReformatter(), 0.0
    graph.threads = 1
    graph.link_nodes(
        graph.add_buffer(width=SAMPLED.width, height=SAMPLED.height, format="gbrp", time_base=Fraction(1)),
        graph.add("scale", "iw/3:ih/3:flags=area"),
        graph.add("format", "rgb24"),  # of YUV, it would compare only the brightness
        graph.add("scdet", f"threshold={_THRESHOLD}"),
        graph.add("buffersink"),
    ).configure()
    for time, frame in frames:
        if isinstance(frame, np.ndarray):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame[..., :3]), "rgb24")
        graph.vpush(sampler.reformat(frame, *SAMPLED, "gbrp", interpolation=Interpolation.POINT, threads=1))
        if "lavfi.scd.time" in graph.vpull().metadata:
            yield previous, time
        previous = time
