"""`encode --where`: which items their metadata leaves out.

An expression that comes from the cache is never run. The memo keeps its verdicts instead, which serve for as long as
the source's text stays the same.
"""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from latentcache.errors import LatentCacheError
from latentcache.hashing import digest_blocks, digest_json
from latentcache.options import RecordedSql
from latentcache.pipeline.scan.catalogue import Catalogue, ItemText
from latentcache.pipeline.scan.memo import Memo

if TYPE_CHECKING:
    from latentcache.cache.fields.sql import Condition


class SourceFilter:
    def __init__(self, expression: str, memo: Memo | None) -> None:
        """Bad syntax is refused here, before a scan that may take hours."""
        self._expression, self._memo = expression, memo
        self._condition = None
        if not isinstance(expression, RecordedSql):
            from latentcache.cache.fields.sql import Condition

            self._condition = Condition(expression, "--where")

    def left_out(self, catalogue: Catalogue) -> np.ndarray:
        """For each row, whether the expression is false or unknown."""
        count = len(catalogue.rows)
        question = digest_json([self._expression, digest_blocks(_texts(catalogue)).hex()])
        remembered = self._memo.verdicts(question, count) if self._memo else None
        if self._condition:
            left_out = ~_matches(self._condition, self._expression, catalogue) if count else np.zeros(0, bool)
            if self._memo and (remembered is None or (remembered != left_out).any()):
                self._memo.keep_verdicts(question, left_out)
        elif remembered is None:
            raise LatentCacheError(
                f"The cache was filtered with --where {self._expression!r}, and these inputs have not been through "
                "it. SQL from a cache is never run: give --where again, or take every input with --unset where."
            )
        else:
            left_out = remembered
        left_out &= ~_lacks_text(catalogue)
        if count and left_out.all():
            raise LatentCacheError(f"--where {self._expression!r} leaves out all {count:,} inputs. Loosen it.")
        return left_out


def _texts(catalogue: Catalogue) -> Iterator[bytes]:
    """All that an expression can see. It is the same whether or not an image has been read, and found faulty."""
    for positions in catalogue.stretches():
        yield b"\n".join(map(ItemText.without_problem, catalogue.records(positions)))


def _matches(condition: "Condition", expression: str, catalogue: Catalogue) -> np.ndarray:
    """Only the fields that it may name are held, and each has one type for the whole dataset."""
    from latentcache.cache.fields.metadata import join_pieces, metadata_table

    names, pieces, words = dict[str, None](), [], expression.replace('""', '"').casefold()
    for positions in catalogue.stretches():
        texts = map(ItemText.parse, catalogue.records(positions))
        rows = [{"path": text.name, "caption": text.caption} | (text.metadata or {}) for text in texts]
        names |= dict.fromkeys(chain.from_iterable(rows))
        pieces.append(metadata_table(rows, [name for name in names if name.casefold() in words]))
    condition.columns(list(names))
    return condition.mask(join_pieces(pieces))


def _lacks_text(catalogue: Catalogue) -> np.ndarray:
    """The faulty inputs of which nothing is known, such as a damaged archive. A filter must not hide them."""
    lacking = ~catalogue.rows["ok"] & ~catalogue.rows["captioned"] & ~catalogue.unread
    for position in np.flatnonzero(lacking).tolist():
        lacking[position] = not catalogue.text(position).metadata
    return lacking
