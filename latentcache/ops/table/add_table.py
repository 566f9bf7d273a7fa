"""`add_table`: a table's columns become fields of a cache."""

import dataclasses
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentcache.cache import Cache
from latentcache.cache.column import ALTERNATIVES, CAPTION, check_name
from latentcache.cache.fields.following import PICTURE, StoredValues, identities
from latentcache.cache.fields.manifest import BASE_COLUMNS, BY_ID, BY_KEY, BY_PATH
from latentcache.cache.fields.metadata import text_warning
from latentcache.cache.fields.parquet import AddedValues, type_name
from latentcache.cache.fields.store import Fields
from latentcache.cache.fields.writing import require_room, with_fields
from latentcache.cache.writing import Commit
from latentcache.errors import UsageError
from latentcache.ops.table.matching import (
    IDENTIFIERS,
    NO_ROW,
    Join,
    RowMatches,
    Texts,
    below_root,
    choose_join,
    foreign_folder,
    identifier_pairs,
    match_rows,
    naming_columns,
    require_agreement,
    require_same_images,
)
from latentcache.ops.table.user_table import UserTable, as_field, in_one_type
from latentcache.phrases import counted, shell_words
from latentcache.pipeline.column_writer import without_stale_embeddings
from latentcache.sources.options import SourceOptions
from latentcache.sources.tables.columns import find_column, list_columns, simplified
from latentcache.storage import Location

log = logging.getLogger(__name__)

_EXAMPLES = 3
_OF_ONE_SAMPLE = ("subset", "width", "height", "frames")  # these differ among a picture's resolutions and clips
_PANDAS_INDEX = ("__index_level_0__", "Unnamed: 0")

Columns = str | Sequence[str] | Mapping[str, str] | None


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
    unmatched_sample_examples: list[str] = field(default_factory=list)  # of those that are left without a value
    notes: list[str] = field(default_factory=list)
    kept_samples: int = 0  # the unmatched samples that keep a value

    @property
    def warnings(self) -> list[str]:
        """All that may need attention, as sentences."""
        gaps: list[tuple[int, str, str, list[Any]]] = [
            (self.unmatched_rows, "row", "matched no sample", self.unmatched_row_examples),
            (self.unmatched_samples - self.kept_samples, "sample", "got no value", self.unmatched_sample_examples),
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
    columns: Columns = None,
    replace: bool = False,
    root: str | os.PathLike[str] | None = None,
    text_encoding: str | None = None,
    decimal_mark: str | None = None,
) -> TableSummary:
    """Join a table to a cache's samples: files, folders or patterns of files, an Arrow table or a DataFrame.

    `on` is "path", "key", "id" or another field; by default, the first of those three that the table has. `columns`
    chooses among the others, and "new=old" renames one. Samples without a row keep their values, unless `replace` is
    set. `root` is where the table's paths begin, if the dataset was elsewhere. No latent is rewritten.
    """
    options = SourceOptions(text_encoding=text_encoding, decimal_mark=decimal_mark)
    summary = join_table(cache, table, options, on=on, columns=columns, replace=replace, root=root)
    for warning in summary.warnings:
        log.warning("%s", warning)
    return summary


def join_table(
    location: Location | Cache,
    table: Any,
    options: SourceOptions,
    *,
    on: str | None,
    columns: Columns,
    replace: bool,
    root: str | os.PathLike[str] | None,
    progress: bool = False,
) -> TableSummary:
    """Do what `add_table` does, without logging."""
    with Commit.open_existing(location, leased=True) as commit:
        given = UserTable(table, naming_columns(on), options)

        def attempt() -> TableSummary:
            fields = commit.cache.fields
            fields.progress = progress
            joined = _JoinedTable(fields, given, choose_join(fields, given, on), columns, root)
            return _store(commit, joined, {name: joined.new_field(name, replace) for name in joined.chosen})

        return commit.retry(attempt)


def _store(commit: Commit, joined: "_JoinedTable", new: dict[str, "_NewField"]) -> TableSummary:
    """Publish the fields that differ from the stored ones."""
    cache, generation = commit.cache, commit.generation
    fields, summary = cache.fields, joined.summary(new)

    if changed := [name for name in new if not new[name].is_stored()]:
        summary.replaced = [name for name in changed if _existing_name(fields, name)]
        schema = pa.schema([(name, new[name].type) for name in changed])
        file = with_fields(fields, generation, schema, lambda page: {name: new[name].on(page) for name in changed})
        added = Fields(cache.storage, dataclasses.replace(cache.snapshot, fields=file), cache.shards)
        column_tables, gaps = without_stale_embeddings(cache, generation, added, summary.replaced)
        summary.snapshot, summary.published = commit.amend(column_tables, fields=file)
        summary.notes += map(str, gaps)
    return summary


@dataclass(frozen=True)
class _NewField:
    """A table's column, with the cache's own values for the samples that have no row."""

    fields: Fields
    name: str
    values: pa.Array
    type: pa.DataType
    join: int
    row_of_sample: np.ndarray
    kept: AddedValues | None  # page after page, with the absent ones: what each sample keeps, or null

    def on(self, number: int) -> AddedValues:
        """Return the field for the page of this number."""
        pages = self.fields.manifest.all_pages
        page, start = pages[number], sum(page.rows for page in pages[:number])
        rows = self.row_of_sample[self.fields.rows_of(page)] if page.shards else np.full(page.rows, NO_ROW)
        taken = pa.chunked_array([self.values.take(pa.array(rows, mask=rows < 0)).cast(self.type)])
        joins = np.full(page.rows, self.join, np.int8)
        if self.kept is None:
            return AddedValues(taken, joins)
        kept = self.kept.values.slice(start, page.rows)
        if kept.null_count < page.rows:
            both = pa.chunked_array([*taken.chunks, *kept.cast(self.type).chunks])
            taken = both.take(np.arange(page.rows) + page.rows * (rows < 0))
        return AddedValues(taken, np.where(rows < 0, self.kept.joins[start : start + page.rows], joins))

    def is_stored(self) -> bool:
        """Tell whether the cache has these very values. A copy of the source's own would hide later edits to them."""
        if self.name not in self.fields.names:
            return False
        for number, (values, joins) in enumerate(_stored_values(self.fields, self.name)):
            new = self.on(number)
            has_same_joins = (joins == new.joins)[values.is_valid().to_numpy()].all()
            if not (values.equals(new.values) and (has_same_joins or self.name not in self.fields.added)):
                return False
        return True

    def is_kept(self) -> np.ndarray:
        """Tell for each sample, in stored order, whether it has no row and keeps a value."""
        found = np.zeros(len(self.fields), bool)
        if self.kept is not None:
            in_page_order = np.concatenate([self.fields.rows_of(page) for page in self.fields.pages])
            found[in_page_order] = self.kept.values[: len(found)].is_valid().to_numpy()
        return found


class _JoinedTable:
    """A table whose rows have found their samples. One that describes other images is refused."""

    def __init__(self, fields: Fields, table: UserTable, join: Join, columns: Columns, root: Location | None) -> None:
        self._fields, self._table, self._join, self._notes = fields, table, join, list(table.notes)
        self.chosen = _choose_fields(fields, table, join, columns)
        caption = next((name for name in table.names if name.lower() == CAPTION and columns is None), None)
        source, identifiers = find_column(table.names, "source"), self._identifiers()
        used = [join.column, join.stills, source, caption]
        wanted = [*used, *(pair.column for pair in identifiers), *self.chosen.values()]
        self._pieces = table.read(list(dict.fromkeys(filter(None, wanted))))

        self._rows: np.ndarray | None = None  # where a row lists several files, the row of each name
        self._names = self._read_names(root)
        self._sources = self._text(source) if source else None
        self._matches: dict[tuple[int, ...], RowMatches] = {}
        for name in self.chosen.values() or [join.column]:
            self._match(name)
        if not any(matches.used.any() for matches in self._matches.values()):
            raise self._nothing_matched()
        for matches in self._matches.values():
            # The cache's own keys and ids are hashes, and need no check.
            for pair in () if join.on in ("key", "id") and not matches.guess else identifiers:
                if (values := self._text(pair.column)) is not None:
                    require_same_images(fields, matches, join, pair, values, table.label)
        if caption and not self._has_same_captions(caption):
            raise _reserved(CAPTION, caption)
        if not self.chosen:
            raise UsageError(f"{table.label} has no column to add: only {list_columns(table.names)}. Add one to it.")
        if columns is None and (left := [name for name in _own_columns(fields, table.names) if name not in used]):
            self._notes.append(
                f"Left out, as the cache has its own: {list_columns(left)}. --columns NEW=OLD renames one."
            )

    def new_field(self, name: str, replace: bool) -> _NewField:
        column, fields = self.chosen[name], self._fields
        matches, old_name, kept = self._match(column), _existing_name(fields, name), None
        join, has_row = self._join_of(matches), matches.row_of_sample >= 0
        if old_name and not replace and (fields.manifest.absent or not has_row.all()):
            kept = _kept_values(fields, old_name, has_row, join)
        old = kept.values if kept and kept.values.null_count < len(kept.values) else None
        values = self._column(column, as_text=old is not None and old.type == pa.string())
        if kept and old is not None:
            remedy = "Write it in the cache's type, or add --replace to erase the values of the samples without a row."
            values, old = in_one_type(name, {f"in {self._table.label}": values, "in the cache": old}, remedy)
            kept = kept._replace(values=old)
        array, kind = as_field(values, column)
        require_agreement(matches.duplicates, self._names, name, array, self._table.label)
        if warning := text_warning(name, pa.chunked_array([array])):
            self._notes.append(warning)
        if list(self.chosen.values()).count(column) == 1:
            del self._pieces[column]
        return _NewField(fields, name, array, kind, join, matches.row_of_sample, kept)

    def summary(self, new: dict[str, _NewField]) -> TableSummary:
        fields, names, matches = self._fields, self._names, self._matches.values()
        unused = np.flatnonzero(~np.any([each.used for each in matches], axis=0))
        without = np.all([each.row_of_sample < 0 for each in matches], axis=0)
        empty = without & ~np.any([each.is_kept() for each in new.values()], axis=0)
        examples = zip(*fields.page_rows(np.flatnonzero(empty)[:_EXAMPLES]), strict=True)
        guesses = dict.fromkeys(each.guess for each in matches if each.guess and each.used.any())
        return TableSummary(
            fields.snapshot.number,
            fields={name: type_name(each.type) for name, each in new.items()},
            on=self._join.on,
            rows=len(names),
            unmatched_rows=len(unused),
            unmatched_row_examples=[names[row].as_py() for row in unused[:_EXAMPLES]],
            matched_samples=int((~without).sum()),
            unmatched_samples=int(without.sum()),
            unmatched_sample_examples=[
                fields.read(fields.pages[page], ["path"])["path"][row].as_py() for page, row in examples
            ],
            notes=[*self._notes, *(f"No {self._join.on} matched as it is, so {g} were compared." for g in guesses)],
            kept_samples=int((without & ~empty).sum()),
        )

    def _join_of(self, matches: RowMatches) -> int:
        """Say what the values belong to. A guess at keys or ids has compared names from the source, as paths are."""
        on, fields = self._join.on, self._fields
        if on in ("key", "id") and not matches.guess:
            return BY_KEY if on == "key" else BY_ID
        is_by_key = on in fields.added and any((each.joins == BY_KEY).any() for each in _stored_values(fields, on))
        return BY_KEY if is_by_key or on in _OF_ONE_SAMPLE else BY_PATH

    def _identifiers(self) -> list[Join]:
        """Return the columns that can show a row to be of another image."""
        if simplified(self._join.on) in IDENTIFIERS:
            return []
        pairs = identifier_pairs(self._fields, self._table.names)
        return pairs + [Join("id", "id")] * ("id" in self._table.names and self._join.column != "id")

    def _read_names(self, root: Location | None) -> Texts:
        join = self._join
        names = self._column(join.column, as_text=True)
        if pa.types.is_list(names.type) or pa.types.is_large_list(names.type):
            names, self._rows = pc.list_flatten(names), pc.list_parent_indices(names).to_numpy()
        if (texts := _as_text(names)) is None:
            raise UsageError(f"{self._table.label} has {names.type} in its column {join.column!r}. Write it as text.")
        if join.stills and (stills := self._text(join.stills)) is not None:
            texts = pc.if_else(pc.equal(texts.fill_null(""), ""), stills, texts)
        if root is not None and join.on != "path":
            raise UsageError(f"--root is for paths, and this table is joined by {join.on}. Leave it out.")
        return texts if root is None else below_root(texts, root)

    def _column(self, name: str, as_text: bool) -> pa.ChunkedArray:
        column = self._table.stack(name, self._pieces[name], as_text)
        return column if self._rows is None else column.take(self._rows)

    def _text(self, name: str) -> Texts | None:
        return _as_text(self._column(name, as_text=True))

    def _match(self, column: str) -> RowMatches:
        """Match the rows of the files that have this column, since the others say nothing of it."""
        files = self._table.files_with(column)
        if files not in self._matches:
            has_it = np.isin(self._table.file_of_row, files)
            names = self._names
            if not has_it.all():
                names = pc.if_else(has_it if self._rows is None else has_it[self._rows], names, None)
            self._matches[files] = match_rows(self._fields, self._join.on, names, self._sources, self._table.label)
        return self._matches[files]

    def _has_same_captions(self, column: str) -> bool:
        """Tell whether they are the cache's, as in the dataset's own table or in one that came from `query`."""
        if (captions := self._text(column)) is None:
            return False
        rows = self._match(column).row_of_sample
        samples = np.flatnonzero(rows >= 0)
        pair = captions.take(rows[samples]), self._fields.table(CAPTION)[CAPTION].take(samples)
        return pc.all(pc.equal(*(pc.utf8_trim_whitespace(each.fill_null("")) for each in pair)), min_count=0).as_py()

    def _nothing_matched(self) -> UsageError:
        fields, names, (on, column, _) = self._fields, self._names, self._join
        if on == "path" and (folder := foreign_folder(fields, names)):
            root = shell_words("--root", folder.rpartition("/")[0] or "/")
            return UsageError(
                f"{self._table.label} names files in {folder!r:.200}, which is not where this cache's source was "
                f"encoded from. If it holds the same images, add {root}."
            )
        theirs = names[:_EXAMPLES].to_pylist()
        ours = fields.read(fields.pages[0], [on]).column(0)[:_EXAMPLES].to_pylist()
        remedy = {
            "path": "Paths start at the source's folder, or at --root",
            "key": "Keys differ from cache to cache, so try --on path or id",
            "id": "An id is the XXH3-128 hash of the image's file",
        }.get(on, "They must be equal")
        if pairs := [pair for pair in self._identifiers() if pair.on != "id"]:
            remedy = f"Try {pairs[0].option}"
        return UsageError(
            f"{self._table.label} matches no sample: its column {column!r} has {_listed(theirs)}, and the cache's "
            f"{on}s are like {_listed(ours)}. {remedy}; `latentcache query` lists them."
        )


def _existing_name(fields: Fields, name: str) -> str | None:
    """Return the field that one of this name replaces or hides."""
    return next((each for each in (*fields.added, *fields.from_source) if each.lower() == name.lower()), None)


def _stored_values(fields: Fields, name: str) -> Iterator[AddedValues]:
    """Yield an added field or some metadata for each page, with the absent ones."""
    stored = StoredValues([fields], pa.schema([(name, fields.type_of(name))]))
    return (stored.read(number)[name] for number in range(len(stored.pages)))


def _kept_values(fields: Fields, name: str, has_row: np.ndarray, join: int) -> AddedValues:
    """Return a field, page after page, with null for the samples that take a row's value."""
    chunks, all_joins = [], []
    is_new = [has_row[fields.rows_of(page)] for page in fields.pages] + _superseded(fields, has_row, join)
    for (values, joins), goes in zip(_stored_values(fields, name), is_new, strict=True):
        chunks += values.take(pa.array(np.arange(len(goes)), mask=goes)).chunks
        all_joins.append(np.where(goes, join, joins).astype(np.int8))
    return AddedValues(pa.chunked_array(chunks, fields.type_of(name)), np.concatenate(all_joins))


def _superseded(fields: Fields, has_row: np.ndarray, join: int) -> list[np.ndarray]:
    """Mark, in each page of absent samples, those whose picture has a row. They take its value when they return."""
    absent = fields.manifest.absent
    if join == BY_KEY or not absent:
        return [np.zeros(page.rows, bool) for page in absent]
    names = ["id"] if join == BY_ID else list(PICTURE)

    def pictures(table: pa.Table) -> Texts:
        return pc.binary_join_element_wise(*table.select(names).columns, "\0")

    with_rows = pictures(fields.table(names).filter(has_row))
    return [pc.is_in(pictures(identities(fields, page)), with_rows).to_numpy() for page in absent]


def _as_text(column: pa.ChunkedArray) -> Texts | None:
    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        return None


def _listed(examples: list[Any]) -> str:
    return ", ".join("(empty)" if each is None else f"{each!r:.200}" for each in examples)


def _choose_fields(fields: Fields, table: UserTable, join: Join, columns: Columns) -> dict[str, str]:
    """Return the table's column for each new field. Unless they are named, those that the cache has are left out."""
    names = dict.fromkeys(table.names)
    if columns is None:
        left = {*join[1:], *_PANDAS_INDEX, "", *_own_columns(fields, table.names)}
        chosen = {name: name for name in names if name not in left}
    else:
        chosen = dict(columns) if isinstance(columns, Mapping) else _parse_columns(columns, names)
    require_room(fields, chosen)
    for name, column in chosen.items():
        if column not in names:
            raise UsageError(f"{table.label} has no column {column!r:.200}. It has {list_columns(names)}.")
        check_name(name, "field")
        if name.lower() in BASE_COLUMNS:
            raise _reserved(name, column)
    _require_distinct(list(chosen), list(fields.added))
    return chosen


def _own_columns(fields: Fields, names: list[str]) -> list[str]:
    """Return those that would hide what the cache knows its samples by."""
    own = {
        *BASE_COLUMNS,
        ALTERNATIVES,
        *(name.lower() for name in fields.from_source if simplified(name) in IDENTIFIERS),
    }
    return [name for name in names if name.lower() in own]


def _reserved(name: str, column: str) -> UsageError:
    if name.lower() == CAPTION:
        return UsageError(
            "`caption` holds the source's captions, which are in the shards and stay as they are. Add the new ones "
            f"under another name, with --columns recaption={column}, and stream them with captions='recaption'."
        )
    return UsageError(
        f"Every cache has a column {name!r}. Give yours another name, as in --columns my_{name}={column}."
    )


def _require_distinct(names: Sequence[str], existing: Sequence[str]) -> None:
    """SQL ignores case."""
    seen = {name.lower(): name for name in existing}
    for name in names:
        if (other := seen.setdefault(name.lower(), name)) != name:
            raise UsageError(
                f"The fields {other!r} and {name!r} differ only in case, which SQL ignores. Rename one, as in "
                f"--columns NEW={name}."
            )


def _parse_columns(columns: str | Sequence[str], names: Collection[str]) -> dict[str, str]:
    if isinstance(columns, str):
        columns = [columns] if columns in names else [each.strip() for each in columns.split(",") if each.strip()]
    chosen: dict[str, str] = {}
    for each in map(str, columns):
        name, column = (each, each) if each in names or "=" not in each else each.split("=", 1)
        if chosen.setdefault(name, column) != column:
            raise UsageError(f"--columns gives two columns the name {name!r:.200}. Rename one.")
    return chosen
