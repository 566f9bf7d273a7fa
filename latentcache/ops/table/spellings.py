"""The ways in which a table may name a sample."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from latentcache.cache.fields.metadata import text_array
from latentcache.cache.fields.store import Fields
from latentcache.errors import UsageError
from latentcache.ops.table.reading import redacted_texts
from latentcache.redaction import is_outside, public_name
from latentcache.sources.matching import endings
from latentcache.sources.names import normal, split_extension
from latentcache.sources.trees import is_pattern

Texts: TypeAlias = pa.ChunkedArray


class Spelling(NamedTuple):
    """A row names the samples whose text equals its own."""

    of_rows: Texts
    of_samples: Texts
    guess: str | None = None  # what was compared, if it is tried only when nothing else has matched a row
    shared: bool = False  # whether a name is meant to stand for several images


def spellings(fields: Fields, on: str, names: Texts, sources: Texts | None) -> Iterator[Spelling]:
    """From the surest to the least sure. `sources` is the table's column of that name, if it has one."""
    own, labels = field_as_text(fields, on), _labels(fields)
    if sources is not None and not pc.any(pc.is_in(sources, pa.array(labels))).as_py():
        sources = None

    def within_sources(of_rows: Texts, of_samples: Texts, guess: str | None = None) -> Spelling:
        if sources is None:
            return Spelling(of_rows, of_samples, guess)
        return Spelling(_joined(sources, of_rows), _joined(fields.table(["source"])["source"], of_samples), guess)

    if on not in ("path", "key", "id"):
        if pa.types.is_integer(fields.type_of(on)):  # pandas writes 3.0 once a column has a gap
            names = _replace(names, r"\.0+$", "")
        # Each download numbers its images from 0. Any other value, such as a label, may be that of many.
        shared = on not in ("source_key", "source_id")
        yield within_sources(pc.if_else(pc.equal(names, ""), None, names), own)._replace(shared=shared)
        return
    if on != "path":
        yield Spelling(pc.utf8_lower(names), own, shared=True)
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
        yield Spelling(pc.if_else(pc.is_in(folders, ours), below, None), labelled)
    if folders := "|".join(map(_literal, _folders_of_files(fields))):
        yield within_sources(_replace(names, f"^(?:{folders})/", ""), own)
    for folder in sorted(_folders_of_files(fields)):
        yield within_sources(_as_named_from(folder, names), own)
    yield within_sources(names, _stem(own), "paths without their extensions")
    yield within_sources(names, _file_name(own), "file names")
    yield within_sources(names, _stem(_file_name(own)), "file names without their extensions")
    yield within_sources(pc.utf8_lower(names), pc.utf8_lower(own), "paths in lower case")


def field_as_text(fields: Fields, name: str) -> Texts:
    try:
        return redacted_texts(fields.table([name])[name].cast(pa.string()))  # 0.1 stored them whole
    except pa.ArrowException:
        raise UsageError(
            f"The field {name!r} holds {fields.type_of(name)}. Join --on one of text or numbers."
        ) from None


def below_root(paths: Texts, root: str | os.PathLike[str]) -> Texts:
    """Take this folder off the paths that begin with it."""
    folder = _tidy(text_array([os.fspath(root)]))[0].as_py().rstrip("/")
    return _replace(_tidy(paths), f"^{_literal(folder)}/", "")


def foreign_folder(fields: Fields, paths: Texts) -> str | None:
    """Return a folder that is named like a source and has files named like its images, but lies elsewhere."""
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
    return [normal(place).replace("\\", "/").rstrip("/") for place in fields.snapshot.options.sources]


def _folders_of_files(fields: Fields) -> set[str]:
    """Where the paths begin of those sources that are a file or a pattern."""
    folders = set()
    for place in _locations(fields):
        folder, _, name = place.rpartition("/")
        while is_pattern(folder):
            folder = folder.rpartition("/")[0]
        if folder and (split_extension(name)[1] or is_pattern(place)):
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
    """`re.escape` escapes white space, which Arrow's patterns do not allow."""
    return re.sub(r"[\\.^$|?*+()\[\]{}]", r"\\\g<0>", text)
