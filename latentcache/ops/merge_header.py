"""The header of a merge: what its inputs must agree on, and the recipe, classes, columns and names that they share."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

from latentcache.cache import Column, Snapshot, Subset, legacy
from latentcache.cache.column import CAPTION, TEXT, Likeness
from latentcache.cache.fields.following import added_schema
from latentcache.cache.sample import CONDITION, ENDS_CONDITION, MASK, MOVING_MASK, PAIR
from latentcache.cache.snapshot import check_columns, regrouped
from latentcache.cache.stand_ins import revealed
from latentcache.errors import LatentCacheError, UsageError
from latentcache.hashing import digest_json
from latentcache.options import MODULE
from latentcache.phrases import shell_words
from latentcache.pipeline.cache_rows import CacheRows, RowPlan, WantedColumn
from latentcache.pipeline.recipe import differences
from latentcache.pipeline.rewrite import LOGVAR_KINDS, JsonEdit
from latentcache.sources.open import Naming, name_locations

log = logging.getLogger(__name__)

Relabel = Callable[[tuple[str, ...], str], tuple[str, ...]]


def shared_header(inputs: Sequence[CacheRows], columns: Sequence[WantedColumn], logvar: bool | None) -> Snapshot:
    """Return a new header like that of the first input, or of the first without a log-variance, which then goes."""
    plain = [each for each in inputs if not each.snapshot.recipe.get("logvar")]
    if logvar and plain:
        raise UsageError(f"{plain[0].root} has no log-variance to keep. Leave out --logvar.")
    means_only = bool(plain) or logvar is False
    first = (plain or inputs)[0]
    header = _means_of(first.snapshot) if means_only else first.snapshot
    for each in inputs:
        if unlike := _differences(header, _means_of(each.snapshot) if means_only else each.snapshot):
            remedy = "Encode one again with the other's options; --reuse spares the latents that fit."
            if unlike == "the normalisation" and (header.has_set_normalisation or each.snapshot.has_set_normalisation):
                remedy = "Give both the same --mean and --std with `latentcache normalise`."
            raise LatentCacheError(
                f"{first.root} and {each.root} differ in {unlike}, so they cannot be merged. {remedy}"
            )
        if each.snapshot.model != header.model:
            log.warning(
                "%s is for %s. The merge is for %s, with the same latents.",
                each.root,
                each.snapshot.model,
                header.model,
            )
    options = header.options.updated(**_text_options(columns), **_video_options(inputs))
    return Snapshot(
        header.model,
        header.recipe,
        header.normalisation,
        (),
        options,
        header.vae,
        encoded_with=header.encoded_with,
        kinds=header.kinds,
        variants=header.variants,
        frame_factor=max(each.snapshot.frame_factor for each in inputs),
    )


def share_classes(inputs: Sequence[CacheRows], earlier: list[str], without: Collection[str]) -> list[str]:
    """Return one list of classes, and relabel the inputs that number theirs otherwise. `earlier` keep their numbers."""
    names = [name for each in inputs for name in each.snapshot.classes]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(earlier + names))} if names else {}
    for each in inputs:
        labels = [numbers[name] for name in each.snapshot.classes]
        if labels != list(range(len(labels))):
            each.edit = JsonEdit(
                digest_json(labels), partial(_relabelled, dict(zip(each.snapshot.classes, labels, strict=True)))
            )
    holders = [each.root for each in inputs if "label" in each.cache.fields.added]
    if holders and "label" not in without and any(each.edit for each in inputs):
        raise UsageError(
            f"This merge numbers some classes anew, and {holders[0]} has an added field 'label', which would mix the "
            "old numbers with the new. Merge with --without label, and add its table to the merge in the new numbers."
        )
    return list(numbers)


def _relabelled(numbers: dict[str, int], description: dict[str, Any]) -> dict[str, Any]:
    metadata = description.get("metadata") or {}
    label = numbers.get(str(metadata.get("class_name")))
    return description if label is None else description | {"metadata": metadata | {"label": label}}


def _text_options(columns: Sequence[WantedColumn]) -> dict[str, Any]:
    """Return the options by which `encode` keeps the column `text`."""
    for column in columns:
        if (column.header.name, column.header.of) == ("text", CAPTION):
            return column.first.snapshot.options.only("text_embeddings", "text_encoder", "max_tokens").to_json()
    return {"text_embeddings": False}


def _video_options(inputs: Sequence[CacheRows]) -> dict[str, Any]:
    """Return the options of the first cache of clips, with the lengths that any input holds."""
    options = next((each.snapshot.options for each in inputs if each.snapshot.frame_factor), None)
    if options is None:
        return {}
    held = {length for each in inputs for length in each.cache.shards["frames"].tolist()}
    frames = options.frames if len(inputs) == 1 else sorted(held)
    return options.only("fps", "clips", "videos", "latent_form").to_json() | {"frames": frames}


def _means_of(snapshot: Snapshot) -> Snapshot:
    if not snapshot.recipe.get("logvar"):
        return snapshot
    recipe, options = snapshot.recipe | {"logvar": False}, snapshot.options.updated(logvar=False)
    kinds = tuple(kind for kind in snapshot.kinds if kind not in LOGVAR_KINDS)
    return replace(snapshot, recipe=recipe, options=options, kinds=kinds)


def _differences(ours: Snapshot, theirs: Snapshot) -> str:
    def facts(snapshot: Snapshot) -> dict[str, object]:
        return {
            "the normalisation": snapshot.normalisation,
            "whether masks are stored": MASK in snapshot.kinds,
            "whether masks are stored for each frame": MOVING_MASK in snapshot.kinds,
            "whether pairs are stored": PAIR in snapshot.kinds,
            "whether the image condition is stored": CONDITION in snapshot.kinds,
            "whether the condition has the last frame": ENDS_CONDITION in snapshot.kinds,
            "the variants (--flip and --crops)": (snapshot.variants, snapshot.options.flip),
        }

    unlike = [name for name, fact in facts(ours).items() if fact != facts(theirs)[name]]
    if ours.frame_factor and theirs.frame_factor not in (0, ours.frame_factor):
        unlike.append("the stride in time")
    return ", ".join(filter(None, [differences(ours.recipe, theirs.recipe), *unlike]))


def check_fields(inputs: Sequence[CacheRows], without: Collection[str]) -> None:
    """Refuse, before any work, fields whose types clash and a name that cannot be left out."""
    names = {name for each in inputs for name in (*each.cache.fields.added, *(c.name for c in each.snapshot.columns))}
    for name in without:
        if not (isinstance(name, str) and name in names):
            known = ", ".join(sorted(names)) or "none"
            raise UsageError(f"--without {name!r} names no added field and no column. These caches have: {known}.")
    added_schema([each.cache.fields for each in inputs], without)


def joined_columns(inputs: Sequence[CacheRows], without: Collection[str]) -> list[WantedColumn]:
    """Return every column that any input has, unless it or the field that it embeds is left out."""
    holders: dict[tuple[str, str | None], dict[CacheRows, Column]] = {}
    for each in inputs:
        for column in each.snapshot.columns:
            if column.name not in without and column.of not in without:
                holders.setdefault((column.name, column.of), {})[each] = column
    joined = list(map(_join, holders.values()))
    try:
        check_columns(tuple(column.header for column in joined))
    except ValueError as error:
        raise LatentCacheError(f"These caches cannot be merged: {error}. Leave one out with --without.") from None
    return joined


def _join(held: dict[CacheRows, Column]) -> WantedColumn:
    first = next((each for each in held if held[each].empty), next(iter(held)))
    header = held[first]
    for each, column in held.items():
        if column.compact != header.compact:
            compact, exact = (each, first) if column.compact else (first, each)
            command = shell_words("latentcache", "add-text", exact.root, header.name, "--text-storage", "compact")
            raise LatentCacheError(
                f"The column {header.label} is compact in {compact.root}, and exact in {exact.root}. "
                f"Run `{command}`, which needs no encoder, or leave it out with --without {header.name}."
            )
        if column.recipe_id != header.recipe_id and not _is_respelling(each, column, header):
            unlike = differences(header.recipe, column.recipe) or "its spelling"
            raise LatentCacheError(
                f"The column {header.label} has another recipe in {each.root} than in {first.root}: they differ in "
                f"{unlike}. Make it again in one of them, or leave it out with --without {header.name}."
            )
    # It promises only the texts that every input has. A text's first orders are the same, however many are stored.
    shuffles = min(column.shuffles * (column.keep_tags == header.keep_tags) for column in held.values())
    lines, keep_tags = all(column.lines for column in held.values()), header.keep_tags if shuffles else 0
    return WantedColumn(replace(header, lines=lines, shuffles=shuffles, keep_tags=keep_tags), first, held)


def _is_respelling(holder: CacheRows, column: Column, header: Column) -> bool:
    """Tell whether a column has the same encoders in another form, and one text a sample to make its new id from."""
    has_one_slot = not column.sees_references and bool((holder.cache.column_tables[column]["tensor_count"] <= 1).all())
    return column.kind == TEXT and has_one_slot and column.identity.likeness(header.identity) is Likeness.SAME


# The names of subsets and sources


class MergedNames(NamedTuple):
    subsets: tuple[Subset, ...]  # those that have a shard, by name
    numbers: list[int]  # of each planned shard's subset
    options: dict[str, Any]  # the sources, as `encode` remembers them


def merged_names(plan: RowPlan, by_label: bool) -> MergedNames:
    """Name the subsets and the sources of the planned shards."""
    if not plan.shards:
        raise LatentCacheError("These caches hold no samples. `latentcache info` shows what they hold.")
    renamed, options = _rename(plan.inputs, plan.rekeyed, by_label)
    of_shards = [renamed[planned.input][planned.first["subset"]] for planned in plan.shards]
    subsets = tuple(sorted(dict.fromkeys(of_shards), key=lambda subset: subset.name))
    numbers = {subset: number for number, subset in enumerate(subsets)}
    return MergedNames(subsets, [numbers[subset] for subset in of_shards], options)


def _rename(
    inputs: Sequence[CacheRows], rekeyed: Collection[CacheRows], by_label: bool
) -> tuple[dict[CacheRows, list[Subset]], dict[str, Any]]:
    """Return the inputs' subsets and sources, under their own names if those differ, or else their caches' labels."""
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
    locations = [naming.location for naming in sources]
    return subsets, {"sources": locations, "source_names": list(map(asdict, sources))}


def _relabelling(each: CacheRows, by_label: bool) -> Relabel:
    """Return what gives a source its new labels. It still answers to its earlier ones, and to its label in a mix."""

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


def _has_several_sources(each: CacheRows, namings: list[Naming]) -> bool:
    return len(namings) > 1 or len({subset.source for subset in each.snapshot.subsets}) > 1


def _namings(each: CacheRows) -> list[Naming]:
    if (names := each.snapshot.options.source_names) is not None:
        return [Naming(**name) for name in names]
    locations = revealed(each.cache, MODULE).snapshot.options.sources
    return legacy.source_namings(locations, groups=[], given=[], fresh=[], name=name_locations)
