"""Gather what a report or a contact sheet shows, and write the file."""

import io
import logging
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from PIL.PngImagePlugin import PngInfo

from latentcache.checks import whole_number
from latentcache.errors import LatentCacheError, UsageError
from latentcache.media.images.headers import OWN_MARK
from latentcache.phrases import counted
from latentcache.report.data.cached import CachedDataset
from latentcache.report.data.captions import survey_captions
from latentcache.report.data.dataset import Dataset
from latentcache.report.data.statistics import Channels, outliers
from latentcache.report.page import Latents, PageContents, render
from latentcache.report.pictures import Tile, make_tiles
from latentcache.report.sheet import PICTURE_BOX, contact_sheet, moving_sheet
from latentcache.sizes import Size
from latentcache.storage import Location
from latentcache.storage.base import disk_errors

log = logging.getLogger(__name__)

CROPS = OUTLIERS = 8
CLIPS = EDITS = 4
BOX = Size(400, 400)
MOST_DECODED = 16  # with these limits, even pictures of noise keep a page under 10 MB
_LONGEST_OWN_FILE = 256 << 20


def write_report(
    dataset: Dataset,
    out: Path,
    decode_count: int = 4,
    vae: Location | None = None,
    device: str | None = None,
    text_encoder: str | None = None,
) -> None:
    """Write the HTML report. For a cache, it also decodes `decode_count` latents."""
    whole_number("--decode", decode_count, 0, MOST_DECODED)
    _check_output(out)
    notices: list[str] = []
    worst, all_outliers, decoded = dataset.worst_crops(CROPS), [], {}
    round_trips, edits = dataset.spread(decode_count), dataset.spread(EDITS, dataset.has_references)
    if isinstance(dataset, CachedDataset):
        all_outliers = outliers(dataset.moments)
        try:
            decoded = dataset.decode(list(dict.fromkeys(round_trips + edits)) if decode_count else [], vae, device)
        except LatentCacheError as error:
            if vae is not None or isinstance(error, UsageError):
                raise
            notices.append(f"No latent was decoded. {error}")
            log.warning(notices[-1])
    furthest = all_outliers[:OUTLIERS]
    is_clip = dataset.is_clip
    decoded_clips = [row for row in decoded if is_clip[row]]
    clips = list(dict.fromkeys([*decoded_clips, *dataset.spread(CLIPS, is_clip)]))[:CLIPS]
    tiles = make_tiles(
        dataset, [*worst, *(outlier.row for outlier in furthest), *decoded, *clips, *edits], BOX, decoded
    )
    notices += _caveats(dataset, tiles.values())
    contents = PageContents(dataset, dataset.advise(), [tiles[row] for row in worst], notices=notices)
    contents.edits = [tiles[row] for row in edits]
    contents.clips = [tiles[row] for row in clips if tiles[row].filmstrip]
    if isinstance(dataset, CachedDataset):
        contents.latents = Latents(
            Channels.of(dataset.moments),
            outliers=[(tiles[outlier.row], outlier.why) for outlier in furthest],
            outlier_count=len(all_outliers),
            round_trips=[tiles[row] for row in round_trips if row in decoded],
        )
    contents.captions = survey_captions(dataset, text_encoder) if dataset.usage.count else None
    _write(out, render(contents).encode())


def write_preview(
    dataset: Dataset, out: Path, count: int = 12, vae: Location | None = None, device: str | None = None
) -> list[Path]:
    """Write a PNG of `count` samples from the tallest to the widest: each source, and for a cache its decoded latent.

    Clips among them also move, in a second file. Return the files that were written.
    """
    if out.suffix.lower() != ".png":
        raise UsageError(f"A contact sheet is a PNG, so --out must end in .png, which {out} does not.")
    _check_output(out)
    rows = dataset.spread(count)
    if not rows:
        raise LatentCacheError(f"No image of {dataset.title} can be used. `latentcache plan` lists the reasons.")
    decoded = dataset.decode(rows, vae, device) if isinstance(dataset, CachedDataset) else {}
    tiles = make_tiles(dataset, rows, PICTURE_BOX, decoded)
    write_sheet([tiles[row] for row in rows], out)
    moving = moving_sheet(tiles[row] for row in rows)
    if moving is None:
        return [out]
    beside = free_name(out.with_name(f"{out.stem}-moving.webp"))
    _write(beside, moving)
    return [out, beside]


def write_sheet(tiles: Iterable[Tile], out: Path) -> None:
    """Write a contact sheet, with the mark that keeps it out of any dataset in which it lands."""
    file, text = io.BytesIO(), PngInfo()
    text.add_text("Software", OWN_MARK)
    contact_sheet(tiles).save(file, "PNG", pnginfo=text)
    _write(out, file.getvalue())


def free_name(default: Path) -> Path:
    """Return a name that the user did not choose, or a numbered one if it would replace a file that is not ours."""
    path, number = default, 1
    while os.path.lexists(path) and not _is_ours(path):
        number += 1
        path = default.with_stem(f"{default.stem}-{number}")
    if path != default:
        log.info("%s is not latentcache's own, so it stays as it is.", default)
    return path


def _is_ours(path: Path) -> bool:
    try:
        return path.is_file() and path.stat().st_size < _LONGEST_OWN_FILE and OWN_MARK.encode() in path.read_bytes()
    except OSError:
        return False


def _caveats(dataset: Dataset, tiles: Collection[Tile]) -> Iterator[str]:
    if dataset.usage.samples.scale > 1:
        yield (
            f"Crops, statistics and other lists are estimates from {len(dataset.usage.bucket):,} random samples "
            "(--samples reads more). Counts, steps and padding of this cache are exact."
        )
    missing = sum(not tile.found for tile in tiles)
    if missing:
        yield (
            f"Of the {counted(len(tiles), 'source image')} to show, {missing} cannot be read or changed since. "
            "Grey shapes stand in for them."
        )


def _check_output(out: Path) -> None:
    """Fail on a wrong path before minutes of decoding, and not after."""
    if out.is_dir():
        raise UsageError(f"{out} is a folder. Give --out the name of a file.")
    with disk_errors("write", out):
        out.parent.mkdir(parents=True, exist_ok=True)


def _write(out: Path, data: bytes) -> None:
    with disk_errors("write", out):
        out.write_bytes(data)
