"""`add_table`: a table's columns become fields of a cache."""

import dataclasses
import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentcache.arrays import bit_range, flip_bits, split_by
from latentcache.cache import Cache
from latentcache.cache.column import ALTERNATIVES, CAPTION, check_name
from latentcache.cache.fields.editing import require_room, with_fields
from latentcache.cache.fields.following import PICTURE, StoredValues, identities
from latentcache.cache.fields.manifest import BASE_COLUMNS, BY_ID, BY_KEY, BY_PATH, PLACEHOLDER, TEXTS
from latentcache.cache.fields.metadata import conform, kind_of, text_warning
from latentcache.cache.fields.parquet import AddedValues, type_name
from latentcache.cache.fields.store import Fields
from latentcache.cache.writing import Commit
from latentcache.errors import UsageError
from latentcache.ops.table import partitioning
from latentcache.ops.table.matching import (
    IDENTIFIERS,
    MOST_GUESSES,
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
    routes,
)
from latentcache.ops.table.partitioning import SamplePart, SampleParts, Spill, ValuesByPage, Windows, part_of
from latentcache.ops.table.user_table import UserTable, as_field, in_one_type
from latentcache.phrases import counted, shell_words
from latentcache.pipeline.column_writer import without_stale_embeddings
from latentcache.sources.options import SourceOptions
from latentcache.sources.tables.columns import find_column, list_columns, simplified
from latentcache.storage import Location

log = logging.getLogger(__name__)

_EXAMPLES = 3
_IN_ITS_TYPE = "Write it in the cache's type, or add --replace to erase the values of the samples without a row."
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
            return _store(commit, joined, joined.new_fields(replace))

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
    values: ValuesByPage
    type: pa.DataType
    join: int
    has_row: Callable[[int], np.ndarray]  # these two go by the number of a page, with the absent ones last
    kept: Callable[[int], AddedValues] | None  # what each sample keeps, or null

    def on(self, number: int) -> AddedValues:
        """Return the field for the page of this number."""
        page = self.fields.manifest.all_pages[number]
        taken = pa.chunked_array([self.values.on(number, self.type) if page.shards else pa.nulls(page.rows, self.type)])
        joins = np.full(page.rows, self.join, np.int8)
        if self.kept is None:
            return AddedValues(taken, joins)
        kept, has_row = self.kept(number), self.has_row(number)
        if kept.values.null_count < page.rows:
            is_gap = kind_of(kept.values) == PLACEHOLDER and self.type != pa.string()
            old = kept.values if kept.values.type == self.type else _converted(kept.values, self.type, is_gap)
            taken = pa.chunked_array([*taken.chunks, *old.chunks]).take(np.arange(page.rows) + page.rows * ~has_row)
        return AddedValues(taken, np.where(has_row, joins, kept.joins))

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


class _JoinedTable:
    """A table whose rows have found their samples, a part at a time. One that describes other images is refused."""

    def __init__(self, fields: Fields, table: UserTable, join: Join, columns: Columns, root: Location | None) -> None:
        self._fields, self._table, self._join, self._root, self._notes = fields, table, join, root, list(table.notes)
        self.chosen = _choose_fields(fields, table, join, columns)
        caption = next((name for name in table.names if name.lower() == CAPTION and columns is None), None)
        identifiers = _identifiers(fields, table, join)
        used = [join.column, join.stills, find_column(table.names, "source"), caption]
        wanted = [*used, *(pair.column for pair in identifiers), *self.chosen.values()]
        self._wanted, self._windows = list(dict.fromkeys(filter(None, wanted))), Windows(fields)
        self._count = -(-(len(fields) + len(table)) // partitioning.PART_ROWS)
        self._only: _JoinPart | None = None
        self._share_out()

        self._summary = TableSummary(fields.snapshot.number, on=join.on)
        self._has_row: dict[tuple[int, ...], np.ndarray] = {}  # a bit for each sample, by the files with a column
        self._guesses: dict[tuple[int, ...], str] = {}
        for part in self._parts():
            self._count_matches(part)
            part.require_same_images(identifiers)
            if caption and not part.has_same_captions(caption):
                raise _reserved(CAPTION, caption)
        if not self.chosen:
            raise UsageError(f"{table.label} has no column to add: only {list_columns(table.names)}. Add one to it.")
        if columns is None and (left := [name for name in _own_columns(fields, table.names) if name not in used]):
            self._notes.append(
                f"Left out, as the cache has its own: {list_columns(left)}. --columns NEW=OLD renames one."
            )

    def new_fields(self, replace: bool) -> dict[str, _NewField]:
        fields, label = self._fields, f"in {self._table.label}"
        kept = {name: None if replace else self._kept(name) for name in self.chosen}
        old = {name: next(_with_values(fields, each), None) if each else None for name, each in kept.items()}
        values = {name: ValuesByPage(self._windows, self._count > 1) for name in self.chosen}
        examples: dict[str, dict[str, pa.ChunkedArray]] = {name: {} for name in self.chosen}  # one of each type
        warnings: dict[str, str] = {}
        for part in self._parts():
            for name, column in self.chosen.items():
                found = part.column(column, as_text=(stays := old[name]) is not None and stays.type == pa.string())
                if stays is not None:
                    found, _ = in_one_type(name, {label: found, "in the cache": stays}, _IN_ITS_TYPE)
                (array, kind), matches = as_field(found, column), part.match(column)
                require_agreement(matches.duplicates, part.names, name, array, self._table.label)
                if warning := text_warning(name, pa.chunked_array([array])):
                    warnings.setdefault(name, warning)
                example = pa.chunked_array([array.drop_null()[:1] if array.null_count else array[:1]]).cast(kind)
                if len(example) or not examples[name]:
                    examples[name][f"as {kind} {label}"] = example.take(np.arange(len(example)))
                samples = np.flatnonzero(matches.row_of_sample >= 0)
                values[name].add(part.samples.numbers[samples], array.take(matches.row_of_sample[samples]))
        self._notes += warnings.values()
        new = {}
        for name, column in self.chosen.items():
            _, kind = as_field(in_one_type(name, examples[name], "Write it in one type.")[0], column)
            new[name] = _NewField(
                fields, name, values[name], kind, self._join_of(column), self._rows_by_page(column), kept[name]
            )
        return new

    def summary(self, new: dict[str, _NewField]) -> TableSummary:
        fields, summary = self._fields, self._summary
        for number, page in enumerate(fields.pages if summary.matched_samples < len(fields) else ()):
            empty = without = ~np.any([each.has_row(number) for each in new.values()], axis=0)
            for each in new.values() if without.any() else ():
                empty = empty & each.kept(number).values.is_null().to_numpy() if each.kept else empty
            summary.kept_samples += int((without & ~empty).sum())
            if len(rows := np.flatnonzero(empty)[: _EXAMPLES - len(summary.unmatched_sample_examples)]):
                summary.unmatched_sample_examples += fields.read(page, ["path"])["path"].take(rows).to_pylist()
        guesses = dict.fromkeys(self._guesses.values())
        summary.fields = {name: type_name(each.type) for name, each in new.items()}
        summary.unmatched_samples = len(fields) - summary.matched_samples
        summary.notes = [
            *self._notes,
            *(f"No {self._join.on} matched as it is, so {g} were compared." for g in guesses),
        ]
        return summary

    def _share_out(self) -> None:
        """Cut the join into parts, and settle the one spelling by which they all match."""
        fields, table, join = self._fields, self._table, self._join
        for route in routes(fields, join.on):
            self._pieces, self._most_guesses = Spill(self._count > 1), route.guesses
            for number in range(table.file_count if self._count > 1 else 0):
                piece = table.file(number, self._wanted)
                own = table.of_pieces([(number, piece)])
                names, rows = _read_names(own, own.read(self._wanted), join, self._root)
                if rows is not None:  # a row that lists several files belongs to no one part
                    self._count = 1
                    break
                for destination, members in split_by(part_of(route.common(names), self._count), np.arange(len(names))):
                    self._pieces.add(destination, (number, piece.take(members)))
            self._samples = SampleParts(fields, self._count, route.field, route.common)
            if self._count == 1:
                self._only = _JoinPart(
                    SamplePart(self._samples, 0), table, self._wanted, join, self._root, MOST_GUESSES
                )
            least = None
            for part in self._parts():
                found = [each.guesses for each in map(part.match, self._columns) if each.used.any()]
                if found:
                    least = self._most_guesses = min(found)
                if least == 0:
                    break
            if least is not None:
                return
            if self._only:
                break
        raise next(self._parts()).nothing_matched()

    @property
    def _columns(self) -> list[str]:
        return list(self.chosen.values()) or [self._join.column]

    def _parts(self) -> Iterator["_JoinPart"]:
        if self._only:
            yield self._only
            return
        for number in range(self._count):
            if pieces := self._pieces.get(number):
                samples, rows = SamplePart(self._samples, number), self._table.of_pieces(pieces)
                yield _JoinPart(samples, rows, self._wanted, self._join, self._root, self._most_guesses)

    def _count_matches(self, part: "_JoinPart") -> None:
        summary, matches = self._summary, {self._table.files_with(each): part.match(each) for each in self._columns}
        for files, each in matches.items():
            if files not in self._has_row:
                self._has_row[files] = np.zeros(-(-len(self._fields) // 8), np.uint8)
            flip_bits(self._has_row[files], part.samples.numbers[each.row_of_sample >= 0])
            if each.guess and each.used.any():
                self._guesses[files] = each.guess
        unused = np.flatnonzero(~np.any([each.used for each in matches.values()], axis=0))
        summary.rows += len(part.names)
        summary.unmatched_rows += len(unused)
        summary.unmatched_row_examples += [
            part.names[row].as_py() for row in unused[: _EXAMPLES - len(summary.unmatched_row_examples)]
        ]
        summary.matched_samples += int(np.any([each.row_of_sample >= 0 for each in matches.values()], axis=0).sum())

    def _rows_by_page(self, column: str) -> Callable[[int], np.ndarray]:
        """Return what tells which samples of a page have a row for this column."""
        bits, starts = self._has_row[self._table.files_with(column)], self._windows.page_starts.tolist()

        def has_row(number: int) -> np.ndarray:
            if number >= len(self._fields.pages):
                return np.zeros(self._fields.manifest.all_pages[number].rows, bool)
            return bit_range(bits, *starts[number : number + 2])

        return has_row

    def _kept(self, name: str) -> Callable[[int], AddedValues] | None:
        """Return what gives a page of the field that this one replaces, with null for the samples that take a row's."""
        fields, column = self._fields, self.chosen[name]
        old_name, has_row, join = _existing_name(fields, name), self._rows_by_page(column), self._join_of(column)
        if not old_name or (not fields.manifest.absent and all(has_row(n).all() for n in range(len(fields.pages)))):
            return None
        stored = StoredValues([fields], pa.schema([(old_name, fields.type_of(old_name))]))
        superseded = _superseded(fields, has_row, join)

        def kept(number: int) -> AddedValues:
            values, joins = stored.read(number)[old_name]
            goes = has_row(number) if number < len(fields.pages) else superseded[number - len(fields.pages)]
            staying = values.take(pa.array(np.arange(len(goes)), mask=goes))
            return AddedValues(staying, np.where(goes, join, joins).astype(np.int8))

        return kept

    def _join_of(self, column: str) -> int:
        """Say what the values belong to. A guess at keys or ids has compared names from the source, as paths are."""
        on, fields = self._join.on, self._fields
        if on in ("key", "id") and self._table.files_with(column) not in self._guesses:
            return BY_KEY if on == "key" else BY_ID
        is_by_key = on in fields.added and any((each.joins == BY_KEY).any() for each in _stored_values(fields, on))
        return BY_KEY if is_by_key or on in _OF_ONE_SAMPLE else BY_PATH


class _JoinPart:
    """Some rows, with all the samples that they may name."""

    def __init__(
        self, samples: SamplePart, table: UserTable, wanted: list[str], join: Join, root: Location | None, guesses: int
    ) -> None:
        self.samples, self._table, self._join, self._guesses = samples, table, join, guesses
        self._pieces = table.read(wanted)
        self.names, self._rows = _read_names(table, self._pieces, join, root)
        self._sources = self._text(source) if (source := find_column(table.names, "source")) else None
        self._matches: dict[tuple[int, ...], RowMatches] = {}

    def require_same_images(self, identifiers: list[Join]) -> None:
        for matches in self._matches.values():
            # The cache's own keys and ids are hashes, and need no check.
            for pair in () if self._join.on in ("key", "id") and not matches.guess else identifiers:
                if (values := self._text(pair.column)) is not None:
                    require_same_images(self.samples, matches, self._join, pair, values, self._table.label)

    def column(self, name: str, as_text: bool) -> pa.ChunkedArray:
        column = self._table.stack(name, self._pieces[name], as_text)
        return column if self._rows is None else column.take(self._rows)

    def _text(self, name: str) -> Texts | None:
        return _as_text(self.column(name, as_text=True))

    def match(self, column: str) -> RowMatches:
        """Match the rows of the files that have this column, since the others say nothing of it."""
        files = self._table.files_with(column)
        if files not in self._matches:
            has_it = np.isin(self._table.file_of_row, files)
            names = self.names
            if not has_it.all():
                names = pc.if_else(has_it if self._rows is None else has_it[self._rows], names, None)
            on, label = self._join.on, self._table.label
            self._matches[files] = match_rows(self.samples, on, names, self._sources, label, self._guesses)
        return self._matches[files]

    def has_same_captions(self, column: str) -> bool:
        """Tell whether they are the cache's, as in the dataset's own table or in one that came from `query`."""
        if (captions := self._text(column)) is None:
            return False
        rows = self.match(column).row_of_sample
        samples = np.flatnonzero(rows >= 0)
        pair = captions.take(rows[samples]), self.samples.table(CAPTION)[CAPTION].take(samples)
        return pc.all(pc.equal(*(pc.utf8_trim_whitespace(each.fill_null("")) for each in pair)), min_count=0).as_py()

    def nothing_matched(self) -> UsageError:
        fields, names, (on, column, _) = self.samples, self.names, self._join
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
        if pairs := [pair for pair in _identifiers(fields, self._table, self._join) if pair.on != "id"]:
            remedy = f"Try {pairs[0].option}"
        return UsageError(
            f"{self._table.label} matches no sample: its column {column!r} has {_listed(theirs)}, and the cache's "
            f"{on}s are like {_listed(ours)}. {remedy}; `latentcache query` lists them."
        )


def _identifiers(fields: Fields, table: UserTable, join: Join) -> list[Join]:
    """Return the columns that can show a row to be of another image."""
    if simplified(join.on) in IDENTIFIERS:
        return []
    return identifier_pairs(fields, table.names) + [Join("id", "id")] * ("id" in table.names and join.column != "id")


def _read_names(
    table: UserTable, pieces: Mapping[str, Mapping[int, pa.ChunkedArray]], join: Join, root: Location | None
) -> tuple[Texts, np.ndarray | None]:
    """Return the names that the rows give and, where a row lists several files, the row of each."""
    names, rows = table.stack(join.column, pieces[join.column], as_text=True), None
    if pa.types.is_list(names.type) or pa.types.is_large_list(names.type):
        names, rows = pc.list_flatten(names), pc.list_parent_indices(names).to_numpy()
    if (texts := _as_text(names)) is None:
        raise UsageError(f"{table.label} has {names.type} in its column {join.column!r}. Write it as text.")
    if join.stills and (stills := _as_text(table.stack(join.stills, pieces[join.stills], as_text=True))) is not None:
        texts = pc.if_else(pc.equal(texts.fill_null(""), ""), stills if rows is None else stills.take(rows), texts)
    if root is not None and join.on != "path":
        raise UsageError(f"--root is for paths, and this table is joined by {join.on}. Leave it out.")
    return (texts if root is None else below_root(texts, root)), rows


def _existing_name(fields: Fields, name: str) -> str | None:
    """Return the field that one of this name replaces or hides."""
    return next((each for each in (*fields.added, *fields.from_source) if each.lower() == name.lower()), None)


def _stored_values(fields: Fields, name: str) -> Iterator[AddedValues]:
    """Yield an added field or some metadata for each page, with the absent ones."""
    stored = StoredValues([fields], pa.schema([(name, fields.type_of(name))]))
    return (stored.read(number)[name] for number in range(len(stored.pages)))


def _with_values(fields: Fields, kept: Callable[[int], AddedValues]) -> Iterator[pa.ChunkedArray]:
    """Yield the kept values of a page that has any. Words such as `n/a` come last, as they fit any type."""
    gaps = None
    for values, _ in map(kept, range(len(fields.manifest.all_pages))):
        if values.null_count < len(values) and kind_of(values) == PLACEHOLDER:
            gaps = values
        elif values.null_count < len(values):
            yield values
    yield from () if gaps is None else [gaps]


def _converted(kept: pa.ChunkedArray, kind: pa.DataType, is_gap: bool) -> pa.ChunkedArray:
    """Return kept values in the type that holds the new ones too."""
    if is_gap and kind != pa.list_(pa.string()):
        return pa.chunked_array([pa.nulls(len(kept), kind)])
    return conform(kept, TEXTS, len(kept)) if kind == pa.list_(kept.type) else kept.cast(kind)


def _superseded(fields: Fields, has_row: Callable[[int], np.ndarray], join: int) -> list[np.ndarray]:
    """Mark, in each page of absent samples, those whose picture has a row. They take its value when they return."""
    absent = fields.manifest.absent
    if join == BY_KEY or not absent:
        return [np.zeros(page.rows, bool) for page in absent]
    names = ["id"] if join == BY_ID else list(PICTURE)

    def pictures(table: pa.Table) -> Texts:
        return pc.binary_join_element_wise(*table.select(names).columns, "\0")

    waiting = pictures(pa.concat_tables(identities(fields, page) for page in absent))
    found = np.zeros(len(waiting), bool)
    for number, (_, table) in enumerate(fields.by_page(names)):
        found |= pc.is_in(waiting, pictures(table.filter(has_row(number)))).to_numpy()
    return np.split(found, np.cumsum([page.rows for page in absent])[:-1])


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
