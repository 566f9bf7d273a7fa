"""Which row of a table belongs to each sample."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentcache.cache.fields.store import Fields
from latentcache.cells import PLACEHOLDERS
from latentcache.errors import UsageError
from latentcache.ops.table.choice import Join
from latentcache.ops.table.spellings import Spelling, Texts, field_as_text
from latentcache.phrases import counted

NO_ROW = -1


@dataclass
class JoinedRows:
    row_of_sample: np.ndarray
    used: np.ndarray  # for each row, whether it names a sample
    twins: list[np.ndarray] = field(default_factory=list)  # pairs of rows that name one sample
    guess: str | None = None


def match(fields: Fields, names: Texts, spellings: Iterable[Spelling], label: str) -> JoinedRows:
    """Each spelling is tried on the rows that are still unused."""
    matches = JoinedRows(np.full(len(fields), NO_ROW, np.int64), np.zeros(len(names), bool))
    for spelling in spellings:
        if spelling.guess and matches.used.any():
            break
        open_rows = np.flatnonzero(~matches.used)
        texts = spelling.of_rows if len(open_rows) == len(names) else spelling.of_rows.take(open_rows)
        found = _positions(spelling.of_samples, texts)
        samples = np.flatnonzero(found >= 0)
        rows = open_rows[found[samples]]
        if not spelling.shared:
            _require_one_image(fields, samples, rows, names, label)
        earlier = matches.row_of_sample[samples]
        matches.twins.append(np.stack([earlier, rows])[:, earlier >= 0])
        matches.row_of_sample[samples], matches.used[rows], matches.guess = rows, True, spelling.guess
        if len(samples) and not matches.used.all():  # a name's later rows were passed over
            rest = np.flatnonzero(~matches.used[open_rows])
            first = _positions(texts.take(rest), texts)
            pairs = open_rows[np.stack([first, rest])[:, first >= 0]]
            pairs = pairs[:, matches.used[pairs[0]]]
            matches.twins.append(pairs)
            matches.used[pairs[1]] = True
        if matches.used.all():
            break
    return matches


def require_agreement(twins: list[np.ndarray], names: Texts, column: str, values: pa.Array, label: str) -> None:
    """Refuse two rows that give one sample different values."""
    first, second = np.concatenate(twins, axis=1)
    one, other = values.take(first), values.take(second)
    if one.equals(other):
        return
    pair = next(pair for pair in range(len(one)) if not one[pair : pair + 1].equals(other[pair : pair + 1]))
    spelled = dict.fromkeys(repr(names[row].as_py())[:200] for row in (first[pair], second[pair]))
    raise UsageError(
        f"{label} has two rows for {' and '.join(spelled)}, with {column} {one[pair].as_py()!r:.60} and "
        f"{other[pair].as_py()!r:.60}. Keep one row for each image; several captions go in one list."
    )


def require_same_images(fields: Fields, matches: JoinedRows, join: Join, pair: Join, values: Texts, label: str) -> None:
    """Refuse a join by name that an identifier belies. `values` are those of the table's column in `pair`."""
    if pa.types.is_nested(fields.type_of(pair.on)):
        return
    ours, theirs = map(_comparable, (field_as_text(fields, pair.on), values))
    # Under another name, or as `id`, the column may hold something else altogether.
    if (pair.on == "id" or not pair.namesakes) and (_positions(theirs, ours) < 0).all():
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
    """One image at several resolutions is several samples, and they all take its row."""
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
    """Where each first occurs, or -1."""
    return pc.index_in(sought, among, skip_nulls=True).fill_null(NO_ROW).to_numpy()
