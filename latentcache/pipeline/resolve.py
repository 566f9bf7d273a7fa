"""Decide a run's options, and record where each value came from.

From the strongest to the weakest, a value comes from:

1. a flag of this run;
2. a flag of an earlier run, which the cache remembers until `--unset`;
3. the checkpoint, for the models, or a trainer's dataset file, for the data;
4. the default.

Each subset of a dataset file has its own values, and a setting that cannot be applied stops the run.
Dataset files are read in every run, so an update has the options that a new cache would get from the same flags.
"""

import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from latentcache.buckets.buckets import available_buckets
from latentcache.cache import legacy
from latentcache.cache.stand_ins import is_location
from latentcache.cache.stored_options import Origin, StoredOptions
from latentcache.checks import as_builtin
from latentcache.declarations import BUCKETS, REMEMBERED
from latentcache.errors import LatentCacheError, UsageError
from latentcache.models.families import CUSTOM, FAMILIES, Family, get_family
from latentcache.models.files import HubUnreachableError, locate, locations_of
from latentcache.models.pipelines import check_checkpoint
from latentcache.models.single_file import SingleFile, is_single_file
from latentcache.models.text.loading import holds_encoders
from latentcache.models.vae.loading import holds_vae
from latentcache.options import (
    MODULE,
    NEED_FRAMES,
    OF_A_SUBSET,
    Options,
    absolute,
    absolute_locations,
    is_object,
    remembered_values,
    same_json,
)
from latentcache.phrases import plain
from latentcache.sources import Source
from latentcache.sources.open import open_dataset_files
from latentcache.sources.trainers.description import DescribedSubset, Setting
from latentcache.storage import Location

log = logging.getLogger(__name__)

T = TypeVar("T")

_STEP_OF_CLIPS = 32  # which gives the sizes that Wan is trained at, 832x480 and 1280x704
_BELONG_TO_MODEL = ("checkpoint", "vae", "text_encoder", "max_tokens", "latent_form")
_DECIDE_THE_FORM = ("model", "checkpoint", "vae", "frames")
_OF_VIDEOS = ("frames", "fps", "clips")
_OF_SAMPLES = ("flip", "validation")  # a dataset file does not force these on the sources beside it
_OF_BUCKETS = {name for name, option in REMEMBERED.items() if option.group == BUCKETS}
_IGNORED_BY_A_BUCKET_LIST = ("resolution", "step", "max_aspect", "min_side", "max_side")


class _Chosen(NamedTuple):
    value: Any
    origin: Origin


_Choices = dict[str, _Chosen]  # by the name of a field of `Options`


def resolve_options(
    sources: Sequence[Location | Source],
    flags: Mapping[str, object],
    stored: StoredOptions | None = None,
    unset: Sequence[str] = (),
    find_form: Callable[[Options], tuple[int, ...]] | None = None,
) -> Options:
    """Return the options of a run. A flag that is None was not given, and `stored` are those of an existing cache.

    `find_form` returns the latent form of a custom model's VAE, on which a dataset file's lengths depend.
    """
    stored = stored or StoredOptions()
    forgotten = {name.lstrip("-").replace("-", "_") for name in unset}
    if unknown := (flags.keys() | forgotten) - REMEMBERED.keys():
        known = ", ".join(sorted(REMEMBERED))
        raise UsageError(f"encode has no option {min(unknown)!r}. Those that a cache keeps: {known}.")

    given = _from_flags(flags)
    given |= _from_checkpoint_header(given, stored)
    remembered = _from_cache(stored, given, forgotten)
    if find_form and (model := _value(remembered | given, "model")) and get_family(model) is CUSTOM:
        of_vae = {name: each for name, each in (remembered | given).items() if name in _DECIDE_THE_FORM}
        form = find_form(_build(_apply_model_files(of_vae, given, stored)))
        remembered["latent_form"] = _Chosen(form, Origin.DEFAULT)
    choices, subsets = _apply_dataset_files(sources, given, remembered)
    if _value(choices, "frames") is None:  # the options for videos go with it, unless they are given now
        choices = _without(choices, set(NEED_FRAMES) - given.keys())
    return replace(_build(_apply_model_files(choices, given, stored)), subsets=subsets)


def _build(choices: _Choices) -> Options:
    """Check the chosen values, and fill in the defaults."""
    values = {name: choice.value for name, choice in choices.items()}
    if values.get("frames"):
        values.setdefault("step", _STEP_OF_CLIPS)
    origins = {name: choices[name].origin for name in REMEMBERED if name in choices}
    return Options.checked(values | {"origins": origins})


def _value(choices: _Choices, name: str) -> Any:
    return choices[name].value if name in choices else None


def _without(choices: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    return {name: choice for name, choice in choices.items() if name not in names}


# Flags


def _from_flags(flags: Mapping[str, object]) -> _Choices:
    given = {name: _Chosen(_storable(name, value), Origin.FLAG) for name, value in flags.items() if value is not None}
    if "text_encoder" in given:
        given.setdefault("text_embeddings", _Chosen(True, Origin.FLAG))
    return given


def _storable(name: str, value: Any) -> Any:
    """Return a keyword's value as JSON that does not depend on the working folder."""
    if name == "dtype":
        return str(as_builtin(value)).removeprefix("torch.")
    if name == "checkpoint" and not isinstance(value, str | os.PathLike):
        raise UsageError("checkpoint must be a file. A loaded pipeline's parts go in vae= and text_encoder=.")
    if name == "text_encoder" and not is_object(value):
        return absolute_locations(value)
    if name in ("checkpoint", "vae", "text_encoder"):
        return MODULE if is_object(value) else absolute(value)
    if name == "pairs" and isinstance(value, list | tuple):
        raise UsageError("pairs takes one folder or name, as a sample has one pair.", "Give several as references.")
    if name == "references":
        each = value if isinstance(value, list | tuple) else [value]
        return [absolute(one) if isinstance(one, str | os.PathLike) else one for one in each]
    if name in ("masks", "pairs") and value != "alpha" and not is_object(value):
        return absolute(value)
    return value


# The cache


def _from_cache(stored: StoredOptions, given: _Choices, unset: set[str]) -> _Choices:
    """Return what a cache remembers, less what this run unsets or replaces."""
    if not stored:
        return {}
    values = remembered_values(stored)
    origins = _presumed_origins(stored, values) if stored.origins is None else stored.origins
    origins |= dict.fromkeys(values.keys() - REMEMBERED.keys(), Origin.DEFAULT)  # what runs found, such as classes
    forgotten = unset | given.keys()
    if "model" in given and get_family(given["model"].value).name != stored.model:
        forgotten |= set(_BELONG_TO_MODEL)
    if "labels" in unset:
        forgotten.add("classes")
    remembered = {name: _Chosen(value, origins[name]) for name, value in values.items() if name in origins}
    return _without(remembered, forgotten)


def _presumed_origins(stored: StoredOptions, values: Mapping[str, Any]) -> dict[str, Origin]:
    """Tell the origins in a cache that does not record them, as far as its values and its sources allow."""
    perhaps_from_file = legacy.options_that_files_could_set(stored.sources)
    origins = {}
    for name in values.keys() & REMEMBERED.keys():
        is_folder = name in ("masks", "pairs") and is_location(str(values[name]))  # which only a flag names
        if name in perhaps_from_file and not is_folder:
            origins[name] = Origin.UNKNOWN
        elif name == "step" or not same_json(values[name], REMEMBERED[name].default):  # the default step varies
            origins[name] = Origin.FLAG
    return origins


# Dataset files


class _Mention(NamedTuple):
    """A subset, as its dataset file names it one time."""

    key: str
    described: DescribedSubset
    has_videos: bool
    where: str


def _apply_dataset_files(
    sources: Sequence[Location | Source], given: _Choices, remembered: _Choices
) -> tuple[_Choices, dict[str, list[dict[str, Any]]]]:
    """Return the run's choices and `Options.subsets`. Without a dataset file, the settings of an earlier one stay."""
    earlier = {name: each for name, each in remembered.items() if each.origin in (Origin.DATASET_FILE, Origin.UNKNOWN)}
    flags = _without(remembered, earlier) | given
    options = _build(_without(flags, NEED_FRAMES))  # the frames may yet come from a file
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
    frames = _value(flags, "frames") or _frames_of_all(mentions, options.family)
    usable = flags if frames else _without(flags, NEED_FRAMES)
    overruled: dict[str, str] = {}
    taken = [_take_settings(each, _settings_of(each, options.family, frames), usable, overruled) for each in mentions]
    own = [_build(usable | each) for each in taken]
    common = _common_settings(mentions, taken, own, len(files) == len(sources), where)
    whole = _build(usable | common)
    _require_known_origins(earlier, whole, where)
    _report(common, earlier, mentions, {key: _flag_wins(name, given) for key, name in overruled.items()}, where)

    subsets: dict[str, list[dict[str, Any]]] = {}
    for mention, its in zip(mentions, own, strict=True):
        subsets.setdefault(mention.key, []).append({name: getattr(its, name) for name in OF_A_SUBSET})
    if len(files) < len(sources):
        others = _build(usable | _without(common, _OF_SAMPLES))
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
    mention: _Mention, settings: Mapping[str, Setting], flags: _Choices, overruled: dict[str, str]
) -> _Choices:
    """Return the settings that the flags leave. `overruled` gains, by key, the flag that rules out each other one."""
    wanted, flagged = dict(settings), _build(_without(flags, NEED_FRAMES))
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
    is_own_fault = not clashing or _fault(_without(flags, clashing), _without(settings, flags.keys() - clashing))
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


def _chosen(settings: Mapping[str, Setting]) -> _Choices:
    return {name: _Chosen(setting.value, Origin.DATASET_FILE) for name, setting in settings.items()}


def _fault(flags: _Choices, settings: Mapping[str, Setting]) -> str | None:
    """Say why some settings do not go together, or with the flags and the model."""
    try:
        _check_buckets(_build(flags | _chosen(settings)))
    except UsageError as error:
        return error.cause.rstrip(".")
    return None


def _common_settings(
    mentions: Sequence[_Mention], taken: Sequence[_Choices], own: Sequence[Options], alone: bool, where: str
) -> _Choices:
    """Return what the subsets' settings make of the run's: all their resolutions and lengths, and what they agree on.

    `alone` says that there is no source of another kind.
    """
    common: _Choices = {}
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
            common[name] = _Chosen(values.pop(), Origin.DATASET_FILE)
    has_list = isinstance(_value(common, "buckets"), tuple)
    return _without(common, ["buckets"]) if has_list and len(_value(common, "resolution") or ()) > 1 else common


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


def _flag_ignored_by(buckets: object, flags: _Choices, options: Options, settings: Mapping[str, Setting]) -> str | None:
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


def _require_known_origins(earlier: _Choices, options: Options, where: str) -> None:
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
    taken: _Choices, earlier: _Choices, mentions: Sequence[_Mention], overruled: Mapping[str, str], where: str
) -> None:
    """Say what has changed since the last run, and which settings the flags rule out."""
    new = {name: each.value for name, each in taken.items() if not same_json(each.value, _value(earlier, name))}
    if new:
        log.info(plain(f"From {where}: {_listed(new)}."))
        if keys := dict.fromkeys(key for each in mentions for key in each.described.for_training):
            log.info(plain(f"These act on batches, so give them to the stream or the trainer: {', '.join(keys)}."))
    gone = _without(earlier, taken)
    if names := [name for name, each in gone.items() if each.origin is Origin.DATASET_FILE]:
        log.info(plain(f"No longer from {where}, so back at the default: {', '.join(names)}."))
    if overruled:
        log.warning(plain(f"Flags overrule {where}: {', '.join(f'{key} ({why})' for key, why in overruled.items())}."))


def _listed(values: Mapping[str, object]) -> str:
    """Write options as in `resolution=512,768, buckets=96x64`."""

    def shown(value: object, separator: str) -> str:
        return separator.join(shown(each, "x") for each in value) if isinstance(value, list | tuple) else str(value)

    return ", ".join(f"{name}={shown(value, ',')}" for name, value in values.items())


# The checkpoint


def _from_checkpoint_header(given: _Choices, stored: StoredOptions) -> _Choices:
    """Return what a --checkpoint of this run implies: its family and, if it is new to the cache, text embeddings."""
    checkpoint = _value(given, "checkpoint")
    if checkpoint is None:
        return {}
    root = locate(checkpoint, "--checkpoint")
    file = SingleFile(root) if is_single_file(root) else None
    if file and file.tensors and all("lora" in name or name.endswith(".alpha") for name in file.tensors):
        raise UsageError(f"{root.location} is a LoRA. Give --checkpoint the whole model that it was trained on.")

    implied: _Choices = {}
    model, found = _value(given, "model") or stored.model, file.family if file else None
    if found and not (model and _is_compatible(get_family(model), get_family(found))):
        if "model" in given:
            raise UsageError(f"{root.location} is a checkpoint of {found}, not of {model}. Leave out --model.")
        model = found
    if model is None:
        raise UsageError(f"{root.location} does not show which family it is of. Name that with --model.")
    if file is None:
        check_checkpoint(model, root)
    elif found and "model" not in given and checkpoint != stored.checkpoint:
        _require_no_edit_model(get_family(model), root.location, "references" in given)
    if "model" not in given:
        origin = (stored.origins or {}).get("model") if model == stored.model else None
        implied["model"] = _Chosen(model, origin or Origin.CHECKPOINT)
    if checkpoint != stored.checkpoint and "text_embeddings" not in given and get_family(model).has_text:
        implied["text_embeddings"] = _Chosen(True, Origin.CHECKPOINT)
    return implied


def _require_no_edit_model(base: Family, checkpoint: str, has_references: bool) -> None:
    """Stop if a file that is taken for a base model's seems to be its edit model's, which has the same tensors."""
    for edit in FAMILIES.values() if base.marker and not base.references else ():
        if edit.references and edit.marker == base.marker:
            alike = f"{checkpoint} may be of {base.name} or of {edit.name}, whose files look alike."
            if has_references or edit.name.rpartition("-")[2] in os.path.basename(checkpoint).lower():
                raise UsageError(alike, "Name its family with --model.")
            log.info(f"{alike} It is taken for {base.name}; --model names the other.")


def _is_compatible(family: Family, found: Family) -> bool:
    """Tell whether two families differ at most in their denoisers, as SD3 and SD3.5 do, or have files that look
    alike, as an edit model and its base do. Then --model decides.
    """
    return family.is_custom or (family.vae, family.text) == (found.vae, found.text) or family.marker == found.marker


def _apply_model_files(choices: _Choices, given: _Choices, stored: StoredOptions) -> _Choices:
    """Take the VAE and the text encoders from the checkpoint, or the encoders from beside --vae, unless flags say."""
    options = _build(choices)
    if stored.model != options.model:
        stored = StoredOptions()
    if options.checkpoint == MODULE:  # a copy on another machine
        return choices
    is_new = options.checkpoint != stored.checkpoint
    if is_new:
        choices = _without_earlier_checkpoint(choices, given, stored.checkpoint)
        options = _build(choices)
    if options.checkpoint:
        return choices | _from_checkpoint(options, options.checkpoint, is_new)
    if options.text_embeddings and "text_encoder" not in given:
        return choices | _from_vae_files(options, stored)
    return choices


def _without_earlier_checkpoint(choices: _Choices, given: _Choices, earlier: str | None) -> _Choices:
    """Drop the parts that the earlier checkpoint gave. A cache's first checkpoint replaces whatever it had."""
    choices = dict(choices)
    for name in ("vae", "text_encoder"):
        if name in choices and name not in given:
            locations, origin = choices.pop(name)
            if earlier and (others := [each for each in locations_of(locations) if each != earlier]):
                choices[name] = _Chosen(_one_or_several(others), origin)
    return choices


def _from_checkpoint(options: Options, checkpoint: str, is_new: bool) -> _Choices:
    parts: _Choices = {}
    encoders = locations_of(options.text_encoder)
    if checkpoint in (options.vae, *encoders):
        locate(checkpoint, "--checkpoint")  # if it has moved, that is the option to give
    if options.vae is None and holds_vae(locate(checkpoint, "--checkpoint")):
        parts["vae"] = _Chosen(checkpoint, Origin.CHECKPOINT)
    elif options.vae is None and is_new:
        _require_some_model(options.family, checkpoint)
        log.warning(f"{checkpoint} holds no VAE, so that of {options.family.default_vae} is used. --vae names another.")
    if options.text_embeddings and checkpoint not in encoders and all(map(_is_single_file, encoders)):
        origin = Origin.FLAG if encoders else Origin.CHECKPOINT
        parts["text_encoder"] = _Chosen(_one_or_several([*encoders, checkpoint]), origin)
    return parts


def _require_some_model(family: Family, checkpoint: str) -> None:
    root = locate(checkpoint, "--checkpoint")
    if not (is_single_file(root) and SingleFile(root).family) and not _has_encoders(family, checkpoint):
        raise LatentCacheError(
            f"{checkpoint} holds no denoiser, VAE or text encoder of {family.name}. Give --checkpoint a whole model."
        )


def _from_vae_files(options: Options, stored: StoredOptions) -> _Choices:
    """Return the text encoders of a whole fine-tune that was given as --vae."""
    came_with_earlier_vae = options.text_encoder == stored.vae != options.vae
    if (options.text_encoder is None or came_with_earlier_vae) and _has_encoders(options.family, options.vae):
        log.info(f"The text encoders are those of {options.vae} too. --text-encoder names others.")
        return {"text_encoder": _Chosen(options.vae, Origin.CHECKPOINT)}
    return {}


def default_text_encoders(stored: StoredOptions, family: Family) -> str | tuple[str, ...] | None:
    """Return the text encoders that `encode --text-embeddings` would use for a cache. None means the family's."""
    return stored.text_encoder or stored.checkpoint or (stored.vae if _has_encoders(family, stored.vae) else None)


def _has_encoders(family: Family, location: str | None) -> bool:
    try:
        return location not in (None, MODULE, family.repo, family.vae_repo) and holds_encoders(family, str(location))
    except HubUnreachableError:
        raise
    except LatentCacheError:  # whoever needs the VAE says what is wrong with its files
        return False


def _is_single_file(location: str) -> bool:
    return location != MODULE and is_single_file(locate(location, "--text-encoder"))


def _one_or_several(locations: list[str]) -> str | tuple[str, ...]:
    return tuple(locations) if len(locations) > 1 else locations[0]
