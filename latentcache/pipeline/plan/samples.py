"""The samples that the sources and the options call for."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from latentcache.buckets import Buckets
from latentcache.cache import Sample, Skip, Subset
from latentcache.cache.keys import sample_keys
from latentcache.executors.job import Job
from latentcache.hashing import ID, NO_ID, IdLookup, digest_rows, first_occurrences
from latentcache.pipeline.plan.variants import Variants, unit_interval
from latentcache.pipeline.scan.catalogue import Catalogue, Record

_MAX_RESIZED_PIXELS = 1 << 28
_TOO_THIN = "it is too thin to be enlarged to cover its bucket; crop it first"
_UNPAIRED = "it has no paired image, though other items have one"
_SAME_NAME = "an earlier input has the same name; rename one of them"

SAMPLES = np.dtype(
    [
        ("item", "<i8"),  # the row in the catalogue
        ("key", "V16"),
        ("id", "V16"),
        ("subset", "<u4"),
        ("bucket", "<i4", 2),
        ("resized", "<i4", 2),
    ]
)


class Failure(NamedTuple):
    """Why an item could not be encoded."""

    reason: str
    file: str | None  # the catalogue column of the file at fault, if that is known
    lasting: bool = True  # it is not tried again until its files or the recipe change


class SampleSpec(NamedTuple):
    """All that a worker needs to write one sample, besides its tensors."""

    key: bytes
    id: bytes
    tensor_ids: bytes
    subset: int
    record: bytes
    content: bytes
    original: list[int]
    bucket: list[int]
    resized: list[int]
    crops: list[list[int]]

    def sample(self, tensors: bytes) -> Sample:
        path, caption, metadata = Record.split(self.record)
        geometry = f'"original_size":{self.original[::-1]},"resized_size":{self.resized[::-1]},'
        geometry += f'"target_size":{self.bucket[::-1]},"crops":{self.crops}'
        members = f'"path":{path},{geometry.replace(" ", "")},"metadata":{metadata},"content":"{self.content.hex()}",'
        return Sample.of_members(self.key, self.id, self.tensor_ids, tensors, members, caption)


class SampleTable:
    """Each input is either in `samples` or in `skips`."""

    def __init__(self, job: Job, catalogue: Catalogue, buckets: dict[int, Buckets]) -> None:
        self.catalogue, self.variants = catalogue, Variants(job.options)
        self.skips = [Skip(name, reason) for name, reason in catalogue.problems()]
        rows = catalogue.rows
        unpaired = rows["ok"] & (rows["pair"] == NO_ID) & bool(job.options.pairs)
        self.skips += [Skip(catalogue.name(item), _UNPAIRED) for item in np.flatnonzero(unpaired).tolist()]
        usable = np.flatnonzero(rows["ok"] & ~unpaired)
        unique = first_occurrences(rows["name"][usable]) == np.arange(len(usable))
        self.skips += [Skip(catalogue.name(item), _SAME_NAME) for item in usable[~unique].tolist()]
        self.subsets: list[Subset] = []
        self.samples = np.concatenate(
            [self._place(usable[unique], *pair, len(buckets) > 1) for pair in buckets.items()]
        )
        samples = self.samples
        self.tensor_ids = self.variants.tensor_ids(
            job.recipe_id, rows, samples["item"], samples["bucket"], samples["resized"]
        )
        samples["id"] = digest_rows(b"", samples["key"], self.tensor_ids, rows["record"][samples["item"]])
        self.live = np.ones(len(samples), bool)  # False once a sample has failed
        self.by_id = IdLookup(samples["id"])

    def __len__(self) -> int:
        return int(self.live.sum())

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The position of the live sample with each id, or -1."""
        found = self.by_id.find(ids)
        return np.where((found >= 0) & self.live[found], found, -1)

    def fail(self, failures: dict[int, Failure]) -> None:
        """Move items to the skip list, and with them all others that have the same faulty file."""
        rows, failures = self.catalogue.rows, dict(failures)
        for column in {failure.file for failure in failures.values() if failure.file}:
            faulty = [item for item, failure in failures.items() if failure.file == column]
            items = np.unique(self.samples["item"][self.live])
            found = IdLookup(rows[column][faulty]).find(rows[column][items])
            sharing = zip(items[found >= 0].tolist(), found[found >= 0].tolist(), strict=True)
            failures = {item: failures[faulty[first]] for item, first in sharing} | failures
        items = np.fromiter(failures, np.int64)
        self.live &= ~np.isin(self.samples["item"], items)
        for (item, failure), files in zip(failures.items(), self._files(items).tolist(), strict=True):
            self.skips.append(Skip(self.catalogue.name(item), failure.reason, files.hex() if failure.lasting else None))

    def fail_again(self, earlier: Iterable[Skip]) -> None:
        """Skip the items whose very bytes have failed before."""
        reasons = {skip.content: skip.reason for skip in earlier if _is_id(skip.content)}
        if reasons:
            items = np.unique(self.samples["item"][self.live])
            found = IdLookup(np.frombuffer(bytes.fromhex("".join(map(str, reasons))), ID)).find(self._files(items))
            known = [Failure(reason, None) for reason in reasons.values()]
            self.fail({int(i): known[f] for i, f in zip(items[found >= 0], found[found >= 0], strict=True)})

    def orders(self, positions: np.ndarray, made: np.ndarray | None = None) -> list[SampleSpec]:
        """Orders for these samples. Slots that are not `made` lose their ids, and so does their sample."""
        samples, tensor_ids = self.samples[positions], self.tensor_ids[positions]
        if made is not None:
            tensor_ids[~made], samples["id"][~made.all(axis=1)] = NO_ID, NO_ID
        rows = self.catalogue.rows[samples["item"]]
        geometry = rows["content"], samples["bucket"], samples["resized"]
        columns = (
            samples["key"],
            samples["id"],
            tensor_ids.view(f"V{tensor_ids.shape[1] * 16}")[:, 0],
            samples["subset"],
            np.array(self.catalogue.records(samples["item"]), object),
            rows["content"],
            np.stack([rows["width"], rows["height"]], axis=1),
            samples["bucket"],
            samples["resized"],
            np.stack([self.variants.crop(variant, *geometry) for variant in range(self.variants.count)], axis=1),
        )
        return list(map(SampleSpec, *(column.tolist() for column in columns)))

    def _files(self, items: np.ndarray) -> np.ndarray:
        return digest_rows(b"", *(self.catalogue.rows[column][items] for column in ("content", "mask", "pair")))

    def _place(self, items: np.ndarray, resolution: int, buckets: Buckets, several: bool) -> np.ndarray:
        rows = self.catalogue.rows
        sizes = np.stack([rows["width"][items], rows["height"][items]], axis=1).astype(np.int64)
        bucket, resized = buckets.place_all(sizes)
        fits = (bucket[:, 0] > 0) & (resized.prod(axis=1, dtype=np.int64) <= _MAX_RESIZED_PIXELS)
        for item, size, width in zip(*(array[~fits].tolist() for array in (items, sizes, bucket[:, 0])), strict=True):
            reason = _TOO_THIN if width else buckets.refusal(*size)
            self.skips.append(Skip(self.catalogue.name(item), f"at {resolution}: {reason}" if several else reason))
        samples = np.zeros(int(fits.sum()), SAMPLES)
        samples["item"], samples["bucket"], samples["resized"] = items[fits], bucket[fits], resized[fits]
        samples["key"] = sample_keys(rows["name"][items[fits]], resolution)
        samples["subset"] = self._add_subsets(items[fits], resolution, several)
        return samples

    def _add_subsets(self, items: np.ndarray, resolution: int, several: bool) -> np.ndarray:
        groups, numbers = self.catalogue.labelled_groups()
        held_out = unit_interval(self.catalogue.rows["content"][items], 1) < self.variants.options.validation
        held_out &= ~np.array([group.validation for group, _ in groups], bool)[numbers[items]]
        codes, inverse = np.unique(numbers[items] * 2 + held_out, return_inverse=True)
        uses = Counter(group.name for group, _ in groups)
        subsets = []
        for number, held in (divmod(code, 2) for code in codes.tolist()):
            (group, repeats, is_split), labels = groups[number]
            name = group + f"*{repeats}" * (uses[group] > 1) + f"@{resolution}" * several + "/validation" * held
            subsets.append(Subset(name, group, 1 if held else repeats, resolution, bool(held) or is_split, labels))
        self.subsets += subsets
        return inverse + len(self.subsets) - len(subsets)


def _is_id(text: Any) -> bool:
    return isinstance(text, str) and len(text) == 32 and not text.strip("0123456789abcdef")
