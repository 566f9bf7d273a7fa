"""The list of what `remove` has taken out of a cache, and keeps out. It holds hashes alone."""

from functools import cached_property
from typing import Self

import numpy as np

from latentcache.cache.fields.manifest import CheckedFile
from latentcache.cache.layout import DamagedFileError
from latentcache.cache.sample import sample_keys
from latentcache.errors import DamageError
from latentcache.hashing import ID, NO_ID, IdLookup, digest_rows
from latentcache.storage import Storage

ENTRIES = np.dtype(
    [
        ("id", ID),  # the hash of the sample's file
        ("key", ID),  # zeros for a file that the cache never had
        ("request", ID),  # the hash of the --where that chose it, or zeros
        ("snapshot", "<u4"),  # the last that had it
        ("resolution", "<u4"),
        ("whole", "u1"),  # every sample of its file stays out, under any name
    ]
)
OF_AN_INPUT = 2**32 - 1  # the `snapshot` of an entry that a merge has from one of its inputs


class Removed:
    def __init__(self, entries: np.ndarray | None = None) -> None:
        self.entries = np.zeros(0, ENTRIES) if entries is None else entries

    def __len__(self) -> int:
        return len(self.entries)

    @classmethod
    def read(cls, storage: Storage, file: CheckedFile | None) -> Self:
        if file is None:
            return cls()
        try:
            return cls(np.frombuffer(file.read(storage), ENTRIES))
        except (DamagedFileError, ValueError):
            raise DamageError(
                f"{storage.url(file.name)}, the list of removed samples, is missing or damaged.",
                "Restore it from a copy. Or let them all back with `latentcache remove --undo --where true`, and then "
                "remove them again.",
            ) from None

    def write(self, storage: Storage, generation: int) -> CheckedFile | None:
        return CheckedFile.write(storage, generation, "{}.removed", self.entries.tobytes()) if len(self) else None

    def has_files(self, ids: np.ndarray) -> np.ndarray:
        """Tell which of these files stay out altogether."""
        return self._whole_files.find(ids) >= 0

    def has(self, keys: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Tell which samples stay out, given their keys and the hashes of their files."""
        found = self.has_files(ids)
        partly = np.flatnonzero(~found & (self._files.find(ids) >= 0))
        found[partly] = self._samples.find(digest_rows(b"", keys[partly], ids[partly])) >= 0
        return found

    def touches(self, names: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Tell which inputs have the file or the name of a removed sample, and so may have its text."""
        found = self._files.find(ids) >= 0
        for resolution in np.unique(self.entries["resolution"]).tolist():
            found |= self._keys.find(sample_keys(names, resolution)) >= 0
        return found

    @cached_property
    def _files(self) -> IdLookup:
        return IdLookup(self.entries["id"])

    @cached_property
    def _whole_files(self) -> IdLookup:
        return IdLookup(self.entries["id"][(self.entries["whole"] > 0) & (self.entries["id"] != NO_ID)])

    @cached_property
    def _keys(self) -> IdLookup:
        return IdLookup(self.entries["key"])

    @cached_property
    def _samples(self) -> IdLookup:
        return IdLookup(digest_rows(b"", self.entries["key"], self.entries["id"]))
