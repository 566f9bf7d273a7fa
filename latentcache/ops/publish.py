"""`publish`: a merge of one cache that takes only what others need to train, and keeps no history."""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from latentcache.cache import Cache, Subset, history, layout
from latentcache.cache.column import CAPTION
from latentcache.cache.fields.manifest import CLIP_FIELDS, LABELS
from latentcache.cache.fields.store import Fields
from latentcache.cache.layout import read_sealed, seal
from latentcache.cache.stand_ins import NameShortener, anonymous
from latentcache.cache.stored_options import PublishRecord, StoredOptions
from latentcache.cache.writing import Commit
from latentcache.checks import Consent
from latentcache.declarations import REMEMBERED
from latentcache.errors import DamageError, LatentCacheError, MissingError, UsageError
from latentcache.hashing import digest_json
from latentcache.ops.card import write_card
from latentcache.ops.merge import OneCache, open_inputs
from latentcache.ops.merge_header import joined_columns, merged_names, shared_header
from latentcache.pipeline.cache_rows import plan_rows
from latentcache.pipeline.rewrite import JsonEdit
from latentcache.pipeline.row_writer import RowWriter
from latentcache.storage import Location, Storage, open_storage

_RECORD = "published"  # in the marker, until there is a snapshot
# Only these are taken. A declared option that holds users' free text must be excepted here.
_SAMPLE_KEYS = (
    *("original_size", "resized_size", "target_size", "crops", "file_size"),
    *("fps", "frame_start", "cuts", "references", "content"),
)
_OPTIONS = {*REMEMBERED, "bucket_lists", "classes", "latent_form", "videos"} - {
    *("where", "default_caption", "caption_column", "image_column")
}
_LOGIN = re.compile(r"[^/]*:[^/]*@")  # a source at the top of a server is named after its address
_REPOSITORY_FILE = re.compile(r"\..*|(README|LICEN[CS]E)(\.\w+)?", re.DOTALL)


@dataclass
class PublishSummary:
    """The result of `publish`."""

    snapshot: int
    changed: bool  # False if the folder held just this already
    samples: int
    fields: list[str]  # besides the base columns
    fields_left_out: list[str]
    columns_left_out: list[str]  # the embeddings of those fields
    files_removed: int  # of earlier publications
    card: str | None  # the file that holds the configs for `datasets`; None if the user's own are in the way


def publish(
    cache: OneCache,
    folder: Location,
    *,
    fields: str | Sequence[str] = (),
    allow: str | Sequence[str] = (),
    force: bool = False,
    progress: bool = True,
) -> PublishSummary:
    """Write one snapshot for others to train on: its tensors, captions, labels and sizes, with a dataset card.

    Args:
        cache: A path, an address or an open cache. It stays as it is.
        folder: A new folder or address, or an earlier publication. What has gone since is removed from it.
        fields: The other fields to include, with their embeddings.
        allow: The guards to pass: "replace", for another cache's publication; "changes", for edits since.
        force: Pass one guard: the first that the run meets.
        progress: Show a progress bar.
    """
    if not isinstance(folder, str | os.PathLike):
        raise UsageError(f"The folder is a path or a URL, not {type(folder).__name__}.")
    storage = open_storage(folder)
    [source] = inputs = open_inputs([cache], storage)
    stored = source.cache.fields
    asked = [fields] if isinstance(fields, str) else list(fields or ())
    kept, left_out = _choose_fields(stored, asked)
    source.edit = _public_json(source.cache, kept)
    lineage = digest_json([_RECORD, source.snapshot.lineage]).hex()  # not the original's, or `copy` would add to it
    commit = _open_destination(storage, lineage, Consent(("replace", "changes"), allow, force))

    without = [column.of for column in source.snapshot.columns if column.of not in (None, CAPTION, *kept, *asked)]
    columns = [
        replace(column, header=replace(column.header, options=anonymous(column.header.options, lineage)))
        for column in joined_columns(inputs, ())
        if column.header.of not in without
    ]
    header = shared_header(inputs, columns, None)
    plan = plan_rows(commit, inputs, header)
    names = merged_names(plan, by_label=False)
    record = PublishRecord(snapshot=0, of=source.snapshot.checksum, fields=kept)
    options = anonymous(header.options.only(*_OPTIONS).to_json(), lineage)
    if (origins := header.options.origins) is not None:  # so that a cache which reuses this one follows its own file
        options["origins"] = {name: origin for name, origin in origins.items() if name in _OPTIONS}
    if header.classes:
        options["classes"] = _present_classes(header.classes, stored)
    subsets = tuple(map(_public_subset, names.subsets))
    header = replace(header, lineage=lineage, subsets=subsets, options=StoredOptions(options).updated(published=record))
    with RowWriter(commit, progress, shares=False) as writer:
        change = writer.write(plan, header, columns, names.numbers, without=left_out, keep_absent=False)

    # Files are deleted only after a commit, and only if they were there before it: no other writer can then list them.
    own = [file.name for file in storage.entries() if _is_ours(storage, file.name)]
    has_leftovers = commit.base is not None and not commit.base.file_names().issuperset(own)
    number, changed = commit.publish(replace(change, record="published"), always=has_leftovers)
    public = Cache(storage, number)
    card, gone = write_card(public), set(own) - public.file_names()
    for name in sorted(gone, key=lambda name: not name.startswith("snapshots/")):  # as readers expect of `gc`
        storage.delete(name)
    dropped = [column.label for column in source.snapshot.columns if column.of in without]
    return PublishSummary(number, changed, len(public), kept, left_out, dropped, len(gone), card)


def _choose_fields(stored: Fields, asked: list[str]) -> tuple[list[str], list[str]]:
    """Split the fields beyond the base columns into those to publish and the rest."""
    for name in asked:
        stored.require(name)
    names = [*stored.from_source, *stored.added]
    of_clips = [name for name, field in stored.from_source.items() if field.name in CLIP_FIELDS]
    kept = [name for name in names if name in asked or name in LABELS or name in of_clips]
    return kept, [name for name in names if name not in kept]


def _public_json(cache: Cache, fields: Collection[str]) -> JsonEdit:
    named = {field.name for name, field in cache.fields.from_source.items() if name in fields} - CLIP_FIELDS.keys()
    keys = sorted(named | {*LABELS} - {*cache.fields.added})  # a very wide table may have had no room for them
    shorten = NameShortener.of(cache)

    def apply(description: dict[str, Any]) -> dict[str, Any]:
        metadata = dict(description.get("metadata") or {})
        return {
            "path": shorten(str(description["path"])),
            **{name: description[name] for name in _SAMPLE_KEYS if name in description},
            "metadata": {name: metadata[name] for name in keys if name in metadata},
        }

    return JsonEdit(digest_json([_RECORD, keys, shorten.pattern]), apply)


def _present_classes(classes: list[str], stored: Fields) -> list[str]:
    """Leave only its number of a class that has no sample. A cache keeps those, so that no label moves."""
    present = set()
    if "class_name" in stored.names:
        present = {name for _, page in stored.by_page(["class_name"]) for name in page[0].unique().to_pylist()}
    return [name if name in present else f"<class {label}>" for label, name in enumerate(classes)]


def _public_subset(subset: Subset) -> Subset:
    """Drop a subset's earlier names, and any password in today's."""
    name, group, source, *label = (
        _LOGIN.sub("", text) for text in (subset.name, subset.group, subset.source, *subset.labels[:1])
    )
    return replace(subset, name=name, group=group, source=source, labels=tuple(label))


def _open_destination(storage: Storage, lineage: str, consent: Consent) -> Commit:
    """Open a folder whose samples may be replaced: an empty one, a new repository, or an earlier publication."""
    is_folder = storage.listable and (storage.remote or not os.path.isfile(storage.root))
    if is_folder and not layout.is_cache(storage):
        names = (file.name for file in storage.entries() if not layout.STAGED_SMALL_FILE.fullmatch(file.name))
        if other := next((name for name in names if not _REPOSITORY_FILE.fullmatch(name)), None):
            raise LatentCacheError(f"{storage.root} holds other files, such as {other!r}. Publish to a new folder.")
        storage.write(layout.MARKER, seal({"latest": 0, _RECORD: True}))
    commit = Commit.open(storage)
    previous = commit.base
    options = previous.snapshot.options if previous is not None else StoredOptions()
    record = None if options.merged else options.published  # a merge inherits options
    if not (record or (previous is None and _unfinished(storage))):
        raise LatentCacheError(f"{storage.root} holds a cache that `publish` did not write. Publish to a new folder.")
    if previous is not None and record:
        if previous.snapshot.lineage != lineage:
            consent.require("replace", f"{storage.root} was published from another cache, whose samples would go.")
        if record["snapshot"] != commit.generation:
            consent.require(
                "changes", f"{storage.root} has been changed or repaired since it was published, which would be undone."
            )
    return commit


def _unfinished(storage: Storage) -> bool:
    """Tell whether a first publication was interrupted here, rather than an `encode` whose work must stay."""
    with suppress(MissingError, DamageError):
        return _RECORD in read_sealed(storage, layout.MARKER)
    return False


def _is_ours(storage: Storage, name: str) -> bool:
    if tag := layout.TAG.fullmatch(name):  # a dataset may well have a tags/vocabulary.json
        with suppress(DamageError):
            return history.read_tag(storage, tag["tag"]) is not None
        return False
    return layout.is_generated(name)
