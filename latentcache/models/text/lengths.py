"""Find where a family's encoders stop reading a caption. It takes their tokenizers alone, and no weights."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from latentcache.errors import require
from latentcache.models.families.text_method import MOST_CHARACTERS, Tokenizer
from latentcache.models.files import Folder, locate, locations_of
from latentcache.models.single_file import SingleFile, is_single_file
from latentcache.models.text.loading import find_tokenizer
from latentcache.models.text.setup import OPTION, TextSetup, method_of
from latentcache.models.weights import loading

_SHORT = {"clip_text_model": "CLIP", "bert": "BERT"}  # these read 77 tokens at a time in every family
_SHORT_TOKENS, _SPECIAL_TOKENS = 77, 3
_BATCH = 1024
_WORD, _WORD_OR_MARKS = re.compile(r"\S+"), re.compile(r"\w+(?:'\w+)*|[^\w\s]+")


@dataclass(frozen=True)
class CutCaption:
    """A caption that is too long: how many tokens it has, and the text that is not read."""

    position: int  # of the caption
    tokens: int
    lost: str


@dataclass(frozen=True)
class TokenLimit:
    """How many tokens one encoder reads. Those that a chat template adds are not counted."""

    encoder: str
    tokens: int
    folder: str  # its tokenizer's, in a pipeline

    def cuts(self, setup: TextSetup, captions: Sequence[str]) -> Iterator[CutCaption]:
        """Yield the captions that are cut. A token takes a byte at least, so short captions need no tokenizer."""
        long = (
            n
            for n, caption in enumerate(captions)
            if len(caption.encode(errors="replace")) + _SPECIAL_TOKENS > self.tokens
        )
        tokenizer = None
        while positions := list(islice(long, _BATCH)):
            tokenizer = tokenizer or self._tokenizer(setup)
            texts = [captions[position][:MOST_CHARACTERS] for position in positions]
            tokens = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            room = self.tokens - tokenizer.num_special_tokens_to_add()
            for position, text, offsets in zip(positions, texts, tokens.offset_mapping, strict=True):
                if len(offsets) > room:
                    yield CutCaption(position, len(offsets) + self.tokens - room, text[offsets[room][0] :].strip())

    def sure_cuts(self, captions: Sequence[str]) -> Iterator[CutCaption]:
        """Yield those that are surely cut, without a tokenizer.

        A word takes a token at least, and in CLIP and BERT so does a run of punctuation.
        """
        is_short = self.encoder in _SHORT.values()
        pieces, room = (_WORD_OR_MARKS, self.tokens - 2) if is_short else (_WORD, self.tokens)
        for position, text in enumerate(captions):
            if len(starts := [match.start() for match in pieces.finditer(text)]) > room:
                yield CutCaption(position, len(starts) + self.tokens - room, text[starts[room] :])

    def _tokenizer(self, setup: TextSetup) -> Tokenizer:
        transformers = require("transformers", "text", "Counting tokens")
        pipeline = _pipeline(setup)
        inside = self.folder if pipeline.find(f"{self.folder}tokenizer_config.json") else ""
        folder = find_tokenizer(pipeline, inside)[0].parent
        with loading(folder, OPTION):
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def token_limits(setup: TextSetup) -> list[TokenLimit]:
    """Return a limit for each kind of encoder. SDXL's two split text alike."""
    method, limits = method_of(setup.family), dict[str, TokenLimit]()
    for number, classes in enumerate(method.towers):
        kind = next(iter(classes))
        name = _SHORT.get(kind) or ("T5" if kind == "t5" else "the language model")
        tokens = method.length(setup.max_tokens)
        if kind in _SHORT:  # a longer caption's tokens do not count its start and its end
            tokens = tokens + 2 if tokens in method.longer else _SHORT_TOKENS
        limits.setdefault(name, TokenLimit(name, tokens, f"tokenizer_{number + 1}/" if number else "tokenizer/"))
    return list(limits.values())


def _pipeline(setup: TextSetup) -> Folder:
    """Return the pipeline that has the tokenizers, since a single file holds none."""
    roots = [locate(each, OPTION) for each in locations_of(setup.location)]
    own = (SingleFile(root, setup.family.name).pipeline if is_single_file(root) else root for root in roots)
    return next(filter(None, own), None) or locate(str(setup.family.repo), OPTION)
