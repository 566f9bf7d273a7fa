"""Finds the files that a cache's samples were made from."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from latentcache import limits
from latentcache.cache.maintenance.publishable import is_stand_in
from latentcache.errors import BadInputError, LatentCacheError
from latentcache.hashing import digest_blocks
from latentcache.phrases import plain
from latentcache.sources import Item, Source, SourceOptions, open_sources
from latentcache.storage import Location, needs_plug_in
from latentcache.storage.inputs import File, blocks

log = logging.getLogger(__name__)


class Original(NamedTuple):
    """Only the very bytes that were encoded count as a sample's source."""

    name: str
    content: str  # the hash of those bytes


class Originals:
    """A wrong location is an error if it is `given`, and only a warning if the cache `remembered` it."""

    def __init__(self, remembered: Sequence[str], given: Sequence[Location] | None, options: SourceOptions) -> None:
        self._options = replace(options, masks=None, pairs=None)
        self._places: Sequence[Source | str] = open_sources(given, self._options) if given else remembered

    def read(self, originals: Collection[Original]) -> Iterator[tuple[Original, File | None]]:
        """Each of them once, with its file if a source still has it."""
        unread = set(originals)
        if not unread:
            return
        for item in self._items({original.name for original in unread}):
            try:
                found = Original(item.name, digest_blocks(blocks(item.image, limits.VIDEO_BYTES)).hex())
            except BadInputError:
                continue
            if found in unread:
                unread.remove(found)
                yield found, item.image
            if not unread:
                return
        yield from ((original, None) for original in unread)

    def _items(self, names: set[str]) -> Iterator[Item]:
        for place in self._places:
            if isinstance(place, str) and needs_plug_in(place):
                # A stranger's cache must not choose a host for ssh:// and its like to log in to.
                log.warning(f"The source images are at {plain(place)}. To show them, pass that address as --source.")
                continue
            if isinstance(place, str) and is_stand_in(place):
                log.warning("This copy does not say where its source images are. To show them, pass --source.")
                continue
            try:
                source = place if isinstance(place, Source) else open_sources([place], self._options)[0]
                yield from _find(source, names)
            except LatentCacheError as error:
                log.warning(f"The source images cannot be shown. {error} If they have moved, pass --source.")


def _find(source: Source, names: set[str]) -> Iterator[Item]:
    """A file is a unit of its own name, which finds it without reading the others. An archive must be searched."""
    left = set(names)
    for by_name in (True, False):
        for unit in source.units():
            if (unit.name in names) == by_name:
                for item in source.read(unit, left):
                    if item.name in left:
                        left.remove(item.name)
                        yield item
            if not left:
                return
