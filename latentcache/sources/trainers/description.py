"""What any trainer's dataset file comes down to. Each trainer's module maps its own keys onto this."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from operator import truediv
from typing import Any, Literal, NamedTuple, TypeVar

from latentcache import limits
from latentcache.errors import BadInputError

T = TypeVar("T")

_EXPECTED = {str: "text in quotes", bool: "true or false", int: "a whole number", float: "a number", list: "a list"}
NO_AUGMENTING = "latents cannot be augmented once they are stored"
STREAM_WEIGHTS = "use the stream's weights"
_UNKNOWN = "it is not known to latentcache"


class Setting(NamedTuple):
    """A value for an option of `encode`."""

    key: str  # that it comes from
    value: Any  # None if only the user can choose it, with the option's flag


@dataclass(frozen=True)
class CaptionRule:
    extension: str | None = None
    sole_table: str | None = None  # a folder that has this file takes no caption from caption files
    preferred: str | None = None  # without an extension: the one that comes first
    fallback: str | None = None  # for an image without a caption file
    fills_blanks: bool = False  # the fallback replaces an empty caption too
    from_file_name: bool = False
    underscores: str = "_"  # what each one in a file's name becomes
    fixed: str | None = None  # for every image
    required: bool = False  # an image without one is left out
    prefix: str = ""
    suffix: str = ""
    # What counts of several lines: all as one prompt, the first, or each as an alternative, perhaps with {a|b} in it.
    lines: Literal["all", "first", "each", "wildcards"] = "all"
    tag_separator: str = ","
    marks: tuple[str, ...] = ()  # further separators of tags, which the trainer writes as commas
    trigger: str | None = None  # what stands for `[trigger]`
    adds_trigger: bool = False  # a caption without it gets it in front


@dataclass(frozen=True)
class InputRule:
    """Which of a subset's inputs a trainer takes and how it cuts them, where no option of `encode` can say so."""

    takes_stills: bool = True
    every_length: bool = False  # a video gives clips of each length that fits it, and not only of the longest
    # The share of the frames that is kept is the clips' rate over this, whatever their times. With 0, all are.
    source_fps: float | None = None
    spread: bool = False  # a clip's frames are spread over the whole video
    frame_counts: tuple[float, float] = (0, math.inf)  # the fewest and the most frames of a video
    least_side: int = 0
    least_area: int = 0
    aspects: tuple[float, float] = (0, math.inf)  # of the width to the height


@dataclass(frozen=True)
class DescribedSubset:
    """What a dataset file says of one subset. Paths are as the file has them."""

    folder: str | None = None
    table: str | None = None
    deep: bool = False  # with its subfolders
    packed: bool = False  # with its tars and tables of captions
    stills: bool = True
    videos: bool = True
    repeats: int = 1  # with 0 it is turned off
    validation: bool = False
    is_reg: bool = False
    captions: CaptionRule = field(default_factory=CaptionRule)
    conditioning: Mapping[str, Setting] = field(default_factory=dict)  # by role: the folder that the trainer uses
    controls: tuple[Setting, ...] = ()  # the folders of its references, in order
    controls_videos: bool = False  # if it has videos, its one folder of controls holds their pairs
    lacks_controls: bool = False  # an image may have none
    mirrored: bool = False  # masks and controls are at their image's path in their folders, and not at the top
    control_column: str | None = None  # in its table, if the rows have it; it may be numbered
    pair_column: str | None = None  # the same, where it holds pairs
    offered: Mapping[str, str] = field(default_factory=dict)  # by key: a folder that only --masks or --pairs takes
    settings: Mapping[str, Setting] = field(default_factory=dict)  # by option
    inputs: InputRule = field(default_factory=InputRule)
    refused: Mapping[str, str] = field(default_factory=dict)  # by key: why it cannot be applied, or what to do instead
    for_training: tuple[str, ...] = ()  # the keys that act on batches, and so on no cache


class KnownKeys(NamedTuple):
    """The keys of one trainer that no code here reads. Any other such key is refused as unknown."""

    harmless: Collection[str]
    for_training: Collection[str] = ()
    refused: Mapping[str, str] = {}


class Keys:
    """One subset's keys. One that is set, and that nothing has asked for, cannot be applied."""

    def __init__(self, values: Mapping[str, Any], known: KnownKeys) -> None:
        self._values, self._known = values, known
        self._read = {*known.harmless, *known.for_training}
        self._refused: dict[str, str] = {}
        self.settings: dict[str, Setting] = {}

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def get(self, key: str, kind: type[T], default: Any = None) -> T:
        self._read.add(key)
        value = self._values.get(key)
        if value is None:
            return default
        fits = kind is object or type(value) is kind or (kind is float and type(value) is int)
        if not fits or (isinstance(value, float) and not math.isfinite(value)):
            raise BadInputError(f"{key} must be {_EXPECTED.get(kind, 'a table')}")
        return value

    def repeats(self, key: str, kind: type[int] | type[float]) -> int:
        repeats = self.get(key, kind, 1)
        if not 0 <= repeats <= limits.REPEATS:
            raise BadInputError(f"{key} must be from 0 to {limits.REPEATS:,}")
        if repeats % 1:
            self.refuse(key, f"repeats are whole numbers; {STREAM_WEIGHTS}")
        return max(round(repeats), 1) if repeats else 0

    def suggest(self, key: str, **options: object) -> None:
        self.settings |= {option: Setting(key, value) for option, value in options.items()}

    def suggest_size(self, key: str, size: tuple[int, int]) -> None:
        """Ask for every image to be cropped to one size, as a trainer does without buckets."""
        self.suggest(key, buckets=(size,), max_crop=1.0)

    def refuse(self, key: str, reason: str) -> None:
        self._refused[key] = reason

    def subset(self, **described: Any) -> DescribedSubset:
        """Return the subset, once all its keys have been asked for."""
        given = [str(key) for key, value in self._values.items() if value]
        refused = {key: self._known.refused.get(key, _UNKNOWN) for key in given if key not in self._read}
        for_training = tuple(key for key in given if key in self._known.for_training)
        return DescribedSubset(
            settings=dict(self.settings), refused=refused | self._refused, for_training=for_training, **described
        )


def as_size(key: str, value: object) -> tuple[int, int]:
    """Read a side, or a width and a height."""
    sides: list[Any] = value if isinstance(value, list) else [value, value]
    if len(sides) != 2 or not all(type(side) is int and 0 < side < 1 << 20 for side in sides):
        raise BadInputError(f"{key} must be a whole number of pixels, or a width and a height")
    return sides[0], sides[1]


def as_lengths(key: str, value: list[Any]) -> list[int]:
    if not all(type(length) is int and 0 < length < 1 << 20 for length in value):
        raise BadInputError(f"{key} must be a list of numbers of frames")
    return value


def side_of(size: tuple[int, int]) -> int:
    """Return the resolution whose area holds this size."""
    return math.ceil(math.sqrt(size[0] * size[1]))


def sizes_of_ratios(key: str, ratios: Iterable[object], side: int, step: int) -> tuple[tuple[int, int], ...]:
    """Return buckets of about a resolution's area. Each ratio is a number, or a width and a height."""
    sizes = []
    for given in ratios:
        ratio = given if type(given) in (int, float) else truediv(*as_size(key, given))
        if not (isinstance(ratio, int | float) and 0.001 < ratio < 1000):
            raise BadInputError(f"{key} must be ratios of width to height")
        width, height = (max(round(side * ratio**power / step), 1) * step for power in (0.5, -0.5))
        sizes.append((width, height))
    return tuple(dict.fromkeys(sizes))


def tables_in(config: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    tables = config.get(key)
    if not (isinstance(tables, list) and tables and all(isinstance(table, dict) for table in tables)):
        raise BadInputError(f"it needs at least one [[{key}]], in double brackets")
    return tables


def without(values: object, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys} if isinstance(values, dict) else {}
