"""What a cache knows of its text encoders, and whether two such records describe the same ones."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

_SETTINGS = ("method", "version", "max_tokens", "dtype")


class Likeness(Enum):
    SAME = auto()
    DIFFERENT = auto()
    # The weights are the same, but two versions of transformers described the configuration and the tokenizer.
    SAME_WEIGHTS = auto()


@dataclass(frozen=True)
class TextIdentity:
    """The recipe makes the ids, so a cache never changes it. The rest recognises its encoders in another form."""

    recipe: dict[str, Any]
    files: str | None = None  # the id of the recipe that their files give
    transformers: str | None = None  # the version that made `loaded`
    loaded: list[dict[str, Any]] = field(default_factory=list)  # for each, in memory: weights, config and tokenizer

    @classmethod
    def from_json(cls, recipe: dict[str, Any], record: dict[str, Any] | None) -> "TextIdentity":
        if record is None:  # the first release's recipe itself describes the loaded encoders
            encoders = [encoder | {"weights": [encoder["weights"]]} for encoder in recipe.get("encoders", ())]
            return cls(recipe, loaded=list(map(_parse, encoders)))
        return cls(recipe, record["files"], record["transformers"], list(map(_parse, record["loaded"])))

    def record(self) -> dict[str, Any]:
        return {"files": self.files, "transformers": self.transformers, "loaded": self.loaded}

    def likeness(self, other: "TextIdentity") -> Likeness:
        if self.recipe == other.recipe or (self.files and self.files == other.files):
            return Likeness.SAME
        if not 0 < len(self.loaded) == len(other.loaded):
            return Likeness.DIFFERENT
        pairs = list(zip(self.loaded, other.loaded, strict=True))
        other_settings = any(self.recipe.get(name) != other.recipe.get(name) for name in _SETTINGS)
        other_weights = any(set(ours["weights"]).isdisjoint(theirs["weights"]) for ours, theirs in pairs)
        if other_settings or other_weights:
            return Likeness.DIFFERENT
        if all(ours[part] == theirs[part] for ours, theirs in pairs for part in ("config", "tokenizer")):
            return Likeness.SAME
        comparable = (self.files and other.files) or (self.transformers and self.transformers == other.transformers)
        return Likeness.DIFFERENT if comparable else Likeness.SAME_WEIGHTS

    def mixes_with(self, other: "TextIdentity") -> bool:
        """Whether one stream may serve the embeddings of both."""
        return self.likeness(other) is not Likeness.DIFFERENT


def _parse(encoder: dict[str, Any]) -> dict[str, Any]:
    """`weights` has a hash for each way in which transformers has named the tensors."""
    weights = list(map(str, encoder["weights"]))
    return {"weights": weights, "config": str(encoder["config"]), "tokenizer": str(encoder["tokenizer"])}
