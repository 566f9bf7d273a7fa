"""A GPU that is not there, so that the code for one runs on any machine.

Its tensors are CPU tensors that say they are on `cuda:1`. With `values=False` they are meta tensors, which allow real
sizes. All work is done at once, but each stream has a vector clock, and what a real device could reorder is listed in
`hazards`. It shows nothing of a kernel's own results or of speed.
"""

import sys
import threading
import weakref
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib.util import find_spec
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch._dynamo  # a dispatch mode imports it, which must not happen under the patches
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from latentcache.models.vae_encoder import operators

HOST = torch.device("cpu")
_PRODUCTS = {functional.conv2d, functional.conv3d, functional.linear, functional.scaled_dot_product_attention}
_FROM_DATA = {torch.tensor, torch.as_tensor, Tensor.new_tensor}


class Launch(NamedTuple):
    kernel: object
    grid: tuple
    arguments: dict


@dataclass(eq=False)
class Stream:
    gpu: "FakeGpu" = field(repr=False)
    device: torch.device
    clock: Counter = field(default_factory=Counter, repr=False)  # each stream's work that this one is behind

    def wait_stream(self, other):
        if self.gpu.heeds("wait_stream"):
            self.clock |= other.clock

    def wait_event(self, event):
        if self.gpu.heeds("wait_event"):
            self.clock |= event.clock

    def record_event(self):
        event = Event(self.gpu)
        event.record(self)
        return event


class Event:
    def __init__(self, gpu, **_):
        self.gpu, self.clock = gpu, Counter()

    def record(self, stream=None):
        self.clock = (stream or self.gpu.current_stream()).clock.copy()

    def synchronize(self):
        if self.gpu.heeds("synchronize"):
            self.gpu.wait_for(self.clock)

    def elapsed_time(self, end):
        return 1.0


@dataclass
class Block:
    """A storage on a device or in pinned memory."""

    home: Stream | None  # whose pool it came from; None if pinned
    size: int = 0  # in that pool
    written: Counter = field(default_factory=Counter)  # each stream's time of the last write
    used: Counter = field(default_factory=Counter)
    recorded: set = field(default_factory=set)


class _PerThread(threading.local):
    def __init__(self):
        self.index, self.streams = 0, {}  # as on CUDA, a thread starts on the first device
        self.target, self.pinned = None, False  # where the call under way puts its results


class FakeGpu(ExitStack):
    """Two CUDA devices, or Apple's GPU, for this thread and any that starts within it.

    `drop` is a wait or a `record_stream` to ignore, as (the function that calls it, the method). As on Windows, the
    driver never refuses memory: only torch's own cap does.
    """

    def __init__(self, kind="cuda", values=True, architecture=90, memory=80 << 30, drop=None):
        super().__init__()
        self.device = torch.device(kind, 1 if kind == "cuda" else None)
        self.values, self.architecture, self.memory, self.drop = values, architecture, memory, drop
        self.hazards, self.guards, self.streams, self.launches, self.convolutions = [], set(), [], [], []
        self.devices, self.threads, self.waits = set(), set(), 0  # those used, and how often the host has waited
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = self.taken_by_others = 0
        self.fraction, self.is_integrated, self.arch_name = 1.0, False, ""
        self.faults = lambda launch: False
        self.has_faulted = self.is_dead = False  # a fault shows only once the host has waited
        self._blocks, self._defaults, self._pools = {}, {}, defaultdict(list)
        self._host, self._thread, self._lock = Counter(), _PerThread(), threading.RLock()

    def __enter__(self):
        for owner, replacements in self._replacements():
            for name, value in replacements.items():
                self.enter_context(patch.object(owner, name, value))
        self.enter_context(self._modes())
        return self

    # Streams and devices

    def heeds(self, method):
        frame = sys._getframe(2)
        while frame.f_globals["__name__"] == __name__:
            frame = frame.f_back
        guard = frame.f_code.co_qualname, method
        if frame.f_globals["__name__"].startswith("latentcache"):
            self.guards.add(guard)
        return guard != self.drop

    def current_stream(self, device=None):
        device = self._resolve(device)
        return self._thread.streams.get(device) or self._defaults.setdefault(device, Stream(self, device))

    def wait_for(self, clock):
        with self._lock:
            self.is_dead |= self.has_faulted
            self._check_alive()
            self._host |= clock
            self.waits += 1

    def synchronize(self, device=None):
        device = self._resolve(device)
        self.devices.add(device)
        for stream in (*self._defaults.values(), *self.streams):
            if stream.device == device:
                self.wait_for(stream.clock)

    def _resolve(self, device):
        device = torch.device(self.device.type if device is None else device)
        return torch.device("cuda", self._thread.index) if device == torch.device("cuda") else device

    def _new_stream(self, device=None):
        self.streams.append(Stream(self, self._resolve(device)))
        return self.streams[-1]

    def _set_device(self, device):
        self._thread.index = self._resolve(device).index

    @contextmanager
    def _using_device(self, device):
        before = self._thread.index
        self._set_device(device)
        try:
            yield
        finally:
            self._thread.index = before

    @contextmanager
    def _using_stream(self, stream):
        before, self._thread.streams = self._thread.streams, self._thread.streams | {stream.device: stream}
        try:
            with self._using_device(stream.device):
                yield
        finally:
            self._thread.streams = before

    def _check_alive(self):
        if self.is_dead:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    # Memory

    def block_of(self, tensor):
        return self._blocks.get(id(tensor.untyped_storage()))

    def device_of(self, tensor):
        block = self.block_of(tensor)
        return block.home.device if block and block.home else HOST

    def empty_cache(self):
        with self._lock:
            self._check_alive()
            self.reserved -= sum(map(sum, self._pools.values()))
            self._pools.clear()

    def _allocate(self, tensor, home):
        """Take a cached block of about the right size from the stream's pool, or else a new one."""
        storage = tensor.untyped_storage()
        size = needed = storage.nbytes() if home else 0
        if fitting := [cached for cached in self._pools[home] if size <= cached <= 2 * size]:
            self._pools[home].remove(size := min(fitting))
        else:
            limit = self.fraction * self.memory if self.fraction < 1 else float("inf")
            if self.reserved + size > limit:
                self.empty_cache()
            if self.reserved + size > limit:
                raise torch.OutOfMemoryError("CUDA out of memory")
            self.reserved += size
        self.allocated += needed
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        self._blocks[id(storage)] = Block(home, size)
        weakref.finalize(storage, self._free, id(storage), needed).atexit = False

    def _free(self, key, needed):
        """torch gives the block to its own stream's next tensor at once. It holds pinned memory back by itself."""
        with self._lock:
            block = self._blocks.pop(key)
            if block.home:
                self.allocated -= needed
                self._pools[block.home].append(block.size)
                if (block.used - (block.home.clock | self._host)).keys() - block.recorded:
                    self.hazards.append("memory was freed while another stream may still use it")

    def _record_stream(self, tensor, stream):
        if self.heeds("record_stream"):
            self.block_of(tensor).recorded.add(stream)

    def _mem_get_info(self, device=None):
        self._check_alive()
        self.devices.add(self._resolve(device))
        return max(0, self.memory - self.taken_by_others - self.reserved), self.memory

    def _set_fraction(self, fraction, device=None):
        assert isinstance(fraction, float) and 0 <= fraction <= 1 and self._resolve(device) == self.device
        self._check_alive()
        self.fraction = fraction

    # Work

    def _access(self, name, stream, read, written):
        """Check one step against those before it. With no stream, the host takes it."""
        if stream:
            self._check_alive()
            stream.clock |= self._host
            stream.clock[stream] += 1
            self.devices.add(stream.device)
            self.threads.add(threading.current_thread().name)
        clock = stream.clock if stream else self._host
        for is_write, tensors in enumerate((read, written)):
            for block in filter(None, map(self.block_of, tensors)):
                if (block.used if is_write else block.written) - clock:
                    self.hazards.append(f"{name} {'writes what is in use' if is_write else 'reads too early'}")
                if stream:
                    block.used[stream] = clock[stream]
                    if is_write:
                        block.written[stream] = clock[stream]

    def run_operator(self, operator, arguments, keywords):
        name, inputs = operator.overloadpacket.__name__, _tensors(arguments, keywords)
        schema = operator._schema.arguments
        given = dict(zip((parameter.name for parameter in schema), arguments, strict=False)) | keywords
        written = _tensors([given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write])
        devices = {self.device_of(tensor) for tensor in inputs if tensor.ndim or self.block_of(tensor)}
        if len(devices) > 1 and name != "copy_":
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {devices}")
        device = self._thread.target or next(iter(devices - {HOST}), HOST)
        stream = None if device == HOST else self.current_stream(device)

        is_number = name in ("item", "_local_scalar_dense", "is_nonzero")
        if stream and not self.values and is_number:  # every error is 0, and every value finite
            result = inputs[0].dtype == torch.bool or 0.0
        elif stream and not self.values and name == "copy_":
            result = inputs[0] if inputs[0].is_meta else inputs[0].zero_()
        else:
            result = operator(*arguments, **keywords)

        known = {id(tensor.untyped_storage()) for tensor in inputs}
        made = [tensor for tensor in _tensors(result) if id(tensor.untyped_storage()) not in known]
        with self._lock:
            for tensor in made if stream or self._thread.pinned else ():
                if not self.block_of(tensor):
                    self._allocate(tensor, stream)
            if made or written or is_number:  # not a mere view
                self._access(name, stream, [] if "empty" in name else inputs, written + made)
            if stream and (is_number or (name == "copy_" and HOST in devices and self._blocks_host(given))):
                self.wait_for(stream.clock)
        return result

    def _blocks_host(self, copy):
        return not (copy.get("non_blocking") and self.block_of(copy["self"]))

    def run_function(self, function, arguments, keywords):
        name, first = getattr(function, "__name__", ""), arguments[0] if arguments else None
        here = self.device_of(first) if isinstance(first, Tensor) else HOST
        if name == "__get__" and here != HOST:
            facts = {f"is_{kind}": here.type == kind for kind in ("cuda", "mps", "cpu", "meta")} | {"device": here}
            if function.__self__.__name__ in facts:
                return facts[function.__self__.__name__]
        if function is Tensor.pin_memory:
            return self.run_function(torch.empty_like, [first], {"pin_memory": True}).copy_(first)
        if function in (Tensor.to, Tensor.cpu):
            return self._move(first, *(arguments[1:] if function is Tensor.to else [HOST]), **keywords)
        if function is Tensor.tolist and here != HOST:
            return self._move(first, HOST).tolist()
        if function is Tensor.numpy:
            if here != HOST:
                raise TypeError(f"can't convert {here} device type tensor to numpy")
            with self._lock:
                self._access(name, None, [], [first])  # the array may be written too
        if function in _FROM_DATA:
            data = arguments[-1]
            default = self.device_of(data) if isinstance(data, Tensor) else here
            dtype = keywords.get("dtype") or (first.dtype if function is Tensor.new_tensor else None)
            tensor = data if isinstance(data, Tensor) else torch.tensor(data, dtype=dtype)
            return self._move(tensor, keywords.get("device") or default, dtype or tensor.dtype)
        if here != HOST and function is functional.conv3d:
            self.convolutions.append((arguments[1].shape, arguments[1].stride()))
        if here != HOST and function is torch.bmm and "out_dtype" in keywords:  # which only CUDA has
            return torch.bmm(*(factor.to(keywords["out_dtype"]) for factor in arguments))
        if here != HOST and function in _PRODUCTS and self.values:  # a CPU is slow in 16 bits
            widened = [value.float() if isinstance(value, Tensor) else value for value in arguments]
            if isinstance(mask := keywords.get("attn_mask"), Tensor) and mask.is_floating_point():
                keywords["attn_mask"] = mask.float()
            return function(*widened, **keywords).to(first.dtype)
        is_placed = (keywords.get("device") or keywords.get("pin_memory")) and name != "_parse_to"
        with self._placing(keywords) if is_placed else nullcontext():
            return function(*arguments, **keywords)

    def _move(self, tensor, *arguments, copy=False, **keywords):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **keywords)
        if arguments and isinstance(arguments[0], Tensor):
            device = self.device_of(arguments[0])
        if device is None or self._resolve(device) == self.device_of(tensor):
            return tensor.to(dtype or tensor.dtype, copy=copy)
        moved = self.run_function(torch.empty_like, [tensor], {"dtype": dtype, "device": device})
        return moved.copy_(tensor, non_blocking)

    @contextmanager
    def _placing(self, keywords):
        target = self._resolve(keywords.get("device") or HOST)
        if target.type == self.device.type:
            keywords["device"] = "cpu" if self.values else "meta"
        self._thread.target = target if target.type == self.device.type else HOST
        self._thread.pinned = keywords.pop("pin_memory", False)
        try:
            yield
        finally:
            self._thread.target, self._thread.pinned = None, False

    def _launch(self, kernel, *arguments, grid, warmup, **constants):
        """Check what CUDA and Triton ask of a launch. It runs on the thread's device, wherever its tensors are."""
        assert not self.values, "a kernel cannot give values here"
        launch = Launch(kernel, grid, dict(zip(kernel.arg_names, arguments, strict=False)) | constants)
        name, stream = kernel.__name__, self.current_stream()
        tensors = _tensors([getattr(argument, "base", argument) for argument in arguments])
        faults = {
            "has too large or empty a grid": not (0 < grid[0] < 2**31 and 0 < grid[1] < 2**16),
            "runs on another device than its tensors": {*map(self.device_of, tensors)} != {stream.device},
            "has a misaligned tensor": any(tensor.storage_offset() * tensor.itemsize % 16 for tensor in tensors),
            "has a tensor with gaps": not all(tensor.is_contiguous() for tensor in tensors),
            "has a number beyond 32 bits": any(isinstance(value, int) and value >= 2**31 for value in arguments),
        }
        with self._lock:
            self.hazards += [f"{name} {fault}" for fault, is_found in faults.items() if is_found]
            self._access(name, stream, tensors, [])
            self.has_faulted |= self.faults(launch)
            self.launches.append(launch._replace(arguments={k: _shape(v) for k, v in launch.arguments.items()}))

    # Taking torch's place

    @contextmanager
    def _modes(self):
        with _Operators(self), _Functions(self):
            yield

    def _replacements(self):
        run, generator, gpu = threading.Thread.run, torch.Generator, self

        def run_in_modes(thread):
            with self._modes():
                run(thread)

        class Generator(generator):
            def __new__(cls, device=None):
                return generator()

        def properties(device):
            return SimpleNamespace(is_integrated=gpu.is_integrated, gcnArchName=gpu.arch_name)

        yield threading.Thread, {"run": run_in_modes}
        yield torch, {"Generator": Generator}
        yield torch.cuda, {"is_available": lambda: self.device.type == "cuda"}
        yield torch.get_device_module(self.device), {"synchronize": self.synchronize, "empty_cache": self.empty_cache}
        if self.device.type == "mps":
            yield torch.backends.mps, {"is_available": lambda: True}
            yield torch.mps, {"recommended_max_memory": lambda: self.memory}
            return
        if find_spec("triton"):
            from triton import JITFunction

            yield JITFunction, {"run": lambda *arguments, **keywords: self._launch(*arguments, **keywords)}
        if self.values:  # which the CPU would take minutes for
            yield operators, {"_TRIAL_TOKENS": 100}
        yield Tensor, {"record_stream": lambda tensor, stream: self._record_stream(tensor, stream)}
        yield torch.cuda, {
            "device_count": lambda: 2,
            "current_device": lambda: self._thread.index,
            "set_device": self._set_device,
            "device": self._using_device,
            "get_device_name": lambda device: f"Fake sm_{self.architecture}",
            "get_device_capability": lambda device: divmod(self.architecture, 10),
            "get_device_properties": properties,
            "Stream": self._new_stream,
            "stream": self._using_stream,
            "current_stream": self.current_stream,
            "Event": lambda **keywords: Event(self, **keywords),
            "mem_get_info": self._mem_get_info,
            "memory_allocated": lambda device: self.allocated,
            "memory_reserved": lambda device: self.reserved,
            "get_per_process_memory_fraction": lambda device: self.fraction,
            "set_per_process_memory_fraction": self._set_fraction,
        }  # fmt: skip


class _Functions(TorchFunctionMode):
    """Sees what Python asks of torch: where a tensor is, and where it should go."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        return self.gpu.run_function(function, arguments, dict(keywords or {}))


class _Operators(TorchDispatchMode):
    """Sees each operator, with what it reads and writes."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        with torch._C.DisableTorchFunction():
            return self.gpu.run_operator(operator, arguments, keywords or {})


def _tensors(*values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _shape(argument):
    """What is kept of an argument, so that its memory is freed."""
    return tuple(argument.shape) if hasattr(argument, "shape") else argument
