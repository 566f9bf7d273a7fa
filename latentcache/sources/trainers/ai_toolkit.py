"""A job of ai-toolkit, in YAML or JSON."""

from typing import Any

from latentcache.errors import BadInputError
from latentcache.sources.names import split_extension
from latentcache.sources.trainers.description import (
    NO_AUGMENTING,
    CaptionRule,
    DescribedSubset,
    InputRule,
    Keys,
    KnownKeys,
    Setting,
    as_lengths,
    as_size,
    without,
)

MARKS = ('"folder_path"', '"dataset_path"')
_KNOWN = KnownKeys(
    harmless=(
        *("batch_size", "num_workers", "prefetch_factor", "debug", "fast_image_size", "bucket_tolerance"),
        *("cache_latents", "cache_latents_to_disk", "cache_latents_num_workers", "cache_text_embeddings"),
        *("cache_tensors_to_disk", "cache_clip_vision_to_disk", "load_image_when_caching_latents"),
        *("replay_transforms", "trim_auto_frame_count_tail", "num_controls_from_same_folder", "random_triggers_max"),
    ),
    for_training=(
        *("caption_dropout_rate", "token_dropout_rate", "shuffle_tokens", "keep_tokens", "do_i2v"),
        *("network_weight", "loss_multiplier", "mask_min_value", "prior_reg"),
    ),
    refused={
        **dict.fromkeys(("augments", "augmentations", "random_scale", "flip_y"), NO_AUGMENTING),
        "invert_mask": "invert the masks' files",
        "do_audio": "sound is not stored",
        "control_from_same_folder": "a sample keeps its references; name them in control_path",
    },
)
_RESOLUTION, _FPS = 512, 24


def recognises(document: object) -> bool:
    return any("datasets" in process for process in _processes(document))


def describe(document: Any) -> list[DescribedSubset]:
    subsets, name = [], str(document["config"].get("name", "[name]"))
    for process in filter(lambda process: "datasets" in process, _processes(document)):
        datasets = process["datasets"]
        if not (isinstance(datasets, list) and datasets and all(isinstance(each, dict) for each in datasets)):
            raise BadInputError("its datasets must be a list, each entry with a folder_path")
        for dataset in datasets:
            values = {"trigger_word": process.get("trigger_word")} | {k: v for k, v in dataset.items() if v is not None}
            named = {k: v.replace("[name]", name) if isinstance(v, str) else v for k, v in values.items()}
            subsets.append(_subset(Keys(named, _KNOWN)))
    return subsets


def _processes(document: object) -> list[dict[str, Any]]:
    processes = without(without(document).get("config")).get("process")
    return list(map(without, processes)) if isinstance(processes, list) else []


def _subset(keys: Keys) -> DescribedSubset:
    folder = keys.get("folder_path", str)
    path = keys.get("dataset_path", str) or folder
    if not path:
        raise BadInputError("a dataset has no folder_path")
    if keys.get("type", str, "image") != "image":
        keys.refuse("type", "only image is read")
    if keys.get("flip_x", bool):
        keys.suggest("flip_x", flip=True)
    if keys.get("alpha_mask", bool):
        keys.suggest("alpha_mask", masks="alpha")
    if keys.get("random_crop", bool):
        keys.suggest("random_crop", crops=None)
    if keys.get("controls", object):
        keys.suggest("controls", pairs=None)
    _buckets(keys)
    inputs, is_reg, masks = _clips(keys), keys.get("is_reg", bool, False), keys.get("mask_path", str)
    is_table = split_extension(path)[1] == ".json"
    return keys.subset(
        folder=None if is_table else path,
        table=path if is_table else None,
        deep=not is_table,
        videos="frames" in keys.settings,
        repeats=max(keys.repeats("num_repeats", int), 1),
        is_reg=is_reg,
        captions=CaptionRule(
            extension=None if is_table else keys.get("caption_type", str) or keys.get("caption_ext", str) or ".txt",
            fallback=keys.get("default_caption", str) or None,
            fills_blanks=True,
            trigger=keys.get("trigger_word", str, ""),
            adds_trigger=not is_reg,
        ),
        conditioning={"mask": Setting("mask_path", masks)} if masks else {},
        controls=_controls(keys),
        lacks_controls=True,
        inputs=inputs,
    )


def _buckets(keys: Keys) -> None:
    given = keys.get("resolution", object, _RESOLUTION)
    sides = {as_size("resolution", [side, side])[0] for side in (given if isinstance(given, list) else [given])}
    keys.suggest("resolution", resolution=tuple(sorted(sides or {_RESOLUTION})))
    if keys.get("scale", float, 1) != 1:
        keys.refuse("scale", "give the resolution that you want")
    bucketed, square = keys.get("buckets", bool, True), keys.get("square_crop", bool)
    if bucketed and not square:
        keys.suggest("buckets", upscale=False)
    else:
        keys.suggest("square_crop" if square else "buckets", max_aspect=1.0, max_crop=1.0)


def _clips(keys: Keys) -> InputRule:
    (length,) = as_lengths("num_frames", [keys.get("num_frames", int, 1)])
    fps, is_automatic = keys.get("fps", float, _FPS), keys.get("auto_frame_count", bool)
    spread = keys.get("shrink_video_to_frames", bool, True) and not is_automatic
    if is_automatic:
        keys.suggest("auto_frame_count", frames=None)
    elif length > 1:
        keys.suggest("num_frames", frames=(length,))
    if "frames" in keys.settings and not spread:
        keys.suggest("fps", fps=fps)
    return InputRule(spread=spread)


def _controls(keys: Keys) -> tuple[Setting, ...]:
    """Return the folders of control images. The web page numbers them, and then `control_path` does not count."""
    numbered = [Setting(key, path) for key in (f"control_path_{n}" for n in (1, 2, 3)) if (path := keys.get(key, str))]
    given = keys.get("control_path", object) or []
    paths = given if isinstance(given, list) else [given]
    if not all(isinstance(path, str) for path in paths):
        raise BadInputError("control_path must be a folder, or a list of folders")
    if paths and not keys.get("full_size_control_images", bool, True):
        keys.suggest("full_size_control_images", pairs="control_path")
    keys.get("full_size_control_images", bool)
    return tuple(numbered or (Setting("control_path", path) for path in paths))
