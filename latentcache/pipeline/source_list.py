"""A run's sources, matched with those that the cache remembers, and the checks on its remembered folders."""

import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import asdict
from itertools import product
from typing import Any
from urllib.parse import urlsplit

from latentcache.cache import Snapshot
from latentcache.cache.publishable import is_stand_in
from latentcache.errors import LatentCacheError, UsageError
from latentcache.options import Options, absolute
from latentcache.sources import Source
from latentcache.sources.open import Naming, carry_over, name_locations, name_sources
from latentcache.storage import Location, is_remote, needs_plug_in

log = logging.getLogger(__name__)


class SourceList:
    """Gives each source the names that it had in the previous snapshot, so that its samples keep their keys."""

    def __init__(self, sources: Sequence[Location | Source], previous: Snapshot | None) -> None:
        fresh = name_sources(sources)
        self.locations = [type(each).__name__ if isinstance(each, Source) else absolute(each) for each in sources]
        earlier = self._earlier_namings(previous, fresh) if previous else []
        self.namings, vanished = carry_over(earlier, fresh)
        self.vanished = [naming.location if "/" in naming.location else naming.name for naming in vanished]

    def to_json(self) -> dict[str, Any]:
        return {"sources": self.locations, "source_names": list(map(asdict, self.namings))}

    def refuse_unnamed_hosts(self, options: Options, given: Collection[str]) -> None:
        """Refuse remembered masks or pairs on a host that this run does not name. `given` are this run's flags.

        An untrusted cache must not choose a host for ssh:// and its like to log in to.
        """
        named_hosts = {urlsplit(location)[:2] for location in self.locations if is_remote(location)}
        for name in ("masks", "pairs"):
            folder = getattr(options, name)
            if is_stand_in(folder):
                raise LatentCacheError(f"This copy does not say where its {name} are. Give them with --{name}.")
            if folder and name not in given and needs_plug_in(folder) and urlsplit(folder)[:2] not in named_hosts:
                raise LatentCacheError(
                    f"The cache's {name} are at {folder}. To read them, give that address as --{name}."
                )

    def check_moved_folders(self, before: Sequence[str], options: Options, given: Collection[str]) -> None:
        """Refuse the remembered folder of masks or pairs if a source has moved and taken a copy of it along."""
        gone = [old for old in before if old not in self.locations]
        added = [new for new in self.locations if new not in before]
        if not (gone and added):
            return
        for role, folder in options.conditioning_folders.items():
            if f"{role}s" in given:
                continue
            for old, new in product(gone, added):
                if moved := _moved_copy(folder, old, new):
                    raise UsageError(
                        f"The source has moved, and its {role}s may be those in {moved} or, as before, in {folder}. "
                        f"Give the right folder as --{role}s."
                    )
            log.warning(f"The source has moved, but its {role}s are still read from {folder}. --{role}s changes that.")

    def _earlier_namings(self, snapshot: Snapshot, fresh: list[Naming]) -> list[Naming]:
        if (names := snapshot.options.source_names) is not None:
            return [Naming(**name) for name in names]
        # The first release recorded only where its sources were. Their labels follow from that, except a Source's own.
        locations = snapshot.options.sources
        if not locations or locations == self.locations:
            return fresh
        try:
            namings = name_locations(locations)
        except UsageError:
            return []
        if len(namings) == 1:
            return namings
        groups = [f"{subset.group}/" for subset in snapshot.subsets]
        return [
            naming
            for naming in namings
            if naming.location not in self.locations
            or any(group.startswith(f"{naming.key_label}/") for group in groups)
        ]


def _moved_copy(folder: str, old_source: str, new_source: str) -> str | None:
    """Return the counterpart of a folder that was inside the old source or next to it, if the new source has one."""
    for old, new in ((old_source, new_source), (os.path.dirname(old_source), os.path.dirname(new_source))):
        moved = new + folder.removeprefix(old)
        if old != new and folder.startswith(old + os.sep) and os.path.isdir(moved):
            return moved
    return None
