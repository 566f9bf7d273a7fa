"""The interface between a dataset and the pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from latentcache.storage.inputs import File

FROM_ITEMS = "<items>"  # in a snapshot's options: its masks or pairs came with the items of a custom source


class Unit(NamedTuple):
    """What is read in one go: an image file with its caption, a tar, a row group."""

    name: str  # unique in its source
    # Changes whenever what `read` yields for the same name and detail could change.
    # With None, the unit is read in every run.
    stamp: str | None = None
    detail: Any = None  # whatever else `read` needs, as plain JSON


@dataclass(slots=True)
class Item:
    """One image or video with all that belongs to it, or an input that cannot be used."""

    name: str  # unique in its source, but for `row`: the path that batches report
    image: File = b""  # the encoded file
    caption: str | list[str] | None = None  # a list holds alternatives; None if there is none
    metadata: dict[str, Any] = field(default_factory=dict)  # plain JSON
    subset: str = ""
    repeats: int = 1
    mask: File | None = None
    pair: File | None = None
    problem: str | None = None  # why the input is skipped
    warning: str | None = None  # what was guessed in reading it; equal warnings are counted together
    validation: bool = False  # the dataset itself holds this item's whole subset out of training
    passed_over: bool = False  # its problem only says why it is no part of the dataset, so it is a note and not a skip
    references: Sequence[File] | None = None  # the stills that an edit model is shown, in order and of any size
    row: str = ""  # tells apart the items that share a name, as two rows about one file do


class Source(ABC):
    """A dataset. It is pickled to reach other processes, so keep what is per image in its units."""

    label: str = ""  # tells several sources in one cache apart

    @abstractmethod
    def units(self) -> Iterable[Unit]:
        """List the dataset, without reading images."""

    @abstractmethod
    def read(self, unit: Unit, names: Container[str] | None = None) -> Iterable[Item]:
        """Yield the items of one unit. Those outside `names` are not needed, and may be left out.

        Several threads call this at once, for different units.
        """
