"""What every export needs: a local folder, a resolution that the cache has, and files that appear whole."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from latentcache.cache import Cache
from latentcache.errors import LatentCacheError, UsageError
from latentcache.storage import Location, is_remote
from latentcache.storage.base import disk_errors


def local_folder(folder: Location, trainer: str) -> Path:
    if is_remote(folder):
        raise UsageError(f"{trainer} reads its latents from a disk, and {folder} is a URL. Give a local folder.")
    return Path(folder)


def held_resolutions(cache: Cache, asked: int | None) -> list[int]:
    """Return all the resolutions that the cache has, or the one that is asked for."""
    held = sorted({cache.snapshot.subsets[subset].resolution for subset in np.unique(cache.shards["subset"])})
    if asked is not None and asked not in held:
        raise UsageError(f"{cache.storage.root} has no latents at resolution {asked}. {how_to_choose(held)}")
    return held if asked is None else [asked]


def how_to_choose(resolutions: list[int]) -> str:
    return f"Choose one of {', '.join(map(str, resolutions))} with --resolution."


def replace_file(path: Path, data: bytes | memoryview) -> None:
    """Write a file whole or not at all, since a trainer stops at a truncated one."""
    staged = path.with_name(f".latentcache-{os.getpid()}.part")
    try:
        with disk_errors("write", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            staged.write_bytes(data)
            staged.replace(path)
    finally:
        with suppress(OSError):
            staged.unlink()


def refuse_references(cache: Cache, trainer: str) -> None:
    """Stop if a cache has references, since the trainer would learn the edits without their inputs."""
    if cache.has_references:
        raise LatentCacheError(
            f"{cache.storage.root} holds references, and the files of {trainer} have no place for them. "
            "Train from it with lc.LatentStream, or export a cache that has none."
        )
