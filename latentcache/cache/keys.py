"""A sample's key: a hash of its source's label, its name and its resolution, and of a later clip's start."""

import numpy as np

from latentcache.hashing import digest, digest_rows


def name_id(label: str, name: str) -> bytes:
    return digest(f"{label}\0{name}".encode(errors="surrogatepass"))


def sample_keys(names: np.ndarray, resolution: int) -> np.ndarray:
    return digest_rows(b"%d:" % resolution, names)


def later_keys(keys: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Of clips that begin at these frames, given the keys of their videos' first."""
    return digest_rows(b"", keys, starts.astype("<i4"))
