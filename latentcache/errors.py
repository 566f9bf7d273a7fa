"""Expected failures. Each message is one line that gives the cause and the remedy."""

from importlib import import_module
from types import ModuleType

from latentcache.redaction import without_secrets


class LatentCacheError(Exception):
    """A job or a check failed for a reason that the user can act on.

    Where a caller may offer another remedy, pass the cause and the remedy as two arguments.
    """

    def __str__(self) -> str:
        return without_secrets(" ".join(map(str, self.args)))

    @property
    def cause(self) -> str:
        """The message without a separate remedy or a last full stop, to quote within another."""
        return without_secrets(str(self.args[0])).removesuffix(".")


class UsageError(LatentCacheError, ValueError):
    """The call itself is wrong: an unknown name, or a value out of range."""


class MissingError(LatentCacheError):
    """A file or an object does not exist."""


class DamageError(LatentCacheError):
    """Stored bytes are not the ones that were written."""


class BadInputError(LatentCacheError):
    """One input cannot become a sample. The message is its reason in the skip list."""


def cause_of(error: BaseException) -> str:
    """Return a library's message on one line. A long one keeps both ends, since Triton's end with the cause."""
    text = " ".join(str(error).split()).rstrip(".:") or type(error).__name__
    return text if len(text) <= 300 else f"{text[:140]} ... {text[-155:]}"


def named_cause(error: BaseException) -> str:
    """Return the class and the message of an error that nobody expected."""
    return f"{type(error).__name__}: {cause_of(error)}"


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say why that fails and how to install it."""
    try:
        return import_module(module)
    except Exception as error:  # a package built for other versions can raise anything
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            state = "is not installed"
        else:
            state = f"is installed but cannot be imported ({named_cause(error)})"
        raise LatentCacheError(f"{purpose} needs {module}, which {state}. {install_hint(extra)}") from error


def install_hint(extra: str) -> str:
    return f"In latentcache's checkout, run: pip install '.[{extra}]'"
