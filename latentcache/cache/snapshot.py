"""Snapshots: the headers that say what a cache holds, their numbers and their tags."""

import re
import secrets
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from latentcache.cache import index, layout, tables
from latentcache.cache.index import Shard
from latentcache.cache.sealed import MAX_BYTES, NewerFormatError, damage, read_sealed, seal
from latentcache.cache.tables import Skip, TableFile
from latentcache.cache.text_identity import TextIdentity
from latentcache.errors import DamageError, LatentCacheError, MissingError
from latentcache.hashing import digest_json
from latentcache.normalisation import Normalisation
from latentcache.storage import Storage

MAX_REPEATS = 1_000_000
_MOST_SNAPSHOTS = 100_000_000  # a higher hint is nobody's count of runs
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
    inner = "" if group == (label or "default") else group.removeprefix(f"{label}/" if label else "")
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
        header["subsets"] = [{key: value for key, value in s.items() if value != ()} for s in header["subsets"]]
        if self.text:
            header["text"] = {key: value for key, value in header["text"].items() if value is not None}
            header["text"]["empty"]["hash"] = self.text.empty.hash.hex()
        return seal(header)


def snapshot_numbers(storage: Storage) -> list[int]:
    """The numbers that have a file, in order, including those of snapshots that were set aside."""
    if not storage.listable:
        number = int(read_sealed(storage, layout.MARKER).get("latest", 0))
        while storage.exists(layout.snapshot_file(number + 1)) and number < 1e9:
            number += 1
        return [number] if number else []
    matches = (layout.SNAPSHOT.fullmatch(entry.name) for entry in storage.entries("snapshots"))
    return sorted(int(match["number"]) for match in matches if match)


def current_generation(storage: Storage) -> int:
    """The highest number ever used. It outlives its snapshot's file in the marker, in a tag or in a repair's note."""
    known = [_marked_number(storage), *snapshot_numbers(storage), *layout.snapshots_aside(storage)]
    for tag in tag_names(storage):
        with suppress(DamageError, NewerFormatError):
            known.append(read_tag(storage, tag) or 0)
    return max(number for number in known if number < _MOST_SNAPSHOTS)


def lost_number(storage: Storage) -> int | None:
    """The number of the newest snapshot, if its file has gone and no repair has accepted that."""
    marked = _marked_number(storage)  # before the listing, as a writer creates the file first
    if not storage.listable or marked <= max(snapshot_numbers(storage), default=0):
        return None
    return None if marked in layout.snapshots_aside(storage) else marked


def describe_loss(storage: Storage, number: int) -> str:
    return (
        f"The newest snapshot, {storage.url(layout.snapshot_file(number))}, is missing. "
        "Restore the file, or run `latentcache encode` again."
    )


def _marked_number(storage: Storage) -> int:
    with suppress(MissingError, DamageError, NewerFormatError):
        number = read_sealed(storage, layout.MARKER).get("latest")
        if isinstance(number, int) and 0 < number < _MOST_SNAPSHOTS:
            return number
    return 0


def usable_numbers(storage: Storage) -> list[int]:
    asides = layout.asides(storage)
    return [n for n in snapshot_numbers(storage) if layout.aside_file(layout.snapshot_file(n)) not in asides]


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


def claim(storage: Storage) -> None:
    """Mark a new or empty folder as a cache."""
    layout.require_cache_or_empty(storage)
    if not storage.exists(layout.MARKER):
        mark_latest(storage, current_generation(storage))


def mark_latest(storage: Storage, number: int) -> None:
    """Leave a hint for readers that cannot list."""
    storage.write(layout.MARKER, seal({"latest": number}))


def publish(storage: Storage, generation: int, draft: Snapshot, shards: np.ndarray, skips: list[Skip]) -> Snapshot:
    """Commit a snapshot whose shards are durable, unless another writer has published since `generation`."""
    snapshot = replace(
        draft,
        number=generation + 1,
        created=round(time.time(), 3),
        shards=tables.write_table(storage, generation, "shards", tables.shards_bytes(shards), len(shards)),
        skipped=tables.write_table(storage, generation, "skipped", tables.skipped_bytes(skips), len(skips)),
    )
    commit(storage, generation, snapshot.number, snapshot.to_bytes())
    return snapshot


def commit(storage: Storage, generation: int, number: int, header: bytes) -> None:
    if len(header) > MAX_BYTES:
        raise LatentCacheError(f"The snapshot of {storage.root} would be too large to read. Give fewer sources.")
    require_generation(storage, generation)  # this catches a winner whose number gc has freed since
    if not storage.create(layout.snapshot_file(number), header):
        raise _overtaken(storage)
    with suppress(LatentCacheError):  # the snapshot stands without the hint
        mark_latest(storage, number)


def require_generation(storage: Storage, generation: int) -> None:
    if current_generation(storage) != generation:
        raise _overtaken(storage)


def _overtaken(storage: Storage) -> LatentCacheError:
    return LatentCacheError(
        f"Another writer published a snapshot of {storage.root} while this one ran, so this one published nothing. "
        "The cache is whole and the work is kept: run the same command again."
    )


def read_tag(storage: Storage, tag: str) -> int | None:
    name = layout.tag_file(tag)
    try:
        number = read_sealed(storage, name).get("snapshot")
    except MissingError:
        return None
    except DamageError:
        number = None
    if not isinstance(number, int):
        raise DamageError(f"The tag {storage.url(name)} is damaged. Restore the file, or delete it.")
    return number


def tag_names(storage: Storage) -> list[str]:
    entries = storage.entries("tags") if storage.listable else ()
    return sorted(match["tag"] for entry in entries if (match := layout.TAG.fullmatch(entry.name)))


def read_tags(storage: Storage) -> dict[str, int]:
    return {tag: number for tag in tag_names(storage) if (number := read_tag(storage, tag)) is not None}


def write_tag(storage: Storage, tag: str, number: int) -> None:
    storage.write(layout.tag_file(tag), seal({"snapshot": number}))


def refuse_newer_format(storage: Storage) -> None:
    """A later release's marker means that it may have written files whose rules we do not know."""
    with suppress(MissingError, DamageError):
        read_sealed(storage, layout.MARKER)


def _parse(header: dict[str, Any]) -> Snapshot:
    """Build a snapshot from JSON that a stranger may have written."""
    normalisation = Normalisation.from_json(header["normalisation"])
    if not (1 <= normalisation.fold <= 16 and np.isfinite(normalisation.shift + normalisation.scale).all()):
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
        created=min(max(0.0, float(header["created"])), 1e11),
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
