"""The manifest of a snapshot's fields: its pages, their files, and the fields' names and types.

It needs no pyarrow, and it trusts nothing that it reads.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Annotated, Any, NamedTuple, Self

import msgspec
import numpy as np

from latentcache.cache import layout, legacy
from latentcache.cache.column import ALTERNATIVES, is_field_name
from latentcache.cache.layout import damage
from latentcache.cache.sample import JSON_ERRORS
from latentcache.errors import MissingError
from latentcache.hashing import digest
from latentcache.storage import Storage

BASE_COLUMNS = ("key", "id", "source", "path", "subset", "width", "height", "frames", "caption")
LABELS = ("label", "class_name", "cls", "is_reg", ALTERNATIVES)  # these come first, and are always published
# What a clip's own JSON says is kept like its source's metadata, under these names, and has these columns.
CLIP_FIELDS = {"clip:frame_start": "frame_start", "clip:fps": "fps", "clip:cuts": "cuts"}
MAX_ADDED = 1024
MAX_METADATA = 256  # of a source's names, the commonest so many become fields
MAX_FILE_BYTES = 4 << 30
REVISION = 2  # of the rules by which a page chooses its metadata and their types; the second added CLIP_FIELDS

PLACEHOLDER = "placeholder"  # the type of values that are all such as `n/a`: gaps among numbers, and otherwise text
TEXTS = "list<string>"
NUMBER_TYPES = {"int64", "double"}

# What an added value was joined on. FROM_SOURCE marks a copy of the source's metadata of the same name.
BY_PATH, BY_ID, BY_KEY, FROM_SOURCE = range(4)

_METADATA_TYPE = re.compile(r"(?P<list>list<)?(null|bool|int64|double|string)(?(list)>)")
_NARROW_TYPE = re.compile(r"null|bool|u?int\d+|float|double")
_NOT_OLD = b',"old_checksums":"","old_blocks":null'  # in a string, its quotes would be escaped
_MOST_GROUPS = 16  # of one table's fields; each file repeats the keys

_Positive = Annotated[int, msgspec.Meta(ge=1)]
_Join = Annotated[int, msgspec.Meta(ge=BY_PATH, le=FROM_SOURCE)]


@dataclass(frozen=True)
class CheckedFile:
    """A file of fields, with its size and hash."""

    name: str
    size: int
    hash: str

    def __post_init__(self) -> None:
        is_named = layout.FIELD_FILE.fullmatch(self.name) and re.fullmatch("[0-9a-f]{32}", self.hash)
        if not (is_named and 0 < self.size <= MAX_FILE_BYTES):
            raise ValueError("a file of fields")

    @classmethod
    def write(cls, storage: Storage, generation: int, pattern: str, data: bytes) -> Self:
        """Write a new file. `pattern` is its name within the fields' folder, with `{}` for the unique part."""
        name = f"{layout.FIELDS_FOLDER}/{pattern.format(layout.unique_name(generation))}"
        file = cls(name, len(data), digest(data).hex())
        storage.write(name, data)
        return file

    def read(self, storage: Storage) -> bytes:
        data = self.read_unchecked(storage, 0, self.size)
        if digest(data).hex() != self.hash:
            raise damage(storage, self.name, "its checksum differs")
        return data

    def read_unchecked(self, storage: Storage, start: int, stop: int) -> bytes:
        if not 0 <= start <= stop <= self.size:
            raise damage(storage, self.name, "it points outside itself")
        try:
            return storage.read(self.name, start, stop)
        except MissingError:
            raise damage(storage, self.name, "it is missing") from None


@dataclass(frozen=True)
class FieldsFile(CheckedFile):
    """What a snapshot's header says: the manifest, and which fields would be lost with it."""

    added: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(map(is_field_name, self.added)):
            raise ValueError("a field's name")


class FieldFacts(NamedTuple):
    type: str
    lacking: int  # rows without a value


@dataclass(frozen=True)
class Part:
    """One parquet file of a page: its base columns with the source's metadata, its sorted keys, or added fields."""

    file: CheckedFile
    footer_size: int  # with the checksums before it
    footer_checksum: str
    group_rows: _Positive  # in each row group but the last
    fields: dict[str, FieldFacts] = field(default_factory=dict)  # besides the base columns; metadata by its own names
    schema: str = ""  # of added fields: Arrow's message, in base64
    joins: dict[str, list[_Join]] = field(default_factory=dict)  # of added fields: those that their values have
    placeholders: tuple[str, ...] = ()  # the metadata that holds nothing here but words such as `n/a`
    revision: int = 0  # of the rules that gave the metadata its types
    # Only `legacy.upgraded_manifest` gives these.
    old_checksums: str = ""  # of the column chunks
    old_blocks: CheckedFile | None = None


@dataclass(frozen=True)
class Page:
    """The rows of some shards, or without shards those of absent samples."""

    shards: list[int]  # positions in the shard table, in the order of the page's rows
    rows: _Positive
    base: Part
    keys: Part | None = None
    added: tuple[Part, ...] = ()  # every page has the same groups of fields

    @property
    def files(self) -> list[CheckedFile]:
        parts = filter(None, (self.base, self.keys, *self.added))
        return [file for part in parts for file in (part.file, part.old_blocks) if file]

    @property
    def is_old(self) -> bool:
        """Whether an earlier format wrote it, so that no new manifest may list it."""
        return self.base.old_blocks is not None


@dataclass(frozen=True)
class Manifest:
    pages: list[Page]
    absent: list[Page]  # the added values of samples that the snapshot lacks

    def __post_init__(self) -> None:
        groups = [list(part.fields) for page in self.all_pages[:1] for part in page.added]
        names = [name.lower() for group in (BASE_COLUMNS, *groups) for name in group]
        if len(set(names)) < len(names) or len(names) > len(BASE_COLUMNS) + MAX_ADDED:
            raise ValueError("the names of its fields")
        if any(page.shards for page in self.absent):
            raise ValueError("absent samples with a shard")
        for page in self.all_pages:
            if [list(part.fields) for part in page.added] != groups:
                raise ValueError("a page's groups")
            if not all(is_field_name(name) for part in (page.base, *page.added) for name in part.fields):
                raise ValueError("a field's name")
            if not all(_METADATA_TYPE.fullmatch(facts.type) for facts in page.base.fields.values()):
                raise ValueError("a field's type")
            if not (page.is_old or all(part.joins.get(name) for part in page.added for name in part.fields)):
                raise ValueError("a field's joins")

    @property
    def all_pages(self) -> list[Page]:
        return self.pages + self.absent


def write_manifest(storage: Storage, generation: int, manifest: Manifest, shards: np.ndarray) -> FieldsFile:
    assert not any(page.is_old for page in manifest.pages)
    record = {"shards": _fingerprint(shards), "pages": manifest.pages, "absent": manifest.absent}
    data = msgspec.json.encode(record, enc_hook=str).replace(_NOT_OLD, b"")  # a name may be numpy's text
    file = CheckedFile.write(storage, generation, "{}.json", data)
    added = tuple(name for page in manifest.all_pages[:1] for part in page.added for name in part.fields)
    return FieldsFile(file.name, file.size, file.hash, added)


def read_manifest(storage: Storage, file: CheckedFile, shards: np.ndarray | None) -> Manifest:
    """Read a manifest of any format, and check that it describes these shards, if they are known."""
    data = file.read(storage)
    try:
        record = legacy.upgraded_manifest(msgspec.json.decode(data))
        manifest = msgspec.convert(record, Manifest)
        if shards is not None:
            _check_shards(manifest.pages, record["shards"], shards)
    except JSON_ERRORS as error:
        raise damage(storage, file.name, f"it is not a manifest of fields ({error!s:.80})") from None
    return manifest


def _check_shards(pages: list[Page], fingerprint: str, shards: np.ndarray) -> None:
    if fingerprint != _fingerprint(shards):
        raise ValueError("it describes other shards")
    lengths = np.array([len(page.shards) for page in pages], np.int64)
    positions = np.fromiter(chain.from_iterable(page.shards for page in pages), np.int64, lengths.sum())
    if not (lengths.all() and np.array_equal(np.sort(positions), np.arange(len(shards)))):
        raise ValueError("its pages do not hold each shard once")
    ends = np.cumsum(shards["count"][positions], dtype=np.int64)[np.cumsum(lengths) - 1]
    if np.diff(ends, prepend=0).tolist() != [page.rows for page in pages]:
        raise ValueError("a page's rows")


def _fingerprint(shards: np.ndarray) -> str:
    return digest(shards["name"].tobytes()).hex()


def split_by_width(types: Mapping[str, str]) -> list[list[str]]:
    """Divide fields among files, in their order, so that a filter on a number need not fetch the text beside it."""
    groups: list[list[str]] = []
    for name, kind in types.items():
        if groups and _NARROW_TYPE.fullmatch(kind) and _NARROW_TYPE.fullmatch(types[groups[-1][-1]]):
            groups[-1].append(name)
        else:
            groups.append([name])
    return groups if len(groups) <= _MOST_GROUPS else [list(types)]


# What a source's metadata is called in the table, and which type it has there.


class SourceField(NamedTuple):
    name: str  # in the source
    type: str
    lacking: int


def source_fields(pages: Sequence[Page]) -> dict[str, SourceField]:
    """Return the metadata that these pages hold, by its names in the table."""
    types, present, placeholders = defaultdict(set), Counter[str](), Counter[str]()
    for page in pages:
        for name, facts in page.base.fields.items():
            is_placeholder = name in page.base.placeholders
            types[name].add(PLACEHOLDER if is_placeholder else facts.type)
            present[name] += page.rows - facts.lacking
            placeholders[name] += is_placeholder * (page.rows - facts.lacking)
    rows = sum(page.rows for page in pages)
    fields = {}
    for name, column in sorted(column_names(commonest(present)).items()):
        kind = common_type(types[name])
        fields[column] = SourceField(name, kind, rows - present[name] + (kind in NUMBER_TYPES) * placeholders[name])
    return fields


def commonest(counts: Mapping[str, int]) -> list[str]:
    """Choose the names that become fields."""
    first = {*LABELS, *CLIP_FIELDS}
    return sorted(sorted(counts, key=lambda name: (name not in first, -counts[name], name))[:MAX_METADATA])


def is_outdated(page: Page, has_clips: bool) -> bool:
    """Tell whether today's rules may give a page other fields: earlier ones left more as text, or cut some short."""
    fields = page.base.fields.values()
    if has_clips and page.shards:
        return page.base.revision < REVISION
    return not page.base.revision and (len(fields) == MAX_METADATA or any(f.type == "string" for f in fields))


def may_omit(page: Page, names: Iterable[str]) -> bool:
    """Tell whether a page's samples may have one of these names, for which it had no room."""
    return len(page.base.fields) == MAX_METADATA and not page.base.fields.keys() >= set(names)


def with_clip_fields(metadata: dict[str, Any], start: float, fps: float, cuts: int | None) -> dict[str, Any]:
    """Return a sample's metadata as its page holds it. A still, whose `fps` is 0, gains nothing."""
    return (metadata or {}) | dict(zip(CLIP_FIELDS, (int(start), fps, cuts), strict=True)) if fps else metadata


def column_names(names: Iterable[str]) -> dict[str, str]:
    """Name a column for each of a source's names. SQL ignores case, so no two may differ in that alone."""
    names = set(names)
    columns = {name: column for name, column in CLIP_FIELDS.items() if name in names}
    reserved = {*BASE_COLUMNS, *columns.values()}
    taken = set(reserved)
    for name in sorted(names - columns.keys(), key=lambda name: (name.lower() in reserved, not name.islower(), name)):
        column = f"source_{name}" if name.lower() in reserved else name
        while column.lower() in taken:
            column += "_"
        taken.add(column.lower())
        columns[name] = column
    return columns


def common_type(types: Iterable[str]) -> str:
    """Return the type that holds values of all these. Text holds anything, as JSON."""
    kinds = set(types) - {"null"}
    if TEXTS in kinds and kinds <= {TEXTS, "list<null>", "string", PLACEHOLDER}:
        return TEXTS
    if PLACEHOLDER in kinds:
        others = common_type(kinds - {PLACEHOLDER})
        return others if others in NUMBER_TYPES else "string"
    if kinds and all(kind.startswith("list<") for kind in kinds):
        kinds = kinds - {"list<null>"} or kinds
    if kinds in (NUMBER_TYPES, {"list<int64>", "list<double>"}):
        return min(kinds)
    return "string" if len(kinds) > 1 else next(iter(kinds), "null")
