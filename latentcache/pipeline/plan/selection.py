"""Which inputs become samples, in which buckets and subsets, and why the others do not."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from latentcache.buckets import Buckets, choose_buckets
from latentcache.buckets.geometry import area, can_be_encoded, tally
from latentcache.cache import Skip, Subset
from latentcache.hashing import NO_ID, first_occurrences
from latentcache.options import Options
from latentcache.pipeline.plan.variants import Variants, unit_interval
from latentcache.pipeline.scan.catalogue import Catalogue
from latentcache.sizes import Size

_TOO_THIN = "it is too thin to be enlarged to cover its bucket; crop it first"
_UNPAIRED = "it has no paired image, though other items have one"
_NO_CLASS = "it lies in no class folder, so --labels folders has no label for it"
_SAME_NAME = "an earlier input has the same name; rename one of them"
_SAMPLE_OVERHEAD = 3072  # tar headers, padding, JSON and the index row

SAMPLES = np.dtype(
    [
        ("item", "<i8"),  # the row in the catalogue
        ("key", "V16"),  # a SampleTable fills in these two
        ("id", "V16"),
        ("subset", "<u4"),
        ("bucket", "<i4", 2),
        ("resized", "<i4", 2),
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
        self.candidates = self._candidates()  # the items that lack only a bucket
        self._several_resolutions = len(buckets) > 1
        self._groups, row_groups = catalogue.labelled_groups()
        self._candidate_groups = row_groups[self.candidates].astype(np.uint32)
        self._held_out = self._hold_out()

        parts = {resolution: self._place(resolution, buckets[resolution]) for resolution in buckets}
        self.samples = np.concatenate(list(parts.values()))
        ends = np.cumsum([len(part) for part in parts.values()])
        # Views of `samples`, each in the order of its items.
        self.by_resolution = dict(zip(parts, np.split(self.samples, ends[:-1]), strict=True))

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
        factor = self.options.family.factor
        bytes_per_cell = sum(blank.nbytes for blank in self.variants.blanks(Size(factor, factor)).values())
        items, buckets = self.samples["item"][positions], self.samples["bucket"][positions]
        cells = area(buckets).sum() / factor**2
        texts = self.catalogue.rows["length"][items].sum(dtype=np.int64)
        return int(cells * bytes_per_cell + texts + len(items) * _SAMPLE_OVERHEAD)

    def _candidates(self) -> np.ndarray:
        rows = self.catalogue.rows
        is_usable = self.catalogue.usable
        lacks_pair = (rows["pair"] == NO_ID) & bool(self.options.pairs)
        lacks_class = self.catalogue.row_classes < 0 if self.catalogue.classes else np.False_
        for lacks, reason in ((lacks_pair, _UNPAIRED), (lacks_class, _NO_CLASS)):
            self._skip(np.flatnonzero(is_usable & lacks), reason)
            is_usable &= ~lacks
        usable = np.flatnonzero(is_usable)
        first_of_its_name = first_occurrences(rows["name"][usable]) == np.arange(len(usable))
        self._skip(usable[~first_of_its_name], _SAME_NAME)
        return usable[first_of_its_name]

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
        samples = np.zeros(np.count_nonzero(fits), SAMPLES)
        samples["item"] = self.candidates[fits]
        samples["bucket"], samples["resized"] = bucket.compress(fits, axis=0), resized.compress(fits, axis=0)
        samples["subset"] = self._add_subsets(fits, resolution)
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
