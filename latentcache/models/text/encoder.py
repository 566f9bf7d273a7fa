"""Turn captions into embeddings, in batches of similar lengths that fit the device."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from latentcache.errors import LatentCacheError, UsageError
from latentcache.models import weights
from latentcache.models.devices import MemoryCap, is_out_of_memory
from latentcache.models.families.text_method import Prompt, Tower
from latentcache.models.text.loading import is_on_disk, load_towers, width_of
from latentcache.models.text.setup import TextEncoders, TextFamily, method_of

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

Caption: TypeAlias = str | Prompt
T = TypeVar("T")
Tensors: TypeAlias = "dict[str, torch.Tensor]"
Convert: TypeAlias = "Callable[[list[Tensors]], list[Tensors]]"

_GPU_BATCH_TOKENS, _CPU_BATCH_TOKENS = 8192, 2048  # a CPU is fastest while a batch stays in its cache
_GROUP_BATCHES = 16  # that are sorted together, and pass through a layer together
_GROUP_BYTES = 3 << 30  # of their hidden states
_SIMILAR = 0.95  # a batch that is a quarter full takes no caption shorter than this share of its longest
_TOKEN_CHARACTERS = 16  # more than a token usually has
_TEMPLATE_TOKENS = 8  # about as many as follow a caption in a template
_COUNTS_KEPT = 16384
_FLOAT32_ERROR, _BFLOAT16_ERROR = 0.01, 0.05  # relative, between two runs of one encoder on different devices
_TOO_LARGE = (
    "The text encoders do not fit in the memory of {}. Use a larger GPU, a lower --max-tokens, or --device cpu."
)


@dataclass(frozen=True)
class Embedding:
    """One caption's tensors, without a batch axis."""

    tensors: Tensors
    truncated: bool


@dataclass(frozen=True)
class _Batch:
    captions: list[Caption]
    found: dict[Caption, Embedding]  # where their embeddings go


class TextEncoder:
    """A family's text encoders. Those of a loaded pipeline are used where they are, in the dtype that they have."""

    def __init__(
        self,
        family: TextFamily,
        location: TextEncoders,
        device: torch.device,
        max_tokens: int | None = None,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        """`check_stop` is called between batches and layers, and may raise."""
        from latentcache.models.text.placement import WeightPlacement

        self._method = method_of(family)
        self._length = self._method.length(max_tokens)
        self._towers, is_own = list(load_towers(family, location)), is_on_disk(location)
        if not is_own:  # a tokenizer keeps each call's settings, and its owner may be using it on another thread
            self._towers = [
                replace(tower, tokenizer=deepcopy(tower.tokenizer), second_tokenizer=deepcopy(tower.second_tokenizer))
                for tower in self._towers
            ]
        try:
            self._placement = WeightPlacement([tower.model for tower in self._towers if is_own], device, check_stop)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise LatentCacheError(_TOO_LARGE.format(device)) from error
        largest = max(self._towers, key=lambda tower: tower.parameter_count)
        self.device = largest.device
        self._state_bytes = width_of(largest.model.config.to_dict()) * largest.dtype.itemsize
        self._count_tokens = lru_cache(_COUNTS_KEPT)(partial(_count_tokens, largest, self._length))
        self._lock = threading.RLock()  # a stream's earlier loop may still be embedding ahead
        self._choose_sizes()

    @property
    def by_layer(self) -> bool:
        """Whether the layers pass through the device one at a time."""
        return self._placement.by_layer

    def groups(self, items: Iterable[T], captions_of: Callable[[T], Iterable[Caption]]) -> Iterator[list[T]]:
        """Yield the items in order, with as many captions at a time as are best encoded together."""
        group: list[T] = []
        tokens = 0
        for item in items:
            with self._lock:
                own = sum(map(self._tokens, captions_of(item)))
            if group and tokens + own > self._group_tokens:
                yield group
                group, tokens = [], 0
            group.append(item)
            tokens += own
        if group:
            yield group

    def encode(
        self,
        captions: Sequence[str],
        convert: Convert | None = None,
        references: Sequence[Sequence[Image]] | None = None,
    ) -> list[Embedding]:
        """Return an embedding for each caption, on the CPU. Equal captions are encoded once.

        `convert` is given each batch's tensors while they are on the device, and returns those to keep instead.
        `references` holds each caption's pictures, for a method that sees them.
        """
        given: Sequence[Caption] = captions
        if self._method.sees_references:
            given = [Prompt(*pair) for pair in zip(captions, references or [()] * len(captions), strict=True)]
        cap = MemoryCap(self.device)  # not for a stream, whose process is the training's
        cap.renew()
        try:
            return self.encode_each([given], lambda rows: _on_cpu(convert(rows) if convert else rows))[0]
        finally:
            cap.lift()

    def encode_each(self, lists: Sequence[Sequence[Caption]], convert: Convert = list) -> list[list[Embedding]]:
        """Encode several lists of captions, on the device. No batch mixes them, so none changes another's rounding."""
        if self._method.sees_references and any(isinstance(each, str) for captions in lists for each in captions):
            raise UsageError("This family's text encoder sees the references too. Encode with --text-embeddings.")
        found: list[dict[Caption, Embedding]] = [{} for _ in lists]
        with self._lock, _without_dropout(self._towers):
            while batches := [batch for pair in zip(lists, found, strict=True) for batch in self._batches(*pair)]:
                for group in self.groups(batches, lambda batch: batch.captions):
                    if not self._try(group, convert):
                        gc.collect()  # the failed batches' errors and frames hold each other, and their tensors
                        break
        return [[own[caption] for caption in captions] for captions, own in zip(lists, found, strict=True)]

    def reproduces(self, stored: dict[str, Tensors]) -> bool:
        """Return whether these captions get these tensors, as nearly as two devices agree."""
        import torch

        exact = all(tower.dtype == torch.float32 and tower.parameter_count <= weights.LARGE for tower in self._towers)
        tolerance = _FLOAT32_ERROR if exact else _BFLOAT16_ERROR
        for theirs, embedding in zip(stored.values(), self.encode(list(stored)), strict=True):
            ours = embedding.tensors
            if ours.keys() != theirs.keys() or any(_differ(ours[name], theirs[name], tolerance) for name in ours):
                return False
        return True

    def _choose_sizes(self) -> None:
        self._batch_tokens = _CPU_BATCH_TOKENS if self.device.type == "cpu" else _GPU_BATCH_TOKENS
        # Between two layers, a token holds its first state, its latest, and those that will be stored.
        token_bytes = (2 + self._method.layers) * self._state_bytes
        batches = _GROUP_BATCHES if self.by_layer or not self._method.padded else 2
        self._group_tokens = min(batches * self._batch_tokens, _GROUP_BYTES // token_bytes)

    def _tokens(self, caption: Caption) -> int:
        if isinstance(caption, Prompt):
            return self._count_tokens(caption.text) + self._method.extra_tokens * bool(caption.references)
        return self._length if self._method.padded else self._count_tokens(caption)

    def _batches(self, captions: Sequence[Caption], found: dict[Caption, Embedding]) -> Iterator[_Batch]:
        """Yield the captions that are not yet found, the longest first."""
        waiting = sorted(
            (each for each in dict.fromkeys(captions) if each not in found), key=self._tokens, reverse=True
        )
        batch: list[Caption] = []
        for caption in waiting:
            longest = self._tokens(batch[0]) if batch else 0
            is_shorter = self._tokens(caption) < _SIMILAR * longest
            if (len(batch) + 1) * longest > self._batch_tokens // (4 if is_shorter else 1):
                yield _Batch(batch, found)
                batch = []
            batch.append(caption)
        if batch:
            yield _Batch(batch, found)

    def _try(self, group: list[_Batch], convert: Convert) -> bool:
        """Encode some batches. If the device runs out of memory, plan to need less and return False."""
        try:
            self._placement.run([partial(self._encode_batch, batch, convert) for batch in group])
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            left = [batch.captions for batch in group if batch.captions[0] not in batch.found]
            under_way = left if self.by_layer else left[:1]
            if sum(map(len, under_way)) > 1:
                self._batch_tokens = max(len(batch) * self._tokens(batch[0]) for batch in under_way) // 2
                if self.by_layer:
                    self._group_tokens = sum(self._tokens(caption) for batch in left for caption in batch) // 2
            elif self._placement.make_room():
                self._choose_sizes()
            else:
                raise LatentCacheError(_TOO_LARGE.format(self.device)) from error
            return False
        return True

    def _encode_batch(self, batch: _Batch, convert: Convert) -> None:
        result = self._method.embed(batch.captions, self._length, *self._towers)
        stored = {name: self._checked(rows, batch.captions) for name, rows in result.rows.items()}
        rows = convert([dict(zip(stored, tensors, strict=True)) for tensors in zip(*stored.values(), strict=True)])
        batch.found.update(zip(batch.captions, map(Embedding, rows, result.truncated), strict=True))

    def _checked(self, rows: torch.Tensor | list[torch.Tensor], captions: list[Caption]) -> Sequence[torch.Tensor]:
        """Return one tensor of each caption in the method's dtype, after one check of them all on the device."""
        import torch

        if not rows[0].is_floating_point():
            return list(rows)
        dtype = getattr(torch, self._method.dtype)
        joined = (torch.cat(rows) if isinstance(rows, list) else rows).to(dtype)
        parts = joined.split(list(map(len, rows))) if isinstance(rows, list) else joined.unbind()
        # A NaN or an infinity shows in the extremes, which are found several times as fast as `isfinite` of all.
        if joined.numel() and not torch.stack(joined.aminmax()).isfinite().all():
            caption = next(text for text, part in zip(captions, parts, strict=True) if not part.isfinite().all())
            text = caption.text if isinstance(caption, Prompt) else caption
            raise LatentCacheError(
                f"The embedding of {text[:60]!r} is not finite in {self._method.dtype}. "
                "Check the text encoder's weights, and do not load it in float16."
            )
        return parts


def _count_tokens(tower: Tower, length: int, caption: str) -> int:
    """Return about how many tokens a caption costs. The method may clean it, and add a template."""
    ids = tower.tokenizer.encode(caption[: _TOKEN_CHARACTERS * length], verbose=False)
    return min(len(ids) + _TEMPLATE_TOKENS, length)


def _on_cpu(rows: list[Tensors]) -> list[Tensors]:
    """Fetch a batch's tensors with one copy for each dtype, since the host waits for every copy."""
    import torch

    moved = [dict(row) for row in rows]
    far = [(row, name) for row in moved for name, tensor in row.items() if not tensor.is_cpu]
    for dtype in {row[name].dtype for row, name in far}:
        alike = [(row, name) for row, name in far if row[name].dtype == dtype]
        flat = [row[name].flatten() for row, name in alike]
        for (row, name), part in zip(alike, torch.cat(flat).cpu().split(list(map(len, flat))), strict=True):
            row[name] = part.view(row[name].shape)
    return moved


def _differ(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> bool:
    if ours.shape != theirs.shape:
        return True
    return bool((ours.float() - theirs.float()).norm() > tolerance * theirs.float().norm())


@contextmanager
def _without_dropout(towers: list[Tower]) -> Iterator[None]:
    training = [module for tower in towers for module in tower.model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
