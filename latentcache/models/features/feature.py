"""A feature as the user gives it, and as a run tells it to its workers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from latentcache.errors import UsageError
from latentcache.hashing import digest_json


@dataclass(frozen=True)
class Feature:
    """A function of your own, whose result `encode(features={name: ...})` stores for each crop and flip.

    `function` takes float32 RGB images in [0, 1], as a (B, 3, H, W) tensor on the worker's device. It returns a tensor
    or an array with a row for each. A `torch.nn.Module` is copied to that device, and runs in eval mode.

    A function cannot be hashed, so its values are known by the feature's name and `version`. Change the version
    whenever the function would give other values, and they are made again.
    """

    function: Callable[[Any], Any]
    version: str | int

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise UsageError(f"A Feature needs a function, not {self.function!r}. Give a model's location by itself.")
        if isinstance(self.version, bool) or not isinstance(self.version, str | int) or self.version == "":
            raise UsageError(f"A Feature's version is a string or a whole number, not {self.version!r}.")


@dataclass(frozen=True)
class FeatureJob:
    """One of a run's feature columns."""

    name: str
    recipe: dict[str, Any]
    model: str | Feature | None  # None where it is not at hand, so that only donors have values
    options: dict[str, Any] = field(default_factory=dict)  # what a later run needs to keep the column in step
    reason: str = ""  # why there is no model
    remedy: str = ""

    @property
    def recipe_id(self) -> bytes:
        return digest_json(self.recipe)
