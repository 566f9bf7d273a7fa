"""The one rule by which added values follow their samples from snapshot to snapshot.

A picture is a source's file with certain bytes, and its samples are its resolutions and clips. A value that was joined
by key is one sample's. Any other is the picture's, and if it was joined by id, also that of new copies. Values follow
a rename that is unambiguous, and wait in the manifest's `absent` pages while nothing takes them.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentcache.arrays import occurrences, split_by
from latentcache.cache import legacy, tables
from latentcache.cache.fields.manifest import BY_ID, BY_KEY, BY_PATH, FROM_SOURCE, Manifest, Page, Part
from latentcache.cache.fields.metadata import from_hex
from latentcache.cache.fields.parquet import AddedValues, join_column, parsing, read_added_group, read_parquet
from latentcache.cache.fields.store import Fields
from latentcache.cache.reader import read_rows, read_samples, salvage_rows
from latentcache.cache.sample import LATENT
from latentcache.errors import DamageError, MissingError, UsageError
from latentcache.hashing import ID, IdLookup
from latentcache.storage import Storage
from latentcache.threads import in_threads

NO_ROW = -1
PICTURE = ("source", "path", "id")
_VERSION = ("resolution", "frames", "fps", "frame_start")  # which of its picture's samples one is
# All that is kept of an absent sample. A rate of NaN means that its timing is unknown.
IDENTITY = pa.schema(
    [(name, pa.string()) for name in ("key", *PICTURE)]
    + [("resolution", pa.int64()), ("frames", pa.int64()), ("fps", pa.float64()), ("frame_start", pa.float64())]
)
_UNKNOWN_ID = "0" * 32
_HELD_PAGES = 4
_LATENT_NOISE = 0.05  # of a latent's deviation: what another device or batch may change in any one number

Values = dict[str, AddedValues]


def added_schema(earlier: Sequence[Fields], without: Collection[str] = ()) -> pa.Schema:
    """Return the added fields of all these caches, each in a type that holds all their values."""
    names = list(dict.fromkeys(name for fields in earlier for name in fields.added if name not in without))
    spellings = {name.lower(): name for name in names}
    columns = []
    for name in names:
        if spellings[name.lower()] != name:
            raise UsageError(f"The fields {name!r} and {spellings[name.lower()]!r} differ only in case. Leave one out.")
        types = {fields.storage.root: fields.type_of(name) for fields in earlier if name in fields.names}
        try:
            schemas = [pa.schema([(name, kind)]) for kind in types.values()]
            columns.append(pa.unify_schemas(schemas, promote_options="permissive").field(0))
        except pa.ArrowException:
            found = " and ".join(f"{kind} in {root}" for root, kind in types.items())
            raise UsageError(f"The field {name!r} is {found}. Add it again in one type, or leave it out.") from None
    return pa.schema(columns)


def identities(fields: Fields, page: Page) -> pa.Table:
    """Say of each row of a page which sample of which picture it is."""
    if not page.shards:
        with parsing(fields.home, page.base.file):
            return read_parquet(fields.home, page.base, IDENTITY.names, page.rows).cast(IDENTITY)
    table = fields.read(page, ["key", *PICTURE, "subset", "frames"])
    subsets = fields.snapshot.subsets
    positions = pc.index_in(table["subset"], pa.array([subset.name for subset in subsets], pa.string()))
    resolutions = pa.array([subset.resolution for subset in subsets], pa.int64()).take(positions.fill_null(0))
    return pa.table([*table.columns[:4], resolutions, table["frames"], *_timings(fields, page)], schema=IDENTITY)


def _timings(fields: Fields, page: Page) -> np.ndarray:
    """Return the rates and the starts of a page's samples."""
    if not fields.snapshot.frame_factor:
        return np.zeros((2, page.rows))
    if page.keys:
        with suppress(DamageError):
            table = read_parquet(fields.home, page.keys, ["row", "fps", "frame_start"], page.rows).sort_by("row")
            return np.stack([column.to_numpy() for column in table.columns[1:]])
    if not len(fields.shards):
        return np.full((2, page.rows), np.nan)
    return timings_in_indexes(fields.storage, fields.shards[page.shards])


def timings_in_indexes(storage: Storage, shards: np.ndarray) -> np.ndarray:
    """Return the rates and the starts of these shards' samples, with NaN for a damaged row."""

    def read(row: np.void) -> np.ndarray:
        shard = tables.shard_of(row)
        rows, valid = salvage_rows(storage, shard)
        timings = np.full((2, shard.count), np.nan)
        timings[:, np.flatnonzero(valid)] = rows["fps"][valid], rows["frame_start"][valid]
        return timings

    return np.concatenate(list(in_threads(read, shards)), axis=1)


class StoredValues:
    """The added values of some caches, in the types of `schema`. Their rows are numbered page after page.

    Of a `damaged` file, only the row groups that are still valid have values.
    """

    def __init__(self, caches: Sequence[Fields], schema: pa.Schema, damaged: Collection[str] = ()) -> None:
        self.caches, self.schema, self.damaged = caches, schema, damaged
        self.pages = [(fields, page) for fields in caches for page in fields.manifest.all_pages]
        self.starts = np.cumsum([0, *(page.rows for _, page in self.pages)])
        self._held_page = lru_cache(_HELD_PAGES)(self.read)

    def read(self, number: int) -> Values:
        """Return the values of one page."""
        fields, page = self.pages[number]
        found: Values = {}
        for part in page.added:
            names = [name for name in part.fields if name in self.schema.names]
            mixed = [join_column(name) for name in names if len(part.joins.get(name, ())) > 1]
            columns = self._read_columns(fields, page, part, names + mixed)
            for name in names:
                if join_column(name) in columns:
                    joins = columns[join_column(name)].fill_null(BY_KEY).to_numpy().clip(BY_PATH, FROM_SOURCE)
                elif page.is_old:
                    joins = self._guessed_joins[number, name]
                else:
                    joins = np.full(page.rows, part.joins[name][0], np.int8)
                found[name] = AddedValues(columns[name], joins)
        # A cache that lacks a field goes on showing its source's metadata of that name.
        for name in set(self.schema.names) - found.keys():
            has_metadata = page.shards and name in fields.from_source
            values = fields.read(page, [name])[name] if has_metadata else pa.chunked_array([pa.nulls(page.rows)])
            found[name] = AddedValues(values, np.full(page.rows, FROM_SOURCE, np.int8))
        return {
            each.name: found[each.name]._replace(values=found[each.name].values.cast(each.type, safe=False))
            for each in self.schema
        }

    def take(self, rows: np.ndarray) -> Values:
        """Return the values of these rows, and nulls for `NO_ROW`."""
        known = np.flatnonzero(rows != NO_ROW)
        chunks: dict[str, list[pa.Array]] = {name: [] for name in self.schema.names}
        joins = {name: np.full(len(rows), join, np.int8) for name, join in self.default_joins.items()}
        order, count = np.zeros(len(rows), np.int64), 0
        for number, members in split_by(np.searchsorted(self.starts, rows[known], "right") - 1, known):
            in_page = rows[members] - self.starts[number]
            for name, field in self._held_page(number).items():
                chunks[name] += field.values.take(in_page).chunks
                joins[name][members] = field.joins[in_page]
            order[members] = count + np.arange(len(members))
            count += len(members)
        indices = pa.array(order, mask=rows == NO_ROW)
        return {
            each.name: AddedValues(pa.chunked_array(chunks[each.name], each.type).take(indices), joins[each.name])
            for each in self.schema
        }

    def rows_of(self, origins: np.ndarray) -> np.ndarray:
        """Number the samples at these positions in the caches' stored orders, laid end to end."""
        rows, first_sample, first_page = np.full(len(origins), NO_ROW), 0, 0
        for fields in self.caches:
            own = (first_sample <= origins) & (origins < first_sample + len(fields))
            if own.any():
                pages, in_page = fields.page_rows(origins[own] - first_sample)
                rows[own] = self.starts[first_page + pages] + in_page
            first_sample += len(fields)
            first_page += len(fields.manifest.all_pages)
        return rows

    def _read_columns(self, fields: Fields, page: Page, part: Part, names: list[str]) -> dict[str, pa.ChunkedArray]:
        if part.file.name in self.damaged:
            return {name: _salvaged(fields, page, part, name) for name in names}
        with fields.reading():
            return dict(zip(names, fields.read_part(page, part, names).columns, strict=True)) if names else {}

    @cached_property
    def default_joins(self) -> dict[str, int]:
        """Choose joins for samples that have no value. They show the source's metadata if any others do."""
        defaults: dict[str, int] = {}
        for _, page in self.pages:
            for name, joins in (each for part in page.added for each in part.joins.items()):
                defaults[name] = FROM_SOURCE if FROM_SOURCE in joins else defaults.get(name, joins[0])
        defaults |= {name: FROM_SOURCE for (_, name), joins in self._guessed_joins.items() if FROM_SOURCE in joins}
        return {name: defaults.get(name, BY_PATH) for name in self.schema.names}

    @cached_property
    def _guessed_joins(self) -> dict[tuple[int, str], np.ndarray]:
        """Return the joins of the values in old pages, by page and field."""
        guessed: dict[tuple[int, str], np.ndarray] = {}
        for fields in self.caches:
            old = {number: page for number, (owner, page) in enumerate(self.pages) if owner is fields and page.is_old}
            names = [name for name in fields.added if name in self.schema.names]
            guessed |= {(n, name): np.full(page.rows, BY_KEY, np.int8) for n, page in old.items() for name in names}
            old = {number: page for number, page in old.items() if page.base.file.name not in self.damaged}
            if not old:
                continue
            samples = pa.concat_tables(identities(fields, page) for page in old.values())
            pictures, are_clips = _numbered(samples, PICTURE), samples["fps"].to_numpy() != 0
            bare = Manifest([replace(page, added=()) for page in old.values()], [])
            hidden = Fields(fields.storage, fields.snapshot, fields.shards, bare)
            for name in names:
                parts = ((page, part) for page in old.values() for part in page.added if name in part.fields)
                columns = [self._read_columns(fields, page, part, [name])[name] for page, part in parts]
                values = pa.chunked_array([chunk for column in columns for chunk in column.chunks])
                joins = np.where(legacy.belong_to_pictures(values, pictures, are_clips), BY_PATH, BY_KEY)
                if name in hidden.from_source:
                    metadata = pa.concat_tables(hidden.read(page, [name]) for page in bare.pages)[name]
                    joins[legacy.copy_the_metadata(values, metadata, _numbered(samples, ["source"]))] = FROM_SOURCE
                ends = np.cumsum([page.rows for page in old.values()])
                guessed |= zip(((n, name) for n in old), np.split(joins.astype(np.int8), ends[:-1]), strict=True)
        return guessed


def _salvaged(fields: Fields, page: Page, part: Part, name: str) -> pa.ChunkedArray:
    """Read a column of a damaged file, with nulls for the row groups that fail their checks."""
    kind, chunks = fields.type_of(name) if name in part.fields else pa.int8(), []
    for group, start in enumerate(range(0, page.rows, part.group_rows)):
        try:
            chunks += read_added_group(fields.storage, page, part, [name], group)[name].cast(kind, safe=False).chunks
        except DamageError:
            chunks.append(pa.nulls(min(part.group_rows, page.rows - start), kind))
    return pa.chunked_array(chunks, kind)


class NewSamples(NamedTuple):
    """The samples of the next snapshot whose shards are new."""

    fields: Fields  # of that snapshot
    identities: pa.Table
    rows: np.ndarray  # in its stored order


class Following:
    """Matches the samples of new shards with the rows of earlier caches.

    `destinations` has, for each stored row, the position of the shard in which it is known to live on, or -1.
    """

    def __init__(self, stored: StoredValues, new: NewSamples, destinations: np.ndarray) -> None:
        self._stored, self._new, self._count = stored, new, len(new.rows)
        self.lost = 0  # samples that `values` has left without a value that may have been theirs

        # Samples that stay are on both sides: they hold their pictures' values, and show that no rename happened.
        self._old, self._rows, staying = self._related_rows(destinations)
        self._is_present = self._old["is_present"].to_numpy()
        self._stays = np.arange(len(self._old)) >= len(self._old) - len(staying)
        self._next = pa.concat_tables([new.identities, staying])
        self._both = pa.concat_tables([self._old.select(IDENTITY.names), self._next])

        self._old_picture, self._new_picture = self._numbered(*PICTURE)
        self._old_id, self._new_id = self._numbered("id")
        self._old_version, self._new_version = self._numbered(*_VERSION)
        self._same_name = self._rows_of_same_name()
        old_files, new_files = self._numbered("key", "id")
        self._same_file = _positions(new_files, old_files)
        self._was = np.full(len(self._both), NO_ROW)  # by the number of a new picture, that of the old one
        self._match_pictures()
        self._own = self._own_rows()

    def values(self, samples: np.ndarray) -> Values:
        """Return the values of the new samples with these numbers."""
        was, ids = self._was[self._new_picture[samples]], self._new_id[samples]
        is_doubtful, same_name = self._is_doubtful[self._new_picture[samples]], self._same_name[samples]
        is_candidate = _among(self._old_id, ids) | _among(self._old_picture, was)
        is_candidate[same_name[same_name != NO_ROW]] = True
        candidates = np.flatnonzero(is_candidate)

        def of_candidates(array: np.ndarray, last: int = NO_ROW) -> np.ndarray:
            """Take the old rows that may give a value, and then an empty one, which `NO_ROW` picks."""
            return np.append(array[candidates], np.array(last, array.dtype))

        own, same_name = _positions(self._own[samples], candidates), _positions(same_name, candidates)
        was_present = of_candidates(self._is_present, False)[own]
        old_pictures, old_ids = of_candidates(self._old_picture), of_candidates(self._old_id)
        is_gone = of_candidates(self._is_gone, False)
        old_versions = old_ids * len(self._both) + of_candidates(self._old_version)
        versions = ids * len(self._both) + self._new_version[samples]
        # A copy that lacked this resolution or clip cannot agree on its value.
        gone_ids = old_ids[is_gone][np.unique(old_pictures[is_gone], return_index=True)[1]]
        all_had_version = _counts(versions, old_versions[is_gone]) == _counts(ids, gone_ids)

        found, has_lost = {}, np.zeros(len(samples), bool)
        for name, (values, joins) in self._stored.take(of_candidates(self._rows)).items():
            # A sample takes its own value, or else its picture's.
            has_value = values.is_valid().to_numpy() & (joins != FROM_SOURCE)
            keeps_own = (own != NO_ROW) & (was_present | has_value[own] | (joins[own] == BY_KEY))
            of_picture = _agreed(values, old_pictures, has_value & (joins != BY_KEY), np.where(keeps_own, NO_ROW, was))
            chosen = np.where(keeps_own, own, of_picture)

            # If it may be any of several copies, they must all have that value.
            if is_doubtful.any():
                in_version = all_had_version & (_agreed(values, old_versions, is_gone, versions) != NO_ROW)
                in_all = _agreed(values, old_ids, is_gone, ids) != NO_ROW
                in_all &= ~_among(ids, old_ids[is_gone & (joins == BY_KEY)])
                chosen[is_doubtful & ~(in_all | (keeps_own & in_version))] = NO_ROW

            # Failing those, it takes a value that was joined on its bytes.
            of_id = _agreed(values, old_ids, has_value & (joins == BY_ID), np.where(chosen == NO_ROW, ids, NO_ROW))
            chosen = np.where(chosen == NO_ROW, of_id, chosen)
            had_value = has_value[same_name] | _among(ids, old_ids[has_value & is_gone])
            has_lost |= (chosen == NO_ROW) & ((was == NO_ROW) | is_doubtful) & had_value

            # The last resort is its copy of the source's metadata, which a repair does not read again.
            chosen = np.where((chosen == NO_ROW) & (joins[own] == FROM_SOURCE) & ~is_doubtful, own, chosen)
            found[name] = AddedValues(values.take(chosen % len(values)), joins[chosen])
        self.lost += int(has_lost.sum())
        return found

    def changed_pages(self) -> set[int]:
        """Return the numbers of the stored pages that have a row which is no longer absent, or has another name."""
        is_changed = self._is_taken | self._is_renamed
        return set((np.searchsorted(self._stored.starts, self._rows[is_changed], "right") - 1).tolist())

    def absent(self, kept_pages: Collection[int], page_rows: int) -> Iterator[tuple[pa.Table, Values]]:
        """Yield, a page at a time, the samples whose values nothing has taken, besides those in `kept_pages`."""
        pages = np.searchsorted(self._stored.starts, self._rows, "right") - 1
        left = np.flatnonzero(~self._stays & ~self._is_taken & ~np.isin(pages, list(kept_pages)))
        for start in range(0, len(left), page_rows):
            old = left[start : start + page_rows]
            found, successors = self._stored.take(self._rows[old]), self._successor[old]
            # A copy is remembered even without values. If it returns, it must not pass for its twin, renamed.
            is_needed = self._has_twin[old] & (successors == NO_ROW)
            # A picture's other samples carry its value on, unless they have values of their own.
            pictures = self._old_picture[old]
            siblings = np.flatnonzero(_among(self._old_picture, pictures[successors != NO_ROW]))
            of_siblings = self._stored.take(self._rows[siblings])
            for name, (values, joins) in found.items():
                has_own_values = self._old_picture[siblings][of_siblings[name].joins == BY_KEY]
                is_carried = (successors != NO_ROW) & ~_among(pictures, has_own_values)
                is_needed |= values.is_valid().to_numpy() & (joins != FROM_SOURCE) & ~is_carried
            if is_needed.any():
                kept = {name: AddedValues(v.filter(is_needed), j[is_needed]) for name, (v, j) in found.items()}
                yield self._under_new_names(old[is_needed]), kept

    def _related_rows(self, destinations: np.ndarray) -> tuple[pa.Table, np.ndarray, pa.Table]:
        """Return the earlier samples that matter with their row numbers, and the last of them as they will stay.

        Those are all that do not live on, and the others that have the bytes of a new sample or of one of those.
        """
        stored, next_fields = self._stored, self._new.fields
        pieces, rows, present = [IDENTITY.empty_table()], [np.zeros(0, np.int64)], [np.zeros(0, bool)]
        readable = [
            number for number, (_, page) in enumerate(stored.pages) if page.base.file.name not in stored.damaged
        ]
        by_page = np.split(destinations, stored.starts[1:-1])

        def add(number: int, chosen: np.ndarray) -> pa.Table:
            fields, page = stored.pages[number]
            pieces.append(identities(fields, page).filter(chosen))
            rows.append(stored.starts[number] + np.flatnonzero(chosen))
            present.append(np.full(chosen.sum(), bool(page.shards and len(fields.shards))))
            return pieces[-1]

        wanted = [from_hex(self._new.identities["id"])]
        for number in readable:
            if (by_page[number] < 0).any():
                wanted.append(from_hex(add(number, by_page[number] < 0)["id"]))

        lookup, staying = IdLookup(np.concatenate(wanted, dtype=ID)), [IDENTITY.empty_table()]
        sources = pa.array([subset.source for subset in next_fields.snapshot.subsets], pa.string())
        for number in readable if any(map(len, wanted)) else ():
            (fields, page), related = stored.pages[number], by_page[number] >= 0
            if related.any():
                with parsing(fields.home, page.base.file):
                    related &= lookup.find(from_hex(fields.read(page, ["id"])["id"])) >= 0
            if related.any():
                labels = sources.take(next_fields.shards["subset"][by_page[number][related]])
                staying.append(add(number, related).set_column(IDENTITY.get_field_index("source"), "source", labels))
        old = pa.concat_tables(pieces).append_column("is_present", pa.array(np.concatenate(present)))
        return old, np.concatenate(rows), pa.concat_tables(staying)

    def _rows_of_same_name(self) -> np.ndarray:
        """Return each new sample's present row of the same name, whatever its bytes. A merge may have changed keys."""
        found = []
        for names in (("source", "path", *_VERSION), ("key",)):
            old, new = self._numbered(*names)
            found.append(_positions(new, np.where(self._is_present, old, NO_ROW)))
        by_path, by_key = found
        return np.where(by_path == NO_ROW, by_key, by_path)

    def _match_pictures(self) -> None:
        """Find the old picture that each new one is, from the surest sign to the least."""
        old, new, was = self._old_picture, self._new_picture, self._was
        for is_wanted in (~self._is_present, self._is_present):  # the second overrides the first
            found = np.flatnonzero(np.append(is_wanted, False)[self._same_file])
            was[new[found]] = old[self._same_file[found]]
        unchanged = new[(was[new] == NO_ROW) & _among(new, old) & ~_among(new, was)]
        was[unchanged] = unchanged
        self._match_single(*self._numbered("path", "id"))
        self._match_same_pixels()  # before renames, or a copy with the file's old bytes would pass for it
        gone, arrived, first_gone = self._match_single(self._old_id, self._new_id)

        # Of several copies, nothing says which became which. Their values follow where they are all the same.
        self._is_gone = ~_among(old, was)
        is_open = (was[new] == NO_ROW) & (gone > 1) & (arrived <= gone)
        self._is_doubtful = np.zeros(len(was), bool)
        self._is_doubtful[new[is_open]] = True
        was[new[is_open]] = first_gone[is_open]

    def _match_single(self, old_signs: np.ndarray, new_signs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Pair the unmatched pictures that alone have their sign on each side.

        Return, for each new sample: how many old and new unmatched pictures have its sign, and the first old one.
        """
        old, new, was = self._old_picture, self._new_picture, self._was
        is_known = pc.not_equal(self._old["id"], _UNKNOWN_ID).to_numpy()
        gone, gone_rows = np.unique(np.where(_among(old, was) | ~is_known, NO_ROW, old), return_index=True)
        arrived, arrived_rows = np.unique(np.where(was[new] == NO_ROW, new, NO_ROW), return_index=True)
        gone_signs, arrived_signs = old_signs[gone_rows[gone != NO_ROW]], new_signs[arrived_rows[arrived != NO_ROW]]
        gone_count = np.bincount(gone_signs, minlength=len(was))[new_signs]
        arrived_count = np.bincount(arrived_signs, minlength=len(was))[new_signs]
        first_gone = np.append(gone[gone != NO_ROW], NO_ROW)[_positions(new_signs, gone_signs)]
        is_single = (was[new] == NO_ROW) & (gone_count == 1) & (arrived_count == 1)
        was[new[is_single]] = first_gone[is_single]
        return gone_count, arrived_count, first_gone

    def _match_same_pixels(self) -> None:
        """Pair the pictures that kept their names and their latents, as when only a file's EXIF was edited."""
        old, new, was = self._old_picture, self._new_picture[: self._count], self._was
        samples = np.flatnonzero((was[new] == NO_ROW) & (self._same_name[: self._count] != NO_ROW))
        rows = self._same_name[samples]
        is_candidate = ~_among(old[rows], was) & (self._old_version[rows] == self._new_version[samples])
        is_candidate &= ~_among(self._new_id[samples], self._old_id[~_among(old, was)])  # those are renames
        samples, rows = samples[is_candidate], rows[is_candidate]

        def is_same(pair: tuple[int, int]) -> bool:
            sample, row = self._new.rows[pair[0]], self._rows[pair[1]]
            number = int(np.searchsorted(self._stored.starts, row, "right")) - 1
            (fields, page), next_fields = self._stored.pages[number], self._new.fields
            position = int(np.searchsorted(next_fields.starts, sample, "right")) - 1
            with suppress(DamageError, MissingError):
                before = _latent(fields, *fields.shard_row(page, row - self._stored.starts[number]))
                after = _latent(next_fields, position, sample - next_fields.starts[position])
                return before.shape == after.shape and np.abs(before - after).max() <= _LATENT_NOISE * before.std()
            return False

        same = np.fromiter(in_threads(is_same, zip(samples.tolist(), rows.tolist(), strict=True)), bool)
        was[new[samples]] = old[rows]
        was[new[samples[~same]]] = NO_ROW

    def _own_rows(self) -> np.ndarray:
        """Return the row that each new sample had: of its picture, with its resolution and timing."""
        size, was = len(self._both), self._was[self._new_picture]
        sought = np.where(was == NO_ROW, NO_ROW, was * size + self._new_version)
        versions = self._old_picture * size + self._old_version
        own = _positions(sought, versions)
        # A key decides between twins, such as two edits of one target, and stands in for a timing that was lost.
        old_keys, new_keys = self._numbered("key")
        has_key = pc.not_equal(self._old["key"], "").to_numpy()
        twins = _with_several(versions[has_key], old_keys[has_key])
        new_versions = self._new_picture * size + self._new_version
        own[_among(sought, twins) | _among(new_versions, _with_several(new_versions, new_keys))] = NO_ROW
        samples = np.flatnonzero(self._same_file != NO_ROW)
        rows = self._same_file[samples]
        is_untimed = np.isnan(self._old["fps"].to_numpy())[rows]
        is_untimed &= self._old["frames"].to_numpy()[rows] == self._next["frames"].to_numpy()[samples]
        is_own = is_untimed | (self._old_version[rows] == self._new_version[samples])
        own[samples[is_own]] = rows[is_own]
        return own

    @cached_property
    def _is_taken(self) -> np.ndarray:
        """Tell for each old row whether it surely is a new sample."""
        sure = np.flatnonzero(~self._is_doubtful[self._new_picture[: self._count]])
        return _among(np.arange(len(self._old)), self._own[sure])

    @cached_property
    def _successor(self) -> np.ndarray:
        """Find for each old row a sample of the next snapshot that surely has its picture."""
        sure = np.where(self._is_doubtful[self._new_picture], NO_ROW, self._was[self._new_picture])
        return _positions(self._old_picture, sure)

    @cached_property
    def _has_twin(self) -> np.ndarray:
        """Tell for each old row whether another picture had its bytes."""
        firsts = np.unique(self._old_picture, return_index=True)[1]
        return _counts(self._old_id, self._old_id[firsts]) > 1

    @cached_property
    def _is_renamed(self) -> np.ndarray:
        """Tell for each old row whether its picture lives on under another name, or with other bytes."""
        next_pictures = np.append(self._new_picture, NO_ROW)[self._successor]
        return (next_pictures != NO_ROW) & (next_pictures != self._old_picture)

    def _under_new_names(self, old: np.ndarray) -> pa.Table:
        """Return the identities of these old rows, with what their pictures are now called."""
        is_renamed = self._is_renamed[old]
        names = self._both.take(np.where(is_renamed, len(self._old) + self._successor[old], old))
        own = self._both.take(old)
        keys = pc.if_else(is_renamed, "", own["key"])  # a key goes with the name
        return pa.table([keys, *names.select(PICTURE).columns, *own.select(_VERSION).columns], schema=IDENTITY)

    def _numbered(self, *names: str) -> tuple[np.ndarray, np.ndarray]:
        numbers = _numbered(self._both, names)
        return numbers[: len(self._old)], numbers[len(self._old) :]


def _latent(fields: Fields, position: int, row: int) -> np.ndarray:
    shard = tables.shard_of(fields.shards[position])
    [sample] = read_samples(fields.storage, shard, read_rows(fields.storage, shard, int(row), int(row) + 1))
    return sample.arrays()[LATENT].astype(np.float32)


def _agreed(values: pa.ChunkedArray, groups: np.ndarray, counts: np.ndarray, sought: np.ndarray) -> np.ndarray:
    """Return a row for each sought group, if it has rows that count and these all have the same value."""
    groups = np.where(counts & _among(groups, sought), groups, NO_ROW)
    firsts = _positions(groups, groups)
    later = np.flatnonzero((firsts != NO_ROW) & (firsts != np.arange(len(groups))))
    ones, others = values.take(firsts[later]), values.take(later)
    if not ones.equals(others):
        differs = np.array([one != other for one, other in zip(ones.to_pylist(), others.to_pylist(), strict=True)])
        groups = np.where(_among(groups, groups[later[differs]]), NO_ROW, groups)
    return _positions(sought, groups)


def _numbered(table: pa.Table, names: Sequence[str]) -> np.ndarray:
    """Give the same number, from 0 upwards, to the rows that are equal in these columns."""
    numbers = np.zeros(len(table), np.int64)
    for name in names if len(table) else ():
        own = pc.dictionary_encode(table[name], null_encoding="encode")
        pairs = numbers * len(table) + np.concatenate([chunk.indices.to_numpy() for chunk in own.chunks])
        numbers = pc.dictionary_encode(pa.array(pairs)).indices.to_numpy().astype(np.int64)
    return numbers


def _positions(sought: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return where each number first occurs, or `NO_ROW`, which itself is never found."""
    found = pc.index_in(pa.array(sought, pa.int64()), pa.array(among, pa.int64())).fill_null(NO_ROW).to_numpy()
    return np.where(sought == NO_ROW, NO_ROW, found).astype(np.int64)


def _with_several(groups: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Return the groups whose numbers are not all the same."""
    return groups[numbers != numbers[_positions(groups, groups)]]


def _counts(sought: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return how often each number occurs."""
    return occurrences(sought, np.sort(among))


def _among(numbers: np.ndarray, others: np.ndarray) -> np.ndarray:
    return _positions(numbers, others) != NO_ROW
