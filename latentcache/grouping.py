"""Values by label, without a Python step for each."""

import numpy as np


def split_by(labels: np.ndarray, values: np.ndarray) -> list[tuple[int, np.ndarray]]:
    order = np.argsort(labels, kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(values[order], starts[1:]), strict=False))
