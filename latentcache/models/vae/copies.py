"""A module in another mode, dtype or place, while the caller's own stays as it is."""

from copy import deepcopy

import torch
from torch import Tensor, nn


def private_copy(module: nn.Module, device: torch.device, dtype: torch.dtype, with_decoder: bool = False) -> nn.Module:
    """The module in evaluation mode. Tensors that need no conversion are shared, not copied."""

    def convert(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.detach().to(device, dtype if tensor.is_floating_point() else None)

    def copy_of(name: str, child: nn.Module) -> nn.Module:
        is_needed = with_decoder or name != "decoder"
        return private_copy(child, device, dtype, with_decoder) if is_needed else nn.Identity()

    module = getattr(module, "_orig_mod", module)  # under torch.compile
    if isinstance(module, torch.jit.ScriptModule):  # its tensors are not in Python's attributes
        return deepcopy(module).to(device, dtype).eval()
    copy = object.__new__(type(module))
    state = vars(copy)
    state.update(vars(module), training=False, _compiled_call_impl=None)
    if state.pop("_hf_hook", None):  # Accelerate's offloading, whose `forward` is bound to the original
        state.pop("forward", None)
    state.update({name: hooks.copy() for name, hooks in state.items() if name.startswith("_forward_hooks")})
    state["_parameters"] = {name: convert(tensor) for name, tensor in module._parameters.items()}
    state["_buffers"] = {name: convert(tensor) for name, tensor in module._buffers.items()}
    state["_modules"] = {
        name: None if child is None else copy_of(name, child) for name, child in module._modules.items()
    }
    return copy
