"""Options' values with their origins, and those that come from flags and from a cache."""

import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from latentcache.cache import legacy
from latentcache.cache.stand_ins import is_location
from latentcache.cache.stored_options import Origin, StoredOptions
from latentcache.checks import as_builtin
from latentcache.declarations import REMEMBERED
from latentcache.errors import UsageError
from latentcache.models.families import get_family
from latentcache.options import (
    MODULE,
    Options,
    absolute,
    absolute_locations,
    is_object,
    remembered_values,
    same_json,
)

T = TypeVar("T")

_STEP_OF_CLIPS = 32  # which gives the sizes that Wan is trained at, 832x480 and 1280x704
_BELONG_TO_MODEL = ("checkpoint", "vae", "text_encoder", "max_tokens", "latent_form")


class Chosen(NamedTuple):
    value: Any
    origin: Origin


Choices = dict[str, Chosen]  # by the name of a field of `Options`


def build_options(choices: Choices) -> Options:
    """Check the chosen values, and fill in the defaults."""
    values = {name: choice.value for name, choice in choices.items()}
    if values.get("frames"):
        values.setdefault("step", _STEP_OF_CLIPS)
    origins = {name: choices[name].origin for name in REMEMBERED if name in choices}
    return Options.checked(values | {"origins": origins})


def value_of(choices: Choices, name: str) -> Any:
    return choices[name].value if name in choices else None


def without(choices: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    return {name: choice for name, choice in choices.items() if name not in names}


# Flags


def from_flags(flags: Mapping[str, object]) -> Choices:
    given = {name: Chosen(_storable(name, value), Origin.FLAG) for name, value in flags.items() if value is not None}
    if "text_encoder" in given:
        given.setdefault("text_embeddings", Chosen(True, Origin.FLAG))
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


def from_cache(stored: StoredOptions, given: Choices, unset: set[str]) -> Choices:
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
    remembered = {name: Chosen(value, origins[name]) for name, value in values.items() if name in origins}
    return without(remembered, forgotten)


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
