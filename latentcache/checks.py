"""Checks on the values that users give. `name` is the flag or the keyword, as they wrote it."""

import logging
from collections.abc import Sequence
from enum import Enum
from math import inf
from numbers import Integral, Real
from typing import Any

from latentcache.errors import LatentCacheError, UsageError

log = logging.getLogger(__name__)


def as_builtin(value: Any) -> Any:
    """Return Python's own numbers for numpy's, an enum member's value, and tuples for lists and arrays."""
    if isinstance(value, Enum):
        value = value.value
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(as_builtin, value)) if isinstance(value, list | tuple) else value


def whole_number(name: str, value: object, least: float = 1, most: float = inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise UsageError(f"{name} must be a whole number {_range(least, most)}, not {value!r}.")
    return int(value)


def number(name: str, value: object, least: float = 0, most: float = inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value < least or not value <= most:
        raise UsageError(f"{name} must be a number {_range(least, most)}, not {value!r}.")
    return float(value)


def boolean(name: str, value: object) -> bool:
    """Return a value's truth. Refuse text, since "false" would count as true."""
    if isinstance(value, str):
        raise UsageError(f"{name}={value!r} is neither true nor false. Write {name}=True or {name}=False.")
    return bool(value)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


class Consent:
    """Lets a command past the guards that `allow` names. `force` lets it past one more: the first that it meets."""

    def __init__(self, guards: Sequence[str], allow: str | Sequence[str], force: bool, dry_run: bool = False) -> None:
        given = as_builtin(allow if isinstance(allow, list | tuple) else [allow])
        self._allowed = [name.strip() for names in given for name in str(names).split(",")]
        for name in self._allowed:
            check_choice("--allow", name, guards)
        self._force, self._dry_run = force, dry_run
        self._met: list[str] = []  # the guards that `allow` does not name

    @property
    def forced(self) -> str | None:
        """The guard that `force` has stood for."""
        return self._met[0] if self._force and self._met else None

    def require(
        self, guard: str, message: str, error: type[LatentCacheError] = LatentCacheError, by_name: bool = False
    ) -> None:
        """Raise `message` unless the user has agreed to it, if need be `by_name`. A dry run only says what it needs."""
        if guard not in self._allowed + self._met:
            self._met.append(guard)
        if guard in self._allowed or (self.forced == guard and not by_name):
            log.warning(message)
            return
        remedy = f"--allow {','.join(self._met)}"
        if self._met[1:]:
            remedy += ", since --force stands for only one of them"
        elif not by_name:
            remedy += ", or --force"
        if not self._dry_run:
            raise error(f"{message} If this is what you want, add {remedy}.")
        log.warning(f"{message} A real run needs {remedy}.")


def _range(least: float, most: float) -> str:
    return f"of {least} or more" if most == inf else f"from {least} to {most}"
