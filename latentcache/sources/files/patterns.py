"""Shell-style patterns, matched against a tree so that they mean the same on a disk and in an object store."""

import fnmatch
import glob
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice

from braceexpand import braceexpand

from latentcache import limits
from latentcache.errors import BadInputError, MissingError, UsageError
from latentcache.sources.files.names import join, normal
from latentcache.sources.files.trees import FolderListing, Tree

_MOST_NAMES = 2_000_000
_MAGIC = re.compile(r"[*?\[{]")


def is_pattern(text: str) -> bool:
    return _MAGIC.search(text) is not None


def expand_braces(pattern: str) -> list[str]:
    try:
        patterns = list(islice(braceexpand(pattern, escape=False), _MOST_NAMES + 1))
    except ValueError:  # unbalanced, so the braces are part of a name
        return [pattern]
    if len(patterns) > _MOST_NAMES:
        raise UsageError(f"{pattern} stands for more than {_MOST_NAMES:,} names. Use * instead.")
    return patterns


def matches(tree: Tree, patterns: list[str]) -> list[str]:
    """The files and folders that match. Every pattern must match something, or a shard could go missing unseen."""
    unlisted: set[str] = set()

    @cache
    def listing(folder: str) -> tuple[FolderListing, dict[str, str]]:
        try:
            found = tree.listing(folder)
        except BadInputError:
            found = FolderListing([], [])
            unlisted.add(folder)
        return found, {normal(name): name for name in found.files + found.folders}

    def match(folder: str, parts: list[str]) -> Iterator[str]:
        if not parts:
            yield folder
        elif parts[0] == "**":
            yield from match(folder, parts[1:] or ["*"])
            for name in sorted(listing(folder)[0].folders):
                if folder.count("/") < limits.FOLDER_DEPTH and tree.enters(join(folder, name), links):
                    yield from match(join(folder, name), parts)
        else:
            names, part = listing(folder)[1], normal(parts[0])
            above, _, last = folder.rpartition("/")
            if folder and folder in unlisted and last in listing(above)[0].folders:
                yield folder  # the walk says why it cannot be read
            found = [part] if part in names else fnmatch.filter(names, part) if glob.has_magic(part) else []
            for name in found:
                yield from match(join(folder, names[name]), parts[1:])

    paths = []
    for pattern in patterns:
        links: set[str] = set()
        found = list(match("", [part for part in pattern.split("/") if part]))
        if not found:
            verb = "matches nothing" if glob.has_magic(pattern) else "does not exist"
            raise MissingError(f"The source {tree.url(pattern)} {verb}.")
        paths += found
    return paths
