"""The cache that `encode` would make of a source, from its image headers alone."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from latentcache.buckets import BucketOptions, Placement, tally
from latentcache.buckets.geometry import area, as_tuples
from latentcache.buckets.usage import Samples, lay_out
from latentcache.checks import whole_number
from latentcache.errors import BadInputError
from latentcache.hashing import first_occurrences
from latentcache.options import Options
from latentcache.phrases import counted
from latentcache.pipeline import survey
from latentcache.pipeline.guards import require_images
from latentcache.report.data.dataset import Dataset, ShownSample, group_skips, last_part
from latentcache.storage.inputs import content

_SAME_NAME = "an earlier input has the same name; rename one of them"
_SAMPLE_OVERHEAD = 3072  # tar headers, padding, JSON and the index row


class PlannedDataset(Dataset):
    """`options` are those of `encode`."""

    def __init__(self, sources: Sequence[Any], batch_size: int, model: str = "sdxl", **options: Any) -> None:
        whole_number("--batch-size", batch_size, most=2**24)
        given = Options(model=model, **options)
        self.title, self.family = ", ".join(map(last_part, sources)), given.family
        self.options, self.resolutions = BucketOptions(**given.of(BucketOptions)), list(given.resolutions)
        self.background, self.max_pixels = given.background, given.max_pixels
        self._catalogue = catalogue = survey(sources, given.source_options, given.max_pixels)
        require_images(catalogue, list(map(str, sources)))

        usable = np.flatnonzero(catalogue.rows["ok"])
        unique = first_occurrences(catalogue.rows["name"][usable]) == np.arange(len(usable))
        usable, self._namesakes = usable[unique], usable[~unique].tolist()
        self._items = np.tile(usable, len(self.resolutions))
        rows = catalogue.rows
        repeats = np.array([0 if group.validation else group.repeats for group in catalogue.groups])
        samples = Samples(
            np.column_stack([rows["width"], rows["height"]]).astype(np.int64)[self._items],
            np.repeat(self.resolutions, len(usable)),
            repeats[rows["group"][self._items]],
        )
        self.layout, self._buckets = lay_out(samples, self.options, self.family.multiple, batch_size)

        placed = self.layout.placed
        kept = np.unique(self._items[placed])
        self.duplicates = int((first_occurrences(rows["content"][kept]) != np.arange(len(kept))).sum())
        self.missing_captions = int((~rows["captioned"][kept]).sum())
        latents = area(self.layout.bucket).sum() / self.family.factor**2 * self.family.channels * 2
        self.size = int(latents + rows["length"][self._items[placed]].sum() + placed.sum() * _SAMPLE_OVERHEAD)
        self.skipped = group_skips(self.skips())

    @property
    def about(self) -> str:
        faults = counted(self.duplicates, "likely duplicate"), counted(self.missing_captions, "missing caption")
        return " · ".join([f"Plan for {super().about}", *faults])

    def skips(self) -> Iterator[tuple[str, str]]:
        """The path of each input that would be left out, and the reason."""
        yield from self._catalogue.problems()
        yield from ((self._catalogue.name(item), _SAME_NAME) for item in self._namesakes)
        for resolution, rows in self.layout.samples.by_resolution().items():
            refused = np.flatnonzero(rows & ~self.layout.placed)
            sizes, index, _ = tally(self.layout.samples.sizes[refused])
            reasons = self._buckets[resolution].refusals(sizes)
            prefix = f"at {resolution}: " if len(self.resolutions) > 1 else ""
            for item, reason in zip(self._items[refused].tolist(), index.tolist(), strict=True):
                yield self._catalogue.name(item), prefix + reasons[reason]

    def load(self, rows: list[int]) -> Iterator[tuple[int, ShownSample, bytes | None]]:
        catalogue, layout = self._catalogue, self.layout
        # By unit, so that an archive is read once however many of its images are shown.
        for unit in np.unique(catalogue.units[self._items[rows]]).tolist():
            items = {row: int(self._items[row]) for row in rows if catalogue.units[self._items[row]] == unit}
            records = {row: catalogue.record(item) for row, item in items.items()}
            names = {record.name for record in records.values()}
            source = catalogue.sources[catalogue.listing.source(unit)]
            found = {i.name: i.image for i in source.read(catalogue.listing.unit(unit), names) if i.name in names}
            for row, record in records.items():
                size, *geometry = as_tuples(
                    np.array([layout.samples.sizes[row], layout.bucket[row], layout.resized[row]])
                )
                placement = Placement(*geometry)
                entry = ShownSample(
                    catalogue.name(items[row]),
                    record.caption,
                    size,
                    placement.bucket,
                    placement.resized,
                    placement.crop,
                )
                try:
                    data = content(found.get(record.name, b""))
                except BadInputError:
                    data = None
                yield row, entry, data
