"""A snapshot's header: what one state of a cache holds."""

import re
import secrets
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from latentcache.cache import index, layout
from latentcache.cache.damage import damage
from latentcache.cache.index import Shard
from latentcache.cache.sealed import read_sealed, seal
from latentcache.cache.tables import TableFile
from latentcache.cache.text_identity import TextIdentity
from latentcache.hashing import digest_json
from latentcache.normalisation import Normalisation
from latentcache.storage import Storage

MAX_REPEATS = 1_000_000
_MAX_FOLD = 16
_LATEST_DATE = 1e11  # in seconds; `datetime` fails on much later ones
_NO_TABLE = TableFile("", 0, "")


@dataclass(frozen=True)
class Subset:
    """A named group of samples. `group` is the name without its resolution and validation suffixes."""

    name: str
    group: str
    repeats: int
    resolution: int
    validation: bool = False
    labels: tuple[str, ...] = ()  # if its source has had several: today's label, then the earlier ones

    @property
    def full_names(self) -> set[str]:
        """Its name, and those that it had before sources were added or left out."""
        return {group + self.name.removeprefix(self.group) for group in self._groups}

    @property
    def names(self) -> set[str]:
        """All that it answers to: its full names, with and without their suffixes."""
        return {*self.full_names, *self._groups, *(name.removesuffix("/validation") for name in self.full_names)}

    @property
    def _groups(self) -> list[str]:
        return [self.group, *(regrouped(self.group, self.labels[0], label) for label in self.labels[1:])]


def regrouped(group: str, label: str, new_label: str) -> str:
    """What a group of the source with this label is called under another label."""
    if label == new_label:
        return group
    is_whole_source = group == (label or "default")
    inner = "" if is_whole_source else group.removeprefix(f"{label}/" if label else "")
    return "/".join(filter(None, [new_label, inner])) or "default"


@dataclass(frozen=True)
class Text:
    """What a snapshot's companions hold."""

    recipe: dict[str, Any]
    empty: Shard  # one sample: the empty caption's embedding
    encoders: dict[str, Any] | None = None  # the rest of its identity; the first release kept none

    @property
    def identity(self) -> TextIdentity:
        return TextIdentity.from_json(self.recipe, self.encoders)


@dataclass(frozen=True)
class Snapshot:
    """One state of a cache. `publish` fills in the fields from `number` on."""

    model: str
    recipe: dict[str, Any]
    normalisation: Normalisation
    subsets: tuple[Subset, ...]
    options: dict[str, Any] = field(default_factory=dict)  # what a later run may leave out
    vae: dict[str, Any] = field(default_factory=dict)  # the VAE's full identity
    text: Text | None = None
    encoded_with: dict[str, str] = field(default_factory=dict)  # device and precision: a record, not identity
    lineage: str = field(default_factory=lambda: secrets.token_hex(16))  # shared by a cache's snapshots and its copies
    number: int = 0
    created: float = 0.0
    shards: TableFile = _NO_TABLE
    skipped: TableFile = _NO_TABLE
    checksum: str = field(default="", compare=False)

    @property
    def recipe_id(self) -> bytes:
        return digest_json(self.recipe)

    @property
    def has_lost_text(self) -> bool:
        """A repair leaves out all the embeddings if the empty caption's is damaged."""
        return self.text is None and bool(self.options.get("text_embeddings"))

    def to_bytes(self) -> bytes:
        header = asdict(self)
        del header["checksum"]
        # What the first release did not write is left out at its default, so that its headers keep their bytes.
        for subset in header["subsets"]:
            if not subset["labels"]:
                del subset["labels"]
        if self.text:
            if self.text.encoders is None:
                del header["text"]["encoders"]
            header["text"]["empty"]["hash"] = self.text.empty.hash.hex()
        return seal(header)


def read_snapshot(storage: Storage, number: int) -> Snapshot:
    name = layout.snapshot_file(number)
    header = read_sealed(storage, name)
    try:
        snapshot = _parse(header)
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise damage(storage, name, f"its header is not valid ({error})") from None
    if snapshot.number != number:
        raise damage(storage, name, f"it holds snapshot {snapshot.number}")
    return snapshot


def _parse(header: dict[str, Any]) -> Snapshot:
    """Build a snapshot from JSON that a stranger may have written."""
    normalisation = Normalisation.from_json(header["normalisation"])
    if not (1 <= normalisation.fold <= _MAX_FOLD and np.isfinite(normalisation.shift + normalisation.scale).all()):
        raise ValueError("normalisation")
    return Snapshot(
        model=str(header["model"]),
        recipe=dict(header["recipe"]),
        normalisation=normalisation,
        subsets=tuple(map(_parse_subset, header["subsets"])),
        options=dict(header["options"]),
        vae=dict(header["vae"]),
        text=_parse_text(header["text"]) if header["text"] else None,
        encoded_with=dict(header["encoded_with"]),
        lineage=str(header["lineage"]),
        number=int(header["number"]),
        created=min(max(0.0, float(header["created"])), _LATEST_DATE),
        shards=_parse_table(header["shards"]),
        skipped=_parse_table(header["skipped"]),
        checksum=header["checksum"],
    )


def _parse_subset(value: dict[str, Any]) -> Subset:
    repeats = int(value["repeats"])
    if not 1 <= repeats <= MAX_REPEATS:
        raise ValueError("repeats")
    name, group, labels = str(value["name"]), str(value["group"]), value.get("labels", ())
    return Subset(name, group, repeats, int(value["resolution"]), bool(value["validation"]), tuple(map(str, labels)))


def _parse_table(value: dict[str, Any]) -> TableFile:
    if not (layout.TABLE.fullmatch(value["name"]) and re.fullmatch("[0-9a-f]{32}", value["hash"])):
        raise ValueError("table name")
    return TableFile(value["name"], max(0, int(value["rows"])), value["hash"])


def _parse_text(value: dict[str, Any]) -> Text:
    empty = value["empty"]
    shard = Shard(layout.TEXT_FOLDER, empty["name"], 1, 1, int(empty["size"]), bytes.fromhex(empty["hash"]))
    if not (layout.SHARD.fullmatch(shard.tar) and 0 < shard.size <= index.MAX_SAMPLE_BYTES):
        raise ValueError("the empty caption's shard")
    identity = TextIdentity.from_json(dict(value["recipe"]), value.get("encoders"))
    return Text(identity.recipe, shard, value.get("encoders"))
