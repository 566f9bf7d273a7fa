"""Columns of tensors beside the latents: their entries in a snapshot's header, and what a text column embeds."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypedDict, cast

import msgspec

from latentcache.cache import index, layout
from latentcache.cache.index import Shard
from latentcache.cache.sample import Reference
from latentcache.errors import UsageError
from latentcache.hashing import digest, digest_json

TEXT, FEATURE = "text", "feature"  # the kinds of column
DEFAULT_TEXT = "text"  # the name of the column that --text-embeddings writes, and that a stream reads unasked
CAPTION = "caption"  # the field that holds the source's own captions
ALTERNATIVES = "caption_alternatives"  # in a sample's metadata: the list of captions whose lines make up its caption
IMAGE_EMBEDS = "image_embeds"  # the feature that Wan 2.1's image-to-video models read
LAST_IMAGE_EMBEDS = "last_image_embeds"  # the one feature that is of a clip's last frame
MAX_COLUMNS = 64
_FOLDERS = {TEXT: layout.TEXT_FOLDER, FEATURE: layout.FEATURES_FOLDER}
_COLUMN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_LONGEST_FIELD_NAME = 128

TEXT_FORM = ("lines", "compact", "shuffles", "keep_tags")  # which texts a column holds, and how
_TEXT_SETTINGS = ("method", "version", "max_tokens", "dtype")


class ColumnOptions(TypedDict, total=False):
    """Where a column's model is, so that a later run can fill in new samples. A location may be `<module>`."""

    # Text embeddings
    model: str | None  # the family whose method runs the encoders; None for an encoder on its own
    text_encoder: str | list[str] | None  # None for the family's own
    max_tokens: int | None
    # Features
    location: str


@dataclass(frozen=True)
class Column:
    """Text embeddings or features. No two columns of a snapshot have the same `name` and `of`."""

    name: str
    kind: str
    recipe: dict[str, Any] = field(hash=False)
    of: str | None = None  # the field that a text column embeds
    empty: Shard | None = None  # a text column's embedding of the empty caption, unless a repair has lost it
    encoders: dict[str, Any] | None = field(default=None, hash=False)  # the rest of a text column's identity
    options: ColumnOptions = field(default_factory=lambda: ColumnOptions(), hash=False)
    lines: bool = False  # whether each line of a text has a slot too
    compact: bool = False  # whether its embeddings are stored as `compact.py` says
    shuffles: int = 0  # how many orders of each text's tags have slots too
    keep_tags: int = 0  # the tags that stay in front in those

    @property
    def folder(self) -> str:
        return _FOLDERS[self.kind]

    @property
    def recipe_id(self) -> bytes:
        """The id that its shards and its text ids have. A compact value never passes for an exact one."""
        return digest_json(self.recipe | {"storage": "compact"} if self.compact else self.recipe)

    @property
    def encoders_id(self) -> bytes:
        """The id of its recipe, however the values are stored."""
        return digest_json(self.recipe)

    @property
    def identity(self) -> "TextIdentity":
        return TextIdentity.from_json(self.recipe, self.encoders)

    @property
    def sees_references(self) -> bool:
        """Whether its embeddings depend on their samples' references too."""
        return bool(self.recipe.get("sees_references"))

    @property
    def is_default(self) -> bool:
        """Whether it is what --text-embeddings stands for."""
        return (self.name, self.of) == (DEFAULT_TEXT, CAPTION)

    @property
    def label(self) -> str:
        """Return what a message calls it."""
        return self.name if self.of in (None, CAPTION) else f"{self.name} of {self.of}"

    def to_json(self) -> dict[str, Any]:
        value: dict[str, Any] = {"name": self.name, "kind": self.kind, "recipe": self.recipe, "options": self.options}
        if self.kind == TEXT:
            value |= {"of": self.of, "empty": self.empty and _empty_json(self.empty), "encoders": self.encoders}
        return value | {name: getattr(self, name) for name in TEXT_FORM if getattr(self, name)}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Column":
        """Parse an untrusted header's entry. Raise one of `JSON_ERRORS` if it is not valid."""
        name, kind, recipe = value["name"], value["kind"], dict(value["recipe"])
        options = _parse_options(dict(value["options"]))
        if not (_COLUMN_NAME.fullmatch(name) and kind in _FOLDERS):
            raise ValueError("a column's name or kind")
        if kind == FEATURE:
            return cls(name, kind, recipe, options=options)
        if not is_field_name(value["of"]):
            raise ValueError("a field's name")
        TextIdentity.from_json(recipe, value.get("encoders"))  # only to check it
        empty = _parse_empty(value["empty"]) if value["empty"] else None
        form = {name: type(getattr(cls, name))(value.get(name, 0)) for name in TEXT_FORM}
        if not (0 <= form["shuffles"] < index.MAX_TENSORS and form["keep_tags"] >= 0):
            raise ValueError("a column's tag orders")
        return cls(name, kind, recipe, value["of"], empty, value.get("encoders"), options, **form)


def _parse_options(stored: dict[str, Any]) -> ColumnOptions:
    """Keep the values of the right type. The tensors can be read without them, so a wrong one is no damage."""
    options = {}
    for name, kind in ColumnOptions.__annotations__.items():
        with suppress(KeyError, msgspec.ValidationError):
            options[name] = msgspec.convert(stored[name], kind)
    return cast(ColumnOptions, options)


def _empty_json(shard: Shard) -> dict[str, Any]:
    return {"name": shard.name, "size": shard.size, "hash": shard.hash.hex(), "version": shard.version}


def _parse_empty(value: dict[str, Any]) -> Shard:
    size, tar_hash, version = int(value["size"]), bytes.fromhex(value["hash"]), int(value["version"])
    shard = Shard(layout.TEXT_FOLDER, value["name"], 1, 1, size, tar_hash, version)
    if not (layout.SHARD.fullmatch(shard.tar) and 0 < size <= index.MAX_SAMPLE_BYTES and version in index.VERSIONS):
        raise ValueError("the empty caption's shard")
    return shard


def default_text(columns: Iterable[Column]) -> Column | None:
    """Return the column that --text-embeddings stands for, if it is among these."""
    return next((column for column in columns if column.is_default), None)


def check_name(name: object, what: str) -> None:
    """Refuse what cannot be the name of a "column", or of a "field"."""
    if what == "field" and not is_field_name(name):
        raise UsageError(f"{name!r:.200} cannot name a field. Use 1 to {_LONGEST_FIELD_NAME} printable characters.")
    if what == "column" and not (isinstance(name, str) and _COLUMN_NAME.fullmatch(name)):
        raise UsageError(
            f"{name!r:.200} cannot name a column. Begin with a letter, and use at most 64 letters, digits, '_' and '-'."
        )


def is_field_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= _LONGEST_FIELD_NAME and name.isprintable()


class Likeness(Enum):
    """How two records of text encoders compare."""

    SAME = auto()
    DIFFERENT = auto()
    # The weights are the same, but two versions of transformers described the configuration and the tokenizer.
    SAME_WEIGHTS = auto()


@dataclass(frozen=True)
class TextIdentity:
    """What a cache knows of its text encoders.

    The recipe makes the ids, so a cache never changes it. The rest recognises the same encoders in another form.
    """

    recipe: dict[str, Any]
    files: str | None = None  # the id of the recipe that their files give
    transformers: str | None = None  # the version that made `loaded`
    loaded: list[dict[str, Any]] = field(default_factory=list)  # for each, in memory: weights, config and tokenizer

    @classmethod
    def from_json(cls, recipe: dict[str, Any], record: dict[str, Any] | None) -> "TextIdentity":
        if record is None:
            return cls(recipe)
        return cls(recipe, record["files"], record["transformers"], list(map(_parse_encoder, record["loaded"])))

    def record(self) -> dict[str, Any]:
        """Return all but the recipe, as a column's `encoders` stores it."""
        return {"files": self.files, "transformers": self.transformers, "loaded": self.loaded}

    def likeness(self, other: "TextIdentity") -> Likeness:
        if self.recipe == other.recipe or (self.files and self.files == other.files):
            return Likeness.SAME
        if not 0 < len(self.loaded) == len(other.loaded):
            return Likeness.DIFFERENT
        pairs = list(zip(self.loaded, other.loaded, strict=True))
        other_settings = any(self.recipe.get(name) != other.recipe.get(name) for name in _TEXT_SETTINGS)
        other_weights = any(set(ours["weights"]).isdisjoint(theirs["weights"]) for ours, theirs in pairs)
        if other_settings or other_weights:
            return Likeness.DIFFERENT
        if all(ours[part] == theirs[part] for ours, theirs in pairs for part in ("config", "tokenizer")):
            return Likeness.SAME
        comparable = (self.files and other.files) or (self.transformers and self.transformers == other.transformers)
        return Likeness.DIFFERENT if comparable else Likeness.SAME_WEIGHTS

    def mixes_with(self, other: "TextIdentity") -> bool:
        """Tell whether one stream may serve the embeddings of both."""
        return self.likeness(other) is not Likeness.DIFFERENT


def _parse_encoder(encoder: dict[str, Any]) -> dict[str, Any]:
    """Parse one encoder's hashes. `weights` has one for each way in which transformers has named the tensors."""
    weights = list(map(str, encoder["weights"]))
    return {"weights": weights, "config": str(encoder["config"]), "tokenizer": str(encoder["tokenizer"])}


def texts_to_embed(value: object, by_line: bool) -> list[str]:
    """Return one text for each slot of a text column's sample."""
    texts = entries(value)
    if by_line and isinstance(value, str):  # a list's entries are never cut into lines
        texts += lines(value)
    return list(dict.fromkeys(texts))


def tag_order(text: str, number: int, keep: int) -> str:
    """Return one of a text's stored orders: the comma-separated tags of each line, shuffled after the first `keep`."""
    seed, shuffled = digest(text.encode(errors="replace")), []
    for row, line in enumerate(text.split("\n")):
        tags = tags_of(line)
        order = sorted(range(keep, len(tags)), key=lambda tag: digest(seed + b"%d %d %d" % (number, row, tag)))
        shuffled.append(", ".join(tags[:keep] + [tags[tag] for tag in order]))
    return "\n".join(shuffled)


def tags_of(line: str) -> list[str]:
    return [tag for tag in map(str.strip, line.split(",")) if tag]


def text_id(recipe_id: bytes, text: str, view: bytes = b"") -> bytes:
    """Return the id of a text's embedding under a recipe. `view` stands for any references that the encoder sees."""
    return digest(recipe_id + digest(text.encode(errors="replace")) + view)


def view_id(references: Sequence[Reference], flipped: int) -> bytes:
    """Hash the pixels of a sample's references, their order and their flip. It is empty if there are none."""
    ids = "".join(each.id for each in references).encode(errors="replace")
    return digest(ids + bytes([bool(flipped)])) if references else b""


def entries(value: object) -> list[str]:
    """Return the texts that a caption field's value offers: a string, or a list's strings, unless blank."""
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, str) and each.strip()]


def lines(text: str) -> list[str]:
    return [line for line in map(str.strip, text.split("\n")) if line]


def as_one_text(alternatives: list[str]) -> str:
    """Join a source's list of captions as a shard stores it."""
    return "\n".join(dict.fromkeys(alternatives))


def source_caption(text: str, alternatives: object) -> str | list[str]:
    """Return the list that a stored caption stands for, or else the caption. Metadata may only share its name."""
    found = entries(alternatives) if isinstance(alternatives, list) else None
    return found if found and as_one_text(found) == text else text
