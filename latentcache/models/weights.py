"""Read weights from safetensors files: as tensors, or as a model of transformers.

8-bit weights are turned back into the values that they stand for, at once or as they are used. A quantisation that is
not known here is refused.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from math import ceil, log, prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latentcache.errors import LatentCacheError, cause_of
from latentcache.models.files import read_json
from latentcache.models.single_file import SCALES, SingleFile

if TYPE_CHECKING:
    from torch import Tensor

_UNUSED = ("pooler.", "lm_head.")
# Parameters. CLIP and BERT are below, and are held in float32; T5-XXL and the language models are above.
LARGE = 10**9

_SETTINGS_TENSOR = "comfy_quant"  # the layer's settings, as JSON
_ACTIVATION_SCALES = ("scale_input", "input_scale", "activation_scale")
_FORMATS = {
    "torch.float8_e4m3fn": (None, "float8_e4m3fn"),
    "torch.float8_e5m2": (None, "float8_e5m2"),
    "torch.int8": ("int8_tensorwise",),  # without its settings, nothing says whether the weight was rotated
}
_KNOWN_SETTINGS = {"format", "convrot", "convrot_groupsize", "per_row", "full_precision_matrix_mult"}
_BLOCK = 128  # the usual side of the square that shares a scale; the last of a row may be cut short
_LARGEST_GROUP = 4096


def read_tensors(
    files: Sequence[SingleFile], prefix: str = "", parts: tuple[str, ...] = ("",), keep_8_bits: bool = False
) -> dict[str, Tensor]:
    """Read a model's tensors under a prefix, and name them without it. Those of 8 bits come as bfloat16.

    `parts` are the starts of the names to read, after the prefix. With `keep_8_bits`, a weight is restored only when
    it is used.
    """
    from safetensors import safe_open

    from latentcache.models.quantised_weight import QuantisedWeight

    tensors: dict[str, Tensor] = {}
    layer_settings: dict[str, Any] = {}
    for file in files:
        with file.reading(), safe_open(file.path, "pt") as opened:
            names = file.under(tuple(prefix + part for part in parts))
            tensors |= {name.removeprefix(prefix): opened.get_tensor(name) for name in names}
            layers = json.loads(file.metadata.get("_quantization_metadata", "{}")).get("layers", {})
            layer_settings |= {name.removeprefix(prefix): settings for name, settings in layers.items()}
    try:
        for name, tensor in _dequantise(tensors, layer_settings).items():
            if isinstance(tensor, QuantisedWeight):  # a trial on the meta device finds scales that do not fit
                restored = tensor.restore(tensor.stored.to("meta") if keep_8_bits else tensor.stored)
                tensors[name] = tensor if keep_8_bits else restored
        return tensors
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise _unknown_quantisation(files[0].location, cause_of(error), files[0].option) from error


def load_model(class_name: str, config: Path, weights: Sequence[Path], option: str, keep_8_bits: bool = False) -> Any:
    """Load a model of transformers from its folder, on the CPU and in its files' dtype."""
    import transformers

    folder = config.parent
    if is_quantised(weights, option):  # transformers would take the stored numbers for the weights, or keep them
        _check_quantisation(config, option)
        tensors = read_tensors([SingleFile.at(path, option) for path in weights], keep_8_bits=keep_8_bits)
        with loading(folder, option):
            kind = getattr(transformers, class_name)
            settings = getattr(kind, "config_class", transformers.AutoConfig).from_pretrained(
                folder, trust_remote_code=False
            )
        return model_from(tensors, class_name, settings, folder, option)
    dtype = _loading_dtype(config, weights, option)
    with loading(folder, option):
        model, report = getattr(transformers, class_name).from_pretrained(
            folder, dtype=dtype, variant=variant_of(weights), use_safetensors=True, output_loading_info=True
        )
    _require_tensors(report, folder, option)
    return model


def _loading_dtype(config: Path, weights: Sequence[Path], option: str) -> str:
    """Keep a large model in its files' 16 bits, where its configuration would have it all widened in memory."""
    entries = [entry for path in weights for entry in SingleFile.at(path, option).tensors.values()]
    stored, settings = {entry.dtype for entry in entries}, read_json(config)
    is_large = sum(prod(entry.shape) for entry in entries) > LARGE
    if is_large and len(stored) == 1 and settings.get("dtype", settings.get("torch_dtype")) == "float32":
        return {"F16": "float16", "BF16": "bfloat16"}.get(stored.pop(), "auto")
    return "auto"


def model_from(tensors: dict[str, Any], class_name: str, config: Any, path: Path, option: str) -> Any:
    """Build a model around tensors that have been read, and so are no longer quantised."""
    import torch
    import transformers

    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype] += tensor.numel()
    dtype = torch.float32 if sizes.total() <= LARGE else sizes.most_common(1)[0][0]  # one file may mix precisions
    vars(config).pop("quantization_config", None)
    with loading(path, option):
        kind = (
            transformers.MODEL_MAPPING[type(config)] if class_name == "AutoModel" else getattr(transformers, class_name)
        )
        model, report = kind.from_pretrained(
            None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True
        )
    _require_tensors(report, path, option)
    return model


def variant_of(weights: Sequence[Path]) -> str | None:
    """Return the `variant` under which transformers and diffusers know these files."""
    return next((name for name in ("fp16", "bf16") if f".{name}" in weights[0].name), None)


@contextmanager
def loading(folder: Path, option: str) -> Iterator[None]:
    """Explain a failure, and hide transformers' progress bar and its table of the tensors that are not needed."""
    from transformers import logging

    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the libraries behind transformers each raise their own
        raise LatentCacheError(f"Cannot load {folder}: {cause_of(error)}. Check {option}.") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()


def _require_tensors(report: dict[str, Any], path: Path, option: str) -> None:
    """Refuse a model with a missing tensor, which transformers fills at random and only reports."""
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(_UNUSED)):
        raise LatentCacheError(f"{path} has no tensor {missing[0]}. Check {option}, or download it again.")


def is_quantised(weights: Sequence[Path], option: str, prefix: str = "") -> bool:
    """Return whether any of these files has a quantised weight under the prefix."""
    return any(SingleFile.at(path, option).is_quantised(prefix) for path in weights)


def _check_quantisation(config: Path, option: str) -> None:
    """Refuse a method whose tensors may look like plain 8-bit ones, and mean something else."""
    stated = read_json(config).get("quantization_config")
    if isinstance(stated, dict) and stated.get("quant_method") != "fp8":
        raise _unknown_quantisation(config.parent, f"its method is {stated.get('quant_method')}", option)


def _unknown_quantisation(location: str | Path, cause: str, option: str) -> LatentCacheError:
    return LatentCacheError(
        f"{location} is quantised in a way that cannot be read: {cause}. Give {option} the model's 16-bit weights."
    )


def _dequantise(tensors: dict[str, Tensor], layer_settings: Mapping[str, Any]) -> dict[str, Tensor]:
    """Replace each 8-bit weight and its scales by a `QuantisedWeight`, in place. Raise ValueError for an unknown form.

    `layer_settings` come from the file's header, where ComfyUI may keep them instead of in tensors.
    """
    for name in [name for name, tensor in tensors.items() if _is_quantised_weight(name, tensor)]:
        layer = name.removesuffix("weight")
        parts = {
            other.removeprefix(layer): tensors.pop(other)
            for other in list(tensors)
            if other.startswith(layer) and not other.endswith(("bias", ".weight")) and other != name
        }
        tensors[name] = _dequantise_layer(name, tensors[name], parts, layer_settings.get(layer.removesuffix("."), {}))
    for name, tensor in list(tensors.items()):
        if name.endswith(SCALES) and not (tensors.pop(name).float() == 1).all():
            raise ValueError(f"{name} scales no 8-bit weight")
        if tensor.is_floating_point() and tensor.itemsize == 1:  # a bias or a norm
            tensors[name] = tensor.bfloat16()
    return tensors


def _is_quantised_weight(name: str, tensor: Tensor) -> bool:
    if name.endswith(SCALES):
        return False
    return (tensor.itemsize == 1 and tensor.ndim > 1) or (name.endswith("weight") and not tensor.is_floating_point())


def _dequantise_layer(name: str, weight: Tensor, parts: dict[str, Tensor], settings: dict[str, Any]) -> Tensor:
    """Return a layer's weight. `parts` are its other tensors, such as its scale."""
    from latentcache.models.quantised_weight import QuantisedWeight

    if _SETTINGS_TENSOR in parts:
        settings = json.loads(bytes(parts.pop(_SETTINGS_TENSOR).tolist()))
    stated = settings.get("format")
    if stated not in _FORMATS.get(str(weight.dtype), ()):
        raise ValueError(f"{name} is stored as {stated or str(weight.dtype).removeprefix('torch.')}")
    unknown_parts = parts.keys() - {*SCALES, *_ACTIVATION_SCALES}
    if unknown := unknown_parts | (settings.keys() - _KNOWN_SETTINGS):
        raise ValueError(f"{name} comes with {min(unknown)}")
    scales = [parts[ending] for ending in SCALES if ending in parts]
    if len(scales) > 1 or not (scales or weight.is_floating_point()):
        raise ValueError(f"{name} has {len(scales)} scales")
    return QuantisedWeight(weight, partial(_restore, name, scales, settings))


def _restore(name: str, scales: list[Tensor], settings: dict[str, Any], weight: Tensor) -> Tensor:
    """Return an 8-bit weight in bfloat16, on the device where it is."""
    if not (scales or settings.get("convrot")):
        return weight.bfloat16()
    values = weight.float().flatten(1)
    if scales:
        values *= _expand_scale(name, scales[0].to(weight.device), values.shape)
    if settings.get("convrot"):
        values = _undo_rotation(name, values, settings.get("convrot_groupsize", 256))
    return values.view(weight.shape).bfloat16()


def _expand_scale(name: str, scale: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return the scale of each value, from one for the whole weight, for each row or for each block."""
    if scale.itemsize == 1 or not scale.numel():
        raise ValueError(f"the scales of {name} are quantised too")
    grid = scale.float().reshape(len(scale) if scale.ndim else 1, -1)
    for axis, (count, side) in enumerate(zip(grid.shape, shape, strict=True)):
        if count > 1:
            block = _BLOCK if ceil(side / _BLOCK) == count else side / count
            if block % 1:
                raise ValueError(f"{name} has the shape {tuple(shape)}, and its scales {tuple(scale.shape)}")
            grid = grid.repeat_interleave(int(block), axis).narrow(axis, 0, side)
    return grid


def _undo_rotation(name: str, values: Tensor, group: int) -> Tensor:
    """Undo ConvRot, which multiplies each group of inputs by a regular Hadamard matrix. That is its own inverse."""
    import torch

    power = round(log(group, 4))
    if not 4 <= group == 4**power <= _LARGEST_GROUP or values.shape[1] % group:
        raise ValueError(f"{name} is rotated in groups of {group}")
    matrix = reduce(torch.kron, [0.5 - torch.eye(4).flip(0)] * power)
    return values.view(-1, group) @ matrix.to(values.device)
