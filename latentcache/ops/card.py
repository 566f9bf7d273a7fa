"""A published cache's dataset card. Its `configs` tell `datasets` which tars hold the samples of each split."""

import json
import re
import string
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import yaml

from latentcache.cache.cache import Cache, held_out_shards
from latentcache.cache.index import Shard
from latentcache.errors import MissingError
from latentcache.hashing import digest
from latentcache.phrases import counted, plain
from latentcache.storage import Storage

README = "README.md"
CONFIGS = ".huggingface.yaml"  # `datasets` and the Hub read it after the README's own header
_SEAL = "Written by latentcache, which replaces this file unless it has been edited:"
_COMMENTS = {README: "<!-- {} -->\n", CONFIGS: "# {}\n"}
_LONGEST_CARD = 512 << 20
_MOST_ROWS = 100
# Stated, as `datasets` would otherwise expect all samples to have the metadata of the first five.
_MEMBERS = {"safetensors": "binary", "json": "json", "txt": "string", "__key__": "string", "__url__": "string"}
_MARKUP = re.compile(f"[{re.escape(string.punctuation)}]")


def write_card(cache: Cache) -> str | None:
    """Write the card, and return the name of the file that holds its configs. A user's own file is left alone."""
    storage, configs = cache.storage, yaml.safe_dump(_front_matter(cache), sort_keys=False)
    page = "".join(f"{line}\n" for line in _page(cache))
    if _replace(storage, README, f"---\n{configs}---\n\n{page}\n"):
        if storage.exists(CONFIGS) and _may_replace(storage, CONFIGS):
            storage.delete(CONFIGS)
        return README
    return CONFIGS if _replace(storage, CONFIGS, configs) else None


def remove_card(storage: Storage) -> None:
    """Delete a card that nobody has edited."""
    for name in (README, CONFIGS):
        if storage.exists(name) and _may_replace(storage, name):
            storage.delete(name)


def _replace(storage: Storage, name: str, text: str) -> bool:
    if not _may_replace(storage, name):
        return False
    storage.write(name, _sealed(name, text.encode()))
    return True


def _may_replace(storage: Storage, name: str) -> bool:
    """Tell whether a file is absent, or is a card that still has the checksum in its last line."""
    with suppress(MissingError):
        data = storage.read(name, 0, _LONGEST_CARD).replace(b"\r\n", b"\n")  # as git checks it out on Windows
        return data == _sealed(name, data[: -len(_sealed(name, b""))])
    return not storage.exists(name)


def _sealed(name: str, body: bytes) -> bytes:
    return body + _COMMENTS[name].format(f"{_SEAL} {digest(body).hex()}").encode()


def _front_matter(cache: Cache) -> dict[str, object]:
    """Return what `datasets` reads. Each tar is named, since a pattern would also take those of other snapshots."""
    configs, infos = [], []
    for name, shard_at in _columns(cache).items():
        if splits := _splits(cache, shard_at):
            data_files = [{"split": split, "path": tars} for split, tars in splits.items()]
            features = [{"name": member, "dtype": dtype} for member, dtype in _MEMBERS.items()]
            configs.append({"config_name": name, "data_files": data_files})
            infos.append({"config_name": name, "features": features})
    return {"configs": configs, "dataset_info": infos, "tags": ["latentcache", "webdataset"]}


def _columns(cache: Cache) -> dict[str, Callable[[int], Shard | None]]:
    """Return the way to each column's shards, by its config's name, which `datasets` makes a folder of."""
    columns: dict[str, Callable[[int], Shard | None]] = {"default": cache.shard}
    for column in cache.column_tables:
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", column.label)[:100]
        while name in columns:
            name += "_"
        columns[name] = partial(cache.column_shard, column=column)
    return columns


def _splits(cache: Cache, shard_at: Callable[[int], Shard | None]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {"train": [], "validation": []}
    for position, held_out in enumerate(held_out_shards(cache).tolist()):
        if shard := shard_at(position):
            splits["validation" if held_out else "train"].append(shard.tar)
    return {name: tars for name, tars in splits.items() if tars}


def _page(cache: Cache) -> Iterator[str]:
    snapshot, shards = cache.snapshot, cache.shards
    held_out = int(shards["count"][held_out_shards(cache)].sum())
    yield f"# VAE latents for {_text(snapshot.model)}\n"
    yield (
        f"{counted(len(cache), 'sample')}{f', {held_out:,} of them held out for validation' if held_out else ''}. "
        f"This is snapshot {snapshot.number} of a latentcache cache: WebDataset tars with safetensors inside.\n"
    )
    yield '```python\nimport latentcache as lc\n\nfor batch in lc.LatentStream("this-folder", batch_size=8):'
    yield '    batch["latents"], batch["captions"]\n```\n'
    yield "`datasets.load_dataset` gives a row for each sample, with its latent as stored. To normalise one, apply"
    yield "`pixel_unshuffle` by `fold`, subtract `shift` and multiply by `scale`."
    if snapshot.normalisation.channels_last:
        yield "The folded channels go by (row, column, channel), so reorder them after `pixel_unshuffle`."
    tensors = {"tensors": snapshot.kinds, "variants": snapshot.variants}
    recipe = snapshot.recipe | tensors | snapshot.normalisation.to_json()
    yield from _table("Recipe", ["Part", "Value"], [(part, json.dumps(value)) for part, value in recipe.items()])
    counts = np.bincount(shards["subset"], shards["count"], len(snapshot.subsets)).astype(int).tolist()
    subsets = [(subset.name, count, subset.repeats) for subset, count in zip(snapshot.subsets, counts, strict=True)]
    yield from _table("Subsets", ["Subset", "Samples", "Repeats"], subsets)
    yield from _table(
        "Buckets",
        [f"Width x height{' x frames' if snapshot.frame_factor else ''}", "Samples"],
        list(cache.buckets.items()),
    )
    columns = [
        (name, column.kind, column.of or "pixels", len(cache) - cache.lacking(column))
        for name, column in zip(list(_columns(cache))[1:], cache.column_tables, strict=True)
    ]
    fields = [(field["name"], field["type"]) for field in cache.fields.describe()]
    yield from _table("Fields", ["Field", "Type"], fields)
    yield from _table("Tensor columns", ["Config", "Kind", "Made from", "Samples"], columns)
    if compact := [
        name for name, column in zip(list(_columns(cache))[1:], cache.column_tables, strict=True) if column.compact
    ]:
        yield (
            f"\nThe embeddings of {_text(', '.join(compact))} are compact. Read their `safetensors` with "
            "`latentcache.cache.compact.load_expanded`, or with the few lines in latentcache's docs/format.md."
        )


def _table(title: str, heads: list[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    if not rows:
        return
    yield f"\n## {title}\n\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|"
    for row in rows[:_MOST_ROWS]:
        yield f"| {' | '.join(f'{cell:,}' if isinstance(cell, int) else _text(cell) for cell in row)} |"
    if len(rows) > _MOST_ROWS:
        yield f"\nAnd {len(rows) - _MOST_ROWS:,} more, which `latentcache info` lists."


def _text(value: object) -> str:
    """Return Markdown that shows this very text."""
    text = plain(value)
    if re.fullmatch(r"[A-Za-z0-9 -]*", text):
        return text
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};" if match[0] in "<>&" else f"\\{match[0]}", text)
