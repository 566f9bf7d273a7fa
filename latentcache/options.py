"""The options that decide what a cache holds. A cache remembers them, so a later run may leave them out."""

import json
import os
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from latentcache.buckets import BucketOptions
from latentcache.checks import boolean, number, whole_number
from latentcache.errors import LatentCacheError, UsageError
from latentcache.images import parse_colour
from latentcache.models.families import Family, get_family
from latentcache.sources import FROM_ITEMS, SourceOptions

MODULE = "<module>"  # stands for a model that was passed as an object
MAX_CROPS = 16
_SAMPLES_PER_SHARD = 100_000
# The first release's options. Any other is stored only when it is not at its default.
_ALWAYS_STORED = {
    *("caption_column", "caption_ext", "default_caption", "image_column", "masks", "pairs"),
    *("step", "max_aspect", "max_crop", "upscale", "buckets", "max_buckets", "min_bucket_size", "min_side", "max_side"),
    *("model", "vae", "resolution", "background", "max_pixels", "flip", "crops", "logvar", "dtype", "validation"),
    *("text_embeddings", "text_encoder", "max_tokens", "shard_megabytes"),
}


@dataclass(frozen=True)
class Options(BucketOptions, SourceOptions):
    model: str | None = None
    vae: str | None = None
    resolution: Any = None  # kept as a sorted tuple; None is the model's own
    background: Any = "white"  # kept as (red, green, blue)
    max_pixels: int | None = None
    flip: bool = False
    crops: int = 1
    logvar: bool = False
    dtype: str = "float16"
    validation: float = 0.0
    text_embeddings: bool = False
    text_encoder: str | None = None
    max_tokens: int | None = None
    shard_megabytes: float = 256

    def __post_init__(self) -> None:
        BucketOptions.__post_init__(self)
        SourceOptions.__post_init__(self)
        for name in _switches():
            object.__setattr__(self, name, boolean(name, getattr(self, name)))
        if self.resolution is not None:
            listed = self.resolution if isinstance(self.resolution, list | tuple) else [self.resolution]
            for side in listed or [None]:
                whole_number("--resolution", side, 8, 16_384)
            object.__setattr__(self, "resolution", tuple(sorted(set(listed))))
            if len(self.resolution) > 1 and isinstance(self.buckets, tuple):
                raise UsageError("A list of buckets has one resolution. Give one --resolution, or leave out --buckets.")
        colour = self.background if isinstance(self.background, str) else ",".join(map(str, self.background))
        object.__setattr__(self, "background", parse_colour(colour))
        whole_number("--crops", self.crops, 1, MAX_CROPS)
        number("--validation", self.validation, 0, 1)
        number("--shard-megabytes", self.shard_megabytes, 0.001, 4096)
        for name in ("max_pixels", "max_tokens"):
            if getattr(self, name) is not None:
                whole_number(f"--{name.replace('_', '-')}", getattr(self, name), 1, 2**40)
        if self.dtype not in ("float16", "float32"):
            raise UsageError(f"Latents cannot be stored as {self.dtype!r}. Use --dtype float16 or float32.")
        if self.model is not None:
            object.__setattr__(self, "model", self.family.name)
            if self.text_embeddings and not self.family.has_text:
                raise UsageError(f"The model {self.model} has no text encoder. Leave out --text-embeddings.")

    @property
    def family(self) -> Family:
        if self.model is None:
            raise UsageError("A new cache needs --model, such as --model sdxl. `latentcache models` lists them.")
        return get_family(self.model)

    @property
    def resolutions(self) -> tuple[int, ...]:
        return self.resolution or (self.family.resolution,)

    @property
    def source_options(self) -> SourceOptions:
        return SourceOptions(**self.of(SourceOptions))

    def of(self, group: type) -> dict[str, Any]:
        """One base class's options as they are stored, so that a new option at its default changes no id."""
        names = {field.name for field in fields(group)}
        return {name: value for name, value in self.to_json().items() if name in names}

    def fullness(self, size: float, count: int) -> float:
        """The share of one shard that these samples fill. `size` includes their part of its companion."""
        return max(size / (self.shard_megabytes * 2**20), count / _SAMPLES_PER_SHARD)

    def to_json(self) -> dict[str, Any]:
        values, defaults = asdict(self), asdict(Options())
        return {name: value for name, value in values.items() if name in _ALWAYS_STORED or value != defaults[name]}

    def unchanged_since(self, stored: dict[str, Any], group: type) -> bool:
        """Whether a cache remembers these very values for the options of one class."""
        earlier = asdict(Options()) | _remembered(stored)
        return all(same_json(earlier[field.name], getattr(self, field.name)) for field in fields(group))


def merge_options(stored: dict[str, Any], given: dict[str, Any], unset: list[str]) -> Options:
    """This run's options: those given, then those of the cache, then the defaults."""
    names = {field.name for field in fields(Options)}
    forgotten = {name.lstrip("-").replace("-", "_") for name in unset}
    if unknown := sorted((given.keys() | forgotten) - names):
        raise UsageError(f"encode has no option {unknown[0]!r}. Those that a cache keeps: {', '.join(sorted(names))}.")
    given = {name: _storable(name, value) for name, value in given.items() if value is not None}
    if "model" in given and get_family(given["model"]).name != stored.get("model"):
        forgotten |= {"vae", "text_encoder", "max_tokens"}
    forgotten |= {name for name in ("masks", "pairs") if stored.get(name) == FROM_ITEMS}  # each scan tells anew
    if "text_encoder" in given:
        given.setdefault("text_embeddings", True)
    try:
        options = Options(**{name: v for name, v in _remembered(stored).items() if name not in forgotten} | given)
        json.dumps(options.to_json())
    except (TypeError, AttributeError) as error:
        raise UsageError(f"An option has the wrong type: {error}.") from error
    return options


def same_json(a: Any, b: Any) -> bool:
    """Equal as JSON, in which a tuple is a list."""
    return json.loads(json.dumps(a)) == json.loads(json.dumps(b))


def is_object(model: Any) -> bool:
    return model is not None and not isinstance(model, str | os.PathLike)


def absolute(location: str | os.PathLike[str]) -> str:
    """A local path made independent of the working folder. A repository's name or a URL stays as it is."""
    path = os.path.expanduser(location)
    return os.path.abspath(path) if os.path.exists(path) else os.fspath(location)


def _switches() -> list[str]:
    return [field.name for field in fields(Options) if isinstance(field.default, bool)]


def _remembered(stored: dict[str, Any]) -> dict[str, Any]:
    """A cache's options. The first release stored a switch as it was given, and went by its truth."""
    known = {field.name: stored[field.name] for field in fields(Options) if field.name in stored}
    return known | {name: bool(known[name]) for name in _switches() if name in known}


def _storable(name: str, value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if name == "dtype":
        return str(value).removeprefix("torch.")
    if name in ("vae", "text_encoder"):
        return MODULE if is_object(value) else absolute(value)
    if name in ("masks", "pairs") and value != "alpha" and not is_object(value):
        return absolute(value)
    return value


def object_needed(option: str) -> LatentCacheError:
    return LatentCacheError(
        f"This cache was made with a {option} that was passed as an object. "
        f"Pass {option}= again, or name its files with --{option.replace('_', '-')}."
    )
