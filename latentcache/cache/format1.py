"""Format 1's header and shard table, in the shapes of format 2. No other file knows how they differ."""

import posixpath
from typing import Any

import numpy as np

from latentcache.cache.column import CAPTION, TEXT
from latentcache.cache.sample import LATENT, LOGVAR, MASK, PAIR, PAIR_LOGVAR


def upgraded_header(header: dict[str, Any]) -> dict[str, Any]:
    """It tells its tensors and its sources by its options alone, and has at most one column."""
    options, text = header["options"], header["text"]
    return header | {
        "tensors": _tensors_of(header["recipe"], options),
        "buckets": {},
        "subsets": [subset | {"source": _source_of(subset["group"], options)} for subset in header["subsets"]],
        "columns": [text | {"name": "text", "kind": TEXT, "of": CAPTION, "options": {}}] if text else [],
        "fields": None,
    }


def upgraded_table(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """It has stills alone, and the first version of the index."""
    count, size = arrays["count"], arrays["text_size"]
    version = np.ones(count.shape, "<u2")
    companions = {name: arrays[f"text_{name}"] for name in ("name", "size", "hash")}
    companions |= {"tensor_count": np.ones_like(count), "version": version, "lacking": count * (size == 0)}
    added = {"frames": np.ones_like(count), "version": version, "variants": np.zeros_like(version)}
    return arrays | added | {f"columns.0.{name}": array for name, array in companions.items()}


def _tensors_of(recipe: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    logvar, pairs = recipe.get("logvar"), options.get("pairs")
    has = {LATENT: True, LOGVAR: logvar, PAIR: pairs, PAIR_LOGVAR: pairs and logvar, MASK: options.get("masks")}
    variants = int(options.get("crops", 1)) * (2 if options.get("flip") else 1)
    return {"kinds": [kind for kind in has if has[kind]], "variants": variants}


def _source_of(group: str, options: dict[str, Any]) -> str:
    """Among several sources, a group's name begins with its source's label."""
    namings, places = options.get("source_names", []), options.get("sources", [])
    if len(places) == 1:
        return namings[0]["name"] if namings else posixpath.basename(places[0].rstrip("/"))
    labels = [naming["labels"][0] for naming in namings if f"{group}/".startswith(f"{naming['labels'][0]}/")]
    return max(labels, key=len, default=group.partition("/")[0])
