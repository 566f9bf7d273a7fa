"""Keep the paths of the machine that made a cache out of its copies, and find them again on that machine.

Each location, which is a full path or an address, gives way to a stand-in such as `<my-vae#3fa9c1d2e4b5a6c7>`. What it
stands for is noted outside the cache, under its token of 16 digits.
"""

import copy
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from hashlib import sha256
from typing import Any, NamedTuple, Self, TypeVar

from latentcache.cache import layout, legacy, tables
from latentcache.cache.cache import Cache
from latentcache.cache.layout import seal
from latentcache.cache.snapshot import Snapshot
from latentcache.cache.stored_options import StoredOptions
from latentcache.errors import LatentCacheError
from latentcache.hashing import digest
from latentcache.storage import user_cache

_START = r"(?:[A-Za-z][\w+.-]*://|[A-Za-z]:[/\\]|~?/|\\\\)"
_LOCATION = re.compile(_START)
_QUOTED_FOLDER = re.compile(rf"""(?<=['"]){_START}[^'"]*[/\\]""")  # these two match a location up to its last part
_BARE_FOLDER = re.compile(rf"""(?<![^\s(=]){_START}(?:[^\s'"]*[/\\])""")
_STAND_IN = re.compile(r"<(?P<name>.*)#(?P<token>[0-9a-f]{16})>", re.DOTALL)
_USERS_TEXT = ("default_caption", "caption_column", "image_column", "where")  # options that hold no location
_SOURCES, _FOLDERS = ("sources", "source_names"), ("masks", "pairs", "references")
_NOTES = "places"  # the folder in the user's cache
_LONGEST_NOTE = 32 << 10

_Options = TypeVar("_Options", bound=Mapping[str, Any])  # a snapshot's as JSON, or a column's


def is_location(text: str) -> bool:
    """Tell whether this is a full path or an address. A repository's name is neither."""
    return bool(_LOCATION.match(text))


def is_stand_in(value: object) -> bool:
    return isinstance(value, str) and bool(_STAND_IN.fullmatch(value))


def concealed_files(cache: Cache) -> tuple[bytes, dict[str, bytes]]:
    """Return a snapshot's header without locations, and its skip list by name if that had to change too.

    The header keeps its format, and answers to the original's checksum. The way back is noted.
    """
    snapshot = cache.snapshot
    header = json.loads(snapshot.to_bytes())
    stand_ins = _stand_ins(_locations_in(snapshot), snapshot.lineage)
    for holder in legacy.holders_of_options(header):
        holder["options"] = _map_options(holder["options"], lambda text, _: stand_ins.get(text, text))

    changed_tables = {}
    skips = list(cache.skipped())
    concealed = [_concealed_skip(skip, stand_ins) for skip in skips]
    if concealed != skips:
        data = tables.skipped_bytes(concealed, snapshot.format)
        checksum, generation = digest(data).hex(), layout.generation_of(snapshot.skipped.name.removeprefix("tables/"))
        file = tables.TableFile(f"tables/{generation:08x}{checksum[:24]}.skipped", len(skips), checksum)
        header["skipped"], changed_tables = asdict(file), {file.name: data}
    if not (stand_ins or changed_tables):
        return snapshot.to_bytes(), {}
    for location in stand_ins:
        _note(snapshot.lineage, location)
    del header["checksum"]
    return seal(header | {"copy_of": snapshot.checksum}, snapshot.format), changed_tables


def anonymous(options: _Options, lineage: str) -> _Options:
    """Replace each location in some options by a stand-in that keeps no part of it, and note the way back."""

    def conceal(text: str, option: str) -> str:
        if match := _STAND_IN.fullmatch(text):
            return f"<{option}#{match['token']}>"
        if not is_location(text):
            return text
        _note(lineage, text)
        return f"<{option}#{_token(lineage, text)}>"

    return _map_options(options, conceal)


def revealed(cache: Cache, unknown: str) -> Cache:
    """Return the cache with its locations back, as far as this machine has noted them.

    Otherwise a source goes by its name, a folder keeps its stand-in, and a model's location is `unknown`.
    """

    def reveal(text: str, option: str) -> str:
        match = _STAND_IN.fullmatch(text)
        if not match:
            return text
        if location := _noted(match["token"]):
            return location
        if option in _SOURCES:
            return match["name"]
        return text if option in _FOLDERS else unknown

    options = StoredOptions(_map_options(cache.snapshot.options.to_json(), reveal))
    column_tables = {
        replace(column, options=_map_options(column.options, reveal)): table
        for column, table in cache.column_tables.items()
    }
    known = copy.copy(cache)
    known.snapshot, known.column_tables = copy.copy(cache.snapshot), column_tables
    vars(known.snapshot).update(options=options, columns=tuple(column_tables))  # `replace` would forget its format
    return known


class NameShortener(NamedTuple):
    """Cuts a sample's name to that of its file, if it holds a location or leads upwards."""

    pattern: str

    @classmethod
    def of(cls, cache: Cache) -> Self:
        inner_paths = legacy.paths_inside_names(_locations_in(revealed(cache, "").snapshot))
        return cls("|".join([rf"^{_START}|://|(?:^|/)\.\./", *inner_paths]))

    def __call__(self, name: str) -> str:
        return _last_parts(name) if re.search(self.pattern, name) else name


def _locations_in(snapshot: Snapshot) -> set[str]:
    found: list[str] = []
    for options in (snapshot.options.to_json(), *(column.options for column in snapshot.columns)):
        _map_options(options, lambda text, _: found.append(text))
    return set(filter(is_location, found))


def _map_options(options: _Options, change: Callable[[str, str], object]) -> _Options:
    """Put each string, at any depth, through `change` along with the name of its option."""

    def visit(value: Any, option: str) -> Any:
        if isinstance(value, dict):
            return {name: part if name in _USERS_TEXT else visit(part, option or name) for name, part in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(visit(part, option) for part in value)
        return change(value, option) if isinstance(value, str) else value

    return visit(options, "")


def _stand_ins(locations: set[str], lineage: str) -> dict[str, str]:
    """Return each location's stand-in. It keeps the last part, or two if another location ends in the same."""
    distinct = {location.replace("\\", "/") for location in locations}  # Windows has both spellings
    uses_of_name = Counter(map(_last_parts, distinct))
    stand_ins = {}
    for location in locations:
        name = _last_parts(location, 2 if uses_of_name[_last_parts(location)] > 1 else 1)
        stand_ins[location] = f"<{name}#{_token(lineage, location)}>"
    return stand_ins


def _last_parts(location: str, count: int = 1) -> str:
    if "://" in location:  # a password, or the signature in a query
        location = re.sub(r"(?<=://)[^/]*@|\?.*", "", location)
    return "/".join(re.split(r"[/\\]+", location.rstrip("/\\"))[-count:]).lstrip("/")


def _concealed_skip(skip: tables.Skip, known: Iterable[str]) -> tables.Skip:
    """Cut each location in a skip to its last part. The reason may quote another library's message."""
    reason = skip.reason
    if "/" in reason or "\\" in reason:
        for location in sorted(known, key=len, reverse=True):  # these first, as they may hold spaces
            if location.strip("/\\"):
                with_either_slash = r"[/\\]".join(map(re.escape, re.split(r"[/\\]", location)))
                reason = _last_parts(location).join(re.split(with_either_slash, reason))
        reason = _BARE_FOLDER.sub("", _QUOTED_FOLDER.sub("", reason))
    return replace(skip, path=_last_parts(skip.path) if is_location(skip.path) else skip.path, reason=reason)


def _token(lineage: str, location: str) -> str:
    return sha256(json.dumps([lineage, location]).encode()).hexdigest()[:16]  # unlike xxh3, it cannot be undone


def _note(lineage: str, location: str) -> None:
    with suppress(LatentCacheError):  # without a home folder, it is asked for when it is needed
        user_cache(_NOTES).write(_token(lineage, location), json.dumps(location).encode())


def _noted(token: str) -> str | None:
    with suppress(LatentCacheError, ValueError):
        return str(json.loads(user_cache(_NOTES).read(token, 0, _LONGEST_NOTE)))
    return None
