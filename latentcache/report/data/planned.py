"""The cache that `encode` would make of some sources, from their image headers alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from latentcache.buckets.geometry import as_sizes, centre_crop
from latentcache.buckets.stats import BucketUsage, SampleSizes
from latentcache.cache.column import ALTERNATIVES, source_caption
from latentcache.checks import whole_number
from latentcache.declarations import PLANNED, REMEMBERED, RunOptions
from latentcache.errors import UsageError
from latentcache.hashing import first_occurrences
from latentcache.models import form_declared_by
from latentcache.phrases import counted, group_skips
from latentcache.pipeline import ChosenSamples, described, joined_ids, plan_from_headers, planned_sizes, resolve_options
from latentcache.report.data.dataset import Dataset, ShownSample, last_part
from latentcache.sources import Source
from latentcache.storage import Location
from latentcache.storage.inputs import File


class PlannedDataset(Dataset):
    """`options` are those that a cache remembers. There is a row for each still or clip at each resolution."""

    def __init__(
        self,
        sources: Sequence[Location | Source],
        batch_size: int,
        model: str = "sdxl",
        vae: Location | None = None,
        **options: Any,
    ) -> None:
        whole_number("--batch-size", batch_size, most=2**24)
        self.title = ", ".join(map(last_part, sources))
        run = RunOptions(**{name: options.pop(name) for name in PLANNED.keys() - REMEMBERED.keys() if name in options})
        self.options = resolve_options(sources, {"model": model, **options}, find_form=lambda _: form_declared_by(vae))
        if vae is not None and not self.options.family.is_custom:
            raise UsageError(f"A plan for {model} does not depend on the VAE. Leave out --vae, or use --model custom.")
        self.family, self.resolutions = self.options.family, list(self.options.resolutions)
        chosen = plan_from_headers(sources, self.options)
        self._catalogue, (self._samples, resolutions) = chosen.catalogue, _placed_or_not(chosen)
        is_placed, self._references = self._samples["bucket"].any(axis=1), chosen.references
        self._positions = np.where(is_placed, np.cumsum(is_placed) - 1, -1)  # in `chosen.samples`
        self._items = self._samples["item"]
        self.usage = _usage(chosen, self._samples, resolutions, batch_size)
        self.sizes = planned_sizes(chosen, run)
        self.cache_bytes = self.sizes.total
        self.skipped_inputs = sorted(chosen.skips, key=lambda skip: (skip.path, skip.reason))
        self.left_out, self.classes = int(self._catalogue.left_out.sum()), self._catalogue.classes
        self.passed_over = dict(self._catalogue.passed_over)
        self.skip_groups = group_skips(self.skipped_inputs)

        rows, kept = self._catalogue.rows, np.unique(chosen.samples["item"])
        files = joined_ids(rows["content"][kept], self._catalogue.references(kept)["content"])
        self.duplicates = int((first_occurrences(files) != np.arange(len(kept))).sum())
        self.missing_captions = int((~rows["captioned"][kept]).sum())
        self._kept, self.warnings = np.unique(kept), self._catalogue.warnings()

    def captions(self, most: int) -> tuple[list[tuple[str, str | list[str]]], bool]:
        """Return the names and captions of up to `most` images, and whether there are more."""
        items = np.sort(np.random.default_rng(0).permutation(self._kept)[:most]).tolist()
        texts = map(self._catalogue.text, items)
        captions = (source_caption(text.caption, (text.metadata or {}).get(ALTERNATIVES)) for text in texts)
        named = list(zip(map(self._catalogue.name, items), captions, strict=True))
        return named, len(self._kept) > most

    @property
    def about(self) -> str:
        faults = counted(self.duplicates, "likely duplicate"), counted(self.missing_captions, "missing caption")
        left_out = [f"{self.left_out:,} left out"] if self.options.where else []
        return " · ".join([f"Plan for {super().about}", *left_out, *faults])

    def load(self, rows: list[int]) -> Iterator[tuple[int, ShownSample, File | None]]:
        for item, read in self._catalogue.read_again(self._items[rows]):
            image, references = (read.image, read.references or ()) if read else (None, ())
            for row in rows:
                if self._items[row] == item:
                    yield row, replace(self._shown(row), reference_files=references), image

    def _shown(self, row: int) -> ShownSample:
        item, usage = int(self._items[row]), self.usage
        size, bucket, resized = as_sizes(np.array([usage.samples.sizes[row], usage.bucket[row], usage.resized[row]]))
        name, caption = self._catalogue.name(item), self._catalogue.text(item).caption
        sample = ShownSample(name, caption, size, bucket, resized, centre_crop(bucket, resized))
        if self._positions[row] >= 0:
            sample = replace(sample, references=described(self._references[self._positions[row]]))
        if not self._catalogue.rows["duration"][item]:
            return sample
        frames, fps, start = self._samples[["frames", "fps", "start"]][row].item()
        return replace(sample, frames=frames, fps=fps, start=start)


def _placed_or_not(chosen: ChosenSamples) -> tuple[np.ndarray, np.ndarray]:
    """Return the samples and their resolutions. Images without a bucket keep their rows: another list may have one."""
    parts = [np.concatenate([placed, chosen.unplaced[side]]) for side, placed in chosen.by_resolution.items()]
    samples = np.concatenate([part[np.argsort(part["item"], kind="stable")] for part in parts])
    return samples, np.repeat(list(chosen.by_resolution), list(map(len, parts)))


def _usage(chosen: ChosenSamples, samples: np.ndarray, resolutions: np.ndarray, batch_size: int) -> BucketUsage:
    sizes = SampleSizes(
        sizes=chosen.catalogue.sizes(samples["item"]),
        resolutions=resolutions,
        repeats=chosen.times_shown(samples),
        fit_to=chosen.catalogue.sizes(chosen.catalogue.usable),
        frames=samples["frames"],
        references=chosen.reference_shapes[samples["references"]],
    )
    return BucketUsage(sizes, samples["bucket"].copy(), samples["resized"].copy(), batch_size)
