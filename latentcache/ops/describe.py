"""A cache in plain values, for `info`."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import numpy as np

from latentcache.cache.cache import Cache
from latentcache.cache.column import TEXT, Column
from latentcache.cache.history import read_tags, usable_numbers
from latentcache.errors import DamageError, MissingError


def describe(cache: Cache) -> dict[str, Any]:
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
        "columns": [_column(cache, column) for column in cache.column_tables],
        "fields": cache.fields.describe() if snapshot.fields else [],
        "normalisation": snapshot.normalisation.to_json(),
        "options": snapshot.options.without("bucket_lists").to_json(),
        "encoded_with": snapshot.encoded_with,
        "snapshots": [
            {"number": number, "tags": [tag for tag in tags if tags[tag] == number], **_state(cache, number)}
            for number in usable_numbers(cache.storage)
        ],
    }


def _column(cache: Cache, column: Column) -> dict[str, Any]:
    lacking, lacks_empty = cache.lacking(column), column.kind == TEXT and column.empty is None
    return {
        **{name: getattr(column, name) for name in ("name", "kind", "of", "recipe", "options", "lines")},
        "bytes": int(cache.column_tables[column]["size"].sum()),
        "lacking": lacking,
        "lacks_empty_caption": lacks_empty,
    }


def _state(cache: Cache, number: int) -> dict[str, Any]:
    try:
        other = cache if number == cache.snapshot.number else Cache(cache.storage, number)
    except (DamageError, MissingError):
        return {"created": None, "samples": None}
    created = datetime.fromtimestamp(other.snapshot.created, UTC)
    return {"created": created.isoformat(timespec="seconds"), "samples": len(other)}
