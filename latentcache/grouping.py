"""Values by label, and runs of equal values, without a Python step for each."""

import numpy as np


def split_by(labels: np.ndarray, values: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct label, in rising order, with its values."""
    order = np.argsort(labels, kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(values[order], starts[1:]), strict=False))


def run_starts(numbers: np.ndarray) -> np.ndarray:
    """Where each run of equal numbers begins. None of them may be negative."""
    return np.flatnonzero(np.diff(numbers, prepend=-1))


def run_ends(numbers: np.ndarray) -> np.ndarray:
    """The position after each such run."""
    return np.flatnonzero(np.diff(numbers, append=-1)) + 1
