"""Which samples are left without a value, and the command that fills it."""

from collections.abc import Sequence

import numpy as np

from latentcache.cache.fields.store import Fields
from latentcache.hashing import NO_ID
from latentcache.phrases import shell_words
from latentcache.pipeline.plan.companions import ExtraColumn
from latentcache.pipeline.plan.text import TextColumn
from latentcache.pipeline.summary import Gap

_EXAMPLES = 3


def column_gaps(column: ExtraColumn, fields: Fields, reason: str, remedy: str) -> list[Gap]:
    """Values that could not be made."""
    header, (count, examples) = column.header, _named(column, column.lacks, fields)
    return [Gap(header.name, header.of, count, examples, reason, remedy)] if count else []


def embedding_gaps(column: TextColumn, fields: Fields, reason: str, needs_encoder: bool) -> list[Gap]:
    """Texts that could not be embedded."""
    encoder = ["--text-encoder", "FOLDER"] if needs_encoder else []
    return column_gaps(column, fields, reason, f"Run {_add_text(column, *encoder)}.")


def textless_gaps(column: TextColumn, fields: Fields) -> list[Gap]:
    """Samples whose field has no text to embed."""
    header = column.header
    count, examples = _named(column, (column.tensor_ids == NO_ID).all(axis=1) & ~column.lacks, fields)
    remedy = f"Give them one with {_add_table(column.job.storage.root)}, then run {_add_text(column)}."
    return [Gap(header.name, header.of, count, examples, f"there is no {header.of} to embed", remedy)] if count else []


def field_gaps(root: str, before: Fields, after: Fields, told: Sequence[Gap]) -> list[Gap]:
    """The added fields that more samples lack than did, besides those that a gap has `told` of."""
    gaps = []
    for name, field in after.added.items():
        if name in before.added and field.lacking > before.added[name].lacking and name not in {g.of for g in told}:
            quoted = name if name.isidentifier() else '"{}"'.format(name.replace('"', '""'))
            query = _command("query", root, f"SELECT path FROM samples WHERE {quoted} IS NULL")
            remedy = f"{query} lists them; give them rows with {_add_table(root)}."
            gaps.append(Gap(name, None, field.lacking, [], "a new or changed image has no added fields", remedy))
    return gaps


def _named(column: ExtraColumn, chosen: np.ndarray, fields: Fields) -> tuple[int, list[str]]:
    """How many samples are chosen, and the paths of the first."""
    shards = column.shards[:-1] if isinstance(column, TextColumn) else column.shards
    rows = [np.flatnonzero(chosen[samples]) for samples in shards]
    first = next((position for position, found in enumerate(rows) if len(found)), None)
    if first is None:
        return 0, []
    from latentcache.cache.fields.scattered import fetch_values

    places = [(position, row) for position, found in enumerate(rows) for row in found[:_EXAMPLES]][:_EXAMPLES]
    return sum(map(len, rows)), fetch_values(fields, ["path"], *np.array(places).T)["path"]


def _add_text(column: TextColumn, *more: str) -> str:
    return _command("add-text", column.job.storage.root, column.header.name, *more)


def _add_table(root: str) -> str:
    return _command("add-table", root, "FILE")


def _command(*words: str) -> str:
    return f"`latentcache {shell_words(*words)}`"
