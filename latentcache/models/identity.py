"""What identifies a model, be it a VAE, a text encoder or a vision model. Every recipe is made of these hashes.

A model is known by its files, without being loaded, or by its tensors, however they were loaded. Stored ids depend on
every byte that is hashed here. A fingerprint is no identity: it only tells cheaply that files have not changed.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from xxhash import xxh3_128

from latentcache.errors import LatentCacheError
from latentcache.hashing import digest_json
from latentcache.models.files import read_json
from latentcache.models.single_file import SingleFile
from latentcache.models.weights import is_quantised
from latentcache.storage.inputs import file_fingerprint

if TYPE_CHECKING:
    import torch

_NOT_IDENTITY = {"architectures", "dtype", "torch_dtype", "transformers_version", "use_cache", "is_encoder_decoder"}
_DEQUANTISED = "dequantised"
_BLOCK_BYTES = 4 << 20


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    """The files of one model of transformers."""

    option: ClassVar[str]  # the flag that names such a model

    config: Path
    weights: list[Path]
    preprocessor: list[Path]  # its tokenizer's files, or its image processor's
    single: SingleFile | None = None  # if its weights are in a file that may hold other models too
    prefix: str = ""  # of its tensors' names in that file

    @property
    def paths(self) -> list[Path]:
        return [self.config, *self.weights, *self.preprocessor]

    def identity(self, **details: object) -> dict[str, Any]:
        """Return the hashes of the weights and the configuration, and the caller's details. No path is in them."""
        weights = _hash_part(self.single, self.prefix) if self.single else hash_files(self.weights, self.option)
        identity = {"weight_files": weights, "config_file": hash_config(read_json(self.config)), **details}
        if is_quantised(self.weights, self.option, self.prefix):
            identity[_DEQUANTISED] = True  # a recipe without it may have read the weights without their scales
        return identity


def without_dequantised(identity: dict[str, Any]) -> dict[str, Any]:
    """Return the identity that version 0.1 gave the same files."""
    return {key: value for key, value in identity.items() if key != _DEQUANTISED}


def fingerprint_files(salt: str, paths: Iterable[Path]) -> str | None:
    """Return a value that changes whenever one of the files does, or None if one has only just changed."""
    fingerprints = [file_fingerprint(path) for path in paths]
    return digest_json([salt, fingerprints]).hex() if all(fingerprints) else None


def hash_config(config: dict[str, Any]) -> str:
    """Hash a configuration, less the keys that only tell how it was saved."""
    settings = {key: value for key, value in config.items() if key not in _NOT_IDENTITY and not key.startswith("_")}
    return digest_json(settings).hex()


def hash_files(paths: Iterable[Path], option: str) -> str:
    """Hash the files' names and bytes. `option` is the flag that named the model."""
    hasher = xxh3_128()
    for path in paths:
        try:
            hasher.update(json.dumps([path.name, path.stat().st_size]).encode())
            with path.open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    hasher.update(block)
        except OSError as error:
            raise LatentCacheError(f"Cannot read {path}: {error.strerror}. Check {option}.") from error
    return hasher.hexdigest()


def _hash_part(single: SingleFile, prefix: str) -> str:
    """Hash the stored tensors under a prefix, whatever their order and whatever else the file holds."""
    hasher = xxh3_128()
    with single.reading(), single.path.open("rb") as file:
        for name in sorted(single.under(prefix)):
            dtype, shape, start, end = single.tensors[name]
            hasher.update(json.dumps([name.removeprefix(prefix), dtype, shape]).encode())
            file.seek(start)
            for offset in range(start, end, _BLOCK_BYTES):
                hasher.update(file.read(min(_BLOCK_BYTES, end - offset)))
    return hasher.hexdigest()


def hash_tensors(tensors: Mapping[str, torch.Tensor], rounding: torch.dtype) -> str:
    """Hash names, shapes and values rounded to a dtype, whatever the tensors' own dtype, device and layout."""
    return hash_under_spellings(tensors, rounding, lambda name: [name])[0]


def hash_under_spellings(
    tensors: Mapping[str, torch.Tensor], rounding: torch.dtype, spellings: Callable[[str], list[str]]
) -> list[str]:
    """Return one such hash for each way of spelling the tensors' names, in one pass over their values."""
    hashers: defaultdict[int, xxh3_128] = defaultdict(xxh3_128, {0: xxh3_128()})
    for name in sorted(tensors):
        tensor = tensors[name]
        if tensor.is_meta:
            raise LatentCacheError(f"The model's {name} is not in memory. Load the model without offloading.")
        values = tensor.detach().cpu().to(rounding).float().contiguous().numpy().data
        for way, spelling in enumerate(spellings(name)):
            hashers[way].update(json.dumps([spelling, list(tensor.shape)]).encode())
            hashers[way].update(values)
    return [hasher.hexdigest() for hasher in hashers.values()]
