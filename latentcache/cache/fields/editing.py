"""Write a snapshot's fields again with some added or dropped. Nothing here publishes."""

from collections.abc import Callable, Collection
from dataclasses import replace

import pyarrow as pa

from latentcache.cache.fields.following import StoredValues, Values
from latentcache.cache.fields.manifest import (
    BASE_COLUMNS,
    MAX_ADDED,
    FieldsFile,
    Manifest,
    Page,
    column_names,
    split_by_width,
    write_manifest,
)
from latentcache.cache.fields.parquet import read_parquet, type_name, write_added
from latentcache.cache.fields.store import Fields
from latentcache.cache.fields.writing import write_base
from latentcache.errors import UsageError
from latentcache.threads import in_threads


def with_fields(fields: Fields, generation: int, schema: pa.Schema, values: Callable[[int], Values]) -> FieldsFile:
    """Add or replace these fields. `values` takes the number of a page, among which the absent ones come last."""
    require_room(fields, schema.names)
    groups = split_by_width({each.name: type_name(each.type) for each in schema})
    return _edit(fields, generation, schema.names, groups, values)


def without_fields(fields: Fields, generation: int, names: Collection[str]) -> FieldsFile:
    for name in names:
        fields.require(name)
        if name not in fields.added:
            what = "a part of every cache" if name in BASE_COLUMNS else "the source's metadata, which the shards hold"
            raise UsageError(f"{name!r} is {what}. Only a field that add-table added can be dropped.")
    return _edit(fields, generation, names, [], lambda number: {})


def require_room(fields: Fields, names: Collection[str]) -> None:
    if len({*fields.added, *names}) > MAX_ADDED:
        raise UsageError(f"A cache takes at most {MAX_ADDED:,} added fields. Choose some with --columns.")


def _edit(
    fields: Fields, generation: int, gone: Collection[str], new_groups: list[list[str]], values: Callable[[int], Values]
) -> FieldsFile:
    """Take some added fields out of every page, and put others in."""
    storage, manifest = fields.storage, fields.manifest
    is_old = any(page.is_old for page in manifest.pages)
    groups = [staying for group in fields.groups if (staying := [name for name in group if name not in gone])]
    rewritten = [name for group in groups for name in group if is_old or group not in fields.groups]
    stored = StoredValues([fields], pa.schema([(name, fields.type_of(name)) for name in rewritten]))

    def edited(number: int) -> Page:
        page = manifest.all_pages[number]
        keys, found = fields.read(page, ["key"])["key"], stored.read(number) | values(number)
        parts = {tuple(part.fields): part for part in page.added}
        added = [
            write_added(storage, generation, keys, {name: found[name] for name in group})
            if group[0] in found
            else parts[tuple(group)]
            for group in groups + new_groups
        ]
        if page.is_old or fields.home is not storage:
            page = _with_base_copied(fields, generation, page)
        return replace(page, added=tuple(added))

    results = in_threads(edited, range(len(manifest.all_pages)))
    pages = list(fields.showing_progress("Writing fields", results, manifest.all_pages))
    pairs = zip(manifest.absent, pages[len(manifest.pages) :], strict=True)
    absent = [after for before, after in pairs if after.added and (_has_values(after) or not _has_values(before))]
    edited_manifest = Manifest(pages[: len(manifest.pages)], absent)
    return write_manifest(storage, generation, edited_manifest, fields.shards)


def _has_values(page: Page) -> bool:
    return any(facts.lacking < page.rows for part in page.added for facts in part.fields.values())


def _with_base_copied(fields: Fields, generation: int, page: Page) -> Page:
    """Write a page's base into the cache in today's format, from a temporary folder or from an older one."""
    names = [*BASE_COLUMNS, *map(column_names(page.base.fields).get, page.base.fields)]
    table = read_parquet(fields.home, page.base, list(map(str, names)), page.rows)
    copy, old = write_base(fields, fields.storage, generation, page.shards, table), page.base
    return replace(
        copy, base=replace(copy.base, fields=old.fields, placeholders=old.placeholders, revision=old.revision)
    )
