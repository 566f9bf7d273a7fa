"""The sequence of a cache's snapshots: their numbers and their tags."""

from contextlib import suppress

from latentcache.cache import layout, legacy
from latentcache.cache.layout import NewerFormatError, read_sealed, seal
from latentcache.errors import DamageError, MissingError
from latentcache.storage import Storage

_MOST_SNAPSHOTS = 100_000_000  # a higher hint is nobody's count of runs


def snapshot_numbers(storage: Storage) -> list[int]:
    """List the numbers that have a file, in order, including those of quarantined snapshots."""
    if not storage.listable:
        number = int(read_sealed(storage, layout.MARKER).get("latest", 0))
        while storage.exists(layout.snapshot_file(number + 1)) and number < 1e9:
            number += 1
        return [number] if number else []
    matches = (layout.SNAPSHOT.fullmatch(entry.name) for entry in storage.entries("snapshots"))
    return sorted(int(match["number"]) for match in matches if match)


def usable_numbers(storage: Storage) -> list[int]:
    """List the numbers of the snapshots that are not quarantined, in order."""
    quarantined = layout.quarantine_files(storage)
    return [n for n in snapshot_numbers(storage) if layout.quarantine_file(layout.snapshot_file(n)) not in quarantined]


def current_generation(storage: Storage) -> int:
    """Return the highest number ever used. It outlives its file in the marker, a tag or a quarantine file."""
    known = [_marked_number(storage), *snapshot_numbers(storage), *layout.quarantined_snapshots(storage)]
    for tag in tag_names(storage):
        with suppress(DamageError, NewerFormatError):
            known.append(read_tag(storage, tag) or 0)
    return max(number for number in known if number < _MOST_SNAPSHOTS)


def lost_number(storage: Storage) -> int | None:
    """Return the number of the newest snapshot, if its file has gone and no repair has accepted that."""
    marked = _marked_number(storage)  # before the listing, as a writer creates the file first
    if not storage.listable or marked <= max(snapshot_numbers(storage), default=0):
        return None
    return None if marked in layout.quarantined_snapshots(storage) else marked


def describe_loss(storage: Storage, number: int) -> str:
    return (
        f"The newest snapshot, {storage.url(layout.snapshot_file(number))}, is missing. "
        "Restore the file, or run `latentcache encode` again."
    )


def _marked_number(storage: Storage) -> int:
    """Return the newest number according to the marker, or 0."""
    with suppress(MissingError, DamageError, NewerFormatError):
        number = read_sealed(storage, layout.MARKER).get("latest")
        if isinstance(number, int) and 0 < number < _MOST_SNAPSHOTS:
            return number
    return 0


def tag_names(storage: Storage) -> list[str]:
    entries = storage.entries("tags") if storage.listable else ()
    matches = (layout.TAG.fullmatch(entry.name) for entry in entries)
    return sorted(match["tag"] for match in matches if match)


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


def read_tags(storage: Storage) -> dict[str, int]:
    numbers = {tag: read_tag(storage, tag) for tag in tag_names(storage)}
    return {tag: number for tag, number in numbers.items() if number is not None}


def write_tag(storage: Storage, tag: str, number: int) -> None:
    storage.write(layout.tag_file(tag), seal({"snapshot": number}, legacy.OLDEST_FORMAT))
