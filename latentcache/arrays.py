"""Helpers for numpy arrays: aligned memory, and groups and runs without a Python step for each value."""

import numpy as np

CACHE_LINE = 64


def aligned(size: int) -> np.ndarray:
    """Allocate bytes that begin on a cache line. On AMD processors a read into others takes over twice as long."""
    memory = np.empty(size + CACHE_LINE, np.uint8)
    first_line = -memory.ctypes.data % CACHE_LINE
    return memory[first_line : first_line + size]


def split_by(labels: np.ndarray, values: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return each distinct label, in rising order, with its values."""
    order = np.argsort(labels, kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(values[order], starts[1:]), strict=False))


def run_starts(numbers: np.ndarray) -> np.ndarray:
    """Return where each run of equal numbers begins. None of them may be negative."""
    return np.flatnonzero(np.diff(numbers, prepend=-1))


def run_ends(numbers: np.ndarray) -> np.ndarray:
    """Return the position after each such run."""
    return np.flatnonzero(np.diff(numbers, append=-1)) + 1


def subdivided(groups: np.ndarray, labels: np.ndarray | None) -> tuple[list[tuple[int, bytes]], np.ndarray]:
    """Split numbered groups by their rows' labels. Return each part's old number and label, and each row's part."""
    if labels is None or not (labels != b"").any():
        return [(number, b"") for number in range(groups.max(initial=-1) + 1)], groups
    names, name_numbers = np.unique(labels, return_inverse=True)
    both, numbers = np.unique(groups * len(names) + name_numbers, return_inverse=True)
    return [(each // len(names), names[each % len(names)]) for each in both.tolist()], numbers


def occurrences(sought: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Return how often each number occurs in a sorted array."""
    return ordered.searchsorted(sought, "right") - ordered.searchsorted(sought, "left")


def random_rows(counts: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Choose some rows of groups that have these sizes, in order. Return each one's group, and its position in that."""
    ends = np.cumsum(counts, dtype=np.int64)
    total, starts = int(ends[-1]), ends - counts
    chosen = np.sort(np.random.default_rng(0).choice(total, min(most, total), replace=False))
    groups = np.searchsorted(ends, chosen, side="right")
    return groups, chosen - starts[groups]


def flip_bits(bits: np.ndarray, positions: np.ndarray) -> None:
    """Flip these distinct bits of a packed array, in which each byte's lowest comes first."""
    np.bitwise_xor.at(bits, positions >> 3, (1 << (positions & 7)).astype(np.uint8))


def bit_range(bits: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Unpack a stretch of such an array into booleans."""
    return np.unpackbits(bits[start // 8 : -(-stop // 8)], bitorder="little")[start % 8 :][: stop - start].view(bool)


def all_bits(count: int) -> np.ndarray:
    """Return so many packed bits, all set."""
    bits = np.full(-(-count // 8), 255, np.uint8)
    bits[count // 8 :] = (1 << count % 8) - 1
    return bits
