"""Leaves out the packets that no clip depends on. The file is still read from front to back, as any storage allows."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator

import av

from latentcache.limits import MIB
from latentcache.video.demuxing import Track
from latentcache.video.timing import Ticks

_MARGIN = 0.5  # seconds around a clip; deinterlacing looks at a frame's neighbours
_HELD_BYTES = 32 * MIB  # when key frames lie further apart than this, the packets between are decoded after all
_PACKET_BYTES = 512  # what a packet takes besides its data


def without_gaps(track: Track, packets: Iterable[av.Packet], ticks: Ticks, origin: int) -> Iterator[av.Packet | None]:
    """All but the runs, up to a key frame, that lie between clips. None stands for each gap."""
    held: list[av.Packet] = []
    size, earliest, latest, is_gap = 0, math.inf, -math.inf, False
    for packet in packets:
        tick = ((packet.pts or 0) - origin) * track.unit * ticks.fps
        margin = 1 + _MARGIN * ticks.fps
        earliest, latest = min(earliest, tick - margin), max(latest, tick + margin)
        is_near = not latest < ticks.next_from(math.floor(earliest)) < math.inf
        if not is_near and held and track.can_begin(packet):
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
    """Whether surely no tick shows its frame. Neighbours that are still to come could only take ticks from it."""
    index = bisect_left(track.latest, packet.pts or 0)
    if not 0 < index < len(track.latest) - 1 or track.latest[index] != packet.pts:
        return False
    return not ticks.take(*[(time - origin) * track.unit for time in track.latest[index - 1 : index + 2]])
