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
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from latentcache.cache.stored_options import Origin, StoredOptions
from latentcache.declarations import REMEMBERED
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
    Options,
)
from latentcache.pipeline.choices import Choices, Chosen, build_options, from_cache, from_flags, value_of, without
from latentcache.pipeline.dataset_options import apply_dataset_files
from latentcache.sources import Source
from latentcache.storage import Location

log = logging.getLogger(__name__)

_DECIDE_THE_FORM = ("model", "checkpoint", "vae", "frames")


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

    given = from_flags(flags)
    given |= _from_checkpoint_header(given, stored)
    remembered = from_cache(stored, given, forgotten)
    if find_form and (model := value_of(remembered | given, "model")) and get_family(model) is CUSTOM:
        of_vae = {name: each for name, each in (remembered | given).items() if name in _DECIDE_THE_FORM}
        form = find_form(build_options(_apply_model_files(of_vae, given, stored)))
        remembered["latent_form"] = Chosen(form, Origin.DEFAULT)
    choices, subsets = apply_dataset_files(sources, given, remembered)
    if value_of(choices, "frames") is None:  # the options for videos go with it, unless they are given now
        choices = without(choices, set(NEED_FRAMES) - given.keys())
    return replace(build_options(_apply_model_files(choices, given, stored)), subsets=subsets)


# The checkpoint


def _from_checkpoint_header(given: Choices, stored: StoredOptions) -> Choices:
    """Return what a --checkpoint of this run implies: its family and, if it is new to the cache, text embeddings."""
    checkpoint = value_of(given, "checkpoint")
    if checkpoint is None:
        return {}
    root = locate(checkpoint, "--checkpoint")
    file = SingleFile(root) if is_single_file(root) else None
    if file and file.tensors and all("lora" in name or name.endswith(".alpha") for name in file.tensors):
        raise UsageError(f"{root.location} is a LoRA. Give --checkpoint the whole model that it was trained on.")

    implied: Choices = {}
    model, found = value_of(given, "model") or stored.model, file.family if file else None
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
        implied["model"] = Chosen(model, origin or Origin.CHECKPOINT)
    if checkpoint != stored.checkpoint and "text_embeddings" not in given and get_family(model).has_text:
        implied["text_embeddings"] = Chosen(True, Origin.CHECKPOINT)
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


def _apply_model_files(choices: Choices, given: Choices, stored: StoredOptions) -> Choices:
    """Take the VAE and the text encoders from the checkpoint, or the encoders from beside --vae, unless flags say."""
    options = build_options(choices)
    if stored.model != options.model:
        stored = StoredOptions()
    if options.checkpoint == MODULE:  # a copy on another machine
        return choices
    is_new = options.checkpoint != stored.checkpoint
    if is_new:
        choices = _without_earlier_checkpoint(choices, given, stored.checkpoint)
        options = build_options(choices)
    if options.checkpoint:
        return choices | _from_checkpoint(options, options.checkpoint, is_new)
    if options.text_embeddings and "text_encoder" not in given:
        return choices | _from_vae_files(options, stored)
    return choices


def _without_earlier_checkpoint(choices: Choices, given: Choices, earlier: str | None) -> Choices:
    """Drop the parts that the earlier checkpoint gave. A cache's first checkpoint replaces whatever it had."""
    choices = dict(choices)
    for name in ("vae", "text_encoder"):
        if name in choices and name not in given:
            locations, origin = choices.pop(name)
            if earlier and (others := [each for each in locations_of(locations) if each != earlier]):
                choices[name] = Chosen(_one_or_several(others), origin)
    return choices


def _from_checkpoint(options: Options, checkpoint: str, is_new: bool) -> Choices:
    parts: Choices = {}
    encoders = locations_of(options.text_encoder)
    if checkpoint in (options.vae, *encoders):
        locate(checkpoint, "--checkpoint")  # if it has moved, that is the option to give
    if options.vae is None and holds_vae(locate(checkpoint, "--checkpoint")):
        parts["vae"] = Chosen(checkpoint, Origin.CHECKPOINT)
    elif options.vae is None and is_new:
        _require_some_model(options.family, checkpoint)
        log.warning(f"{checkpoint} holds no VAE, so that of {options.family.default_vae} is used. --vae names another.")
    if options.text_embeddings and checkpoint not in encoders and all(map(_is_single_file, encoders)):
        origin = Origin.FLAG if encoders else Origin.CHECKPOINT
        parts["text_encoder"] = Chosen(_one_or_several([*encoders, checkpoint]), origin)
    return parts


def _require_some_model(family: Family, checkpoint: str) -> None:
    root = locate(checkpoint, "--checkpoint")
    if not (is_single_file(root) and SingleFile(root).family) and not _has_encoders(family, checkpoint):
        raise LatentCacheError(
            f"{checkpoint} holds no denoiser, VAE or text encoder of {family.name}. Give --checkpoint a whole model."
        )


def _from_vae_files(options: Options, stored: StoredOptions) -> Choices:
    """Return the text encoders of a whole fine-tune that was given as --vae."""
    came_with_earlier_vae = options.text_encoder == stored.vae != options.vae
    if (options.text_encoder is None or came_with_earlier_vae) and _has_encoders(options.family, options.vae):
        log.info(f"The text encoders are those of {options.vae} too. --text-encoder names others.")
        return {"text_encoder": Chosen(options.vae, Origin.CHECKPOINT)}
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
