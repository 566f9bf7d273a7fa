"""What is made of a subset's items: which are taken, at which sizes, and which clips a video gives.

A subset of a dataset file has settings of its own for each time that the file names it. Any other has the run's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from importlib.util import find_spec
from itertools import pairwise
from math import isclose
from typing import NamedTuple

import numpy as np

from latentcache.buckets import BucketOptions, Buckets
from latentcache.buckets.buckets import available_buckets
from latentcache.buckets.lengths import Clipping
from latentcache.cache.stored_options import Origin
from latentcache.hashing import digest
from latentcache.media.video import first_tick, frame_count
from latentcache.options import Options
from latentcache.phrases import counted
from latentcache.sources import CompletedSource, Unit
from latentcache.sources.trainers.description import InputRule

CLIPS = np.dtype(
    [
        ("item", "<i8"),
        ("frames", "<i4"),
        ("start", "<i4"),  # in frames at `fps`
        ("offset", "<i4"),  # of its start in its row's stretch of the video
        ("cuts", "<i4"),  # the scene cuts inside it, or UNKNOWN_CUTS
        ("fps", "<f8"),  # of a clip, even one of one frame; 0 for a still
    ]
)
UNKNOWN_CUTS = -1
TOO_LONG = "it has more frames than its dataset file allows"

_UNWANTED_STILL = "it is a still, and 1 is not among --frames; add it to take stills too"
_TOO_SMALL = "it is smaller than its dataset file allows"
_OTHER_ASPECT = "it is wider or taller than its dataset file allows"
_NO_SCENE = "none of its scenes is as long as the shortest clip; add a shorter length to --frames"
_SLIDESHOW_REPEATS = 4
_SLIDESHOW = (
    f"it has so few frames a second that a clip would repeat each {_SLIDESHOW_REPEATS} times or more, "
    "as a slideshow; give such videos a cache of their own, with a lower --fps"
)
_SHORT_SECONDS = 10
_SAME_RATE = 0.0003  # a measured rate is this near the true one, and 29.97 is three times as far from 30
_STATED_RATE = 0.01  # as people write 30 for 29.97


class Footage(NamedTuple):
    """What a scan knows of a video, in seconds."""

    fps: float  # its own
    duration: float
    begins: float  # its row's stretch
    ends: float
    cuts: Sequence[Sequence[float]] | None = None  # the times of the frames before and after each, if they are known


@dataclass(frozen=True)
class SubsetSettings:
    options: Options  # the run's, with the subset's own values
    inputs: InputRule = field(default_factory=InputRule)
    repeats: int | None = None  # by default those of its items

    def buckets(self, resolution: int, run: Options, usual: Buckets) -> Buckets:
        """Return its buckets. `usual` are those that the run has chosen for this resolution."""
        other = run.at(resolution)
        if all(getattr(self.options, each.name) == getattr(other, each.name) for each in fields(BucketOptions)):
            return usual
        return available_buckets(self.options, resolution, run.family.multiple)

    def refusals(self, rows: np.ndarray, items: np.ndarray) -> list[tuple[np.ndarray, str]]:
        """Return, for each rule on an item's kind and size, which of these items break it and the reason to give."""
        rule, refusals = self.inputs, []
        if not (rule.takes_stills and 1 in (self.options.frames or (1,))):
            refusals.append((rows["duration"][items] == 0, _UNWANTED_STILL))
        if rule != InputRule():
            width, height = (rows[side][items].astype(np.int64) for side in ("width", "height"))
            is_small = (np.minimum(width, height) < rule.least_side) | (width * height < rule.least_area)
            is_odd = (width / height < rule.aspects[0]) | (width / height > rule.aspects[1])
            refusals += (is_small, _TOO_SMALL), (is_odd, _OTHER_ASPECT)
        return refusals

    @property
    def by_scene(self) -> bool:
        return self.options.clips == "scenes"

    def clips(self, videos: Sequence[Footage]) -> tuple[np.ndarray, dict[int, str]]:
        """Return the `CLIPS` of some videos, and why any gives none. Both know a video by its position."""
        rates, cuts, reasons = np.zeros(len(videos)), dict[int, list[int]](), {}
        scenes: list[tuple[int, int, int, int]] = []  # video, its first frame, the scene's first, and its frames
        for number, footage in enumerate(videos):
            fps = rates[number] = self._rate(footage)
            first, stop = _ticks(footage, fps)
            ticks = [first_tick(time, before, fps) for before, time in footage.cuts or ()]
            if ticks := [tick for tick in ticks if first < tick < stop]:
                cuts[number] = ticks
            bounds = pairwise([first, *(ticks if self.by_scene else ()), stop])
            own = [(number, first, begin, end - begin) for begin, end in bounds if end - begin >= self._shortest]
            if reason := self._refusal(footage, fps, stop - first) or (None if own else _NO_SCENE):
                reasons[number] = reason
            else:
                scenes += own
        clips = self._cut(*np.array(scenes, np.int64).reshape(-1, 4).T)
        clips["fps"] = rates[clips["item"]]
        clips["cuts"] = np.array([UNKNOWN_CUTS * (each.cuts is None) for each in videos], np.int32)[clips["item"]]
        for number, ticks in cuts.items():
            inside = clips[slice(*np.searchsorted(clips["item"], [number, number + 1]))]
            earlier = np.searchsorted(ticks, inside["start"], "right")
            inside["cuts"] = np.searchsorted(ticks, inside["start"] + inside["frames"]) - earlier
        return clips, reasons

    def spans(self, footage: Footage) -> list[tuple[float, float]]:
        """Return the seconds of a video in which to look for cuts. All of a short one is, which serves any options."""
        is_short = footage.ends - footage.begins <= _SHORT_SECONDS and self._clippings[-1].lengths != (1,)
        if self.by_scene or is_short:
            return [(footage.begins, footage.ends)]
        clips = self.clips([footage])[0][["start", "frames", "fps"]].tolist()
        return [(start / fps, (start + frames) / fps) for start, frames, fps in clips if frames > 1]

    @cached_property
    def _clippings(self) -> list[Clipping]:
        frames = self.options.frames or (1,)
        if self.inputs.every_length and self.options.origins.get("frames") is not Origin.FLAG:
            return [Clipping.parse((length,), self.options.clips) for length in frames]
        return [Clipping.parse(frames, self.options.clips)]

    @cached_property
    def _shortest(self) -> int:
        return self._clippings[0].lengths[0]

    @cached_property
    def _goes_by_time(self) -> bool:
        has_rule = self.inputs.spread or self.inputs.source_fps is not None
        return not has_rule or self.options.origins.get("fps") is Origin.FLAG

    def _rate(self, footage: Footage) -> float:
        """Return the rate of a video's clips. A trainer that counts frames, and not seconds, gives each its own."""
        usual = self.options.rate
        if self._goes_by_time:
            return usual
        if self.inputs.spread:
            return self._shortest / (footage.ends - footage.begins)
        stated = self.inputs.source_fps or 0
        if stated > usual and isclose(footage.fps, stated, rel_tol=_STATED_RATE):
            return usual
        known = usual, round(footage.fps), round(footage.fps * 1.001) / 1.001
        own = next((rate for rate in known if isclose(rate, footage.fps, rel_tol=_SAME_RATE)), footage.fps)
        return float(own * usual / stated if stated > usual else own)

    def _refusal(self, footage: Footage, fps: float, count: int) -> str | None:
        if self._clippings[-1].lengths != (1,) and np.float32(footage.fps) * _SLIDESHOW_REPEATS <= np.float32(fps):
            return _SLIDESHOW
        if count < max(self._shortest, self.inputs.frame_counts[0]):
            has = f"it is too short: {footage.ends - footage.begins:.2f} s is {counted(count, 'frame')} at {fps:g} fps"
            if count >= self._shortest:
                return f"{has}, and its dataset file asks for {self.inputs.frame_counts[0]}"
            return f"{has}, and the shortest clip has {self._shortest}; add a shorter length to --frames"
        is_limited = self.options.origins.get("frames") is not Origin.FLAG
        return TOO_LONG if is_limited and count > self.inputs.frame_counts[1] else None

    def _cut(self, videos: np.ndarray, firsts: np.ndarray, begins: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return the clips of some scenes, in the order of their videos."""
        parts = []
        for clipping in self._clippings:
            fitting = np.flatnonzero(counts >= clipping.lengths[0])
            chosen = clipping.choose(counts[fitting])
            scenes, part = fitting[chosen.inputs], np.zeros(len(chosen.inputs), CLIPS)
            part["item"], part["frames"], part["start"] = videos[scenes], chosen.frames, begins[scenes] + chosen.starts
            part["offset"] = part["start"] - firsts[scenes]
            parts.append(part)
        clips = np.concatenate(parts)
        return clips[np.argsort(clips["item"], kind="stable")]


def _ticks(footage: Footage, fps: float) -> tuple[int, int]:
    """Return the first frame of a row's stretch at this rate, and the first after it."""
    count, step = frame_count(footage.duration, fps), 1 / footage.fps
    first = first_tick(footage.begins, footage.begins - step, fps) if footage.begins else 0
    stop = first_tick(footage.ends, footage.ends - step, fps) if footage.ends < footage.duration else count
    return min(first, count), min(stop, count)


class RunSettings:
    """The settings of all a run's subsets. Each is made once, and kept in `all`."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._numbers: dict[str, range] = {}
        self.all: list[SubsetSettings] = []

    def numbers(self, source: CompletedSource, unit: Unit) -> range:
        """Return the positions in `all` of the settings of a unit's items."""
        subset = source.named_subset(unit)
        key = subset.key if subset else ""
        if key not in self._numbers:
            own = self._options.of_subset(key)
            if subset:
                made = [SubsetSettings(its, each.inputs, each.repeats) for its, each in zip(own, subset.mentions)]  # noqa: B905
            else:
                made = [SubsetSettings(own[0])]
            self._numbers[key] = range(len(self.all), len(self.all) + len(made))
            self.all += made
        return self._numbers[key]


def search_id(options: Options) -> int:
    """Hash all the options that decide where a scan looks for cuts."""
    flags = [options.origins.get(name) is Origin.FLAG for name in ("frames", "fps") if options.subsets]
    subsets = [(each["frames"], each["fps"], each["clips"]) for values in options.subsets.values() for each in values]
    deciding = options.frames, options.rate, options.clips, flags, subsets, find_spec("av") is None
    return int.from_bytes(digest(repr(deciding).encode())[:8])
