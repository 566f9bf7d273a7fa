"""`latentcache report` and `latentcache preview`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from latentcache.cli import options as o
from latentcache.cli.plan import BatchSize
from latentcache.cli.printing import say
from latentcache.errors import UsageError
from latentcache.phrases import byte_size

Places = Annotated[list[str], typer.Argument(metavar="CACHE|SOURCE...", help="A cache, or a dataset to plan.")]
Out = Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")]
Moved = Annotated[list[str] | None, o.option("Cache", "Where the cache's source is now.", "--source", metavar="SOURCE")]

_PREVIEW_SAMPLES = 200
_FOR_CACHES = ("snapshot", "source", "vae")


def report(
    places: Places,
    out: Out = Path("report.html"),
    batch_size: BatchSize = 8,
    snapshot: o.SnapshotName = None,
    source: Moved = None,
    samples: Annotated[int, o.option("Cache", "Read at most this many samples. Default: 2000.")] = 2000,
    decode: Annotated[int, o.option("Cache", "Decode this many latents, up to 16. Default: 4.")] = 4,
    device: o.Device = None,
    model: o.Model = None,
    vae: o.Vae = None,
    resolution: o.Resolution = None,
    step: o.BucketStep = None,
    max_aspect: o.MaxAspect = None,
    max_crop: o.MaxCrop = None,
    upscale: o.Upscale = None,
    buckets: o.BucketList = None,
    max_buckets: o.MaxBuckets = None,
    min_bucket_size: o.MinBucketSize = None,
    min_side: o.MinSide = None,
    max_side: o.MaxSide = None,
    caption_column: o.CaptionColumn = None,
    caption_ext: o.CaptionExt = None,
    default_caption: o.DefaultCaption = None,
    image_column: o.ImageColumn = None,
    text_encoding: o.TextEncoding = None,
    max_pixels: o.MaxPixels = None,
) -> None:
    """Write one HTML page on the buckets, crops and latents of a cache, or of a dataset as planned."""
    dataset = _open(**o.given(**locals() | dict.fromkeys(("out", "decode", "device"))))

    from latentcache.report.documents import write_report

    write_report(dataset, out, decode, vae, device)
    say(f"Wrote {out} ({byte_size(out.stat().st_size)}).")


def preview(
    places: Places,
    out: Out = Path("preview.png"),
    count: Annotated[int, typer.Option(min=1, max=_PREVIEW_SAMPLES, help="Samples to show.")] = 12,
    snapshot: o.SnapshotName = None,
    source: Moved = None,
    device: o.Device = None,
    model: o.Model = None,
    vae: o.Vae = None,
    resolution: o.Resolution = None,
    step: o.BucketStep = None,
    max_aspect: o.MaxAspect = None,
    max_crop: o.MaxCrop = None,
    upscale: o.Upscale = None,
    buckets: o.BucketList = None,
    max_buckets: o.MaxBuckets = None,
    min_bucket_size: o.MinBucketSize = None,
    min_side: o.MinSide = None,
    max_side: o.MaxSide = None,
    caption_column: o.CaptionColumn = None,
    caption_ext: o.CaptionExt = None,
    image_column: o.ImageColumn = None,
    text_encoding: o.TextEncoding = None,
    max_pixels: o.MaxPixels = None,
) -> None:
    """Write a contact sheet of a dataset's crops, or of a cache's sources and decoded latents."""
    arguments = o.given(**locals() | dict.fromkeys(("out", "count", "device")))
    dataset = _open(batch_size=1, samples=_PREVIEW_SAMPLES, **arguments)

    from latentcache.report.documents import write_preview

    write_preview(dataset, out, count, vae, device)
    say(f"Wrote {out} ({byte_size(out.stat().st_size)}).")


def _open(places: list[str], batch_size: int, samples: int, **options: Any) -> Any:
    from latentcache.cache import Cache
    from latentcache.report.data.cached import CachedDataset, is_cache
    from latentcache.report.data.planned import PlannedDataset

    if len(places) == 1 and is_cache(places[0]):
        _refuse(options.keys() - set(_FOR_CACHES), f"{places[0]} is a cache, whose options are settled")
        return CachedDataset(Cache(places[0], options.get("snapshot")), batch_size, samples, options.get("source"))
    _refuse(options.keys() & set(_FOR_CACHES), f"{places[0]} is not a cache")
    return PlannedDataset(places, batch_size, resolution=o.resolutions(options.pop("resolution", None)), **options)


def _refuse(names: set[str], why: str) -> None:
    if names:
        raise UsageError(f"{why}. Leave out {', '.join(sorted('--' + name.replace('_', '-') for name in names))}.")
