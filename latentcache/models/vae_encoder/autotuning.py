"""Choose a kernel for each kind of layer, and keep the choices between runs.

The first candidate for a layer is the reference: torch's own. The autotuner runs the others on the device itself, and
takes the fastest of those that agree with it.
"""

from __future__ import annotations

import faulthandler
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentcache.errors import LatentCacheError, named_cause
from latentcache.hashing import digest, digest_json
from latentcache.models.devices import is_out_of_memory
from latentcache.storage import LocalStorage, user_cache

log = logging.getLogger(__name__)

Kernel = Callable[..., Any]

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 3e-3, torch.bfloat16: 2e-2}  # a few roundings of the format
_MARGIN = 0.97  # a tie goes to torch
_ROUNDS = 3
_MOST_BYTES = 65_536
_FATAL_LOG = "fatal-signals.log"


class KernelCrashError(LatentCacheError):
    """A kernel has taken the device down, and later runs will do without it."""


class Trial(NamedTuple):
    """What every candidate is called with, and which tensors of its result are compared."""

    arguments: Sequence[Any]
    compared: Callable[[Any], Sequence[Tensor]]


@dataclass(frozen=True)
class KernelChoice:
    """The kernel that a layer uses, and why. Users see these fields under `races`."""

    winner: str
    milliseconds: dict[str, float] = field(default_factory=dict)  # of each candidate that agreed
    errors: dict[str, str] = field(default_factory=dict)  # why each of the others was left out
    remembered: bool = False  # from an earlier run


class KernelChooser:
    """Gives each layer a kernel. This one times nothing, and always takes the reference."""

    def __init__(self) -> None:
        self.results: dict[str, KernelChoice] = {}

    def choose(self, layer: str, candidates: Mapping[str, Kernel], trial: Callable[[], Trial]) -> Kernel:
        """Return the kernel for a kind of layer. `trial` makes the inputs, and is called only to time candidates."""
        if len(candidates) == 1:
            return next(iter(candidates.values()))
        if layer not in self.results:
            self.results[layer] = self._decide(layer, candidates, trial)
        return candidates[self.results[layer].winner]

    def _decide(self, layer: str, candidates: Mapping[str, Kernel], trial: Callable[[], Trial]) -> KernelChoice:
        return KernelChoice(next(iter(candidates)))


class RoundRobin(KernelChooser):
    """For Triton's interpreter, where a time means nothing: our kernels take turns, so that all are exercised."""

    def _decide(self, layer: str, candidates: Mapping[str, Kernel], trial: Callable[[], Trial]) -> KernelChoice:
        chosen = [result.winner for result in self.results.values()]
        return KernelChoice(min(reversed(list(candidates)[1:]), key=chosen.count))


class Autotuner(KernelChooser):
    """Times the candidates, unless the cache has the result.

    `on_candidate` is called before each kernel's first run, in which Triton compiles it.
    """

    def __init__(self, cache: AutotuneCache, on_candidate: Callable[[], object] = lambda: None) -> None:
        super().__init__()
        self._cache, self._on_candidate = cache, on_candidate

    def _decide(self, layer: str, candidates: Mapping[str, Kernel], trial: Callable[[], Trial]) -> KernelChoice:
        result = self._cache.recall(layer)
        if result and result.winner in candidates and result.milliseconds.keys() == candidates.keys():
            return result
        try:
            result = self._run(candidates, trial())
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            reference = next(iter(candidates))
            return KernelChoice(reference, errors={reference: "the device has too little free memory for autotuning"})
        if not result.errors:  # which may be cured by the next run
            self._cache.remember(layer, result)
        return result

    def _run(self, candidates: Mapping[str, Kernel], trial: Trial) -> KernelChoice:
        """Check each candidate against the reference, and time those that agree."""
        (reference, kernel), *others = candidates.items()
        self._on_candidate()
        expected = [tensor.clone() for tensor in trial.compared(kernel(*trial.arguments))]
        expected[0].sum().item()  # wait, or the next candidate would be blamed for an earlier kernel's fault
        valid, errors = {reference: kernel}, {}
        for name, kernel in others:
            if error := self._cache.crash_of(name) or self._why_invalid(name, kernel, trial, expected):
                errors[name] = error
            else:
                valid[name] = kernel
        # In rounds, so that a clock that is still rising favours nobody.
        rounds = [{name: milliseconds(valid[name], trial.arguments) for name in valid} for _ in range(_ROUNDS)]
        times = {name: round(min(each[name] for each in rounds), 4) for name in valid}
        winner = min(times, key=lambda name: times[name] * (_MARGIN if name == reference else 1))
        return KernelChoice(winner, times, errors)

    def _why_invalid(self, name: str, kernel: Kernel, trial: Trial, expected: list[Tensor]) -> str | None:
        """Run a candidate once. Return why it cannot be used, or None if it can."""
        self._on_candidate()
        try:
            pairs = zip(trial.compared(kernel(*trial.arguments)), expected, strict=True)
            distance = float(torch.stack([(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]).max())
        except Exception as error:
            log.debug("The kernel %s does not run.", name, exc_info=True)
            if not is_responsive(expected[0].device):
                self._cache.remember_crash(name, f"it crashed the device in an earlier run ({named_cause(error)})")
                raise KernelCrashError(
                    f"The kernel {name!r} crashed {expected[0].device} ({named_cause(error)}). "
                    "It will not be tried again: run the same command."
                ) from error
            return named_cause(error)
        agrees = distance <= _TOLERANCE[trial.arguments[0].dtype]
        return None if agrees else f"its result is {distance:.2%} off the reference"


def milliseconds(kernel: Kernel, arguments: Sequence[Any]) -> float:
    """Return the best time of a few calls in a row, by the device's own clock."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
    for mark in marks:
        kernel(*arguments)
        mark.record()
    marks[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(marks))


def is_responsive(device: torch.device) -> bool:
    """Return False once a kernel has faulted: CUDA then refuses every call until the process ends."""
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            torch.get_device_module(device).synchronize()
    except RuntimeError:
        return False
    return True


class AutotuneCache:
    """The choices and crashes of earlier runs, for one kind of device and one release.

    Each has a small file, so workers that start together need no lock. Losing a file only costs the time to tune again.
    """

    def __init__(self, folder: str) -> None:
        self._storage = LocalStorage(folder)

    @classmethod
    def of(cls, device: torch.device) -> AutotuneCache:
        """Return a device's cache. A change of device, library or kernel starts a new folder."""
        code = [digest(file.read_bytes()).hex() for file in sorted(Path(__file__).parent.rglob("*.py"))]
        versions = [torch.__version__, _version(torch.backends.cudnn.version), _version(_triton_version)]
        name = digest_json([torch.cuda.get_device_name(device), versions, code]).hex()
        return cls(user_cache(f"races/{name}").root)

    def recall(self, layer: str) -> KernelChoice | None:
        with suppress(KeyError, TypeError, ValueError):
            stored = self._read(layer)
            return KernelChoice(str(stored["winner"]), dict(stored["milliseconds"]), remembered=True)
        return None

    def remember(self, layer: str, result: KernelChoice) -> None:
        self._write(layer, asdict(result))

    def crash_of(self, candidate: str) -> str | None:
        """Return how a kernel, or "triton" as a whole, crashed the device in an earlier run, if it did."""
        return self._read(f"crash of {candidate}")

    def remember_crash(self, candidate: str, error: str) -> None:
        self._write(f"crash of {candidate}", error)

    def forget_crash(self, candidate: str) -> None:
        if self.crash_of(candidate):
            self._write(f"crash of {candidate}", None)

    def log_fatal_signals(self) -> ExitStack:
        """Until the result is closed, let a fault that kills the process leave its stack. Being killed leaves none."""
        stack, path = ExitStack(), Path(self._storage.root, _FATAL_LOG)
        if not faulthandler.is_enabled():  # it has one file, and another's could not be given back
            with suppress(OSError):  # a read-only home
                path.parent.mkdir(parents=True, exist_ok=True)
                faulthandler.enable(stack.enter_context(path.open("ab")), all_threads=False)
                stack.callback(faulthandler.disable)
        return stack

    def take_fatal_signal(self) -> str | None:
        """Empty that log, and return the name of a signal in it that the encoder is to blame for."""
        log = ""
        with suppress(OSError), Path(self._storage.root, _FATAL_LOG).open("r+", errors="replace") as file:
            if log := file.read():
                file.truncate(0)
        for name, stack in re.findall(r"Fatal Python error: (.*)\n((?:Stack .*\n|  .*\n|\n)*)", log):
            # A decoder may be at fault instead. ROCm reports a kernel's fault by aborting in a thread of its own.
            if "vae_encoder" in stack or (name == "Aborted" and "File" not in stack):
                return name
        return None

    def _read(self, subject: str) -> Any:
        with suppress(LatentCacheError, ValueError):
            return json.loads(self._storage.read(_file(subject), 0, _MOST_BYTES))
        return None

    def _write(self, subject: str, value: Any) -> None:
        with suppress(LatentCacheError):  # a read-only home
            self._storage.write(_file(subject), json.dumps(value).encode())


def _file(subject: str) -> str:
    return f"{subject.replace(' ', '-')}.json"


def _version(ask: Callable[[], object]) -> object:
    """Return None for a library that is absent or does not suit torch. Whether it works shows when it is used."""
    with suppress(Exception):
        return ask()
    return None


def _triton_version() -> str:
    import triton

    return triton.__version__
