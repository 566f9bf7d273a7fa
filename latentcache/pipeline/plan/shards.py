"""Which small shards are merged: enough that a group keeps few, and so few that little is copied."""

from typing import NamedTuple

from latentcache.pipeline.plan.columns import Kept

UNDERSIZED = 0.5
_TINY = 1 / 16
_GROWTH = 2  # a shard joins only loose samples of about half its number or more, so it is seldom copied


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
    """Join a group's loose samples with the undersized among its shards, each given with its fullness.

    This run's tiny pieces always join, as they are deleted afterwards. So do all those of a new group that fits one
    shard, which then does not depend on how the work was shared. Any other shard joins only samples that are not much
    fewer and leave it room: a listed one stays on disk until `gc`, however often it is copied.
    """
    undersized = sorted((shard for shard in fullness if fullness[shard] < UNDERSIZED), key=fullness.__getitem__)
    pieces = [shard for shard in undersized if not shard.settled]
    is_new_and_small = not any(shard.settled for shard in fullness) and loose.fullness + sum(fullness.values()) <= 1
    founders = list(fullness) if is_new_and_small else [piece for piece in pieces if fullness[piece] <= _TINY]
    if not founders and not loose.samples:
        founders = pieces[:1]
    to_pack = LooseSamples(
        loose.samples + sum(len(piece.samples) for piece in founders),
        loose.fullness + sum(fullness[piece] for piece in founders),
        tuple(founders),
    )
    already_in = set(founders)
    for shard in undersized:
        if shard not in already_in and to_pack.admits(shard, fullness[shard]):
            to_pack = to_pack.joined_by(shard, fullness[shard])
    only_copies_one = len(to_pack.merged) == 1 and not loose.samples
    return loose if only_copies_one else to_pack
