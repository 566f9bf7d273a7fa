"""Telling a snapshot that was removed while it was being read from one that is damaged."""

from collections.abc import Iterator
from contextlib import contextmanager

from latentcache.cache import layout
from latentcache.errors import DamageError, MissingError
from latentcache.storage import Storage


def require_not_removed(storage: Storage, number: int) -> None:
    """Call this before reporting damage. `gc` deletes a snapshot's header first, and its other files afterwards."""
    if not storage.exists(layout.snapshot_file(number)):
        raise MissingError(
            f"Snapshot {number} of {storage.root} was removed while it was being read, probably by `latentcache gc`. "
            "Open the cache again; a stream with new_snapshot='next_epoch' takes the saved state. "
            "To keep a snapshot from gc, tag it."
        ) from None


@contextmanager
def explaining_removal(storage: Storage, number: int) -> Iterator[None]:
    try:
        yield
    except (DamageError, MissingError):
        require_not_removed(storage, number)
        raise
