"""The bucket options of `plan` and `encode`, and the buckets that they lead to."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from math import lcm

import numpy as np

from latentcache.buckets.buckets import Buckets
from latentcache.buckets.geometry import MAX_IMAGE_SIDE, MAX_SIDE
from latentcache.buckets.lists import Limits, check_limits, parse_sizes
from latentcache.buckets.presets import PUBLISHED, PUBLISHED_RESOLUTION, check_preset
from latentcache.checks import boolean, number, whole_number
from latentcache.errors import UsageError
from latentcache.sizes import Size


@dataclass(frozen=True)
class BucketOptions:
    """`buckets` is a preset's name, text such as "512x512,1024x512", or pairs. It is kept as a name or as pairs."""

    step: int = 64
    max_aspect: float = 4.0
    max_crop: float = 0.5
    upscale: bool = True
    buckets: str | Sequence[Size] | None = None
    max_buckets: int | None = None
    min_bucket_size: int | None = None
    min_side: int | None = None
    max_side: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "upscale", boolean("upscale", self.upscale))
        check_limits(self.step, self.max_aspect, self.min_side, self.max_side)
        number("--max-crop", self.max_crop, 0, 1)
        if self.max_buckets is not None:
            whole_number("--max-buckets", self.max_buckets, most=MAX_SIDE)
        if self.min_bucket_size is not None:
            whole_number("--min-bucket-size", self.min_bucket_size, most=MAX_IMAGE_SIDE)
        if isinstance(self.buckets, str) and self.buckets.strip()[:1].isalpha():
            name = self.buckets.strip().lower()
            check_preset(name, self.min_side, self.max_side)
            object.__setattr__(self, "buckets", name)
        elif self.buckets is not None:
            object.__setattr__(self, "buckets", parse_sizes(self.buckets))
            if self.min_side or self.max_side:
                raise UsageError("--min-side and --max-side do not apply to a list of sizes. Leave them out.")

    @property
    def fitted(self) -> bool:
        """Whether the list depends on the dataset."""
        return self.max_buckets is not None or self.min_bucket_size is not None


def choose_buckets(options: BucketOptions, resolution: int, multiple: int, sizes: np.ndarray) -> Buckets:
    """The buckets for images of these `sizes`, for a denoiser that needs sides divisible by `multiple`."""
    buckets = available_buckets(options, resolution, multiple)
    if options.max_buckets:
        buckets = buckets.narrow(sizes, options.max_buckets)
    if options.min_bucket_size:
        buckets = buckets.merge_thin(sizes, options.min_bucket_size)
    return buckets


def available_buckets(options: BucketOptions, resolution: int, multiple: int) -> Buckets:
    """All the buckets that the options allow, before any are chosen for a dataset."""
    o = options
    if o.buckets is None:
        step = _step(o.step, multiple)
        if o.max_buckets:
            limits = Limits(resolution, step, o.max_aspect, o.min_side, o.max_side)
            return Buckets(limits.candidates(), o.max_crop, o.upscale)
        return Buckets.generate(
            resolution, step, o.max_aspect, o.upscale, max_crop=o.max_crop, min_side=o.min_side, max_side=o.max_side
        )
    if not isinstance(o.buckets, str):
        _check_multiple(o.buckets, multiple)
        return Buckets.from_sizes(o.buckets, upscale=o.upscale, max_crop=o.max_crop)
    if o.buckets in PUBLISHED and resolution == PUBLISHED_RESOLUTION:
        _check_multiple(PUBLISHED[o.buckets], multiple)
    step = multiple if o.buckets in PUBLISHED else _step(o.step, multiple)
    return Buckets.preset(
        o.buckets, resolution, o.upscale, step=step, max_crop=o.max_crop, min_side=o.min_side, max_side=o.max_side
    )


def _step(step: int, multiple: int) -> int:
    if step % multiple:
        logging.getLogger(__name__).warning(
            "This model needs sides divisible by %d, so the step is %d, not %d.", multiple, lcm(step, multiple), step
        )
    return lcm(step, multiple)


def _check_multiple(sizes: Sequence[Size], multiple: int) -> None:
    for width, height in sizes:
        if width % multiple or height % multiple:
            raise UsageError(
                f"This model needs sides divisible by {multiple}, and bucket {width}x{height} has one that is not. "
                "Choose other --buckets."
            )
