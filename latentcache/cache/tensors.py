"""A sample's safetensors member, handled as bytes: the offsets of its tensors, and the slots of a column shard's."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from latentcache.cache.sample import JSON_ERRORS, tensor_name

if TYPE_CHECKING:
    from torch import Tensor


ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8"), 1),
    **dict.fromkeys(("F16", "BF16", "U16", "I16"), 2),
    **dict.fromkeys(("F32", "U32", "I32"), 4),
    **dict.fromkeys(("F64", "U64", "I64"), 8),
}
MAX_HEADER_BYTES = 256 << 10
SIZE_BYTES = 8  # a safetensors file begins with the length of its JSON
_MAX_AXES = 8

_MASK_CHANNELS = 4  # of Wan's image condition


class TensorEntry(NamedTuple):
    """A tensor in a safetensors file."""

    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    length: int


Layout = Mapping[str, TensorEntry]


def header_size(tensors: bytes | memoryview) -> int:
    """Return the size of a safetensors file's header, including the 8 bytes that state it."""
    return min(SIZE_BYTES + int.from_bytes(tensors[:SIZE_BYTES], "little"), MAX_HEADER_BYTES)


@lru_cache(maxsize=1024)
def parse_layout(header: bytes, length: int) -> Layout | None:
    """Parse the header of a safetensors file of this length. Return None unless its tensors fill it exactly."""
    try:
        entries = json.loads(header[SIZE_BYTES:])
        layout = {name: _parse_entry(entry, len(header)) for name, entry in entries.items() if name != "__metadata__"}
    except JSON_ERRORS:
        return None
    inside = all(tensor.offset + tensor.length <= length for tensor in layout.values())
    filled = len(header) + sum(tensor.length for tensor in layout.values()) == length
    return layout if inside and filled and len(header) == header_size(header) else None


def _parse_entry(entry: dict, header_bytes: int) -> TensorEntry:
    dtype, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int for number in (*shape, start, stop)) or len(shape) > _MAX_AXES:
        raise ValueError
    if start < 0 or min(shape, default=1) < 1 or stop - start != prod(shape) * ITEM_BYTES[dtype]:
        raise ValueError
    return TensorEntry(dtype, shape, header_bytes + start, stop - start)


def slot_layout(layout: Layout, slot: int) -> Layout:
    """Return the tensors of one slot of a column shard's sample, named without their suffix."""
    suffix = str(slot) if slot else ""
    found = {}
    for stored_name, tensor in layout.items():
        name, _, own_suffix = stored_name.partition(".")
        if own_suffix == suffix:
            found[name] = tensor
    return found


def lies_within(layout: Layout, start: int, stop: int) -> bool:
    """Tell whether there are any tensors, and all are in this range of their file."""
    return bool(layout) and all(start <= tensor.offset <= stop - tensor.length for tensor in layout.values())


def join_slots(slots: Sequence[bytes | None]) -> bytes:
    """Join a safetensors file for each slot that has a value into one file for a column shard's sample."""
    if len(slots) == 1 and slots[0]:
        return slots[0]
    tensors: dict[str, tuple[TensorEntry, bytes]] = {}
    for slot, file in enumerate(slots):
        layout = _layout_of(file) if file else {}
        if layout is None:
            raise ValueError(f"Slot {slot} is not a safetensors file.")
        tensors |= {tensor_name(name, slot): (tensor, file or b"") for name, tensor in _in_stored_order(layout)}
    return _save(tensors)


def take_slot(tensors: bytes, slot: int) -> bytes | None:
    """Return one slot of a column shard's sample as a file of its own, or None if it has no valid value."""
    layout = _layout_of(tensors) or {}
    own = slot_layout(layout, slot)
    if not own:
        return None
    if own == layout:
        return tensors
    return slot_file(own, tensors)


def slot_file(layout: Layout, data: bytes, start: int = 0) -> bytes:
    """Return a slot's tensors as a file of their own, given their member's bytes from `start` on."""
    ordered = _in_stored_order(layout)
    return _save({name: (tensor._replace(offset=tensor.offset - start), data) for name, tensor in ordered})


def _layout_of(tensors: bytes) -> Layout | None:
    return parse_layout(tensors[: header_size(tensors)], len(tensors))


def _in_stored_order(layout: Layout) -> list[tuple[str, TensorEntry]]:
    return sorted(layout.items(), key=lambda item: item[1].offset)


def _save(tensors: Mapping[str, tuple[TensorEntry, bytes]]) -> bytes:
    """Write tensors of other files in this order. safetensors' own writer sorts by type, which scatters a slot."""
    entries, data, end = {}, [], 0
    for name, ((dtype, shape, offset, length), file) in tensors.items():
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + length]}
        data.append(memoryview(file)[offset : offset + length])
        end += length
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % SIZE_BYTES)
    return b"".join([len(header).to_bytes(SIZE_BYTES, "little"), header, *data])


def with_mask(latents: "Tensor", has_last_frame: bool = False) -> "Tensor":
    """Turn a stored condition (B, C, F, h, w) into what Wan's denoisers take.

    They expect channels in front which say which frames are given. A cache does not store those.
    """
    count, channels, *rest = latents.shape
    condition = latents.new_zeros(count, _MASK_CHANNELS + channels, *rest)
    condition[:, :_MASK_CHANNELS, 0] = 1
    if has_last_frame:
        condition[:, _MASK_CHANNELS - 1, -1] = 1
    condition[:, _MASK_CHANNELS:] = latents
    return condition
