"""Turn the settings of trainers' dataset files into the options of a run and of its subsets."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from latentcache.buckets.buckets import available_buckets
from latentcache.cache.stored_options import Origin
from latentcache.declarations import BUCKETS, REMEMBERED
from latentcache.errors import LatentCacheError, UsageError
from latentcache.models.families import Family
from latentcache.options import (
    NEED_FRAMES,
    OF_A_SUBSET,
    Options,
    same_json,
)
from latentcache.phrases import plain
from latentcache.pipeline.choices import Choices, Chosen, build_options, value_of, without
from latentcache.sources import Source
from latentcache.sources.open import open_dataset_files
from latentcache.sources.trainers.description import DescribedSubset, Setting
from latentcache.storage import Location

log = logging.getLogger(__name__)

_OF_VIDEOS = ("frames", "fps", "clips")
_OF_SAMPLES = ("flip", "validation")  # a dataset file does not force these on the sources beside it
_OF_BUCKETS = {name for name, option in REMEMBERED.items() if option.group == BUCKETS}
_IGNORED_BY_A_BUCKET_LIST = ("resolution", "step", "max_aspect", "min_side", "max_side")


class _Mention(NamedTuple):
    """A subset, as its dataset file names it one time."""

    key: str
    described: DescribedSubset
    has_videos: bool
    where: str


def apply_dataset_files(
    sources: Sequence[Location | Source], given: Choices, remembered: Choices
) -> tuple[Choices, dict[str, list[dict[str, Any]]]]:
    """Return the run's choices and `Options.subsets`. Without a dataset file, the settings of an earlier one stay."""
    earlier = {name: each for name, each in remembered.items() if each.origin in (Origin.DATASET_FILE, Origin.UNKNOWN)}
    flags = without(remembered, earlier) | given
    options = build_options(without(flags, NEED_FRAMES))  # the frames may yet come from a file
    files = open_dataset_files(sources, options.source_options)
    if not files or options.model is None:
        return remembered | given, {}

    where = " and ".join(file.file.where for file in files)
    for file in files:
        _require_applicable(file.refused, file.file.where)
    mentions = [
        _Mention(subset.key, described, subset.source.has_videos(), file.file.where)
        for file in files
        for subset in file.subsets
        for described in subset.mentions
    ]
    frames = value_of(flags, "frames") or _frames_of_all(mentions, options.family)
    usable = flags if frames else without(flags, NEED_FRAMES)
    overruled: dict[str, str] = {}
    taken = [_take_settings(each, _settings_of(each, options.family, frames), usable, overruled) for each in mentions]
    own = [build_options(usable | each) for each in taken]
    common = _common_settings(mentions, taken, own, len(files) == len(sources), where)
    whole = build_options(usable | common)
    _require_known_origins(earlier, whole, where)
    _report(common, earlier, mentions, {key: _flag_wins(name, given) for key, name in overruled.items()}, where)

    subsets: dict[str, list[dict[str, Any]]] = {}
    for mention, its in zip(mentions, own, strict=True):
        subsets.setdefault(mention.key, []).append({name: getattr(its, name) for name in OF_A_SUBSET})
    if len(files) < len(sources):
        others = build_options(usable | without(common, _OF_SAMPLES))
        subsets[""] = [{name: getattr(others, name) for name in OF_A_SUBSET}]
    return flags | common, subsets


def _require_applicable(refused: Mapping[str, str], where: str) -> None:
    if refused:
        listed = "; ".join(f"{key} ({reason})" for key, reason in refused.items())
        raise LatentCacheError(
            plain(f"{where} has settings that would change the data and cannot be applied: {listed}."),
            "Do as is said there, or take them out of a copy of the file.",
        )


def _frames_of_all(mentions: Sequence[_Mention], family: Family) -> tuple[int, ...] | None:
    """Return every length that a subset with videos asks for, and 1 if any subset has stills."""
    wishes = [each.described.settings.get("frames") for each in mentions if _takes_videos(each, family)]
    if not any(wishes):
        return None
    lengths = [length for wish in wishes if wish for length in wish.value or (1,)]
    return _lengths_for(family, (*lengths, *(1 for each in mentions if each.described.stills)))


def _takes_videos(mention: _Mention, family: Family) -> bool:
    """Tell whether its videos count. Under a model for stills, those in a folder of images are passed over."""
    return mention.has_videos and (family.takes_clips or not mention.described.stills)


def _settings_of(mention: _Mention, family: Family, frames: tuple[int, ...] | None) -> dict[str, Setting]:
    """Return a subset's settings, with its lengths first. `frames` are those of the whole run."""
    described = mention.described
    if not frames:
        return {name: each for name, each in described.settings.items() if name not in _OF_VIDEOS}
    wish = described.settings.get("frames") if _takes_videos(mention, family) else None
    if wish and wish.value:
        stills = (1,) if described.stills and described.inputs.takes_stills else ()
        wish = wish._replace(value=_lengths_for(family, (*wish.value, *stills)))
    rest = {name: each for name, each in described.settings.items() if name != "frames"}
    return {"frames": wish or Setting("frames", frames if described.videos else (1,))} | rest


def _take_settings(
    mention: _Mention, settings: Mapping[str, Setting], flags: Choices, overruled: dict[str, str]
) -> Choices:
    """Return the settings that the flags leave. `overruled` gains, by key, the flag that rules out each other one."""
    wanted, flagged = dict(settings), build_options(without(flags, NEED_FRAMES))
    for name, (key, value) in settings.items():
        if name in flags:
            del wanted[name]
            flag_value = flags[name].value if name in NEED_FRAMES else getattr(flagged, name)
            if value is not None and name in mention.described.settings and not same_json(flag_value, value):
                overruled.setdefault(key, name)
        elif value is None:
            _require_applicable({key: f"give {REMEMBERED[name].flag}"}, mention.where)
        elif name == "buckets" and (ignored := _flag_ignored_by(value, flags, flagged, settings)):
            overruled[key] = ignored
            wanted = {name: each for name, each in wanted.items() if each.key != key}  # max_crop goes with them
    if not (fault := _fault(flags, wanted)):
        return _chosen(wanted)
    clashing = [name for name in flags if name in _OF_BUCKETS]
    is_own_fault = not clashing or _fault(without(flags, clashing), without(settings, flags.keys() - clashing))
    taken: dict[str, Setting] = {}
    for name, setting in wanted.items():
        if not (cause := _fault(flags, taken | {name: setting})):
            taken[name] = setting
        elif not is_own_fault:
            overruled.setdefault(setting.key, clashing[0])
        elif cause == fault:
            _require_applicable({setting.key: fault}, mention.where)
    if is_own_fault:
        _require_applicable({"its buckets": fault}, mention.where)
    return _chosen(taken)


def _chosen(settings: Mapping[str, Setting]) -> Choices:
    return {name: Chosen(setting.value, Origin.DATASET_FILE) for name, setting in settings.items()}


def _fault(flags: Choices, settings: Mapping[str, Setting]) -> str | None:
    """Say why some settings do not go together, or with the flags and the model."""
    try:
        _check_buckets(build_options(flags | _chosen(settings)))
    except UsageError as error:
        return error.cause.rstrip(".")
    return None


def _common_settings(
    mentions: Sequence[_Mention], taken: Sequence[Choices], own: Sequence[Options], alone: bool, where: str
) -> Choices:
    """Return what the subsets' settings make of the run's: all their resolutions and lengths, and what they agree on.

    `alone` says that there is no source of another kind.
    """
    common: Choices = {}
    for name in dict.fromkeys(name for each in taken for name in each):
        concerned = [its for mention, its in zip(mentions, own, strict=True) if _concerns(name, mention)] or own
        values = {getattr(its, name) for its in concerned}
        if name in ("resolution", "frames"):
            each_one = (its.resolutions if name == "resolution" else its.frames or () for its in own)
            values = {tuple(sorted(set().union(*each_one)))}
        elif name == "flip":  # every sample has the same slots, and one that is not flipped fills them unflipped
            values = {True}
        elif name not in OF_A_SUBSET and not (len(values) == 1 and alone):
            key = next(each.described.settings[name].key for each in mentions if name in each.described.settings)
            remedy = f"give {REMEMBERED[name].flag} for all samples, or make a cache for each kind"
            _require_applicable({key: f"the subsets and sources differ in it; {remedy}"}, where)
        elif name in _OF_BUCKETS and own[0].fitted and len({getattr(its, name) for its in own}) > 1:
            raise UsageError(
                f"Buckets are fitted to a whole cache, and the subsets of {where} differ in theirs.",
                f"Give {REMEMBERED[name].flag} for all, or leave out --max-buckets and --min-bucket-size.",
            )
        if len(values) == 1:
            common[name] = Chosen(values.pop(), Origin.DATASET_FILE)
    has_list = isinstance(value_of(common, "buckets"), tuple)
    return without(common, ["buckets"]) if has_list and len(value_of(common, "resolution") or ()) > 1 else common


def _concerns(name: str, mention: _Mention) -> bool:
    if name in _OF_VIDEOS:
        return mention.has_videos
    return name not in OF_A_SUBSET or not (mention.described.validation or mention.described.is_reg)


def _flag_wins(name: str, given_now: Collection[str]) -> str:
    flag = REMEMBERED[name].flag
    return f"{flag} wins" if name in given_now else f"an earlier {flag} wins until --unset {flag[2:]}"


def _lengths_for(family: Family, asked: tuple[int, ...]) -> tuple[int, ...]:
    """Lower each length to one that the VAE takes, as trainers do."""
    return tuple(sorted({length - (length - 1) % max(family.frame_factor, 1) for length in asked}))


def _flag_ignored_by(buckets: object, flags: Choices, options: Options, settings: Mapping[str, Setting]) -> str | None:
    """Return a flag that these buckets would leave without effect."""
    if isinstance(buckets, str):  # a preset
        return "max_aspect" if "max_aspect" in flags else None
    same_resolution = "resolution" in settings and settings["resolution"].value == options.resolution
    for name in _IGNORED_BY_A_BUCKET_LIST:
        if name in flags and not (name == "resolution" and same_resolution):
            return name
    return None


def _check_buckets(options: Options) -> None:
    # A step is raised to the model's multiple later, with a warning of its own.
    multiple = options.family.multiple if isinstance(options.buckets, tuple) else 1
    for resolution in options.resolutions:
        available_buckets(options, resolution, multiple)


def _require_known_origins(earlier: Choices, options: Options, where: str) -> None:
    """Refuse to guess whether a flag overruled the dataset file, or the file has been edited since."""
    unknown = {name: choice.value for name, choice in earlier.items() if choice.origin is Origin.UNKNOWN}
    unknown = {name: value for name, value in unknown.items() if value is not None}  # which no flag gives
    differing = [name for name, value in unknown.items() if not same_json(value, getattr(options, name))]
    if not differing:
        return
    in_cache = _listed({name: unknown[name] for name in differing})
    in_file = _listed({name: getattr(options, name) for name in differing})
    unset = " ".join(f"--unset {REMEMBERED[name].flag[2:]}" for name in differing)
    raise LatentCacheError(
        plain(f"The cache has {in_cache}, but {where} leads to {in_file}, and version 0.1 did not record why."),
        f"Give the flags that made the cache once more to keep its values, or add {unset} to follow the file.",
    )


def _report(
    taken: Choices, earlier: Choices, mentions: Sequence[_Mention], overruled: Mapping[str, str], where: str
) -> None:
    """Say what has changed since the last run, and which settings the flags rule out."""
    new = {name: each.value for name, each in taken.items() if not same_json(each.value, value_of(earlier, name))}
    if new:
        log.info(plain(f"From {where}: {_listed(new)}."))
        if keys := dict.fromkeys(key for each in mentions for key in each.described.for_training):
            log.info(plain(f"These act on batches, so give them to the stream or the trainer: {', '.join(keys)}."))
    gone = without(earlier, taken)
    if names := [name for name, each in gone.items() if each.origin is Origin.DATASET_FILE]:
        log.info(plain(f"No longer from {where}, so back at the default: {', '.join(names)}."))
    if overruled:
        log.warning(plain(f"Flags overrule {where}: {', '.join(f'{key} ({why})' for key, why in overruled.items())}."))


def _listed(values: Mapping[str, object]) -> str:
    """Write options as in `resolution=512,768, buckets=96x64`."""

    def shown(value: object, separator: str) -> str:
        return separator.join(shown(each, "x") for each in value) if isinstance(value, list | tuple) else str(value)

    return ", ".join(f"{name}={shown(value, ',')}" for name, value in values.items())
