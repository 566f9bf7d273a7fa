"""The options of `encode` that dataset files ask for. A cache has one value of each, for all its subsets."""

from collections.abc import Sequence

from latentcache.sources.trainers.description import Setting
from latentcache.sources.trainers.source import DatasetFileSource, NamedSubset

_OF_VIDEOS = ("frames", "clips")
_OF_SAMPLES = ("flip", "masks", "pairs", "validation")  # not to be forced on sources that do not ask for them
_JOINED = ("resolution", "frames")


def agreed_settings(files: Sequence[DatasetFileSource], alone: bool) -> tuple[dict[str, Setting], dict[str, str]]:
    """Return the settings on which all subsets agree, by option, and for each other key what to do instead.

    `alone` says that there is no source of another kind.
    """
    subsets = [subset for file in files for subset in file.subsets]
    filmed = [subset for subset in subsets if subset.source.has_videos()]
    options = dict.fromkeys(option for subset in subsets for each in subset.mentions for option in each.settings)
    agreed, disputed = {}, {}
    for option in options:
        wishes = [_wish(subset, option) for subset in _concerned(option, subsets, filmed)]
        first = next(filter(None, wishes), None)
        if first is None:
            continue
        if option == "frames":
            stills = {1} if any(subset.source.described.stills for subset in subsets) else set()
            agreed[option] = Setting(first.key, tuple(sorted(stills.union(*(wish.value for wish in wishes if wish)))))
        elif first.value is not None and _same(wishes) and (alone or option not in _OF_SAMPLES):
            agreed[option] = first
        else:
            disputed[first.key] = f"the subsets differ; use --{option.replace('_', '-')}, or a cache for each"
    return agreed, disputed


def _concerned(option: str, subsets: list[NamedSubset], filmed: list[NamedSubset]) -> list[NamedSubset]:
    if option in _OF_VIDEOS:
        return filmed
    trained = [subset for subset in subsets if not subset.source.described.validation]
    if option == "validation":
        return [subset for subset in trained if not subset.source.described.is_reg]
    return trained or subsets


def _wish(subset: NamedSubset, option: str) -> Setting | None:
    """Return a subset's setting of an option. The value is None if the subset is named twice with different ones."""
    wishes = [each.settings.get(option) for each in subset.mentions]
    first = next(filter(None, wishes), None)
    if first is None:
        return None
    if option in _JOINED:
        return Setting(first.key, tuple(sorted({value for wish in wishes if wish for value in wish.value})))
    return first if _same(wishes) else Setting(first.key, None)


def _same(wishes: list[Setting | None]) -> bool:
    return len({wish and wish.value for wish in wishes}) == 1
