"""How a family turns captions into embeddings, and the parts that its method is written with.

Each family's `embed` function agrees with its pipeline's `encode_prompt`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from latentcache.errors import UsageError

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor
    from torch import device as Device
    from torch import dtype as Dtype

    from latentcache.models.forward import Forward, Prefix

# transformers' objects, which share no useful base class.
Tokenizer: TypeAlias = Any
TextModel: TypeAlias = Any

TEXT_VERSION = 1  # part of every recipe: raise it when a change to a method changes an embedding

# A tokenizer takes some 150 bytes for each character, and reads a whole text before it truncates.
MOST_CHARACTERS = 1_000_000
_FIRST_CHARACTERS = 62_500
_ID_BYTES = 9  # of a stored token id, with its mask
_LEAST_PREFIX = 8  # tokens that are worth a run of their own

# Encoders that several families use: transformers' class for each `model_type` that is accepted.
CLIP = {"clip_text_model": "CLIPTextModel"}
PROJECTED_CLIP = {"clip_text_model": "CLIPTextModelWithProjection"}
T5 = {"t5": "T5EncoderModel", "mt5": "MT5EncoderModel", "umt5": "UMT5EncoderModel"}
QWEN3 = {"qwen3": "Qwen3Model"}
QWEN3_VL = {"qwen3_vl": "Qwen3VLModel"}


class Needed(NamedTuple):
    """A class of diffusers that a method runs, and the first release that has it."""

    class_name: str
    version: str


@dataclass(frozen=True, eq=False)
class Prompt:
    """A caption with the references that it is read with: upright RGB pictures, at their files' own sizes."""

    text: str
    references: Sequence[Image] = ()


@dataclass(frozen=True)
class TextMethod:
    """`embed` takes the captions, the number of tokens to read, and a `Tower` for each of the family's encoders."""

    name: str  # part of every recipe, so it never changes
    embed: Callable[..., Embeddings]
    towers: tuple[dict[str, str], ...] = field(hash=False)  # the classes for text_encoder, text_encoder_2, ...
    tokens: int
    adjustable: bool = True  # by --max-tokens
    longer: tuple[int, ...] = ()  # the only other values that --max-tokens may have, if there are so few
    padded: bool = True  # the encoders run on all those tokens, however short the caption
    dtype: str = "float16"  # bfloat16 for language models, whose hidden states come close to float16's limit
    extra_tokens: int = 0  # CLIP's or the references', where they are stored before the others
    width: int = 4096  # of one layer's stored states with the published encoders, for a plan that has no files
    side_by_side: bool = False  # a token's row joins all the encoders' states
    layers: int = 1  # whose states are stored side by side
    xxl_type: str = "t5"  # which of T5-XXL and UMT5-XXL it takes: they are equally wide
    sees_references: bool = False  # then `embed` takes a `Prompt` for each caption, and the tower keeps its vision
    second_tokenizer: str = ""  # the name in its pipeline of a tokenizer that has no encoder
    # Picks what decides an embedding from the pipeline's model_index.json, for `Tower.settings` and the recipe.
    settings: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None
    needs: Needed | None = None

    def length(self, max_tokens: int | None) -> int:
        """Return the number of tokens to read, given --max-tokens."""
        if max_tokens is None or max_tokens == self.tokens:
            return self.tokens
        if self.longer and max_tokens not in self.longer:
            choices = " or ".join(map(str, self.longer))
            raise UsageError(
                f"--max-tokens is {max_tokens}. This family reads {self.tokens} tokens, or else {choices}."
            )
        if not self.adjustable:
            raise UsageError(f"This family always reads {self.tokens} tokens. Leave out --max-tokens.")
        if max_tokens < 2:
            raise UsageError(f"--max-tokens is {max_tokens}, and must be at least 2.")
        return max_tokens


@dataclass(frozen=True)
class Embeddings:
    """For each tensor name, a row for each caption. A caption is truncated if no encoder read it to its end."""

    rows: dict[str, Tensor | list[Tensor]]
    truncated: list[bool]


def unpadded(states: Tensor, mask: Tensor, truncated: list[bool]) -> Embeddings:
    """Return each caption's states without its padding, and a mask of that length."""
    embeds = kept_rows(states, mask)
    lengths = list(map(len, embeds))
    return Embeddings(
        {"prompt_embeds": embeds, "prompt_mask": [*mask.new_ones(sum(lengths)).split(lengths)]}, truncated
    )


def kept_rows(values: Tensor, mask: Tensor) -> list[Tensor]:
    """Return each caption's values where its mask is true."""
    lengths = mask.sum(1).tolist()  # for the whole batch at once, since the host must wait for it
    return list(values[mask].split(lengths))


def padded(rows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return rows of ids as one batch, and its mask."""
    from torch.nn.utils.rnn import pad_sequence

    ids = pad_sequence(list(rows), batch_first=True, padding_value=-1)
    return ids.clamp(min=0), ids >= 0


@dataclass(frozen=True)
class TowerOutput:
    output: Any  # the model's, or None if it was stopped after the last of `states`
    states: list[Tensor]  # of the layers that were asked for
    mask: Tensor  # true for the tokens that are not padding
    truncated: list[bool]


@dataclass(frozen=True)
class Tower:
    """One text encoder: a tokenizer, and the model that reads its tokens."""

    tokenizer: Tokenizer
    model: TextModel
    chat_template: str | None
    # What its method asks for beside these.
    settings: Mapping[str, Any] = field(default_factory=dict)
    second_tokenizer: Tokenizer = None
    image_processor: Any = None
    _prefixes: dict[object, Prefix] = field(default_factory=dict, init=False, compare=False, repr=False)

    # In transformers 5.0, CLIP's text half is a plain module, without these three.
    @property
    def device(self) -> Device:
        return next(self.model.parameters()).device

    @property
    def dtype(self) -> Dtype:
        return next(self.model.parameters()).dtype

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    @property
    def most_tokens(self) -> int:
        """The most that a table of positions allows. A tokenizer may know of rows that are kept for other uses."""
        positions = getattr(self.model.config, "max_position_embeddings", None)
        return min(positions, self.tokenizer.model_max_length) if positions else sys.maxsize

    def read(
        self,
        texts: list[str],
        length: int | None = None,
        *,
        masked: bool = True,
        fill: bool = True,
        layers: tuple[int, ...] = (),
        whole: bool = False,
        template: str = "",
        special_tokens: bool = True,
    ) -> TowerOutput:
        """Run the model on at most `length` tokens of each text (by default, the tokenizer's limit).

        `masked` hides the padding from the model. `fill` pads to `length`; without it, only to the longest text,
        which is much less work where the denoiser never sees the padding. The others are those of `run`.
        """
        ids, mask, truncated = self.tokenise(texts, length, fill=fill, special_tokens=special_tokens)
        start = self.tokenizer.encode(template, add_special_tokens=special_tokens, verbose=False) if template else []
        output, states = self.run(ids, mask if masked else None, layers=layers, whole=whole, template=start)
        return TowerOutput(output, states, mask.to(self.device).bool(), truncated)

    def tokenise(
        self, texts: list[str], length: int | None = None, *, fill: bool = True, special_tokens: bool = True
    ) -> tuple[Tensor, Tensor, list[bool]]:
        """Return the texts' ids and their mask, on the CPU, and whether each text was cut."""
        length = length or self.tokenizer.model_max_length
        padding = {"padding": "max_length"} if fill else {"padding": "longest", "padding_side": "right"}
        common = {"truncation": True, "add_special_tokens": special_tokens}
        truncated = [len(text) > MOST_CHARACTERS for text in texts]
        texts = [self._shortened(text, length) for text in texts]
        tokens = self.tokenizer(
            texts, max_length=length, return_attention_mask=True, return_tensors="pt", **common, **padding
        )
        for full in (tokens.attention_mask.sum(1) == length).nonzero().flatten().tolist():
            truncated[full] |= len(self.tokenizer(texts[full], max_length=length + 1, **common).input_ids) > length
        return tokens.input_ids, tokens.attention_mask, truncated

    def run(
        self,
        ids: Tensor | None,
        mask: Tensor | None,
        *,
        layers: tuple[int, ...] = (),
        whole: bool = False,
        template: Sequence[int] = (),
        **inputs: Any,
    ) -> Forward:
        """Run the model on these tokens, or on other `inputs` of its own. Return its output and the states of `layers`.

        Those are numbered as in `hidden_states`, but come before any final norm. No later layer runs, unless the
        `whole` output is needed too. For a causal model, `template` is what the empty caption would give: the first
        tokens, which every row shares with it, are computed once and kept.
        """
        from latentcache.models.forward import Prefix, forward

        shared = _shared_tokens(ids, mask, template) if template and ids is not None and not inputs else 0
        ids, mask = (None if each is None else each.to(self.device) for each in (ids, mask))
        if ids is None or shared < _LEAST_PREFIX:
            return forward(self.model, layers, whole, input_ids=ids, attention_mask=mask, **inputs)
        key = (*template[:shared],), layers, whole
        if key not in self._prefixes:
            self._prefixes[key] = Prefix(self.model, ids[:1, :shared], layers, whole)
        return self._prefixes[key].forward(ids, mask)

    def _shortened(self, text: str, length: int) -> str:
        """Return the end of a text that truncation keeps, with as many tokens to spare, so that no kept one changes."""
        size = _FIRST_CHARACTERS
        while len(text) > size:
            part = text[-size:] if self.tokenizer.truncation_side == "left" else text[:size]
            if size >= MOST_CHARACTERS or len(self.tokenizer(part, verbose=False).input_ids) > 2 * length:
                return part
            size *= 2
        return text

    def chat(self, *messages: tuple[str, object], **options: bool) -> str:
        """Return the text of a conversation of (role, content) pairs."""
        conversation = [{"role": role, "content": content} for role, content in messages]
        return self.tokenizer.apply_chat_template(
            conversation, chat_template=self.chat_template, tokenize=False, **options
        )


def _shared_tokens(ids: Tensor, mask: Tensor | None, template: Sequence[int]) -> int:
    """Count the first tokens that all rows have from the template. Each row keeps one of its own to run on."""
    count = min(len(template), ids.shape[1] - 1)
    same = ids[:, :count] == ids.new_tensor(template[:count])
    if mask is not None:
        same &= mask[:, :count].bool()
    return int(same.all(0).cumprod(0).sum())
