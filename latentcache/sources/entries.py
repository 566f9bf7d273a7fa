"""An entry says where the parts of one input are. Every layout lists entries, and reading turns them into items."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypedDict, TypeVar, cast

from latentcache.errors import BadInputError, UsageError
from latentcache.sources.base import Item
from latentcache.sources.captions import Caption, decode_text
from latentcache.sources.names import printable
from latentcache.sources.options import SourceOptions
from latentcache.sources.tables.columns import Row

T = TypeVar("T")

CONDITIONING_FILES: dict[str, Literal["mask_file", "pair_file"]] = {"mask": "mask_file", "pair": "pair_file"}
CONDITIONING_WORDS = {"mask": "mask", "pair": "paired image"}
UNNUMBERED = -1  # counts as the number of a reference whose name has none
THUMBNAIL = "a still that is named like a video is its thumbnail; to train on it, give it another name"


class Entry(TypedDict, total=False):
    """Plain JSON, so that it serves as a unit's detail. Only `path` is always there."""

    path: str
    name: str  # if its path leads out of the tree
    problem: str
    passed_over: bool
    warning: str
    hint: str  # where its caption might be, in case it has none
    doubt: str  # where its caption most likely is; the run stops rather than go on without one
    # What it inherits from its folders.
    subset: str
    repeats: int
    validation: bool
    is_reg: bool
    class_words: str  # the caption, if there is no other
    # For an image.
    caption_file: str
    spare_caption: list[str]  # a file such as `a.tags` and its ending, in case there is no other caption
    json_file: str
    cls_file: str
    mask_file: str
    pair_file: str
    reference_files: list[str]
    named_references: int  # how many of the columns or suffixes in --references gave it any
    caption: Caption
    metadata: Row
    rows: list["Entry"]  # if the file is several samples: the entry of each one's row, with the first's here too
    row: str  # what tells one of those from the others
    fps: float  # of a folder of frames
    only_if_animated: bool  # as a still, it would be a video's thumbnail
    text_only: bool  # its image is not wanted yet
    # For a file that holds many.
    container: str  # "tar", "zip", "parquet" or "arrow"
    size: int
    part: int
    parts: int
    tables: list[list[str]]  # outside it, that may caption its members: each one's path, and where its rows begin
    listed_only: bool  # a member that they do not list is no input


def joined(*warnings: str | None) -> str:
    """Join the warnings that there are into one."""
    return "; ".join(filter(None, warnings))


def add_references(entry: Entry, names: Sequence[str], find: Callable[[str], list[str] | None]) -> None:
    """Give an entry the paths that each column or suffix in --references has for it."""
    found = []
    try:
        for number, name in enumerate(names, 1):
            entry["named_references"] = number  # a name whose references have a fault is not a mistyped one
            found.append((name, find(name)))
        entry["named_references"] = _locations_used(found)
        if entry["named_references"]:
            entry["reference_files"] = in_order(found)
    except BadInputError as error:
        entry.setdefault("problem", str(error))


def check_numbers(numbers: Sequence[int], allow_gaps: bool = False) -> None:
    """Refuse a twin or a gap among references' sorted numbers. They count from 0 or 1, or go on from one without."""
    if len(set(numbers)) < len(numbers):
        raise BadInputError("several files could be the same one of its references; keep one")
    latest = 1
    for number in () if allow_gaps else numbers:
        if number > latest:
            raise BadInputError("the numbers of its references have a gap; add the missing one, or renumber them")
        latest = 2 if number == UNNUMBERED else number + 1


def in_order(found: Sequence[tuple[str, Sequence[T] | None]]) -> list[T]:
    """Join the references of each location. An instruction names them by position, so no gap may be closed."""
    for location, own in found[: _locations_used(found)]:
        if own is None:
            raise BadInputError(f"it has no reference in {printable(location)}, so a later one would take that place")
    return [each for _, own in found for each in own or ()]


def _locations_used(found: Sequence[tuple[str, object]]) -> int:
    return max((number for number, (_, own) in enumerate(found, 1) if own is not None), default=0)


def passed_over(path: str, reason: str) -> Entry:
    """Return the entry of a file that is no part of the dataset."""
    return {"path": path, "problem": reason, "passed_over": True}


def by_row(entry: Entry) -> Iterator[Entry]:
    """Yield an entry for each sample of a file: what its rows share, with one row's own values."""
    if "rows" not in entry:
        yield entry
        return
    own = {"rows", *entry["rows"][0]} - {"path", "warning"}
    shared = {key: value for key, value in entry.items() if key not in own}
    for row in entry["rows"]:
        if row["path"] != entry["path"] and "metadata" in row:  # it was found by its path's ending
            row.pop("problem", None)
        yield cast(Entry, shared | row | {"path": entry["path"]})


def blank_item(entry: Entry, name: str) -> Item:
    """Return an item with all that the entry itself says, and nothing from its files."""
    return Item(
        printable(name),
        caption=entry.get("caption"),
        metadata=entry.get("metadata", {}) | {"is_reg": True} if "is_reg" in entry else entry.get("metadata", {}),
        subset=printable(entry.get("subset", "")),
        repeats=entry.get("repeats", 1),
        validation=entry.get("validation", False),
        problem=entry.get("problem"),
        warning=entry.get("warning"),
        passed_over=entry.get("passed_over", False),
        row=entry.get("row", ""),
    )


def missing_captions(finding: str, doubt: str) -> UsageError:
    return UsageError(f'{finding}, though {doubt}. To go on without captions, pass --default-caption "".')


def class_words(entry: Entry, options: SourceOptions) -> str | None:
    """Return the caption that a kohya folder's name gives. A name on a disk or in a tar may be any bytes."""
    words = entry.get("class_words")
    return words and decode_text(words.encode(errors="surrogateescape"), "its folder's name", options.text_encoding)
