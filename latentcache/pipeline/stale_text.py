"""When a field is replaced, the embeddings of its changed texts go in the same snapshot."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from latentcache.cache import Cache, Column
from latentcache.cache.fields.store import Fields
from latentcache.declarations import RunOptions
from latentcache.executors import ExecutorOptions, Executors
from latentcache.executors.job import Job
from latentcache.options import MODULE, Options
from latentcache.pipeline.accompanying import Companions
from latentcache.pipeline.embedding import FieldTexts
from latentcache.pipeline.gaps import embedding_gaps
from latentcache.pipeline.stored_rows import stored_rows
from latentcache.pipeline.summary import Gap


class Refreshed(NamedTuple):
    companions: dict[Column, np.ndarray]  # every column of the next snapshot
    gaps: list[Gap]


def refreshed_companions(cache: Cache, generation: int, fields: Fields, changed: Collection[str]) -> Refreshed:
    """`fields` are the next snapshot's. No model runs: a text that no donor has embedded is left without a value.

    The other embeddings are copied to the new companions, so that `gc` cannot take them before `add-text` runs.
    """
    headers = [column for column in cache.snapshot.columns if column.of in changed]
    if not headers:
        return Refreshed(dict(cache.companions), [])
    job, gaps = Job((), Options(), cache.storage, generation, RunOptions(progress=False)), []
    with Executors(ExecutorOptions("inline")) as executors:
        companions, (keys, shards) = Companions(job, executors.serving(job), cache), stored_rows(cache)
        for header in headers:
            column = companions.text_column(FieldTexts(header, fields, strict=True), keys, shards)
            companions.complete(column, None)
            was_object = header.options.get("text_encoder") == MODULE
            gaps += embedding_gaps(column, fields, "the text is new", needs_encoder=was_object)
    return Refreshed(companions.beside(cache), gaps)
