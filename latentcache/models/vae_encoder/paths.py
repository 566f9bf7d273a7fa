"""Choosing the code and the number format that will run: the fastest pair that passes the self-check."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from latentcache.errors import named_cause
from latentcache.models.devices import is_out_of_memory
from latentcache.models.vae.architectures import ADAPTED_KIND, kind_of
from latentcache.models.vae.builtin import BuiltinVae
from latentcache.models.vae_encoder import triton_support
from latentcache.models.vae_encoder.blocks import BlockTransform
from latentcache.models.vae_encoder.check import Check
from latentcache.models.vae_encoder.fused import Fused, can_fuse
from latentcache.models.vae_encoder.fused_clips import FusedClips
from latentcache.models.vae_encoder.operators import Operators
from latentcache.models.vae_encoder.race import Race, Referee, Turns, is_responsive
from latentcache.models.vae_encoder.stock import Stock
from latentcache.models.vae_encoder.winners import Winners

log = logging.getLogger(__name__)

# The error on the probes up to which `auto` takes a format. float16 has some slack for an unlucky image, since the TF32
# that a GPU would use instead is no finer.
_TOLERANCE = {"float32": 0.005, "float16": 0.03, "bfloat16": 0.02}
# The error that a format asked for by name may explain. SDXL's encoder loses up to 12% in bfloat16.
_PLAUSIBLE = _TOLERANCE | {"bfloat16": 0.2}
# A smaller network on a CPU spends its time outside the arithmetic, so a narrower format would only cost accuracy.
_LARGE_NETWORK = 10_000_000


@dataclass(frozen=True)
class EncoderPath:
    """`run` maps (B, H, W, 3) or (B, T, H, W, 3) bytes on the device to raw latents.

    With clips, it also takes the number of `grey` frames that follow them.
    """

    name: str
    precision: str
    run: Callable[..., Tensor]


class EncoderPaths:
    """The ways to run one VAE on one device."""

    def __init__(self, vae: nn.Module, device: torch.device, logvar: bool) -> None:
        self.vae, self.device, self.logvar = getattr(vae, "_orig_mod", vae), device, logvar
        self.name = _fastest(self.vae, device)
        self.referee = _referee(self.name, device)

    def preferred(self, precision: str) -> tuple[str, str]:
        """The path and the format that `choose` tries first."""
        return self.name, self._formats(precision)[0]

    def abandon(self, error: Exception | None) -> None:
        """Use the next path from now on. With no error, this one disagreed with the stock module."""
        if error and not is_responsive(self.device):  # no other path would run either
            raise error
        fault = f"failed ({named_cause(error)})" if error else "disagrees with the stock module"
        advice = triton_support.advice() if error and self.name == "triton" else ""
        failed, self.name = self.name, "fused" if self.name == "triton" else "stock"
        self.referee = _referee(self.name, self.device)
        log.warning(
            f"The {failed} encoder {fault} on {self.device}. Using the slower {self.name} one. {advice}".strip()
        )

    def choose(self, precision: str, image: Tensor) -> EncoderPath:
        """Run the self-check on a small copy of an image or a clip, and return what passed for its like."""
        formats = self._formats(precision)
        if self.name == "blocks" or (self.name == "stock" and formats == ["float32"]):
            return self._build("float32")
        check = Check(self.vae, self.device, self.logvar, image, narrow=formats != ["float32"])
        if not check.expected.isfinite().all():  # broken weights: no fault of any path
            self.name = "stock"
            return self._build("float32")
        path = None
        while path is None and self.name != "stock":
            try:
                path = self._first_to_pass(check, formats, precision)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.abandon(error)
            else:
                if path is None:
                    self.abandon(None)
        path = path or self._first_to_pass(check, formats, precision) or self._build("float32")
        if precision not in ("auto", path.precision):
            log.warning("This VAE does not work in %s on %s. Using float32.", precision, self.device)
        return path

    def _first_to_pass(self, check: Check, formats: list[str], precision: str) -> EncoderPath | None:
        automatic, scale = precision == "auto", check.float16_scale
        for format in formats:
            # Activations beyond float16 rule it out unless we can rescale them. If we can, bfloat16 has no advantage.
            if automatic and scale < 1 and format == ("bfloat16" if self.name in ("fused", "triton") else "float16"):
                continue
            path = self._build(format, scale if format == "float16" else 1.0, check.is_of_clips)
            error = check.error(path.run)
            as_asked = self.name == "stock" and not automatic and error < math.inf
            if as_asked or error <= (_TOLERANCE if automatic else _PLAUSIBLE)[format]:
                if error > _TOLERANCE[format]:
                    log.warning("In %s this VAE is %.0f%% off float32. Consider --precision auto.", format, 100 * error)
                return path
        return None

    def _formats(self, precision: str) -> list[str]:
        """Fastest first; of two that are as fast, the finer first."""
        if type(self.vae) is BuiltinVae:
            return ["float32"]
        if precision != "auto":
            return list(dict.fromkeys([precision, "float32"]))
        if kind_of(self.vae) is ADAPTED_KIND:  # unknown code may not run in another format at all
            return ["float32"]
        if self.device.type == "cpu":
            large = sum(parameter.numel() for parameter in self.vae.parameters()) >= _LARGE_NETWORK
            return ["bfloat16", "float32"] if large and has_bfloat16(self.device) else ["float32"]
        float16 = ["float16"] if kind_of(self.vae).suits_float16 else []
        return [*float16, *(["bfloat16"] if has_bfloat16(self.device) else []), "float32"]

    def _build(self, format: str, scale: float = 1.0, for_clips: bool = False) -> EncoderPath:
        dtype = getattr(torch, format)
        if self.name == "blocks":
            return EncoderPath(self.name, format, BlockTransform(self.device, self.logvar))
        if self.name in ("stock", "channels-last"):
            return EncoderPath(
                self.name, format, Stock(self.vae, self.device, dtype, self.logvar, self.name != "stock")
            )
        operators = Operators(self.referee)
        if self.name == "triton":
            from latentcache.models.vae_encoder.triton_operators import TritonOperators

            operators = TritonOperators(self.referee, triton_support.architecture(self.device))
        fused = FusedClips if for_clips else Fused
        return EncoderPath(self.name, format, fused(self.vae, operators, self.device, dtype, self.logvar, scale))


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def _fastest(vae: nn.Module, device: torch.device) -> str:
    if type(vae) is BuiltinVae:
        return "blocks"
    if can_fuse(vae):
        return "triton" if triton_support.has_triton(device) else "fused"
    return "channels-last" if kind_of(vae).fastest_path == "channels-last" else "stock"


def _referee(path: str, device: torch.device) -> Referee:
    if device.type == "cuda" and path in ("triton", "fused"):
        return Race(Winners.of(device))
    return Turns() if path == "triton" else Referee()
