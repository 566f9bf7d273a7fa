"""What the newest snapshot lists."""

from collections import defaultdict

from latentcache.cache import Cache, Column, Shard


class Listed:
    def __init__(self, previous: Cache | None) -> None:
        self.tars: set[str] = set()  # of every shard and column shard
        self.by_recipe = defaultdict[bytes, set[Shard]](set)
        self._accompanied = dict[tuple[str, str | None, bytes], set[str]]()
        if previous is None:
            return
        shards = [previous.shard(position) for position in range(len(previous.shards))]
        self.by_recipe[previous.snapshot.recipe_id].update(shards)
        for column in previous.column_tables:
            column_tables = [previous.column_shard(position, column) for position in range(len(shards))]
            self.by_recipe[column.recipe_id].update(filter(None, [*column_tables, column.empty]))
            beside = zip(shards, column_tables, strict=True)
            self._accompanied[column.name, column.of, column.recipe_id] = {shard.tar for shard, has in beside if has}
        self.tars = {shard.tar for of_recipe in self.by_recipe.values() for shard in of_recipe}

    def accompanied(self, column: Column) -> set[str]:
        """The tars of the latent shards that have a column shard in this column, under its recipe."""
        return self._accompanied.get((column.name, column.of, column.recipe_id), set())
