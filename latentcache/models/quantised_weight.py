"""A weight that stays in its 8 bits, and passes for the bfloat16 one that it stands for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_VIEWS = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)  # all that loading a model does to a tensor


class QuantisedWeight(Tensor):
    """Any operation on it sees the restored values, so transformers can load it and a recipe can hash it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Tensor, restore: Callable[[Tensor], Tensor]) -> QuantisedWeight:
        return Tensor._make_wrapper_subclass(cls, stored.shape, dtype=torch.bfloat16, device=stored.device)

    def __init__(self, stored: Tensor, restore: Callable[[Tensor], Tensor]) -> None:
        """`restore` turns `stored` into bfloat16, on whichever device it is given it."""
        self.stored, self.restore = stored, restore

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        if operator in _VIEWS:
            return cls(arguments[0].stored, arguments[0].restore)
        arguments, keywords = tree_map_only(cls, lambda each: each.restore(each.stored), (arguments, keywords or {}))
        return operator(*arguments, **keywords)
