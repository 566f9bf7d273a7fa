"""The options that decide what a cache holds. `pipeline/resolve.py` chooses them, and a snapshot stores them."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from latentcache.buckets import BucketOptions
from latentcache.buckets.lengths import Clipping
from latentcache.cache.stored_options import Origin, StoredOptions
from latentcache.checks import whole_number
from latentcache.declarations import OPTIONS, CacheFields
from latentcache.errors import LatentCacheError, UsageError
from latentcache.media.images import parse_colour
from latentcache.models.families import CUSTOM, FAMILIES, Family, custom_family, get_family
from latentcache.models.files import locations_of
from latentcache.sources import FROM_ITEMS, SourceOptions

MODULE = "<module>"  # stands for a model that was passed as an object
NEED_FRAMES = ("fps", "clips", "image_condition", "last_frame")
OF_A_SUBSET = (
    *("resolution", "step", "max_aspect", "max_crop", "upscale", "buckets", "min_side", "max_side"),
    *("frames", "fps", "clips", "flip", "validation", "reference_resolution"),
)
_SAMPLES_PER_SHARD = 100_000
_MOST_FRAMES = 65_536
# Any other option is stored only when it is not at its default.
_ALWAYS_STORED = {
    *("caption_column", "caption_ext", "default_caption", "image_column", "masks", "pairs"),
    *("step", "max_aspect", "max_crop", "upscale", "buckets", "max_buckets", "min_bucket_size", "min_side", "max_side"),
    *("model", "vae", "resolution", "background", "max_pixels", "flip", "crops", "logvar", "dtype", "validation"),
    *("text_embeddings", "text_encoder", "max_tokens", "shard_megabytes"),
}


class RecordedSql(str):
    """An untrusted expression that was read from a cache. It is shown and compared, but never run."""


@dataclass(frozen=True)
class Options(CacheFields, BucketOptions, SourceOptions):
    """A run's checked options. `resolution` and `frames` are sorted tuples, and `background` is red, green and blue."""

    latent_form: tuple[int, ...] | None = None  # a custom VAE's channels, factor, multiple and any stride in time
    moving_masks: bool = False  # the scan has found a mask that is a video
    classes: tuple[str, ...] = ()  # those that --labels has numbered so far
    origins: Mapping[str, Origin] = field(default_factory=dict, compare=False)  # of the options that are no defaults
    # With dataset files: by the key of each subset, the values of `OF_A_SUBSET` for each time that it is named.
    # The key "" is for the other sources.
    subsets: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict, compare=False)

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        """Return the options with these values, which may come from a user or a cache and be of any type."""
        try:
            options = cls(**values)
            json.dumps(options.to_json())
        except (TypeError, AttributeError) as error:
            raise UsageError(f"An option has the wrong type: {error}.") from error
        return options

    @classmethod
    def from_stored(cls, stored: StoredOptions) -> Self:
        """Return the options that a snapshot was made with."""
        return cls.checked(remembered_values(stored) | {"origins": stored.origins or {}})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.latent_form is not None:
            form = tuple(whole_number("A custom VAE's latent form", n, 1, 65_536) for n in self.latent_form)
            self._keep("latent_form", form)
        if self.where is not None and not (isinstance(self.where, str) and self.where.strip()):
            raise UsageError(f'--where needs an expression such as "aesthetic > 5", not {self.where!r}.')
        if self.resolution is not None:
            self._keep("resolution", _sorted_numbers("--resolution", self.resolution, 8, 16_384))
            if len(self.resolution) > 1 and isinstance(self.buckets, tuple):
                raise UsageError(
                    "A list of buckets has one resolution.", "Give one --resolution, or leave out --buckets."
                )
        colour = self.background if isinstance(self.background, str) else ",".join(map(str, self.background))
        self._keep("background", parse_colour(colour))
        if self.model is not None:
            self._keep("model", self.family.name)
            if self.text_embeddings and not self.family.has_text:
                raise UsageError(
                    f"The model {self.model} has no text encoder. "
                    "Leave out --text-embeddings; `latentcache add-text` takes any."
                )
        if self.model and self.text_embeddings and self.pairs and self.family.text and self.family.text.sees_references:
            raise UsageError(
                f"The text encoder of {self.model} sees references, and no pair.", "Give --references, not --pairs."
            )
        self._check_video()

    def _check_video(self) -> None:
        self._keep("videos", self.frames is not None)
        if self.frames is None:
            for name in NEED_FRAMES:
                if getattr(self, name) != OPTIONS[name].default:
                    raise UsageError(
                        f"{OPTIONS[name].flag} is for videos.", "Turn them on with --frames, such as 1,33,81."
                    )
            return
        self._keep("frames", _sorted_numbers("--frames", self.frames, 1, _MOST_FRAMES))
        self._keep("clips", Clipping.parse(self.frames, self.clips).rule)
        if self.model is not None:
            self.family.check_frames(self.frames)
            if self.image_condition or self.last_frame:
                self.family.check_image_condition(self.last_frame)

    @property
    def family(self) -> Family:
        if self.model is None:
            raise UsageError("A new cache needs --model, such as --model sdxl. `latentcache models` lists them.")
        return custom_family(*self.latent_form) if self.latent_form else get_family(self.model)

    @property
    def resolutions(self) -> tuple[int, ...]:
        return self.resolution or (self.family.resolution,)

    def of_subset(self, key: str) -> list["Options"]:
        """Return the options of a subset, for each time that its dataset file names it."""
        return [replace(self, subsets={}, **values) for values in self.subsets.get(key, ())] or [self]

    def at(self, resolution: int) -> "Options":
        """Return the options of the first subset that has a resolution."""
        usual = (self.family.resolution,)
        all_values = (values for each in self.subsets.values() for values in each)
        first = next((values for values in all_values if resolution in (values["resolution"] or usual)), None)
        return replace(self, subsets={}, **first) if first else self

    @property
    def rate(self) -> float:
        """The clips' frames a second."""
        return float(self.fps or self.family.fps or 0)

    @property
    def frame_factor(self) -> int:
        """The VAE's stride in time, or 0 without --frames."""
        return self.family.frame_factor if self.videos else 0

    @property
    def source_options(self) -> SourceOptions:
        return SourceOptions(**self.of(SourceOptions))

    def of(self, group: type) -> dict[str, Any]:
        """Return one base class's options as they are stored, so that a new option at its default changes no id."""
        names = {field.name for field in fields(group)}
        return {name: value for name, value in self.to_json().items() if name in names}

    def fullness(self, size: float, count: int) -> float:
        """Return the share of one shard that these samples fill. `size` includes their part of its column shard."""
        return max(size / (self.shard_megabytes * 2**20), count / _SAMPLES_PER_SHARD)

    def to_json(self) -> dict[str, Any]:
        values, defaults = asdict(self), asdict(Options())
        del values["origins"], values["subsets"]
        return {name: value for name, value in values.items() if name in _ALWAYS_STORED or value != defaults[name]}

    def to_stored(self, **found: object) -> StoredOptions:
        """Return these options for a snapshot, with what the run has `found`, such as its sources."""
        return StoredOptions(self.to_json() | {"origins": dict(self.origins)} | found)

    def keeps_buckets_of(self, stored: StoredOptions) -> bool:
        """Tell whether the bucket lists of a cache with the `stored` options suit these too."""
        if stored.model not in (*FAMILIES, CUSTOM.name):
            return False
        earlier = remembered_values(stored)
        family = Options(model=stored.model, latent_form=earlier.get("latent_form")).family
        names = [each.name for each in fields(BucketOptions)]
        is_unchanged = all(same_json(earlier[name], getattr(self, name)) for name in names)
        return is_unchanged and family.multiple == self.family.multiple


def remembered_values(stored: StoredOptions) -> dict[str, Any]:
    """Return the fields of `Options` as a cache remembers them, unchecked."""
    values = stored.declared
    for name in ("masks", "pairs"):
        if values[name] == FROM_ITEMS:  # each scan tells anew
            values[name] = None
    if values["where"] is not None:
        values["where"] = RecordedSql(values["where"])
    if values["labels"]:
        values["classes"] = tuple(stored.classes)
    if stored.model == CUSTOM.name:
        values["latent_form"] = stored.latent_form
    return values


def _sorted_numbers(flag: str, one_or_many: object, least: int, most: int) -> tuple[int, ...]:
    numbers = one_or_many if isinstance(one_or_many, tuple) and one_or_many else [one_or_many]
    return tuple(sorted({whole_number(flag, each, least, most) for each in numbers}))


def same_json(a: object, b: object) -> bool:
    """Compare two values as JSON, in which a tuple is a list."""
    return json.loads(json.dumps(a)) == json.loads(json.dumps(b))


def is_object(model: object) -> bool:
    """Tell whether a model was passed as a loaded object, rather than by its location."""
    return model is not None and not locations_of(model)


def absolute(location: str | os.PathLike[str]) -> str:
    """Make a local path independent of the working folder. A repository's name or a URL stays as it is."""
    path = os.path.expanduser(location)
    return os.path.abspath(path) if os.path.exists(path) else os.fspath(location)


def absolute_locations(location: object) -> str | tuple[str, ...]:
    """Apply `absolute` to an option that takes one location or several."""
    first, *others = map(absolute, locations_of(location))
    return (first, *others) if others else first


def object_needed(option: str) -> LatentCacheError:
    return LatentCacheError(
        f"This cache does not say where its {option} is: it was passed as an object, or the cache is a copy. "
        f"Pass {option}= again, or name its files with --{option.replace('_', '-')}."
    )
