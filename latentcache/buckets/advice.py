"""Sets bucket lists side by side on one dataset, and recommends one."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from math import lcm

from latentcache.buckets import PRESETS, BucketOptions
from latentcache.buckets.usage import BucketUsage, try_options
from latentcache.declarations import OPTIONS
from latentcache.errors import UsageError

FITTED_COUNTS = (1, 2, 3, 4, 6, 8, 12, 17, 24, 32)
_AREA_TOLERANCE = 0.1  # a list of larger or smaller buckets is another resolution, and not a better list
_WORTH_A_FLAG = 0.001  # of waste


@dataclass(frozen=True)
class Choice:
    """How one set of options does."""

    name: str
    options: BucketOptions
    buckets: int
    mean_crop: float
    skipped: int
    padding: float
    waste: float
    steps: int
    fill: float

    @classmethod
    def of(cls, name: str, options: BucketOptions, usage: BucketUsage) -> "Choice":
        return cls(
            name,
            options,
            buckets=len(usage.buckets),
            mean_crop=usage.mean_crop,
            skipped=usage.refused,
            padding=usage.padding,
            waste=usage.waste,
            steps=usage.steps,
            fill=usage.fill,
        )

    @property
    def is_fitted(self) -> bool:
        return self.name.startswith("fitted")


@dataclass(frozen=True)
class Advice:
    choices: list[Choice]
    recommended: Choice


def advise(usage: BucketUsage, options: BucketOptions, multiple: int) -> Advice:
    """Set `usage`, which `options` gave, against the default list, fitted lists and presets with the same limits."""
    options = BucketOptions(**{field.name: getattr(options, field.name) for field in fields(BucketOptions)})
    options = replace(options, step=lcm(options.step, multiple))
    plain = replace(options, buckets=None, max_buckets=None, min_bucket_size=None)
    choices = [Choice.of("default" if options == plain else "current", options, usage)]
    for name, tried in _trials(plain, usage.batch_size):
        if name == choices[0].name:
            continue
        try:
            choice = Choice.of(name, tried, try_options(usage.samples, tried, multiple, usage.batch_size))
        except UsageError:  # a preset that this model or these limits rule out
            continue
        # More buckets than the dataset can use give the same list again.
        if not (choice.is_fitted and choices[-1].is_fitted and choice.waste == choices[-1].waste):
            choices.append(choice)
    return Advice(choices, _recommend(choices))


def _recommend(choices: list[Choice]) -> Choice:
    """The least waste among lists of the current area that skip no more images than the current or the default one."""
    current_fill = next((choice.fill for choice in choices if choice.buckets), 0)
    fair = [choice for choice in choices if abs(choice.fill - current_fill) <= _AREA_TOLERANCE * current_fill]
    most_skipped = min(choice.skipped for choice in fair if choice is fair[0] or choice.name == "default")
    fair = [choice for choice in fair if choice.skipped <= most_skipped]
    least = min(choice.waste for choice in fair)
    return next(choice for choice in fair if choice.waste <= least + _WORTH_A_FLAG)


def _trials(plain: BucketOptions, batch_size: int) -> Iterator[tuple[str, BucketOptions]]:
    """The simplest come first, and win a near tie."""
    yield "default", plain
    if batch_size > 1:
        yield "merged", replace(plain, min_bucket_size=batch_size)
    for count in FITTED_COUNTS:
        yield f"fitted {count}", replace(plain, max_buckets=count)
    for name in PRESETS:
        yield name, replace(plain, buckets=name, min_side=None, max_side=None)


def flags(options: BucketOptions) -> list[str]:
    """The command-line words for the options that are not at their defaults."""
    words = []
    for field in fields(options):
        value = getattr(options, field.name)
        if value == field.default:
            continue
        if isinstance(value, tuple):
            value = ",".join(f"{width}x{height}" for width, height in value)
        words += ["--no-upscale"] if field.name == "upscale" else [OPTIONS[field.name].flag, str(value)]
    return words
