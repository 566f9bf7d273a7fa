"""Expected failures. Each message is one line that gives the cause and the remedy."""

from importlib import import_module
from types import ModuleType


class LatentCacheError(Exception):
    """A job or a check failed for a reason that the user can act on."""


class UsageError(LatentCacheError, ValueError):
    """The call itself is wrong: an unknown name, or a value out of range."""


class MissingError(LatentCacheError):
    """A file or an object does not exist."""


class DamageError(LatentCacheError):
    """Stored bytes are not the ones that were written."""


class BadInputError(LatentCacheError):
    """One input cannot become a sample. The message is its reason in the skip list."""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say why that fails and how to install it."""
    try:
        return import_module(module)
    except Exception as error:  # a package built for other versions can raise anything
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            state = "is not installed"
        else:
            cause = " ".join(str(error).split()).rstrip(".")
            state = f"is installed but cannot be imported ({type(error).__name__}: {cause})"
        raise LatentCacheError(f"{purpose} needs {module}, which {state}. {install_hint(extra)}") from error


def install_hint(extra: str) -> str:
    return f"In latentcache's checkout, run: pip install '.[{extra}]'"
