"""A video's packets, on one clock, from an FFmpeg that can read nothing but the file it is handed.

Packets that no clip depends on are left out. The file is still read from front to back, as any storage allows.
"""

import math
import os
import re
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import av
from av.container import InputContainer
from av.stream import Discard, Disposition

from latentcache import limits
from latentcache.errors import BadInputError
from latentcache.limits import MIB
from latentcache.media.images.headers import check_size
from latentcache.media.video.containers import DAMAGED, TRUNCATED, ZEROS, Container, ends_in_zeros
from latentcache.media.video.timing import Ticks
from latentcache.sizes import Size

_LONGEST_PAUSE = 10  # seconds; in a broadcast, a longer one is a jump of the clock, as it is for the ffmpeg program
_REORDERING = 32  # packets; no codec shows a frame further than this from where it is stored
_IDR_SLICE = 5
_HEADER_BYTES = 4096
_NO_FRAME = "the file holds no whole frame; if its frames are in other files, export it as one"
_ENCRYPTED = "the video is encrypted"
_UNPADDED = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "mjpeg")  # others may fill a packet up with zeros
# PyAV 19 always allows them, and has dropped the argument. Python 3.11 gets no later than 18.
_ANY_BYTES_IN_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}

_MARGIN = 0.5  # seconds around a clip; deinterlacing looks at a frame's neighbours
_HELD_BYTES = 32 * MIB  # when key frames are further apart than this, the packets between are decoded after all
_PACKET_BYTES = 512  # what a packet takes besides its data


class _GuardedFile:
    """Keeps what a read raised. FFmpeg would take it for the end of the file, and an outage would pass for damage."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self.size, self._position = file, size, 0
        self._error: BaseException | None = None

    def read(self, count: int) -> bytes:
        if self._error or self._position >= self.size:
            return b""
        try:
            self._file.seek(self._position)
            data = self._file.read(count)
        except BaseException as error:
            self._error = error
            return b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            return -1
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def check(self) -> None:
        if self._error:
            raise self._error

    def ends_in_zeros(self) -> bool:
        return ends_in_zeros(self._file, self.size)


@contextmanager
def open_track(file: IO[bytes], size: int, container: Container, max_pixels: int | None) -> Iterator["Track"]:
    guarded = _GuardedFile(file, size)
    max_pixels = limits.PIXELS if max_pixels is None else max_pixels
    try:
        with av.open(
            guarded,
            "r",
            format=container.demuxer,  # left to guess, it would also follow playlists
            container_options={"protocol_whitelist": "none", "format_whitelist": container.demuxer},
            options=decoder_options(max_pixels),  # it decodes a little as it opens
            **_ANY_BYTES_IN_TAGS,
        ) as opened:
            guarded.check()
            yield Track(opened, guarded, container, max_pixels)
    except av.FFmpegError as error:
        guarded.check()
        if isinstance(error, MemoryError):  # also what a damaged length gives, so it cannot stop the job
            raise BadInputError("the video is damaged, or needs more memory than is free") from error
        guarded.seek(0)
        if b"encv" in guarded.read(_HEADER_BYTES):  # MP4's name for an encrypted track
            raise BadInputError(_ENCRYPTED) from error
        raise BadInputError(TRUNCATED if guarded.ends_in_zeros() else DAMAGED) from error


def decoder_options(max_pixels: int | None) -> dict[str, str]:
    """Return FFmpeg's options. Its pixel limit holds for frames that outgrow the header, and allows for padding."""
    return {"max_pixels": str(min(2 * max(max_pixels or limits.PIXELS, limits.MIB), 2**31 - 1)), "threads": "1"}


class Track:
    """The video stream that a player would choose. Times are in its own units."""

    def __init__(self, opened: InputContainer, file: _GuardedFile, container: Container, max_pixels: int) -> None:
        self._opened, self._file, self.container = opened, file, container
        streams = [stream for stream in opened.streams.video if not stream.disposition & Disposition.attached_pic]
        if not streams:
            raise BadInputError("the file has no video stream")
        best = opened.streams.best("video")
        self.stream = stream = next((stream for stream in streams if stream is best), streams[0])
        if stream.codec_context is None or not stream.time_base:
            raise BadInputError("the video's codec is unknown; convert it to H.264")
        if "enc_key_id" in stream.metadata:
            raise BadInputError(_ENCRYPTED)
        check_size(Size(stream.codec_context.width, stream.codec_context.height), max_pixels)
        for other in opened.streams:
            if other is not stream:
                other.discard = Discard.all
        self._stated_unit = self.unit = float(
            stream.time_base
        )  # in seconds; `VideoDecoder` corrects rounded times by it
        self._step = max(1, round(1 / (stream.guessed_rate or 25) / self.unit))
        self.latest: list[int] = []  # the greatest times so far of packets that are shown, in order
        self._last_duration = 0
        self._last_packet: av.Packet = av.Packet()
        self._shift = 0
        self._due: int | None = None  # the next packet's decoding time, as the last one foretold it

    def packets(self) -> Iterator[av.Packet]:
        """Yield the packets from where the file stands, each with its `pts`."""
        for packet in self._opened.demux(self.stream):
            self._file.check()
            if not packet.size or (self.container.broadcast and self._due is None and not packet.is_keyframe):
                continue
            if packet.has_sidedata("encryption_info"):
                raise BadInputError(_ENCRYPTED)
            if self._due is None:  # not before, since the index of a file without packets may describe another
                self._check_index()
            time = packet.pts = self._time(packet)
            if not packet.is_discard and time not in self.latest:
                insort(self.latest, time)
                del self.latest[:-_REORDERING]
                if time == self.latest[-1]:
                    self._last_duration = packet.duration or 0
            self._last_packet = packet
            yield packet
        if self._due is None:
            raise BadInputError(TRUNCATED if self._file.ends_in_zeros() else _NO_FRAME)

    def _check_index(self) -> None:
        if self.container.demuxer == "mov" and len(entries := self.stream.index_entries):
            last = entries[len(entries) - 1]
            if last.pos + last.size > self._file.size:
                raise BadInputError(TRUNCATED)

    def _time(self, packet: av.Packet) -> int:
        stored, shown = packet.dts, None if self.container.has_only_decode_times else packet.pts
        if stored is None:
            stored = (self._due or 0) - self._shift if shown is None else shown
        elif self.container.broadcast and self._due is not None:
            ahead = stored + self._shift - self._due
            if not -2 * self._step <= ahead <= _LONGEST_PAUSE / self.unit:
                self._shift -= ahead
        self._due = stored + self._shift + (packet.duration or self._step)
        return (stored if shown is None else shown) + self._shift

    def skip_to_tail(self) -> bool:
        """Go to a key frame shortly before the end, if there is an index to find it by."""
        stated = self._stated_end()
        if not self.container.indexed or stated is None:
            return False
        self._opened.seek(max(stated - round(1 / self.unit), self.latest[0]), stream=self.stream)
        return True

    def end(self) -> int:
        """Return when the last frame ends, once the last packet has been read. Headers are often wrong about it."""
        last, stated = self.latest[-1], self._stated_end()
        held, is_short = self._last_duration, False
        if stated is not None and self.container.demuxer == "mov":
            held = min(held, stated - last)  # an edit list may end within it
        elif stated is not None:
            is_short = stated - last - max(held, self._step) > self._step / 2
        codec, ending = self.stream.codec_context.codec.canonical_name, bytes(self._last_packet)[-len(ZEROS) :]
        if (is_short or (codec in _UNPADDED and not any(ending))) and self._file.ends_in_zeros():
            raise BadInputError(TRUNCATED)
        return last + max(held, min([self._step, *[last - before for before in self.latest[-2:-1]]]))

    def _stated_end(self) -> int | None:
        if self.stream.duration:
            return (self.stream.start_time or 0) + self.stream.duration
        return round(self._opened.duration / av.time_base / self._stated_unit) if self._opened.duration else None

    def can_decode_from(self, packet: av.Packet) -> bool:
        """Return whether decoding may start here. An H.264 key frame may give a whole picture only much later."""
        codec = self.stream.codec_context
        if not packet.is_keyframe or codec.name != "h264":
            return packet.is_keyframe
        data, setup = bytes(packet), codec.extradata or b""
        if len(setup) < 5 or setup[0] != 1:  # its units follow start codes, not lengths
            return any(unit[0] & 31 == _IDR_SLICE for unit in re.findall(rb"\0\0\x01(.)", data, re.DOTALL))
        position, width = 0, (setup[4] & 3) + 1
        while position + width < len(data):
            if data[position + width] & 31 == _IDR_SLICE:
                return True
            position += width + int.from_bytes(data[position : position + width])
        return False


def without_gaps(track: Track, packets: Iterable[av.Packet], ticks: Ticks, origin: int) -> Iterator[av.Packet | None]:
    """Yield the packets, less the runs between clips that end at a key frame. None stands for each gap."""
    held: list[av.Packet] = []
    size, earliest, latest, is_gap = 0, math.inf, -math.inf, False
    for packet in packets:
        tick = ((packet.pts or 0) - origin) * track.unit * ticks.fps
        margin = 1 + _MARGIN * ticks.fps
        earliest, latest = min(earliest, tick - margin), max(latest, tick + margin)
        is_near = not latest < ticks.next_from(math.floor(earliest)) < math.inf
        if not is_near and held and track.can_decode_from(packet):
            if not is_gap:
                yield None
            held, size, earliest, is_gap = [], 0, tick - margin, True
        held.append(packet)
        size += packet.size + _PACKET_BYTES
        if is_near or size > _HELD_BYTES:
            yield from held
            held, size, earliest, is_gap = [], 0, math.inf, False
    yield from held


def is_unseen(track: Track, packet: av.Packet, ticks: Ticks, origin: int) -> bool:
    """Return whether surely no tick shows a packet's frame. Later packets could only take ticks from it."""
    index = bisect_left(track.latest, packet.pts or 0)
    if not 0 < index < len(track.latest) - 1 or track.latest[index] != packet.pts:
        return False
    return not ticks.take(*[(time - origin) * track.unit for time in track.latest[index - 1 : index + 2]])
