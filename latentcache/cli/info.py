"""`latentcache info`: a cache in plain values, and those as text."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latentcache.cli.options import CachePath, Json, SnapshotName
from latentcache.cli.printing import say, say_buckets, say_json, say_table
from latentcache.errors import DamageError, MissingError
from latentcache.phrases import byte_size, counted, plain

if TYPE_CHECKING:
    from latentcache.cache import Cache, Column


def info(
    cache: CachePath,
    snapshot: SnapshotName = None,
    skipped: Annotated[bool, typer.Option("--skipped", help="List the skipped inputs with their reasons.")] = False,
    as_json: Json = False,
) -> None:
    """Describe a cache and list its snapshots."""
    from latentcache.cache import Cache

    opened = Cache(cache, snapshot)
    if as_json:
        listed = {"skipped": [{"path": s.path, "reason": s.reason} for s in opened.skipped()]} if skipped else {}
        say_json(_describe(opened) | listed)
    elif skipped:
        for skip in opened.skipped():
            print(plain(skip.path), plain(skip.reason), sep="\t")
    else:
        _say(_describe(opened))


def _describe(cache: "Cache") -> dict[str, Any]:
    """Return what --json prints."""
    import numpy as np

    from latentcache.cache.history import read_tags, usable_numbers

    snapshot, shards = cache.snapshot, cache.shards
    counts = np.bincount(shards["subset"], shards["count"], len(snapshot.subsets))
    tags = read_tags(cache.storage)
    return {
        "location": cache.storage.root,
        "snapshot": snapshot.number,
        "format": snapshot.format,
        "model": snapshot.model,
        "samples": len(cache),
        "shards": len(shards),
        "bytes": cache.size,
        "skipped_count": snapshot.skipped.rows,
        "buckets": cache.buckets,
        "subsets": [asdict(s) | {"samples": int(n)} for s, n in zip(snapshot.subsets, counts, strict=True)],
        "recipe": snapshot.recipe,
        "text_recipe": text.recipe if (text := snapshot.column("text")) else None,
        "tensors": snapshot.tensors,
        "columns": [_describe_column(cache, column) for column in cache.column_tables],
        "fields": cache.fields.describe() if snapshot.fields else [],
        "normalisation": snapshot.normalisation.to_json(),
        "normalisation_is_set": snapshot.has_set_normalisation,
        "options": snapshot.options.without("bucket_lists").to_json(),
        "encoded_with": snapshot.encoded_with,
        "snapshots": [
            {
                "number": number,
                "tags": [tag for tag in tags if tags[tag] == number],
                **_describe_snapshot(cache, number),
            }
            for number in usable_numbers(cache.storage)
        ],
    }


def _describe_column(cache: "Cache", column: "Column") -> dict[str, Any]:
    from latentcache.cache.column import TEXT, TEXT_FORM

    lacking, lacks_empty = cache.lacking(column), column.kind == TEXT and column.empty is None
    return {
        **{name: getattr(column, name) for name in ("name", "kind", "of", "recipe", "options", *TEXT_FORM)},
        "bytes": int(cache.column_tables[column]["size"].sum()),
        "lacking": lacking,
        "lacks_empty_caption": lacks_empty,
    }


def _describe_snapshot(cache: "Cache", number: int) -> dict[str, Any]:
    from latentcache.cache import Cache

    try:
        other = cache if number == cache.snapshot.number else Cache(cache.storage, number)
    except (DamageError, MissingError):
        return {"created": None, "samples": None}
    created = datetime.fromtimestamp(other.snapshot.created, UTC)
    return {"created": created.isoformat(timespec="seconds"), "samples": len(other)}


def _say(facts: dict[str, Any]) -> None:
    recipe, options = facts["recipe"], facts["options"]
    kinds = facts["tensors"]["kinds"]
    extras = [name for kind, name in (("logvar", "logvar"), ("mask", "masks"), ("pair", "pairs")) if kind in kinds]
    extras += ["image condition"] if "condition" in kinds else []
    extras += ["image condition with the last frame"] if "ends_condition" in kinds else []
    counts = sorted({name.count("+") for name in facts["buckets"]})
    if any(counts):
        extras.append(f"{counts[0]} to " * (len(counts) > 1) + counted(counts[-1], "reference"))
    extras += ["mean and deviation set by `normalise`"] if facts["normalisation_is_set"] else []
    extras += ["flip"] if options.get("flip") else []
    extras += [f"{options['crops']} crops"] if options.get("crops", 1) != 1 else []
    extras += ["text embeddings"] if facts["text_recipe"] else []
    say(f"{facts['location']}, snapshot {facts['snapshot']}")
    say(f"Model    {facts['model']}, VAE {options.get('vae') or 'default'}, weights {recipe.get('vae_weights')}")
    say(", ".join([f"Stored   {recipe.get('channels')} channels in {recipe.get('dtype')}", *extras]))
    if isinstance(options.get("frames"), list):
        lengths, rate = ", ".join(map(str, options["frames"])), options.get("fps")
        pace = f"{rate} fps" if rate else "the model's rate"
        say(f"Clips    {lengths} frames at {pace}; --clips {options.get('clips', 'head')}")
    say(f"Samples  {facts['samples']:,} in {counted(facts['shards'], 'shard')}, {byte_size(facts['bytes'])}")
    say(f"Skipped  {facts['skipped_count']:,}{' (--skipped lists them)' if facts['skipped_count'] else ''}")
    say("Buckets")
    say_buckets(facts["buckets"])
    say("Subsets")
    for subset in facts["subsets"]:
        repeats = f", {subset['repeats']} repeats" if subset["repeats"] > 1 else ""
        say(f"  {subset['name']}: {counted(subset['samples'], 'sample')} at {subset['resolution']}{repeats}")
    _say_section("Columns", [_column_row(column) for column in facts["columns"]])
    _say_section("Fields", [_field_row(field) for field in facts["fields"]])
    say("Snapshots")
    for entry in facts["snapshots"]:
        state = "damaged" if entry["samples"] is None else f"{entry['created']}  {counted(entry['samples'], 'sample')}"
        say(f"  {entry['number']}  {state}  {' '.join(entry['tags'])}".rstrip())


def _say_section(title: str, rows: list[list[str]]) -> None:
    if rows:
        say(title)
        say_table([list(map(plain, row)) for row in rows], "<" * len(rows[0]), indent="  ")


def _column_row(column: dict[str, Any]) -> list[str]:
    what = f"embeddings of {column['of']}" if column["of"] else "features"
    what += ", compact" * column["compact"] + ", lines" * column["lines"]
    if column["shuffles"]:
        what += f", {counted(column['shuffles'], 'tag order')} (keep_tags={column['keep_tags']})"
    model = column["options"].get("text_encoder") or column["options"].get("location") or ""
    lacks = [_lacking(column["lacking"]), "the empty caption's is lost" if column["lacks_empty_caption"] else ""]
    return [
        column["name"],
        what,
        ", ".join(map(str, model if isinstance(model, list | tuple) else [model])),
        byte_size(column["bytes"]),
        "; ".join(filter(None, lacks)),
    ]


def _field_row(field: dict[str, Any]) -> list[str]:
    return [field["name"], field["type"], "added" if field["added"] else "from the source", _lacking(field["lacking"])]


def _lacking(count: int) -> str:
    return f"{counted(count, 'sample')} without a value" if count else ""
