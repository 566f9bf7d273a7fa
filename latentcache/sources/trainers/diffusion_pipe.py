"""The dataset `.toml` of diffusion-pipe."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from latentcache.errors import BadInputError
from latentcache.sources.trainers.description import (
    STREAM_WEIGHTS,
    CaptionRule,
    DescribedSubset,
    InputRule,
    Keys,
    KnownKeys,
    Setting,
    as_lengths,
    as_size,
    side_of,
    sizes_of_ratios,
    tables_in,
    without,
)

_KNOWN = KnownKeys(
    harmless=("shuffle_metadata", "online_captions", "cache_shuffle_delimiter"),
    for_training=("shuffle_tags", "cache_shuffle_num"),
    refused={"subsample_ratio": STREAM_WEIGHTS, "default_mask_file": "an image without a mask counts in full"},
)
_STEP, _MOST_RATIOS = 32, 1000


def describe(config: dict[str, Any]) -> list[DescribedSubset]:
    top = without(config, "directory")
    return [each for directory in tables_in(config, "directory") for each in _subsets(Keys(top | directory, _KNOWN))]


def _subsets(keys: Keys) -> Iterator[DescribedSubset]:
    """Yield a directory once for each list of buckets that it has."""
    if "path" not in keys:
        raise BadInputError("a [[directory]] has no path")
    prefix, required = keys.get("caption_prefix", str, ""), keys.get("skip_empty_caption", bool, True)
    folder, repeats = keys.get("path", str), keys.repeats("num_repeats", float)
    captions = CaptionRule(".txt", sole_table="captions.json", prefix=prefix, required=required)
    masks, controls = keys.get("mask_path", str), keys.get("control_path", str)
    for inputs in _size_buckets(keys) if "size_buckets" in keys else _ratio_buckets(keys):
        yield keys.subset(
            folder=folder,
            packed=True,
            repeats=repeats,
            captions=captions,
            conditioning={"mask": Setting("mask_path", masks)} if masks else {},
            controls=(Setting("control_path", controls),) if controls else (),
            controls_videos=True,
            inputs=inputs,
        )


def _size_buckets(keys: Keys) -> Iterator[InputRule]:
    """Suggest each length's sizes in turn. A video takes the longest length that fits it, and a still the shortest."""
    for overruled in ("resolutions", "frame_buckets", "enable_ar_bucket", "ar_buckets", "num_ar_buckets"):
        keys.get(overruled, object)
    keys.get("min_ar", float), keys.get("max_ar", float)
    buckets = keys.get("size_buckets", list)
    if not buckets or not all(isinstance(bucket, list) and len(bucket) == 3 for bucket in buckets):
        raise BadInputError("size_buckets must be a list of widths, heights and frames")
    lengths = sorted(set(as_lengths("size_buckets", [bucket[2] for bucket in buckets])))
    side = max(side_of(as_size("size_buckets", bucket[:2])) for bucket in buckets)
    for length, longer in zip(lengths, [*lengths[1:], math.inf], strict=True):
        sizes = tuple(dict.fromkeys((width, height) for width, height, frames in buckets if frames == length))
        keys.suggest("size_buckets", resolution=(side,), buckets=sizes, max_crop=1.0, frames=(length,))
        is_for_stills = length == 1 and longer < math.inf
        yield InputRule(length == lengths[0], frame_counts=(0, 0 if is_for_stills else longer - 1))


def _ratio_buckets(keys: Keys) -> Iterator[InputRule]:
    """Suggest the buckets: those of each resolution in turn, if their ratios are given."""
    sides = sorted({side_of(as_size("resolutions", each)) for each in keys.get("resolutions", list, [])})
    if sides:
        keys.suggest("resolutions", resolution=tuple(sides), step=_STEP)
    if lengths := as_lengths("frame_buckets", keys.get("frame_buckets", list, [])):
        keys.suggest("frame_buckets", frames=tuple(sorted(set(lengths))))
    least, most = keys.get("min_ar", float, 0), keys.get("max_ar", float, 0)
    key, ratios, count = "ar_buckets", keys.get("ar_buckets", list, []), keys.get("num_ar_buckets", int, 0)
    if not keys.get("enable_ar_bucket", bool):
        keys.suggest("enable_ar_bucket", max_aspect=1.0, max_crop=1.0)
        ratios = []
    elif least > 0 and most > 0:
        keys.suggest("min_ar and max_ar", max_aspect=max(most, 1 / least, 1.0), max_crop=1.0)
        if not 0 <= count <= _MOST_RATIOS:
            raise BadInputError(f"num_ar_buckets must be from 1 to {_MOST_RATIOS:,}")
        if not ratios:
            key, ratios = "num_ar_buckets", np.geomspace(least, most, count).tolist()
    if not (ratios and sides):
        yield InputRule()
        return
    for side in sides:
        keys.suggest("resolutions", resolution=(side,))
        keys.suggest(key, buckets=sizes_of_ratios(key, ratios, side, _STEP), max_crop=1.0)
        yield InputRule()
