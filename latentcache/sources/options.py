"""What a user can say about how a dataset is read."""

import codecs
import os
from dataclasses import dataclass, fields

from latentcache.declarations import OPTIONS, SourceFields
from latentcache.errors import UsageError


@dataclass(frozen=True)
class SourceOptions(SourceFields):
    """Settles what a layout leaves open. Every field is plain JSON once constructed."""

    videos: bool = False  # whether they are inputs; it follows from --frames

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("masks", "pairs"):
            if isinstance(getattr(self, name), os.PathLike):
                self._keep(name, os.fspath(getattr(self, name)))
        for field in fields(SourceFields):
            if field.type == str | None:
                _check_text(field.name, getattr(self, field.name))
        if self.caption_ext is not None:
            self._keep("caption_ext", _extension(self.caption_ext))
        if self.text_encoding is not None:
            self._keep("text_encoding", _encoding_name(self.text_encoding))


def _check_text(name: str, value: object) -> None:
    is_text = isinstance(value, str) and (value != "" or name == "default_caption")
    if value is not None and not is_text:
        raise UsageError(f"{OPTIONS[name].flag} needs some text, not {value!r}.")


def _extension(written: str) -> str:
    extension = written.lstrip("*.").lower()
    if not extension or "/" in extension:
        raise UsageError(f"--caption-ext needs an extension such as .txt, not {written!r}.")
    return f".{extension}"


def _encoding_name(name: str) -> str:
    try:
        "a".encode(name)  # lookup alone would also pass hex and zlib
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise UsageError(f"--text-encoding {name!r} is not a text encoding. Name one such as gbk or cp932.") from None
