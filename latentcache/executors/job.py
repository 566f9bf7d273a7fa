"""What the driver of a run tells every worker."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from latentcache.declarations import RunOptions
from latentcache.hashing import digest_json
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
    text_recipe: dict[str, Any] | None = None
    text_identity: dict[str, Any] | None = None  # of the encoders as given; a cache may know them by an older recipe
    embedding_bytes: int = 0  # the most that one caption takes in a companion
    vae: Any = None  # a location or a module
    text_encoder: Any = None
    remote_sources: bool = False
    headers_only: bool = False

    @property
    def recipe_id(self) -> bytes:
        return digest_json(self.recipe)
