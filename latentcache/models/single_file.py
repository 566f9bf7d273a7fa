"""One safetensors file that holds a model, or several. Its header says which, without torch."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError

from latentcache.errors import LatentCacheError, cause_of
from latentcache.models.families import FAMILIES
from latentcache.models.families.family import Marker
from latentcache.models.files import Folder
from latentcache.models.pipelines import index_path

DENOISER_PREFIX = "model.diffusion_model."  # in a whole checkpoint
_COSMOS_PREFIX = "net."
# The names of an 8-bit layer's scale. All three multiply the weight, whatever the last one's name says.
SCALES = ("scale_weight", "weight_scale", "weight_scale_inv")
_PLAIN_DTYPES = ("F16", "BF16", "F32", "F64")
_PICKLES = (".bin", ".ckpt", ".pt", ".pth")
_LONGEST_HEADER = 100_000_000  # safetensors' own limit


class _HeaderEntry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the file
    end: int


class SingleFile:
    """A safetensors file's header. `family` is the one that the file is expected to be of, if any."""

    def __init__(self, root: Folder, family: str | None = None) -> None:
        refuse_pickle(root, family)
        self.location, self.option, self.path = root.location, root.option, root.need("")
        with self.reading():
            self.metadata, self.tensors = _read_header(self.path)

    @classmethod
    def at(cls, path: Path, option: str) -> SingleFile:
        """Open one of the weight files of a model's folder."""
        return cls(Folder(str(path), option))

    @property
    def family(self) -> str | None:
        """The family of the file's denoiser, if it has a known one. Of several that match, the last listed wins."""
        for family in reversed(FAMILIES.values()):
            if family.marker and self._has_marker(family.marker):
                return family.name
        return None

    @property
    def pipeline(self) -> Folder | None:
        """The pipeline's folder that this checkpoint is in, whose configurations and tokenizers are then its own."""
        folder = Folder(str(Path(self.location).parent), self.option)
        return folder if index_path(folder) and self.family else None

    def under(self, prefix: str | tuple[str, ...]) -> list[str]:
        """List the tensors' names that begin with a prefix."""
        return [name for name in self.tensors if name.startswith(prefix)]

    def is_quantised(self, prefix: str = "") -> bool:
        """Return whether any weight under a prefix has a scale, or is not a float of 16 bits or more."""
        return any(
            name.endswith(SCALES) or (name.endswith("weight") and self.tensors[name].dtype not in _PLAIN_DTYPES)
            for name in self.under(prefix)
        )

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn any failure to read the file into an error that names it."""
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, SafetensorError) as error:
            raise LatentCacheError(
                f"Cannot read {self.path} as safetensors: {cause_of(error)}. Check {self.option}, or download it again."
            ) from error

    def _has_marker(self, marker: Marker) -> bool:
        return self._has_denoiser_tensor(marker.name, marker.first_sizes) and not self._has_denoiser_tensor(
            marker.unless
        )

    def _has_denoiser_tensor(self, name: str, first_sizes: tuple[int, ...] = ()) -> bool:
        entries = (self.tensors.get(prefix + name) for prefix in (DENOISER_PREFIX, _COSMOS_PREFIX, ""))
        return any(entry and entry.shape[: len(first_sizes)] == first_sizes for entry in entries)


def _read_header(path: Path) -> tuple[dict[str, str], dict[str, _HeaderEntry]]:
    """Return a file's metadata, and where each of its tensors is."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not (0 < length <= _LONGEST_HEADER and file.peek(1).startswith(b"{")):
            raise ValueError("it is in another format, such as GGUF or a web page")
        header = json.loads(file.read(length))
    metadata = dict(header.pop("__metadata__", None) or {})
    tensors = {}
    for name, entry in header.items():
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        tensors[name] = _HeaderEntry(entry["dtype"], tuple(entry["shape"]), start, end)
    size = path.stat().st_size
    if any(entry.end > size for entry in tensors.values()):
        raise ValueError("it is cut short")
    return {name: str(value) for name, value in metadata.items()}, tensors


def is_single_file(root: Folder) -> bool:
    return root.location.endswith((".safetensors", *_PICKLES)) or Path(root.location).expanduser().is_file()


def refuse_pickle(root: Folder, family: str | None) -> None:
    if root.location.endswith(_PICKLES):
        remedy = safetensors_instead(root, family)
        raise LatentCacheError(f"{root.location} is a pickle, which can run code. {remedy}")


def safetensors_instead(root: Folder, family: str | None) -> str:
    """Return the remedy for weights that exist only as a pickle."""
    if family in FAMILIES and (copy := FAMILIES[family].safetensors_copies.get(root.option)):
        return f"Leave out {root.option}, or give it the same weights as safetensors: {copy}"
    return f"Give {root.option} a .safetensors file."
