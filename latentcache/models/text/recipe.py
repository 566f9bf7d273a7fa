"""The recipe of a text column: the method, its settings, and each encoder's identity, from its files or as loaded."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from latentcache.hashing import digest_json
from latentcache.models.families.text_method import TEXT_VERSION, Tokenizer, Tower
from latentcache.models.identity import fingerprint_files, hash_config, hash_files, hash_under_spellings
from latentcache.models.text.loading import find_towers, is_on_disk, load_towers
from latentcache.models.text.setup import OPTION, TextEncoders, TextFamily, method_of

_CLIP_PREFIX = "text_model."  # of CLIPTextModel's tensors, in early versions of transformers 5
_IMAGE_PROCESSING = ("size", "resample", "patch_size", "merge_size", "image_mean", "image_std")


class LoadedIdentity(NamedTuple):
    """The encoders as this version of transformers holds them in memory."""

    recipe: dict[str, Any]  # for encoders that have no files
    transformers: str
    encoders: list[dict[str, Any]]


def identify_text(family: TextFamily, location: TextEncoders, max_tokens: int | None = None) -> dict[str, Any]:
    """Return all that decides an embedding besides its caption, as JSON. It holds no paths; files are not loaded."""
    if not is_on_disk(location):
        return identify_loaded(family, location, max_tokens).recipe
    settings = _settings(family, max_tokens)
    encoders = [
        files.identity(tokenizer_files=hash_files(files.preprocessor, OPTION), **files.settings)
        for files in find_towers(family, location)
    ]
    return settings | {"encoders": encoders}


def identify_loaded(family: TextFamily, location: TextEncoders, max_tokens: int | None = None) -> LoadedIdentity:
    """Load the encoders, and return what they share with a pipeline loaded from them or a copy saved anew."""
    settings = _settings(family, max_tokens)
    encoders = list(map(_identify_tower, load_towers(family, location)))  # which says if transformers is missing
    import transformers

    recipe = settings | {"encoders": [encoder | {"weights": encoder["weights"][0]} for encoder in encoders]}
    return LoadedIdentity(recipe, transformers.__version__, encoders)


def text_fingerprint(family: TextFamily, location: TextEncoders) -> str | None:
    """Return a value that changes whenever the encoders' files do, or None if they are loaded or only just changed."""
    if not is_on_disk(location):
        return None
    paths = [path for files in find_towers(family, location) for path in files.paths]
    return fingerprint_files(f"{method_of(family).name} {TEXT_VERSION}", paths)


def _settings(family: TextFamily, max_tokens: int | None) -> dict[str, Any]:
    method = method_of(family)
    return {
        "method": method.name,
        "version": TEXT_VERSION,
        "max_tokens": method.length(max_tokens),
        "dtype": method.dtype,
        **({"sees_references": True} if method.sees_references else {}),
    }


def _identify_tower(tower: Tower) -> dict[str, Any]:
    import torch

    tensors = {name: tensor for name, tensor in tower.model.state_dict().items() if not name.startswith("pooler.")}
    others: list[object] = [] if tower.second_tokenizer is None else [_tokenizer_rules(tower.second_tokenizer)]
    config = tower.model.config
    if tower.image_processor is not None:
        config = config.get_text_config()  # the vision tower's shows in its weights
        processing = json.loads(tower.image_processor.to_json_string())
        others.append([processing.get(name) for name in _IMAGE_PROCESSING])
    return {
        "type": tower.model.config.model_type,
        "weights": hash_under_spellings(tensors, torch.float32, _spellings),
        "config": hash_config(json.loads(config.to_json_string(use_diff=False))),
        "tokenizer": digest_json([_tokenizer_rules(tower.tokenizer), tower.chat_template, *others]).hex(),
        **tower.settings,
    }


def _spellings(name: str) -> list[str]:
    """List a tensor's name as it is, without and with CLIP's prefix, and without any of the modules that wrap it."""
    bare = name.removeprefix(_CLIP_PREFIX)
    return [name, bare, _CLIP_PREFIX + bare, ".".join([*re.findall(r"\d+", name), *name.split(".")[-2:]])]


def _tokenizer_rules(tokenizer: Tokenizer) -> list[object]:
    if hasattr(tokenizer, "backend_tokenizer"):
        # Each call leaves its own padding and truncation behind in the backend.
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    else:
        rules = tokenizer.get_vocab()
    sides = tokenizer.padding_side, tokenizer.truncation_side
    return [rules, tokenizer.pad_token_id, tokenizer.model_max_length, *sides]
