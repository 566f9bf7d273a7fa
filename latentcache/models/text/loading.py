"""Find and load a family's text encoders, and nothing else of its pipeline."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from latentcache.errors import LatentCacheError, require
from latentcache.models.files import Folder, locate, read_json
from latentcache.models.text.methods import method_of
from latentcache.models.text.setup import ALONE, TextEncoders, TextFamily
from latentcache.models.text.tower import TextModel, Tower
from latentcache.models.transformers_files import load_model, loading

_OPTION = "--text-encoder"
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


def is_alone(location: TextEncoders) -> bool:
    """Whether this is one encoder, and not a pipeline."""
    if location is not None and is_on_disk(location):
        return _holds_one_model(locate(location, _OPTION))
    return isinstance(location, tuple)


def load_towers(family: TextFamily, location: TextEncoders) -> Iterator[Tower]:
    """The encoders one at a time: on the CPU in their files' dtype, or those of a loaded pipeline as they are."""
    require("transformers", "text", "Encoding text")
    if is_on_disk(location):
        yield from (_load(family, files) for files in find_towers(family, location))
        return
    if isinstance(location, tuple) and len(location) == 2:
        model, tokenizer = location if hasattr(location[0], "forward") else location[::-1]
        location = SimpleNamespace(tokenizer=tokenizer, text_encoder=model)
    for suffix, classes in zip(_SUFFIXES, method_of(family).towers, strict=False):
        tokenizer, model = (getattr(location, name + suffix, None) for name in ("tokenizer", "text_encoder"))
        if tokenizer is None or model is None or not hasattr(model, "config"):
            wanted = "(tokenizer, model)" if family == ALONE else f"a {family.name} pipeline with all of them loaded"
            raise LatentCacheError(
                f"The {type(location).__name__} has no tokenizer{suffix} or text_encoder{suffix}. "
                f"Give text_encoder= {wanted}."
            )
        _class_for(family, f"The pipeline's text_encoder{suffix}", model.config.model_type, classes)
        yield Tower(getattr(tokenizer, "tokenizer", tokenizer), _text_part(family, model), tokenizer.chat_template)


@dataclass(frozen=True)
class TowerFiles:
    class_name: str
    config: Path
    weights: list[Path]
    tokenizer: list[Path]


def find_towers(family: TextFamily, location: TextEncoders) -> list[TowerFiles]:
    towers = method_of(family).towers
    place = locate(str(family.repo) if location is None else location, _OPTION)
    if len(towers) == 1 and _holds_one_model(place):
        return [_find_tower(family, place, "", "", towers[0])]
    return [
        _find_tower(family, place, f"text_encoder{suffix}/", f"tokenizer{suffix}/", classes)
        for suffix, classes in zip(_SUFFIXES, towers, strict=False)
    ]


def _holds_one_model(place: Folder) -> bool:
    return not place.find("text_encoder/config.json") and bool(place.find("config.json"))


def _find_tower(family: TextFamily, place: Folder, model: str, tokenizer: str, classes: dict[str, str]) -> TowerFiles:
    config = place.need(f"{model}config.json")
    class_name = _class_for(family, f"{place.location}/{model}", read_json(config).get("model_type"), classes)
    tokenizer_files = [path for name in _TOKENIZER_FILES if (path := place.find(tokenizer + name))]
    if not any(path.name in _VOCABULARIES for path in tokenizer_files):  # transformers would make up an empty one
        raise place.lacks(f"{tokenizer}tokenizer.json or other vocabulary")
    return TowerFiles(class_name, config, place.weights(model, "model"), tokenizer_files)


def _class_for(family: TextFamily, what: str, model_type: object, classes: dict[str, str]) -> str:
    if family == ALONE:
        return classes.get(str(model_type), "AutoModel")
    if str(model_type) not in classes:
        raise LatentCacheError(
            f"{what} does not fit {family.name}: it is a {model_type} model, not {' or '.join(classes)}. "
            "Choose another --text-encoder."
        )
    return classes[str(model_type)]


def _load(family: TextFamily, files: TowerFiles) -> Tower:
    import transformers

    tokenizer_folder = files.tokenizer[0].parent
    with loading(files.config.parent, _OPTION):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder, trust_remote_code=False)
    model = load_model(files.class_name, files.config, files.weights, _OPTION)
    template = tokenizer.chat_template
    older_template = tokenizer_folder / "chat_template.json"
    if template is None and older_template in files.tokenizer:
        template = read_json(older_template).get("chat_template")
    return Tower(tokenizer, _text_part(family, model), template)


def _text_part(family: TextFamily, model: TextModel) -> TextModel:
    """A model without its vision tower and its output layer; on its own, without its decoder and any head too."""
    if family != ALONE:
        return model.get_decoder() if hasattr(model, "lm_head") else model
    if getattr(model.config, "is_encoder_decoder", False) or type(model).__name__.endswith("T5EncoderModel"):
        return model.get_encoder()
    model = model.base_model
    return getattr(model, "text_model", None) or getattr(model, "language_model", None) or model
