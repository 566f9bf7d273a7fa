"""The safetensors files that musubi-tuner trains from, and a dataset file that lists their folders."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from math import ceil, sqrt
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import tomli_w
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save

from latentcache.cache import Cache, Column, Sample, Subset
from latentcache.cache.cache import held_out_shards
from latentcache.cache.column import ALTERNATIVES, CAPTION, FEATURE, IMAGE_EMBEDS, source_caption
from latentcache.cache.compact import load_expanded
from latentcache.cache.layout import explaining_removal
from latentcache.cache.reader import read_samples
from latentcache.cache.sample import CONDITION, ENDS_CONDITION, LATENT, LOGVAR, MASKS, PAIR, Description
from latentcache.cache.tensors import take_slot, with_mask
from latentcache.errors import LatentCacheError
from latentcache.export.files import held_resolutions, local_folder, refuse_references, replace_file
from latentcache.models import get_family
from latentcache.models.text.setup import method_of
from latentcache.phrases import counted
from latentcache.progress import progress_bar
from latentcache.sizes import Bucket
from latentcache.storage import Location
from latentcache.storage.base import disk_errors

log = logging.getLogger(__name__)

Tensors = dict[str, torch.Tensor]

DATASET_FILE = "latentcache-musubi.toml"
_MARK = {"written_by": "latentcache"}  # in each file's metadata: a later export removes no other file
_STEP = 16  # of musubi-tuner's buckets
_MAX_STEM_BYTES = 180
_UNSAFE = re.compile(r'[\x00-\x1f<>:"/\\|?*\[\]]|^\.')  # in a file's name on some system, or in a glob


class _Form(NamedTuple):
    suffix: str
    architecture: str


_WAN, _HUNYUAN = _Form("wan", "wan"), _Form("hv", "hunyuan_video")
_FORMS = {"wan21": _WAN, "hunyuan-video": _HUNYUAN}


@dataclass
class MusubiExport:
    dataset_file: Path
    samples: int = 0
    without_text: int = 0  # musubi-tuner passes over these
    held_out: int = 0  # not written


@dataclass
class _MusubiDataset:
    """One subset's clips, or its stills: musubi-tuner names the two differently, and reads a whole folder as one."""

    folder: Path
    repeats: int
    has_clips: bool
    buckets: set[Bucket] = field(default_factory=set)
    stems: dict[str, tuple[str, str, bytes]] = field(default_factory=dict)  # the input that has each, without case
    written: set[str] = field(default_factory=set)

    def stem(self, description: Description, caption: bytes, ending: str) -> str:
        """Return the source's stem, by which musubi-tuner names the text's file, unless another input or row has it.

        `ending` is the rest of the name of the sample's latents.
        """
        plain = _safe(PurePosixPath(description.path).stem)
        owner = description.path, description.content, caption
        stem, number = plain, 1
        while self.stems.setdefault(stem.casefold(), owner) != owner or stem + ending in self.written:
            stem, number = f"{plain}-{number + 1}", number + 1
        return stem

    def write(self, name: str, tensors: Tensors, metadata: dict[str, str]) -> None:
        if name not in self.written:
            contiguous = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
            replace_file(self.folder / name, save(contiguous, metadata | {"format_version": "1.0.1"} | _MARK))
            self.written.add(name)

    def settings(self) -> dict[str, object]:
        """Return its entry in the dataset file. There, a size whose sides are multiples of 16 is its own bucket."""
        side = ceil(sqrt(max(bucket.width * bucket.height for bucket in self.buckets)) / _STEP) * _STEP
        folder = str(self.folder.absolute())
        values: dict[str, object] = {"video_directory" if self.has_clips else "image_directory": folder}
        values |= {"cache_directory": folder, "resolution": [side, side], "num_repeats": self.repeats}
        if self.has_clips:
            values["target_frames"] = sorted({bucket.frames for bucket in self.buckets})
        return values


class _StoredSample(NamedTuple):
    sample: Sample
    subset: int
    bucket: Bucket
    text: Tensors
    image_embeds: Tensors


def export_musubi(cache: Cache, folder: Location, resolution: int | None = None) -> MusubiExport:
    """Write each sample's first variant, and its caption's embedding, in a folder for each subset."""
    refuse_references(cache, "musubi-tuner")
    form, root = _form_for(cache), local_folder(folder, "musubi-tuner")
    subsets, result = cache.snapshot.subsets, MusubiExport(root / DATASET_FILE)
    positions = np.flatnonzero(np.isin(cache.shards["subset"], _chosen(cache, resolution)))
    held_out = held_out_shards(cache)[positions]
    result.held_out = int(cache.shards["count"][positions[held_out]].sum())
    if held_out.all():
        raise LatentCacheError(f"All samples of {cache.storage.root} are held out. Encode with a lower --validation.")
    text = _text_column(cache)
    datasets, names = dict[tuple[int, bool], _MusubiDataset](), _folder_names(subsets)
    for stored in _samples(cache, positions[~held_out].tolist(), text):
        description = stored.sample.described()
        is_clip = bool(description.fps)
        if (stored.subset, is_clip) not in datasets:
            subfolder = root / names[stored.subset] / ("clips" if is_clip else "stills")
            datasets[stored.subset, is_clip] = _MusubiDataset(subfolder, subsets[stored.subset].repeats, is_clip)
        try:
            _write(datasets[stored.subset, is_clip], stored, description, cache, form, text)
        except (LookupError, ValueError, ArithmeticError, RuntimeError, SafetensorError) as error:
            raise stored.sample.invalid("tensors or sizes") from error
        result.samples += 1
        result.without_text += not stored.text
    for dataset in datasets.values():
        _remove_stale(dataset)
    general = {"batch_size": 1, "enable_bucket": True, "bucket_no_upscale": True}
    settings = tomli_w.dumps({"general": general, "datasets": [datasets[key].settings() for key in sorted(datasets)]})
    replace_file(result.dataset_file, f"# Each export replaces this file. Edit a copy.\n{settings}".encode())
    _warn_of_losses(cache, result)
    return result


def _form_for(cache: Cache) -> _Form:
    model = cache.snapshot.model
    if ENDS_CONDITION in cache.snapshot.kinds:
        raise LatentCacheError("A condition with the last frame is not exported. Encode with --no-last-frame.")
    if model not in _FORMS:
        raise LatentCacheError(
            f"{cache.storage.root} holds {model} latents, and musubi-tuner's format is written only for "
            f"{' and '.join(_FORMS)}. Encode with one of those as --model."
        )
    return _FORMS[model]


def _text_column(cache: Cache) -> Column | None:
    """Return the captions' embeddings by the family's own method, under any name."""
    method = method_of(get_family(cache.snapshot.model)).name
    columns = (each for each in cache.snapshot.columns if each.of == CAPTION and each.recipe.get("method") == method)
    return min(columns, key=lambda column: not column.is_default, default=None)


def _chosen(cache: Cache, resolution: int | None) -> list[int]:
    """Return the numbers of the subsets to export."""
    held = held_resolutions(cache, resolution)
    return [number for number, subset in enumerate(cache.snapshot.subsets) if subset.resolution in held]


def _safe(name: str) -> str:
    return _UNSAFE.sub("_", name).encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore") or "_"


def _folder_names(subsets: tuple[Subset, ...]) -> list[str]:
    names: dict[str, str] = {}
    for subset in subsets:
        name = _safe(subset.name)
        while name.casefold() in names:
            name += "_"
        names[name.casefold()] = name
    return list(names.values())


def _samples(cache: Cache, positions: list[int], text: Column | None) -> Iterator[_StoredSample]:
    embeds = cache.snapshot.column(IMAGE_EMBEDS)
    columns = text, embeds if embeds and embeds.kind == FEATURE else None
    with (
        progress_bar("Exporting", int(cache.shards["count"][positions].sum()), "samples", shown=True) as progress,
        explaining_removal(cache.storage, cache.snapshot.number),
    ):
        for position in positions:
            subset, *bucket = cache.shards[["subset", "width", "height", "frames"]][position].item()
            samples = read_samples(cache.storage, cache.shard(position))
            for sample, *values in zip(samples, *(_values(cache, position, each) for each in columns), strict=False):
                yield _StoredSample(sample, subset, Bucket(*bucket), *values)
                progress.update()


def _values(cache: Cache, position: int, column: Column | None) -> Iterator[Tensors]:
    """Yield the first slot of each of a shard's samples; empty where it has no value."""
    column_shard = column and cache.column_shard(position, column)
    if not column_shard:
        return repeat({})
    slots = (take_slot(row.tensors, 0) for row in read_samples(cache.storage, column_shard))
    return (load_expanded(slot) if slot else {} for slot in slots)


def _write(
    dataset: _MusubiDataset,
    stored: _StoredSample,
    description: Description,
    cache: Cache,
    form: _Form,
    text: Column | None,
) -> None:
    width, height, frames, _ = stored.bucket
    span = f"_{int(description.frame_start):05}-{frames:03}" if dataset.has_clips else ""
    ending = f"{span}_{width:04}x{height:04}_{form.suffix}.safetensors"
    stem = dataset.stem(description, stored.sample.caption, ending)
    metadata = {"architecture": form.architecture, "width": str(width), "height": str(height)}
    metadata |= {"frame_count": str(frames)} if dataset.has_clips else {}
    latents = _wan_latents(stored, cache) if form is _WAN else _hunyuan_latents(stored.sample)
    dataset.write(stem + ending, latents, metadata)
    dataset.buckets.add(stored.bucket)
    if text and stored.text:
        embeddings = _wan_text(stored.text) if form is _WAN else _hunyuan_text(stored.text, text.recipe["max_tokens"])
        caption = source_caption(stored.sample.caption.decode(errors="replace"), description.metadata.get(ALTERNATIVES))
        metadata = {"architecture": form.architecture, "caption1": caption if isinstance(caption, str) else caption[0]}
        dataset.write(f"{stem}_{form.suffix}_te.safetensors", embeddings, metadata)


def _wan_latents(stored: _StoredSample, cache: Cache) -> Tensors:
    """Return the normalised means, and any image condition with its mask in front."""
    raw, latents = load(stored.sample.tensors), Tensors()
    for kind, name in ((LATENT, "latents"), (PAIR, "latents_control"), (CONDITION, "latents_image")):
        if kind == LATENT or kind in raw:
            value = cache.snapshot.normalisation.apply(_with_time(raw[kind])[None].float())[0].to(raw[kind].dtype)
            if kind == CONDITION:
                value = with_mask(value[None])[0]
            latents |= _named_by_shape(name, value)
    return latents | (_named("clip", stored.image_embeds["feature"].half()) if stored.image_embeds else {})


def _hunyuan_latents(sample: Sample) -> Tensors:
    """Return the unscaled latent: one seeded draw from the posterior, if the cache has that."""
    raw = load(sample.tensors)
    value = raw[LATENT].float()
    if LOGVAR in raw:
        noise = np.random.default_rng(list(sample.key)).standard_normal(value.shape, np.float32)
        value += (raw[LOGVAR].float() / 2).exp() * torch.from_numpy(noise)
    return _named_by_shape("latents", _with_time(value).to(raw[LATENT].dtype))


def _wan_text(text: Tensors) -> Tensors:
    return _named("varlen_t5", text["prompt_embeds"])


def _hunyuan_text(text: Tensors, length: int) -> Tensors:
    embeds = text["prompt_embeds"]
    padded = torch.nn.functional.pad(embeds, (0, 0, 0, length - len(embeds)))
    mask = (torch.arange(length) < len(embeds)).long()
    return _named("llm", padded) | {"llm_mask": mask} | _named("clipL", text["pooled_prompt_embeds"])


def _with_time(latent: torch.Tensor) -> torch.Tensor:
    return latent[:, None] if latent.ndim == 3 else latent


def _named(name: str, value: torch.Tensor) -> Tensors:
    return {f"{name}_{str(value.dtype).removeprefix('torch.')}": value}


def _named_by_shape(name: str, value: torch.Tensor) -> Tensors:
    return _named(f"{name}_{'x'.join(map(str, value.shape[1:]))}", value)


def _remove_stale(dataset: _MusubiDataset) -> None:
    """Remove an earlier export's samples, on which musubi-tuner would go on training."""
    written = {name.casefold(): dataset.folder / name for name in dataset.written}
    for path in dataset.folder.glob("*.safetensors"):
        namesake = written.get(path.name.casefold())  # where case is ignored, a file may keep its earlier spelling
        if not (namesake and path.samefile(namesake)):
            with disk_errors("remove", path), suppress(SafetensorError):
                with safe_open(path, "pt") as file:
                    is_ours = _MARK.items() <= (file.metadata() or {}).items()
                if is_ours:
                    path.unlink()


def _warn_of_losses(cache: Cache, result: MusubiExport) -> None:
    if result.without_text:
        log.warning(
            f"musubi-tuner passes over a sample without text embeddings, which {counted(result.without_text, 'sample')}"
            " of these lack. Encode with --text-embeddings, then export again."
        )
    if cache.snapshot.variants > 1 or any(kind in MASKS for kind in cache.snapshot.kinds):
        log.warning("musubi-tuner's files hold no flips, further crops or loss masks, so those are left out.")
