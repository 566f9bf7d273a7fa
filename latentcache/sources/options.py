"""What a user can say about how a dataset is read."""

import codecs
import os
import re
from dataclasses import dataclass, fields
from functools import cached_property

from latentcache.declarations import OPTIONS, SourceFields
from latentcache.errors import UsageError

_NAME = re.compile(r"[^/\\:~<]+")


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
        if self.references is not None:
            self._keep("references", _locations(self.references))
            if re.search(
                "nf+n", "".join("n" if each in self.reference_names else "f" for each in self.references or ())
            ):
                raise UsageError("--references has a folder between two columns or suffixes.", "Give those together.")
        if self.caption_ext is not None:
            self._keep("caption_ext", _extension(self.caption_ext))
        if self.text_encoding is not None:
            self._keep("text_encoding", _encoding_name(self.text_encoding))

    @cached_property
    def conditioning(self) -> dict[str, str]:
        """Return what --masks and --pairs say of the images that go with each input, by role: "mask" or "pair"."""
        given = {"mask": None if self.masks == "alpha" else self.masks, "pair": self.pairs}
        return {role: value for role, value in given.items() if value is not None}

    @cached_property
    def conditioning_names(self) -> dict[str, str]:
        """Return those that are no folder: the name of a column, of a dataset file's key, or of a suffix of files."""
        return {role: name for role, name in self.conditioning.items() if _is_name(name)}

    @property
    def conditioning_folders(self) -> dict[str, str]:
        return {role: folder for role, folder in self.conditioning.items() if role not in self.conditioning_names}

    @cached_property
    def reference_names(self) -> list[str]:
        """Return those of --references that are no folder, but a column or a suffix of files."""
        return list(filter(_is_name, self.references or ()))

    @property
    def reference_folders(self) -> list[str]:
        return [folder for folder in self.references or () if folder not in self.reference_names]

    @property
    def other_image_names(self) -> list[str]:
        """Return every column or suffix whose images go with a sample, and so are no samples themselves."""
        return [*self.conditioning_names.values(), *self.reference_names]


def _is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and not os.path.isdir(text)


def _locations(given: object) -> tuple[str, ...] | None:
    locations = given if isinstance(given, tuple) else (given,)
    texts = tuple(os.fspath(each) if isinstance(each, os.PathLike) else each for each in locations)
    for text in texts:
        _check_text("references", text or "")
    return texts or None


def _check_text(name: str, value: object) -> None:
    is_text = isinstance(value, str) and (value != "" or name == "default_caption")
    if value is not None and not is_text:
        raise UsageError(f"{OPTIONS[name].flag} needs some text, not {value!r}.")


def _extension(written: str) -> str:
    extension = written.lstrip("*.").lower()
    if not extension or "/" in extension:
        raise UsageError(f"--caption-ext needs an extension such as .txt, not {written!r}.")
    return extension if extension[0] in "_-" and "." in extension else f".{extension}"  # as in a_caption.txt


def _encoding_name(name: str) -> str:
    try:
        "a".encode(name)  # lookup alone would also pass hex and zlib
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise UsageError(f"--text-encoding {name!r} is not a text encoding. Name one such as gbk or cp932.") from None
