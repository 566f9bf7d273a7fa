"""Run a text model of transformers no further than it is read, and a prefix that all captions share only once."""

from __future__ import annotations

import threading
from contextlib import ExitStack, suppress
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from latentcache.errors import LatentCacheError


class Forward(NamedTuple):
    output: Any  # the model's, or None if it was stopped early
    states: list[Tensor]


class _LastLayerRead(Exception):
    """Leaves a model's own `forward`, whose loop over the layers has no other way out."""


def forward(model: Any, layers: tuple[int, ...], whole: bool, **inputs: Any) -> Forward:
    """Run a model, and keep its states after so many layers. Unless `whole`, stop after the last of them."""
    model = getattr(model, "_orig_mod", model)  # a compiled model would pass over new hooks
    if getattr(model.config, "use_cache", False):
        inputs.setdefault("use_cache", False)
    if not layers:
        return Forward(model(**inputs), [])
    stack = _stack_of(model)
    depths = [layer if layer > 0 else len(stack) + 1 + layer for layer in layers]
    if not 0 < min(depths) <= max(depths) <= len(stack):
        raise LatentCacheError(
            f"The text encoder has {len(stack)} layers, too few for this family. Choose another --text-encoder."
        )
    states: dict[int, Tensor] = {}
    output, thread = None, threading.get_ident()

    def keep(depth: int, _layer: nn.Module, _inputs: object, result: Any) -> None:
        if threading.get_ident() == thread:  # other threads may be running the same model
            states[depth] = result[0] if isinstance(result, tuple) else result
            if depth == max(depths) and not whole:
                raise _LastLayerRead

    with ExitStack() as hooks, suppress(_LastLayerRead):
        for depth in set(depths):
            hooks.enter_context(stack[depth - 1].register_forward_hook(partial(keep, depth)))
        output = model(**inputs)
    return Forward(output, [states[depth] for depth in depths])


def _stack_of(model: Any) -> nn.ModuleList:
    """Return the text layers. A vision tower may have as many, but is smaller."""
    count = model.config.get_text_config().num_hidden_layers
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == count]
    return max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack[0].parameters()))


class Prefix:
    """The first tokens of a causal model's input, with all that the model makes of them."""

    def __init__(self, model: Any, ids: Tensor, layers: tuple[int, ...], whole: bool) -> None:
        """Run the model on `ids`, which are (1, tokens)."""
        self._cache, self._tokens = _SharedCache(), ids.shape[1]
        self._forward = partial(forward, model, layers, whole, use_cache=True, **{_cache_name(model): self._cache})
        self._own = self._forward(input_ids=ids)
        self._cache.is_complete = True

    def forward(self, ids: Tensor, mask: Tensor | None) -> Forward:
        """Run the model on the rest of rows that begin with this prefix, and return what the whole rows would give."""
        output, states = self._forward(input_ids=ids[:, self._tokens :], attention_mask=mask)
        if output is not None:
            output.last_hidden_state = _joined(self._own.output.last_hidden_state, output.last_hidden_state)
        return Forward(output, list(map(_joined, self._own.states, states)))


class _SharedCache(DynamicCache):
    """One row's keys and values. Once complete, it lends them to any batch and keeps none of the batch's own."""

    is_complete = False

    def update(self, keys: Tensor, values: Tensor, layer: int, *others: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if not self.is_complete:
            return super().update(keys, values, layer, *others, **options)
        return _joined(self.layers[layer].keys, keys), _joined(self.layers[layer].values, values)


def _joined(shared: Tensor, rest: Tensor) -> Tensor:
    return torch.cat([shared.expand(len(rest), *shared.shape[1:]), rest], dim=-2)


def _cache_name(model: Any) -> str:
    """Return the keyword for the keys and values, which transformers has renamed."""
    return "cache" if "cache" in signature(getattr(model, "_orig_mod", model).forward).parameters else "past_key_values"
