"""A cache's folder: the names of its files, the errors for a damaged or lost one, and the seal on its headers.

The marker, a tag and a snapshot's header are sealed: JSON with a format version and a checksum of every byte.
"""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from latentcache.errors import DamageError, LatentCacheError, MissingError, UsageError
from latentcache.hashing import digest
from latentcache.sizes import Bucket
from latentcache.storage import Storage

FORMAT = 3
MAX_BYTES = 16 << 20  # of a sealed file
_END = b'"\n}\n'
_SEAL_BYTES = 32 + len(_END)

MARKER = "latentcache.json"
TEXT_FOLDER, FEATURES_FOLDER, FIELDS_FOLDER = "text", "features", "fields"
LEASES_FOLDER = "writers"
SHARD_FOLDERS = ("shards", TEXT_FOLDER, FEATURES_FOLDER)

_UNIQUE = r"(?P<unique>[0-9a-f]{32})"
_STAGED = r"(?P<staged>\.[0-9a-f]{8}\.part)?"
_TAG = r"[A-Za-z][A-Za-z0-9._-]{0,99}"
_BUCKET = r"\d{1,5}x\d{1,5}(x\d{1,5})?"
SNAPSHOT = re.compile(r"snapshots/(?P<number>\d{6,9})\.json")
QUARANTINED_SNAPSHOT = re.compile(r"damaged/snapshots-(?P<number>\d{6,9})\.json\.aside")
TAG = re.compile(rf"tags/(?P<tag>{_TAG})\.json")
SHARD = re.compile(rf"(?P<folder>shards/{_BUCKET}|text|features)/{_UNIQUE}\.(?P<kind>tar|idx){_STAGED}")
FIELD_FILE = re.compile(rf"fields/(base/|keys/|added/)?{_UNIQUE}\.(json|parquet|blocks|removed){_STAGED}")
TABLE = re.compile(rf"tables/{_UNIQUE}\.(shards|skipped|partitions){_STAGED}")
LEASE = re.compile(rf"{LEASES_FOLDER}/{_UNIQUE}\.lease")
HISTORY_FILE = re.compile(r"history/(\d{6,9}\.outline|[0-9a-f]{32}\.keys)")
_SCAN_CACHE_FILE = re.compile(r"memo/[0-9a-f]{32}\.\w+")
_QUARANTINE_FILE = re.compile(r"damaged/[\w.-]+\.aside")
_SMALL_FILES = (
    *map(re.escape, (MARKER, "README.md", ".huggingface.yaml")),
    *(r"snapshots/\d+\.json", rf"tags/{_TAG}\.json", _SCAN_CACHE_FILE.pattern, LEASE.pattern, HISTORY_FILE.pattern),
)
STAGED_SMALL_FILE = re.compile(rf"({'|'.join(_SMALL_FILES)})\.[0-9a-f]{{8}}\.part")


def unique_name(generation: int) -> str:
    """Return a new file name. It begins with its generation: the newest snapshot's number when its run began."""
    return f"{generation:08x}{secrets.token_hex(12)}"


def generation_of(name: str) -> int:
    return int(name[:8], 16)


def match_older_file(name: str, newest: int) -> re.Match[str] | None:
    """Match the name of a shard, a table or a file of fields, if a run before the newest snapshot wrote it.

    A later file belongs to a run that is under way or was interrupted. So may this one, while that run has a lease.
    """
    match = SHARD.fullmatch(name) or FIELD_FILE.fullmatch(name) or TABLE.fullmatch(name)
    return match if match and generation_of(match["unique"]) < newest else None


def bucket_folder(width: int, height: int, frames: int = 1) -> str:
    return f"shards/{Bucket(width, height, frames).name}"


def snapshot_file(number: int) -> str:
    return f"snapshots/{number:06}.json"


def outline_file(number: int) -> str:
    return f"history/{number:06}.outline"


def keys_file(tar_hash: bytes) -> str:
    return f"history/{tar_hash.hex()}.keys"


def lease_file(generation: int) -> str:
    return f"{LEASES_FOLDER}/{unique_name(generation)}.lease"


def tag_file(tag: str) -> str:
    if not (isinstance(tag, str) and re.fullmatch(_TAG, tag)):
        raise UsageError(f"{tag!r} cannot be a tag. Begin with a letter, and use letters, digits, '.', '_' and '-'.")
    return f"tags/{tag}.json"


def is_generated(name: str) -> bool:
    """Tell whether only this tool would give a file this name. The marker, the card and tags do not count."""
    listed = (SNAPSHOT, SHARD, FIELD_FILE, TABLE)
    others = (LEASE, HISTORY_FILE, STAGED_SMALL_FILE, _SCAN_CACHE_FILE, _QUARANTINE_FILE)
    return any(pattern.fullmatch(name) for pattern in listed + others)


def quarantine_file(name: str) -> str:
    """Return the name of the small file that marks a tar, a table or a snapshot as known to be damaged."""
    return f"damaged/{name.replace('/', '-')}.aside"


def quarantine_files(storage: Storage) -> set[str]:
    """List the files that mark others as damaged."""
    return {entry.name for entry in storage.entries("damaged")} if storage.listable else set()


def quarantined_snapshots(storage: Storage) -> list[int]:
    """List the numbers of the snapshots that are marked as damaged."""
    return [int(match["number"]) for match in map(QUARANTINED_SNAPSHOT.fullmatch, quarantine_files(storage)) if match]


def is_cache(storage: Storage) -> bool:
    if storage.exists(MARKER):
        return True
    # The marker is only a convenience: a copy that lacks it is still a cache.
    folders = {"snapshots": SNAPSHOT, "tables": TABLE}
    return storage.listable and all(
        any(pattern.fullmatch(entry.name) for entry in storage.entries(folder)) for folder, pattern in folders.items()
    )


def require_cache(storage: Storage) -> None:
    if not is_cache(storage):
        raise LatentCacheError(
            f"{storage.root} is not a cache: it has no {MARKER}. Check the path, or make one with `latentcache encode`."
        )


def require_cache_or_empty(storage: Storage) -> None:
    """Refuse to write among files that are not ours."""
    if is_cache(storage):
        return
    foreign = next((e.name for e in storage.entries() if not STAGED_SMALL_FILE.fullmatch(e.name)), None)
    if foreign is not None and not storage.exists(MARKER):  # another writer may just have begun
        raise LatentCacheError(
            f"{storage.root} is not a cache, and holds other files such as {foreign!r}. Choose a new or empty folder."
        )


class DamagedFileError(DamageError):
    """A file is not as it was written."""


def damage(storage: Storage, name: str, cause: str) -> DamagedFileError:
    """Return the error for a damaged file of a cache."""
    remedy = "Run `latentcache verify --repair` on the cache, then encode again."
    return DamagedFileError(f"{storage.url(name)} is damaged: {cause}.", remedy)


@contextmanager
def explaining_removal(storage: Storage, number: int) -> Iterator[None]:
    """Report a damaged or missing file as the removal of its snapshot, if that is the cause."""
    try:
        yield
    except (DamageError, MissingError):
        require_not_removed(storage, number)
        raise


def require_not_removed(storage: Storage, number: int) -> None:
    """Raise if a snapshot is gone. Call this before reporting damage, since `gc` deletes the header first."""
    if not storage.exists(snapshot_file(number)):
        raise MissingError(
            f"Snapshot {number} of {storage.root} was removed while it was being read, probably by `latentcache gc`. "
            "Open the cache again; a stream goes on with refresh(), or from its state with new_snapshot='now'. "
            "To keep a snapshot from gc, tag it."
        ) from None


class NewerFormatError(LatentCacheError):
    """The cache was written by a later release."""


def seal(value: dict[str, Any], version: int = FORMAT) -> bytes:
    """Return a value as JSON that begins with its format version and ends with its checksum."""
    text = json.dumps({"format": version, **value, "checksum": "0" * 32}, indent=1) + "\n"
    return _with_checksum(text.encode())


def read_sealed(storage: Storage, name: str) -> dict[str, Any]:
    return unseal(storage, name, storage.read(name, 0, MAX_BYTES))


def unseal(storage: Storage, name: str, data: bytes) -> dict[str, Any]:
    """Parse the bytes of the file `name`. Raise if they are damaged, or of a newer format."""
    try:
        value = json.loads(data)
        version = int(value["format"])
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise damage(storage, name, "it is not a latentcache header") from None
    if version > FORMAT:
        raise NewerFormatError(
            f"{storage.url(name)} has format version {version}, which is newer than this release reads ({FORMAT}). "
            "Upgrade latentcache."
        )
    if data != _with_checksum(data):
        raise damage(storage, name, "its checksum differs")
    return value


def _with_checksum(data: bytes) -> bytes:
    """Replace the checksum at the end of a file by that of the bytes before it."""
    body = data[:-_SEAL_BYTES]
    return body + digest(body).hex().encode() + _END
