"""`latentcache encode` and `add-text`: the commands that run a model."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latentcache.cli.options import CachePath, Json, Sources, on_workers, with_flags
from latentcache.cli.printing import say, say_buckets, say_json, say_notes, say_skips
from latentcache.declarations import OPTIONS, parse_files
from latentcache.phrases import byte_size, counted, group_skips

if TYPE_CHECKING:
    from latentcache.pipeline import Summary

_MAIN_OPTIONS = (
    "model",
    "checkpoint",
    "vae",
    "text_embeddings",
    "resolution",
    "upscale",
    "frames",
    "flip",
    "dry_run",
    "devices",
)
_ADVICE = {
    "decoding": "More cores or smaller source images would help, or with CUDA, --resize-on device.",
    "device": "A faster device, or more of them, would help.",
    "source storage": "A faster disk for the source, or archives in place of small files, would help.",
    "cache storage": "A faster disk for the cache, or more workers, would help.",
}
_ADVICE_FOR_CLIPS = {"decoding": "Smaller source videos would help, or more cores: each decodes one video."}
_OF_ENCODE = (
    "max_tokens",
    "text_storage",
    "shuffles",
    "keep_tags",
    "rehash",
    "device",
    "devices",
    "executor",
    "threads",
    "worker_timeout",
    "checkpoint_seconds",
)


@with_flags(OPTIONS, _MAIN_OPTIONS)
def encode(sources: Sources, cache: CachePath, as_json: Json = False, **options: Any) -> None:
    """Make a cache of a dataset, or bring one up to date.

    \b
    Encode a folder of images with .txt captions:
      latentcache encode photos cache --model sdxl
    Add text embeddings and a second resolution to that cache:
      latentcache encode photos cache --text-embeddings --resolution 768,1024
    Use your trainer's dataset file and your own checkpoint:
      latentcache encode dataset.toml cache --checkpoint pony.safetensors
    Cut videos into clips:
      latentcache encode footage cache --model wan21 --frames 1,33,81
    Catch up after a change or a crash, with the options that the cache has:
      latentcache encode photos cache

    A new cache needs --model or --checkpoint. Most runs need only the first list of options.
    """

    def update(**keywords: Any) -> "Summary":
        from latentcache.pipeline.encode import encode as run

        return run(sources, cache, **keywords)

    summary = _run_job(update, cache, options)
    if summary is None:
        return
    if as_json:
        say_json(summary.to_json())
    elif options["scan_only"]:
        say(f"Scanned {counted(summary.scanned, 'input')} in {summary.seconds:.1f} s.")
        _say_inputs(summary)
    else:
        _say_summary(summary, cache)


def _say_summary(summary: "Summary", cache: str) -> None:
    samples = f"{counted(summary.samples, 'sample')} in {counted(len(summary.buckets), 'bucket')}"
    removed = f", {summary.removed:,} removed" if summary.removed else ""
    changed = f" ({summary.changed:,} with another caption or other metadata)" if summary.changed else ""
    work = f"{summary.encoded:,} encoded, {summary.reused:,} reused{changed}{removed}"
    if summary.dry_run:
        say(f"A real run would leave {samples}: {work}.")
    elif summary.published:
        say(f"Snapshot {summary.snapshot} of {cache} has {samples}: {work}, in {summary.seconds:.1f} s.")
    else:
        say(f"Nothing to do: snapshot {summary.snapshot} of {cache} is up to date, with {samples}.")
    if summary.dry_run or summary.published:
        say_buckets(summary.buckets)
    if summary.dry_run and summary.bytes_needed:
        new, rewritten, needed = map(
            byte_size, (summary.bytes_to_encode, summary.bytes_to_rewrite, summary.bytes_needed)
        )
        say(f"It would write about {new} of new tensors and rewrite {rewritten}, so it needs {needed} of disk space.")
    _say_columns(summary)
    if summary.encode_seconds and summary.encoded:
        rate, how = summary.encoded / summary.encode_seconds, ", ".join(summary.encoder.values())
        decimals = 0 if rate >= 100 else 2
        has_clips = any(name.partition("+")[0].count("x") > 1 for name in summary.buckets)
        unit, advice = ("samples", _ADVICE | _ADVICE_FOR_CLIPS) if has_clips else ("images", _ADVICE)
        say(f"Encoded {rate:,.{decimals}f} {unit}/s ({how}).")
        say(f"Bottleneck: {summary.bottleneck}. {advice.get(summary.bottleneck or '', '')}")
    _say_inputs(summary)
    if summary.reclaimable_bytes:
        size = byte_size(summary.reclaimable_bytes)
        say(f"Older snapshots hold {size}. `latentcache gc` frees that after 14 days, or now with --grace 0.")


def _say_inputs(summary: "Summary") -> None:
    if summary.left_out:
        say(f"Left out by --where: {counted(summary.left_out, 'input')}.")
    if summary.missing_captions:
        say(f"No caption: {counted(summary.missing_captions, 'image')}. --default-caption gives them one.")
    say_notes(summary.warnings)
    if summary.skipped:
        lister = "--json" if summary.dry_run else "`latentcache info --skipped`"
        say(f"Skipped {counted(len(summary.skipped), 'input')} ({lister} lists them):")
        say_skips(group_skips(summary.skipped))


@with_flags({name: OPTIONS[name] for name in _OF_ENCODE})
def add_text(
    cache: CachePath,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The column's name, for the stream's text=.")],
    text_encoder: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER|REPO|FILE[,FILE]", help="A text encoder on its own, a pipeline, or a family's files."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="FAMILY", help="Run the encoders as this family's pipeline does.")
    ] = None,
    of: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="The field to embed. Default: the caption.")
    ] = None,
    lines: Annotated[bool | None, typer.Option(help="Embed each line too, for pick_line.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Allow other encoders for a column that exists.")] = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Embed the captions or another field, with no source and no VAE. Options left out come from the column."""

    def add(**running: Any) -> "Summary":
        from latentcache.ops.add_text import add_text as run

        locations = None if text_encoder is None else parse_files(text_encoder)
        return run(cache, name, locations, model=model, of=of, lines=lines, force=force, **running)

    summary = _run_job(add, cache, options)
    if summary is None:
        return
    if as_json:
        say_json(summary.to_json())
        return
    samples = counted(summary.samples, "sample")
    if summary.published:
        say(f"Snapshot {summary.snapshot} of {cache} has the column {name}, for {samples}, in {summary.seconds:.1f} s.")
    else:
        say(f"Nothing to do: the column {name} of snapshot {summary.snapshot} of {cache} is up to date.")
    _say_columns(summary)


def _run_job(run: Callable[..., "Summary"], cache: str, options: dict[str, Any]) -> "Summary | None":
    """Run a job, and return its summary. A launcher's processes work together, and all but the first get None."""
    try:
        return on_workers(run, cache, options)
    except KeyboardInterrupt:
        with suppress(OSError):  # the terminal may have gone
            print("\nStopped. What was encoded is kept: run the same command to carry on.", file=sys.stderr)
        raise typer.Exit(130) from None


def _say_columns(summary: "Summary") -> None:
    for name, count in summary.features_encoded.items():
        if count:
            say(f"Feature {name}: {counted(count, 'new sample')}.")
    if summary.captions_encoded:
        truncated = "" if summary.dry_run else f", {summary.captions_truncated:,} of them truncated"
        say(f"Text embeddings: {counted(summary.captions_encoded, 'new caption')}{truncated}.")
    if summary.fields_dropped:
        lost = counted(summary.fields_dropped, "sample")
        say(f"Dropped the added fields of {lost} whose image has changed, or is one of several renamed copies.")
    for gap in summary.gaps:
        say(str(gap))
