"""Set the mean and the deviation by which a custom VAE's latents are normalised. Latents are stored raw, and stay."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from latentcache.arrays import random_rows, split_by
from latentcache.cache.cache import Cache, held_out_shards
from latentcache.cache.reader import read_rows, read_samples
from latentcache.cache.sample import LATENT, Sample, tensor_name
from latentcache.cache.writing import Change, Commit, conflict
from latentcache.checks import boolean, whole_number
from latentcache.errors import LatentCacheError, UsageError
from latentcache.models.families import CUSTOM
from latentcache.normalisation import Normalisation
from latentcache.progress import progress_bar
from latentcache.storage import Location
from latentcache.threads import in_threads

_SAMPLES = 10_000
_THREADS = 8
_DIGITS = 6  # of a measured number, so that it can be given to another cache as it is printed
_LARGEST = float(np.finfo(np.float32).max)  # batches are normalised in float32


@dataclass(frozen=True)
class Normalised:
    snapshot: int
    published: bool  # False if the cache had these numbers already
    mean: list[float]  # for each channel
    std: list[float]
    measured: int  # samples


class _ChannelSums(NamedTuple):
    """Some values of each channel."""

    size: int
    mean: np.ndarray
    squares: np.ndarray  # the sum of their squared distances from the mean

    def joined(self, other: "_ChannelSums") -> "_ChannelSums":
        size, gap = self.size + other.size, other.mean - self.mean
        squares = self.squares + other.squares + gap**2 * (self.size * other.size / size)
        return _ChannelSums(size, self.mean + gap * (other.size / size), squares)


_NO_VALUES = _ChannelSums(0, np.zeros(1), np.zeros(1))


def normalise(
    cache: Location | Cache,
    mean: Any = None,
    std: Any = None,
    *,
    samples: int | None = None,
    reset: bool = False,
    progress: bool = True,
) -> Normalised:
    """Publish a snapshot of a custom VAE's cache whose batches are (latent - mean) / std. It needs no source or VAE.

    Each is a number, or one for each channel. Without them, they are measured on `samples` training samples, by default
    10,000. `reset` goes back to the VAE's own constants.
    """
    is_given, reset = mean is not None or std is not None, boolean("reset", reset)
    if is_given + reset + (samples is not None) > 1:
        raise UsageError("Give only one of --mean with --std, --samples and --reset.")
    if is_given and (mean is None or std is None):
        raise UsageError("Give --mean and --std together, or neither to measure them.")
    most = _SAMPLES if samples is None else whole_number("--samples", samples)

    with Commit.open_existing(cache, leased=True) as commit:
        first, measured = commit.cache.snapshot, 0
        if first.model != CUSTOM.name:
            raise UsageError(
                f"{commit.storage.root} is for {first.model}, whose denoiser needs its VAE's own normalisation.",
                "To set another, encode a cache with --model custom; --reuse spares the latents.",
            )
        wanted = first.vae_normalisation
        channels = first.recipe["channels"] * wanted.fold**2
        if reset:
            mean, std = wanted.shift, [1 / scale for scale in wanted.scale]
        elif not is_given:
            mean, std, measured = _measure(commit.cache, most, progress)
        mean, std = _by_channel("--mean", mean, channels), _by_channel("--std", std, channels)
        if not reset:
            wanted = _standardising(wanted, mean, std)

        def attempt() -> Normalised:
            base = commit.cache
            if not base.snapshot.has_vae_of(first):
                raise conflict(commit.storage, "it has another VAE")
            if base.snapshot.normalisation == wanted:
                return Normalised(base.snapshot.number, False, mean, std, measured)
            header = replace(base.snapshot, normalisation=wanted)
            change = Change(header, base.shards, header.skipped, base.column_tables, edits_normalisation=True)
            return Normalised(*commit.publish(change, always=True), mean, std, measured)

        return commit.retry(attempt)


def _by_channel(flag: str, values: Any, channels: int) -> list[float]:
    """Return a float for each channel from a number, a list, or an array or tensor of any shape."""
    try:
        numbers = np.array(values.tolist() if hasattr(values, "tolist") else values, np.float64).ravel()
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{flag} must be numbers, not {values!r:.200}.") from None
    if len(numbers) not in (1, channels):
        raise UsageError(f"{flag} has {len(numbers)} numbers. Give one, or one for each of the {channels} channels.")
    if not (abs(numbers) <= _LARGEST).all():
        raise UsageError(f"{flag} must be finite numbers, not {values!r:.200}.")
    return np.broadcast_to(numbers, channels).tolist()


def _standardising(own: Normalisation, mean: list[float], std: list[float]) -> Normalisation:
    if min(std) < 1 / _LARGEST:
        raise UsageError(f"--std must be above 0, and that of channel {std.index(min(std))} is {min(std):g}.")
    return replace(own, shift=tuple(mean), scale=tuple(1 / each for each in std))


def _measure(cache: Cache, most: int, progress: bool) -> tuple[list[float], list[float], int]:
    """Return each channel's mean and deviation over all positions of some training samples, and how many those were."""
    counts = np.where(held_out_shards(cache), 0, cache.shards["count"]).astype(np.int64)
    if not counts.any():
        raise UsageError(f"{cache.storage.root} has no training samples to measure.", "Give --mean and --std.")
    shards, chosen = random_rows(counts, most)
    fold, moments = cache.snapshot.normalisation.fold, _NO_VALUES

    def of_shard(position: int, rows: np.ndarray) -> tuple[int, _ChannelSums]:
        shard, found, first = cache.shard(position), _NO_VALUES, int(rows[0])
        index = read_rows(cache.storage, shard, first, int(rows[-1]) + 1)
        for sample in read_samples(cache.storage, shard, index[rows - first]):
            found = found.joined(_moments_of(sample, fold))
        return len(rows), found

    with progress_bar("Measuring", len(chosen), "samples", progress) as bar:
        for count, found in in_threads(lambda each: of_shard(*each), split_by(shards, chosen), _THREADS):
            moments = moments.joined(found)
            bar.update(count)
    std = np.sqrt(moments.squares / moments.size)
    if not (std > 0).all():
        raise LatentCacheError(
            f"Channel {np.argmin(std > 0)} of {cache.storage.root} has no deviation to divide by.",
            "Give --mean and --std.",
        )
    return _rounded(moments.mean), _rounded(std), len(chosen)


def _moments_of(sample: Sample, fold: int) -> _ChannelSums:
    latent = sample.arrays()[tensor_name(LATENT, 0)].astype(np.float64)
    channels, *_, width = latent.shape
    blocks = latent.reshape(channels, -1, fold, width // fold, fold)
    values = blocks.transpose(0, 2, 4, 1, 3).reshape(channels * fold**2, -1)
    return _ChannelSums(values.shape[1], values.mean(1), values.var(1) * values.shape[1])


def _rounded(numbers: np.ndarray) -> list[float]:
    return [float(f"{number:.{_DIGITS}g}") for number in numbers]
