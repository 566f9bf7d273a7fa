"""Which text encoders to run, and by which method: a family's, or that for an encoder on its own."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, TypeAlias

from latentcache.errors import UsageError
from latentcache.models.families import Family, get_family
from latentcache.models.families.text_method import CLIP, T5, Embeddings, TextMethod, Tower, unpadded
from latentcache.models.files import locations_of

OPTION = "--text-encoder"

# A path, a repository, several files, a loaded pipeline, a tokenizer with its model, or None for the family's own.
TextEncoders: TypeAlias = Any


class TextFamily(Protocol):
    """What decides how captions become embeddings: a model family, or `ALONE`."""

    @property
    def name(self) -> str: ...

    @property
    def text(self) -> TextMethod | None: ...

    @property
    def repo(self) -> str | None: ...


@dataclass(frozen=True)
class TextSetup:
    """A family, where its encoders are, and the value of --max-tokens."""

    family: TextFamily
    location: TextEncoders
    max_tokens: int | None = None

    @classmethod
    def from_json(cls, options: Mapping[str, Any]) -> Self:
        """Read the setup from a column's options, or from those of `encode`."""
        model, location, tokens = (options.get(name) for name in ("model", "text_encoder", "max_tokens"))
        if location is not None:
            location = tuple(map(str, location)) if isinstance(location, list | tuple) else str(location)
        return cls(
            get_family(str(model)) if model else ALONE,
            location,
            tokens if isinstance(tokens, int) else None,
        )

    def as_in(self, recipe: Mapping[str, Any]) -> Self:
        """Return the setup that continues a stored column, whose method its family may have left since."""
        family = self.family
        if isinstance(family, Family) and family.former_text and family.former_text.name == recipe.get("method"):
            return replace(self, family=replace(family, text=family.former_text))
        return self

    def to_json(self) -> dict[str, Any]:
        model = None if self.family == ALONE else self.family.name
        location = locations_of(self.location)
        return {
            "model": model,
            "text_encoder": location if len(location) > 1 else self.location,
            "max_tokens": self.max_tokens,
        }


def method_of(family: TextFamily) -> TextMethod:
    if family.text is None:
        raise UsageError(f"The {family.name} model has no text encoder. Leave out --text-embeddings.")
    return family.text


def _embed_alone(captions: list[str], length: int, tower: Tower) -> Embeddings:
    """Keep the last hidden states. Only CLIP's pooled state is kept too: few files hold other poolers' weights."""
    if tower.tokenizer.pad_token is None:
        tower = replace(tower, tokenizer=deepcopy(tower.tokenizer))
        tower.tokenizer.pad_token = tower.tokenizer.eos_token
    # A tokenizer that adds no token of its own would leave the empty caption without any.
    starts = tower.tokenizer([text[:64] for text in captions]).input_ids
    texts = [text if ids else text + tower.tokenizer.pad_token for text, ids in zip(captions, starts, strict=True)]
    reading = tower.read(texts, min(length, tower.most_tokens), fill=False)
    states = reading.output.last_hidden_state
    embeddings = unpadded(states, reading.mask, reading.truncated)
    if tower.model.config.model_type == "clip_text_model":
        embeddings.rows["pooled_prompt_embeds"] = reading.output.pooler_output
    return embeddings


@dataclass(frozen=True)
class _NoFamily:
    name: str
    text: TextMethod
    repo: None = None


_TEXT_CLASSES = T5 | CLIP | {"clip": "CLIPTextModel", "siglip": "SiglipTextModel"}  # any other is an AutoModel
# Any of transformers' text encoders, run as transformers runs it.
ALONE = _NoFamily("alone", TextMethod("alone", _embed_alone, (_TEXT_CLASSES,), 512, padded=False))
