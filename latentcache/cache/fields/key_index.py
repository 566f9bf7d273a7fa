"""Where a key lies in a page, without reading the page's keys."""

import numpy as np

from latentcache.cache.fields.blocks import block_count, read_block
from latentcache.cache.fields.record import Page
from latentcache.storage import Storage

KEY_BLOCK_ROWS = 512  # on average
_ENTRY = np.dtype([("word", "<u4"), ("row", "<u4")])


def key_blocks(keys: np.ndarray) -> list[bytes]:
    """A key's first four bytes choose its block, and the next four stand for it there."""
    words, count = np.ascontiguousarray(keys).view("<u4").reshape(-1, 4), block_count(len(keys), KEY_BLOCK_ROWS)
    block = words[:, 0] % count
    entries = np.empty(len(keys), _ENTRY)
    entries["row"] = np.argsort(block, kind="stable")
    entries["word"] = words[entries["row"], 1]
    ends = np.cumsum(np.bincount(block, minlength=count))
    return [part.tobytes() for part in np.split(entries, ends[:-1])]


def candidate_rows(storage: Storage, page: Page, key: bytes) -> list[int]:
    """The rows that may have this key. A shard's index has the last word."""
    first, second = np.frombuffer(key, "<u4", 2).tolist()
    block = read_block(storage, page.base, first % block_count(page.rows, page.base.block_rows))
    entries = np.frombuffer(block, _ENTRY, len(block) // _ENTRY.itemsize)
    return entries["row"][(entries["word"] == second) & (entries["row"] < page.rows)].tolist()
