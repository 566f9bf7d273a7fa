"""`add_table`: a table's columns become fields of a cache."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentcache.cache import Cache
from latentcache.cache.column import CAPTION
from latentcache.cache.fields.editing import with_fields
from latentcache.cache.fields.metadata import type_name
from latentcache.cache.fields.record import BASE_COLUMNS, Page
from latentcache.cache.fields.store import Fields
from latentcache.cache.writing import amend, open_to_amend
from latentcache.errors import UsageError
from latentcache.phrases import counted
from latentcache.pipeline.stale_text import refreshed_companions
from latentcache.pipeline.table import choice
from latentcache.pipeline.table.matching import JoinedRows, match, require_agreement
from latentcache.pipeline.table.reading import UserTable, as_field
from latentcache.pipeline.table.spellings import Texts, spellings
from latentcache.sources.tables.columns import find_column, list_columns
from latentcache.storage import Location

log = logging.getLogger(__name__)

_EXAMPLES = 3


@dataclass
class TableSummary:
    """What `add_table` did."""

    snapshot: int
    published: bool = False  # not if the cache had these very values
    fields: dict[str, str] = field(default_factory=dict)  # their types, by name
    replaced: list[str] = field(default_factory=list)
    on: str = "path"
    rows: int = 0
    unmatched_rows: int = 0
    unmatched_row_examples: list[str | None] = field(default_factory=list)
    matched_samples: int = 0
    unmatched_samples: int = 0
    unmatched_sample_examples: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        """All that may need attention, as sentences."""
        gaps: list[tuple[int, str, str, list[Any]]] = [
            (self.unmatched_rows, "row", "matched no sample", self.unmatched_row_examples),
            (self.unmatched_samples, "sample", "got no value", self.unmatched_sample_examples),
        ]
        return [
            f"{counted(count, noun)} {what}: {_listed(examples)}{', ...' if count > len(examples) else '.'}"
            for count, noun, what, examples in gaps
            if count
        ] + self.notes


def add_table(
    cache: Location | Cache,
    table: Any,
    *,
    on: str | None = None,
    columns: choice.Columns = None,
    text_encoding: str | None = None,
) -> TableSummary:
    """Join a parquet, CSV or JSON Lines file, an Arrow table or a DataFrame to a cache's samples.

    `on` is "path", "key" or "id"; by default, the first of them that the table has. `columns` chooses among the others,
    and "new=old" renames one. A field that exists is replaced. No latent is rewritten.
    """
    summary = join_table(cache, table, on, columns, text_encoding)
    for warning in summary.warnings:
        log.warning("%s", warning)
    return summary


def join_table(
    location: Location | Cache, table: Any, on: str | None, columns: choice.Columns, text_encoding: str | None
) -> TableSummary:
    generation, cache = open_to_amend(location)
    fields, given = cache.fields, UserTable(table, choice.naming_columns(on), text_encoding)
    join = choice.choose_join(given.names, on, given.label)
    chosen = choice.choose_fields(given.names, join, columns, given.label)
    choice.require_distinct(list(chosen), list(fields.added))
    caption = next((name for name in given.names if name.lower() == CAPTION and columns is None), None)
    source = find_column(given.names, "source")
    read = given.columns(list(dict.fromkeys(filter(None, [join.column, source, caption, *chosen.values()]))))

    names = _as_text(read[join.column], join.column, given.label)
    sources = _as_text(read[source], source, given.label) if source and not read[source].type.num_fields else None
    matches = match(fields, names, spellings(fields, join.on, names, sources), given.label)
    if not matches.used.any():
        raise _nothing_matched(fields, join, names, given.label)
    if caption and not _has_same_captions(fields, matches, read[caption]):
        raise choice.reserved(CAPTION, caption)
    if not chosen:
        raise UsageError(f"{given.label} has no column to add: only {list_columns(given.names)}. Add one to it.")
    arrays, types = {}, {}
    for name, column in chosen.items():
        arrays[name], types[name] = as_field(read[column], column)
    del read
    require_agreement(matches, names, arrays, given.label)

    def values(page: Page, wanted: list[str]) -> pa.Table:
        rows = matches.row_of_sample[fields.rows_of(page)]
        taken = pa.array(rows, mask=rows < 0)
        return pa.table({name: arrays[name].take(taken).cast(types[name]) for name in wanted})

    def is_stored(name: str) -> bool:
        return name in fields.added and all(fields.read(p, [name]).equals(values(p, [name])) for p in fields.pages)

    summary = _summary(fields, join, names, matches, given.notes)
    summary.fields = {name: type_name(kind) for name, kind in types.items()}
    if columns is None:
        summary.notes += _left_out(given.names, [join.column, source, caption])
    if changed := [name for name in chosen if not is_stored(name)]:
        summary.replaced = [name for name in changed if name.lower() in map(str.lower, fields.names)]
        file = with_fields(fields, generation, changed, lambda page, _: values(fields.pages[page], changed))
        added = Fields(cache.storage, replace(cache.snapshot, fields=file), cache.shards)
        companions, gaps = refreshed_companions(cache, generation, added, summary.replaced)
        summary.snapshot, summary.published = amend(cache, generation, companions, fields=file).number, True
        summary.notes += map(str, gaps)
    return summary


def _as_text(column: pa.ChunkedArray, name: str, label: str) -> Texts:
    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        raise UsageError(f"{label} has {column.type} in its column {name!r}. Write that column as text.") from None


def _has_same_captions(fields: Fields, matches: JoinedRows, captions: pa.ChunkedArray) -> bool:
    """As they are in the dataset's own table, or in one that came from `query`."""
    if captions.type.num_fields:
        return False
    samples = np.flatnonzero(matches.row_of_sample >= 0)
    theirs, ours = captions.cast(pa.string()).take(matches.row_of_sample[samples]), fields.table(CAPTION)[CAPTION]
    trimmed = (pc.utf8_trim_whitespace(each.fill_null("")) for each in (theirs, ours.take(samples)))
    return pc.all(pc.equal(*trimmed)).as_py()


def _nothing_matched(fields: Fields, join: choice.Join, names: Texts, label: str) -> UsageError:
    if not len(names):
        return UsageError(f"{label} has no rows, so nothing was added.")
    ours = fields.read(fields.pages[0], [join.on]).column(0)[:_EXAMPLES].to_pylist()
    remedy = {
        "path": "Paths start at the source's folder",
        "key": "Keys differ from cache to cache, so try --on path or id",
        "id": "An id is the XXH3-128 hash of the image's file",
    }
    return UsageError(
        f"{label} matches no sample: its column {join.column!r} has {_listed(names[:_EXAMPLES].to_pylist())}, and the "
        f"cache's {join.on}s are like {_listed(ours)}. {remedy[join.on]}; `latentcache query` lists them."
    )


def _summary(fields: Fields, join: choice.Join, names: Texts, matches: JoinedRows, notes: list[str]) -> TableSummary:
    unused, without = np.flatnonzero(~matches.used), np.flatnonzero(matches.row_of_sample < 0)
    places = zip(*fields.page_rows(without[:_EXAMPLES]), strict=True)
    examples = [fields.read(fields.pages[page], ["path"])["path"][row].as_py() for page, row in places]
    guessed = [f"No {join.on} matched as it is, so {matches.guess} were compared."] if matches.guess else []
    return TableSummary(
        fields.snapshot.number,
        on=join.on,
        rows=len(names),
        unmatched_rows=len(unused),
        unmatched_row_examples=[names[row].as_py() for row in unused[:_EXAMPLES]],
        matched_samples=len(fields) - len(without),
        unmatched_samples=len(without),
        unmatched_sample_examples=examples,
        notes=[*notes, *guessed],
    )


def _left_out(names: list[str], used: list[str | None]) -> list[str]:
    left = [name for name in names if name.lower() in BASE_COLUMNS and name not in used]
    return [f"Left out, as every cache has its own: {list_columns(left)}. --columns NEW=OLD renames one."] * bool(left)


def _listed(examples: list[Any]) -> str:
    return ", ".join("(empty)" if each is None else f"{each!r:.200}" for each in examples)
