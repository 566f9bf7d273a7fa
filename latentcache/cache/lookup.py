"""One sample of a cache, found by its key."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from latentcache.cache.column import CAPTION
from latentcache.cache.index import Shard
from latentcache.cache.reader import read_rows, read_samples
from latentcache.cache.removal import explaining_removal
from latentcache.cache.sample import Sample
from latentcache.errors import MissingError, UsageError

if TYPE_CHECKING:
    from torch import Tensor

    from latentcache.cache.cache import Cache


class UnknownKeyError(MissingError, KeyError):
    __str__ = Exception.__str__  # KeyError's puts quotes round the message


class FoundSample(Sample):
    """A sample as `Cache.samples` gives it, which also reads its fields and its columns when asked."""

    _cache: "Cache"
    _position: int
    _row: int

    def __init__(self, cache: "Cache", position: int, row: int) -> None:
        vars(self).update(_cache=cache, _position=position, _row=row)  # a Sample is frozen
        super().__init__(*_members(self._read(cache.shard(position))))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sample) and _members(self) == _members(other)

    __hash__ = Sample.__hash__

    def __repr__(self) -> str:
        return f"<sample {self.key.hex()}, {self.described().path!r}>"

    def __reduce__(self) -> tuple[type, tuple["Cache", int, int]]:
        return FoundSample, (self._cache, self._position, self._row)

    @cached_property
    def fields(self) -> dict[str, Any]:
        """Its row of `Cache.table`."""
        from latentcache.cache.fields.scattered import fetch_values

        fields = self._cache.fields
        with explaining_removal(self._cache.storage, self._cache.snapshot.number):
            values = fetch_values(fields, fields.names, np.array([self._position]), np.array([self._row]))
        return {name: values[name][0] for name in fields.names}

    def column(self, name: str, of: str = CAPTION) -> dict[str, "Tensor"]:
        """Its tensors in a column, by their stored names. Empty if it has no value there."""
        from safetensors import SafetensorError
        from safetensors.torch import load

        cache = self._cache
        column = cache.snapshot.column(name, of)
        if column is None:
            labels = ", ".join(each.label for each in cache.companions) or "none"
            asked = repr(name) if of == CAPTION else f"{name!r} of {of!r}"
            raise UsageError(f"{cache.storage.root} has no column {asked}. Its columns: {labels}.")
        companion = cache.companion(self._position, column)
        try:
            return load(self._read(companion).tensors) if companion else {}
        except (SafetensorError, KeyError):
            raise self.invalid(f"tensors in the column {column.label}") from None

    def _read(self, shard: Shard) -> Sample:
        storage = self._cache.storage
        with explaining_removal(storage, self._cache.snapshot.number):
            return next(read_samples(storage, shard, read_rows(storage, shard, self._row, self._row + 1)))


def _members(sample: Sample) -> tuple[bytes, ...]:
    return sample.key, sample.id, sample.tensor_ids, sample.tensors, sample.json, sample.caption
