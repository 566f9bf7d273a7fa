"""A stream's arguments: its options, checked once, and its caches, opened and labelled."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import fsum, isfinite
from numbers import Real
from os import PathLike
from typing import Any

import torch

from latentcache.cache import Cache
from latentcache.checks import check_choice, number, whole_number
from latentcache.errors import UsageError, cause_of
from latentcache.storage import Location

Batch = dict[str, Any]

_MOST_TOKENS = torch.iinfo(torch.int32).max  # in a pack, whose `cu_seqlens` counts them

OneCache = Location | Cache
Caches = OneCache | Sequence[OneCache] | Mapping[str, OneCache]


@dataclass(frozen=True, kw_only=True)
class SelectionOptions:
    """Which samples an epoch holds, how often, and how they are listed before the shuffle."""

    subsets: Sequence[str] | None = None
    repeats: Mapping[str, float] | None = None
    weights: Mapping[str, float] | None = None
    validation: bool = False
    where: str | None = None
    selection: Location | None = None
    order: str = "stored"

    def __post_init__(self) -> None:
        check_choice("order", self.order, ("stored", "key"))
        if self.where is not None and not (isinstance(self.where, str) and self.where.strip()):
            raise UsageError(f"where must be an SQL condition such as 'aesthetic > 5', not {self.where!r}.")
        if self.selection is not None and not isinstance(self.selection, str | PathLike):
            raise UsageError(f"selection must be the path or address that save_selection got, not {self.selection!r}.")
        if self.where is not None and self.selection is not None:
            raise UsageError("Give where or selection, not both: a selection is the stored result of a where.")
        for name in ("repeats", "weights"):
            values = getattr(self, name)
            if values is not None and not (isinstance(values, Mapping) and all(map(_is_amount, values.values()))):
                raise UsageError(f"{name} must map names of subsets to numbers of 0 or more, not {values!r}.")
        if self.repeats and self.weights:
            raise UsageError("Give repeats or weights, not both: each decides how often a subset appears.")


@dataclass(frozen=True, kw_only=True)
class ScheduleOptions:
    """How an epoch is cut into steps."""

    batch_size: int | None
    token_budget: int | None
    patch_size: int
    seed: int
    shuffle: bool
    leftovers: str | None
    run_length: int
    largest_first: bool
    same_bucket: bool = True
    pack: bool = False

    def __post_init__(self) -> None:
        given = [name for name in ("batch_size", "token_budget") if getattr(self, name) is not None]
        for name in (*given, "patch_size", "run_length", "seed"):
            plain_int = whole_number(name, getattr(self, name), least=0 if name == "seed" else 1)
            object.__setattr__(self, name, plain_int)  # these go into JSON, which takes no numpy integer
        if self.leftovers is not None:
            check_choice("leftovers", self.leftovers, ("short", "pad", "drop"))
        if self.pack and self.token_budget is None:
            raise UsageError("pack=True fills a budget of tokens. Give one, as in token_budget=16384.")
        if self.pack:
            whole_number("token_budget", self.token_budget, least=1, most=_MOST_TOKENS)


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """What a batch holds, and where."""

    model: str | None
    posterior: str
    metadata: tuple[str, ...]
    text_embeddings: bool | None
    text: str | None
    text_encoder: object  # if embeddings are computed, and not read
    max_tokens: int | None
    features: tuple[str, ...]
    captions: Mapping[str, float]  # each field's share
    caption_dropout: float
    pick_line: bool
    shuffle_tags: bool
    keep_tags: int
    pack_patch: int | None  # the side of a token, if batches are packs
    device: torch.device
    dtype: torch.dtype
    transform: Callable[[Batch], object] | None

    def __post_init__(self) -> None:
        check_choice("posterior", self.posterior, ("mean", "sample"))
        if self.text is not None and not isinstance(self.text, str):
            raise UsageError(f"text must be the name of one column of text embeddings, not {self.text!r}.")
        if self.text is not None and self.text_embeddings is False:
            raise UsageError(f"text={self.text!r} reads cached embeddings. Leave out text_embeddings=False.")
        self._check_live_text()
        if not isinstance(self.caption_dropout, bool):  # which count as 0 and 1
            number("caption_dropout", self.caption_dropout, most=1)
        if whole_number("keep_tags", self.keep_tags, least=0) and not self.shuffle_tags:
            raise UsageError("keep_tags does nothing alone. Add shuffle_tags=True.")
        if not (isinstance(self.dtype, torch.dtype) and self.dtype.is_floating_point):
            raise UsageError(f"dtype must be a floating-point type such as torch.bfloat16, not {self.dtype!r}.")
        if self.transform is not None and not callable(self.transform):
            raise UsageError(f"transform must be a function of a batch, not {self.transform!r}.")

    def _check_live_text(self) -> None:
        if self.max_tokens is not None:
            object.__setattr__(self, "max_tokens", whole_number("max_tokens", self.max_tokens, least=2))
            if self.text_encoder is None:
                raise UsageError("max_tokens cannot change cached embeddings. Add text_encoder=, or leave it out.")
        if self.text_encoder is not None:
            if self.text is not None or self.text_embeddings:
                cached = "text_embeddings=True" if self.text is None else f"text={self.text!r}"
                raise UsageError(f"Give text_encoder or {cached}, not both: one computes embeddings, one reads them.")
            object.__setattr__(self, "text_embeddings", False)


@dataclass(frozen=True, kw_only=True)
class PrefetchOptions:
    """How far ahead, and how widely, a stream reads."""

    threads: int | None
    read_ahead_mb: int

    def __post_init__(self) -> None:
        whole_number("read_ahead_mb", self.read_ahead_mb, least=1)
        if self.threads is not None:
            whole_number("threads", self.threads, least=1)


def names(name: str, value: str | Sequence[str]) -> tuple[str, ...]:
    """Return one name or several as a tuple."""
    if isinstance(value, str):
        return (value,)
    if not (isinstance(value, list | tuple | set) and all(isinstance(item, str) for item in value)):
        raise UsageError(f"{name} must be a name or a list of names, not {value!r}.")
    return tuple(value)


def caption_shares(captions: str | Mapping[str, float]) -> dict[str, float]:
    """Return shares that add up to 1, sorted by field so that the order of a dict changes no choice."""
    if isinstance(captions, str):
        return {captions: 1.0}
    if not (
        isinstance(captions, Mapping)
        and all(isinstance(field, str) and _is_amount(share) for field, share in captions.items())
        and any(captions.values())
    ):
        raise UsageError(
            "captions must be a field's name, or map fields to their shares, as in "
            f"{{'caption': 0.1, 'recaption': 0.9}}, not {captions!r}."
        )
    total = fsum(captions.values())
    return {field: float(share) / total for field, share in sorted(captions.items()) if share}


def find_device(name: str | int | torch.device | None) -> torch.device:
    """Return the device with its index filled in: a new thread starts on the first GPU, whichever this one has set."""
    try:
        return torch.empty(0, device="cpu" if name is None else name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = cause_of(error)
        raise UsageError(f"device={name!r} cannot be used here ({cause}). Leave it out for the CPU.") from None


def _is_amount(value: object) -> bool:
    return isinstance(value, Real) and isfinite(value) and float(value) >= 0


def open_caches(caches: Caches, snapshot: int | str | None) -> dict[str, Cache]:
    """Open the caches, by label: none for a lone cache, their folders for a list, and their keys for a dict."""
    if isinstance(caches, Mapping):
        opened = {str(label): _open(cache, snapshot) for label, cache in caches.items()}
    elif isinstance(caches, list | tuple):
        opened = _label([_open(cache, snapshot) for cache in caches])
    else:
        opened = {"": _open(caches, snapshot)}
    if not opened:
        raise UsageError("A stream needs at least one cache.")
    return opened


def any_unpinned(caches: Caches) -> bool:
    """Return whether any cache is a path, which leads to the newest snapshot. An open cache stays on its own."""
    if isinstance(caches, Mapping):
        caches = list(caches.values())
    if isinstance(caches, list | tuple):
        return not all(isinstance(cache, Cache) for cache in caches)
    return not isinstance(caches, Cache)


def _open(cache: object, snapshot: int | str | None) -> Cache:
    if isinstance(cache, Cache):
        return cache if snapshot is None else Cache(cache.storage, snapshot)
    if not isinstance(cache, str | os.PathLike):
        raise UsageError(f"A cache is a path, a URL or what lc.open returns, not {type(cache).__name__}.")
    return Cache(cache, snapshot)


def _label(caches: list[Cache]) -> dict[str, Cache]:
    if len(caches) == 1:
        return {"": caches[0]}
    labels = [os.path.basename(cache.storage.root) for cache in caches]
    if len(set(labels)) < len(labels):
        labels = [str(position) for position in range(len(caches))]
    return dict(zip(labels, caches, strict=True))
