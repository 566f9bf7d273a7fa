"""The steps that look across items. All else in scanning and in making samples works on any list of units.

Numbering classes and fitting buckets must see all that a run is given, which is then one window. So must finding equal
names, but an archive's members have names that no other unit has. The other steps take a window at a time: checking
sources and captions, --where, and finding copies of held-out files, which `draft.py` completes.

Duplicates need no step here: they get the same tensor ids, so planning finds them among the stored ones. Nor does
--validation, which goes by each file's own hash.
"""

import logging
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from latentcache.buckets import Buckets, choose_buckets
from latentcache.cache.stored_options import filter_id
from latentcache.errors import LatentCacheError
from latentcache.hashing import NO_ID, IdLookup, digest_blocks, digest_json, first_occurrences
from latentcache.options import Options, RecordedSql
from latentcache.pipeline.catalogue import Catalogue, ItemGroup, ItemText
from latentcache.pipeline.scan_cache import ScanCache
from latentcache.sources import FROM_ITEMS
from latentcache.sources.entries import missing_captions
from latentcache.sources.names import container_of
from latentcache.sources.subsets import TRAIN, splits_among
from latentcache.sources.tables.columns import list_columns, prose_columns

if TYPE_CHECKING:
    from latentcache.cache.fields.sql import Condition

log = logging.getLogger(__name__)

_Folders = tuple[str, ...]  # from the top of a source
_TABLE_ROW = re.compile(r"(?:(?<=\.parquet)|(?<=\.arrow))/\d+$", re.IGNORECASE)  # in an embedded image's path
_PROBED_ROWS = 16


# Checks on each source


def require_images(counts: np.ndarray, passed_over: Collection[str], names: Sequence[str]) -> None:
    """Stop if a source has no inputs, which is more often a wrong path or an unmounted disk than a wish."""
    for name, count in zip(names, counts, strict=True):
        if not count and passed_over:
            raise LatentCacheError(f"{name} holds no images to train on: {'; '.join(passed_over)}.")
        if not count:
            raise LatentCacheError(f"{name} holds no images. Check the path, and that its disk is mounted.")


def require_captions(catalogue: Catalogue, options: Options, captioned: Collection[int] = ()) -> None:
    """Stop if no input of a source has a caption, while their metadata has sentences under a name that is not known.

    `captioned` has the numbers of the sources that have passed already.
    """
    if options.default_caption is not None or options.labels or options.caption_column:
        return
    sources, usable = catalogue.row_sources, catalogue.usable
    for number in np.setdiff1d(sources[usable], sources[catalogue.rows["captioned"]]).tolist():
        source = catalogue.sources[number]
        if source.is_custom or number in captioned:
            continue
        probed = np.flatnonzero(usable & (sources == number))[:_PROBED_ROWS]
        if columns := prose_columns([catalogue.text(item).metadata for item in probed]):
            finding = f"No image of {source.label} has a caption" if source.label else "No image has a caption"
            doubt = f"the metadata has sentences in {list_columns(columns)}; --caption-column names the one to take"
            raise missing_captions(finding, doubt)


# What every sample stores, and in which buckets


def with_supplied_conditioning(options: Options, catalogue: Catalogue) -> Options:
    """Return the options, set to store the masks and pairs that came with items though no option asked for them.

    If any mask is a video, every clip gets a mask for each of its latent frames.
    """
    for name, column in (("masks", "mask"), ("pairs", "pair")):
        if getattr(options, name) is None and ((catalogue.rows[column] != NO_ID) & ~catalogue.left_out).any():
            options = replace(options, **{name: FROM_ITEMS})  # type: ignore[arg-type]
    return replace(options, moving_masks=True) if (catalogue.rows["mask_moves"] & catalogue.usable).any() else options


def bucket_lists(options: Options, catalogue: Catalogue, stored: Mapping[str, object]) -> dict[int, Buckets]:
    """Return the buckets of each resolution. `stored` holds, as JSON, the lists that a cache keeps.

    A list is fitted to every readable image, even one that its name or a missing pair then rules out.
    """
    sizes, lists = catalogue.sizes(catalogue.usable), {}
    for resolution in options.resolutions:
        if str(resolution) in stored:
            lists[resolution] = Buckets.from_json(stored[str(resolution)])
        else:
            lists[resolution] = choose_buckets(options.at(resolution), resolution, options.family.multiple, sizes)
    return lists


# Items that clash with others


def copies_of_held_out(catalogue: Catalogue) -> np.ndarray:
    """Tell for each row whether it would be trained on, though the same file is in a held-out split."""
    files = held_out_files(catalogue)
    if not len(files):
        return np.zeros(len(catalogue.rows), bool)
    return ~catalogue.held_out & (IdLookup(files).find(catalogue.rows["content"]) >= 0)


def showing_held_out(catalogue: Catalogue) -> np.ndarray:
    """Tell for each row whether it would be trained on, though a reference of it is a held-out split's target."""
    shows = np.zeros(len(catalogue.rows), bool)
    if len(files := held_out_files(catalogue)):
        items = np.flatnonzero(catalogue.usable & ~catalogue.held_out)
        contents = catalogue.references(items)["content"]
        shows[items] = (IdLookup(files).find(contents.ravel()) >= 0).reshape(contents.shape).any(axis=1)
    return shows


def held_out_files(catalogue: Catalogue) -> np.ndarray:
    """Return the hashes of all the files that a catalogue knows to be in a held-out split."""
    own = catalogue.rows["content"][catalogue.usable & catalogue.held_out]
    return np.concatenate([own, catalogue.held_out_elsewhere])


def name_clashes(catalogue: Catalogue, is_wanted: np.ndarray) -> np.ndarray:
    """Tell for each row whether it is wanted, and an earlier one that is wanted has the same name."""
    names = catalogue.key_names[is_wanted]
    clashes = np.zeros(len(is_wanted), bool)
    clashes[is_wanted] = first_occurrences(names) != np.arange(len(names))
    return clashes


def group_name_clashes(groups: Iterable[ItemGroup]) -> set[str]:
    """Return the names that several groups share. Their subsets are told apart by their repeats."""
    return {name for name, count in Counter(group.name for group in groups).items() if count > 1}


# --labels folders


def number_classes(catalogue: Catalogue, earlier: Sequence[str]) -> None:
    """Give each row the number of its class, which is its top folder. New classes follow the `earlier`, by name."""
    folders, folder_of_row = _image_folders(catalogue)
    is_held_out = np.bincount(catalogue.row_sources, ~catalogue.held_out) == 0  # for each source, as a whole
    class_of_folder: dict[int, str] = {}
    trained: set[str] = set()
    for number, paths in folders.items():
        source = catalogue.sources[number]
        top = 0 if source.subfolders("") else _wrapper_depth([path for path in paths.values() if path])
        splits = _splits_at_top([path[top:] for path in paths.values()])
        depth = top + 1 if splits else top
        in_classes = {folder: path for folder, path in paths.items() if len(path) > depth}
        if not in_classes:
            raise LatentCacheError(
                f"--labels folders found no class folders in {catalogue.labels[number][0] or 'the source'}. "
                "Give the folder above them as the source, or leave out --labels. `encode --unset labels` forgets it."
            )
        class_of_folder |= {folder: path[depth] for folder, path in in_classes.items()}
        if not is_held_out[number]:
            trained_paths = [path for path in in_classes.values() if not splits or splits[path[top]] == TRAIN]
            trained.update(path[depth] for path in trained_paths)
            for parent in {path[:depth] for path in trained_paths}:  # a folder without images is a class too
                trained.update(source.subfolders("/".join(parent)))
    # A class that only a held-out split has comes last, so that it cannot move those that are trained on.
    catalogue.classes = list(dict.fromkeys([*earlier, *sorted(trained), *sorted(set(class_of_folder.values()))]))
    numbers = {name: number for number, name in enumerate(catalogue.classes)}
    number_of_folder = np.full(sum(map(len, folders.values())), -1, np.int32)
    number_of_folder[list(class_of_folder)] = [numbers[name] for name in class_of_folder.values()]
    catalogue.row_classes = number_of_folder[folder_of_row]
    if len(numbers) == 1:
        log.warning("--labels folders found one class, %r. If it holds the others, give it as the source.", *numbers)


def _image_folders(catalogue: Catalogue) -> tuple[dict[int, dict[int, _Folders]], np.ndarray]:
    """Number the folders that hold an image. Return them by source and by number, and the number of each row's."""
    numbers: dict[tuple[int, str], int] = {}
    folder_of_row = array("q")
    for items in catalogue.batches():
        sources = catalogue.unit_list.sources(catalogue.units[items]).tolist()
        for source, record in zip(sources, catalogue.records(items), strict=True):
            folder = _TABLE_ROW.sub("", str(ItemText.name_in(record)).rpartition("/")[0])
            folder_of_row.append(numbers.setdefault((source, folder), len(numbers)))
    folders: dict[int, dict[int, _Folders]] = {}
    for (source, folder), number in numbers.items():
        # An archive counts as unpacked where it is.
        path = tuple(part for part in folder.split("/") if part and not container_of(part))
        folders.setdefault(source, {})[number] = path
    return folders, np.frombuffer(folder_of_row, np.int64)


def _wrapper_depth(paths: Collection[_Folders]) -> int:
    """Count the folders of an archive that only wrap the dataset. Unlike those on a disk, they cannot be the source."""
    depth = 0
    while all(len(path) > depth + 1 for path in paths) and len({path[depth] for path in paths}) == 1:
        depth += 1
    return depth


def _splits_at_top(paths: Collection[_Folders]) -> dict[str, str]:
    """Return the top folders' splits, if all are such as train and val, with the classes below them."""
    tops = {path[0] for path in paths if path}
    splits = splits_among(tops)
    is_deep = any(len(path) > 1 and splits.get(path[0]) == TRAIN for path in paths)
    return splits if is_deep and len(splits) == len(tops) else {}


# --where


class SourceFilter:
    """Says which items their metadata leaves out.

    An expression that comes from the cache is never run. The scan cache keeps its result instead, which serves for as
    long as the source's text stays the same.
    """

    def __init__(self, expression: str, scan_cache: ScanCache | None) -> None:
        """Refuse bad syntax now, before a scan that may take hours."""
        self._expression, self._scan_cache = expression, scan_cache
        self._condition, self._sees_all = None, True
        self._names: dict[str, None] = {}  # of the fields that have come up
        if not isinstance(expression, RecordedSql):
            from latentcache.cache.fields.sql import Condition

            self._condition = Condition(expression, "--where")

    def for_windows(self, fields: Iterable[str]) -> None:
        """Expect parts of a dataset. A field that one lacks is NULL, if an earlier part or these `fields` have it."""
        self._scan_cache, self._sees_all, self._names = None, False, dict.fromkeys(fields)

    def left_out(self, catalogue: Catalogue) -> np.ndarray:
        """Tell for each row whether the expression is false or unknown."""
        count, scan_cache = len(catalogue.rows), self._scan_cache
        text = digest_blocks(_visible_text(catalogue)).hex() if scan_cache else ""
        key = digest_json([filter_id(self._expression), text])
        remembered = scan_cache.filter_result(key, count) if scan_cache else None
        if self._condition:
            left_out = ~self._matches(self._condition, catalogue) if count else np.zeros(0, bool)
            if scan_cache and (remembered is None or (remembered != left_out).any()):
                scan_cache.keep_filter_result(key, left_out)
        elif remembered is None:
            raise LatentCacheError(
                f"The cache was filtered with --where {self._expression!r}, and these inputs have not been through "
                "it. SQL from a cache is never run: give --where again, or take every input with --unset where."
            )
        else:
            left_out = remembered
        left_out &= ~_lacks_text(catalogue)
        if count and self._sees_all and left_out.all():
            raise all_left_out(self._expression, count)
        return left_out

    def _matches(self, condition: "Condition", catalogue: Catalogue) -> np.ndarray:
        """Run the expression. Only the fields that it may name are held, each with one type for the whole dataset."""
        from latentcache.cache.fields.metadata import join_pieces, metadata_table

        words = self._expression.replace('""', '"').casefold()
        names, pieces = self._names, []
        for items in catalogue.batches():
            texts = map(ItemText.parse, catalogue.records(items))
            rows = [{"path": text.name, "caption": text.caption} | (text.metadata or {}) for text in texts]
            names |= dict.fromkeys(chain.from_iterable(rows))
            pieces.append(metadata_table(rows, [name for name in names if name.casefold() in words]))
        condition.columns(list(names))
        return condition.mask(join_pieces(pieces))


def all_left_out(expression: str, count: int) -> LatentCacheError:
    return LatentCacheError(f"--where {expression!r} leaves out all {count:,} inputs. Loosen it.")


def _visible_text(catalogue: Catalogue) -> Iterator[bytes]:
    """Yield all that an expression can see. It is the same whether or not an image has been read, and found faulty."""
    for items in catalogue.batches():
        yield b"\n".join(map(ItemText.without_problem, catalogue.records(items)))


def _lacks_text(catalogue: Catalogue) -> np.ndarray:
    """Find the faulty inputs of which nothing is known, such as a damaged archive. A filter must not hide them."""
    lacking = ~catalogue.rows["ok"] & ~catalogue.rows["captioned"] & ~catalogue.unread
    for item in np.flatnonzero(lacking).tolist():
        lacking[item] = not catalogue.text(item).metadata
    return lacking
