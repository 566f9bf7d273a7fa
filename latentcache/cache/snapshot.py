"""A snapshot's header: what one state of a cache holds."""

import json
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec
import numpy as np

from latentcache.cache import index, layout, legacy
from latentcache.cache.column import CAPTION, FEATURE, MAX_COLUMNS, Column
from latentcache.cache.fields.manifest import CheckedFile, FieldsFile
from latentcache.cache.layout import FORMAT, MAX_BYTES, damage, seal, unseal
from latentcache.cache.sample import CONDITIONS, JSON_ERRORS, LATENT, LOGVAR, MASKS, PAIR, PAIR_LOGVAR
from latentcache.cache.stored_options import StoredOptions
from latentcache.cache.tables import MAX_FRAMES, TableFile
from latentcache.hashing import digest_json
from latentcache.normalisation import Normalisation
from latentcache.storage import Storage

MAX_REPEATS = 1_000_000
KINDS = (LATENT, LOGVAR, PAIR, PAIR_LOGVAR, *MASKS, *CONDITIONS)
_HASH = re.compile("[0-9a-f]{32}")
_MAX_FOLD = 16
_LATEST_DATE = 1e11  # in seconds; `datetime` fails on much later ones
_NO_TABLE = TableFile("", 0, "")
_HEADER_KEYS = (
    *("number", "created", "lineage", "model", "recipe", "normalisation", "tensors", "buckets", "subsets"),
    *("shards", "skipped", "columns", "fields", "options", "vae", "encoded_with"),
)


@dataclass(frozen=True)
class Subset:
    """A named group of samples. `group` is the name without its resolution and validation suffixes."""

    name: str
    group: str
    repeats: Annotated[int, msgspec.Meta(ge=1, le=MAX_REPEATS)]
    resolution: int
    validation: bool = False
    labels: tuple[str, ...] = ()  # if its source has had several: today's label, then the earlier ones
    source: str = field(default="", compare=False)  # its source's label, or its name if it is the only one

    @property
    def full_names(self) -> set[str]:
        """The subset's name, and those that it had before sources were added or left out."""
        return {group + self.name.removeprefix(self.group) for group in self._groups}

    @property
    def names(self) -> set[str]:
        """Every name that selects this subset: its full names, with and without their suffixes."""
        return {*self.full_names, *self._groups, *(name.removesuffix("/validation") for name in self.full_names)}

    @property
    def _groups(self) -> list[str]:
        return [self.group, *(regrouped(self.group, self.labels[0], label) for label in self.labels[1:])]


@dataclass(frozen=True)
class Snapshot:
    """One state of a cache. `publish` fills in the fields from `columns` on."""

    model: str
    recipe: dict[str, Any]
    normalisation: Normalisation
    subsets: tuple[Subset, ...]
    options: StoredOptions = field(default_factory=StoredOptions)  # what a later run may leave out
    vae: dict[str, Any] = field(default_factory=dict)  # the VAE's full identity
    encoded_with: dict[str, str] = field(default_factory=dict)  # device and precision: a record, not identity
    lineage: str = field(default_factory=lambda: secrets.token_hex(16))  # shared by a cache's snapshots and its copies
    kinds: tuple[str, ...] = ()  # of the tensors that each variant of a sample has
    variants: int = 0
    # The VAE's stride in time; 0 unless this is a cache of clips.
    frame_factor: Annotated[int, msgspec.Meta(ge=0, le=MAX_FRAMES)] = 0
    fields: FieldsFile | None = None
    removed: CheckedFile | None = None  # the list of samples that stay out
    partitions: TableFile | None = None
    columns: tuple[Column, ...] = ()
    buckets: dict[str, int] = field(default_factory=dict, compare=False)  # for other readers; `Cache.buckets` is ours
    number: int = 0
    created: float = 0.0
    shards: TableFile = _NO_TABLE
    skipped: TableFile = _NO_TABLE
    # Of the file that it was read from. `replace` forgets these.
    format: int = field(default=FORMAT, init=False, compare=False)
    checksum: str = field(default="", init=False, compare=False)
    _stored: bytes = field(default=b"", init=False, compare=False, repr=False)

    @property
    def recipe_id(self) -> bytes:
        return digest_json(self.recipe)

    @property
    def tables(self) -> list[TableFile]:
        return list(filter(None, (self.shards, self.skipped, self.partitions)))

    @property
    def classes(self) -> list[str]:
        """The names that `--labels folders` numbered, in the order of their labels."""
        return self.options.classes

    @property
    def tensors(self) -> dict[str, Any]:
        """What each sample holds, as JSON."""
        time = {"frame_factor": self.frame_factor} if self.frame_factor else {}
        return {"kinds": list(self.kinds), "variants": self.variants} | time

    @property
    def vae_normalisation(self) -> Normalisation:
        """The normalisation that its VAE states. `latentcache normalise` may have set another."""
        with suppress(KeyError, msgspec.ValidationError):
            return msgspec.convert(self.vae["normalisation"], Normalisation)
        return self.normalisation

    @property
    def has_set_normalisation(self) -> bool:
        return self.normalisation != self.vae_normalisation

    def has_vae_of(self, other: "Snapshot") -> bool:
        """Tell whether both are for one model, and have the latents of one VAE."""
        parts = ("vae_weights", "vae_config", "channels", "factor")
        return self.model == other.model and all(self.recipe.get(part) == other.recipe.get(part) for part in parts)

    def normalised_like(self, earlier: "Snapshot") -> "Snapshot":
        """Return this header with a normalisation that was set for its VAE in `earlier`, unless it has one too."""
        keeps = earlier.has_set_normalisation and self.has_vae_of(earlier) and not self.has_set_normalisation
        return replace(self, normalisation=earlier.normalisation) if keeps else self

    def column(self, name: str, of: str = CAPTION) -> Column | None:
        """Return the feature of this name, or the embeddings of this name and of that field."""
        found = (each for each in self.columns if each.name == name and (each.kind == FEATURE or each.of == of))
        return next(found, None)

    def to_bytes(self) -> bytes:
        """Return its header. One that was read keeps its bytes, so a copy has the same format and checksum."""
        if self._stored:
            return self._stored
        header = {key: getattr(self, key) for key in _HEADER_KEYS if key != "options"}
        header |= {"partitions": self.partitions} if self.partitions else {}
        header["columns"] = [column.to_json() for column in self.columns]
        header |= {"removed": self.removed} if self.removed else {}
        # A caller's name or number may be of a subclass, such as numpy's, which only the standard encoder takes.
        header = msgspec.to_builtins(header, enc_hook=lambda value: json.loads(json.dumps(value)))
        return seal(header | {"options": self.options.to_json()})


def regrouped(group: str, label: str, new_label: str) -> str:
    """Return what a group of the source with this label is called under another label."""
    if label == new_label:
        return group
    is_whole_source = group == (label or "default")
    inner = "" if is_whole_source else group.removeprefix(f"{label}/" if label else "")
    return "/".join(filter(None, [new_label, inner])) or "default"


def read_snapshot(storage: Storage, number: int) -> Snapshot:
    """Read and check a snapshot's header, of any format."""
    name = layout.snapshot_file(number)
    data = storage.read(name, 0, MAX_BYTES)
    header = unseal(storage, name, data)
    try:
        version = int(header["format"])
        snapshot = _parse(legacy.upgraded_header(header))
        checksum = header.get("copy_of", header["checksum"])  # a copy without paths answers to its original's
        if not _HASH.fullmatch(checksum):
            raise ValueError("copy_of")
    except JSON_ERRORS as error:
        raise damage(storage, name, f"its header is not valid ({error})") from None
    if snapshot.number != number:
        raise damage(storage, name, f"it holds snapshot {snapshot.number}")
    vars(snapshot).update(format=version, checksum=checksum, _stored=data)
    return snapshot


def check_columns(columns: tuple[Column, ...]) -> None:
    """Raise `ValueError` unless one snapshot can list all these columns."""
    if len(columns) > MAX_COLUMNS:
        raise ValueError(f"a cache has at most {MAX_COLUMNS} columns")
    if len({(column.name, column.of) for column in columns}) < len(columns):
        raise ValueError("a column is listed twice")
    if len({(column.name, column.kind) for column in columns}) > len({column.name for column in columns}):
        raise ValueError("a feature and text embeddings share a name")


def _parse(header: dict[str, Any]) -> Snapshot:
    """Build a snapshot from untrusted JSON. Raise one of `JSON_ERRORS` if it is not valid."""
    values = header["tensors"] | {key: header[key] for key in _HEADER_KEYS if key != "options"}
    values["removed"] = header.get("removed")
    values["partitions"] = header.get("partitions")
    values["created"] = min(max(0.0, header["created"]), _LATEST_DATE)
    values["columns"] = list(map(Column.from_json, header["columns"]))
    values["options"] = StoredOptions(header["options"])
    snapshot = msgspec.convert(values, Snapshot)

    normalisation, kinds = snapshot.normalisation, snapshot.kinds
    if not (1 <= normalisation.fold <= _MAX_FOLD and np.isfinite(normalisation.shift + normalisation.scale).all()):
        raise ValueError("normalisation")
    if not (LATENT in kinds and set(kinds) <= set(KINDS) and 0 < len(kinds) * snapshot.variants <= index.MAX_TENSORS):
        raise ValueError("tensors")
    for table in snapshot.tables:
        if not (layout.TABLE.fullmatch(table.name) and _HASH.fullmatch(table.hash) and table.rows >= 0):
            raise ValueError("a table's name, hash or rows")
    check_columns(snapshot.columns)
    return snapshot
