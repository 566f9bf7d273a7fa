"""A snapshot's `options`: how `encode` made it, and what the writing commands note for their next run."""

import re
from collections.abc import Callable, Iterator, Mapping
from enum import StrEnum
from typing import Annotated, Any, TypedDict

import msgspec

from latentcache.cache import legacy
from latentcache.cache.column import Column
from latentcache.declarations import REMEMBERED
from latentcache.hashing import digest

_SQL_TEXT = re.compile(r"'(?:[^']|'')*'|\$(\w*)\$.*?\$\1\$|--[^\n]*|/\*.*?\*/", re.DOTALL)  # strings and comments
_CONCEALED = re.compile(r" /\* was ([0-9a-f]{32}) \*/$")


def filter_id(expression: str) -> str:
    """Return the hash of a filter's text, which stays the same when parts of that are concealed."""
    match = _CONCEALED.search(expression)
    return match[1] if match else digest(expression.encode(errors="replace")).hex()


class Origin(StrEnum):
    """Where an option's value came from."""

    FLAG = "flag"  # or keyword, in this run or an earlier one
    DATASET_FILE = "dataset file"
    CHECKPOINT = "checkpoint"  # also a whole fine-tune that was given as --vae
    UNKNOWN = "unknown"  # a flag or a dataset file: version 0.1 did not record which
    DEFAULT = "default"


class SourceName(TypedDict):
    """What one source is called, as in `sources.labels.Naming`."""

    location: str
    name: str
    key_label: str
    labels: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]


class MergeInput(TypedDict):
    label: str
    lineage: str
    checksum: str


class MergeRecord(TypedDict):
    """The merge that made a cache. It stays in later snapshots, until an `encode` drops it."""

    snapshot: int  # the one that the merge published
    caches: list[MergeInput]
    where: str | None
    without: list[str]
    filtered: bool  # whether this merge, or one that made an input, had a --where
    unlike: list[str]  # the flags in which the inputs differed


class PublishRecord(TypedDict):
    """The `publish` that wrote a folder."""

    snapshot: int  # the one that it published
    of: str  # the checksum of the original snapshot
    fields: list[str]


class StoredOptions(Mapping[str, object]):
    """Keeps the JSON as it was stored, unknown keys included, and gives each known value its type.

    Anyone may have written a cache, so a value of the wrong type reads as if it were absent.
    """

    def __init__(self, values: Mapping[str, object] | None = None) -> None:
        self._values: dict[str, Any] = dict(values or {})

    def __getitem__(self, name: str) -> object:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"StoredOptions({self._values!r})"

    def to_json(self) -> dict[str, Any]:
        return dict(self._values)

    def updated(self, **changes: object) -> "StoredOptions":
        """Return a copy with these values. An option that a command changes counts as a flag from then on."""
        values = self._values | changes
        if (origins := self.origins) is not None:
            changed = [name for name in changes if name in REMEMBERED and changes[name] != self.get(name)]
            values["origins"] = origins | dict.fromkeys(changed, Origin.FLAG)
        return StoredOptions(values)

    def following(self, text: Column | None) -> "StoredOptions":
        """Return a copy that agrees with the column of --text-embeddings, once a command has changed or dropped it.

        Otherwise the next `encode` would make the column again as it was.
        """
        if text and not self.text_embeddings:
            return self
        if text and text.options.get("model") == self.model:
            return self.updated(**text.options)
        return self.updated(text_embeddings=False, text_encoder=None, max_tokens=None)

    def concealing(self, is_private: Callable[[str], bool]) -> "StoredOptions":
        """Return a copy whose filters no longer quote these strings, which are given as SQL spells them."""

        def concealed(expression: str) -> str:
            text = _CONCEALED.sub("", expression)
            hidden = _SQL_TEXT.sub(lambda match: "'<removed>'" if is_private(match[0]) else match[0], text)
            return expression if hidden == text else f"{hidden} /* was {filter_id(expression)} */"

        return self._with_filters(concealed)

    def concealed_like(self, earlier: "StoredOptions") -> "StoredOptions":
        """Return a copy in which a filter that has been given again is as concealed as it was."""
        known = {filter_id(each): each for each in earlier.filters}
        return self._with_filters(lambda expression: known.get(filter_id(expression), expression))

    @property
    def filters(self) -> list[str]:
        """The --where of `encode`, and that of `merge`."""
        return list(filter(None, [self._typed("where", str), self.merged and self.merged["where"]]))

    def _with_filters(self, change: Callable[[str], str]) -> "StoredOptions":
        values = self.to_json()
        if where := self._typed("where", str):
            values["where"] = change(where)
        if self.merged and (where := self.merged["where"]):
            values["merged"] = values["merged"] | {"where": change(where)}
        return StoredOptions(values)

    def only(self, *names: str) -> "StoredOptions":
        return StoredOptions({name: value for name, value in self.items() if name in names})

    def without(self, *names: str) -> "StoredOptions":
        return StoredOptions({name: value for name, value in self.items() if name not in names})

    def _typed(self, name: str, kind: object) -> Any:
        """Return a value as this type, or None if it is absent or has another."""
        try:
            return msgspec.convert(self._values.get(name), kind)
        except ValueError:
            return None

    # The options of `encode`

    @property
    def declared(self) -> dict[str, Any]:
        """Every option that a cache remembers, for `Options` to check. One that is not stored is at its default."""
        return {
            name: legacy.upgraded_option(self._values.get(name, option.default), option.simple_type)
            for name, option in REMEMBERED.items()
        }

    @property
    def origins(self) -> dict[str, Origin] | None:
        """The origin of each option that is not a default, or None if the snapshot does not say."""
        return self._typed("origins", dict[str, Origin])

    @property
    def model(self) -> str | None:
        return self._typed("model", str)

    @property
    def checkpoint(self) -> str | None:
        return self._typed("checkpoint", str)

    @property
    def vae(self) -> str | None:
        return self._typed("vae", str)

    @property
    def text_embeddings(self) -> bool:
        return bool(self.get("text_embeddings"))

    @property
    def text_encoder(self) -> str | tuple[str, ...] | None:
        return self._typed("text_encoder", str | tuple[str, ...]) or None

    @property
    def frames(self) -> list[int] | None:
        return self._typed("frames", list[int]) or None

    @property
    def flip(self) -> bool:
        return bool(self.get("flip"))

    @property
    def image_column(self) -> str | None:
        return self._typed("image_column", str)

    # What `encode` found

    @property
    def latent_form(self) -> tuple[int, ...] | None:
        """A custom VAE's channels, its downscale factor, the multiple that sides must be, and any stride in time."""
        return self._typed("latent_form", tuple[int, ...]) or None

    @property
    def classes(self) -> list[str]:
        """The names that `--labels folders` numbered, in the order of their labels."""
        return self._typed("classes", list[str]) or []

    @property
    def bucket_lists(self) -> dict[str, Any]:
        """The JSON of the `Buckets` at each resolution."""
        return self._typed("bucket_lists", dict) or {}

    @property
    def sources(self) -> list[str]:
        """The location of each source, or the class of a `Source`."""
        return self._typed("sources", list[str]) or []

    @property
    def source_names(self) -> list[SourceName] | None:
        """The name of each source, or None in a snapshot that records only `sources`."""
        return self._typed("source_names", list[SourceName])

    @property
    def forced(self) -> bool:
        """Whether --force has passed another guard than removal. Repeated, that command would meet removal first."""
        return "forced" in self

    # What other commands noted

    @property
    def merged(self) -> MergeRecord | None:
        return self._typed("merged", MergeRecord)

    @property
    def published(self) -> PublishRecord | None:
        return self._typed("published", PublishRecord)
