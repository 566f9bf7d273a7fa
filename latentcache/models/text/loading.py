"""Find and load a family's text encoders, and nothing else of its pipeline."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from latentcache.errors import LatentCacheError, cause_of, require
from latentcache.models.families import Family
from latentcache.models.files import Folder, locate, read_json
from latentcache.models.text.methods import method_of
from latentcache.models.text.tower import TextModel, Tower

TextEncoders: TypeAlias = Any  # a path, a repository, a loaded pipeline, or None for the family's own

_SUFFIXES = ("", "_2", "_3")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "spiece.model", "tokenizer.model")
_TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


def is_on_disk(location: TextEncoders) -> bool:
    return location is None or isinstance(location, str | os.PathLike)


def load_towers(family: Family, location: TextEncoders) -> Iterator[Tower]:
    """The encoders one at a time: on the CPU in their files' dtype, or those of a loaded pipeline as they are."""
    require("transformers", "text", "Encoding text")
    if is_on_disk(location):
        yield from map(_load, find_towers(family, location))
        return
    for suffix, classes in zip(_SUFFIXES, method_of(family).towers, strict=False):
        tokenizer, model = (getattr(location, name + suffix, None) for name in ("tokenizer", "text_encoder"))
        if tokenizer is None or model is None:
            raise LatentCacheError(
                f"The {type(location).__name__} has no tokenizer{suffix} or text_encoder{suffix}. "
                f"Give text_encoder= a {family.name} pipeline with all of them loaded."
            )
        _class_for(family, f"The pipeline's text_encoder{suffix}", model.config.model_type, classes)
        yield Tower(getattr(tokenizer, "tokenizer", tokenizer), _text_part(model), tokenizer.chat_template)


@dataclass(frozen=True)
class TowerFiles:
    class_name: str
    config: Path
    weights: list[Path]
    tokenizer: list[Path]


def find_towers(family: Family, location: TextEncoders) -> list[TowerFiles]:
    towers = method_of(family).towers
    place = locate(str(family.repo) if location is None else location, "--text-encoder")
    if len(towers) == 1 and not place.find("text_encoder/config.json") and place.find("config.json"):
        return [_find_tower(family, place, "", "", towers[0])]  # an encoder published alone
    return [
        _find_tower(family, place, f"text_encoder{suffix}/", f"tokenizer{suffix}/", classes)
        for suffix, classes in zip(_SUFFIXES, towers, strict=False)
    ]


def _find_tower(family: Family, place: Folder, model: str, tokenizer: str, classes: dict[str, str]) -> TowerFiles:
    config = place.need(f"{model}config.json")
    class_name = _class_for(family, f"{place.location}/{model}", read_json(config).get("model_type"), classes)
    tokenizer_files = [path for name in _TOKENIZER_FILES if (path := place.find(tokenizer + name))]
    if not any(path.name in _VOCABULARIES for path in tokenizer_files):  # transformers would make up an empty one
        raise place.lacks(f"{tokenizer}tokenizer.json or other vocabulary")
    return TowerFiles(class_name, config, place.weights(model, "model"), tokenizer_files)


def _class_for(family: Family, what: str, model_type: object, classes: dict[str, str]) -> str:
    if str(model_type) not in classes:
        raise LatentCacheError(
            f"{what} does not fit {family.name}: it is a {model_type} model, not {' or '.join(classes)}. "
            "Choose another --text-encoder."
        )
    return classes[str(model_type)]


def _load(files: TowerFiles) -> Tower:
    import transformers

    folder, tokenizer_folder = files.config.parent, files.tokenizer[0].parent
    variant = next((name for name in ("fp16", "bf16") if f".{name}" in files.weights[0].name), None)
    try:
        with _quiet(transformers.logging):
            tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder, trust_remote_code=False)
            model, report = getattr(transformers, files.class_name).from_pretrained(
                folder, dtype="auto", variant=variant, use_safetensors=True, output_loading_info=True
            )
    except Exception as error:  # the libraries behind transformers each raise their own
        raise LatentCacheError(f"Cannot load {folder}: {cause_of(error)}. Check --text-encoder.") from error
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(("pooler.", "lm_head."))):
        raise LatentCacheError(f"{folder} has no tensor {missing[0]}. Check --text-encoder, or download it again.")
    template = tokenizer.chat_template
    older_template = tokenizer_folder / "chat_template.json"
    if template is None and older_template in files.tokenizer:
        template = read_json(older_template).get("chat_template")
    return Tower(tokenizer, _text_part(model), template)


@contextmanager
def _quiet(logging: ModuleType) -> Iterator[None]:
    """Hide transformers' progress bar and its table of the tensors that an encoder does not need."""
    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()


def _text_part(model: TextModel) -> TextModel:
    """A language model without its vision tower and its output layer."""
    return model.get_decoder() if hasattr(model, "lm_head") else model
