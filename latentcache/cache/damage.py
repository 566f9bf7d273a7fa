"""The error for a damaged file."""

from latentcache.errors import DamageError
from latentcache.storage import Storage


class DamagedFileError(DamageError):
    """`finding` is the message without its remedy. Pickle and DataLoader make an error again from its message alone."""

    def __init__(self, finding: str, remedy: str = "") -> None:
        super().__init__(f"{finding}. {remedy}" if remedy else finding)
        self.finding = finding


def damage(storage: Storage, name: str, cause: str) -> DamagedFileError:
    remedy = "Run `latentcache verify --repair` on the cache, then encode again."
    return DamagedFileError(f"{storage.url(name)} is damaged: {cause}", remedy)
