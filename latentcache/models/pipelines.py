"""Tell which family a diffusers pipeline is of, by its class.

Related models share encoders and VAEs, and use them in other ways. So a class that is not listed is refused.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from latentcache.errors import UsageError
from latentcache.models.families import FAMILIES, Family, get_family
from latentcache.models.files import Folder, read_json

_INDEXES = ("model_index.json", "modular_model_index.json")
_BASES = {"DiffusionPipeline", "ModularPipeline"}
# Words that say what a pipeline does with its models, and not which they are.
_TASKS = re.compile(
    "Adapter|ControlNet(Union|XS)?|Ima?ge?(2|To)(Img|Video)|Inpaint(ing)?|Legacy|Modular|PAG|Pipeline|VideoToVideo"
)


def index_path(root: Folder) -> Path | None:
    """Return the file that makes this folder a pipeline's, if it is one."""
    return next(filter(None, map(root.find, _INDEXES)), None)


def index_of(pipeline: Any) -> dict[str, Any]:
    """Return the class and the settings of a pipeline, loaded or as a folder. Anything else has none."""
    if isinstance(pipeline, Folder):
        path = index_path(pipeline)
        return read_json(path) if path else {}
    classes = type(pipeline).__mro__
    if not any(each.__name__ in _BASES for each in classes):
        return {}
    # A subclass of the user's own counts as the pipeline that it extends.
    stock = (each for each in classes if each.__module__.startswith("diffusers.") and each.__name__ not in _BASES)
    return dict(pipeline.config) | {"_class_name": next(stock, type(pipeline)).__name__}


def families_of(pipeline: Any) -> list[Family]:
    """List the families that a pipeline's class serves."""
    model = _TASKS.sub("", str(index_of(pipeline).get("_class_name")))
    return [family for family in FAMILIES.values() if model in family.pipelines]


def is_of_another(name: str, pipeline: Any) -> bool:
    """Return whether a pipeline is of a known family that embeds text otherwise than the named one."""
    found, text = families_of(pipeline), get_family(name).text
    return bool(text and found) and not any(each.text == text for each in found)


def require_known(name: str, pipeline: Any, option: str) -> None:
    """Refuse a pipeline of an unknown class for the named family. That of another known one may lend its parts.

    One whose encoder is shown references may not, as the embeddings would lack them.
    """
    stated, found = index_of(pipeline).get("_class_name"), families_of(pipeline)
    what = pipeline.location if isinstance(pipeline, Folder) else "The pipeline"
    if name in FAMILIES and is_of_another(name, pipeline) and found[0].text and found[0].text.sees_references:
        raise UsageError(
            f"{what} is of {found[0].name}, which embeds an instruction with its control images; {name} does not.",
            f"Use --model {found[0].name} with --references, or give {option} a pipeline of {name}.",
        )
    if stated and name in FAMILIES and FAMILIES[name].pipelines and not found:
        raise UsageError(
            f"{what} does not fit {name}: its class is {stated}, which is of no known family and may use the same "
            f"parts in another way. Give {option} a pipeline of {name}, or use --model custom and `add-text`."
        )


def check_checkpoint(name: str, root: Folder) -> None:
    """Refuse a pipeline as the whole model of a family that it is not of."""
    require_known(name, root, root.option)
    if is_of_another(name, root):
        names = " or ".join(family.name for family in families_of(root))
        raise UsageError(f"{root.location} is a pipeline of {names}, not of {name}. Give that as --model.")
