"""`latentcache plan`, `report` and `preview`: the commands that show what a model will see."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from math import gcd
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latentcache.checks import whole_number
from latentcache.cli.options import Device, GlobalBatchSize, Json, SnapshotName, Sources, Vae, with_flags
from latentcache.cli.printing import say, say_json, say_notes, say_skips, say_table
from latentcache.declarations import PLANNED
from latentcache.errors import LatentCacheError, UsageError
from latentcache.phrases import byte_size, counted

if TYPE_CHECKING:
    from latentcache.buckets.stats import Advice, BucketUse, Choice
    from latentcache.report.data.dataset import Dataset
    from latentcache.report.data.planned import PlannedDataset

_BUCKET_ROWS = 100
_NODE_RANKS = 8
_RANKS = "The GPUs that share the batch, for the padding with same_bucket=False. Default: as many of 8 as divide it."
_PREVIEW_SAMPLES = 200

CacheOrSources = Annotated[list[str], typer.Argument(metavar="CACHE|SOURCE...", help="A cache, or a dataset to plan.")]
Out = Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")]
MovedSource = Annotated[
    list[str] | None, typer.Option("--source", metavar="SOURCE", help="Where a cache's source is now.")
]


@with_flags(PLANNED)
def plan(
    sources: Sources,
    batch_size: GlobalBatchSize = 8,
    ranks: Annotated[int | None, typer.Option(metavar="N", help=_RANKS)] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Try other bucket lists, and recommend one.")] = False,
    vae: Vae = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Show the buckets that a dataset would get. Only headers are read, and the default model is sdxl."""
    from latentcache.report.data.planned import PlannedDataset

    if ranks is not None and batch_size % whole_number("--ranks", ranks, least=1):
        raise UsageError(f"--batch-size is the global batch, so it must be a multiple of --ranks, {ranks}.")
    ranks = ranks or gcd(batch_size, _NODE_RANKS)
    dataset = PlannedDataset(sources, batch_size, vae=vae, **options)
    advice = dataset.advise() if compare else None
    if as_json:
        say_json(_to_json(dataset, ranks) | (_advice_to_json(dataset, advice) if advice else {}))
    else:
        _say_plan(dataset, ranks)
        if advice:
            _say_advice(dataset, advice)
    if not dataset.usage.count and not (advice and advice.recommended.buckets):
        raise LatentCacheError(f"No image of {dataset.title} can be used. The plan lists the reasons.")


def _say_plan(dataset: "PlannedDataset", ranks: int) -> None:
    from latentcache.report import words

    usage, rate = dataset.usage, f" and {dataset.options.rate:g} fps" if dataset.options.videos else ""
    say(
        f"{counted(usage.count, 'sample')} in {counted(len(usage.buckets), 'bucket')}, "
        f"for {dataset.family.name} at {', '.join(map(str, dataset.resolutions))}{rate}."
    )
    uses = usage.largest(_BUCKET_ROWS)
    if uses:
        _say_figures(words.BUCKET_HEADINGS, [words.bucket_cells(dataset, use) for use in uses])
        if len(uses) < len(usage.buckets):
            say(f"These are the {len(uses)} fullest; --json lists all.")
        say(f"Crop:        {usage.mean_crop:.2%} on average; {counted(usage.enlarged, 'sample')} enlarged")
        say(f"An epoch:    {counted(usage.steps, 'step')} of {usage.batch_size:,}, {usage.padding:.2%} padding")
        apart = f"{usage.padding_apart(ranks):.2%} with same_bucket=False on {counted(ranks, 'rank')}"
        say(f"             {apart}")
        if usage.has_references:
            say(f"References:  {words.cost_of_references(usage)}")
        _say_sizes(dataset)
        say(f"Duplicates:  {dataset.duplicates:,} likely")
        say(f"No caption:  {dataset.missing_captions:,}")
    if dataset.classes:
        say(f"Classes:     {len(dataset.classes):,}")
    if dataset.options.where:
        say(f"Left out:    {dataset.left_out:,} by --where")
    say(f"Skipped:     {dataset.skip_count:,}")
    say_skips(dataset.skip_groups)
    say_notes(dataset.warnings)


def _say_sizes(dataset: "PlannedDataset") -> None:
    sizes, text = dataset.sizes, dataset.sizes.text_by_storage
    parts = {"latents": sizes.latents, "text": sizes.text, **sizes.features}
    shares = ", ".join(f"{name} {byte_size(size)}" for name, size in parts.items() if size)
    say(f"Cache size:  about {byte_size(sizes.total)}" + (f" ({shares})" if sizes.total > sizes.latents else ""))
    if text and sizes.text != text["compact"]:
        exact = "" if sizes.text else f"{byte_size(text['exact'])} more with --text-embeddings; "
        say(f"Text:        {exact}{byte_size(text['compact'])} with --text-storage compact")


def _say_advice(dataset: "PlannedDataset", advice: "Advice") -> None:
    from textwrap import fill

    from latentcache.report import words

    _say_figures(words.CHOICE_HEADINGS, [words.choice_cells(choice) for choice in advice.choices])
    print(fill(words.WASTE, 100), end="\n\n")
    say(f"Recommended: {words.verdict(advice)}")
    say(f"Encode with: {words.recommended_flags(dataset, advice)}")


def _say_figures(headings: Sequence[str], rows: list[list[str]]) -> None:
    say()
    say_table([headings, *rows], "<".ljust(len(headings), ">"))
    say()


def _to_json(dataset: "PlannedDataset", ranks: int) -> dict[str, object]:
    usage = dataset.usage
    return {
        "model": dataset.family.name,
        "resolutions": dataset.resolutions,
        "samples": usage.count,
        "buckets": {use.name: use.images for use in usage.buckets},
        "bucket_details": {use.name: _bucket_to_json(dataset, use) for use in usage.buckets},
        "mean_crop": usage.mean_crop,
        "enlarged": usage.enlarged,
        "batch_size": usage.batch_size,
        "steps": usage.steps,
        "padding": usage.padding,
        **({"padding_without_references": usage.by_targets().padding} if usage.has_references else {}),
        "ranks": ranks,
        "padding_apart": usage.padding_apart(ranks),
        "bytes": dataset.cache_bytes,
        "sizes": asdict(dataset.sizes),
        "duplicates": dataset.duplicates,
        "missing_captions": dataset.missing_captions,
        "classes": dataset.classes,
        "left_out": dataset.left_out,
        "passed_over": dataset.passed_over,
        "warnings": dataset.warnings,
        "skipped": [{"path": skip.path, "reason": skip.reason} for skip in dataset.skipped_inputs],
    }


def _bucket_to_json(dataset: "PlannedDataset", use: "BucketUse") -> dict[str, object]:
    batch_size = dataset.usage.batch_size
    details = {
        name: value for name, value in asdict(use).items() if name not in ("size", "shown", "frames", "references")
    }
    batches = {"steps": use.steps(batch_size), "padded_places": use.padding(batch_size)}
    return details | {"latent_shape": dataset.latent_shape(use.bucket)} | batches


def _advice_to_json(dataset: "PlannedDataset", advice: "Advice") -> dict[str, object]:
    from latentcache.report.words import choice_flags

    def describe(choice: "Choice") -> dict[str, object]:
        figures = {name: value for name, value in vars(choice).items() if name != "options"}
        return figures | {"flags": choice_flags(dataset, choice)}

    return {"comparison": list(map(describe, advice.choices)), "recommended": describe(advice.recommended)}


@with_flags(PLANNED)
def report(
    context: typer.Context,
    locations: CacheOrSources,
    out: Out = Path("report.html"),
    batch_size: GlobalBatchSize = 8,
    snapshot: SnapshotName = None,
    source: MovedSource = None,
    samples: Annotated[int, typer.Option(metavar="N", help="Read at most this many of a cache's samples.")] = 2000,
    decode: Annotated[int, typer.Option(metavar="N", help="Decode this many of a cache's latents, up to 16.")] = 4,
    text_encoder: Annotated[
        str | None, typer.Option(metavar="FOLDER|REPO", help="The pipeline whose tokenizers measure the captions.")
    ] = None,
    vae: Vae = None,
    device: Device = None,
    **options: Any,
) -> None:
    """Write an HTML page on a cache or a dataset. It shows the buckets, crops, captions and latents."""
    from latentcache.report.documents import write_report

    dataset = _open(locations, batch_size, samples, snapshot, source, vae, options)
    out = _destination(context, out)
    write_report(dataset, out, decode, vae, device, text_encoder)
    say(f"Wrote {out} ({byte_size(out.stat().st_size)}).")


@with_flags(PLANNED)
def preview(
    context: typer.Context,
    locations: CacheOrSources,
    out: Out = Path("preview.png"),
    count: Annotated[int, typer.Option(metavar="N", min=1, max=_PREVIEW_SAMPLES, help="Samples to show.")] = 12,
    snapshot: SnapshotName = None,
    source: MovedSource = None,
    vae: Vae = None,
    device: Device = None,
    **options: Any,
) -> None:
    """Write a contact sheet of the crops. For a cache, it shows the decoded latents too."""
    from latentcache.report.documents import write_preview

    dataset = _open(locations, 1, _PREVIEW_SAMPLES, snapshot, source, vae, options)
    for file in write_preview(dataset, _destination(context, out), count, vae, device):
        say(f"Wrote {file} ({byte_size(file.stat().st_size)}).")


def _destination(context: typer.Context, out: Path) -> Path:
    """Replace any file that --out names, but by default only an earlier output."""
    from latentcache.report.documents import free_name

    source = context.get_parameter_source("out")
    return free_name(out) if source and source.name == "DEFAULT" else out


def _open(
    locations: list[str],
    batch_size: int,
    samples: int,
    snapshot: str | None,
    source: list[str] | None,
    vae: str | None,
    options: dict[str, Any],
) -> "Dataset":
    from latentcache.cache import Cache
    from latentcache.report.data.cached import CachedDataset, is_cache
    from latentcache.report.data.planned import PlannedDataset

    if len(locations) == 1 and is_cache(locations[0]):
        _refuse((PLANNED[name].flag for name in options), f"{locations[0]} is a cache, whose options are settled")
        return CachedDataset(Cache(locations[0], snapshot), batch_size, samples, source)
    for_caches = {
        "--snapshot": snapshot,
        "--source": source,
        "--vae": None if options.get("model") == "custom" else vae,
    }
    _refuse((flag for flag, value in for_caches.items() if value is not None), f"{locations[0]} is not a cache")
    return PlannedDataset(locations, batch_size, vae=vae, **options)


def _refuse(flags: Iterable[str], why: str) -> None:
    listed = ", ".join(sorted(flags))
    if listed:
        raise UsageError(f"{why}. Leave out {listed}.")
