"""Embed each batch's captions as it is made, where none are stored. Only a stream that does so imports this."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from latentcache.cache import Cache
from latentcache.cache.column import DEFAULT_TEXT
from latentcache.errors import UsageError
from latentcache.models.families import FAMILIES
from latentcache.models.text import ALONE, Embedding, TextEncoder, TextSetup
from latentcache.models.text.loading import is_alone
from latentcache.models.text.setup import TextFamily, method_of
from latentcache.stream.options import BatchOptions


class LiveText:
    """A stream's text encoders. They are loaded at once, so that a wrong one is refused before training begins."""

    def __init__(self, caches: Sequence[Cache], model: str, options: BatchOptions) -> None:
        self._setup, self._device, self._dtype = _setup(caches, model, options), options.device, options.dtype
        _ = self._encoder

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("_encoder", "_empty")}

    def embed(self, batches: Sequence[Sequence[str]]) -> Iterator[dict[str, Tensor]]:
        """Yield the tensors for each batch's captions. They depend on no other batch, so resuming is exact."""
        encoder = self._encoder
        groups = encoder.groups(batches, list) if encoder.by_layer else ([captions] for captions in batches)
        for group in groups:
            found = encoder.encode_each([list(filter(None, captions)) for captions in group])
            for captions, own in zip(group, map(iter, found), strict=True):
                rows = [(next(own) if caption else self._empty).tensors for caption in captions]
                yield {name: self._stack([row[name] for row in rows]) for name in rows[0]}

    @cached_property
    def _encoder(self) -> TextEncoder:
        return TextEncoder(self._setup.family, self._setup.location, self._device, self._setup.max_tokens)

    @cached_property
    def _empty(self) -> Embedding:
        return self._encoder.encode_each([[""]])[0][0]

    def _stack(self, rows: list[Tensor]) -> Tensor:
        """Pad with zeros to the longest, as for stored embeddings."""
        stacked = pad_sequence(rows, batch_first=True)
        return stacked.to(self._device, self._dtype if stacked.is_floating_point() else stacked.dtype)


def _setup(caches: Sequence[Cache], model: str, options: BatchOptions) -> TextSetup:
    """Choose the method: the family's, or else that for an encoder on its own. Follow the longest stored column."""
    family: TextFamily | None = FAMILIES.get(model)
    location = options.text_encoder
    if not (family and family.text):
        if not is_alone(location):
            raise UsageError(
                f"The {model} model has no way of its own to embed text, so it cannot run a pipeline's encoders.",
                "Give text_encoder= one model, such as 'google-t5/t5-small' or (tokenizer, model).",
            )
        family = ALONE
    elif family.text.sees_references:
        raise UsageError(
            f"The embeddings of {model} depend on the reference images, of which a cache holds only latents.",
            "Encode with --text-embeddings, and leave out text_encoder=.",
        )
    setups = [
        stored.as_in(column.recipe)
        for column in filter(None, (cache.snapshot.column(DEFAULT_TEXT) for cache in caches))
        if (stored := TextSetup.from_json(column.options)).family == family
    ]
    longest = max(setups, key=lambda each: method_of(each.family).length(each.max_tokens), default=None)
    setup = longest or TextSetup(family, location)
    return replace(setup, location=location, max_tokens=options.max_tokens or setup.max_tokens)
