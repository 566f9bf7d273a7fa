"""Which small shards are merged: enough that a group keeps few, and so few that little is copied."""

from typing import NamedTuple

from latentcache.pipeline.plan.columns import Kept

_UNDERSIZED = 0.5
_TINY = 1 / 16
_GROWTH = 2  # a shard joins a pool of about half its samples or more, so each is copied a few times only


class LooseSamples(NamedTuple):
    """Samples of one subset and bucket that are to be packed anew."""

    samples: int
    fullness: float  # in shards
    merged: tuple[Kept, ...] = ()  # the shards that have joined

    def joined_by(self, shard: Kept, fullness: float) -> "LooseSamples":
        return LooseSamples(self.samples + len(shard.samples), self.fullness + fullness, (*self.merged, shard))

    def admits(self, shard: Kept, fullness: float) -> bool:
        is_comparable = self.samples > 0 and len(shard.samples) <= _GROWTH * self.samples + 1
        return is_comparable and self.fullness + fullness <= 1


def merge(loose: LooseSamples, fullness: dict[Kept, float]) -> LooseSamples:
    """Pool a group's loose samples with the undersized among its shards, each given with its fullness.

    This run's tiny pieces always join, as they are deleted afterwards. Any other shard joins only a pool that is
    not much smaller and still has room: a listed one stays on disk until `gc`, however often it is copied.
    """
    undersized = sorted((shard for shard in fullness if fullness[shard] < _UNDERSIZED), key=fullness.__getitem__)
    pieces = [shard for shard in undersized if not shard.settled]
    founders = [piece for piece in pieces if fullness[piece] <= _TINY]
    if not founders and not loose.samples:
        founders = pieces[:1]
    pool = LooseSamples(
        loose.samples + sum(len(piece.samples) for piece in founders),
        loose.fullness + sum(fullness[piece] for piece in founders),
        tuple(founders),
    )
    pooled = set(founders)
    for shard in undersized:
        if shard not in pooled and pool.admits(shard, fullness[shard]):
            pool = pool.joined_by(shard, fullness[shard])
    only_copies_one = len(pool.merged) == 1 and not loose.samples
    return loose if only_copies_one else pool
