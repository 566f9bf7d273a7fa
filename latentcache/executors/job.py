"""What the driver of a run tells every worker."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from latentcache.declarations import RunOptions
from latentcache.hashing import digest_json
from latentcache.models.features import FeatureJob
from latentcache.options import Options
from latentcache.sources import Source
from latentcache.storage import Storage, open_storage


@dataclass(frozen=True)
class Job:
    sources: Sequence[Source]
    options: Options
    storage: Storage = field(default_factory=lambda: open_storage(os.devnull))
    generation: int = 0
    run: RunOptions = field(default_factory=RunOptions)
    recipe: dict[str, Any] = field(default_factory=dict)
    companion_bytes: int = 0  # the room that a latent shard leaves for each of its samples' text embeddings
    vae: Any = None  # a location or a module
    features: Sequence[FeatureJob] = ()
    loaded_encoders: Mapping[bytes, object] = field(default_factory=dict)  # text encoders, by their recipe's id
    remote_sources: bool = False
    headers_only: bool = False

    @property
    def recipe_id(self) -> bytes:
        return digest_json(self.recipe)
