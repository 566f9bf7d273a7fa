"""Which items of a catalogue become samples, with their buckets, subsets, keys and ids."""

import json
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from latentcache.buckets import Buckets
from latentcache.buckets.geometry import area, can_be_encoded, tally, tally_buckets
from latentcache.cache import Sample, Skip, Subset
from latentcache.cache.fields.manifest import with_clip_fields
from latentcache.cache.index import MAX_TENSORS
from latentcache.cache.removed import Removed
from latentcache.cache.sample import REFERENCES, Reference, later_keys, sample_keys
from latentcache.cache.snapshot import MAX_REPEATS
from latentcache.cache.stored_options import Origin
from latentcache.errors import UsageError
from latentcache.executors import ExecutorOptions, Executors
from latentcache.executors.tasks import Job
from latentcache.hashing import ID, NO_ID, IdLookup, code_id, digest_rows, first_occurrences
from latentcache.options import Options
from latentcache.phrases import counted
from latentcache.pipeline import whole_dataset
from latentcache.pipeline.catalogue import Catalogue, ItemText
from latentcache.pipeline.references import described, joined_ids, number_shapes, place_references, reference_rule
from latentcache.pipeline.scan import scan
from latentcache.pipeline.subset_settings import CLIPS, TOO_LONG, UNKNOWN_CUTS, Footage, RunSettings, search_id
from latentcache.pipeline.variants import Variants, unit_interval
from latentcache.sizes import Bucket, Size, parse_references
from latentcache.sources import Source, open_sources
from latentcache.sources.tables.columns import WIDTH, stated_size
from latentcache.storage import Location

SAMPLES = np.dtype(
    [
        *CLIPS.descr,  # whose item is the row in the catalogue
        ("key", "V16"),  # a SampleTable fills in these two
        ("id", "V16"),
        ("subset", "<u4"),
        ("bucket", "<i4", 2),
        ("resized", "<i4", 2),
        ("settings", "<u4"),  # the position of those that it was made by
        ("repeats", "<u4"),
        ("flip", "?"),
        ("references", "<u4"),  # the position of their sizes in `reference_shapes`
    ]
)

_TENSORS = ["item", "bucket", "resized", "frames", "start", "fps"]  # two samples that agree in these are one

_TOO_THIN = "it is too thin to be enlarged to cover its bucket; crop it first"
_UNPAIRED = "it has no paired image, though other items have one"
_NO_CLASS = "it is in no class folder, so --labels folders has no label for it"
_SAME_NAME = "an earlier input has the same name; rename one of them"
ALSO_HELD_OUT = "the same file is in a held-out split, so it is not trained on; remove one of the two"
_SHOWS_HELD_OUT = "one of its references is a target in a held-out split, so it is not trained on; move it there"
_NO_ALPHA = "--masks alpha does not read videos; give a folder of masks, with one picture for a video"
_MOST_TENSOR_BYTES = 1000 << 20  # with its headers, a sample must stay within the format's 1 GiB
_KINDS = MAX_REPEATS + 1
_MOST_BUCKETS = 65_536  # a snapshot's header names each, and a stream keeps a cursor in each
_SAMPLE_OVERHEAD = 3072  # tar headers, padding, JSON and the index row


def plan_from_headers(sources: Sequence[Location | Source], options: Options) -> "ChosenSamples":
    """Return the samples that `encode` would make. No file is read whole, so duplicates are only likely ones."""
    job = Job(open_sources(sources, options.source_options), options, headers_only=True)
    with Executors(ExecutorOptions("inline")) as executors:
        catalogue = scan(job, executors.serving(job))
    counts = np.bincount(catalogue.row_sources, minlength=len(sources))
    whole_dataset.require_images(counts, catalogue.passed_over, list(map(str, sources)))
    options = whole_dataset.with_supplied_conditioning(options, catalogue)
    return ChosenSamples(options, catalogue, whole_dataset.bucket_lists(options, catalogue, {}))


class ChosenSamples:
    """Each item is either in `samples` or in `skips`. `encode` goes by this, and so do `plan` and `report`."""

    def __init__(self, options: Options, catalogue: Catalogue, buckets: dict[int, Buckets]) -> None:
        """Choose the samples. `buckets` are by resolution."""
        self.options, self.catalogue = options, catalogue
        self._groups, self._row_groups = catalogue.labelled_groups()
        settings, first_rows = RunSettings(options), np.unique(self._row_groups, return_index=True)[1]
        self._settings_of = [settings.numbers(*catalogue.unit(unit)) for unit in catalogue.units[first_rows].tolist()]
        self._settings = settings.all
        self._several_resolutions = len(buckets) > 1
        self.variants = Variants(options, flip=options.flip)
        self.subsets: list[Subset] = []
        self.skips = [Skip(name, reason) for name, reason in catalogue.problems()]
        self.unplaced: dict[int, np.ndarray] = {}  # by resolution: what would be samples, if a bucket fitted

        clips = self._choose_clips(self._wanted_items())
        self._is_drawn = self._draw_for_validation()
        parts = [self._samples_at(resolution, its_buckets, clips) for resolution, its_buckets in buckets.items()]
        self.samples = np.concatenate(parts)
        ends = np.cumsum([len(part) for part in parts])
        # Views of `samples`, each in the order of its items.
        self.by_resolution = dict(zip(buckets, np.split(self.samples, ends[:-1]), strict=True))
        self.references = self._placed_references()  # for each sample and each of its references
        self.reference_shapes, self.samples["references"] = number_shapes(self.references)
        self._refuse_countless_buckets()
        self._refuse_oversized_clips()

    def bucket(self, position: int) -> Bucket:
        width, height = self.samples["bucket"][position].tolist()
        references = parse_references(self.reference_shapes[self.samples["references"][position]])
        return Bucket(width, height, int(self.samples["frames"][position]), references)

    def times_shown(self, samples: np.ndarray) -> np.ndarray:
        """Return how often an epoch would show each of these: 0 for validation."""
        is_held_out = self._is_drawn | self.catalogue.held_out
        return np.where(is_held_out[samples["item"]], 0, samples["repeats"].astype(np.int64))

    def stored_bytes(self, positions: np.ndarray | slice) -> int:
        """Estimate how many bytes these samples take in shards."""
        items = self.samples["item"][positions]
        texts = self.catalogue.rows["length"][items].sum(dtype=np.int64)
        return int(self._tensor_bytes(positions).sum() + texts + len(items) * _SAMPLE_OVERHEAD)

    def _skip(self, items: np.ndarray, reason: str) -> None:
        self.skips += [Skip(self.catalogue.name(item), reason) for item in items.tolist()]

    # Which items

    def _wanted_items(self) -> np.ndarray:
        """Return the usable items that no rule excludes. Each other one is skipped for the first rule that does."""
        catalogue, rows = self.catalogue, self.catalogue.rows
        is_wanted, is_video = catalogue.usable, rows["duration"] > 0

        def exclude(breaks_rule: np.ndarray, reason: str) -> None:
            self._skip(np.flatnonzero(is_wanted & breaks_rule), reason)
            is_wanted[breaks_rule] = False

        if self.options.masks == "alpha":
            exclude(is_video, _NO_ALPHA)
        if self.options.pairs:
            exclude(rows["pair"] == NO_ID, _UNPAIRED)
        if rows["references"].any():
            room = (MAX_TENSORS - len(self.variants.slots)) // self.variants.count
            exclude(rows["references"] > room, f"it has more than the {room} references that fit; use fewer --crops")
            exclude(whole_dataset.showing_held_out(catalogue), _SHOWS_HELD_OUT)
            if most := reference_rule(self.options.family).most:
                takes = f"{self.options.family.name} takes {counted(most, 'reference')}"
                exclude(rows["references"] > most, f"{takes}, and it has more; remove the others")
        if catalogue.classes:
            exclude(catalogue.row_classes < 0, _NO_CLASS)
        exclude(whole_dataset.copies_of_held_out(catalogue), ALSO_HELD_OUT)
        exclude(whole_dataset.name_clashes(catalogue, is_wanted), _SAME_NAME)
        return np.flatnonzero(is_wanted)

    def _choose_clips(self, items: np.ndarray) -> list[np.ndarray]:
        """Return the `CLIPS` that each of the settings takes, stills among them. An item that gives none is skipped."""
        rows, parts, reasons = self.catalogue.rows, [], dict[int, str]()
        for number, settings in enumerate(self._settings):
            own = items[np.array([number in numbers for numbers in self._settings_of])[self._row_groups[items]]]
            refused = dict[int, str]()
            for breaks_rule, reason in settings.refusals(rows, own):
                refused = dict.fromkeys(own[breaks_rule].tolist(), reason) | refused
            own = np.setdiff1d(own, list(refused), assume_unique=True)
            is_video = rows["duration"][own] > 0
            videos, stills = own[is_video], np.zeros((~is_video).sum(), CLIPS)
            stills["item"], stills["frames"] = own[~is_video], 1
            facts = zip(rows[list(Footage._fields[:-1])][videos].tolist(), self.catalogue.cuts(videos), strict=True)
            clips, without_clips = settings.clips([Footage._make((*times, cuts)) for times, cuts in facts])
            clips["item"] = videos[clips["item"]]
            refused |= {int(videos[position]): reason for position, reason in without_clips.items()}
            reasons |= {item: reason for item, reason in refused.items() if reasons.get(item, TOO_LONG) == TOO_LONG}
            parts.append(np.concatenate([stills, clips]))
        if reasons:
            for item in np.setdiff1d(list(reasons), np.concatenate([part["item"] for part in parts])).tolist():
                self.skips.append(Skip(self.catalogue.name(item), reasons[item]))
        return parts

    def _draw_for_validation(self) -> np.ndarray:
        """Tell which items --validation takes. It goes by content, so duplicates fall on one side."""
        shares = [max(self._settings[each].options.validation for each in numbers) for numbers in self._settings_of]
        is_drawn = unit_interval(self.catalogue.rows["content"], 1) < np.array(shares)[self._row_groups]
        return is_drawn & ~self.catalogue.held_out

    # Their buckets and subsets

    def _samples_at(self, resolution: int, usual: Buckets, clips: list[np.ndarray]) -> np.ndarray:
        """Return the samples at one resolution, by item, start and falling length. Skip what fits no bucket."""
        placed, unplaced = [np.zeros(0, SAMPLES)], [np.zeros(0, SAMPLES)]
        repeats = np.array([group.repeats for group, _ in self._groups], np.uint32)
        for number, (settings, own) in enumerate(zip(self._settings, clips, strict=True)):
            if resolution not in settings.options.resolutions:
                continue
            items, samples = own["item"], np.zeros(len(own), SAMPLES)
            samples[list(CLIPS.names or ())] = own
            samples["settings"], samples["flip"] = number, settings.options.flip
            samples["repeats"] = repeats[self._row_groups[items]]
            if settings.repeats:
                samples["repeats"][~self.catalogue.held_out[items]] = settings.repeats
            buckets = settings.buckets(resolution, self.options, usual)
            bucket, resized = buckets.place_all(self.catalogue.sizes(items))
            fits = can_be_encoded(bucket, resized)
            unfit, firsts = np.unique(items[~fits], return_index=True)
            self._skip_unfit(unfit, bucket[~fits][firsts].any(axis=1), resolution, buckets)
            unplaced.append(samples[~fits])
            samples["bucket"], samples["resized"] = bucket, resized
            placed.append(samples[fits])
        samples, self.unplaced[resolution] = np.concatenate(placed), np.concatenate(unplaced)
        if any(len(numbers) > 1 for numbers in self._settings_of):
            samples = _without_repetitions(samples, self.options)
        if len(placed) > 2 or samples["fps"].any():
            samples = samples[np.lexsort((-samples["frames"], samples["offset"], samples["item"]))]
        samples["subset"] = self._add_subsets(samples, resolution)
        return samples

    def _skip_unfit(self, items: np.ndarray, has_bucket: np.ndarray, resolution: int, buckets: Buckets) -> None:
        distinct_sizes, size_numbers, _ = tally(self.catalogue.sizes(items))
        prefix = f"at {resolution}: " if self._several_resolutions else ""
        refusals = [prefix + reason for reason in buckets.refusals(distinct_sizes)]
        for item, size_number, is_thin in zip(items.tolist(), size_numbers.tolist(), has_bucket.tolist(), strict=True):
            reason = prefix + _TOO_THIN if is_thin else refusals[size_number]
            self.skips.append(Skip(self.catalogue.name(item), reason))

    def _add_subsets(self, samples: np.ndarray, resolution: int) -> np.ndarray:
        """Add the subsets that some samples fall in, and return the number of each one's subset."""
        groups, is_drawn = self._row_groups[samples["item"]].astype(np.int64), self._is_drawn[samples["item"]]
        halves = 2 * groups + is_drawn  # the half of a group that --validation takes is odd
        used, numbers = np.unique(halves * _KINDS + np.where(is_drawn, 1, samples["repeats"]), return_inverse=True)
        kinds, first = [divmod(kind, _KINDS) for kind in used.tolist()], len(self.subsets)
        shared_names = whole_dataset.group_name_clashes(group for group, _ in self._groups)
        kinds_of_half = Counter(half for half, _ in kinds)
        for half, repeats in kinds:
            number, is_drawn_half = divmod(half, 2)
            group, labels = self._groups[number]
            name = group.name
            if group.name in shared_names or kinds_of_half[half] > 1:
                name += f"*{group.repeats if is_drawn_half else repeats}"
            if self._several_resolutions:
                name += f"@{resolution}"
            name += "/validation" if is_drawn_half else ""
            is_held_out = bool(is_drawn_half) or group.validation
            self.subsets.append(Subset(name, group.name, repeats, resolution, is_held_out, labels))
        return first + numbers

    def _placed_references(self) -> np.ndarray:
        # A pipeline gives its references the same size whatever the target's. Other families have only the latter.
        items, family = self.samples["item"], self.options.family
        usual = family.resolution if family.references else 0
        chosen = np.array([each.options.reference_resolution or usual for each in self._settings], np.int64)[
            self.samples["settings"]
        ]
        own = np.array([subset.resolution for subset in self.subsets], np.int64)[self.samples["subset"]]
        return place_references(self.catalogue.references(items), np.where(chosen, chosen, own), self.options)

    def _tensor_bytes(self, positions: np.ndarray | slice) -> np.ndarray:
        family, samples = self.options.family, self.samples[positions]
        own = area(samples["bucket"]) * self.variants.bytes_per_cell(samples["frames"])
        per_cell = self.variants.count * family.channels * np.dtype(self.options.dtype).itemsize
        return (own + area(self.references["size"][positions]).sum(axis=1) * per_cell) / family.factor**2

    def _refuse_countless_buckets(self) -> None:
        if self.references.size and len(self.samples) > _MOST_BUCKETS:
            _, targets, _ = tally_buckets(self.samples["bucket"], self.samples["frames"])
            count = len(tally(np.column_stack([targets, self.samples["references"]]))[0])
            if count > _MOST_BUCKETS:
                raise UsageError(
                    f"The references' sizes make {count:,} buckets, and a cache holds {_MOST_BUCKETS:,}.",
                    "Crop them to fewer shapes, or give a lower --reference-resolution.",
                )

    def _refuse_oversized_clips(self) -> None:
        clips = np.flatnonzero(self.samples["fps"])
        sizes = self._tensor_bytes(clips)
        if sizes.max(initial=0) > _MOST_TENSOR_BYTES:
            raise UsageError(
                f"A clip of {self.bucket(clips[sizes.argmax()]).name} would take {int(sizes.max()) >> 20:,} MiB, and "
                f"the most is {_MOST_TENSOR_BYTES >> 20:,}. Use fewer --frames or --crops, or a lower --resolution."
            )


def _without_repetitions(samples: np.ndarray, options: Options) -> np.ndarray:
    """Make one sample of those that a dataset file asks for several times, with the sum of their repeats.

    Where a flag may have made the entries alike, it has the first one's.
    """
    first = first_occurrences(digest_rows(b"", *(samples[name] for name in _TENSORS)))
    if Origin.FLAG not in map(options.origins.get, ("resolution", "frames", "fps", "clips")):
        samples["repeats"] = np.bincount(first, samples["repeats"], len(samples)).clip(max=MAX_REPEATS)
    return samples[first == np.arange(len(samples))]


class Failure(NamedTuple):
    """Why an item could not be encoded."""

    reason: str
    file: str | None  # the file at fault, as a `Slot` names it, if that is known
    lasting: bool = True  # it is not tried again until its files, the recipe or latentcache change


class SampleSpec(NamedTuple):
    """All that a worker needs to write one sample, besides its tensors."""

    key: bytes
    id: bytes
    tensor_ids: bytes
    subset: int
    record: bytes
    content: bytes
    original: list[int]  # the file's size; its metadata may state that before it was shrunk
    bucket: list[int]
    resized: list[int]
    crops: list[list[int]]
    frames: int = 1
    start: int = 0
    fps: float = 0.0  # 0 for a still
    cuts: int = UNKNOWN_CUTS
    references: tuple[Reference, ...] = ()

    def sample(self, tensors: bytes) -> Sample:
        path, caption, metadata = ItemText.split(self.record)
        stated = stated_size(json.loads(metadata), Size(*self.original)) if WIDTH in metadata else None
        return Sample.of_image(
            self.key,
            self.id,
            self.tensor_ids,
            tensors,
            caption=caption,
            path_json=path,
            metadata_json=metadata,
            content=self.content,
            original=stated or self.original,
            file_size=self.original if stated else None,
            resized=self.resized,
            bucket=self.bucket,
            crops=self.crops,
            fps=self.fps,
            frame_start=self.start,
            references=self.references,
            cuts=None if self.cuts == UNKNOWN_CUTS else self.cuts,
        )


class SampleTable(ChosenSamples):
    """The chosen samples with their keys and ids, which only whole files can give. One that fails moves to `skips`."""

    def __init__(self, job: Job, catalogue: Catalogue, buckets: dict[int, Buckets]) -> None:
        super().__init__(job.options, catalogue, buckets)
        samples = self.samples
        for resolution, part in self.by_resolution.items():
            part["key"] = sample_keys(catalogue.key_names[part["item"]], resolution)
        later = samples["offset"] > 0
        samples["key"][later] = later_keys(samples["key"][later], samples["offset"][later])
        # Of a video's clips that begin together, the longest has the plain key.
        twins = 1 + np.flatnonzero(samples["key"][1:] == samples["key"][:-1])
        samples["key"][twins] = digest_rows(b"twin", *(samples[name][twins] for name in ("key", *_TENSORS[1:])))
        self.tensor_ids = self._tensor_ids(job.recipe_id)  # zeros follow, where a sample has fewer references
        own, shown = np.hsplit(self.tensor_ids, [len(self.variants.slots)])
        samples["id"] = joined_ids(digest_rows(b"", samples["key"], own, catalogue.record_ids(samples["item"])), shown)
        is_cut = samples["cuts"] > 0  # its JSON says so, and the others keep the ids that they had without a count
        samples["id"][is_cut] = digest_rows(b"", samples["id"][is_cut], samples["cuts"][is_cut])
        self.live = np.ones(len(samples), bool)  # False once a sample has failed
        self.withheld = self._leave_out(job.removed) if job.removed_list else 0
        self.by_id = IdLookup(samples["id"])
        self._by_other_recipe: dict[bytes, IdLookup] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return int(self.live.sum())

    def _leave_out(self, removed: Removed) -> int:
        """Leave out the samples that `remove` has taken, and count them. No skip may name their files either."""
        items, contents = self.samples["item"], self.catalogue.rows["content"]
        self.live &= ~removed.has(self.samples["key"], contents[items])
        gone = np.union1d(np.setdiff1d(items, items[self.live]), np.flatnonzero(removed.has_files(contents)))
        names = set(map(self.catalogue.name, gone.tolist())) if self.skips else ()
        self.skips = [skip for skip in self.skips if skip.path not in names]
        return int((~self.live).sum())

    def live_items(self) -> np.ndarray:
        return np.unique(self.samples["item"][self.live])

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Return the position of the live sample with each id, or -1."""
        found = self.by_id.find(ids)
        return np.where((found >= 0) & self.live[found], found, -1) if len(self.live) else found

    def with_clip_fields(self, positions: np.ndarray, metadata: Iterable[dict[str, object]]) -> list[dict[str, object]]:
        """Return these samples' metadata as a page of fields holds it."""
        timings = self.samples[["start", "fps", "cuts"]][positions].tolist()
        return [
            with_clip_fields(own, start, fps, None if cuts == UNKNOWN_CUTS else cuts)
            for own, (start, fps, cuts) in zip(metadata, timings, strict=True)
        ]

    def slot_counts(self, positions: np.ndarray) -> np.ndarray:
        """Return how many tensors each of these samples has."""
        references = self.catalogue.rows["references"][self.samples["item"][positions]].astype(np.int64)
        return len(self.variants.slots) + references * self.variants.count

    def flips(self, positions: np.ndarray | slice) -> np.ndarray:
        """Tell, for each of these samples, whether each variant is flipped."""
        return self._crops(self.samples[positions])[:, :, 2]

    def _crops(self, samples: np.ndarray) -> np.ndarray:
        contents = self.catalogue.rows["content"][samples["item"]]
        return np.stack(
            [self.variants.crop(variant, contents, samples) for variant in range(self.variants.count)], axis=1
        )

    def _tensor_ids(self, recipe_id: bytes) -> np.ndarray:
        ids = self.variants.tensor_ids(recipe_id, self.catalogue.rows, self.samples)
        if not self.references.size:
            return ids
        return np.hstack([ids, self.variants.reference_ids(recipe_id, self.flips(slice(None)), self.references)])

    def own_ids(self, recipe_id: bytes, tensor_ids: np.ndarray) -> np.ndarray:
        """Translate the tensor ids of a compatible recipe into this table's. One that it does not need becomes zero."""
        with self._lock:  # indexes are read on several threads
            if recipe_id not in self._by_other_recipe:
                self._by_other_recipe[recipe_id] = IdLookup(self._tensor_ids(recipe_id))
        found = self._by_other_recipe[recipe_id].find(tensor_ids)
        own = self.tensor_ids.ravel()[found]
        own[found < 0] = NO_ID
        return own

    def specs(self, positions: np.ndarray, made: np.ndarray | None = None) -> list[SampleSpec]:
        """Describe some samples for a worker. Slots that are not `made` lose their ids, and so does their sample."""
        samples, tensor_ids = self.samples[positions], self.tensor_ids[positions]
        if made is not None:
            samples["id"][(~made & (tensor_ids != NO_ID)).any(axis=1)] = NO_ID
            tensor_ids[~made] = NO_ID
        rows = self.catalogue.rows[samples["item"]]
        columns = (
            samples["key"],
            samples["id"],
            tensor_ids.view(f"V{tensor_ids.shape[1] * ID.itemsize}")[:, 0],
            samples["subset"],
            np.array(self.catalogue.records(samples["item"]), object),
            rows["content"],
            self.catalogue.sizes(samples["item"]),
            samples["bucket"],
            samples["resized"],
            self._crops(samples),
            samples["frames"],
            samples["start"],
            samples["fps"],
            samples["cuts"],
        )
        specs = list(map(SampleSpec, *(column.tolist() for column in columns)))
        if not self.references.size:
            return specs
        return [
            spec._replace(tensor_ids=spec.tensor_ids[: slots * ID.itemsize], references=described(placed))
            for spec, slots, placed in zip(specs, self.slot_counts(positions), self.references[positions], strict=True)
        ]

    def fail(self, failures: dict[int, Failure]) -> None:
        """Move items to the skip list, and with them all others that have the same faulty file."""
        for column in {failure.file for failure in failures.values() if failure.file}:
            faulty = {item: failure for item, failure in failures.items() if failure.file == column}
            items, known = self.live_items(), np.array(list(faulty))
            if column in REFERENCES:  # another item may have it at any position
                failed = self.catalogue.references(known)["content"][:, REFERENCES.index(column)]
                columns = self.catalogue.references(items)["content"].T
            else:
                failed, columns = self.catalogue.rows[column][known], self.catalogue.rows[column][items][None]
            for hashes in columns:
                failures = _matching(items, hashes, failed, list(faulty.values())) | failures
        items = np.fromiter(failures, np.int64)
        self.live &= ~np.isin(self.samples["item"], items)
        for (item, failure), attempt in zip(failures.items(), self._attempt_ids(items).tolist(), strict=True):
            remembered_as = attempt.hex() if failure.lasting else None
            self.skips.append(Skip(self.catalogue.name(item), failure.reason, remembered_as))

    def fail_again(self, earlier: Iterable[Skip]) -> None:
        """Skip the items whose very bytes have failed before."""
        known = {str(skip.content): Failure(skip.reason, None) for skip in earlier if _is_id(skip.content)}
        if known:
            items, failed = self.live_items(), np.frombuffer(bytes.fromhex("".join(known)), ID)
            self.fail(_matching(items, self._attempt_ids(items), failed, list(known.values())))

    def _attempt_ids(self, items: np.ndarray) -> np.ndarray:
        """Hash all that decides whether each item can be decoded: the code, its files, and a video's settings."""
        rows = self.catalogue.rows
        ids = digest_rows(code_id(), rows["content"][items], rows["mask"][items], rows["pair"][items])
        ids = joined_ids(ids, self.catalogue.references(items)["content"])
        videos = rows["duration"][items] > 0
        if videos.any():
            stretches = rows["begins"][items[videos]], rows["ends"][items[videos]]
            ids[videos] = digest_rows(b"%d" % search_id(self.options), ids[videos], *stretches)
        return ids


def _matching(items: np.ndarray, hashes: np.ndarray, failed: np.ndarray, failures: list[Failure]) -> dict[int, Failure]:
    """Return the items whose hash is among those that have `failed`, each with that one's failure."""
    found = IdLookup(failed).find(hashes)
    matches = found >= 0
    return {item: failures[at] for item, at in zip(items[matches].tolist(), found[matches].tolist(), strict=True)}


def _is_id(text: object) -> bool:
    return isinstance(text, str) and len(text) == 32 and not text.strip("0123456789abcdef")
