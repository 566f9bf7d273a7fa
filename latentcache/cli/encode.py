"""`latentcache encode`."""

import sys
from contextlib import suppress
from typing import Annotated, Any

import typer

from latentcache.cli import options as o
from latentcache.cli.options import option
from latentcache.cli.printing import say, say_buckets, say_json, say_skips
from latentcache.phrases import byte_size, counted

_ADVICE = {
    "decoding": "More cores for each device, smaller source images or --resize-on device would help.",
    "device": "A faster device, or more of them, would help.",
    "source storage": "A faster disk for the source, or archives in place of small files, would help.",
    "cache storage": "A faster disk for the cache, or more workers, would help.",
}


def encode(
    sources: o.Sources,
    cache: o.CachePath,
    model: o.Model = None,
    vae: o.Vae = None,
    text_embeddings: Annotated[bool | None, option("Model", "Cache the captions' embeddings too.")] = None,
    text_encoder: Annotated[str | None, option("Model", "The pipeline folder or repository with the encoders.")] = None,
    max_tokens: Annotated[int | None, option("Model", "The longest caption, for encoders that allow a choice.")] = None,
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
    refit: Annotated[bool, option("Buckets", "Fit the buckets to the dataset anew.", "--refit")] = False,
    caption_column: o.CaptionColumn = None,
    caption_ext: o.CaptionExt = None,
    default_caption: o.DefaultCaption = None,
    image_column: o.ImageColumn = None,
    text_encoding: o.TextEncoding = None,
    max_pixels: o.MaxPixels = None,
    background: Annotated[str | None, option("Source", "The colour behind transparency. Default: white.")] = None,
    masks: Annotated[str | None, option("Source", "Store loss masks.", metavar="alpha|FOLDER")] = None,
    pairs: Annotated[str | None, option("Source", "Store a control image with each.", metavar="FOLDER")] = None,
    strict: Annotated[bool, option("Source", "Fail rather than skip an input.", "--strict")] = False,
    flip: Annotated[bool | None, option("Stored", "Store each image mirrored too.")] = None,
    crops: Annotated[int | None, option("Stored", "Store this many crops of each image. Default: 1.")] = None,
    logvar: Annotated[bool | None, option("Stored", "Store the log-variance, to sample the posterior.")] = None,
    dtype: Annotated[str | None, option("Stored", "float16 (the default) or float32.")] = None,
    validation: Annotated[float | None, option("Stored", "Hold out this share of the images, such as 0.01.")] = None,
    shard_megabytes: Annotated[float | None, option("Stored", "A full shard, with its text. Default: 256.")] = None,
    reuse: Annotated[list[str] | None, option("Updating", "Take latents from this cache.", metavar="CACHE")] = None,
    tag: Annotated[str | None, option("Updating", "Name the snapshot, and keep it from gc.")] = None,
    unset: Annotated[list[str] | None, option("Updating", "Forget an option that the cache remembers.")] = None,
    force: Annotated[bool, option("Updating", "Allow a new recipe, or removing most samples.", "--force")] = False,
    rehash: Annotated[bool, option("Updating", "Read every file, even if it looks unchanged.", "--rehash")] = False,
    dry_run: Annotated[bool, option("Updating", "Say what would be done, and write nothing.", "--dry-run")] = False,
    scan_only: Annotated[bool, option("Running", "Scan the source for a later run.", "--scan-only")] = False,
    device: o.Device = None,
    devices: Annotated[str | None, option("Running", "One worker for each, such as 0,1. Default: every GPU.")] = None,
    executor: Annotated[str | None, option("Running", "inline, processes, ray or torchrun.")] = None,
    threads: Annotated[int | None, option("Running", "Threads for each worker. Default: its share of cores.")] = None,
    worker_timeout: Annotated[float, option("Running", "Seconds before a silent node is lost. Default: 120.")] = 120,
    precision: Annotated[str, option("Running", "auto (the default), float32, float16 or bfloat16.")] = "auto",
    batch_size: Annotated[int | None, option("Running", "Images at a time. Default: by free memory.")] = None,
    resize_on: Annotated[str, option("Running", "auto (the default), cpu or device.")] = "auto",
    checkpoint_seconds: Annotated[float, option("Running", "The most work a crash can cost. Default: 300.")] = 300,
    as_json: o.Json = False,
) -> None:
    """Make a cache of a dataset, or bring one up to date. Options left out come from the cache."""
    arguments = o.given(**locals() | {"resolution": o.resolutions(resolution), "sources": None, "as_json": None})

    try:
        from latentcache.executors.launchers import find_launch, is_launched
        from latentcache.pipeline.encode import encode as run

        if executor is None and is_launched(cache, worker_timeout):
            arguments["executor"] = "torchrun"
        summary = run(sources, **arguments)
    except KeyboardInterrupt:
        with suppress(OSError):  # the terminal may have gone
            print("\nStopped. What was encoded is kept: run the same command to carry on.", file=sys.stderr)
        raise typer.Exit(130) from None
    if arguments.get("executor") == "torchrun" and find_launch().rank != 0:
        return
    if as_json:
        say_json(summary.to_json())
    elif scan_only:
        say(f"Scanned {counted(summary.scanned, 'input')} in {summary.seconds:.1f} s.")
        _say_inputs(summary)
    else:
        _say_summary(summary, cache)


def _say_summary(summary: Any, cache: str) -> None:
    samples = f"{counted(summary.samples, 'sample')} in {counted(len(summary.buckets), 'bucket')}"
    removed = f", {summary.removed:,} removed" if summary.removed else ""
    work = f"{summary.encoded:,} encoded, {summary.reused:,} reused{removed}"
    if summary.dry_run:
        say(f"A real run would leave {samples}: {work}.")
    elif summary.published:
        say(f"Snapshot {summary.snapshot} of {cache} has {samples}: {work}, in {summary.seconds:.1f} s.")
    else:
        say(f"Nothing to do: snapshot {summary.snapshot} of {cache} is up to date, with {samples}.")
    if summary.dry_run or summary.published:
        say_buckets(summary.buckets)
    if summary.dry_run:
        new, rewritten, needed = map(
            byte_size, (summary.bytes_to_encode, summary.bytes_to_rewrite, summary.bytes_needed)
        )
        say(f"It would write about {new} of new latents and rewrite {rewritten}, so it needs {needed} of disk space.")
    if summary.captions_encoded:
        truncated = "" if summary.dry_run else f", {summary.captions_truncated:,} of them truncated"
        say(f"Text embeddings: {counted(summary.captions_encoded, 'new caption')}{truncated}.")
    if summary.encode_seconds and summary.encoded:
        rate, how = summary.encoded / summary.encode_seconds, ", ".join(summary.encoder.values())
        say(f"Encoded {rate:,.{0 if rate >= 100 else 2}f} images/s ({how}).")
        say(f"Bottleneck: {summary.bottleneck}. {_ADVICE.get(summary.bottleneck, '')}")
    _say_inputs(summary)
    if summary.reclaimable_bytes:
        size = byte_size(summary.reclaimable_bytes)
        say(f"Older snapshots hold {size}. `latentcache gc` frees that after 14 days, or now with --grace 0.")


def _say_inputs(summary: Any) -> None:
    if summary.missing_captions:
        say(f"No caption: {counted(summary.missing_captions, 'image')}. --default-caption gives them one.")
    for warning, count in list(summary.warnings.items())[:10]:
        say(f"Note on {counted(count, 'input')}: {warning}")
    if summary.skipped:
        say(f"Skipped {counted(len(summary.skipped), 'input')} (`latentcache info --skipped` lists them):")
        say_skips(summary.skipped)
