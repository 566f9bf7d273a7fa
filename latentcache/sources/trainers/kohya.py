"""The dataset `.toml` of kohya's sd-scripts."""

from dataclasses import replace
from typing import Any

from latentcache.errors import BadInputError
from latentcache.sources.trainers.description import (
    NO_AUGMENTING,
    CaptionRule,
    DescribedSubset,
    Keys,
    KnownKeys,
    as_size,
    side_of,
    tables_in,
    without,
)

_KNOWN = KnownKeys(
    harmless=("batch_size", "cache_info", "debug_dataset", "validation_seed", "token_warmup_min"),
    for_training=(
        *("shuffle_caption", "keep_tokens", "token_warmup_step", "network_multiplier", "custom_attributes"),
        *("caption_dropout_rate", "caption_dropout_every_n_epochs", "caption_tag_dropout_rate"),
    ),
    refused=dict.fromkeys(("color_aug", "face_crop_aug_range"), NO_AUGMENTING),
)
_BUCKET_LIMITS = {"bucket_reso_steps": "step", "min_bucket_reso": "min_side", "max_bucket_reso": "max_side"}


def describe(config: dict[str, Any]) -> list[DescribedSubset]:
    """Return the subsets, each with the keys of its dataset and of `[general]` too."""
    general = without(config.get("general"))
    return [
        _subset(Keys(general | without(dataset, "subsets") | subset, _KNOWN))
        for dataset in tables_in(config, "datasets")
        for subset in tables_in({"datasets.subsets": dataset.get("subsets")}, "datasets.subsets")
    ]


def _subset(keys: Keys) -> DescribedSubset:
    if "image_dir" not in keys and "metadata_file" not in keys:
        raise BadInputError("a subset has neither image_dir nor metadata_file")
    is_reg, share = keys.get("is_reg", bool, False), keys.get("validation_split", float, 0)
    if not 0 <= share <= 1:
        raise BadInputError("validation_split must be from 0 to 1")
    if 0 < share < 1 and not is_reg:
        keys.suggest("validation_split", validation=share)
    if keys.get("flip_aug", bool):
        keys.suggest("flip_aug", flip=True)
    if keys.get("alpha_mask", bool):
        keys.suggest("alpha_mask", masks="alpha")
    if keys.get("random_crop", bool):
        keys.suggest("random_crop", crops=None)
    if keys.get("resize_interpolation", str, "lanczos") != "lanczos":
        keys.refuse("resize_interpolation", "images are resized with Lanczos")
    _buckets(keys)
    conditioning = keys.get("conditioning_data_dir", str)
    return keys.subset(
        folder=keys.get("image_dir", str),
        table=keys.get("metadata_file", str),
        repeats=keys.repeats("num_repeats", int),
        validation=share == 1 and not is_reg,
        is_reg=is_reg,
        captions=_captions(keys),
        # It holds masks or control images, as the training script decides.
        offered={"conditioning_data_dir": conditioning} if conditioning else {},
    )


def _buckets(keys: Keys) -> None:
    """Read the buckets. Without `enable_bucket` nothing is known, since it may be a flag of the training script."""
    size = as_size("resolution", keys.get("resolution", object)) if "resolution" in keys else None
    if size:
        keys.suggest("resolution", resolution=(side_of(size),))
    enabled, no_upscale = keys.get("enable_bucket", bool), keys.get("bucket_no_upscale", bool)
    limits = {key: keys.get(key, int) for key in _BUCKET_LIMITS if key in keys}
    if enabled is False:
        if size:
            keys.suggest_size("enable_bucket", size)
        else:
            keys.suggest("enable_bucket", max_aspect=1.0, max_crop=1.0)
        return
    if enabled:
        keys.suggest("enable_bucket", buckets="kohya")
    if no_upscale:
        keys.suggest("bucket_no_upscale", upscale=False)
    for key, value in limits.items():
        keys.suggest(key, **{_BUCKET_LIMITS[key]: value})


def _captions(keys: Keys) -> CaptionRule:
    prefix, suffix = keys.get("caption_prefix", str, ""), keys.get("caption_suffix", str, "")
    extension = keys.get("caption_extension", str)
    rule = CaptionRule(
        extension=None if "metadata_file" in keys else extension or None,
        fallback=keys.get("class_tokens", str),
        prefix=prefix and f"{prefix} ",
        suffix=suffix and f" {suffix}",
        tag_separator=keys.get("caption_separator", str, ","),
    )
    marks = {key: mark for key in ("keep_tokens_separator", "secondary_separator") if (mark := keys.get(key, str))}
    if keys.get("shuffle_caption", bool) and rule.tag_separator.strip() not in ("", ","):
        marks["caption_separator"] = rule.tag_separator
    rule = replace(rule, lines="wildcards" if keys.get("enable_wildcard", bool) else "first")
    preferred = None if extension or "metadata_file" in keys else ".caption"
    return replace(rule, preferred=preferred, marks=tuple(marks.values()))
