"""The columns beside the latents, each brought in step with the next snapshot's shards."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from latentcache.cache import Cache, Column
from latentcache.executors import Executors
from latentcache.executors.job import Job
from latentcache.pipeline.build import Build
from latentcache.pipeline.plan.companions import CompanionColumn
from latentcache.pipeline.plan.donors import Donors
from latentcache.pipeline.plan.listed import Listed
from latentcache.pipeline.plan.text import TextColumn, Texts
from latentcache.pipeline.write.making import Maker
from latentcache.storage import Storage

B = TypeVar("B", bound=CompanionColumn)


class Companions:
    def __init__(self, job: Job, executors: Executors, previous: Cache | None, reuse: Sequence[Storage] = ()) -> None:
        self._job, self._executors, self._storages = job, executors, [job.storage, *reuse]
        self.listed = Listed(previous)
        self.tables: dict[Column, np.ndarray] = {}  # of the columns that are complete, as `publish` takes them
        self._donors: dict[bytes, Donors] = {}
        self._builds: list[Build] = []

    def donors(self, header: Column) -> Donors:
        """Columns of one recipe give to each other."""
        recipe_id = header.recipe_id
        if recipe_id not in self._donors:
            self._donors[recipe_id] = Donors(self._storages, header.folder, recipe_id, self.listed.by_recipe[recipe_id])
        return self._donors[recipe_id]

    def text_column(self, texts: Texts, keys: np.ndarray, shards: list[np.ndarray]) -> TextColumn:
        return TextColumn(self._job, self.listed, self.donors(texts.header), texts, keys, shards)

    def complete(self, column: B, maker: Maker | None) -> Build[B]:
        """Without a maker, a value that no donor has is left out."""
        build = Build(column, maker, self._executors)
        header, table = column.listing([kept.donor.shard for kept in build.complete()])
        self.tables[header] = table
        self._builds.append(build)
        return build

    def beside(self, cache: Cache) -> dict[Column, np.ndarray]:
        """The cache's columns, with those that are complete here in their places."""
        both = [*cache.companions.items(), *self.tables.items()]
        return dict({(column.name, column.of): (column, table) for column, table in both}.values())

    def retire(self) -> None:
        """After publishing. What looks like a spare piece to one column may be another's companion."""
        listed = {kept.donor.shard.tar for build in self._builds for kept in build.plan.kept}
        for build in self._builds:
            build.retire(spare=listed)
