"""Which source of a cache each location of an `encode --append` belongs to.

A sample's key depends on its source's label and its name there. So the files of one folder are one source, however
many runs bring them and however each run spells them.
"""

import fnmatch
import os
import posixpath
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from latentcache.errors import UsageError
from latentcache.redaction import without_secrets
from latentcache.sources.base import Source
from latentcache.sources.complete import CompletedSource
from latentcache.sources.names import container_of, join, printable
from latentcache.sources.open import Naming, folder_and_patterns, full_location, name_sources, open_sources, root_of
from latentcache.sources.options import SourceOptions
from latentcache.sources.trees import expand_braces
from latentcache.storage import Location


@dataclass
class AppendedSource:
    """What a run is given of one source."""

    location: str | Source  # what is opened
    naming: Naming
    patterns: list[str] | None = None  # in that folder; None for all of it
    is_folder: bool = False


def sort_into_sources(
    given: Sequence[Location | Source], earlier: Sequence[Naming], options: SourceOptions
) -> list[AppendedSource]:
    """Match locations with the `earlier` sources of a cache, and name the others."""
    by_naming: dict[Naming, AppendedSource] = {}
    fresh = name_sources(given)
    parts = [_part(each, naming, earlier, options) for each, naming in zip(given, fresh, strict=True)]
    known = list(earlier)
    is_alone = not earlier and len({part.location if part.is_folder else id(part) for part in parts}) == 1
    for part in parts:
        if part.naming not in earlier:
            same = [each for each in known[len(earlier) :] if part.is_folder and _is_folder_of(each, part.location)]
            part.naming = same[0] if same else _labelled(part.naming, known, is_alone)
            known += [] if same else [part.naming]
        if part.is_folder:
            _refuse_overlap(part, [each for each in earlier if each != part.naming])
        first = by_naming.setdefault(part.naming, part)
        if first is not part:
            first.patterns = first.patterns and part.patterns and first.patterns + part.patterns
    return list(by_naming.values())


def open_appended(
    parts: Sequence[AppendedSource],
    earlier: Sequence[Naming],
    options: SourceOptions,
    archives_of: Callable[[Naming], Collection[str]],
) -> list[CompletedSource]:
    """Open the given parts. What the cache holds already counts as their neighbours, in telling the splits."""
    locations, namings = [part.location for part in parts], [part.naming for part in parts]
    sources = open_sources(locations, options, namings, beside=[naming.location for naming in earlier])
    for source, part in zip(sources, parts, strict=True):
        if part.is_folder:
            source.narrow(part.patterns, archives_of(part.naming))
    return sources


def _part(given: Location | Source, fresh: Naming, earlier: Sequence[Naming], options: SourceOptions) -> AppendedSource:
    """Return what one location stands for: all or some of an earlier source, or of a new one without its label."""
    same = next((each for each in earlier if (each.location, each.name) == (fresh.location, fresh.name)), None)
    if isinstance(given, Source):
        return AppendedSource(given, same or fresh)
    location = full_location(given)
    found = folder_and_patterns(location, options)
    if found is None or (same and found[1] == [posixpath.basename(location)]):  # a file that is a source of its own
        return AppendedSource(location, same or fresh)
    folder, patterns = found
    above, below = folder, ""
    while True:
        inner = [join(below, each) for each in patterns or [""]] if below else patterns
        if namings := [same] if same else [each for each in earlier if _is_folder_of(each, above)]:
            fitting = (each for each in namings if inner and _overlap(_patterns_of(each), inner))
            return AppendedSource(above, next(fitting, namings[0]), inner, is_folder=True)
        above, slash, name = above.rpartition("/")
        below = join(name, below)
        if not slash:
            break
    lone_files = (each.location for each in earlier if container_of(each.location) and "/" not in each.name)
    if patterns == [posixpath.basename(location)] and _shown(folder) in map(posixpath.dirname, lone_files):
        return AppendedSource(location, fresh)  # as its neighbours are, which a shell gave one by one
    if patterns is None or location.removeprefix(f"{folder}/").startswith("*"):
        return AppendedSource(folder, fresh, patterns, is_folder=True)
    [of_folder] = name_sources([folder])  # other runs are likely to bring the rest of it
    return AppendedSource(folder, of_folder, patterns, is_folder=True)


def _is_folder_of(naming: Naming, folder: str | Source) -> bool:
    if isinstance(folder, Source):
        return False
    if naming.location.startswith("<") or "/" not in naming.location:  # a copy keeps only its sources' names
        return naming.name.partition("/")[0] == printable(posixpath.basename(folder))
    return root_of(naming.location) == _shown(folder)


def _patterns_of(naming: Naming) -> list[str]:
    """Return what a source takes of its folder; "" for everything."""
    return expand_braces(naming.location.removeprefix(root_of(naming.location)).lstrip("/")) or [""]


def _overlap(ones: Sequence[str], others: Sequence[str]) -> bool:
    """Tell whether two lists of patterns may take the same file. A pattern takes all that is below a folder."""

    def meet(one: str, other: str) -> bool:
        pairs = zip(one.split("/"), other.split("/"), strict=False)
        return not one or all(fnmatch.fnmatchcase(a, b) or fnmatch.fnmatchcase(b, a) for a, b in pairs)

    return any(meet(one, other) for one in ones for other in others)


def _shown(location: str) -> str:
    return without_secrets(location).replace(os.sep, "/")


def _labelled(naming: Naming, others: Sequence[Naming], is_alone: bool) -> Naming:
    """Give a new source the shortest end of its location that no other goes by. The others keep their labels."""
    taken = {name for other in others for name in (other.key_label, other.name, *other.labels)}
    above = printable(naming.location).removesuffix(naming.name).split("/")[:-1]
    label = "" if is_alone else naming.name
    while label in taken:
        label = f"{above.pop()}/{label}" if any(above) else f"{label}+"
    return Naming(naming.location, naming.name, label, (label,))


def _refuse_overlap(part: AppendedSource, others: Sequence[Naming]) -> None:
    """Refuse what includes another source of the cache, whose samples would come again under other keys."""
    folder = _shown(str(part.location))
    for naming in others:
        root = root_of(naming.location)
        theirs = [join(root.removeprefix(folder).lstrip("/"), each) for each in _patterns_of(naming)]
        is_same_source = root == folder and naming.key_label == part.naming.key_label
        if f"{root}/".startswith(f"{folder}/") and not is_same_source and _overlap(theirs, part.patterns or ["*"]):
            raise UsageError(
                f"{printable(part.naming.location)} includes {printable(naming.location)}, which is a source of the "
                "cache already. Give --append that source on its own, and the new folders or files beside it."
            )
