"""The ways in which a table may name a sample."""

import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from latentcache.cache.fields.store import Fields
from latentcache.sources.files.names import split_extension
from latentcache.sources.files.patterns import is_pattern

Texts: TypeAlias = pa.ChunkedArray


class Spelling(NamedTuple):
    """A row names the samples whose text equals its own."""

    of_rows: Texts
    of_samples: Texts
    guess: str | None = None  # what was compared, if it is tried only when nothing else has matched a row
    shared: bool = False  # whether a name is meant to stand for several images


def spellings(fields: Fields, on: str, names: Texts, sources: Texts | None) -> Iterator[Spelling]:
    """From the surest to the least sure. `sources` is the table's column of that name, if it has one."""
    own = fields.table([on])[on]
    labels = sorted({subset.source for subset in fields.snapshot.subsets})
    if sources is not None and not pc.any(pc.is_in(sources, pa.array(labels))).as_py():
        sources = None

    def within_sources(of_rows: Texts, of_samples: Texts, guess: str | None = None) -> Spelling:
        if sources is None:
            return Spelling(of_rows, of_samples, guess)
        return Spelling(_joined(sources, of_rows), _joined(fields.table(["source"])["source"], of_samples), guess)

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
    # A path from further up, on this machine or another, passes through the source's folder.
    folders = "|".join(map(_literal, labels))
    for above in ("(?:.*?/)??", "(?:.*/)?"):  # up to the first folder of that name, and up to the last
        yield Spelling(_replace(names, f"^{above}((?:{folders})/.*)$", r"\1"), labelled)
    if folders := "|".join(map(_literal, _folders_of_files(fields))):
        yield within_sources(_replace(names, f"^(?:{folders})/", ""), own)
    yield within_sources(names, _stem(own), "paths without their extensions")
    yield within_sources(names, _file_name(own), "file names")
    yield within_sources(names, _stem(_file_name(own)), "file names without their extensions")
    yield within_sources(pc.utf8_lower(names), pc.utf8_lower(own), "paths in lower case")


def _folders_of_files(fields: Fields) -> set[str]:
    """Where the paths begin of those sources that are a file or a pattern."""
    places, folders = fields.snapshot.options.get("sources"), set()
    for place in map(str, places if isinstance(places, list) else ()):
        folder, _, name = place.replace("\\", "/").rpartition("/")
        while is_pattern(folder):
            folder = folder.rpartition("/")[0]
        if folder and (split_extension(name)[1] or is_pattern(place)):
            folders.add(folder)
    return folders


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
