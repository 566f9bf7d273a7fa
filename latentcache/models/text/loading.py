"""Find and load a family's text encoders, and nothing else of its pipeline.

Weights come from a pipeline's folders or from single files, where an encoder is known by its table of tokens. A single
file holds no configuration and no tokenizer, so those always come from a pipeline.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from latentcache.errors import LatentCacheError, UsageError, require
from latentcache.models.families import FAMILIES
from latentcache.models.families.text_method import TextMethod, TextModel, Tower
from latentcache.models.files import Folder, HubRefusalError, HubUnreachableError, locate, locations_of, read_json
from latentcache.models.identity import ModelFiles
from latentcache.models.pipelines import index_of, index_path, is_of_another, require_known
from latentcache.models.single_file import DENOISER_PREFIX, SingleFile, is_single_file
from latentcache.models.text.setup import ALONE, OPTION, TextEncoders, TextFamily, method_of
from latentcache.models.weights import is_quantised, load_model, loading, model_from, read_tensors

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

_SUFFIXES = ("", "_2", "_3")
_FOREIGN_WIDTH = {"sd15": 1024, "sd21": 768}  # these two share a VAE and a class of encoder
_XXL_WIDTH = 4096  # of both T5-XXL and UMT5-XXL, so a denoiser takes either without a word
_WIDEST = 8192  # taken where a configuration leaves its width to a default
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
# How the name of the table of tokens ends, for each type of model. The rest of it is the prefix of the whole encoder.
_OPEN_CLIP = "token_embedding.weight"
_T5_TABLES = ("shared.weight", "encoder.embed_tokens.weight")
_TABLES = {
    "clip_text_model": (
        "text_model.embeddings.token_embedding.weight",
        "embeddings.token_embedding.weight",
        _OPEN_CLIP,
    ),
    "bert": ("embeddings.word_embeddings.weight",),
    **dict.fromkeys(("t5", "mt5", "umt5"), _T5_TABLES),
}
_PROCESSOR = "processor"
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_LANGUAGE_PART = re.compile(r"(model\.)?(language_model\.)?$")  # how the prefix of a vision model's text half ends
_LANGUAGE_MODEL = ("embed_tokens.weight",)


@dataclass(frozen=True, kw_only=True)
class TowerFiles(ModelFiles):
    """One text encoder's files, and the class of transformers that loads them."""

    option = OPTION

    class_name: str
    settings: dict[str, Any] = field(default_factory=dict)  # what its method takes from the pipeline's index
    index: Path | None = None
    second_tokenizer: Path | None = None  # a folder, whose files are in `preprocessor` too
    image_processor: Path | None = None  # likewise

    @property
    def paths(self) -> list[Path]:
        return [*super().paths, *filter(None, [self.index])]


def is_on_disk(location: TextEncoders) -> bool:
    """Return whether the encoders are given as files, and not loaded. None stands for the family's own files."""
    return location is None or bool(locations_of(location))


def is_alone(location: TextEncoders) -> bool:
    """Return whether this is one encoder, and not a pipeline."""
    if location is not None and is_on_disk(location):
        roots = [locate(each, OPTION) for each in locations_of(location)]
        return not any(map(is_single_file, roots)) and _holds_one_model(roots[0])
    return isinstance(location, tuple)


def holds_encoders(family: TextFamily, location: str) -> bool:
    """Return whether a checkpoint or a pipeline has text encoders of this family's kind. No weights are fetched."""
    root, towers = locate(location, OPTION), method_of(family).towers if family.text else ()
    if towers and is_single_file(root):
        file = SingleFile(root, family.name)
        is_compatible = file.family is None or file.family in _families_sharing_text(family)
        return is_compatible and any(_token_tables(file, kind) for classes in towers for kind in classes)
    if towers and is_of_another(family.name, root):
        return False
    for suffix, classes in zip(_SUFFIXES, towers, strict=False):
        path = root.find(f"text_encoder{suffix}/config.json")
        config = read_json(path) if path else {}
        if config.get("model_type") not in classes or config.get("hidden_size") == _FOREIGN_WIDTH.get(family.name, 0):
            return False
    return bool(towers)


def holds_quantised(location: TextEncoders) -> bool:
    """Return whether any weights that these locations have on this machine are quantised."""
    folders = ["", *(f"text_encoder{suffix}/" for suffix in _SUFFIXES)]
    for root in (locate(each, OPTION) for each in locations_of(location)):
        configs = filter(None, (root.on_disk(f"{folder}config.json") for folder in folders))
        in_folders = [path for config in configs for path in config.parent.glob("model*.safetensors")]
        file = root.on_disk("")
        if is_quantised([file] if file else in_folders, OPTION):
            return True
    return False


def _families_sharing_text(family: TextFamily) -> set[str]:
    """Return the names of the families that have the same encoders, with its own."""
    marker = FAMILIES[family.name].marker if family.name in FAMILIES else None  # an edit model has its base's
    alike = {
        name for name, other in FAMILIES.items() if other.text == family.text or (marker and other.marker == marker)
    }
    return {family.name} if family.name in _FOREIGN_WIDTH else alike | {family.name}


def _holds_one_model(root: Folder) -> bool:
    return not root.find("text_encoder/config.json") and bool(root.find("config.json"))


def find_towers(family: TextFamily, location: TextEncoders) -> list[TowerFiles]:
    """Find each encoder's weights in the first single file that holds it, and all else in one pipeline."""
    towers = method_of(family).towers
    given = [locate(each, OPTION) for each in locations_of(location)]
    files = [SingleFile(each, family.name) for each in given if is_single_file(each)]
    folders = [each for each in given if not is_single_file(each)]
    if len(folders) > 1:
        raise UsageError(f"{OPTION} takes several files, but only one folder or repository. Leave out the others.")
    if files and family == ALONE:
        raise UsageError(f"{files[0].location} does not say how its encoder is built. Name its family with --model.")
    pipelines = filter(None, [*folders, *(file.pipeline for file in files)])
    pipeline = next(pipelines, None) or locate(str(family.repo), OPTION)
    parts = [(f"text_encoder{suffix}/", f"tokenizer{suffix}/") for suffix in _SUFFIXES[: len(towers)]]
    if len(towers) == 1 and _holds_one_model(pipeline):
        parts = [("", "")]
    try:
        require_known(family.name, pipeline, OPTION)
        found = [
            _find_tower(family, pipeline, model, tokenizer, classes, files)
            for (model, tokenizer), classes in zip(parts, towers, strict=True)
        ]
    except (HubRefusalError, HubUnreachableError) as error:
        if not files:
            raise
        own_files = ",".join(file.location for file in files)
        raise type(error)(
            f"A single file holds no tokenizer, so that of {pipeline.location} is needed. {error} "
            f"A copy alone would replace your own encoders, so give --text-encoder {own_files},FOLDER."
        ) from error
    for file in files:
        _check_single_file(family, file, pipeline, found)
    lacking = tuple(model.rstrip("/") for (model, _), tower in zip(parts, found, strict=True) if not tower.single)
    if files and lacking and not folders:
        _warn_of_lacking(tuple(file.location for file in files), lacking, pipeline.location)
    return found


def _find_tower(
    family: TextFamily, pipeline: Folder, model: str, tokenizer: str, classes: dict[str, str], files: list[SingleFile]
) -> TowerFiles:
    """Find one encoder's files. `model` and `tokenizer` are its two folders in the pipeline."""
    config_file = pipeline.need(f"{model}config.json")
    config = read_json(config_file)
    class_name = _class_for(family, f"{pipeline.location}/{model}", config, classes)
    tokenizer_files = find_tokenizer(pipeline, tokenizer)
    single, prefix = _find_in_single_files(files, config)
    found = TowerFiles(
        class_name=class_name,
        config=config_file,
        weights=[single.path] if single else pipeline.weights(model, "model"),
        preprocessor=tokenizer_files,
        single=single,
        prefix=prefix,
    )
    return _with_other_parts(method_of(family), pipeline, found)


def _with_other_parts(method: TextMethod, pipeline: Folder, files: TowerFiles) -> TowerFiles:
    """Add what a method needs of its pipeline beside an encoder and its tokenizer."""
    if method.settings:
        files = replace(files, settings=method.settings(index_of(pipeline)), index=index_path(pipeline))
    if method.second_tokenizer:
        found = find_tokenizer(pipeline, f"{method.second_tokenizer}/")
        files = replace(files, preprocessor=files.preprocessor + found, second_tokenizer=found[0].parent)
    if method.sees_references:
        found = [path for name in _PROCESSOR_FILES if (path := pipeline.find(f"{_PROCESSOR}/{name}"))]
        if not found:
            raise pipeline.lacks(f"{_PROCESSOR}/{_PROCESSOR_FILES[-1]}")
        whole = _LANGUAGE_PART.sub("", files.prefix)
        files = replace(files, preprocessor=files.preprocessor + found, image_processor=found[0].parent, prefix=whole)
    return files


def find_tokenizer(root: Folder, folder: str) -> list[Path]:
    """List the tokenizer's files in a folder of a pipeline."""
    files = [path for name in _TOKENIZER_FILES if (path := root.find(folder + name))]
    if not any(path.name in _VOCABULARIES for path in files):  # transformers would make up an empty one
        raise root.lacks(f"{folder}tokenizer.json or other vocabulary")
    return files


def _class_for(family: TextFamily, what: str, config: dict[str, Any], classes: dict[str, str]) -> str:
    """Return the class that loads this configuration, or refuse it. `what` names the encoder in the message."""
    model_type = config.get("model_type")
    if family == ALONE:
        return classes.get(str(model_type), "AutoModel")
    if config.get("d_model") == _XXL_WIDTH and "t5" in classes:
        kind = method_of(family).xxl_type
        classes = {kind: classes[kind]}
    if str(model_type) not in classes:
        raise LatentCacheError(
            f"{what} does not fit {family.name}: it is a {model_type} model, not {' or '.join(classes)}. "
            "Choose another --text-encoder."
        )
    return classes[str(model_type)]


def _find_in_single_files(files: list[SingleFile], config: dict[str, Any]) -> tuple[SingleFile | None, str]:
    """Return the first file with a table of tokens of the size in this configuration, and that encoder's prefix."""
    for file in files:
        for prefix, shape in _token_tables(file, str(config.get("model_type"))):
            if _fits(shape, config):
                return file, prefix
    return None, ""


def _token_tables(file: SingleFile, model_type: str) -> list[tuple[str, tuple[int, ...]]]:
    """List a file's tables of tokens for this type of model: the prefix of each one's encoder, and its shape."""
    return [
        (name.removesuffix(ending), entry.shape)
        for ending in _TABLES.get(model_type, _LANGUAGE_MODEL)
        for name, entry in file.tensors.items()
        if f".{name}".endswith(f".{ending}")
    ]


def _fits(shape: tuple[int, ...], config: dict[str, Any]) -> bool:
    """Return whether a table of tokens has the size that a configuration gives."""
    text = config.get("text_config") or config
    size = text.get("vocab_size"), text.get("hidden_size") or text.get("d_model")
    return len(shape) == 2 and all(wanted in (None, found) for wanted, found in zip(size, shape, strict=True))


def _check_single_file(family: TextFamily, file: SingleFile, pipeline: Folder, towers: list[TowerFiles]) -> None:
    """Refuse a file whose encoders would be passed over, or whose denoiser takes other ones."""
    configs = [read_json(tower.config) for tower in towers]
    not_found = (config for tower, config in zip(towers, configs, strict=True) if not tower.single)
    for config in not_found:
        for _, shape in _token_tables(file, str(config.get("model_type"))):
            if not any(_fits(shape, each) for each in configs):
                raise LatentCacheError(
                    f"{file.location} holds a text encoder whose table of tokens is {shape}, and {pipeline.location} "
                    f"describes none of that size. Give {OPTION} {file.location},FOLDER where FOLDER is its pipeline."
                )
    if file.family == family.name == "flux2":
        _require_width(file, pipeline, method_of(family).layers * width_of(configs[0]))
    is_used = any(tower.single is file for tower in towers)
    if not (is_used or file.family in _families_sharing_text(family)):
        raise LatentCacheError(
            f"{file.location} holds no text encoder that {pipeline.location} describes, or only one that an earlier "
            f"file has. Give {OPTION} the files of {family.name}; for another size, add that pipeline too."
        )


def _require_width(file: SingleFile, root: Folder, width: int) -> None:
    """Refuse the encoder of another size of FLUX.2, such as dev's for klein."""
    entry = file.tensors.get(f"{DENOISER_PREFIX}txt_in.weight") or file.tensors.get("txt_in.weight")
    if entry and entry.dtype != "U8" and entry.shape[-1:] != (width,):  # 4-bit weights are packed in pairs
        raise LatentCacheError(
            f"The denoiser in {file.location} does not take the text of {root.location}, which is {width} wide. "
            f"Give {OPTION} its own pipeline, such as black-forest-labs/FLUX.2-klein-4B."
        )


def width_of(config: dict[str, Any]) -> int:
    """Return the width of an encoder's hidden states."""
    inner = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    widths = (inner.get("hidden_size"), inner.get("d_model"), config.get("hidden_size"))
    return next((width for width in widths if isinstance(width, int)), _WIDEST)


@cache  # once a process
def _warn_of_lacking(files: tuple[str, ...], lacking: tuple[str, ...], pipeline: str) -> None:
    log.warning(
        f"There is no {' or '.join(lacking)} in {' or '.join(files)}, so that of {pipeline} is used. "
        f"To use your own, give {OPTION} all the files at once, with commas between."
    )


def load_towers(family: TextFamily, location: TextEncoders) -> Iterator[Tower]:
    """Yield the encoders one at a time: on the CPU in their files' dtype, or a loaded pipeline's as they are."""
    require("transformers", "text", "Encoding text")
    method = method_of(family)
    if method.needs:
        _require_diffusers(family, *method.needs)
    if is_on_disk(location):
        for number, files in enumerate(find_towers(family, location)):
            yield _load(family, files, is_first=number == 0)
        return
    if isinstance(location, tuple) and len(location) == 2:
        model, tokenizer = location if hasattr(location[0], "forward") else location[::-1]
        location = SimpleNamespace(tokenizer=tokenizer, text_encoder=model)
    require_known(family.name, location, "text_encoder")
    for suffix, classes in zip(_SUFFIXES, method.towers, strict=False):
        tokenizer, model = (getattr(location, name + suffix, None) for name in ("tokenizer", "text_encoder"))
        if tokenizer is None or model is None or not hasattr(model, "config"):
            wanted = "(tokenizer, model)" if family == ALONE else f"a {family.name} pipeline with all of them loaded"
            raise LatentCacheError(
                f"The {type(location).__name__} has no tokenizer{suffix} or text_encoder{suffix}. "
                f"Give text_encoder= {wanted}."
            )
        _class_for(family, f"The pipeline's text_encoder{suffix}", model.config.to_dict(), classes)
        yield Tower(
            getattr(tokenizer, "tokenizer", tokenizer),
            _text_part(family, model),
            tokenizer.chat_template,
            method.settings(index_of(location)) if method.settings else {},
            _part(location, method.second_tokenizer) if method.second_tokenizer else None,
            _part(location, _PROCESSOR).image_processor if method.sees_references else None,
        )


def _part(pipeline: object, name: str) -> Any:
    if (part := getattr(pipeline, name, None)) is None:
        raise LatentCacheError(f"The {type(pipeline).__name__} has no {name}. Give text_encoder= a pipeline with one.")
    return part


def _require_diffusers(family: TextFamily, class_name: str, version: str) -> None:
    import diffusers

    if not hasattr(diffusers, class_name):
        raise LatentCacheError(
            f"Embedding text for {family.name} needs diffusers {version} or later, and {diffusers.__version__} has no "
            f"{class_name}. Run: pip install 'diffusers>={version}'"
        )


def _load(family: TextFamily, files: TowerFiles, is_first: bool) -> Tower:
    import transformers

    tokenizer_folder = files.preprocessor[0].parent
    with loading(files.config.parent, OPTION):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder, trust_remote_code=False)
        second, processor = files.second_tokenizer, files.image_processor
        others = (
            second and transformers.AutoTokenizer.from_pretrained(second, trust_remote_code=False),
            processor and transformers.Qwen2VLImageProcessor.from_pretrained(processor),
        )
    if files.single:
        model = _load_from_single_file(files.single, files, is_first)
    else:
        model = load_model(files.class_name, files.config, files.weights, OPTION, keep_8_bits=True)
    template = tokenizer.chat_template
    older_template = tokenizer_folder / "chat_template.json"
    if template is None and older_template in files.preprocessor:
        template = read_json(older_template).get("chat_template")
    return Tower(tokenizer, _text_part(family, model), template, files.settings, *others)


def _load_from_single_file(file: SingleFile, files: TowerFiles, is_first: bool) -> TextModel:
    import torch
    import transformers

    class_name = files.class_name
    tensors = read_tensors([file], files.prefix, keep_8_bits=True)
    with loading(file.path, file.option):
        whole = transformers.AutoConfig.from_pretrained(files.config.parent, trust_remote_code=False)
        config = whole.get_text_config() if hasattr(whole, "vision_config") and not files.image_processor else whole
        tensors = _with_transformers_names(tensors, config)
    if is_first and class_name == "CLIPTextModelWithProjection":  # SD3's files leave CLIP-L's out
        tensors.setdefault("text_projection.weight", torch.eye(config.projection_dim, config.hidden_size))
    return model_from(tensors, class_name if config is whole else "AutoModel", config, file.path, file.option)


def _with_transformers_names(tensors: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
    if _OPEN_CLIP in tensors:
        from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint

        projection = {name: tensor for name, tensor in tensors.items() if name == "text_projection.weight"}
        return convert_open_clip_checkpoint(SimpleNamespace(config=config), tensors, prefix="") | projection
    if config.model_type == "clip_text_model" and "embeddings.token_embedding.weight" in tensors:
        return {name if "projection" in name else f"text_model.{name}": tensor for name, tensor in tensors.items()}
    return tensors


def _text_part(family: TextFamily, model: TextModel) -> TextModel:
    """Strip a model of its output layer and any unused vision tower; on its own, of its decoder and any head too."""
    if method_of(family).sees_references:
        return model.base_model
    if family != ALONE:
        return model.get_decoder() if hasattr(model, "lm_head") else getattr(model, "language_model", model)
    if getattr(model.config, "is_encoder_decoder", False) or type(model).__name__.endswith("T5EncoderModel"):
        return model.get_encoder()
    model = model.base_model
    return getattr(model, "text_model", None) or getattr(model, "language_model", None) or model
