"""SimpleTuner's `multidatabackend.json`."""

import math
from dataclasses import replace
from typing import Any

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
    sizes_of_ratios,
    without,
)

MARKS = ('"instance_data_dir"', '"dataset_type"', '"caption_strategy"')
_KNOWN = KnownKeys(
    harmless=(
        *("id", "text_embeds", "image_embeds", "conditioning_image_embeds", "cache_dir_conditioning_image_embeds"),
        *("cache_dir", "cache_dir_vae", "cache_file_suffix", "hash_filenames", "preserve_data_backend_cache"),
        *("vae_cache_clear_each_epoch", "vae_cache_ondemand", "vae_cache_disable", "skip_file_discovery"),
        *("metadata_backend", "metadata_update_interval", "train_batch_size", "conditioning_image_embed_batch_size"),
        *("delete_unwanted_images", "delete_problematic_images", "maximum_image_size", "video.bucket_strategy"),
    ),
    for_training=(
        *("probability", "ignore_epochs", "start_epoch", "start_step", "end_epoch", "end_step", "caption_shuffle"),
        *("timestep_sampling_offset", "slider_strength", "video.is_i2v"),
    ),
    refused={
        "max_num_samples": STREAM_WEIGHTS,
        "conditioning": "make those images first, and name their dataset in conditioning_data",
        "audio": "sound is not stored",
        "video.frame_interval": "name the lengths with --frames",
    },
)
_OF_SAMPLES = ("image", "video", "eval")
_ROLES = {"mask": "mask", "controlnet": "pair"}
_STEP = 64


def recognises(document: object) -> bool:
    first = without(document[0]) if isinstance(document, list) and document else {}
    return "instance_data_dir" in first or ("type" in first and any(mark.strip('"') in first for mark in MARKS))


def describe(document: Any) -> list[DescribedSubset]:
    backends = [each for each in map(without, document) if not (each.get("disabled") or each.get("disable"))]
    if any(each.get("caption_filter_list") for each in backends):
        raise BadInputError("caption_filter_list cannot be applied; edit the captions, and remove it")
    by_id = {str(each.get("id")): each for each in backends}
    subsets = []
    for backend in backends:
        if backend.get("dataset_type", "image") in _OF_SAMPLES:
            video = {f"video.{key}": value for key, value in without(backend.get("video")).items()}
            subsets.append(_subset(Keys(without(backend, "video") | video, _KNOWN), by_id))
    if not subsets:
        raise BadInputError("it has no dataset of images or videos that is turned on")
    return subsets


def _folder(keys: Keys) -> str:
    if (kind := keys.get("type", str, "local")) != "local":
        raise BadInputError(f"only the type local is read, not {kind!r:.40}; give its files as the source")
    if not (folder := keys.get("instance_data_dir", str)):
        raise BadInputError("a dataset has no instance_data_dir")
    return folder


def _subset(keys: Keys, by_id: dict[str, dict[str, Any]]) -> DescribedSubset:
    folder, kind = _folder(keys), keys.get("dataset_type", str, "image")
    conditioning, controls = {}, []
    named = keys.get("conditioning_data", object) or []
    for name in named if isinstance(named, list) else [named]:
        if str(name) not in by_id:
            raise BadInputError(f"conditioning_data names {name!r:.60}, which is no dataset that is turned on")
        other = Keys(by_id[str(name)], _KNOWN)
        role = _ROLES.get(other.get("conditioning_type", str, "controlnet"))
        setting = Setting(str(name), _folder(other))
        if role in conditioning:
            keys.refuse("conditioning_data", f"a sample has one {role}")
        elif role:
            conditioning[role] = setting
        else:
            controls.append(setting)
    inputs = _sizes(keys)
    return keys.subset(
        folder=folder,
        deep=True,
        mirrored=True,
        stills=kind != "video",
        videos=kind == "video",
        repeats=keys.repeats("repeats", int) + 1 if "repeats" in keys else 1,  # it counts the further showings
        validation=kind == "eval",
        is_reg=True in [keys.get(f"is_regulari{letter}ation_data", bool) for letter in "sz"],
        captions=_captions(keys),
        conditioning=conditioning,
        controls=tuple(controls),
        inputs=_clips(keys, inputs) if kind == "video" else inputs,
    )


def _captions(keys: Keys) -> CaptionRule:
    strategy, prompts = keys.get("caption_strategy", str), keys.get("instance_prompt", object)
    prompt = "\n".join(map(str, prompts)) if isinstance(prompts, list) else keys.get("instance_prompt", str, "")
    is_only, is_prefix = keys.get("only_instance_prompt", bool), keys.get("prepend_instance_prompt", bool)
    is_whole, prefix = keys.get("disable_multiline_split", bool), f"{prompt} " if is_prefix and prompt else ""
    if strategy == "instanceprompt" or is_only:
        if not prompt:
            raise BadInputError("a dataset whose caption is its instance_prompt has none")
        return CaptionRule(".txt", fixed=prompt, lines="each" if isinstance(prompts, list) else "all")
    if strategy == "filename":
        return CaptionRule(".txt", from_file_name=True, underscores=" ", prefix=prefix)
    if strategy == "textfile":
        return CaptionRule(".txt", required=True, prefix=prefix, lines="all" if is_whole else "each")
    raise BadInputError(
        "each caption_strategy must be textfile, filename or instanceprompt; a table of captions can be the source"
    )


def _sizes(keys: Keys) -> InputRule:
    """Suggest the buckets, and return the sizes of the images that are taken."""
    unit = keys.get("resolution_type", str, "pixel_area")
    if unit not in ("pixel", "pixel_area", "area"):
        raise BadInputError("resolution_type must be pixel, pixel_area or area")
    given, least = keys.get("resolution", float, 0), keys.get("minimum_image_size", float, 0)
    if not 0 <= min(given, least) <= max(given, least) < 1 << 20:
        raise BadInputError("resolution and minimum_image_size must be sizes in the unit of resolution_type")
    side = round(math.sqrt(given * 1e6) / _STEP) * _STEP if unit == "area" else round(given)
    if side:
        keys.suggest("resolution", resolution=(side,))

    is_cropped, shape = keys.get("crop", bool), keys.get("crop_aspect", str, "square")
    ratios, style = keys.get("crop_aspect_buckets", list), keys.get("crop_style", str, "center")
    if keys.get("target_downsample_size", float, given) != given and is_cropped:
        keys.refuse("target_downsample_size", "images are resized to cover their buckets; set it to the resolution")
    if is_cropped and style not in ("center", "centre", "random"):
        keys.refuse("crop_style", "crops are centred, or spread with --crops")
    if is_cropped and shape == "square":
        keys.suggest("crop_aspect", max_aspect=1.0, max_crop=1.0)
    elif unit == "pixel":
        keys.refuse("resolution_type", "buckets are of one area, not one shorter side; use pixel_area")
    elif is_cropped and shape == "random":
        keys.refuse("crop_aspect", "an image has one bucket; use closest")
    elif is_cropped and shape == "closest" and ratios and side:
        sizes = sizes_of_ratios("crop_aspect_buckets", ratios, side, _STEP)
        keys.suggest("crop_aspect_buckets", buckets=sizes, max_crop=1.0)
    return InputRule(
        least_side=round(least) if unit == "pixel" else 0,
        least_area=round({"pixel": 0, "pixel_area": least**2, "area": least * 1e6}[unit]),
        aspects=(keys.get("minimum_aspect_ratio", float, 0), keys.get("maximum_aspect_ratio", float) or math.inf),
    )


def _clips(keys: Keys, inputs: InputRule) -> InputRule:
    length = keys.get("video.num_frames", int)
    keys.suggest("video.num_frames", frames=tuple(as_lengths("num_frames", [length])) if length else None)
    counts = keys.get("video.min_frames", int, 0), keys.get("video.max_frames", int) or math.inf
    return replace(inputs, source_fps=0, frame_counts=counts)
