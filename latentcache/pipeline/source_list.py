"""A run's sources, under the names that the cache knows them by."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from itertools import product
from typing import Any
from urllib.parse import urlsplit

from latentcache.cache import Cache, Snapshot, legacy
from latentcache.cache.stand_ins import is_stand_in
from latentcache.cache.writing import conflict
from latentcache.errors import LatentCacheError, UsageError
from latentcache.options import MODULE, Options, absolute
from latentcache.pipeline.inputs import Inputs, StoredInputs, source_name
from latentcache.sources import CompletedSource, Source, SourceOptions, open_sources
from latentcache.sources.appending import open_appended, sort_into_sources
from latentcache.sources.names import container_of, is_table, join
from latentcache.sources.open import Naming, carry_over, name_locations, name_sources, root_of
from latentcache.sources.subsets import TRAIN, held_out_paths
from latentcache.storage import Location, is_remote, needs_plug_in

log = logging.getLogger(__name__)


class StartAgainError(LatentCacheError):
    """What another writer has published would have made this run plan otherwise."""

    @classmethod
    def because(cls, cache: Cache, cause: str) -> "StartAgainError":
        first, _, remedy = str(conflict(cache.storage, cause)).partition(f"{cause}. ")
        return cls(f"{first}{cause}.", remedy)


class SourceList:
    """A run's sources. Each gets the names that it had in the previous snapshot, so its samples keep their keys."""

    def __init__(
        self, sources: Sequence[Location | Source], previous: Cache | None, options: SourceOptions, append: bool
    ) -> None:
        self._given, self._previous, self._options, self._append = sources, previous, options, append
        self.vanished: list[str] = []
        self._stored: StoredInputs | None = None
        if append:
            self._parts = sort_into_sources(sources, _all_namings(previous), options)
            sources, self.namings = [part.location for part in self._parts], [part.naming for part in self._parts]
        self.locations = [type(each).__name__ if isinstance(each, Source) else absolute(each) for each in sources]
        if not append:
            fresh = name_sources(sources)
            earlier = _earlier_namings(previous.snapshot, self.locations, fresh) if previous else []
            self.namings, vanished = carry_over(earlier, fresh)
            self.vanished = [naming.location if "/" in naming.location else naming.name for naming in vanished]
        labels = [naming.key_label for naming in self.on(previous)]
        self.shares_keys = any(labels.count(naming.key_label) > 1 for naming in self.namings)  # as merged ones may

    def open(self) -> list[CompletedSource]:
        if not self._append:
            return open_sources(self._given, self._options, self.namings)
        neighbours = self.stored_in(self._previous).paths if self._previous else lambda _: ()
        return open_appended(self._parts, _all_namings(self._previous), self._options, neighbours)

    def stored_in(self, base: Cache) -> StoredInputs:
        if self._stored is None or self._stored.cache is not base:
            self._stored = StoredInputs(base, self.on(base))
        return self._stored

    def refuse_late_training_split(self, stored: StoredInputs, given: Mapping[Naming, set[str]]) -> None:
        """Stop an append whose training split shows that samples which the cache trains on are a held-out one.

        `given` has the archives and the folders of this run.
        """
        folders = {part.naming for part in self._parts if part.is_folder or container_of(part.naming.location)}
        new = {join(root_of(naming.location), inner) for naming in folders for inner in given.get(naming, ())}
        if not (self._options.splits and any(TRAIN in path.lower() for path in new)):
            return
        old = {
            join(root_of(naming.location), inner): (naming, inner)
            for naming in _all_namings(stored.cache)
            if not is_table(naming.location) or container_of(naming.location)
            for inner in stored.paths(naming)
        }
        for path in sorted(held_out_paths([*old, *new]).keys() - held_out_paths(old).keys() - new):
            inputs, (naming, inner) = Inputs(), old[path]
            inputs.archives[naming].add(inner)
            if not stored.is_split[list(stored.find(inputs))].all():
                raise LatentCacheError(
                    f"The cache trains on {path}, which came with no training split beside it, and this run brings "
                    "one. Append the two together, which holds it out. Or give --no-splits to train on both."
                )

    def on(self, base: Cache | None) -> list[Naming]:
        """Return the sources of the snapshot that this run publishes on top of `base`."""
        if base is self._previous and not self._append:
            return self.namings
        earlier = _all_namings(base)
        if base and base is not self._previous and self._append:
            again = sort_into_sources(self._given, earlier, self._options)
            if [(part.location, part.naming) for part in again] != [(p.location, p.naming) for p in self._parts]:
                raise StartAgainError.because(base, "its sources give this one's samples other keys")
        known = set(map(source_name, earlier))
        return [*earlier, *(naming for naming in self.namings if source_name(naming) not in known)]

    def to_json(self) -> dict[str, Any]:
        return {"sources": self.locations, "source_names": list(map(asdict, self.namings))}

    def to_json_on(self, base: Cache | None) -> dict[str, Any]:
        """Return the stored options that name the sources after an append."""
        namings = self.on(base)
        stored = base.snapshot.options.sources[: len(namings)] if base else []
        locations = [*stored, *(naming.location for naming in namings[len(stored) :])]
        return {"sources": locations, "source_names": list(map(asdict, namings))}

    def refuse_unnamed_hosts(self, options: Options, given: Collection[str]) -> None:
        """Refuse remembered masks or pairs on a host that this run does not name. `given` are this run's flags.

        An untrusted cache must not choose a host for ssh:// and its like to log in to.
        """
        named_hosts = {urlsplit(location)[:2] for location in self.locations if is_remote(location)}
        references = [("references", folder) for folder in options.references or ()]
        for name, folder in [("masks", options.masks), ("pairs", options.pairs), *references]:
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
        if self._append or not (gone and added):
            return
        references = [("reference", folder) for folder in options.reference_folders]
        for role, folder in [*options.conditioning_folders.items(), *references]:
            if f"{role}s" in given:
                continue
            for old, new in product(gone, added):
                if moved := _moved_copy(folder, old, new):
                    raise UsageError(
                        f"The source has moved, and its {role}s may be those in {moved} or, as before, in {folder}. "
                        f"Give the right folder as --{role}s."
                    )
            log.warning(f"The source has moved, but its {role}s are still read from {folder}. --{role}s changes that.")


def _earlier_namings(snapshot: Snapshot, locations: list[str], fresh: list[Naming]) -> list[Naming]:
    if (names := snapshot.options.source_names) is not None:
        return [Naming(**name) for name in names]
    groups = [subset.group for subset in snapshot.subsets]
    return legacy.source_namings(snapshot.options.sources, groups, locations, fresh, name_locations)


def _all_namings(cache: Cache | None) -> list[Naming]:
    """Return every source of a snapshot. Of one that `publish` wrote, only its subsets tell."""
    if cache is None:
        return []
    namings = _earlier_namings(cache.snapshot, [], [])
    known, subsets = set(map(source_name, namings)), cache.snapshot.subsets
    others = {subset.source: subset.labels for subset in subsets if subset.source not in known}
    is_alone = len(others) == 1 and not namings
    return namings + [
        Naming(MODULE, name, "" if is_alone else name, labels or ("" if is_alone else name,))
        for name, labels in others.items()
    ]


def _moved_copy(folder: str, old_source: str, new_source: str) -> str | None:
    """Return the counterpart of a folder that was inside the old source or next to it, if the new source has one."""
    for old, new in ((old_source, new_source), (os.path.dirname(old_source), os.path.dirname(new_source))):
        moved = new + folder.removeprefix(old)
        if old != new and folder.startswith(old + os.sep) and os.path.isdir(moved):
            return moved
    return None
