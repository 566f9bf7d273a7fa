"""Which inputs become samples, in which buckets and subsets, and why the others do not."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from latentcache.buckets import Buckets, choose_buckets
from latentcache.buckets.geometry import area, can_be_encoded, tally
from latentcache.buckets.lengths import Clipping
from latentcache.cache import Skip, Subset
from latentcache.errors import UsageError
from latentcache.hashing import NO_ID, IdLookup, first_occurrences
from latentcache.media import video
from latentcache.options import Options
from latentcache.phrases import counted
from latentcache.pipeline.plan.variants import Variants, unit_interval
from latentcache.pipeline.scan.catalogue import Catalogue
from latentcache.sizes import Bucket

_TOO_THIN = "it is too thin to be enlarged to cover its bucket; crop it first"
_UNPAIRED = "it has no paired image, though other items have one"
_NO_CLASS = "it lies in no class folder, so --labels folders has no label for it"
_SAME_NAME = "an earlier input has the same name; rename one of them"
_ALSO_HELD_OUT = "the same file is in a held-out split, so it is not trained on; remove one of the two"
_UNWANTED_STILL = "it is a still, and 1 is not among --frames; add it to take stills too"
_SLIDESHOW_REPEATS = 4
_SLIDESHOW = (
    f"it has so few frames a second that a clip would repeat each {_SLIDESHOW_REPEATS} times or more, "
    "as a slideshow; give such videos a cache of their own, with a lower --fps"
)
_NO_ALPHA = "--masks alpha does not read videos; give a folder of masks, with one picture for a video"
_MOST_TENSOR_BYTES = 1000 << 20  # with its headers, a sample must stay within the format's 1 GiB
_SAMPLE_OVERHEAD = 3072  # tar headers, padding, JSON and the index row

SAMPLES = np.dtype(
    [
        ("item", "<i8"),  # the row in the catalogue
        ("key", "V16"),  # a SampleTable fills in these two
        ("id", "V16"),
        ("subset", "<u4"),
        ("bucket", "<i4", 2),
        ("resized", "<i4", 2),
        ("frames", "<i4"),
        ("start", "<i4"),  # in frames at the clips' rate
        ("is_clip", "?"),  # it comes from a video, even if it has one frame
    ]
)


def bucket_lists(options: Options, catalogue: Catalogue, stored: Mapping[str, object]) -> dict[int, Buckets]:
    """The buckets of each resolution. `stored` holds, as JSON, the lists that a cache keeps."""
    sizes = _sizes_to_fit(catalogue)
    return {
        resolution: Buckets.from_json(stored[str(resolution)])
        if str(resolution) in stored
        else choose_buckets(options, resolution, options.family.multiple, sizes)
        for resolution in options.resolutions
    }


def _sizes_to_fit(catalogue: Catalogue) -> np.ndarray:
    """A list is fitted to every readable image, even one that its name or a missing pair then rules out."""
    return _sizes(catalogue, catalogue.usable)


class Selection:
    """Each input is either in `samples` or in `skips`. `encode` goes by this, and so do `plan` and `report`."""

    def __init__(self, options: Options, catalogue: Catalogue, buckets: dict[int, Buckets]) -> None:
        self.options, self.catalogue, self.variants = options, catalogue, Variants(options)
        self.skips = [Skip(name, reason) for name, reason in catalogue.problems()]
        self.subsets: list[Subset] = []
        self._clipping = Clipping.parse(options.frames or (1,), options.clips)
        self.candidates = self._candidates()  # the items that lack only a bucket
        self.clips = self._clipping.choose(self._frame_counts(self.candidates))
        self._several_resolutions = len(buckets) > 1
        self._groups, row_groups = catalogue.labelled_groups()
        self._candidate_groups = row_groups[self.candidates].astype(np.uint32)
        self._held_out = self._hold_out()

        parts = {resolution: self._place(resolution, buckets[resolution]) for resolution in buckets}
        self.samples = np.concatenate(list(parts.values()))
        ends = np.cumsum([len(part) for part in parts.values()])
        # Views of `samples`, each in the order of its items.
        self.by_resolution = dict(zip(parts, np.split(self.samples, ends[:-1]), strict=True))
        self._refuse_oversized_clips()

    def bucket(self, position: int) -> Bucket:
        width, height = self.samples["bucket"][position].tolist()
        return Bucket(width, height, int(self.samples["frames"][position]))

    def candidate_sizes(self) -> np.ndarray:
        return _sizes(self.catalogue, self.candidates)

    def sizes_to_fit(self) -> np.ndarray:
        return _sizes_to_fit(self.catalogue)

    def times_shown(self) -> np.ndarray:
        """How often an epoch would show each candidate: 0 for validation."""
        repeats = np.array([0 if group.validation else group.repeats for group, _ in self._groups])
        return np.where(self._held_out, 0, repeats[self._candidate_groups])

    def stored_bytes(self, positions: np.ndarray | slice) -> int:
        """About how many bytes these samples take in shards."""
        items = self.samples["item"][positions]
        texts = self.catalogue.rows["length"][items].sum(dtype=np.int64)
        return int(self._tensor_bytes(positions).sum() + texts + len(items) * _SAMPLE_OVERHEAD)

    def _tensor_bytes(self, positions: np.ndarray | slice) -> np.ndarray:
        cells = area(self.samples["bucket"][positions]) / self.options.family.factor**2
        return cells * self.variants.bytes_per_cell(self.samples["frames"][positions])

    def _refuse_oversized_clips(self) -> None:
        clips = np.flatnonzero(self.samples["is_clip"])
        sizes = self._tensor_bytes(clips)
        if sizes.max(initial=0) > _MOST_TENSOR_BYTES:
            raise UsageError(
                f"A clip of {self.bucket(clips[sizes.argmax()]).name} would take {int(sizes.max()) >> 20:,} MiB, and "
                f"the most is {_MOST_TENSOR_BYTES >> 20:,}. Use fewer --frames or --crops, or a lower --resolution."
            )

    def _candidates(self) -> np.ndarray:
        rows = self.catalogue.rows
        is_usable = self.catalogue.usable
        lacks_pair = (rows["pair"] == NO_ID) & bool(self.options.pairs)
        lacks_class = self.catalogue.row_classes < 0 if self.catalogue.classes else np.False_
        is_video = rows["duration"] > 0
        lacks_length = ~is_video & (1 not in (self.options.frames or (1,)))
        lacks_alpha = is_video & (self.options.masks == "alpha")
        causes = {_UNWANTED_STILL: lacks_length, _NO_ALPHA: lacks_alpha, _UNPAIRED: lacks_pair, _NO_CLASS: lacks_class}
        if self._clipping.lengths != (1,):
            causes[_SLIDESHOW] = is_video & (rows["fps"] * _SLIDESHOW_REPEATS <= self.options.rate)
        for reason, lacks in causes.items():
            self._skip(np.flatnonzero(is_usable & lacks), reason)
            is_usable &= ~lacks
        is_held_out = self.catalogue.held_out
        if is_held_out.any():
            held_out_files = IdLookup(rows["content"][self.catalogue.usable & is_held_out])
            leaks = is_usable & ~is_held_out & (held_out_files.find(rows["content"]) >= 0)
            self._skip(np.flatnonzero(leaks), _ALSO_HELD_OUT)
            is_usable &= ~leaks
        usable = np.flatnonzero(is_usable)
        first_of_its_name = first_occurrences(rows["name"][usable]) == np.arange(len(usable))
        self._skip(usable[~first_of_its_name], _SAME_NAME)
        return self._long_enough(usable[first_of_its_name])

    def _long_enough(self, items: np.ndarray) -> np.ndarray:
        durations, counts = self.catalogue.rows["duration"][items], self._frame_counts(items)
        shortest = self._clipping.lengths[0]
        short = (durations > 0) & (counts < shortest)
        for item, duration, count in zip(*(each[short].tolist() for each in (items, durations, counts)), strict=True):
            reason = (
                f"it is too short: {duration:.2f} s is {counted(count, 'frame')} at {self.options.rate:g} fps, "
                f"and the shortest clip has {shortest}; add a shorter length to --frames"
            )
            self.skips.append(Skip(self.catalogue.name(item), reason))
        return items[~short]

    def _frame_counts(self, items: np.ndarray) -> np.ndarray:
        """0 for a still."""
        durations, counts = self.catalogue.rows["duration"][items], np.zeros(len(items), np.int64)
        counts[durations > 0] = [
            video.frame_count(each, self.options.rate) for each in durations[durations > 0].tolist()
        ]
        return counts

    def _skip(self, items: np.ndarray, reason: str) -> None:
        self.skips += [Skip(self.catalogue.name(item), reason) for item in items.tolist()]

    def _hold_out(self) -> np.ndarray:
        """The candidates that --validation takes. It goes by content, so duplicates fall on one side."""
        drawn = unit_interval(self.catalogue.rows["content"], 1)[self.candidates] < self.options.validation
        in_own_split = np.array([group.validation for group, _ in self._groups], bool)[self._candidate_groups]
        return drawn & ~in_own_split

    def _place(self, resolution: int, buckets: Buckets) -> np.ndarray:
        bucket, resized = buckets.place_all(self.candidate_sizes())
        fits = can_be_encoded(bucket, resized)
        self._skip_unfit(np.flatnonzero(~fits), bucket, resolution, buckets)
        placed = fits[self.clips.inputs]
        chosen, frames, starts = (column[placed] for column in self.clips)
        samples = np.zeros(len(chosen), SAMPLES)
        samples["item"] = self.candidates[chosen]
        samples["bucket"], samples["resized"] = bucket.take(chosen, axis=0), resized.take(chosen, axis=0)
        samples["frames"], samples["start"] = frames, starts
        samples["is_clip"] = self.catalogue.rows["duration"][samples["item"]] > 0
        samples["subset"] = self._add_subsets(chosen, resolution)
        return samples

    def _skip_unfit(self, unfit: np.ndarray, bucket: np.ndarray, resolution: int, buckets: Buckets) -> None:
        distinct_sizes, size_numbers, _ = tally(_sizes(self.catalogue, self.candidates[unfit]))
        prefix = f"at {resolution}: " if self._several_resolutions else ""
        refusals = [prefix + reason for reason in buckets.refusals(distinct_sizes)]
        columns = self.candidates[unfit].tolist(), size_numbers.tolist(), bucket[unfit].any(axis=1).tolist()
        for item, size_number, has_bucket in zip(*columns, strict=True):
            reason = prefix + _TOO_THIN if has_bucket else refusals[size_number]
            self.skips.append(Skip(self.catalogue.name(item), reason))

    def _add_subsets(self, chosen: np.ndarray, resolution: int) -> np.ndarray:
        """Add the subsets that these candidates fall in, and give the number of each one's subset."""
        halves = 2 * self._candidate_groups[chosen] + self._held_out[chosen]  # a group's held-out half is odd
        used = np.flatnonzero(np.bincount(halves))
        subset_of_half = np.zeros(2 * len(self._groups), np.uint32)
        subset_of_half[used] = len(self.subsets) + np.arange(len(used))
        groups_named = Counter(group.name for group, _ in self._groups)
        for half in used.tolist():
            number, held_out = divmod(half, 2)
            group, labels = self._groups[number]
            name = group.name
            if groups_named[group.name] > 1:
                name += f"*{group.repeats}"
            if self._several_resolutions:
                name += f"@{resolution}"
            if held_out:
                self.subsets.append(Subset(f"{name}/validation", group.name, 1, resolution, True, labels))
            else:
                self.subsets.append(Subset(name, group.name, group.repeats, resolution, group.validation, labels))
        return subset_of_half[halves]


def _sizes(catalogue: Catalogue, items: np.ndarray) -> np.ndarray:
    return np.stack([catalogue.rows["width"][items], catalogue.rows["height"][items]], axis=1, dtype=np.int64)
