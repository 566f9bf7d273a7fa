"""`latentcache plan`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

import typer

from latentcache.cli import options as o
from latentcache.cli.printing import say, say_json
from latentcache.errors import LatentCacheError
from latentcache.phrases import byte_size, counted

BatchSize = Annotated[int, typer.Option(metavar="N", help="The global batch size, over all GPUs.")]

_BUCKET_ROWS = 100
_REASONS = 12


def plan(
    sources: o.Sources,
    batch_size: BatchSize = 8,
    compare: Annotated[bool, typer.Option("--compare", help="Try other bucket lists, and recommend one.")] = False,
    model: Annotated[str | None, o.option("Model", "The model family. Default: sdxl.", metavar="NAME")] = None,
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
    as_json: o.Json = False,
) -> None:
    """Show the buckets that a dataset would get, from its image headers alone."""
    arguments = o.given(**locals() | {"resolution": o.resolutions(resolution), "compare": None, "as_json": None})

    from latentcache.buckets.advice import advise
    from latentcache.report.data.planned import PlannedDataset

    dataset = PlannedDataset(**arguments)
    advice = advise(dataset.layout, dataset.options, dataset.family.multiple) if compare else None
    if as_json:
        say_json(_to_json(dataset) | (_advice_to_json(dataset, advice) if advice else {}))
    else:
        _say_plan(dataset)
        if advice:
            _say_advice(dataset, advice)
    if not dataset.layout.count and not (advice and advice.recommended.buckets):
        raise LatentCacheError(f"No image of {dataset.title} can be used. The plan lists the reasons.")


def _say_plan(dataset: Any) -> None:
    from latentcache.report import words

    layout = dataset.layout
    say(
        f"{counted(layout.count, 'sample')} in {counted(len(layout.buckets), 'bucket')}, "
        f"for {dataset.family.name} at {', '.join(map(str, dataset.resolutions))}."
    )
    if uses := layout.largest(_BUCKET_ROWS):
        _say_table(words.BUCKET_HEADINGS, [words.bucket_cells(dataset, use) for use in uses])
        if len(uses) < len(layout.buckets):
            say(f"These are the {len(uses)} fullest; --json lists all.")
        say(f"Crop:        {layout.mean_crop:.2%} on average; {counted(layout.enlarged, 'sample')} enlarged")
        say(f"An epoch:    {counted(layout.steps, 'step')} of {layout.batch_size:,}, {layout.padding:.2%} padding")
        say(f"Cache size:  about {byte_size(dataset.size)}")
        say(f"Duplicates:  {dataset.duplicates:,} likely")
        say(f"No caption:  {dataset.missing_captions:,}")
    say(f"Skipped:     {dataset.skip_count:,}")
    for group in dataset.skipped[:_REASONS]:
        say(f"  {group.count:,}: {group.reason}")
        say(f"     {', '.join(group.examples[:3])}{f' and {group.count - 3:,} more' if group.count > 3 else ''}")
    if len(dataset.skipped) > _REASONS:
        say(f"  and {counted(len(dataset.skipped) - _REASONS, 'more reason')}; --json lists all.")


def _say_advice(dataset: Any, advice: Any) -> None:
    from textwrap import fill

    from latentcache.report import words

    _say_table(words.CHOICE_HEADINGS, [words.choice_cells(choice) for choice in advice.choices])
    print(fill(words.WASTE, 100), end="\n\n")
    say(f"Recommended: {words.verdict(advice)}")
    say(f"Encode with: {words.recommended_flags(dataset, advice)}")


def _say_table(headings: Sequence[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    say()
    for first, *rest in (headings, *rows):
        say("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]))
    say()


def _to_json(dataset: Any) -> dict[str, Any]:
    layout = dataset.layout
    return {
        "model": dataset.family.name,
        "resolutions": dataset.resolutions,
        "samples": layout.count,
        "buckets": {use.name: use.images for use in layout.buckets},
        "bucket_details": {use.name: _bucket_to_json(dataset, use) for use in layout.buckets},
        "mean_crop": layout.mean_crop,
        "enlarged": layout.enlarged,
        "batch_size": layout.batch_size,
        "steps": layout.steps,
        "padding": layout.padding,
        "bytes": dataset.size,
        "duplicates": dataset.duplicates,
        "missing_captions": dataset.missing_captions,
        "skipped": [{"path": path, "reason": reason} for path, reason in sorted(dataset.skips())],
    }


def _bucket_to_json(dataset: Any, use: Any) -> dict[str, Any]:
    batch_size = dataset.layout.batch_size
    details = {name: value for name, value in asdict(use).items() if name not in ("size", "shown")}
    batches = {"steps": use.steps(batch_size), "padded_places": use.padding(batch_size)}
    return details | {"latent_shape": dataset.latent_shape(use.size)} | batches


def _advice_to_json(dataset: Any, advice: Any) -> dict[str, Any]:
    from latentcache.report.words import choice_flags

    def describe(choice: Any) -> dict[str, Any]:
        return {name: value for name, value in vars(choice).items() if name != "options"} | {
            "flags": choice_flags(dataset, choice)
        }

    return {"comparison": list(map(describe, advice.choices)), "recommended": describe(advice.recommended)}
