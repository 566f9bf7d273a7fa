"""A run's options, with those that a trainer's dataset file asks for. Flags win over it, and so does a cache."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from latentcache.buckets.options import available_buckets
from latentcache.declarations import OPTIONS
from latentcache.errors import UsageError
from latentcache.options import Options, merge_options, same_json
from latentcache.phrases import plain
from latentcache.sources import Source
from latentcache.sources.open import open_dataset_files
from latentcache.sources.trainers.description import Setting
from latentcache.sources.trainers.settings import agreed_settings
from latentcache.storage import Location

log = logging.getLogger(__name__)

_FIRST = ("resolution", "frames")  # others depend on them
_NEED_FRAMES = ("fps", "clips", "image_condition")  # which the file may bring
# A list of buckets would silence these flags.
_SILENCED_BY_A_LIST = ("resolution", "step", "max_aspect", "min_side", "max_side")


def options_for(
    locations: Sequence[Location | Source], stored: Mapping[str, Any], given: Mapping[str, Any], unset: Sequence[str]
) -> Options:
    """As `merge_options`. One warning names every key of a dataset file that affects the data and is not applied."""
    flags = {name: value for name, value in given.items() if value is not None and name not in _NEED_FRAMES}
    options = merge_options(stored, flags, unset)
    files = open_dataset_files(locations, options.source_options)
    if not files or options.model is None:
        return merge_options(stored, given, unset)
    settings, unapplied = agreed_settings(files, alone=len(files) == len(locations))
    forgotten = {name.lstrip("-").replace("-", "_") for name in unset}
    taken: dict[str, Any] = {}
    refused: dict[str, str] = {}  # by key
    for name, (key, value) in sorted(settings.items(), key=lambda pair: pair[0] not in _FIRST):
        if name == "frames":
            value = _lengths(value, options.family.frame_factor)
        flag = OPTIONS[name].flag
        is_given = given.get(name) is not None
        if is_given or (stored and name not in forgotten):
            if not same_json(given[name] if is_given and name in _NEED_FRAMES else asdict(options)[name], value):
                winner = f"{flag} wins" if is_given else f"the cache keeps its own until --unset {flag[2:]}"
                refused.setdefault(key, winner)
        elif name == "buckets" and (rival := _silenced(value, flags, options, settings)):
            refused[key] = f"{OPTIONS[rival].flag} wins"
        elif name != "max_crop" or key not in refused:  # it only goes with its key's buckets
            try:
                options = _checked(merge_options(stored, flags | taken | {name: value}, unset))
                taken[name] = value
            except UsageError as error:
                refused.setdefault(key, str(error).partition(". ")[0].rstrip("."))
    where = " and ".join(file.file.where for file in files)
    if taken:
        log.info(plain(f"From {where}: {', '.join(f'{name}={_shown(value)}' for name, value in taken.items())}."))
    for file in files:
        unapplied = file.unapplied | unapplied
    if named := [f"{key} ({advice})" if advice else key for key, advice in (unapplied | refused).items()]:
        log.warning(plain(f"These settings of {where} are not applied: {', '.join(named)}."))
    return merge_options(stored, {**given, **taken}, unset)


def _lengths(asked: tuple[int, ...], factor: int) -> tuple[int, ...]:
    """Trainers lower each to what the VAE takes."""
    return tuple(sorted({length - (length - 1) % max(factor, 1) for length in asked}))


def _silenced(buckets: object, flags: Mapping[str, Any], options: Options, settings: dict[str, Setting]) -> str | None:
    """A flag that these buckets would leave without effect."""
    if isinstance(buckets, str):
        return "max_aspect" if "max_aspect" in flags else None
    own = settings["resolution"].value if "resolution" in settings else None
    rivals = (name for name in _SILENCED_BY_A_LIST if name in flags)
    return next((name for name in rivals if name != "resolution" or options.resolution != own), None)


def _checked(options: Options) -> Options:
    """A step is raised to the model's multiple later, with a warning of its own."""
    multiple = options.family.multiple if isinstance(options.buckets, tuple) else 1
    for resolution in options.resolutions:
        available_buckets(options, resolution, multiple)
    return options


def _shown(value: object) -> str:
    if not isinstance(value, tuple):
        return str(value)
    return ",".join("x".join(map(str, each)) if isinstance(each, tuple) else str(each) for each in value)
