"""Which row of a user's table belongs to each sample: the column to join on, and how it may spell their names."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentcache.cache.fields.metadata import text_array
from latentcache.cache.fields.store import Fields, suggest_fields
from latentcache.cells import PLACEHOLDERS
from latentcache.errors import UsageError
from latentcache.ops.table.user_table import UserTable, redacted_texts
from latentcache.phrases import counted, shell_words
from latentcache.redaction import is_outside, public_name
from latentcache.sources.matching import endings
from latentcache.sources.names import is_media, normal, split_extension
from latentcache.sources.tables.columns import (
    FILE_COLUMNS,
    VIDEO_COLUMNS,
    find_column,
    likely_file_columns,
    list_columns,
    simplified,
)
from latentcache.sources.trees import is_pattern

Texts: TypeAlias = pa.ChunkedArray

NO_ROW = -1
MOST_GUESSES = 4
# Columns that mean the same image in anybody's download, unlike its number there.
IDENTIFIERS = ("url", "imageurl", "imgurl", "videourl", "uid", "uuid", "sha256", "sha1", "md5")
_OWN_NAMES = ("path", "key", "id")
_NAME_IT = "Name the column that holds the paths, as in --on path=COLUMN."


class Join(NamedTuple):
    on: str  # "path", "key", "id" or another field of the cache
    column: str  # of the table
    stills: str | None = None  # where `column` names videos, the one for the other rows

    @property
    def has_one_name(self) -> bool:
        return simplified(self.on) == simplified(self.column)

    @property
    def option(self) -> str:
        return shell_words("--on", self.on if self.has_one_name else f"{self.on}={self.column}")


class _Spelling(NamedTuple):
    """A row names the samples whose text equals its own."""

    of_rows: Texts
    of_samples: Texts
    guess: str | None = None  # what was compared, if it is tried only when nothing else has matched a row
    shared: bool = False  # whether a name is meant to stand for several images


@dataclass
class RowMatches:
    row_of_sample: np.ndarray
    used: np.ndarray  # for each row, whether it names a sample
    duplicates: list[np.ndarray] = field(default_factory=list)  # pairs of rows that name one sample
    guess: str | None = None
    guesses: int = 0  # how many were tried


class Route(NamedTuple):
    """A way to share a large join among parts, under which so many guesses can be tried."""

    field: str
    common: Callable[[Texts], Texts]  # gives what all spellings of a name share
    guesses: int


def routes(fields: Fields, on: str) -> Iterator[Route]:
    """Yield the routes to try, in the order of `_spellings`."""

    def of_path(texts: Texts) -> Texts:
        return pc.utf8_lower(_replace(_file_name(_tidy(_comparable_text(texts, on))), r"(?s)\..*", ""))

    def of_value(texts: Texts) -> Texts:
        return pc.utf8_lower(_replace(_comparable_text(texts, on), r"\.0+$", ""))

    yield Route(on, of_path, MOST_GUESSES) if on == "path" else Route(on, of_value, 0)
    if (
        on in ("key", "id")
        and (own := f"source_{on}") in fields.from_source
        and not pa.types.is_nested(fields.type_of(own))
    ):
        yield Route(own, of_value, 1)
    if on == "key":
        yield Route("path", of_path, MOST_GUESSES)


def naming_columns(on: str | None) -> tuple[str, ...]:
    """Return what the column that names the samples may be called, simplified."""
    stated = [simplified(str(on).rpartition("=")[2])] if on else []
    return (*stated, *_OWN_NAMES, *FILE_COLUMNS, *VIDEO_COLUMNS, *IDENTIFIERS)


def choose_join(fields: Fields, table: UserTable, on: str | None) -> Join:
    """Take the column that `on` names, or else that of the paths, the keys or the ids."""
    names = table.names_in_every_file()
    asked, _, stated = (on, "", "") if on in fields.names else str(on or "").partition("=")
    if (field := find_column(fields.names, asked) if on else None) is None and on:
        if simplified(asked) not in FILE_COLUMNS + VIDEO_COLUMNS:
            remedy = f"{suggest_fields(asked, fields.names)} {_NAME_IT}"
            raise UsageError(f"--on takes a field, and the cache has no field {asked!r:.200}.", remedy)
        field, stated = "path", stated or asked
    for kind in [field] if field else _OWN_NAMES:
        if (column := find_column(names, stated or kind)) is not None:
            return Join(kind, column)
        if kind == "path" and not stated and (join := _usual_paths(fields, names)):
            return join
    if field in (None, "path") and not stated and len(likely := likely_file_columns(table.first_row(), is_media)) == 1:
        return Join("path", likely[0])
    wanted = repr(stated or field) if on else "path, key or id"
    where = " in every file" if table.file_count > 1 else ""
    remedy = f"If it has another name, write --on {shell_words(f'{field}=COLUMN')}." if on else _NAME_IT
    if not on and (pair := next(iter(identifier_pairs(fields, names)), None)):
        remedy = f"Give {pair.option}."
    raise UsageError(f"{table.label} has no column {wanted}{where} to join on. It has {list_columns(names)}. {remedy}")


def identifier_pairs(fields: Fields, names: list[str]) -> list[Join]:
    """Pair the table's identifiers with the cache's fields that may hold the same, those of the same name first."""
    ours = [name for name in fields.names if simplified(name) in IDENTIFIERS]
    pairs = [Join(field, column) for column in names if simplified(column) in IDENTIFIERS for field in ours]
    return sorted(pairs, key=lambda pair: not pair.has_one_name)


def _usual_paths(fields: Fields, names: list[str]) -> Join | None:
    """Find the column that `encode` would take by its name."""

    def first_of(spellings: Sequence[str]) -> str | None:
        return next(filter(None, (find_column(names, each) for each in spellings)), None)

    remembered = fields.snapshot.options.image_column
    if remembered and (column := find_column(names, remembered)):
        return Join("path", column)
    stills = first_of(FILE_COLUMNS)
    if fields.snapshot.frame_factor and (videos := first_of(VIDEO_COLUMNS)):
        return Join("path", videos, stills)
    return Join("path", stills) if stills else None


def match_rows(fields: Fields, on: str, names: Texts, sources: Texts | None, label: str, guesses: int) -> RowMatches:
    """Find each sample's row. `sources` is the table's column of that name, if it has one.

    Each spelling is tried on the rows that are still unused. Only so many `guesses` are tried.
    """
    matches = RowMatches(np.full(len(fields), NO_ROW, np.int64), np.zeros(len(names), bool))
    for spelling in _spellings(fields, on, names, sources):
        if spelling.guess and (matches.used.any() or matches.guesses == guesses):
            break
        matches.guesses += bool(spelling.guess)
        open_rows = np.flatnonzero(~matches.used)
        texts = spelling.of_rows if len(open_rows) == len(names) else spelling.of_rows.take(open_rows)
        found = _positions(spelling.of_samples, texts)
        samples = np.flatnonzero(found >= 0)
        rows = open_rows[found[samples]]
        if not spelling.shared:
            _require_one_image(fields, samples, rows, names, label)
        earlier = matches.row_of_sample[samples]
        matches.duplicates.append(np.stack([earlier, rows])[:, earlier >= 0])
        matches.row_of_sample[samples], matches.used[rows], matches.guess = rows, True, spelling.guess
        if len(samples) and not matches.used.all():  # a name's later rows were passed over
            rest = np.flatnonzero(~matches.used[open_rows])
            first = _positions(texts.take(rest), texts)
            pairs = open_rows[np.stack([first, rest])[:, first >= 0]]
            pairs = pairs[:, matches.used[pairs[0]]]
            matches.duplicates.append(pairs)
            matches.used[pairs[1]] = True
        if matches.used.all():
            break
    return matches


def require_agreement(duplicates: list[np.ndarray], names: Texts, column: str, values: pa.Array, label: str) -> None:
    """Refuse two rows that give one sample different values."""
    first, second = np.concatenate(duplicates, axis=1)
    one, other = values.take(first), values.take(second)
    if one.equals(other):
        return
    pair = next(pair for pair in range(len(one)) if not one[pair : pair + 1].equals(other[pair : pair + 1]))
    spelled = dict.fromkeys(repr(names[row].as_py())[:200] for row in (first[pair], second[pair]))
    raise UsageError(
        f"{label} has two rows for {' and '.join(spelled)}, with {column} {one[pair].as_py()!r:.60} and "
        f"{other[pair].as_py()!r:.60}. Keep one row for each image; several captions go in one list."
    )


def require_same_images(fields: Fields, matches: RowMatches, join: Join, pair: Join, values: Texts, label: str) -> None:
    """Refuse a join by name that an identifier contradicts. `values` are those of the table's column in `pair`."""
    if pa.types.is_nested(fields.type_of(pair.on)):
        return
    ours, theirs = map(_comparable, (_field_as_text(fields, pair.on), values))
    # Under another name, or as `id`, the column may hold something else altogether.
    if (pair.on == "id" or not pair.has_one_name) and (_positions(theirs, ours) < 0).all():
        return
    samples = np.flatnonzero(matches.row_of_sample >= 0)
    differs = pc.not_equal(ours.take(samples), theirs.take(matches.row_of_sample[samples])).fill_null(False).to_numpy()
    if differs.any():
        sample = samples[differs.argmax()]
        path, own = (column[sample].as_py() for column in fields.table(["path", pair.on]).columns)
        raise UsageError(
            f"{label} describes other images: joined by {join.on}, {counted(int(differs.sum()), 'sample')} "
            f"would take a row with another {pair.on}. {path!r:.200} has {own!r:.200}, and its row "
            f"{values[matches.row_of_sample[sample]].as_py()!r:.200}. Give {pair.option}, or if the rows are right, "
            f"rename the column {pair.column!r}."
        )


def _comparable(identifiers: Texts) -> Texts:
    texts = pc.replace_substring_regex(pc.ascii_lower(pc.ascii_trim_whitespace(identifiers)), "^https?://", "")
    return pc.if_else(pc.is_in(texts, pa.array(PLACEHOLDERS)), None, texts)


def _require_one_image(fields: Fields, samples: np.ndarray, rows: np.ndarray, names: Texts, label: str) -> None:
    """Refuse a row that names several images. All the resolutions and clips of one image may take it."""
    sharing = np.bincount(rows)[rows] > 1
    if not sharing.any():
        return
    order = np.argsort(rows[sharing], kind="stable")
    samples, rows = samples[sharing][order], rows[sharing][order]
    images = fields.table(["source", "path", "id"]).take(samples)
    differs = np.any([pc.not_equal(each[1:], each[:-1]).to_numpy() for each in images.columns], axis=0)
    clashes = np.flatnonzero(differs & (rows[1:] == rows[:-1]))
    if not len(clashes):
        return
    one, other = images.slice(clashes[0], 2).to_pylist()
    remedy = "Give the table whole paths, or join --on key or id."
    if one["source"] != other["source"]:
        remedy = f"Add a column `source` with values such as {one['source']!r}, or use the cache's own keys or ids."
    count = len(np.unique(rows[clashes]))
    raise UsageError(
        f"{label} is ambiguous: {names[rows[clashes[0]]].as_py()!r:.200} names both {one['path']!r:.200} of "
        f"{one['source']!r} and {other['path']!r:.200} of {other['source']!r}"
        f"{f', and {count - 1:,} more names repeat too' if count > 1 else ''}. {remedy}"
    )


def _positions(sought: Texts, among: Texts) -> np.ndarray:
    """Return where each text first occurs, or -1."""
    return pc.index_in(sought, among, skip_nulls=True).fill_null(NO_ROW).to_numpy()


def _spellings(fields: Fields, on: str, names: Texts, sources: Texts | None) -> Iterator[_Spelling]:
    """Yield the ways in which rows may name samples, from the surest to the least sure."""
    own, labels = _field_as_text(fields, on), _labels(fields)
    if sources is not None and not pc.any(pc.is_in(sources, pa.array(labels))).as_py():
        sources = None

    def within_sources(of_rows: Texts, of_samples: Texts, guess: str | None = None) -> _Spelling:
        if sources is None:
            return _Spelling(of_rows, of_samples, guess)
        return _Spelling(_joined(sources, of_rows), _joined(fields.table(["source"])["source"], of_samples), guess)

    if on not in ("path", "key", "id"):
        if pa.types.is_integer(fields.type_of(on)):  # pandas writes 3.0 once a column has a gap
            names = _replace(names, r"\.0+$", "")
        # Each download numbers its images from 0. Any other value, such as a label, may be that of many.
        shared = on not in ("source_key", "source_id")
        yield within_sources(pc.if_else(pc.equal(names, ""), None, names), own)._replace(shared=shared)
        return
    if on != "path":
        yield _Spelling(pc.utf8_lower(names), own, shared=True)
        if f"source_{on}" in fields.from_source:
            theirs = fields.table([f"source_{on}"]).column(0)
            if not pa.types.is_nested(theirs.type):
                yield within_sources(names, theirs.cast(pa.string()), f"the source's own {on}s")
        if on == "key":
            yield within_sources(names, _stem(_file_name(fields.table(["path"])["path"])), "file names")
        return
    yield within_sources(names, own)
    names, own = _tidy(names), _tidy(own)
    yield within_sources(names, own)
    labelled = _joined(fields.table(["source"])["source"], own)
    for folders, below in _through_labels(names, labels):
        ours = pa.array(_own_folders(fields, folders.unique().drop_null().to_pylist()), pa.string())
        yield _Spelling(pc.if_else(pc.is_in(folders, ours), below, None), labelled)
    if folders := "|".join(map(_literal, _folders_of_files(fields))):
        yield within_sources(_replace(names, f"^(?:{folders})/", ""), own)
    for folder in sorted(_folders_of_files(fields)):
        yield within_sources(_as_named_from(folder, names), own)
    yield within_sources(names, _stem(own), "paths without their extensions")
    yield within_sources(names, _file_name(own), "file names")
    yield within_sources(names, _stem(_file_name(own)), "file names without their extensions")
    yield within_sources(pc.utf8_lower(names), pc.utf8_lower(own), "paths in lower case")


def _field_as_text(fields: Fields, name: str) -> Texts:
    return _comparable_text(fields.table([name])[name], name)


def _comparable_text(values: pa.ChunkedArray, name: str) -> Texts:
    try:
        return redacted_texts(values.cast(pa.string()))  # 0.1 stored them whole
    except pa.ArrowException:
        raise UsageError(f"The field {name!r} holds {values.type}. Join --on one of text or numbers.") from None


def below_root(paths: Texts, root: str | os.PathLike[str]) -> Texts:
    """Take this folder off the paths that begin with it."""
    folder = _tidy(text_array([os.fspath(root)]))[0].as_py().rstrip("/")
    return _replace(_tidy(paths), f"^{_literal(folder)}/", "")


def foreign_folder(fields: Fields, paths: Texts) -> str | None:
    """Return a folder that is named like a source and has files named like its images, but is elsewhere."""
    labelled = _joined(fields.table(["source"])["source"], _tidy(fields.table(["path"])["path"]))
    for folders, below in _through_labels(_tidy(paths), _labels(fields)):
        for folder in folders.filter(pc.is_in(below, labelled))[:1].to_pylist():
            if not _own_folders(fields, [folder]):
                return folder
    return None


def _labels(fields: Fields) -> list[str]:
    return sorted({subset.source for subset in fields.snapshot.subsets})


def _through_labels(paths: Texts, labels: list[str]) -> Iterator[tuple[Texts, Texts]]:
    """Cut paths at a folder that is named like a source, the first and then the last. Both parts hold that name."""
    for above in ("(?:.*?/)??", "(?:.*/)?"):
        parts = pc.extract_regex(
            paths, f"^(?P<folder>{above}(?P<label>{'|'.join(map(_literal, labels))}))/(?P<rest>.*)$"
        )
        folder, label, rest = (pc.struct_field(parts, name) for name in ("folder", "label", "rest"))
        yield folder, _joined(label, rest)


def _own_folders(fields: Fields, folders: list[str]) -> list[str]:
    """Return those that are a source. A name alone is no sign of it, since many datasets have a `train` or `images`."""
    locations = _locations(fields)
    known = {*_labels(fields), *(ending for location in locations for ending in endings(location))}
    real = set(map(os.path.realpath, locations))

    def is_own(folder: str) -> bool:
        with suppress(OSError, ValueError):
            return re.sub(r"^(\.\./)+", "", folder) in known or os.path.realpath(os.path.expanduser(folder)) in real
        return False

    return list(filter(is_own, folders))


def _locations(fields: Fields) -> list[str]:
    return [normal(location).replace("\\", "/").rstrip("/") for location in fields.snapshot.options.sources]


def _folders_of_files(fields: Fields) -> set[str]:
    """Return where the paths begin of those sources that are a file or a pattern."""
    folders = set()
    for location in _locations(fields):
        folder, _, name = location.rpartition("/")
        while is_pattern(folder):
            folder = folder.rpartition("/")[0]
        if folder and (split_extension(name)[1] or is_pattern(location)):
            folders.add(folder)
    return folders


def _as_named_from(folder: str, paths: Texts) -> Texts:
    """Name the files that exist outside a source's folder as its own rows would have named them."""
    names = (
        public_name(path, folder) if path and is_outside(path) and os.path.isfile(path) else None
        for path in paths.to_pylist()
    )
    return pa.chunked_array([text_array(list(names))])


def _tidy(paths: Texts) -> Texts:
    paths = pc.utf8_normalize(pc.utf8_trim_whitespace(pc.replace_substring(paths, "\\", "/")), "NFC")
    return _replace(_replace(paths, r"^file://|^(?:\./+)+", ""), r"([^:/])/(?:\.?/)+", r"\1/")


def _file_name(paths: Texts) -> Texts:
    return _replace(paths, "^.*/", "")


def _stem(paths: Texts) -> Texts:
    return _replace(paths, r"\.[^./]*$", "")


def _joined(folders: Texts, paths: Texts) -> Texts:
    return pc.binary_join_element_wise(folders, paths, "/")


def _replace(texts: Texts, pattern: str, replacement: str) -> Texts:
    return pc.replace_substring_regex(texts, pattern, replacement)


def _literal(text: str) -> str:
    """Escape a text for a pattern. `re.escape` also escapes white space, which Arrow's patterns do not allow."""
    return re.sub(r"[\\.^$|?*+()\[\]{}]", r"\\\g<0>", text)
