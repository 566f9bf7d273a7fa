"""A snapshot without the paths of the machine that made it, and the way back to them on that machine.

Each path gives way to a stand-in, such as `<my-vae#3fa9c1d2e4b5a6c7>`. What it stands for is noted outside the cache.
"""

import copy
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from hashlib import sha256
from typing import Any, NamedTuple, Self

from latentcache.cache import tables
from latentcache.cache.cache import Cache
from latentcache.cache.sealed import seal
from latentcache.cache.snapshot import Snapshot
from latentcache.cache.stored_options import StoredOptions
from latentcache.errors import LatentCacheError
from latentcache.hashing import digest
from latentcache.storage import LocalStorage

_START = r"(?:[A-Za-z][\w+.-]*://|[A-Za-z]:[/\\]|~?/|\\\\)"
_PLACE = re.compile(_START)
_QUOTED_PLACE = re.compile(rf"""(?<=['"]){_START}[^'"]*[/\\]""")  # each of these two up to its last part
_BARE_PLACE = re.compile(rf"""(?<![^\s(=]){_START}(?:[^\s'"]*[/\\])""")
_STAND_IN = re.compile(r"<(?P<name>.*)#(?P<token>[0-9a-f]{16})>", re.DOTALL)
_USERS_TEXT = ("default_caption", "caption_column", "image_column", "where")
_SOURCES, _FOLDERS = ("sources", "source_names"), ("masks", "pairs")
_LONGEST_PLACE = 32 << 10


class Publishable(NamedTuple):
    """What a copy holds in place of the original's files. It is the same if that has no path."""

    header: bytes
    tables: dict[str, bytes]  # the skip list, by its new name, if it had to change
    places: dict[str, str]  # by stand-in

    def note_places(self) -> None:
        _note(self.places)


def publishable(cache: Cache) -> Publishable:
    snapshot = cache.snapshot
    header = json.loads(snapshot.to_bytes())
    stand_ins = _stand_ins(places_in(snapshot), snapshot.lineage)
    for holder in (header, *header.get("columns", ())):
        holder["options"] = _map_options(holder["options"], lambda text, _: stand_ins.get(text, text))

    changed_tables = {}
    skips = list(cache.skipped())
    concealed = [_without_places(skip, stand_ins) for skip in skips]
    if concealed != skips:
        data = tables.skipped_bytes(concealed)
        generation = snapshot.skipped.name.removeprefix("tables/")[:8]
        file = tables.TableFile(f"tables/{generation}{digest(data).hex()[:24]}.skipped", len(skips), digest(data).hex())
        header["skipped"], changed_tables = asdict(file), {file.name: data}
    if not (stand_ins or changed_tables):
        return Publishable(snapshot.to_bytes(), {}, {})
    del header["checksum"]
    sealed = seal(header | {"copy_of": snapshot.checksum}, snapshot.format)
    return Publishable(sealed, changed_tables, {stand_in: place for place, stand_in in stand_ins.items()})


def anonymous(options: dict[str, Any], lineage: str) -> dict[str, Any]:
    """Replace each path in some options by a stand-in that keeps no part of it, and note the way back."""
    places: dict[str, str] = {}

    def conceal(text: str, option: str) -> str:
        if match := _STAND_IN.fullmatch(text):
            return f"<{option}#{match['token']}>"
        if not is_place(text):
            return text
        stand_in = f"<{option}#{_token(lineage, text)}>"
        places[stand_in] = text
        return stand_in

    concealed = _map_options(options, conceal)
    _note(places)
    return concealed


class NameShortener(NamedTuple):
    """Cuts a sample's name to that of its file, if it holds a full path or an address."""

    pattern: str

    @classmethod
    def of(cls, cache: Cache) -> Self:
        """The first release also put a full path behind a subset's name, as in `cats/home/ann/1.png`."""
        places = places_in(revealed(cache, "").snapshot)
        tops = {"/".join(place.split("/")[:3]) for place in places if place.startswith("/")}
        inner = [r"/(?:home|root|Users|[A-Za-z]:)/[^/]+/", *(re.escape(f"{top}/") for top in sorted(tops))]
        return cls("|".join([rf"^{_START}|://|(?:^|/)\.\./", *inner]))

    def __call__(self, name: str) -> str:
        return _tail(name) if re.search(self.pattern, name) else name


def revealed(cache: Cache, unknown: str) -> Cache:
    """A copy with its paths back, as far as this machine has noted them.

    Otherwise a source goes by its name, a model's location is `unknown`, and a folder keeps its stand-in.
    """

    def reveal(text: str, option: str) -> str:
        match = _STAND_IN.fullmatch(text)
        if not match:
            return text
        return _noted(text) or (match["name"] if option in _SOURCES else text if option in _FOLDERS else unknown)

    options = StoredOptions(_map_options(cache.snapshot.options.to_json(), reveal))
    column_tables = {
        replace(column, options=_map_options(column.options, reveal)): table
        for column, table in cache.column_tables.items()
    }
    known = copy.copy(cache)
    known.snapshot, known.column_tables = copy.copy(cache.snapshot), column_tables
    vars(known.snapshot).update(options=options, columns=tuple(column_tables))  # `replace` would forget its format
    return known


def places_in(snapshot: Snapshot) -> set[str]:
    found: list[str] = []
    for options in (snapshot.options.to_json(), *(column.options for column in snapshot.columns)):
        _map_options(options, lambda text, _: found.append(text))
    return set(filter(is_place, found))


def is_place(text: str) -> bool:
    """Whether this is a full path or an address. A repository's name is neither."""
    return bool(_PLACE.match(text))


def is_stand_in(value: object) -> bool:
    return isinstance(value, str) and bool(_STAND_IN.fullmatch(value))


def _map_options(options: dict[str, Any], change: Callable[[str, str], object]) -> dict[str, Any]:
    """Put each string, at any depth, through `change` along with the name of its option."""

    def visit(value: object, option: str) -> object:
        if isinstance(value, dict):
            return {name: part if name in _USERS_TEXT else visit(part, option or name) for name, part in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(visit(part, option) for part in value)
        return change(value, option) if isinstance(value, str) else value

    return visit(options, "")  # type: ignore[return-value]


def _stand_ins(places: set[str], lineage: str) -> dict[str, str]:
    """Each keeps the last part of its place, or two if that tells namesakes apart."""
    namesakes = Counter(map(_tail, {place.replace("\\", "/") for place in places}))  # Windows has both spellings
    return {
        place: f"<{_tail(place, 2 if namesakes[_tail(place)] > 1 else 1)}#{_token(lineage, place)}>" for place in places
    }


def _tail(place: str, parts: int = 1) -> str:
    if "://" in place:  # a password, or the signature in a query
        place = re.sub(r"(?<=://)[^/]*@|\?.*", "", place)
    return "/".join(re.split(r"[/\\]+", place.rstrip("/\\"))[-parts:]).lstrip("/")


def _token(lineage: str, place: str) -> str:
    return sha256(json.dumps([lineage, place]).encode()).hexdigest()[:16]  # unlike xxh3, it cannot be undone


def _without_places(skip: tables.Skip, known: Iterable[str]) -> tables.Skip:
    """A reason may quote another library's message. Known places go first, as they may hold spaces."""
    reason = skip.reason
    if "/" in reason or "\\" in reason:
        for place in sorted(known, key=len, reverse=True):
            if place.strip("/\\"):
                either_way = r"[/\\]".join(map(re.escape, re.split(r"[/\\]", place)))
                reason = _tail(place).join(re.split(either_way, reason))
        reason = _BARE_PLACE.sub("", _QUOTED_PLACE.sub("", reason))
    return replace(skip, path=_tail(skip.path) if is_place(skip.path) else skip.path, reason=reason)


def _note(places: dict[str, str]) -> None:
    with suppress(LatentCacheError):  # without a home folder, they are asked for when they are needed
        for stand_in, place in places.items():
            _notes().write(stand_in[-17:-1], json.dumps(place).encode())


def _noted(stand_in: str) -> str | None:
    with suppress(LatentCacheError, ValueError):
        return str(json.loads(_notes().read(stand_in[-17:-1], 0, _LONGEST_PLACE)))
    return None


def _notes() -> LocalStorage:
    return LocalStorage(os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "latentcache", "places"))
