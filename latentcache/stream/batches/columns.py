"""Text embeddings and features: which columns a stream serves, and the reading of their values.

A column keeps its tensors in column shards, one beside each latent shard.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from latentcache.cache import Cache, Column, tables
from latentcache.cache.column import CAPTION, DEFAULT_TEXT, FEATURE, IMAGE_EMBEDS, LAST_IMAGE_EMBEDS, TEXT, text_id
from latentcache.cache.compact import expanded_layout
from latentcache.cache.index import FIRST_SLOT
from latentcache.cache.ranges import Buffers, Map
from latentcache.cache.reader import SHARES_DAMAGE, LocatedShard, ScatteredSamples
from latentcache.cache.sample import CONDITIONS
from latentcache.cache.tensors import Layout, TensorEntry
from latentcache.errors import LatentCacheError, UsageError
from latentcache.hashing import digest_rows, first_occurrences
from latentcache.phrases import shell_words
from latentcache.stream.batches.fields import CaptionFields, may_have_lines
from latentcache.stream.batches.slots import (
    ABSENT,
    Slots,
    find_shared,
    find_slots,
    locate,
    read_first_slots,
    read_slots,
)
from latentcache.stream.options import BatchOptions
from latentcache.stream.order.mix import Locations, Mix

FEATURE_TENSOR = "feature"
_PROBED_SHARDS, _PROBED_ROWS = 8, 4
_SHUFFLES = 8  # that a remedy suggests

FindSlots = Callable[[ScatteredSamples, np.ndarray], np.ndarray]  # given the rows, and which of them each sample has


class ServedColumn:
    """A feature, or the embeddings of one field, over all the caches of a mix."""

    def __init__(self, mix: Mix, columns: Sequence[Column | None]) -> None:
        """Take a column for each cache, or None for a cache that lacks the field and so needs no embeddings."""
        self._mix, self.columns = mix, columns
        self.recipe_ids = [column.recipe_id if column else b"" for column in columns]
        self.what = "feature" if columns[0] and columns[0].kind == FEATURE else "text embedding"
        self.table = np.zeros(len(mix.shards), tables.COLUMN_SHARDS)  # a row for each of `mix.shards`
        for number, (cache, column) in enumerate(zip(mix.caches, columns, strict=True)):
            if column is None:
                continue
            own = mix.cache_of == number
            self.table[own] = cache.column_tables[column][mix.position_of[own]]
            missing = int(self.table["lacking"][own].sum())
            if missing and not mix.matches:  # a filter may well leave those out
                raise missing_value(cache, column, f"{missing:,} of the samples")

    def column(self, shard: int) -> Column:
        column = self.columns[self._mix.cache_of[shard]]
        assert column is not None
        return column

    def beside(self, shard: int) -> LocatedShard:
        """Return the column shard of a latent shard that has one."""
        found = tables.column_shard_of(self.table[shard], self.column(shard).folder)
        assert found is not None
        return self._mix.caches[self._mix.cache_of[shard]].storage, found

    def missing_value(self, shard: int, key: str) -> LatentCacheError:
        return missing_value(self._mix.caches[self._mix.cache_of[shard]], self.column(shard), f"sample {key}")


class ColumnReader:
    """Reads one load's embeddings and features. Damage to a column shard counts against its sample, in `latents`."""

    def __init__(
        self,
        mix: Mix,
        locations: Locations,
        latents: ScatteredSamples,
        sample_of: np.ndarray,
        buffers: Buffers,
        run: Map,
    ) -> None:
        """Take the load's samples as read from their latent shards, and each position's sample among them."""
        self._mix, self._latents, self._sample_of, self._buffers, self._run = mix, latents, sample_of, buffers, run
        self._shard, self._row = locations.shard, locations.row
        self.buffers: list[np.ndarray] = []  # that the values are in
        self.missing: dict[int, LatentCacheError] = {}  # by position

    def embeddings(
        self,
        columns: dict[str, ServedColumn],
        empty: Slots,
        captions: list[str],
        fields: list[str | None],
        is_picked: bool,
        views: list[bytes] | None = None,
    ) -> Slots:
        """Return each sample's embedding, found by the id of its text. A whole source caption has the first slot.

        With `is_picked`, a source's caption may be shown by one of its lines, alternatives or tag orders.
        `views` are given if the encoders saw references. A sample that has any has its own empty caption too.
        """
        slots, field_of, captions = Slots(len(fields)), np.array(fields, object), list(captions)
        for position, view in enumerate(views or ()):
            if view and fields[position] is None:
                cache = self._mix.cache_of[self._shard[position]]
                field_of[position] = next(name for name, served in columns.items() if served.columns[cache])
                captions[position] = ""
        for name, served in columns.items():
            positions = self._readable(served, field_of == name)
            find: FindSlots = _first_slots
            if name != CAPTION or is_picked or views:
                caches = zip(positions.tolist(), self._mix.cache_of[self._shard[positions]].tolist(), strict=True)
                ids = [
                    text_id(served.recipe_ids[cache], captions[position], views[position] if views else b"")
                    for position, cache in caches
                ]
                find = partial(find_slots, ids=ids)
            slots.update(positions, self._read(served, positions, find, partial(_stacks_with, empty.layouts[0])))
        slots.update(np.flatnonzero(slots.layout_of == ABSENT), empty)
        return slots

    def features(self, served: ServedColumn, variant: np.ndarray, bucket: np.ndarray) -> Slots:
        """Return each sample's feature for the variant that it shows, or zeros if the sample is damaged."""
        slots, positions = Slots(len(variant)), self._readable(served, np.ones(len(variant), bool))
        slots.update(positions, self._read(served, positions, lambda *_: variant[positions], _is_feature))
        is_absent = slots.layout_of == ABSENT
        for own_bucket in set(bucket[is_absent].tolist()):
            others = slots.layout_of[(bucket == own_bucket) & ~is_absent]
            layout = slots.layouts[others[-1]] if len(others) else self._probe_layout(served, own_bucket)
            slots.add(np.flatnonzero((bucket == own_bucket) & is_absent), layout)
        return slots

    def _readable(self, served: ServedColumn, wanted: np.ndarray) -> np.ndarray:
        """Return the positions of the wanted samples that are valid so far, and have a column shard."""
        wanted = wanted & self._latents.valid()[self._sample_of]
        has_shard = served.table["size"][self._shard] > 0
        self._note_missing(served, np.flatnonzero(wanted & ~has_shard))
        return np.flatnonzero(wanted & has_shard)

    def _read(
        self, served: ServedColumn, positions: np.ndarray, find: FindSlots, fits: Callable[[Layout], bool]
    ) -> Slots:
        """Read the values at these positions, and record those that turn out to be damaged or missing."""
        if not len(positions):
            return Slots(0)
        stored, sample_of = locate(self._shard[positions], self._row[positions], served.beside, self._run)
        latent_of = self._sample_of[positions]
        is_foreign = stored.rows["key"][sample_of].view("S16") != self._latents.rows["key"][latent_of].view("S16")
        stored.mark_corrupt(sample_of[is_foreign], f"does not hold its image's {served.what}")
        slot = find(stored, sample_of)
        shared = find_shared(stored, sample_of, slot)
        own_slot = slot.copy()
        own_slot[shared] = ABSENT
        slots = read_slots(stored, sample_of, own_slot, fits, self._buffers, self._run)
        self.buffers.append(stored.buffer)
        if len(shared):
            rows, ids = (stored.rows[name][sample_of[shared], slot[shared]] for name in ("forms", "tensor_ids"))
            held = self._read_shared(served, self._shard[positions[shared]], rows.astype(np.int64) - 1, ids, fits)
            stored.mark_corrupt(sample_of[shared[held.layout_of == ABSENT]], SHARES_DAMAGE)
            slots.update(shared, held)
        is_valid = stored.valid()[sample_of]
        for sample, latent in zip(sample_of[~is_valid].tolist(), latent_of[~is_valid].tolist(), strict=True):
            self._latents.problems.setdefault(latent, stored.problems[sample])
        self._note_missing(served, positions[is_valid & (slots.layout_of == ABSENT)])
        return slots

    def _read_shared(
        self, served: ServedColumn, shard: np.ndarray, row: np.ndarray, ids: np.ndarray, fits: Callable[[Layout], bool]
    ) -> Slots:
        """Read the values with these ids from the rows that hold them.

        Of several shards' equal bytes only one's are read, or a load could take many times the memory planned for it.
        """
        holders, holder_of = locate(shard, row.clip(0), served.beside, self._run)
        slot = find_slots(holders, holder_of, ids.tolist())
        checksums = holders.rows["parts"]["checksum"][holder_of, FIRST_SLOT + slot]
        first = first_occurrences(digest_rows(b"", ids, checksums))
        slots = read_slots(holders, holder_of[first], slot[first], fits, self._buffers, self._run)
        self.buffers.append(holders.buffer)
        if len(again := np.flatnonzero(slots.layout_of == ABSENT)):  # damage costs only its own shard's samples
            slots.update(again, read_slots(holders, holder_of[again], slot[again], fits, self._buffers, self._run))
            self.buffers.append(holders.buffer)
        return slots

    def _note_missing(self, served: ServedColumn, positions: np.ndarray) -> None:
        for position in positions.tolist():
            key = self._latents.rows["key"][self._sample_of[position]].tobytes()
            self.missing[position] = served.missing_value(self._shard[position], key.hex())

    def _probe_layout(self, served: ServedColumn, bucket: int) -> Layout:
        """Return the layout of some valid feature in a bucket, or else in any, to shape a damaged sample's zeros."""
        shards = np.argsort(self._mix.bucket_of != bucket, kind="stable")
        for shard in shards[served.table["size"][shards] > 0][:_PROBED_SHARDS].tolist():
            _, slots = read_first_slots(served.beside(shard), _PROBED_ROWS, _is_feature)
            if slots.layouts:
                return slots.layouts[0]
        return {FEATURE_TENSOR: TensorEntry("F32", (), 0, 4)}


def choose_features(mix: Mix, options: BatchOptions) -> dict[str, ServedColumn]:
    """Return the features that batches hold, by name."""
    chosen = {}
    names = list(options.features)
    if all(set(each.snapshot.kinds) & set(CONDITIONS) for each in mix.caches):
        embeds = (IMAGE_EMBEDS, LAST_IMAGE_EMBEDS)
        names += [name for name in embeds if all(each.snapshot.column(name) for each in mix.caches)]
    for name in dict.fromkeys(names):
        columns = [_feature(cache, name) for cache in mix.caches]
        for cache, column in zip(mix.caches, columns, strict=True):
            if column.recipe != columns[0].recipe:
                raise UsageError(
                    f"{mix.caches[0].storage.root} and {cache.storage.root} have different features named {name!r}.",
                    "Encode both with the same model.",
                )
        chosen[name] = ServedColumn(mix, columns)
    return chosen


def choose_text(mix: Mix, options: BatchOptions, fields: CaptionFields) -> dict[str, ServedColumn]:
    """Return the embeddings of each caption field; none if batches are to hold none."""
    name = _text_name(mix.caches, options)
    if name is None:
        return {}
    named = [_named_text(cache, name) for cache in mix.caches]
    for cache, column in zip(mix.caches, named, strict=True):
        if not column.identity.mixes_with(named[0].identity):
            own, first = (each.recipe.get("max_tokens") for each in (column, named[0]))
            cause = "other encoders" if own == first else f"--max-tokens {own}, not {first}"
            raise UsageError(
                f"{cache.storage.root} has other text embeddings than {mix.caches[0].storage.root}: {cause}.",
                "Embed one of them again like the other with `add-text --force`, or pass text_embeddings=False.",
            )
    chosen = {}
    for field in options.captions:
        columns = [
            _text_of(cache, column, field, is_list[field], options) if field in is_list else None
            for cache, column, is_list in zip(mix.caches, named, fields, strict=True)
        ]
        chosen[field] = ServedColumn(mix, columns)
    for cache, column, offered in zip(mix.caches, named, fields, strict=True):
        if column.sees_references and cache.has_references and not offered:
            raise missing_value(cache, column, "the empty caption with each sample's references")
    return chosen


def missing_value(cache: Cache, column: Column, which: str) -> LatentCacheError:
    """Return the error for samples that have no value in a column, with the command that adds it."""
    if column.sees_references:
        remedy = "Run `latentcache encode` on its source, with --text-embeddings"
    elif column.kind == TEXT:
        remedy = f"Run `{_add_text_command(cache, column.name, column.of or CAPTION, column.lines)}`"
    else:
        remedy = f"Encode it again with that feature (--features {column.name}=MODEL, or its lc.Feature)"
    return LatentCacheError(f"The column {column.label!r} of {cache.storage.root} has no value for {which}. {remedy}.")


def _feature(cache: Cache, name: str) -> Column:
    column = cache.snapshot.column(name)
    if column is None or column.kind != FEATURE:
        raise UsageError(
            f"{cache.storage.root} has no feature {name!r}{_other_columns(cache, FEATURE)}.",
            f"Encode it with --features {shell_words(f'{name}=MODEL')}.",
        )
    return column


def _text_name(caches: Sequence[Cache], options: BatchOptions) -> str | None:
    if options.text is not None or options.text_embeddings is False:
        return options.text
    names = {column.name for cache in caches for column in cache.snapshot.columns if column.kind == TEXT}
    if options.text_embeddings and len(names) == 1:
        return names.pop()
    return DEFAULT_TEXT if options.text_embeddings or DEFAULT_TEXT in names else None


def _named_text(cache: Cache, name: str) -> Column:
    for column in cache.snapshot.columns:
        if (column.kind, column.name) == (TEXT, name):
            return column
    root, others = cache.storage.root, _other_columns(cache, TEXT)
    if name == DEFAULT_TEXT and not others:
        raise UsageError(
            f"{root} has no text embeddings.", "Encode it with --text-embeddings, or pass text_embeddings=False."
        )
    raise UsageError(
        f"{root} has no text column {name!r}{others}.",
        f"Name another with text=, or run `{_add_text_command(cache, name, CAPTION, False)} --text-encoder MODEL`.",
    )


def _text_of(cache: Cache, named: Column, field: str, is_list: bool, options: BatchOptions) -> Column:
    """Return the named column's embeddings of a field, or else those of another column with the same encoders."""
    alike = [
        column
        for column in cache.snapshot.columns
        if column.kind == TEXT and column.of == field and column.identity.mixes_with(named.identity)
    ]
    alike.sort(key=lambda column: column.name != named.name)
    lines = options.pick_line and not is_list
    if lines and alike and not alike[0].lines:
        lines = may_have_lines(cache, field)

    def has_orders(column: Column) -> bool:
        return not options.shuffle_tags or (column.shuffles > 0 and column.keep_tags == options.keep_tags)

    for column in alike:
        if (column.lines or not lines) and has_orders(column):
            return column
    command = _add_text_command(cache, named.name, field, lines)
    if not has_orders(alike[0] if alike else named):
        command += f" --shuffles {named.shuffles or _SHUFFLES} --keep-tags {options.keep_tags}"
    if not alike:
        cause = f"The column {named.name!r} of {cache.storage.root} has no embeddings of {field!r}"
    elif has_orders(alike[0]):
        cause = f"pick_line cannot change cached text embeddings, and those of {field!r} were not made line by line"
    else:
        held = f"keep_tags={alike[0].keep_tags}, not {options.keep_tags}" if alike[0].shuffles else "no tag orders"
        cause = f"shuffle_tags cannot change cached text embeddings, and those of {field!r} were made with {held}"
    raise UsageError(
        f"{cause}.",
        f"Run `{command}`, or pass text_encoder= to embed the captions while training.",
    )


def _other_columns(cache: Cache, kind: str) -> str:
    names = dict.fromkeys(column.name for column in cache.snapshot.columns if column.kind == kind)
    return f", only {', '.join(map(repr, names))}" if names else ""


def _add_text_command(cache: Cache, name: str, field: str, lines: bool) -> str:
    flags = [] if field == CAPTION else ["--of", field]
    if lines:
        flags.append("--lines")
    return shell_words("latentcache", "add-text", cache.storage.root, name, *flags)


def _first_slots(_: ScatteredSamples, sample_of: np.ndarray) -> np.ndarray:
    return np.zeros_like(sample_of)


def _stacks_with(first: Layout, second: Layout) -> bool:
    """Return whether two text embeddings can share a batch: only their first axes may differ."""
    return _without_lengths(first) == _without_lengths(second)


def _without_lengths(layout: Layout) -> dict[str, object]:
    expanded = expanded_layout(layout) or {}
    return {name: (tensor.dtype, len(tensor.shape), tensor.shape[1:]) for name, tensor in expanded.items()}


def _is_feature(layout: Layout) -> bool:
    return layout.keys() == {FEATURE_TENSOR}
