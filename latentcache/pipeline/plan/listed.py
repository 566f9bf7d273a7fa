"""What the newest snapshot lists."""

from dataclasses import dataclass, field

from latentcache.cache import Cache, Shard
from latentcache.executors.job import Job


@dataclass(frozen=True)
class Listed:
    tars: set[str] = field(default_factory=set)  # of every shard and companion
    # The rest holds only those that have this run's recipes.
    latents: set[Shard] = field(default_factory=set)
    companions: set[Shard] = field(default_factory=set)
    accompanied: set[str] = field(default_factory=set)  # the tars of the shards that have one of those companions

    @classmethod
    def of(cls, previous: Cache | None, job: Job) -> "Listed":
        if previous is None:
            return cls()
        snapshot, positions = previous.snapshot, range(len(previous.shards))
        shards = [previous.shard(position) for position in positions]
        listed = cls({shard.tar for shard in previous.listed()})
        if snapshot.recipe_id == job.recipe_id:
            listed.latents.update(shards)
        if snapshot.text and snapshot.text.recipe == job.text_recipe:
            listed.companions.add(snapshot.text.empty)
            for shard, companion in zip(shards, map(previous.companion, positions), strict=True):
                if companion:
                    listed.companions.add(companion)
                    listed.accompanied.add(shard.tar)
        return listed
