"""Find a text encoder among a single file's tensors, and load it. Its configuration comes from elsewhere."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from latentcache.models.single_file import SingleFile
from latentcache.models.text.tower import TextModel
from latentcache.models.transformers_files import loading, require_tensors

if TYPE_CHECKING:
    from torch import Tensor

# How the name of the table of tokens ends, for each type of model. The rest of it is the prefix of the whole encoder.
_OPEN_CLIP = "token_embedding.weight"
_T5 = ("shared.weight", "encoder.embed_tokens.weight")
_TABLES = {
    "clip_text_model": (
        "text_model.embeddings.token_embedding.weight",
        "embeddings.token_embedding.weight",
        _OPEN_CLIP,
    ),
    "bert": ("embeddings.word_embeddings.weight",),
    **dict.fromkeys(("t5", "mt5", "umt5"), _T5),
}
_LANGUAGE_MODEL = ("embed_tokens.weight",)
_SMALL = 10**9  # parameters that are loaded in float32, since one file may mix precisions


@dataclass(frozen=True)
class PackedEncoder:
    file: SingleFile
    prefix: str


def find_packed(file: SingleFile, config: dict[str, Any]) -> PackedEncoder | None:
    """The encoder whose table of tokens has the size that this configuration gives."""
    text = config.get("text_config") or config
    size = text.get("vocab_size"), text.get("hidden_size") or text.get("d_model")
    for prefix, shape in _token_tables(file, str(config.get("model_type"))):
        if len(shape) == 2 and all(wanted in (None, found) for wanted, found in zip(size, shape, strict=True)):
            return PackedEncoder(file, prefix)
    return None


def holds_token_table(file: SingleFile, model_type: str) -> bool:
    return bool(_token_tables(file, model_type))


def _token_tables(file: SingleFile, model_type: str) -> list[tuple[str, tuple[int, ...]]]:
    return [
        (name.removesuffix(ending), entry.shape)
        for ending in _TABLES.get(model_type, _LANGUAGE_MODEL)
        for name, entry in file.tensors.items()
        if f".{name}".endswith(f".{ending}")
    ]


def load_packed(packed: PackedEncoder, class_name: str, config_file: Path, is_first: bool) -> TextModel:
    import torch
    import transformers

    file = packed.file
    with loading(file.path, file.option):
        whole = transformers.AutoConfig.from_pretrained(config_file.parent, trust_remote_code=False)
        config = whole.get_text_config() if hasattr(whole, "vision_config") else whole
        kind = getattr(transformers, class_name) if config is whole else transformers.MODEL_MAPPING[type(config)]
        tensors = _with_transformers_names(file.read(packed.prefix), config)
        if is_first and class_name == "CLIPTextModelWithProjection":  # SD3's files leave CLIP-L's out
            tensors.setdefault("text_projection.weight", torch.eye(config.projection_dim, config.hidden_size))
        sizes: Counter[torch.dtype] = Counter()
        for tensor in tensors.values():
            sizes[tensor.dtype] += tensor.numel()
        dtype = torch.float32 if sizes.total() <= _SMALL else sizes.most_common(1)[0][0]
        model, report = kind.from_pretrained(
            None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True
        )
    require_tensors(report, file.path, file.option)
    return model


def _with_transformers_names(tensors: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
    if _OPEN_CLIP in tensors:
        from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint

        projection = {name: tensor for name, tensor in tensors.items() if name == "text_projection.weight"}
        return convert_open_clip_checkpoint(SimpleNamespace(config=config), tensors, prefix="") | projection
    if config.model_type == "clip_text_model" and "embeddings.token_embedding.weight" in tensors:
        return {name if "projection" in name else f"text_model.{name}": tensor for name, tensor in tensors.items()}
    return tensors
