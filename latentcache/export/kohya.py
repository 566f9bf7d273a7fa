"""Write the .npz files in which kohya's sd-scripts keeps a latent beside each image, and warn of its pitfalls."""

import io
import logging
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import lcm
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from latentcache.buckets import Buckets
from latentcache.cache import Cache, Sample, Skip, Subset
from latentcache.cache.layout import explaining_removal
from latentcache.cache.reader import read_samples
from latentcache.cache.sample import LATENT, LOGVAR, MASK, Description, name_id, sample_keys, tensor_name
from latentcache.errors import LatentCacheError, UsageError
from latentcache.export.files import held_resolutions, how_to_choose, local_folder, refuse_references, replace_file
from latentcache.hashing import ID
from latentcache.media.images.headers import read_header
from latentcache.options import Options
from latentcache.phrases import counted, plain
from latentcache.progress import progress_bar
from latentcache.sizes import Size
from latentcache.storage import Location, is_remote
from latentcache.storage.base import disk_errors

log = logging.getLogger(__name__)

_STRIDE = 8
_MAX_NAME_BYTES = 255

_MOST_NAMED = 20


@dataclass(frozen=True)
class _NpzForm:
    suffix: str
    tagged: bool  # keys end in the latent's size, so one file can hold several resolutions
    shift: float = 0.0  # what sd-scripts applies before it stores a latent, whatever the VAE's configuration says
    scale: float = 1.0


_FORMS = {
    "sd15": _NpzForm("_sd.npz", tagged=False),
    "sd21": _NpzForm("_sd.npz", tagged=False),
    "sdxl": _NpzForm("_sdxl.npz", tagged=False),
    "sd3": _NpzForm("_sd3.npz", tagged=True),
    "sd35": _NpzForm("_sd3.npz", tagged=True),
    "flux1": _NpzForm("_flux.npz", tagged=True, shift=0.1159, scale=0.3611),
}


@dataclass
class Exported:
    """What an export wrote, and the sd-scripts flags under which it finds the latents of each resolution."""

    files: int = 0
    skipped: list[Skip] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)


def export_kohya(cache: Cache, folder: Location, resolution: int | None = None) -> Exported:
    """Write one file for each image under `folder`, at the path that the image has under its source."""
    refuse_references(cache, "sd-scripts")
    form = _form_for(cache)
    writer, result = _Writer(local_folder(folder, "sd-scripts")), Exported()
    held_out: set[str] = set()
    sizes: dict[str, Size] = {}
    options = Options.from_stored(cache.snapshot.options)
    for side in _resolutions(cache, form, resolution):
        shapes = []
        for sample, subset, bucket in _samples(cache, side):
            description = sample.described()
            size, path = description.file_size, _path(sample, subset, description.path)
            try:
                arrays = _arrays(sample, description, bucket, form)
            except (LookupError, ValueError, ArithmeticError) as error:
                raise sample.invalid("tensors or sizes") from error
            writer.write(path, _npz_name(path, size, form.suffix), arrays)
            sizes[path] = size
            shapes.append((size, bucket))
            if subset.validation:
                held_out.add(path)
        _warn_of_other_buckets(np.array(shapes), _kohya_buckets(options, side), form)
        result.flags.append(_flags(options, side))
    if held_out:
        # Leaving out their files would not help: it would encode them itself.
        log.warning(
            f"sd-scripts trains on every image in its folders, and the cache holds out {len(held_out):,} of these "
            f"for validation, such as {min(held_out)!r}. To keep them out of its training, move them elsewhere."
        )
    if MASK in cache.snapshot.kinds:
        log.warning(
            "sd-scripts weights its loss by these files' masks, even without alpha_mask or --masked_loss. "
            "To train without them, encode with --unset masks and export again."
        )
    written = {path: size for path, size in sizes.items() if path not in writer.skipped}
    for pitfall in _pitfalls(written, [Path(folder), *_source_folders(cache)], form.suffix, form.tagged):
        log.warning(pitfall)
    result.files, result.skipped = writer.files, [Skip(*skip) for skip in sorted(writer.skipped.items())]
    return result


def _source_folders(cache: Cache) -> list[Path]:
    """List where its samples' paths may start: at a source, or beside a dataset file or one of several folders."""
    local = [Path(source) for source in cache.snapshot.options.sources if not is_remote(source)]
    return [*local, *(source.parent for source in local)]


def _form_for(cache: Cache) -> _NpzForm:
    model = cache.snapshot.model
    if model not in _FORMS:
        raise LatentCacheError(
            f"{cache.storage.root} holds {model} latents, and kohya's format is written only for "
            f"{', '.join(_FORMS)}. Encode with one of those as --model."
        )
    if cache.snapshot.recipe.get("vae_config", {}).get("kind") == "tiny":
        raise LatentCacheError(
            f"{cache.storage.root} was encoded by a tiny autoencoder, whose latents sd-scripts would scale wrongly. "
            "Encode with the family's full VAE."
        )
    return _FORMS[model]


def _resolutions(cache: Cache, form: _NpzForm, asked: int | None) -> list[int]:
    held = held_resolutions(cache, asked)
    if len(held) > 1 and not form.tagged:
        raise UsageError(f"kohya's {cache.snapshot.model} files hold one resolution. {how_to_choose(held)}")
    return held


def _samples(cache: Cache, resolution: int) -> Iterator[tuple[Sample, Subset, Size]]:
    resolutions = np.array([subset.resolution for subset in cache.snapshot.subsets])
    positions = np.flatnonzero(resolutions[cache.shards["subset"]] == resolution).tolist()
    total = int(cache.shards["count"][positions].sum())
    with (
        progress_bar("Exporting", total, "samples", shown=True) as progress,
        explaining_removal(cache.storage, cache.snapshot.number),
    ):
        for position in positions:
            row = cache.shards[position]
            for sample in read_samples(cache.storage, cache.shard(position)):
                yield sample, cache.snapshot.subsets[row["subset"]], Size(int(row["width"]), int(row["height"]))
                progress.update()


def _path(sample: Sample, subset: Subset, name: str) -> str:
    """Return an image's path in the export.

    With several sources, each gets the folder of its label: the start of its group that went into the key.
    """
    if subset.labels:  # its keys hold an earlier label
        return f"{subset.labels[0]}/{name}" if subset.labels[0] else name
    parts = subset.group.split("/")
    for label in ("/".join(parts[:count]) for count in range(1, len(parts) + 1)):
        hashed = np.frombuffer(name_id(label, name), ID)
        if sample_keys(hashed, subset.resolution).tobytes() == sample.key:
            return f"{label}/{name}"
    return name


def _arrays(sample: Sample, description: Description, bucket: Size, form: _NpzForm) -> dict[str, np.ndarray]:
    tensors, random = sample.arrays(), np.random.default_rng(list(sample.key))

    def latent(variant: int) -> np.ndarray:
        value = tensors[tensor_name(LATENT, variant)].astype(np.float32)
        if LOGVAR in tensors:
            spread = np.exp(tensors[tensor_name(LOGVAR, variant)].astype(np.float32) / 2)
            value += spread * random.standard_normal(value.shape, np.float32)
        return (value - np.float32(form.shift)) * np.float32(form.scale)

    original, crop_box = np.array(description.original, np.int64), _crop_box(description.file_size, bucket)
    arrays = {"latents": latent(0), "original_size": original, "crop_ltrb": crop_box}
    flipped = [variant for variant, crop in enumerate(description.crops) if crop.flipped]
    if flipped:
        arrays["latents_flipped"] = latent(flipped[0])
    if MASK in tensors:
        # sd-scripts averages this back down to the latent's size, which undoes the repeating exactly.
        arrays["alpha_mask"] = tensors[MASK][0].repeat(_STRIDE, 0).repeat(_STRIDE, 1) / np.float32(255)
    tag = f"_{bucket.height // _STRIDE}x{bucket.width // _STRIDE}" if form.tagged else ""
    return {name + tag: array for name, array in arrays.items()}


def _crop_box(size: Size, bucket: Size) -> np.ndarray:
    """Return where the whole image would be if it were fitted inside the bucket. kohya records that, not the crop."""
    ratio = size.width / size.height
    if bucket.width / bucket.height > ratio:
        fitted = np.array([bucket.height * ratio, bucket.height])
    else:
        fitted = np.array([bucket.width, bucket.width / ratio])
    corner = (np.array(bucket) - fitted) // 2
    return np.concatenate([corner, corner + fitted])


class _Writer:
    """Replaces the files of earlier exports whole, so that no stale key survives, and adds to those of this one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._owners: dict[PurePath, str | None] = {}  # the image of each file; None where two images want it
        self.files = 0
        self.skipped: dict[str, str] = {}

    def write(self, image: str, name: str, arrays: dict[str, np.ndarray]) -> None:
        file = PurePath(name)
        if file.anchor or ".." in file.parts or "\0" in name:
            self.skipped[image] = "its path leads out of the folder"
        elif any(len(part.encode(errors="replace")) > _MAX_NAME_BYTES for part in file.parts):
            self.skipped[image] = "its name leaves no room for kohya's suffix; shorten it"
        elif file not in self._owners:
            self._save(self._folder / file, arrays)
            self._owners[file] = image
            self.files += 1
        elif self._owners[file] == image:
            with disk_errors("read", self._folder / file), np.load(self._folder / file) as earlier:
                arrays = dict(earlier) | arrays
            self._save(self._folder / file, arrays)
        else:
            self._withdraw(file, image)

    def _withdraw(self, file: PurePath, image: str) -> None:
        """Skip two images that would share a file, and remove the one that was written."""
        reason = "sd-scripts would give it the latent of another image with its stem and size; rename one"
        other = self._owners[file]
        if other:
            with disk_errors("remove", self._folder / file):
                (self._folder / file).unlink()
            self._owners[file] = None
            self.files -= 1
            self.skipped[other] = reason
        self.skipped[image] = reason

    def _save(self, path: Path, arrays: dict[str, Any]) -> None:
        archive = io.BytesIO()
        np.savez(archive, **arrays)
        replace_file(path, archive.getvalue())  # Python 3.12.1 crashes when a traceback keeps getbuffer()


def _flags(options: Options, resolution: int) -> str:
    """Return the flags under which sd-scripts, which chooses buckets itself, chooses as the kohya preset does."""
    sides = "--bucket_no_upscale"
    sizes = _kohya_buckets(options, resolution).sizes
    if sizes:
        sides = f"--min_bucket_reso {np.min(sizes)} --max_bucket_reso {max(np.max(sizes), resolution)}"
    return (
        f"--cache_latents --cache_latents_to_disk --enable_bucket --resolution {resolution} "
        f"--bucket_reso_steps {lcm(options.step, options.family.multiple)} {sides}"
    )


def _kohya_buckets(options: Options, resolution: int) -> Buckets:
    step = min(lcm(options.step, options.family.multiple), resolution)
    least, most = (options.min_side, options.max_side) if options.buckets == "kohya" else (None, None)
    return Buckets.preset("kohya", resolution, options.upscale, step=step, min_side=least, max_side=most)


def _warn_of_other_buckets(shapes: np.ndarray, buckets: Buckets, form: _NpzForm) -> None:
    """Warn if sd-scripts will choose other buckets. `shapes` has each image's size and its bucket."""
    sizes, ours = shapes[:, 0], shapes[:, 1]
    theirs, _ = buckets.place_all(sizes)
    others = int((theirs != ours).any(axis=1).sum())
    if others:
        outcome = "encode them again" if form.tagged else "load them unchecked, and fail on a mixed batch"
        log.warning(
            f"sd-scripts will choose another bucket for {others:,} of these {len(shapes):,} images, and so {outcome}. "
            "Encode with --buckets kohya, then export again."
        )


def _npz_name(image: str, size: Size, suffix: str) -> str:
    return f"{os.path.splitext(image)[0]}_{size.width:04}x{size.height:04}{suffix}"


def _pitfalls(sizes: Mapping[str, Size], folders: Sequence[Path], suffix: str, tagged: bool) -> Iterator[str]:
    """Yield a warning for each thing that sd-scripts would get wrong, though the exported files are right.

    `sizes` has each exported image's upright size. The images may be under any of `folders`, the export's first.
    """
    assumed = _assumed_sizes(sizes, suffix)
    rotated = {image: _is_rotated(image, size, folders) for image, size in sizes.items()}
    missed = [image for image in sizes if assumed[image] is None]
    if images := [image for image in missed if rotated[image]]:
        yield (
            f"sd-scripts will miss the latents of {_listed(images)}, and train on them sideways: they are rotated by "
            f"EXIF, and their names begin with another image's. Number the images as 001 and 010, or save them "
            "upright; then encode and export again."
        )
    if images := [image for image in missed if rotated[image] is None]:
        yield (
            f"The files of {_listed(images)} are not at hand. If one is rotated by EXIF, sd-scripts will miss its "
            "latent and train on it sideways. Export into the image folder to have them checked."
        )
    if images := [image for image in sizes if rotated[image] and assumed[image]]:
        yield (
            f"With a metadata file of relative paths, sd-scripts will train on {_listed(images)} sideways. "
            "Save them upright, then encode and export again."
        )
    if images := [image for image, size in sizes.items() if assumed[image] not in (None, size)]:
        yield (
            f"sd-scripts will take another image's size for {_listed(images)}, and encode them again in that bucket: "
            "their names begin like that image's latent file. Rename them."
        )
    if tagged:
        yield (
            "With a metadata file of full paths (--full_path), sd-scripts opens these files as pictures, and stops. "
            "Train from the image folder, or give each row an image_size."
        )
    elif images := [image for image in sizes if os.path.isfile(folders[0] / f"{os.path.splitext(image)[0]}.npz")]:
        yield f"sd-scripts will prefer the older .npz files beside {_listed(images)}. Delete those."


def _assumed_sizes(sizes: Mapping[str, Size], suffix: str) -> dict[str, Size | None]:
    """Return the size that sd-scripts takes from each latent file's name, or None where it reads the image.

    It walks a folder's images and latents side by side, sorted in two ways that disagree, and compares only beginnings.
    """
    by_folder = defaultdict(list)
    for image in sizes:
        by_folder[posixpath.dirname(image)].append(image)
    assumed = {}
    for images in by_folder.values():
        waiting = sorted(images, key=lambda image: os.path.splitext(image)[0], reverse=True)
        for image in sorted(images):
            stem = os.path.splitext(image)[0]
            while waiting and _npz_name(waiting[-1], sizes[waiting[-1]], suffix) < stem:
                waiting.pop()
            is_found = waiting and _npz_name(waiting[-1], sizes[waiting[-1]], suffix).startswith(stem)
            assumed[image] = sizes[waiting[-1]] if is_found else None
    return assumed


def _is_rotated(image: str, size: Size, folders: Sequence[Path]) -> bool | None:
    """Return whether an image's header gives the sides the other way round, or None if its file is not found."""
    if size.width == size.height:
        return False
    for path in (folder / image for folder in folders):
        with suppress(OSError, LatentCacheError):
            if path.is_file():
                with path.open("rb") as file:
                    return read_header(file, size.width * size.height).orientation >= 5
    return None


def _listed(images: list[str]) -> str:
    names = ", ".join(map(plain, sorted(images)[:_MOST_NAMED]))
    return f"{counted(len(images), 'image')} ({names}{', ...' * (len(images) > _MOST_NAMED)})"
