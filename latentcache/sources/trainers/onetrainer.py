"""OneTrainer's `concepts.json`, and a training configuration that holds or names its concepts."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from latentcache.errors import BadInputError
from latentcache.sources.masks import ONETRAINER_SUFFIXES
from latentcache.sources.tables.rows import parse_json
from latentcache.sources.trainers.description import (
    NO_AUGMENTING,
    STREAM_WEIGHTS,
    CaptionRule,
    DescribedSubset,
    Keys,
    KnownKeys,
    side_of,
    without,
)

MARKS = ('"prompt_source"', '"balancing"', '"include_subdirectories"', '"concept_file_name"', '"concepts"')
_CONCEPT_KEYS = ("balancing", "include_subdirectories")
_OF_THE_TRAINING = ("resolution", "aspect_ratio_bucketing", "frames", "masked_training", "custom_conditioning_image")
_COLOURS_AND_ANGLES = ("rotate", "brightness", "contrast", "saturation", "hue")
_KNOWN = KnownKeys(
    harmless=("__version", "name", "seed", "concept_stats", "text_variations"),
    for_training=("enable_tag_shuffling", "tag_dropout_enable", "caps_randomize_enable"),
    refused={f"enable_{way}_{what}": NO_AUGMENTING for way in ("random", "fixed") for what in _COLOURS_AND_ANGLES},
)
_MOST_CROPS = 16
_READ_INSIDE = ("prompt_source", "prompt_path", "resolution_override")
_SIZE = re.compile(r"\s*([1-9][0-9]{0,4})\s*(?:x\s*([1-9][0-9]{0,4})\s*)?")


def recognises(document: object) -> bool:
    if isinstance(document, dict):
        return "concept_file_name" in document or recognises(document.get("concepts") or None)
    first = document[0] if isinstance(document, list) and document else None
    if not (isinstance(first, dict) and "path" in first):
        return False
    return any(key in first for key in _CONCEPT_KEYS) or "prompt_source" in without(first.get("text"))


def describe(document: Any, read_text: Callable[[str], str]) -> list[DescribedSubset]:
    """Return a subset for each concept. `read_text` reads a file that the document names."""
    training, concepts = {key: value for key, value in without(document).items() if key in _OF_THE_TRAINING}, document
    if isinstance(document, dict):
        concepts = document.get("concepts") or parse_json(read_text(str(document.get("concept_file_name"))))
    if not (isinstance(concepts, list) and concepts and all(isinstance(concept, dict) for concept in concepts)):
        raise BadInputError("it has no list of concepts")
    return [_subset(Keys(training | _flattened(concept), _KNOWN), read_text) for concept in concepts]


def _flattened(concept: dict[str, Any]) -> dict[str, Any]:
    """Return a concept's keys on one level. Of augmentations only the switches count: a strength is always saved."""
    inside = without(concept.get("image")) | without(concept.get("text"))
    counting = {k: v for k, v in inside.items() if k in _READ_INSIDE or "enable" in k}
    return without(concept, "image", "text") | counting


def _subset(keys: Keys, read_text: Callable[[str], str]) -> DescribedSubset:
    enabled, kind = keys.get("enabled", bool, True), keys.get("type", str, "STANDARD")
    if enabled and not keys.get("path", str):
        raise BadInputError("a concept has no path")
    if keys.get("balancing_strategy", str, "REPEATS") == "REPEATS":
        repeats = keys.repeats("balancing" if "balancing" in keys else "repeats", float)
    else:
        repeats = 1
        keys.refuse("balancing", f"it counts samples; {STREAM_WEIGHTS}")
    is_weighted = keys.get("loss_weight", float, 1) != 1
    _settings(keys)
    subset = keys.subset(
        folder=keys.get("path", str, ""),
        deep=keys.get("include_subdirectories", bool, False),
        repeats=repeats if enabled else 0,
        validation=keys.get("validation_concept", bool, False) or kind == "VALIDATION",
        is_reg=kind == "PRIOR_PREDICTION",
        captions=_captions(keys, read_text) if enabled else CaptionRule(),
    )
    return replace(subset, for_training=(*subset.for_training, "loss_weight")) if is_weighted else subset


def _captions(keys: Keys, read_text: Callable[[str], str]) -> CaptionRule:
    source, path = keys.get("prompt_source", str), keys.get("prompt_path", str, "")
    if source == "concept":
        return CaptionRule(".txt", fixed=read_text(path), lines="each")
    return CaptionRule(".txt", from_file_name=source == "filename", lines="each")


def _settings(keys: Keys) -> None:
    variations = keys.get("image_variations", int, 1)  # the crops that OneTrainer caches of each image
    if keys.get("enable_crop_jitter", bool) and variations > 1:
        keys.suggest("image_variations", crops=min(variations, _MOST_CROPS))
    if keys.get("enable_random_flip", bool):
        keys.suggest("enable_random_flip", flip=True)
    if keys.get("masked_training", bool):
        keys.suggest("masked_training", masks=ONETRAINER_SUFFIXES["mask"])
    if keys.get("custom_conditioning_image", bool):
        keys.suggest("custom_conditioning_image", pairs=ONETRAINER_SUFFIXES["pair"])
    if (frames := str(keys.get("frames", object, ""))).isdecimal():
        keys.suggest("frames", frames=(int(frames),))
    written = {key: keys.get(key, object) for key in ("resolution", "resolution_override")}
    key = "resolution_override" if keys.get("enable_resolution_override", bool) else "resolution"
    bucketing = keys.get("aspect_ratio_bucketing", bool)
    if written[key] is None:
        return
    found = [_SIZE.fullmatch(part) for part in str(written[key]).split(",")]
    sizes = [(int(match[1]), int(match[2] or match[1])) for match in found if match]
    if len(sizes) < len(found):
        raise BadInputError(f"{key} must be like 512, 512,768 or 768x512")
    keys.suggest(key, resolution=tuple(sorted(set(map(side_of, sizes)))))
    if "x" in str(written[key]):
        keys.suggest_size(key, sizes[0])
    elif bucketing is False:
        keys.suggest("aspect_ratio_bucketing", max_aspect=1.0, max_crop=1.0)
    elif bucketing:
        keys.suggest("aspect_ratio_bucketing", buckets="onetrainer")
