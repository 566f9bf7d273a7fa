"""Put text encoders' weights on a device: all of them if they fit, or else one layer at a time.

A large model's weights stay mapped from their file until a layer is about to run, so one that never runs is never read.
This works by hooks on the layers, and so for any model and any code that calls it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from latentcache.models import weights
from latentcache.models.devices import free_memory
from latentcache.models.quantised_weight import QuantisedWeight

_WORKING_BYTES = 3 << 30  # for a batch, beside weights that stay on the device


class WeightPlacement:
    """Takes over some models that were loaded from files. They must then run within `run`.

    Small models go to the device whole, in float32. Large ones compute in bfloat16, or on a CPU in float32, where only
    the layer in use is widened.
    """

    def __init__(self, models: Sequence[Any], device: torch.device, check_stop: Callable[[], None]) -> None:
        self._device, self._check_stop = device, check_stop
        self._layers: list[_Layer] = []
        for model in models:
            self._place(model)
        room = 0 if device.type == "cpu" else free_memory(device) - _WORKING_BYTES
        self.by_layer = bool(self._layers) and sum(layer.size for layer in self._layers) > room
        self._passing: _Layer | None = None  # the one layer that is open and will not stay so
        self._turn = threading.Condition()  # held by the one call that is running
        self._wanted: list[_Layer] = []  # by each call that waits
        self._calls, self._has_failed = 0, False

    def run(self, calls: Sequence[Callable[[], None]]) -> None:
        """Make calls that run the models. Layer by layer, they take turns, so that all of them share each layer."""
        try:
            if self.by_layer and len(calls) > 1 and self._device.type != "mps":  # which takes only one thread
                self._run_in_step(calls)
            else:
                for call in calls:
                    self._run_in_step([call])
        finally:
            self._close_passing()

    def make_room(self) -> bool:
        """Take the layers off the device, to go layer by layer from now on. Return False if that gains nothing."""
        if self.by_layer or not self._layers:
            return False
        self.by_layer = True
        for layer in self._layers:
            layer.leave()
        return True

    def _place(self, model: Any) -> None:
        is_large = sum(parameter.numel() for parameter in model.parameters()) > weights.LARGE
        dtype = torch.bfloat16 if is_large and self._device.type != "cpu" else torch.float32
        vocabulary = getattr(model.config.get_text_config(), "vocab_size", None)
        layers = list(dict.fromkeys(_layers_of(model, vocabulary))) if is_large else []
        in_layers = {module for layer in layers for module in layer.modules()}
        for module in layers:
            self._layers.append(layer := _Layer([*module.modules()], self._device, dtype))
            # Weak references, so that the device is freed as soon as the encoder is dropped.
            module.register_forward_pre_hook(partial(_before_layer, weakref.proxy(self), weakref.proxy(layer)))
        _Layer([each for each in model.modules() if each not in in_layers], self._device, dtype).open(stay=False)
        for module in model.modules():  # in their own dtype, or the table of rotary frequencies would be rounded
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(self._device))

    def _run_in_step(self, calls: Sequence[Callable[[], None]]) -> None:
        """Give each call a thread, which serves only to pause it between layers: one runs at a time."""
        self._calls, self._has_failed = len(calls), False
        if len(calls) == 1:
            self._take_turns(calls[0], None)
            return
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        with ThreadPoolExecutor(len(calls), "latentcache-layers") as pool:
            try:
                errors = [future.exception() for future in [pool.submit(self._take_turns, c, stream) for c in calls]]
            except BaseException:
                self._has_failed = True
                with self._turn:
                    self._turn.notify_all()
                raise
        for error in errors:
            if error and not isinstance(error, CancelledError):
                raise error

    def _take_turns(self, call: Callable[[], None], stream: torch.cuda.Stream | None) -> None:
        with self._turn, torch.no_grad(), torch.cuda.stream(stream) if stream else nullcontext():
            try:
                self._check_stop()
                call()
            except BaseException:
                self._has_failed = True
                raise
            finally:
                self._calls -= 1
                self._wake_all()

    def wait_for(self, layer: _Layer) -> None:
        """Return once a layer is open. It is opened only when no call can go on with the one before."""
        while not layer.is_open:
            if self._has_failed:
                raise CancelledError
            self._wanted.append(layer)
            if len(self._wanted) < self._calls:
                self._turn.wait()
                continue
            first = self._wanted[0]
            self._wake_all()
            self._check_stop()
            self._close_passing()
            first.open(stay=not self.by_layer)
            self._passing = first if self.by_layer or first.is_quantised else None

    def _wake_all(self) -> None:
        self._wanted.clear()
        self._turn.notify_all()

    def _close_passing(self) -> None:
        if self._passing:
            self._passing.close()
        self._passing = None


def _before_layer(placement: WeightPlacement, layer: _Layer, *_: object) -> None:
    placement.wait_for(layer)


def _layers_of(module: nn.Module, vocabulary: int | None) -> Iterator[nn.Module]:
    """Yield the parts that hold nearly all of a model's weights: its lists' entries, and its tables of tokens."""
    for child in module.children():
        is_table = isinstance(child, nn.Embedding | nn.Linear) and len(child.weight) == vocabulary
        if is_table or (isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)):
            yield child
        else:
            yield from _layers_of(child, vocabulary)


class _Layer:
    """The weights of some modules. While it is closed, they hold NaNs that take no memory."""

    def __init__(self, modules: list[nn.Module], device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._slots = [(module, name) for module in modules for name, _ in module.named_parameters(recurse=False)]
        parameters = [getattr(module, name) for module, name in self._slots]
        distinct = {id(parameter): parameter for parameter in parameters}  # T5 has its table under two names
        self._weight_of = [list(distinct).index(id(parameter)) for parameter in parameters]
        self._in_file: list[Tensor] = [parameter.detach() for parameter in distinct.values()]
        self._on_device: list[Tensor] | None = None
        nan = torch.full((), torch.nan, dtype=dtype, device=device)
        self._blanks = [nan.expand(weight.shape) for weight in self._in_file]
        self.is_quantised = any(isinstance(weight, QuantisedWeight) for weight in self._in_file)
        self.size = sum(  # on the device
            weight.numel() * (1 if isinstance(weight, QuantisedWeight) else dtype.itemsize) for weight in self._in_file
        )
        self.close()

    def open(self, stay: bool) -> None:
        """Give the modules their weights. With `stay` these remain on the device once closed, 8-bit ones in 8 bits."""
        sent = self._on_device or list(map(self._send, self._in_file))
        self._on_device = sent if stay else None
        self._assign(list(map(self._widen, self._in_file, sent)))
        self.is_open = True

    def close(self) -> None:
        self._assign(self._blanks)
        self.is_open = False

    def leave(self) -> None:
        self.close()
        self._on_device = None

    def _send(self, weight: Tensor) -> Tensor:
        if isinstance(weight, QuantisedWeight):
            return weight.stored.to(self._device)
        return weight.to(self._device).to(self._dtype)

    def _widen(self, weight: Tensor, sent: Tensor) -> Tensor:
        return weight.restore(sent).to(self._dtype) if isinstance(weight, QuantisedWeight) else sent

    def _assign(self, tensors: list[Tensor]) -> None:
        for (module, name), number in zip(self._slots, self._weight_of, strict=True):
            module._parameters[name] = tensors[number]  # type: ignore[assignment]
