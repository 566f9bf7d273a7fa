"""`latentcache add-text`, and what it shares with `encode`."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latentcache.cli.options import CachePath, Json, with_flags
from latentcache.cli.printing import say, say_json
from latentcache.declarations import OPTIONS, parse_files
from latentcache.phrases import counted

if TYPE_CHECKING:
    from latentcache.pipeline import Summary

_OF_ENCODE = (
    "max_tokens",
    "rehash",
    "device",
    "devices",
    "executor",
    "threads",
    "worker_timeout",
    "checkpoint_seconds",
)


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
    lines: Annotated[
        bool | None, typer.Option(help="Embed each line too, for pick_line. Default: for the caption only.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Allow other encoders for a column that exists.")] = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Embed the captions or another field, with no source and no VAE. Options left out come from the column."""

    def add(**running: Any) -> "Summary":
        from latentcache.ops.add_text import add_text as run

        places = None if text_encoder is None else parse_files(text_encoder)
        return run(cache, name, places, model=model, of=of, lines=lines, force=force, **running)

    summary = run_job(add, cache, options)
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
    say_columns(summary)


def run_job(run: Callable[..., "Summary"], cache: str, options: dict[str, Any]) -> "Summary | None":
    """Under a launcher its processes work together, and only the first gets the summary."""
    try:
        from latentcache.executors.torchrun import find_launch, is_launched

        if "executor" not in options and is_launched(cache, options["worker_timeout"]):
            options["executor"] = "torchrun"
        summary = run(**options)
    except KeyboardInterrupt:
        with suppress(OSError):  # the terminal may have gone
            print("\nStopped. What was encoded is kept: run the same command to carry on.", file=sys.stderr)
        raise typer.Exit(130) from None
    return None if options.get("executor") == "torchrun" and find_launch().rank != 0 else summary


def say_columns(summary: "Summary") -> None:
    for name, count in summary.features_encoded.items():
        if count:
            say(f"Feature {name}: {counted(count, 'new sample')}.")
    if summary.captions_encoded:
        truncated = "" if summary.dry_run else f", {summary.captions_truncated:,} of them truncated"
        say(f"Text embeddings: {counted(summary.captions_encoded, 'new caption')}{truncated}.")
    if summary.fields_dropped:
        say(f"Dropped the added fields of {counted(summary.fields_dropped, 'sample')} whose image has changed.")
    for gap in summary.gaps:
        say(str(gap))
