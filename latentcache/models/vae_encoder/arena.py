"""Memory for large CPU tensors, used again once a tensor is gone.

malloc hands large blocks back to the system, and faulting them in again takes a tenth of an encoder's time.
"""

from __future__ import annotations

import math
import weakref

import numpy as np
import torch
from torch import Tensor

from latentcache.arrays import aligned


class Arena:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def empty(self, *shape: int) -> Tensor:
        """Return a float32 tensor in the smallest free block that holds it."""
        count = math.prod(shape)
        self._free.sort(key=len)
        index = next((index for index, block in enumerate(self._free) if len(block) >= count), None)
        if index is None:
            self._free.clear()  # or each larger image would add a set of blocks
            block = aligned(4 * count).view(np.float32)  # numpy asks Linux for huge pages, and torch does not
        else:
            block = self._free.pop(index)
        lent = block[:count]
        weakref.finalize(lent, self._free.append, block)
        return torch.from_numpy(lent).view(shape)
