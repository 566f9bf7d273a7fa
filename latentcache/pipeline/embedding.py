"""Bringing a text column in step with its field, for every command that does so."""

from collections.abc import Sequence

import numpy as np

from latentcache.cache import Column
from latentcache.cache.fields.store import Fields
from latentcache.errors import UsageError
from latentcache.pipeline.accompanying import Companions
from latentcache.pipeline.plan.text import TextColumn, Texts
from latentcache.pipeline.summary import Summary
from latentcache.pipeline.write.making import Maker


def field_texts(header: Column, fields: Fields, shards: Sequence[np.ndarray], strict: bool = False) -> Texts:
    """Unless `strict`, a field that has gone from the source, or no longer holds text, offers none."""
    name = str(header.of)

    def read(position: int) -> Sequence[object]:
        from latentcache.cache.fields.scattered import fetch_values

        count = len(shards[position])
        if not (strict or name in fields.names):
            return [None] * count
        values = fetch_values(fields, [name], np.full(count, position), np.arange(count))[name]
        if strict and (wrong := [value for value in values if not _is_text(value)]):
            raise UsageError(
                f"The column {header.name} cannot embed the field {name}, which holds {wrong[0]!r:.40}. "
                "It needs text, or lists of text."
            )
        return values

    return Texts(header, read)


def embed(companions: Companions, column: TextColumn, maker: Maker | None, summary: Summary) -> None:
    build = companions.complete(column, maker)
    summary.captions_encoded += column.count_made(*build.made(column))
    summary.captions_truncated += build.outcome.truncated


def _is_text(value: object) -> bool:
    return all(isinstance(each, str | None) for each in (value if isinstance(value, list) else [value]))
