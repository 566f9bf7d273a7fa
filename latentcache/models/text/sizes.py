"""The bytes that a caption's embedding takes, without running a tokenizer or an encoder."""

from dataclasses import dataclass
from typing import Self

from latentcache.models.families.text_method import TextMethod
from latentcache.models.files import read_json
from latentcache.models.text.loading import find_towers, is_on_disk, load_towers, width_of
from latentcache.models.text.setup import TextSetup, method_of

_TOKEN_BYTES = 4  # of English in UTF-8, on average
_ADDED_TOKENS, _MOST_ADDED_TOKENS = 2, 16  # by a tokenizer or a template
# The basis vectors that padding needs. A language model's has a higher rank, and follows a stored template.
_BASIS = {"float16": 30, "bfloat16": 170}
_OTHER_ROWS = 4  # a compact tensor's first row and its channels' scales, in rows of int8


@dataclass(frozen=True)
class TextSize:
    """The size of a method's embeddings, for encoders of these widths."""

    method: TextMethod
    max_tokens: int | None
    widths: tuple[int, ...]

    @classmethod
    def of(cls, setup: TextSetup) -> Self:
        family, location = setup.family, setup.location
        if is_on_disk(location):
            configs = [read_json(files.config) for files in find_towers(family, location)]
        else:
            configs = [tower.model.config.to_dict() for tower in load_towers(family, location)]
        return cls(method_of(family), setup.max_tokens, tuple(map(width_of, configs)))

    @classmethod
    def published(cls, method: TextMethod, max_tokens: int | None) -> Self:
        """Return the size with a family's own encoders, whose files need not be here."""
        return cls(method, max_tokens, (method.width,))

    def most(self, compact: bool, text: str | None = None) -> int:
        """Return a bound on the tensors and masks of this text, or of any. No token is shorter than a byte."""
        method, tokens = self.method, self.method.length(self.max_tokens)
        if text is not None and not method.padded:
            tokens = min(tokens, _length(text) + _MOST_ADDED_TOKENS)
        rows = tokens + method.extra_tokens + 3  # more for a start, an end and a pooled embedding
        width = method.layers * sum(self.widths)
        others = rows * (2 + (8 if method.second_tokenizer else 0))  # masks, and tokens' ids
        return others + ((rows + _OTHER_ROWS) * (width + 8) if compact else 2 * rows * width)

    def likely(self, compact: bool, text: str) -> int:
        """Estimate the bytes of this text's tensors."""
        method, length = self.method, self.method.length(self.max_tokens)
        width = method.layers * (sum if method.side_by_side else max)(self.widths)
        tokens = min(length, _length(text) // _TOKEN_BYTES + _ADDED_TOKENS)
        rows = length + method.extra_tokens if method.padded else tokens
        basis = min(_BASIS[method.dtype], rows - tokens)
        small = (tokens + basis + _OTHER_ROWS) * width + (rows - tokens) * basis
        return min(small, 2 * rows * width) if compact else 2 * rows * width


def _length(text: str) -> int:
    return len(text.encode(errors="replace"))
