"""Decide a run's options, and record where each value came from.

From the strongest to the weakest, a value comes from:

1. a flag of this run;
2. a flag of an earlier run, which the cache remembers until `--unset`;
3. the checkpoint, for the models, or a trainer's dataset file, for the data;
4. the default.

Dataset files are read in every run, so an update has the options that a new cache would get from the same flags.
"""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from latentcache.buckets.buckets import available_buckets
from latentcache.cache import legacy
from latentcache.cache.stand_ins import is_location
from latentcache.cache.stored_options import Origin, StoredOptions
from latentcache.checks import as_builtin
from latentcache.declarations import REMEMBERED
from latentcache.errors import LatentCacheError, UsageError
from latentcache.models.families import Family, get_family
from latentcache.models.files import HubUnreachableError, locate, locations_of
from latentcache.models.pipelines import check_checkpoint
from latentcache.models.single_file import SingleFile, is_single_file
from latentcache.models.text.loading import holds_encoders
from latentcache.models.vae.loading import holds_vae
from latentcache.options import (
    MODULE,
    NEED_FRAMES,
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
from latentcache.sources.trainers.description import Setting
from latentcache.sources.trainers.settings import agreed_settings
from latentcache.sources.trainers.source import DatasetFileSource
from latentcache.storage import Location

log = logging.getLogger(__name__)

_STEP_OF_CLIPS = 32  # which gives the sizes that Wan is trained at, 832x480 and 1280x704
_BELONG_TO_MODEL = ("checkpoint", "vae", "text_encoder", "max_tokens", "latent_form")
_APPLIED_FIRST = ("resolution", "frames")  # a dataset file's other settings depend on these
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
) -> Options:
    """Return the options of a run. A flag that is None was not given, and `stored` are those of an existing cache."""
    stored = stored or StoredOptions()
    forgotten = {name.lstrip("-").replace("-", "_") for name in unset}
    if unknown := (flags.keys() | forgotten) - REMEMBERED.keys():
        known = ", ".join(sorted(REMEMBERED))
        raise UsageError(f"encode has no option {min(unknown)!r}. Those that a cache keeps: {known}.")

    given = _from_flags(flags)
    given |= _from_checkpoint_header(given, stored)
    remembered = _from_cache(stored, given, forgotten)
    choices = _apply_dataset_files(sources, given, remembered)
    if _value(choices, "frames") is None:  # the options for videos go with it, unless they are given now
        choices = _without(choices, set(NEED_FRAMES) - given.keys())
    return _build(_apply_model_files(choices, given, stored))


def _build(choices: _Choices) -> Options:
    """Check the chosen values, and fill in the defaults."""
    values = {name: choice.value for name, choice in choices.items()}
    if values.get("frames"):
        values.setdefault("step", _STEP_OF_CLIPS)
    origins = {name: choices[name].origin for name in REMEMBERED if name in choices}
    return Options.checked(values | {"origins": origins})


def _value(choices: _Choices, name: str) -> Any:
    return choices[name].value if name in choices else None


def _without(choices: _Choices, names: Collection[str]) -> _Choices:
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


def _apply_dataset_files(sources: Sequence[Location | Source], given: _Choices, remembered: _Choices) -> _Choices:
    """Join the flags with the settings of the sources' dataset files. Without such a file, earlier settings stay."""
    earlier = {name: each for name, each in remembered.items() if each.origin in (Origin.DATASET_FILE, Origin.UNKNOWN)}
    flags = _without(remembered, earlier) | given
    options = _build(_without(flags, NEED_FRAMES))  # the frames may yet come from a file
    files = open_dataset_files(sources, options.source_options)
    if not files or options.model is None:
        return remembered | given

    settings, disputed = agreed_settings(files, alone=len(files) == len(sources))
    taken, refused = _take_settings(settings, flags, given.keys())
    where = " and ".join(file.file.where for file in files)
    _require_known_origins(earlier, _build(_without(flags, NEED_FRAMES) | taken), where)
    _require_agreement(_without(earlier, settings), files, disputed, where)
    _log_changes(taken, earlier, where)
    _warn_of_unapplied(files, disputed, refused, where)
    return flags | taken


def _take_settings(
    settings: Mapping[str, Setting], flags: _Choices, given_now: Collection[str]
) -> tuple[_Choices, dict[str, str]]:
    """Return the settings that the flags and the model allow, and the reason for each key that they rule out."""

    def flag_wins(name: str) -> str:
        flag = REMEMBERED[name].flag
        return f"{flag} wins" if name in given_now else f"an earlier {flag} wins until --unset {flag[2:]}"

    base = _without(flags, NEED_FRAMES)
    options = _build(base)
    taken: _Choices = {}
    refused: dict[str, str] = {}
    for name in sorted(settings, key=lambda name: name not in _APPLIED_FIRST):
        key, value = settings[name]
        if name == "frames":
            value = _lengths_for(options.family, value)
        if name in flags:
            flag_value = getattr(options, name) if name in base else flags[name].value
            if not same_json(flag_value, value):
                refused.setdefault(key, flag_wins(name))
        elif name == "buckets" and (ignored := _flag_ignored_by(value, flags, options, settings)):
            refused[key] = flag_wins(ignored)
        elif name != "max_crop" or key not in refused:  # it only goes with its key's buckets
            choice = _Chosen(value, Origin.DATASET_FILE)
            try:
                options = _build(base | taken | {name: choice})
                _check_buckets(options)
                taken[name] = choice
            except UsageError as error:
                refused.setdefault(key, error.cause)
                options = _build(base | taken)
    return taken, refused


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


def _require_agreement(
    dropped: _Choices, files: Sequence[DatasetFileSource], disputed: Collection[str], where: str
) -> None:
    """Refuse to drop a setting that some subsets still ask for: held-out samples would be trained on, or masks lost."""
    mentions = [mention for file in files for subset in file.subsets for mention in subset.mentions]
    for name, (value, origin) in dropped.items():
        keys = [mention.settings[name].key for mention in mentions if name in mention.settings]
        if origin is Origin.DATASET_FILE and (key := next((key for key in keys if key in disputed), None)):
            flag = REMEMBERED[name].flag
            raise LatentCacheError(
                plain(f"The cache has {_listed({name: value})} from {where}, but its subsets now differ in {key}."),
                f"Give {flag} for all of them, add --unset {flag[2:]} for none, or make a cache for each.",
            )


def _log_changes(taken: _Choices, earlier: _Choices, where: str) -> None:
    new = {name: each.value for name, each in taken.items() if not same_json(each.value, _value(earlier, name))}
    if new:
        log.info(plain(f"From {where}: {_listed(new)}."))
    gone = _without(earlier, taken)
    if names := [name for name, each in gone.items() if each.origin is Origin.DATASET_FILE]:
        log.info(plain(f"No longer from {where}, so back at the default: {', '.join(names)}."))


def _warn_of_unapplied(
    files: Sequence[DatasetFileSource], disputed: dict[str, str], refused: dict[str, str], where: str
) -> None:
    """Name, in one warning, every key that affects the data and is not applied."""
    reasons = disputed
    for file in files:
        reasons = file.unapplied | reasons
    if named := [f"{key} ({reason})" if reason else key for key, reason in (reasons | refused).items()]:
        log.warning(plain(f"These settings of {where} are not applied: {', '.join(named)}."))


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
    if "model" not in given:
        origin = (stored.origins or {}).get("model") if model == stored.model else None
        implied["model"] = _Chosen(model, origin or Origin.CHECKPOINT)
    if checkpoint != stored.checkpoint and "text_embeddings" not in given and get_family(model).has_text:
        implied["text_embeddings"] = _Chosen(True, Origin.CHECKPOINT)
    return implied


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
