"""Write the fields of a next snapshot for its shards, and carry the added values along. Nothing here publishes."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentcache.cache import tables
from latentcache.cache.column import is_field_name
from latentcache.cache.fields.following import (
    IDENTITY,
    NO_ROW,
    Following,
    NewSamples,
    StoredValues,
    Values,
    added_schema,
    identities,
    timings_in_indexes,
)
from latentcache.cache.fields.manifest import (
    BY_ID,
    FROM_SOURCE,
    MAX_METADATA,
    NUMBER_TYPES,
    PLACEHOLDER,
    REVISION,
    FieldFacts,
    FieldsFile,
    Manifest,
    Page,
    Part,
    column_names,
    commonest,
    is_outdated,
    may_omit,
    source_fields,
    with_clip_fields,
    write_manifest,
)
from latentcache.cache.fields.metadata import (
    BASE_SCHEMA,
    from_hex,
    join_pieces,
    kind_of,
    metadata_table,
    text_array,
    text_warning,
    to_hex,
)
from latentcache.cache.fields.parquet import (
    BASE_GROUP_ROWS,
    AddedValues,
    type_name,
    write_added,
    write_keys,
    write_parquet,
)
from latentcache.cache.fields.store import Fields
from latentcache.cache.index import Shard
from latentcache.cache.reader import read_rows, read_tails
from latentcache.cache.removed import Removed
from latentcache.cache.sample import parse_description
from latentcache.cache.snapshot import Snapshot
from latentcache.errors import DamageError, LatentCacheError, UsageError
from latentcache.hashing import ID, IdLookup
from latentcache.phrases import counted
from latentcache.progress import progress_bar
from latentcache.storage import Storage
from latentcache.threads import in_threads

log = logging.getLogger(__name__)

PAGE_ROWS = 65_536  # at most, unless one shard has more
PAGE_BYTES = 64 << 20  # a page takes no further shard once it holds this much
_GROWTH = 2  # a page joins only about half its number of rows or more, so it is seldom written again
_FEW_ABSENT = 4096  # a page of fewer absent samples is written again with the next ones


class ShardRows(NamedTuple):
    """One shard's samples, in order."""

    keys: np.ndarray
    ids: np.ndarray  # the hashes of their files
    paths: list[str]
    captions: list[str]
    metadata: list[dict[str, Any]]
    origins: np.ndarray | None = None  # if they are copies: each one's row in the earlier caches, laid end to end


class Carried(NamedTuple):
    file: FieldsFile
    dropped: int  # samples that lost added values, because their pixels changed or their rename was ambiguous
    manifest: Manifest


def carry_fields(
    storage: Storage,
    generation: int,
    pending: Snapshot,
    shards: np.ndarray,
    earlier: Sequence[Fields],
    rows: Callable[[int], ShardRows] | None = None,
    damaged: Collection[str] = (),
    without: Collection[str] = (),
    renew: bool = False,
    keep_absent: bool = True,
    spare: Fields | None = None,
    reused: Sequence[Fields] = (),
    progress: bool = False,
    new_pictures: bool = False,
) -> Carried:
    """Write the fields of a snapshot with these shards. The pages of the first earlier one stay where they still serve.

    Args:
        rows: Describes the shard at a position, which is read otherwise.
        damaged: Files of `earlier` that fail their checks.
        without: Added fields to leave behind.
        renew: The source has been read again, so its metadata is brought up to date, in today's types.
        keep_absent: False leaves behind the values of every sample that the snapshot lacks.
        spare: Other fields in this cache. Their pages save reading the same shards again, and give no added values.
        reused: Other caches' fields, which give values to new samples. Nothing is kept of their other samples.
        new_pictures: No new sample is another resolution or clip of a picture that stays.
    """
    earlier = [fields for fields in earlier if not (fields.snapshot.fields and fields.snapshot.fields.name in damaged)]
    earlier += reused
    schema = added_schema(earlier, without)
    moves = IdLookup(shards["name"]).find(earlier[0].shards["name"]) if earlier else np.zeros(0, np.int64)
    previous = earlier[0] if earlier and _can_stay(earlier[0], storage, schema) else None

    removed = cache(lambda: Removed.read(storage, pending.removed))

    def is_stale(page: Page) -> bool:
        if any(file.name in damaged for file in page.files) or (renew and is_outdated(page, pending.frame_factor > 0)):
            return True
        if page.shards or pending.removed in (None, earlier[0].snapshot.removed):
            return False
        return bool(_are_removed(identities(earlier[0], page), removed()).any())

    intact = _intact_pages(previous, moves, pending, shards, is_stale) if previous else []
    if previous and previous.snapshot.fields and np.array_equal(moves, np.arange(len(shards))):
        absent = previous.manifest.absent
        if len(intact) == len(previous.pages) and not (any(map(is_stale, absent)) or (absent and not keep_absent)):
            return Carried(previous.snapshot.fields, 0, previous.manifest)

    writer = _PageWriter(Fields(storage, pending, shards), storage, generation, rows, progress)
    intact = [page for page in intact if not page.is_old]
    borrowed = _spare_pages(spare, intact, pending, shards, is_stale) if spare and spare.snapshot.fields else []
    kept, written = writer.write(intact + borrowed, moves)
    bases = {page.base.file for page in borrowed}
    written += [page for page in kept if page.base.file in bases]
    kept = [page for page in kept if page.base.file not in bases]
    for warning in writer.warnings(kept + written):
        log.warning("%s", warning)
    absent, dropped = [], 0
    if schema:
        bare = Fields(storage, pending, shards, Manifest([replace(page, added=()) for page in kept] + written, []))
        stored = StoredValues(earlier, schema, damaged)
        # Matching new samples reads every id of the cache, so it is left out where it can find nothing.
        is_apart = new_pictures and earlier == [previous] and NO_ROW not in moves and not _may_pass_on(earlier[0])
        carrier = _ValueCarrier(bare, generation, stored, written, writer.origins, moves, bool(is_apart))
        written = [carrier.with_values(page, renew) for page in written]
        if keep_absent and not is_apart:
            staying = [page for page in previous.manifest.absent if not is_stale(page)] if previous else []
            absent = carrier.absent_pages(staying, removed, reused)
        dropped = carrier.lost
    manifest = Manifest(sorted(kept + written, key=lambda page: page.shards[0]), absent)
    return Carried(write_manifest(storage, generation, manifest, shards), dropped, manifest)


def scratch_pages(fields: Fields) -> list[Page]:
    """Write pages into a temporary folder, from the shards of a snapshot that stores none."""
    _, pages = _PageWriter(fields, fields.home, 0).write([], np.zeros(0, np.int64))
    return pages


def rows_in_shard(storage: Storage, shard: Shard) -> ShardRows:
    index = read_rows(storage, shard)
    rows = ShardRows(index["key"].copy(), np.zeros(shard.count, ID), [], [], [])
    for row, (text, caption) in enumerate(read_tails(storage, shard, index)):
        described = parse_description(text)
        if described is None:
            raise DamageError(f"{storage.url(shard.tar)} has a sample without valid JSON. Encode the cache afresh.")
        if len(described.content) == 2 * ID.itemsize and not described.content.strip("0123456789abcdef"):
            rows.ids[row] = bytes.fromhex(described.content)
        rows.paths.append(described.path)
        rows.captions.append(caption.decode(errors="replace"))
        start = described.frame_start if 0 <= described.frame_start < 2**31 else 0
        rows.metadata.append(with_clip_fields(described.metadata, start, described.fps, described.cuts))
    return rows


def _may_pass_on(fields: Fields) -> bool:
    """Tell whether a picture that is new to a cache may take one of its values, while all its samples stay."""
    joins = (joins for page in fields.pages for part in page.added for joins in part.joins.values())
    return (
        bool(fields.manifest.absent)
        or any(page.is_old for page in fields.pages)
        or any(BY_ID in each for each in joins)
    )


def _are_removed(absent: pa.Table, removed: Removed) -> np.ndarray:
    """Tell which absent samples have been removed. One that was renamed has no key."""
    keys = pc.if_else(pc.equal(absent["key"], ""), "0" * 32, absent["key"])
    return removed.has(from_hex(keys), from_hex(absent["id"]))


def write_base(fields: Fields, home: Storage, generation: int, positions: list[int], table: pa.Table) -> Page:
    """Write the base columns and the sorted keys of the shards at these positions."""
    timings = timings_in_indexes(fields.storage, fields.shards[positions]) if fields.snapshot.frame_factor else None
    base = write_parquet(home, generation, "base", table, BASE_GROUP_ROWS)
    return Page(positions, len(table), base, write_keys(home, generation, from_hex(table["key"]), timings))


def _can_stay(fields: Fields, storage: Storage, schema: pa.Schema) -> bool:
    """Tell whether its pages are in this cache, and have the fields that the next ones will."""
    is_here = bool(fields.snapshot.fields and len(fields.shards)) and fields.storage.root == storage.root
    return is_here and list(fields.added) == schema.names


def _intact_pages(
    previous: Fields, moves: np.ndarray, pending: Snapshot, shards: np.ndarray, is_stale: Callable[[Page], bool]
) -> list[Page]:
    """Return the pages that are still true, with their shards' new positions."""
    numbers: dict[tuple[str, str], int] = {}
    old_labels, new_labels = (
        np.array([numbers.setdefault((each.source, each.name), len(numbers)) for each in header.subsets], np.int64)
        for header in (previous.snapshot, pending)
    )
    stays = moves >= 0
    stays[stays] = old_labels[previous.shards["subset"][stays]] == new_labels[shards["subset"][moves[stays]]]
    intact = []
    for page in previous.pages:
        old = np.array(page.shards)
        if stays[old].all() and not is_stale(page):
            intact.append(page if (moves[old] == old).all() else replace(page, shards=moves[old].tolist()))
    return intact


def _spare_pages(
    spare: Fields, intact: list[Page], pending: Snapshot, shards: np.ndarray, is_stale: Callable[[Page], bool]
) -> list[Page]:
    """Return, without their added values, the pages of `spare` that describe only shards which no intact page has."""
    is_paged = np.zeros(len(shards), bool)
    for page in intact:
        is_paged[page.shards] = True
    pages = _intact_pages(spare, IdLookup(shards["name"]).find(spare.shards["name"]), pending, shards, is_stale)
    return [replace(page, added=()) for page in pages if not (page.is_old or is_paged[page.shards].any())]


def _repage(intact: list[Page], moves: np.ndarray, counts: np.ndarray) -> tuple[list[Page], list[list[int]]]:
    """Return the pages to keep and the lists of shards to make pages of: few pages, and little written again.

    New shards stay apart from those that only lost their page, since the next update is likeliest to replace them.
    """
    is_paged, is_known = np.zeros((2, len(counts)), bool)
    is_paged[np.fromiter(chain.from_iterable(page.shards for page in intact), np.int64)] = True
    is_known[moves[moves >= 0]] = True
    unpaged = np.flatnonzero(~is_paged)
    is_new = ~is_known[unpaged]
    kept, pools = sorted(intact, key=lambda page: page.rows, reverse=True), []
    for pool in filter(None, (unpaged[is_new].tolist(), unpaged[~is_new].tolist())):
        rows = int(counts[pool].sum())
        while kept and kept[-1].rows <= _GROWTH * rows and rows + kept[-1].rows <= PAGE_ROWS:
            if kept[-1].base.file.size > PAGE_BYTES // 16:  # its rows are so wide that it may be full
                break
            rows += kept[-1].rows
            pool += kept.pop().shards
        pools.append(sorted(pool))
    return kept, pools


@dataclass
class _PageWriter:
    """Writes what shards themselves say of their samples, as pages without added fields."""

    fields: Fields  # whose shards they are
    home: Storage
    generation: int
    rows: Callable[[int], ShardRows] | None = None
    progress: bool = False
    origins: dict[int, np.ndarray] = field(default_factory=dict)  # of the shards that hold copies, by position
    _chosen: Sequence[str] | None = None  # the metadata to write; by default the commonest of each shard and page
    _omitted: Counter[str] = field(default_factory=Counter)  # the values that a shard or a page had no room for
    _text_warnings: dict[str, str] = field(default_factory=dict)

    def write(self, intact: list[Page], moves: np.ndarray) -> tuple[list[Page], list[Page]]:
        """Return those of the intact pages that stay, and new ones for all other shards."""
        kept, pools = _repage(intact, moves, self.fields.shards["count"])
        written, total = [], sum(int(self.fields.shards["count"][pool].sum(dtype=np.int64)) for pool in pools)
        with progress_bar("Writing fields", total, "samples", self.progress) as bar:
            for page in chain.from_iterable(map(self._pages, pools)):
                written.append(page)
                bar.update(page.rows)
        names = self._names_to_complete(written, kept)
        if names is None:
            return kept, written
        with suppress(LatentCacheError):  # gc removes what is left
            for file in (file for page in written for file in page.files):
                self.home.delete(file.name)
        self._chosen, self._omitted, self._text_warnings = names, Counter(), {}
        return self.write([page for page in intact if not may_omit(page, names)], moves)

    def warnings(self, pages: Sequence[Page]) -> Iterator[str]:
        """Say which of the metadata that it wrote became no field, or text. `pages` are all those of the snapshot."""
        fields, written = source_fields(pages), [page.base.fields for page in pages]
        if left_out := sorted(set(self._omitted).union(*written) - {each.name for each in fields.values()}):
            yield (
                f"The table leaves out {counted(len(left_out), 'column')} of the source's metadata, such as "
                f"{left_out[0]!r:.60}: it takes the {MAX_METADATA} commonest, with names of 1 to 128 printable "
                "characters. A stream's metadata= has them all. add-table --columns adds any from a table."
            )
        for column, (name, kind, _) in fields.items():
            if name in self._text_warnings:
                yield self._text_warnings[name]
            elif kind == "string" and any(name in each and each[name].type in NUMBER_TYPES for each in written):
                yield f"The field {column!r} is text, because some samples have other values than numbers in it."

    def _pages(self, positions: list[int]) -> Iterator[Page]:
        def read(position: int) -> ShardRows:
            return rows_in_shard(self.fields.storage, tables.shard_of(self.fields.shards[position]))

        described = map(self.rows, positions) if self.rows else in_threads(read, positions)
        held: dict[int, tuple[pa.Table, pa.Table]] = {}
        rows = size = 0
        for position, shard in zip(positions, described, strict=True):
            if held and (rows + len(shard.keys) > PAGE_ROWS or size > PAGE_BYTES):
                yield self._page(held)
                held, rows, size = {}, 0, 0
            if shard.origins is not None:
                self.origins[position] = shard.origins
            metadata = metadata_table(shard.metadata, self._chosen)
            held[position] = self._base_columns(position, shard), metadata
            if omitted := set(chain.from_iterable(shard.metadata)).difference(metadata.column_names):
                for row in shard.metadata:
                    self._omitted.update(name for name in omitted.intersection(row) if row[name] is not None)
            rows += len(shard.keys)
            size += sum(table.nbytes for table in held[position])
        if held:
            yield self._page(held)

    def _names_to_complete(self, written: Sequence[Page], kept: Sequence[Page]) -> list[str] | None:
        """Return the table's metadata if a page lacks some of its values, and must be written again with them."""
        counts = Counter({name: count for name, count in self._omitted.items() if is_field_name(name)})
        for page in (*written, *kept):
            counts.update({name: page.rows - facts.lacking for name, facts in page.base.fields.items()})
        names = commonest(counts)
        is_complete = self._omitted.keys().isdisjoint(names) and not any(may_omit(page, names) for page in kept)
        return None if is_complete or self._chosen or not names else names

    def _base_columns(self, position: int, rows: ShardRows) -> pa.Table:
        shard = self.fields.shards[position]
        subset, count = self.fields.snapshot.subsets[shard["subset"]], int(shard["count"])
        source, name = (pa.repeat(text, count) for text in text_array([subset.source, subset.name]))
        sides = [np.full(count, shard[side], np.int64) for side in ("width", "height", "frames")]
        columns = [to_hex(rows.keys), to_hex(rows.ids), source, text_array(rows.paths), name, *sides]
        return pa.table([*columns, text_array(rows.captions)], schema=BASE_SCHEMA)

    def _page(self, held: dict[int, tuple[pa.Table, pa.Table]]) -> Page:
        table = pa.concat_tables(base for base, _ in held.values())
        metadata = join_pieces([piece for _, piece in held.values()])
        for _, piece in held.values():
            omitted = set(piece.column_names).difference(metadata.column_names)
            self._omitted.update({name: len(piece) - piece[name].null_count for name in omitted})
        columns, facts = column_names(metadata.column_names), {}
        for name, values in zip(metadata.column_names, metadata.columns, strict=True):
            table = table.append_column(columns[name], values)
            facts[name] = FieldFacts(type_name(values.type), values.null_count)
            if warning := text_warning(columns[name], values, may_be_codes=True):
                self._text_warnings.setdefault(name, warning)
        placeholders = tuple(name for name in facts if kind_of(metadata[name]) == PLACEHOLDER)
        page = write_base(self.fields, self.home, self.generation, list(held), table)
        return replace(page, base=replace(page.base, fields=facts, placeholders=placeholders, revision=REVISION))


class _ValueCarrier:
    """Gives new pages their added fields, and writes the pages of absent samples."""

    def __init__(
        self,
        bare: Fields,
        generation: int,
        stored: StoredValues,
        written: list[Page],
        copies: Mapping[int, np.ndarray],
        moves: np.ndarray,
        is_apart: bool,
    ) -> None:
        """Take `bare`, the next snapshot without added fields, and `copies`, the origins of some of its shards.

        With `is_apart`, new samples get no values.
        """
        self._bare, self._generation, self._stored = bare, generation, stored
        self._groups = _groups(stored.caches, stored.schema)
        stored.default_joins.update(dict.fromkeys(_newly_in_source(bare, stored), FROM_SOURCE))
        first = stored.caches[0]
        old_starts = np.full(len(bare.shards), NO_ROW)
        old_starts[moves[moves >= 0]] = first.starts[moves >= 0]
        self._destinations = np.full(0 if is_apart else stored.starts[-1], -1, np.int32)
        for start, page in zip(stored.starts, first.pages if len(moves) and not is_apart else (), strict=False):
            self._destinations[start : start + page.rows] = _for_each_row(first, page, moves[page.shards])

        def origins(position: int) -> np.ndarray:
            rows = np.arange(bare.shards["count"][position], dtype=np.int64)
            if position in copies:
                return copies[position]
            return old_starts[position] + rows if old_starts[position] != NO_ROW else np.full(len(rows), NO_ROW)

        # By a page's first shard: each sample's stored row if that is known, and the numbers of the other samples.
        self._plans: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        samples, rows, count = [IDENTITY.empty_table()], [np.zeros(0, np.int64)], 0
        for page in written:
            known = stored.rows_of(np.concatenate(list(map(origins, page.shards))))
            if is_apart:
                self._plans[page.shards[0]] = known, np.zeros(0, np.int64)
                continue
            is_new = known == NO_ROW
            self._destinations[known[~is_new]] = _for_each_row(bare, page, np.array(page.shards))[~is_new]
            self._plans[page.shards[0]] = known, count + np.arange(is_new.sum())
            if is_new.any():
                samples.append(identities(bare, page).filter(is_new))
                rows.append(bare.rows_of(page)[is_new])
                count += len(rows[-1])
        self._new = NewSamples(bare, pa.concat_tables(samples), np.concatenate(rows))

    @cached_property
    def _following(self) -> Following:
        return Following(self._stored, self._new, self._destinations)

    @property
    def lost(self) -> int:
        return self._following.lost if len(self._new.rows) else 0

    def with_values(self, page: Page, renew: bool) -> Page:
        known, new = self._plans.pop(page.shards[0])
        found = self._stored.take(known)
        if len(new):
            order = np.arange(page.rows)
            order[known == NO_ROW] = page.rows + np.arange(len(new))
            for name, followed in self._following.values(new).items():
                values = pa.chunked_array([*found[name].values.chunks, *followed.values.chunks]).take(order)
                found[name] = AddedValues(values, np.concatenate([found[name].joins, followed.joins])[order])
        if renew:
            found = {name: self._with_todays_metadata(page, name, each) for name, each in found.items()}
        return replace(page, added=self._write(self._bare.read(page, ["key"])["key"], found))

    def absent_pages(self, intact: list[Page], removed: Callable[[], Removed], reused: Sequence[Fields]) -> list[Page]:
        """Return the pages of absent samples: those `intact` ones that can stay, and new ones for the rest."""
        changed, files = self._following.changed_pages(), {page.base.file for page in intact}
        numbered = enumerate(page for _, page in self._stored.pages)
        kept = {n: page for n, page in numbered if page.base.file in files and n not in changed}
        foreign = {number for number, (fields, _) in enumerate(self._stored.pages) if fields in reused}
        if next(self._following.absent(foreign | kept.keys(), PAGE_ROWS), None):
            kept = {number: page for number, page in kept.items() if page.rows >= _FEW_ABSENT}
        pages = list(kept.values())
        for samples, values in self._following.absent(foreign | kept.keys(), PAGE_ROWS):
            stays = ~_are_removed(samples, removed())
            if not stays.any():
                continue
            samples = samples.filter(stays)
            values = {name: AddedValues(each.values.filter(stays), each.joins[stays]) for name, each in values.items()}
            base = write_parquet(self._bare.storage, self._generation, "base", samples, BASE_GROUP_ROWS)
            pages.append(Page([], len(samples), base, added=self._write(samples["key"], values)))
        return pages

    def _with_todays_metadata(self, page: Page, name: str, added: AddedValues) -> AddedValues:
        """Replace the values that are copies of the source's metadata by what that now says."""
        is_copy = added.joins == FROM_SOURCE
        if not is_copy.any():
            return added
        values, rows = added.values, pa.array(np.arange(page.rows), mask=~is_copy)
        column = next((each for each in self._bare.from_source if each.lower() == name.lower()), None)
        metadata = self._bare.read(page, [column])[column].take(rows) if column else None
        if metadata is None or metadata.null_count == page.rows:
            metadata = pa.chunked_array([pa.nulls(page.rows, values.type)])
        elif pa.types.is_integer(values.type) and pa.types.is_floating(metadata.type):
            values = values.cast(pa.float64(), safe=False)
        try:
            both = pa.chunked_array([*values.chunks, *metadata.cast(values.type).chunks])
        except pa.ArrowException:
            raise UsageError(
                f"The field {name!r} is {type_name(values.type)}, and the source's metadata that fills its gaps is now "
                f"{type_name(metadata.type)}. Correct the metadata, or add the field again with --replace."
            ) from None
        return added._replace(values=both.take(np.arange(page.rows) + page.rows * is_copy))

    def _write(self, keys: pa.ChunkedArray, values: Values) -> tuple[Part, ...]:
        return tuple(
            write_added(self._bare.storage, self._generation, keys, {name: values[name] for name in group})
            for group in self._groups
        )


def _newly_in_source(bare: Fields, stored: StoredValues) -> Iterator[str]:
    """Yield the added fields that the source's metadata now has too. Nobody hid that, so new samples show it."""
    earlier = {name for _, page in stored.pages for name in page.base.fields}
    for added in stored.schema:
        if (metadata := bare.from_source.get(added.name)) and metadata.name not in earlier:
            types = {metadata.type, type_name(added.type)}
            if len(types) == 1 or types == NUMBER_TYPES:
                yield added.name


def _for_each_row(fields: Fields, page: Page, of_shards: np.ndarray) -> np.ndarray:
    return np.repeat(of_shards, fields.shards["count"][page.shards].astype(np.int64))


def _groups(earlier: Sequence[Fields], schema: pa.Schema) -> list[list[str]]:
    """Divide the added fields among files as the earlier caches did."""
    left, groups = set(schema.names), []
    for group in (group for fields in earlier for group in fields.groups):
        groups.append([name for name in group if name in left])
        left -= set(group)
    return list(filter(None, groups))
