"""A sample's key: a hash of its source's label, its name and its resolution."""

import numpy as np

from latentcache.hashing import digest, digest_rows


def name_id(label: str, name: str) -> bytes:
    return digest(f"{label}\0{name}".encode(errors="surrogatepass"))


def sample_keys(names: np.ndarray, resolution: int) -> np.ndarray:
    return digest_rows(b"%d:" % resolution, names)
