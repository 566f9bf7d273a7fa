"""What sd-scripts would get wrong, though the exported files are right."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from latentcache.errors import LatentCacheError
from latentcache.images.headers import read_header
from latentcache.phrases import counted, plain
from latentcache.sizes import Size

_NAMED = 20
_TURN = "Save them upright, then encode and export again."


def npz_name(image: str, size: Size, suffix: str) -> str:
    return f"{os.path.splitext(image)[0]}_{size.width:04}x{size.height:04}{suffix}"


def pitfalls(sizes: Mapping[str, Size], homes: Sequence[Path], suffix: str, tagged: bool) -> Iterator[str]:
    """`sizes` has each exported image's upright size. The images may lie under any of `homes`, the export's first."""
    believed = _sizes_believed(sizes, suffix)
    turned = {image: _is_turned(image, size, homes) for image, size in sizes.items()}
    missed = [image for image in sizes if believed[image] is None]
    if images := [image for image in missed if turned[image]]:
        yield (
            f"sd-scripts will miss the latents of {_listed(images)}, and train on them sideways: they are rotated by "
            f"EXIF, and their names begin with another image's. Number the images as 001 and 010, or save them "
            "upright; then encode and export again."
        )
    if images := [image for image in missed if turned[image] is None]:
        yield (
            f"The files of {_listed(images)} are not at hand. If one is rotated by EXIF, sd-scripts will miss its "
            "latent and train on it sideways. Export into the image folder to have them checked."
        )
    if images := [image for image in sizes if turned[image] and believed[image]]:
        yield f"With a metadata file of relative paths, sd-scripts will train on {_listed(images)} sideways. {_TURN}"
    if images := [image for image, size in sizes.items() if believed[image] not in (None, size)]:
        yield (
            f"sd-scripts will take another image's size for {_listed(images)}, and encode them again in that bucket: "
            "their names begin like that image's latent file. Rename them."
        )
    if tagged:
        yield (
            "With a metadata file of full paths (--full_path), sd-scripts opens these files as pictures, and stops. "
            "Train from the image folder, or give each row an image_size."
        )
    elif images := [image for image in sizes if os.path.isfile(homes[0] / f"{os.path.splitext(image)[0]}.npz")]:
        yield f"sd-scripts will prefer the older .npz files that lie beside {_listed(images)}. Delete those."


def _sizes_believed(sizes: Mapping[str, Size], suffix: str) -> dict[str, Size | None]:
    """The size that sd-scripts takes from a latent file's name; None where it asks the image's header instead.

    It walks a folder's images and latents side by side, sorted in two ways that disagree, and compares only beginnings.
    """
    by_folder = defaultdict(list)
    for image in sizes:
        by_folder[posixpath.dirname(image)].append(image)
    believed = {}
    for images in by_folder.values():
        waiting = sorted(images, key=lambda image: os.path.splitext(image)[0], reverse=True)
        for image in sorted(images):
            stem = os.path.splitext(image)[0]
            while waiting and npz_name(waiting[-1], sizes[waiting[-1]], suffix) < stem:
                waiting.pop()
            is_found = waiting and npz_name(waiting[-1], sizes[waiting[-1]], suffix).startswith(stem)
            believed[image] = sizes[waiting[-1]] if is_found else None
    return believed


def _is_turned(image: str, size: Size, homes: Sequence[Path]) -> bool | None:
    """Whether its header gives the sides the other way round. None if its file is not at hand."""
    if size.width == size.height:
        return False
    for path in (home / image for home in homes):
        with suppress(OSError, LatentCacheError):
            if path.is_file():
                with path.open("rb") as file:
                    return read_header(file, size.width * size.height).orientation >= 5
    return None


def _listed(images: list[str]) -> str:
    names = ", ".join(map(plain, sorted(images)[:_NAMED]))
    return f"{counted(len(images), 'image')} ({names}{', ...' * (len(images) > _NAMED)})"
