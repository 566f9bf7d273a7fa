"""What the subsets and the sources of several caches are called in one."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from latentcache.cache import Subset
from latentcache.cache.publishable import revealed
from latentcache.cache.snapshot import regrouped
from latentcache.errors import UsageError
from latentcache.ops.merging.inputs import Input
from latentcache.ops.merging.plan import MergePlan
from latentcache.options import MODULE
from latentcache.sources.open import Naming, name_locations


class MergedNames(NamedTuple):
    subsets: tuple[Subset, ...]  # those that have a shard, by name
    numbers: list[int]  # of each planned shard's subset
    options: dict[str, Any]  # the sources, as `encode` remembers them


def merged_names(plan: MergePlan, by_label: bool) -> MergedNames:
    renamed, options = _rename(plan.inputs, plan.rekeyed, by_label)
    of_shards = [renamed[planned.input][planned.first["subset"]] for planned in plan.shards]
    subsets = tuple(sorted(dict.fromkeys(of_shards), key=lambda subset: subset.name))
    numbers = {subset: number for number, subset in enumerate(subsets)}
    return MergedNames(subsets, [numbers[subset] for subset in of_shards], options)


def _rename(
    inputs: Sequence[Input], rekeyed: Collection[Input], by_label: bool
) -> tuple[dict[Input, list[Subset]], dict[str, Any]]:
    """Sources keep their own names if those tell them apart. Otherwise they go by their caches' labels."""
    namings = {each: _namings(each) for each in inputs}
    if len(inputs) == 1 and not by_label:
        return {inputs[0]: list(inputs[0].snapshot.subsets)}, {}
    own_names = [name for each in inputs for name in {subset.source for subset in each.snapshot.subsets}]
    by_label = by_label or "" in own_names or len(set(own_names)) < len(own_names)
    subsets, sources = {}, list[Naming]()
    for each, own in namings.items():
        relabel = _relabelling(each, by_label)
        subsets[each] = [_renamed(subset, relabel, _has_several_sources(each, own)) for subset in each.snapshot.subsets]
        in_keys = {naming.key_label for naming in sources} if each in rekeyed else set()
        for naming in own:
            key_label = naming.key_label
            while key_label in in_keys:  # or `encode` would skip one of two namesakes
                key_label += "+"
            sources.append(replace(naming, key_label=key_label, labels=relabel(naming.labels, naming.name)))
    places = [naming.location for naming in sources]
    return subsets, {"sources": places, "source_names": list(map(asdict, sources))}


Relabel = Callable[[tuple[str, ...], str], tuple[str, ...]]


def _relabelling(each: Input, by_label: bool) -> Relabel:
    """A source's labels from now on. It still answers to its earlier ones, and to the one that it has in a mix."""

    def relabel(labels: tuple[str, ...], name: str) -> tuple[str, ...]:
        in_mix = "/".join(filter(None, [each.label, labels[0]]))
        return tuple(dict.fromkeys([in_mix if by_label else labels[0] or name, in_mix, *labels]))

    return relabel


def _renamed(subset: Subset, relabel: Relabel, among_several: bool) -> Subset:
    old = subset.labels or (subset.source if among_several else "",)
    labels = relabel(old, subset.source)
    group = regrouped(subset.group, old[0], labels[0])
    name = group + subset.name.removeprefix(subset.group)
    return replace(subset, name=name, group=group, labels=labels, source=labels[0])


def _has_several_sources(each: Input, namings: list[Naming]) -> bool:
    return len(namings) > 1 or len({subset.source for subset in each.snapshot.subsets}) > 1


def _namings(each: Input) -> list[Naming]:
    if (names := each.snapshot.options.source_names) is not None:
        return [Naming(**name) for name in names]
    with suppress(UsageError):  # the first release recorded only where its sources were
        return name_locations(revealed(each.cache, MODULE).snapshot.options.sources)
    return []
