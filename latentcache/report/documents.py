"""Gathers what a report or a contact sheet shows, and writes the file."""

import io
import logging
from pathlib import Path
from typing import Any

from PIL import Image

from latentcache.checks import whole_number
from latentcache.errors import LatentCacheError, UsageError
from latentcache.phrases import counted
from latentcache.report.data.cached import CachedDataset
from latentcache.report.data.dataset import Dataset
from latentcache.report.data.statistics import Channels, outliers
from latentcache.report.page import Latents, PageContents, render
from latentcache.report.pictures import make_tiles
from latentcache.report.sheet import PICTURE_BOX, contact_sheet
from latentcache.sizes import Size
from latentcache.storage.base import disk_errors

log = logging.getLogger(__name__)

CROPS = OUTLIERS = 8
BOX = Size(400, 400)
MOST_DECODED = 16  # with these limits, even pictures of noise keep a page under 10 MB


def write_report(dataset: Dataset, out: Path, decoded: int = 4, vae: Any = None, device: str | None = None) -> None:
    """`decoded` is the number of a cache's latents to decode."""
    whole_number("--decode", decoded, 0, MOST_DECODED)
    _prepare(out)
    usage, notices = dataset.usage, []
    worst, odd, pictures = dataset.worst_crops(CROPS), [], {}
    if isinstance(dataset, CachedDataset):
        odd = outliers(dataset.moments)
        try:
            pictures = _decode(dataset, decoded, vae, device)
        except LatentCacheError as error:
            if vae is not None or isinstance(error, UsageError):
                raise
            notices.append(f"No latent was decoded. {error}")
            log.warning(notices[-1])
    tiles = make_tiles(dataset, [*worst, *(row for row, _ in odd[:OUTLIERS]), *pictures], BOX, pictures)
    if usage.samples.scale > 1:
        notices.append(
            f"Crops, statistics and other lists are estimates from {len(usage.bucket):,} random samples "
            "(--samples reads more). Counts, steps and padding of this cache are exact."
        )
    if missing := sum(not tile.found for tile in tiles.values()):
        notices.append(
            f"Of the {counted(len(tiles), 'source image')} to show, {missing} cannot be read or changed since. "
            "Grey shapes stand in for them."
        )
    advice = dataset.advise()
    contents = PageContents(dataset, advice, [tiles[row] for row in worst], notices=notices)
    if isinstance(dataset, CachedDataset):
        shown = [(tiles[row], why) for row, why in odd[:OUTLIERS]]
        contents.latents = Latents(Channels.of(dataset.moments), shown, len(odd), [tiles[row] for row in pictures])
    _write(out, render(contents).encode())


def write_preview(dataset: Dataset, out: Path, count: int = 12, vae: Any = None, device: str | None = None) -> None:
    """A PNG of `count` samples from the tallest to the widest: each source, and for a cache its decoded latent."""
    if out.suffix.lower() != ".png":
        raise UsageError(f"A contact sheet is a PNG, so --out must end in .png, which {out} does not.")
    _prepare(out)
    rows = dataset.spread(count)
    if not rows:
        raise LatentCacheError(f"No image of {dataset.title} can be used. `latentcache plan` lists the reasons.")
    pictures = _decode(dataset, count, vae, device) if isinstance(dataset, CachedDataset) else {}
    tiles, file = make_tiles(dataset, rows, PICTURE_BOX, pictures), io.BytesIO()
    contact_sheet(tiles[row] for row in rows).save(file, "PNG")
    _write(out, file.getvalue())


def _decode(dataset: CachedDataset, count: int, vae: Any, device: str | None) -> dict[int, Image.Image]:
    rows = dataset.spread(count)
    pictures = dataset.decode(rows, vae, device) if rows else {}
    return {row: pictures[row] for row in rows}


def _prepare(out: Path) -> None:
    """Fail on a wrong path before minutes of decoding, and not after."""
    if out.is_dir():
        raise UsageError(f"{out} is a folder. Give --out the name of a file.")
    with disk_errors("write", out):
        out.parent.mkdir(parents=True, exist_ok=True)


def _write(out: Path, data: bytes) -> None:
    with disk_errors("write", out):
        out.write_bytes(data)
