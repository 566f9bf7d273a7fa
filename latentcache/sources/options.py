"""What a user can say about how a dataset is read."""

import codecs
import os
from dataclasses import dataclass

from latentcache.errors import UsageError


@dataclass(frozen=True)
class SourceOptions:
    """Settles what a layout leaves open. Every field is plain JSON once constructed."""

    caption_column: str | None = None
    caption_ext: str | None = None
    default_caption: str | None = None  # for images whose caption is missing or empty
    image_column: str | None = None
    masks: str | None = None  # "alpha", or a folder
    pairs: str | None = None  # a folder
    text_encoding: str | None = None  # kept as Python's own name for it

    def __post_init__(self) -> None:
        for name in ("caption_column", "caption_ext", "default_caption", "image_column", "masks", "pairs"):
            value = getattr(self, name)
            if name in ("masks", "pairs") and isinstance(value, os.PathLike):
                object.__setattr__(self, name, value := os.fspath(value))
            if value is not None and (not isinstance(value, str) or (not value and name != "default_caption")):
                raise UsageError(f"--{name.replace('_', '-')} needs some text, not {value!r}.")
        if self.caption_ext is not None:
            extension = self.caption_ext.lstrip("*.").lower()
            if not extension or "/" in extension:
                raise UsageError(f"--caption-ext needs an extension such as .txt, not {self.caption_ext!r}.")
            object.__setattr__(self, "caption_ext", f".{extension}")
        if self.text_encoding is not None:
            object.__setattr__(self, "text_encoding", _encoding_name(self.text_encoding))


def _encoding_name(name: str) -> str:
    try:
        "a".encode(name)  # lookup alone would also pass hex and zlib
        return codecs.lookup(name).name
    except (LookupError, ValueError, TypeError):
        raise UsageError(f"--text-encoding {name!r} is not a text encoding. Name one such as gbk or cp932.") from None
