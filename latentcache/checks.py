"""Checks on the values that users give. `name` is the flag or the keyword, as they wrote it."""

from collections.abc import Sequence
from math import inf
from numbers import Integral, Real

from latentcache.errors import UsageError


def whole_number(name: str, value: object, least: float = 1, most: float = inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise UsageError(f"{name} must be a whole number {_range(least, most)}, not {value!r}.")
    return int(value)


def number(name: str, value: object, least: float = 0, most: float = inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value < least or not value <= most:
        raise UsageError(f"{name} must be a number {_range(least, most)}, not {value!r}.")
    return float(value)


def boolean(name: str, value: object) -> bool:
    """Text is refused, since "false" would count as true. Any other value goes by its truth."""
    if isinstance(value, str):
        raise UsageError(f"{name}={value!r} is neither true nor false. Write {name}=True or {name}=False.")
    return bool(value)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def _range(least: float, most: float) -> str:
    return f"of {least} or more" if most == inf else f"from {least} to {most}"
