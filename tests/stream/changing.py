"""A cache that gains and loses numbered samples, and a job of several ranks in one process."""

import json
from itertools import groupby, islice

import safetensors.numpy

import latentcache as lc
from latentcache.cache import Sample, ShardWriter, Subset, history, layout, tables, writing
from latentcache.storage import open_storage
from tests.synthetic import description, draft, key, publish, real, tensor

BUCKETS = [(32, 16), (16, 48), (32, 32)]
REPEATS = {"cats": 1, "dogs": 2}


def subset_of(number):
    return "dogs" if number % 4 == 3 else "cats"


def bucket_of(number):
    return BUCKETS[2 if number % 23 == 22 else number % 5 % 2]


class ChangingCache:
    """Shards that hold only wanted samples stay, and the other samples are dealt into new ones at random."""

    def __init__(self, location, chance, channels=4, shard_samples=8):
        self.location, self.storage, self.numbers = location, open_storage(location), set()
        self._chance, self._shard_samples, self._shards = chance, shard_samples, {}
        subsets = [Subset(name, name, repeats, 64) for name, repeats in REPEATS.items()]
        self._header = draft(chance.sample(subsets, len(subsets)), channels)
        writing.claim(self.storage)

    def hold(self, numbers):
        def group(number):
            return subset_of(number), bucket_of(number)

        self.numbers = set(numbers)
        self._shards = {held: row for held, row in self._shards.items() if self.numbers.issuperset(held)}
        loose = sorted(self.numbers.difference(*self._shards))
        self._chance.shuffle(loose)
        for (subset, bucket), members in groupby(sorted(loose, key=group), group):
            while held := tuple(islice(members, self._shard_samples)):
                self._shards[held] = self._write(held, subset, bucket)
        publish(self.location, self._header, self._chance.sample([*self._shards.values()], len(self._shards)))
        return self

    def _write(self, numbers, subset, bucket):
        header, folder = self._header, layout.bucket_folder(*bucket)
        writer = ShardWriter(self.storage, folder, header.recipe_id, history.current_generation(self.storage))
        for n in numbers:
            tensors = safetensors.numpy.save({"latent": tensor(n, "latent", bucket, header.recipe["channels"])})
            writer.add(Sample.build(key(n), key(n), bytes(16), tensors, description(n, bucket), f"{n}"))
        return tables.shard_row(writer.close(), [each.name for each in header.subsets].index(subset), bucket)


class Job:
    def __init__(self, caches, ranks=1, state=None, **options):
        options = {"batch_size": 2} | options
        self.streams = [lc.LatentStream(caches, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
        for stream in self.streams if state else ():
            stream.load_state_dict(state)
        self._steps = zip(*self.streams, strict=True)

    def take(self, steps=None):
        """The real samples of the loop's next steps, on all ranks."""
        return [number for batches in islice(self._steps, steps) for number in real(batches)]

    @property
    def steps_left(self):
        return len(self.streams[0]) - self.streams[0].step

    def refresh(self):
        return [stream.refresh() for stream in self.streams]

    def state(self):
        (text,) = {json.dumps(stream.state_dict()) for stream in self.streams}
        return json.loads(text)
