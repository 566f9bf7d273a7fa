"""How often an epoch holds the samples of each subset, as the cache's repeats and the stream's options decide."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from latentcache.cache import Subset
from latentcache.errors import UsageError
from latentcache.stream.options import SelectionOptions

_MAX_EPOCH = 1 << 50  # `permute` takes square roots in floating point
_LISTED = 20


class MixedSubset(NamedTuple):
    """A subset of one of the caches."""

    label: str  # of its cache; empty if there is only one
    subset: Subset

    @property
    def name(self) -> str:
        return f"{self.label}/{self.subset.name}" if self.label else self.subset.name

    def answers_to(self, name: str) -> bool:
        resolution = f"@{self.subset.resolution}"
        names = [*self.subset.names, resolution]
        if self.label:
            names += [self.label, self.label + resolution, *(f"{self.label}/{own}" for own in self.subset.names)]
        return name in names


def require_held_out(subsets: list[MixedSubset], subset_of_shard: np.ndarray) -> None:
    if not np.array([mixed.subset.validation for mixed in subsets], bool)[subset_of_shard].any():
        raise UsageError("The cache has no validation samples. Make some with `latentcache encode --validation 0.01`.")


def rates_of(subsets: list[MixedSubset], counts: np.ndarray, selection: SelectionOptions) -> np.ndarray:
    """How many times an epoch holds each sample of each subset; 0 leaves it out."""
    eligible = np.array([mixed.subset.validation == selection.validation for mixed in subsets], bool)
    rates = eligible * np.array([1.0 if selection.validation else mixed.subset.repeats for mixed in subsets])
    if selection.subsets is not None:
        rates *= _named_by(subsets, eligible, selection.subsets) >= 0
    if selection.repeats:
        named_by = _named_by(subsets, eligible, selection.repeats)
        repeats = np.array([*selection.repeats.values()], float)
        rates = np.where((named_by >= 0) & (rates > 0), repeats[named_by], rates)
    if selection.weights:
        named_by = _named_by(subsets, eligible, selection.weights)
        unnamed = np.flatnonzero((named_by < 0) & (rates * counts > 0))
        if len(unnamed):
            raise UsageError(f"weights lacks the subset {subsets[unnamed[0]].name!r}. Give it one; 0 leaves it out.")
        weights = np.array([*selection.weights.values()], float)
        rates = rates * _stretches(named_by, rates * counts, weights)
    if (rates * counts).sum() > _MAX_EPOCH:
        raise UsageError("An epoch would hold more than 2^50 samples. Lower the repeats, or even out the weights.")
    return rates


def _stretches(named_by: np.ndarray, samples: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """By how much to repeat each subset to reach its share, in the shortest epoch that still holds every sample."""
    named = named_by >= 0
    samples_of_name = np.bincount(named_by[named], samples[named], len(weights))
    weight_per_sample = np.divide(weights, samples_of_name, out=np.zeros(len(weights)), where=samples_of_name > 0)
    lightest = weight_per_sample[weight_per_sample > 0].min(initial=np.inf)
    return weight_per_sample[named_by] / lightest


def _named_by(subsets: list[MixedSubset], eligible: np.ndarray, names: Iterable[str]) -> np.ndarray:
    """For each subset, the position of the last name that it answers to, or -1."""
    named_by = np.full(len(subsets), -1)
    for position, name in enumerate(names):
        matches = eligible & np.array([mixed.answers_to(name) for mixed in subsets], bool)
        if not matches.any():
            known = [repr(mixed.name) for mixed, usable in zip(subsets, eligible, strict=True) if usable]
            more = ", ..." if len(known) > _LISTED else ""
            hint = " For held-out samples, pass validation=True." if not eligible.all() else ""
            raise UsageError(f"There is no subset {name!r}. Choose from {', '.join(known[:_LISTED])}{more}.{hint}")
        named_by[matches] = position
    return named_by
