"""A snapshot's partitions: which archives were encoded together, and which shards hold their samples.

The record only spares work. A shard that no partition lists may hold anything, and so is looked into.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from latentcache.cache import tables
from latentcache.cache.layout import damage
from latentcache.cache.tables import MAX_TABLE_BYTES, TableFile
from latentcache.errors import MissingError
from latentcache.hashing import ID, digest
from latentcache.storage import Storage

_NAMES = re.compile("[0-9a-f]*")


@dataclass
class InputCounts:
    """What a run's summary says of some inputs."""

    scanned: int = 0
    missing_captions: int = 0
    left_out: int = 0
    warnings: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Partition:
    """Some archives, and the shards that hold their samples and no others."""

    # Each one's source, its name there, and a hash of its fingerprint and of the settings. With "" it is read again.
    archives: list[tuple[str, str, str]]
    shards: str  # their names, end to end
    counts: InputCounts

    def __post_init__(self) -> None:
        if len(self.shards) % (2 * ID.itemsize) or not _NAMES.fullmatch(self.shards):
            raise ValueError("its shards")

    @property
    def shard_names(self) -> np.ndarray:
        return np.frombuffer(bytes.fromhex(self.shards), ID)


def write_partitions(storage: Storage, generation: int, partitions: Sequence[Partition]) -> TableFile | None:
    if not partitions:
        return None
    return tables.write_table(storage, generation, "partitions", msgspec.json.encode(partitions), len(partitions))


def read_partitions(storage: Storage, file: TableFile | None) -> list[Partition]:
    if file is None:
        return []
    try:
        data = storage.read(file.name, 0, MAX_TABLE_BYTES)
    except MissingError:
        raise damage(storage, file.name, "it is missing") from None
    if digest(data).hex() != file.hash:
        raise damage(storage, file.name, "its checksum differs")
    try:
        return msgspec.json.decode(data, type=list[Partition])
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise damage(storage, file.name, "it is not a list of partitions") from None
