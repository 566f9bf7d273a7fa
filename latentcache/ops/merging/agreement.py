"""What the inputs of a merge must agree on, and the recipe and the columns that they then share."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from latentcache.cache import Column, Snapshot
from latentcache.cache.column import CAPTION, TEXT, Likeness
from latentcache.cache.fields.inheritance import added_schema
from latentcache.cache.sample import CONDITION, LOGVAR, MASK, PAIR, PAIR_LOGVAR
from latentcache.cache.snapshot import check_columns
from latentcache.errors import LatentCacheError, UsageError
from latentcache.hashing import digest_json
from latentcache.ops.merging.inputs import Input, JsonEdit
from latentcache.pipeline.recipe import differences

log = logging.getLogger(__name__)

LOGVAR_KINDS = (LOGVAR, PAIR_LOGVAR)


@dataclass(frozen=True)
class JoinedColumn:
    header: Column  # its `empty` still lies in `model`
    model: Input
    held: dict[Input, Column]  # by the inputs that have it


def shared_header(inputs: Sequence[Input], columns: Sequence[JoinedColumn], logvar: bool | None) -> Snapshot:
    """That of a new cache like the first input, or the first plain one. The log-variance stays only if all have it."""
    plain = [each for each in inputs if not each.snapshot.recipe.get("logvar")]
    if logvar and plain:
        raise UsageError(f"{plain[0].root} has no log-variance to keep. Leave out --logvar.")
    means_only = bool(plain) or logvar is False
    model = (plain or inputs)[0]
    header = _means_of(model.snapshot) if means_only else model.snapshot
    for each in inputs:
        if unlike := _differences(header, _means_of(each.snapshot) if means_only else each.snapshot):
            raise LatentCacheError(
                f"{model.root} and {each.root} differ in {unlike}, so they cannot be merged. "
                "Encode one again with the other's options; --reuse spares the latents that fit."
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


def share_classes(inputs: Sequence[Input], earlier: list[str]) -> list[str]:
    """Return one list of classes, and relabel the inputs that number theirs otherwise. `earlier` keep their numbers."""
    names = [name for each in inputs for name in each.snapshot.classes]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(earlier + names))} if names else {}
    for each in inputs:
        labels = [numbers[name] for name in each.snapshot.classes]
        if labels != list(range(len(labels))):
            each.edit = JsonEdit(
                digest_json(labels), partial(_relabelled, dict(zip(each.snapshot.classes, labels, strict=True)))
            )
    return list(numbers)


def _relabelled(numbers: dict[str, int], description: dict[str, Any]) -> dict[str, Any]:
    metadata = description.get("metadata") or {}
    label = numbers.get(str(metadata.get("class_name")))
    return description if label is None else description | {"metadata": metadata | {"label": label}}


def _text_options(columns: Sequence[JoinedColumn]) -> dict[str, Any]:
    """`encode` keeps the column `text` by these."""
    for column in columns:
        if (column.header.name, column.header.of) == ("text", CAPTION):
            return column.model.snapshot.options.only("text_embeddings", "text_encoder", "max_tokens").to_json()
    return {"text_embeddings": False}


def _video_options(inputs: Sequence[Input]) -> dict[str, Any]:
    """Those of the first cache of clips, with the lengths that any input holds."""
    options = next((each.snapshot.options for each in inputs if each.snapshot.frame_factor), None)
    if options is None:
        return {}
    held = {length for each in inputs for length in each.cache.shards["frames"].tolist()}
    frames = options.frames if len(inputs) == 1 else sorted(held)
    return options.only("fps", "clips", "videos").to_json() | {"frames": frames}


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
            "whether pairs are stored": PAIR in snapshot.kinds,
            "whether the image condition is stored": CONDITION in snapshot.kinds,
            "the variants (--flip and --crops)": (snapshot.variants, snapshot.options.flip),
        }

    unlike = [name for name, fact in facts(ours).items() if fact != facts(theirs)[name]]
    return ", ".join(filter(None, [differences(ours.recipe, theirs.recipe), *unlike]))


def check_fields(inputs: Sequence[Input], without: Collection[str]) -> None:
    """Refuse, before any work, fields whose types clash and a name that cannot be left out."""
    names = {name for each in inputs for name in (*each.cache.fields.added, *(c.name for c in each.snapshot.columns))}
    for name in without:
        if not (isinstance(name, str) and name in names):
            known = ", ".join(sorted(names)) or "none"
            raise UsageError(f"--without {name!r} names no added field and no column. These caches have: {known}.")
    added_schema([each.cache.fields for each in inputs], without)


def joined_columns(inputs: Sequence[Input], without: Collection[str]) -> list[JoinedColumn]:
    """Every column that any input has, unless it or the field that it embeds is left out."""
    holders: dict[tuple[str, str | None], dict[Input, Column]] = {}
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


def _join(held: dict[Input, Column]) -> JoinedColumn:
    model = next((each for each in held if held[each].empty), next(iter(held)))
    header = held[model]
    for each, column in held.items():
        if column.recipe_id != header.recipe_id and not _is_respelling(each, column, header):
            unlike = differences(header.recipe, column.recipe) or "its spelling"
            raise LatentCacheError(
                f"The column {header.label} has another recipe in {each.root} than in {model.root}: they differ in "
                f"{unlike}. Make it again in one of them, or leave it out with --without {header.name}."
            )
    return JoinedColumn(replace(header, lines=all(column.lines for column in held.values())), model, held)


def _is_respelling(holder: Input, column: Column, header: Column) -> bool:
    """The same encoders in another form. Their ids can be made anew where a sample holds its one text."""
    has_one_slot = bool((holder.cache.column_tables[column]["tensor_count"] <= 1).all())
    return column.kind == TEXT and has_one_slot and column.identity.likeness(header.identity) is Likeness.SAME
