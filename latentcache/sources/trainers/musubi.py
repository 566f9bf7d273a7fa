"""The dataset `.toml` of musubi-tuner."""

from typing import Any

from latentcache.errors import BadInputError
from latentcache.sources.trainers.description import (
    CaptionRule,
    DescribedSubset,
    InputRule,
    Keys,
    KnownKeys,
    Setting,
    as_lengths,
    as_size,
    side_of,
    tables_in,
    without,
)

INPUT_KEYS = ("image_directory", "image_jsonl_file", "video_directory", "video_jsonl_file")
_KNOWN = KnownKeys(
    harmless=("batch_size", "cache_directory", "debug_dataset"),
    for_training=("fp_latent_window_size", "fp_1f_clean_indices", "fp_1f_target_index", "fp_1f_no_post"),
    refused={"multiple_target": "a sample has one target"},
)
_STEP, _STRIDE, _LONGEST = 16, 4, 129


def describe(config: dict[str, Any]) -> list[DescribedSubset]:
    general = without(config.get("general"))
    return [_subset(Keys(general | dataset, _KNOWN)) for dataset in tables_in(config, "datasets")]


def _subset(keys: Keys) -> DescribedSubset:
    if not any(key in keys for key in INPUT_KEYS):
        raise BadInputError(f"a dataset has none of {', '.join(INPUT_KEYS)}")
    videos = "video_directory" in keys or "video_jsonl_file" in keys
    kind = "video" if videos else "image"
    folder, extension = keys.get(f"{kind}_directory", str), keys.get("caption_extension", str)
    _buckets(keys, videos)
    inputs = _clips(keys) if videos else InputRule()
    control = keys.get("control_directory", str)
    _control_size(keys, has_controls=not videos and bool(control or not folder))
    return keys.subset(
        folder=folder,
        table=None if folder else keys.get(f"{kind}_jsonl_file", str),
        stills=not videos,
        videos=videos,
        repeats=keys.repeats("num_repeats", int),
        captions=CaptionRule(extension, required=not videos) if folder and extension else CaptionRule(),
        controls=(Setting("control_directory", control),) if control else (),
        controls_videos=True,
        control_column="control_path",
        inputs=inputs,
    )


def _buckets(keys: Keys, videos: bool) -> None:
    """Read the buckets. The trainer puts videos in buckets, and enlarges them, whatever the file says."""
    enabled, no_upscale = keys.get("enable_bucket", bool) or videos, keys.get("bucket_no_upscale", bool) and not videos
    if "resolution" in keys:
        size = as_size("resolution", keys.get("resolution", object))
        keys.suggest("resolution", resolution=(side_of(size),))
        if not enabled:
            keys.suggest_size("enable_bucket", size)
    if enabled:
        keys.suggest("enable_bucket", step=_STEP)
    if enabled and no_upscale:
        keys.suggest("bucket_no_upscale", upscale=False)


def _control_size(keys: Keys, has_controls: bool) -> None:
    """Read the area of control images. It is their target's, unless they keep their own."""
    keeps_size = keys.get("no_resize_control", bool)
    key = "control_resolution" if "control_resolution" in keys or keeps_size else "resolution"
    if (size := keys.get(key, object)) is not None and has_controls:
        keys.suggest(key, reference_resolution=side_of(as_size(key, size)))


def _clips(keys: Keys) -> InputRule:
    """Read the lengths of clips, each lowered to 4k+1 as the trainer does, and where they begin."""
    way, count = keys.get("frame_extraction", str, "head"), keys.get("frame_sample", int, 1)
    stride, source_fps = keys.get("frame_stride", int, 1), keys.get("source_fps", float, 0)
    targets = as_lengths("target_frames", keys.get("target_frames", list, [1]))
    (longest,) = as_lengths("max_frames", [keys.get("max_frames", int, _LONGEST)])
    if source_fps < 0:
        raise BadInputError("source_fps must be a number of frames a second")
    if way == "full":
        keys.suggest("max_frames", frames=tuple(range(1, longest + 1, _STRIDE))[longest > _STRIDE :])
        return InputRule(source_fps=source_fps)
    rules = {"head": "head", "chunk": "chunk", "uniform": f"uniform:{count}", "slide": f"slide:{stride}"}
    if way not in rules:
        raise BadInputError(f"frame_extraction must be {', '.join(rules)} or full")
    keys.suggest("target_frames", frames=tuple(sorted({length - (length - 1) % _STRIDE for length in targets})))
    if way != "head":
        keys.suggest("frame_extraction", clips=rules[way])
    return InputRule(every_length=True, source_fps=source_fps)
