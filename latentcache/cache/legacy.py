"""What older formats stored, turned into the current form so that the rest of the code need not know of them.

Nothing stored is rewritten: headers, shard tables and index rows are upgraded as they are read.
"""

import json
import posixpath
import re
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from latentcache.arrays import split_by
from latentcache.cache import index
from latentcache.cache.column import CAPTION, TEXT
from latentcache.cache.index import Shard
from latentcache.cache.layout import damage
from latentcache.cache.sample import LATENT, LOGVAR, MASK, PAIR, PAIR_LOGVAR, Descriptions
from latentcache.errors import UsageError
from latentcache.storage import Storage

if TYPE_CHECKING:
    import pyarrow as pa

    from latentcache.cache.fields.manifest import Page, Part

OLDEST_FORMAT = 1  # a file that states this one can be read by any release
_REASON_OF_A_REPAIR = "its stored copy was damaged; encode again to restore it"  # in formats 1 and 2
_TEXT_OPTIONS = ("model", "text_encoder", "max_tokens")
_SET_BY_DATASET_FILES = (
    *("resolution", "step", "max_aspect", "max_crop", "upscale", "buckets", "min_side", "max_side"),
    *("frames", "clips", "masks", "pairs", "flip", "validation"),
)
_BLOCK_ENTRY = struct.Struct("<QQQ")  # offset, length, checksum
_KEY_BLOCK_ROWS = 512
_MAX_BLOCK_BYTES = 1 << 30

# How `Sample.of_image` begins, after a zero byte, and how it ends.
_NUMBER = "[0-9]{1,9}+"
_SIZE, _CROP = rf"\[{_NUMBER},{_NUMBER}\]", rf"\[{_NUMBER},{_NUMBER},[01]\]"
_STRING = r'"[^"\\\0]*+(?:\\[^\0][^"\\\0]*+)*+"'
_GEOMETRY = rf'"original_size":{_SIZE},"resized_size":{_SIZE},"target_size":{_SIZE},"crops":\[{_CROP}(?:,{_CROP})*+\]'
_BEGINNING = re.compile(rf'\0\{{"path":({_STRING}),({_GEOMETRY})[,}}]')
_ENDING = re.compile(r',"content":"([0-9a-f]{32})","id":"[^"]*+","tensor_ids":"[^"]*+","checksum":"[^"]*+"\}(?=\0|\Z)')
_ALL_BUT_NUMBERS = bytes(set(range(128)) - set(b"0123456789,"))


def upgraded_header(header: dict[str, Any]) -> dict[str, Any]:
    """Return a snapshot's header in the current form. Raise one of `JSON_ERRORS` if it is not valid."""
    if int(header["format"]) <= 1:
        header = _from_format_1(header)
    # A later snapshot may have copied a column from one of format 1, so this goes by content.
    return header | {"columns": [_upgraded_column(column, header["options"]) for column in header["columns"]]}


def _from_format_1(header: dict[str, Any]) -> dict[str, Any]:
    """Add what format 1 lacks. It tells its tensors and its sources by its options, and has at most one column."""
    options, text = header["options"], header["text"]
    return header | {
        "tensors": _tensors_of(header["recipe"], options),
        "buckets": {},
        "subsets": [_upgraded_subset(subset, options) for subset in header["subsets"]],
        "columns": [text | {"name": "text", "kind": TEXT, "of": CAPTION, "options": {}}] if text else [],
        "fields": None,
    }


def _tensors_of(recipe: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    logvar, pairs = recipe.get("logvar"), options.get("pairs")
    has = {LATENT: True, LOGVAR: logvar, PAIR: pairs, PAIR_LOGVAR: pairs and logvar, MASK: options.get("masks")}
    variants = int(options.get("crops", 1)) * (2 if options.get("flip") else 1)
    return {"kinds": [kind for kind in has if has[kind]], "variants": variants}


def _upgraded_subset(subset: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Add a subset's source. Format 1 also stored numbers as they were given, such as 2.0 or True."""
    numbers = {name: int(subset[name]) for name in ("repeats", "resolution")}
    return subset | numbers | {"validation": bool(subset["validation"]), "source": _source_of(subset["group"], options)}


def _source_of(group: str, options: dict[str, Any]) -> str:
    """Return a subset's source. Among several sources, a group's name begins with its source's label."""
    namings, locations = options.get("source_names", []), options.get("sources", [])
    if len(locations) == 1:
        return namings[0]["name"] if namings else posixpath.basename(locations[0].rstrip("/"))
    labels = [naming["labels"][0] for naming in namings if f"{group}/".startswith(f"{naming['labels'][0]}/")]
    return max(labels, key=len, default=group.partition("/")[0])


class _NamedSource(Protocol):
    """What a source is called, as in `sources.open.Naming`."""

    @property
    def location(self) -> str: ...

    @property
    def key_label(self) -> str: ...


N = TypeVar("N", bound=_NamedSource)


def source_namings(
    stored: list[str], groups: list[str], given: list[str], fresh: list[N], name: Callable[[list[str]], list[N]]
) -> list[N]:
    """Return what the sources of a first-release snapshot were called. It has only their locations, `stored`.

    `given` are this run's locations and `fresh` its namings; `name` names any locations. The label of a user's own
    `Source` does not follow from its location, so a naming that none of the subsets' `groups` bears out is dropped.
    """
    if not stored or stored == given:
        return fresh
    try:
        namings = name(stored)
    except UsageError:
        return []
    if len(namings) == 1:
        return namings
    return [
        naming
        for naming in namings
        if naming.location not in given or any(f"{group}/".startswith(f"{naming.key_label}/") for group in groups)
    ]


def _upgraded_column(column: dict[str, Any], encode_options: dict[str, Any]) -> dict[str, Any]:
    """Complete a text column of format 1, whose options were among `encode`'s and whose recipe held its encoders."""
    if column["kind"] != TEXT:
        return column
    upgraded = dict(column)
    if column["empty"]:
        upgraded["empty"] = {"version": 1} | column["empty"]
    if not column["options"]:
        upgraded["options"] = {name: encode_options[name] for name in _TEXT_OPTIONS if name in encode_options}
    if column.get("encoders") is None and "encoders" in column["recipe"]:
        loaded = [encoder | {"weights": [encoder["weights"]]} for encoder in column["recipe"]["encoders"]]
        upgraded["encoders"] = {"files": None, "transformers": None, "loaded": loaded}
    return upgraded


def holders_of_options(header: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the parts of a header, as it is stored, that have `options`. Format 1 has no list of columns."""
    return [header, *header.get("columns", ())]


def paths_inside_names(locations: Iterable[str]) -> list[str]:
    """Return patterns for a full path behind a subset's name, as in format 1's `cats/home/ann/1.png`.

    Such a path begins with a home folder, or with the first two folders of one of the cache's locations.
    """
    tops = {"/".join(location.split("/")[:3]) for location in locations if location.startswith("/")}
    return [r"/(?:home|root|Users|[A-Za-z]:)/[^/]+/", *(re.escape(f"{top}/") for top in sorted(tops))]


def upgraded_option(value: Any, kind: type) -> Any:
    """Return a stored option as its type. Format 1 stored any value for a switch, and True or False for a number."""
    is_switch = kind is bool and value is not None
    is_number = kind is not str and isinstance(value, bool)
    return kind(value) if is_switch or is_number else value


def options_that_files_could_set(sources: Iterable[str]) -> tuple[str, ...]:
    """Return the options that a dataset file among these sources may have set. Formats 1 and 2 recorded no origins."""
    had_dataset_file = any(source.lower().endswith((".toml", ".json")) for source in sources)
    return _SET_BY_DATASET_FILES if had_dataset_file else ()


def spellings_with_logvar(recipe: dict[str, Any]) -> list[dict[str, Any]]:
    """Return this recipe with a log-variance, in each spelling that ids were hashed from. Format 1 also wrote 1."""
    return [recipe | {"logvar": spelling} for spelling in (True, 1)]


def upgraded_table(arrays: dict[str, np.ndarray], version: int) -> dict[str, np.ndarray]:
    """Return a shard table in the current form. Format 1 has only stills, one column, and indexes of version 1."""
    if version > 1:
        return arrays
    count, size = arrays["count"], arrays["text_size"]
    versions = np.ones(count.shape, "<u2")
    column_tables = {name: arrays[f"text_{name}"] for name in ("name", "size", "hash")}
    column_tables |= {"tensor_count": np.ones_like(count), "version": versions, "lacking": count * (size == 0)}
    added = {"frames": np.ones_like(count), "version": versions, "variants": np.zeros_like(versions)}
    return arrays | added | {f"columns.0.{name}": array for name, array in column_tables.items()}


def skip_row_length(version: int) -> int:
    return 3 if version <= 2 else 4


def upgraded_skip_row(row: list[Any]) -> list[Any]:
    """Add whether a repair took the sample out. A later snapshot may list the same file, so this goes by content."""
    return [*row, row[1] == _REASON_OF_A_REPAIR] if len(row) == 3 else row


def upgraded_rows(rows: np.ndarray) -> np.ndarray:
    """Return an index's rows in the current version. Those of version 1 get contents of zeros, which mean unknown."""
    names = rows.dtype.names or ()
    if "parts" in names:
        return rows
    upgraded = np.zeros(len(rows), index.row_dtype(index.VERSION, rows["tensor_ids"].shape[1], 0))
    for name in names:
        upgraded[name] = rows[name]
    return upgraded


def with_old_index(shard: Shard) -> Shard:
    """Return a shard as a snapshot lists it if its index has version 1."""
    return replace(shard, version=1, variants=0)


def scan_descriptions(texts: Sequence[bytes]) -> Descriptions | None:
    """Do what `parse_descriptions` does, for all texts at once. None unless `Sample.of_image` wrote them all.

    A stream needs this where an index of version 1 does not describe its samples: parsing each text takes longer than
    reading it did.
    """
    joined = b"\0".join([b"", *texts]).decode(errors="replace")
    parts = _BEGINNING.split(joined)  # then, for each match: its two groups and the rest
    quoted_paths, geometries = parts[1::3], parts[2::3]
    contents = _ENDING.findall(joined)
    if not len(geometries) == len(contents) == joined.count("\0") == len(texts):
        return None
    try:
        paths = json.loads(f"[{','.join(quoted_paths)}]")
    except ValueError:
        return None
    # A geometry is three sizes and then its crops. In rows of three numbers, the sizes take the first two rows.
    numbers = np.fromstring(",".join(geometries).encode().translate(None, _ALL_BUT_NUMBERS), np.int64, sep=",")
    rows = numbers.reshape(-1, 3)
    if len(rows) == 3 * len(texts):
        variants = np.ones(len(texts), int)
    else:  # four brackets open the sizes and the list of crops
        variants = np.array([geometry.count("[") - 4 for geometry in geometries])
    row_counts = 2 + variants
    first_rows = np.cumsum(row_counts) - row_counts
    original_and_bucket = numbers[3 * first_rows[:, None] + [0, 1, 4, 5]]
    crops = np.delete(rows, [first_rows, first_rows + 1], axis=0)
    return Descriptions(paths, contents, original_and_bucket, crops, variants)


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return a manifest of fields in the current form. Raise one of `JSON_ERRORS` if it is not valid.

    A parquet file of format 2 has one row group and no checksums of its own. Single rows are in a file of blocks.
    """
    if "absent" in manifest:
        return manifest

    def upgraded(part: dict[str, Any], group_rows: int) -> dict[str, Any]:
        checksums = part["parquet"]["checksums"]
        old = {"old_blocks": dict(part["blocks"]), "old_checksums": checksums[16:]}
        return part | part["parquet"] | old | {"footer_checksum": checksums[:16], "group_rows": group_rows}

    pages = []
    for page in manifest["pages"]:
        added = [upgraded(part, part["block_rows"]) for part in page["added"]]
        pages.append(page | {"base": upgraded(page["base"], page["rows"]), "added": added})
    return manifest | {"pages": pages, "absent": []}


def read_added_block(storage: Storage, page: "Page", part: "Part", number: int) -> "pa.Table":
    """Read what stands for a row group of added fields in format 2. Raise `ValueError` if it makes no sense."""
    import pyarrow as pa

    block = _read_block(storage, part, number)
    length = min(int.from_bytes(block[:4], "little"), _MAX_BLOCK_BYTES)
    table = pa.ipc.open_stream(pa.decompress(block[4:], length, "zstd")).read_all()
    table.validate(full=True)  # nothing else checks its offsets before they are followed
    if len(table) != min(part.group_rows, page.rows - number * part.group_rows):
        raise ValueError
    return table


def rows_with_prefix(storage: Storage, page: "Page", key: bytes) -> list[int]:
    """List the rows of a page of format 2 that may have this key."""
    first, second = struct.unpack_from("<II", key)
    block = _read_block(storage, page.base, first % -(-page.rows // _KEY_BLOCK_ROWS))
    words, rows = np.frombuffer(block, "<u4", len(block) // 8 * 2).reshape(-1, 2).T
    return rows[(words == second) & (rows < page.rows)].tolist()


def _read_block(storage: Storage, part: "Part", number: int) -> bytes:
    blocks = part.old_blocks or part.file
    entry = blocks.read_unchecked(storage, number * _BLOCK_ENTRY.size, (number + 1) * _BLOCK_ENTRY.size)
    if len(entry) == _BLOCK_ENTRY.size:
        offset, length, checksum = _BLOCK_ENTRY.unpack(entry)
        block = blocks.read_unchecked(storage, offset, offset + length)
        if xxh3_64_intdigest(block, int(part.file.hash[-15:], 16) + number) == checksum:
            return block
    raise damage(storage, blocks.name, f"block {number} has the wrong checksum")


def belong_to_pictures(values: "pa.ChunkedArray", pictures: np.ndarray, are_clips: np.ndarray) -> np.ndarray:
    """Tell which values of an added field of format 2, which did not record its joins, may go to other samples.

    None may if any picture's samples differ in it, nor that of a video's only clip, which may describe just the clip.
    """
    _, firsts, numbers, counts = np.unique(pictures, return_index=True, return_inverse=True, return_counts=True)
    shared = np.flatnonzero(counts[numbers] > 1)
    is_uniform = values.take(shared).equals(values.take(firsts[numbers[shared]]))
    return is_uniform & ~(are_clips & (counts[numbers] == 1))


def copy_the_metadata(values: "pa.ChunkedArray", metadata: "pa.ChunkedArray", sources: np.ndarray) -> np.ndarray:
    """Tell which values of such a field a merge took from the metadata: those of a source whose samples all agree."""
    is_copy = np.zeros(len(values), bool)
    with suppress(ValueError, NotImplementedError):  # no merge joined types that do not convert
        metadata = metadata.cast(values.type)
        for _, rows in split_by(sources, np.arange(len(values))):
            own = metadata.take(rows)
            is_copy[rows] = own.null_count < len(own) and own.equals(values.take(rows))
    return is_copy
