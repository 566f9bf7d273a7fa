"""A video's frames with their times, as FFmpeg decodes and deinterlaces them."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, groupby, islice, pairwise
from typing import cast

import av
import numpy as np
from av.filter import Graph

from latentcache import limits
from latentcache.errors import BadInputError
from latentcache.media.images.colour import Colour
from latentcache.media.images.headers import check_size, turned
from latentcache.media.images.tones import LINEAR
from latentcache.media.video.containers import DAMAGED, TRUNCATED
from latentcache.media.video.demuxing import Track, decoder_options, is_unseen, without_gaps
from latentcache.media.video.rendering import Renderer, check_colours, find_orientation
from latentcache.media.video.timing import Ticks, VideoInfo, rounding_correction
from latentcache.sizes import Size

_ORDER_PACKETS = 16  # enough to see whether times are reordered
_RATE_PACKETS = 150
_TAIL_PACKETS, _TAIL_BYTES = 600, 32 * limits.MIB
_UNDECODED_END = 0.5  # seconds of last packets that may give no frame, as those that only repeat one do
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own ignore WebM's alpha

_Timed = tuple[int, av.VideoFrame]


class VideoDecoder:
    """A video whose first frame has been decoded, since only that tells how it is turned and when it begins."""

    def __init__(self, track: Track, max_pixels: int | None, fps: float | None, rough: bool = False) -> None:
        """With `rough`, the frames keep their blocks' edges, which is quicker."""
        self._track, self._codec = track, _decoder(track, max_pixels)
        if rough:
            self._codec.options["skip_loop_filter"] = "all"
        self._rest = track.packets()
        self._head = list(islice(self._rest, _ORDER_PACKETS))
        times = [packet.pts or 0 for packet in self._head]
        # A stream that was wrapped without its times of showing has them in the order of storage.
        self._reorders_times = bool(track.stream.codec_context.has_b_frames) and times == sorted(times)
        steps = [(later - time) * track.unit for time, later in pairwise(sorted(set(times)))]
        # A finer clock may hold times that were rounded before, and a coarse one counts whole frames.
        correction = rounding_correction(steps, track.unit if 0.001 < track.unit < 0.002 else 0.001, fps)
        track.unit *= correction or 1
        self._is_for_one_rate = correction is not None
        self._unassigned_times: list[int] = []
        self._ticks: Ticks | None = None
        self._may_skip = self._codec.name == "h264" and not self._reorders_times

        self._read: list[av.Packet] = []
        first = next(self._decoded(chain(self._head, self._remembered())), None)
        if first is None:
            raise BadInputError(DAMAGED)
        self._origin, frame = first
        self._head += self._read
        self._restart()
        self._stored, self._aspect = (frame.width, frame.height), self._aspect_of(frame)
        check_colours(frame)
        self._revision = int(correction not in (None, 1) or frame.color_trc == LINEAR)
        self.orientation = find_orientation(frame)
        stored = Size(max(1, round(frame.width * (track.stream.sample_aspect_ratio or 1))), frame.height)
        check_size(stored, limits.PIXELS if max_pixels is None else max_pixels)
        self._size, self._renderer = turned(stored, self.orientation), Renderer()

    def _remembered(self) -> Iterator[av.Packet]:
        size = 0
        for packet in self._rest:
            self._read.append(packet)
            yield packet
            if (size := size + packet.size) > limits.IMAGE_BYTES:
                return

    def info(self) -> VideoInfo:
        track, times, tail, size = self._track, set(), deque[av.Packet](), 0
        for count, packet in enumerate(self._packets()):
            if count < _RATE_PACKETS and not packet.is_discard:
                times.add(packet.pts or 0)
            if count == _RATE_PACKETS:
                times = set(sorted(times)[:-_ORDER_PACKETS])  # frames between these may be still to come
                track.skip_to_tail()
            if track.container.broadcast:
                tail.append(packet)
                size += packet.size
                while size > _TAIL_BYTES or len(tail) > _TAIL_PACKETS:
                    size -= tail.popleft().size
        if self._is_cut_short(list(tail)):
            raise BadInputError(TRUNCATED)
        duration = (track.end() - self._origin) * track.unit
        rate = (len(times) - 1) / (max(times) - min(times)) / track.unit if len(times) > 1 else 1 / duration
        return VideoInfo(self._size, duration, round(rate, 3), self._revision, self._is_for_one_rate)

    def frames(self, ticks: Ticks) -> Iterator[tuple[float, av.VideoFrame | None]]:
        track, time = self._track, self._origin
        self._ticks = ticks
        for time, frame in _deinterlaced(self._decoded(without_gaps(track, self._packets(), ticks, self._origin))):
            self._check_shape(frame)
            yield (time - self._origin) * track.unit, frame
        end = track.end()
        if (track.latest[-1] - time) * track.unit > _UNDECODED_END:
            raise BadInputError(DAMAGED)
        yield (end - self._origin) * track.unit, None

    def frames_between(self, earlier: float, later: float) -> int:
        """Count those that `frames` has left out between the last two that it gave."""
        times = ((time - self._origin) * self._track.unit for time in self._track.latest)
        return sum(earlier < time < later for time in times)

    def render(self, frame: av.VideoFrame, size: Size, background: Colour) -> np.ndarray:
        return self._renderer.render(frame, turned(size, self.orientation), background)

    def _packets(self) -> Iterator[av.Packet]:
        head, self._head, self._read = self._head, [], []
        return chain(head, self._rest)

    def _decoded(self, packets: Iterable[av.Packet | None]) -> Iterator[_Timed]:
        """Yield the packets' frames with their times. None among the packets stands for a gap."""
        for packet in chain(packets, [None]):
            if packet is not None and self._reorders_times and not packet.is_discard:
                heapq.heappush(self._unassigned_times, packet.pts or 0)
                if len(self._unassigned_times) > self._codec.reorder_depth + 1:  # a packet gave no frame
                    heapq.heappop(self._unassigned_times)
            if packet is not None and self._may_skip and self._ticks:
                unseen = is_unseen(self._track, packet, self._ticks, self._origin)
                self._codec.skip_frame = "NONREF" if unseen else "DEFAULT"
            for frame in self._codec.decode(packet):
                if frame.is_corrupt:
                    raise BadInputError(DAMAGED)
                self._may_skip &= not frame.interlaced_frame
                time = heapq.heappop(self._unassigned_times) if self._unassigned_times else frame.pts
                if time is not None:
                    yield time, frame
            if packet is None:
                self._restart()

    def _is_cut_short(self, tail: list[av.Packet]) -> bool:
        """Return whether the last frame is broken, which alone shows a cut where no length is stated.

        That frame may take two packets, one to a field.
        """
        keys = [index for index, packet in enumerate(tail) if packet.is_keyframe]
        if not keys:
            return False
        # Frames just after a key frame may depend on those before it.
        start = max([index for index in keys if index < len(tail) - _ORDER_PACKETS], default=keys[0])
        ending = tail[start:][-2:]
        for packet in tail[start:-2]:
            with suppress(av.FFmpegError):
                self._codec.decode(packet)
        try:
            frames = [frame for packet in (*ending, None) for frame in self._codec.decode(packet)]
        except av.FFmpegError:
            return True
        return any(frame.is_corrupt and frame.pts == packet.pts for frame in frames for packet in ending)

    def _restart(self) -> None:
        self._codec.flush_buffers()
        self._unassigned_times.clear()

    def _check_shape(self, frame: av.VideoFrame) -> None:
        """Refuse a change of shape midway, which would be squeezed. The size may change, as a call's does."""
        if self._stored != (frame.width, frame.height):
            if abs(self._aspect_of(frame) / self._aspect - 1) > 0.03:
                raise BadInputError("the video's shape changes midway; split it there")
            self._stored = (frame.width, frame.height)

    def _aspect_of(self, frame: av.VideoFrame) -> float:
        return frame.width * float(self._codec.sample_aspect_ratio or 1) / frame.height


def _decoder(track: Track, max_pixels: int | None) -> av.VideoCodecContext:
    codec = track.stream.codec_context
    tags = {name.lower(): value for name, value in track.stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and _ALPHA_DECODERS.get(codec.name) in av.codecs_available:
        stated, codec = codec, cast(av.VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[codec.name], "r"))
        codec.colorspace, codec.color_range = stated.colorspace, stated.color_range
    codec.options = decoder_options(max_pixels)
    if codec.name == "hevc":  # it would drop a damaged frame without a sign
        codec.options["err_detect"] = "explode"
    codec.thread_count = 1
    return codec


def _deinterlaced(frames: Iterable[_Timed]) -> Iterator[_Timed]:
    """Make whole frames of interlaced ones, at the time of their first field. Others pass unchanged."""
    for _, run in groupby(frames, lambda timed: (timed[1].width, timed[1].height, timed[1].format.name)):
        for timed in run:
            if timed[1].interlaced_frame:
                yield from _filtered(timed, run)  # noqa: B031  (it takes the rest of the run)
            else:
                yield timed


def _filtered(first: _Timed, rest: Iterator[_Timed]) -> Iterator[_Timed]:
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
