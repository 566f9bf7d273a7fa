"""Finds a target's references in a folder."""

import re
from collections.abc import Callable, Iterable, Sequence

from latentcache.errors import BadInputError
from latentcache.sources.entries import UNNUMBERED, check_numbers
from latentcache.sources.masks import ConditioningFolder
from latentcache.sources.matching import inside_container, normal_stem
from latentcache.sources.names import is_media, join, normal, printable
from latentcache.sources.options import SourceOptions
from latentcache.sources.trees import PackedMap
from latentcache.storage.inputs import File

_NUMBERED = re.compile(r"(.+)([-_]0*(\d\d?))")  # a longer number is more likely part of a name


class ReferenceFolder(ConditioningFolder):
    """A folder in which the references of `a.jpg` are `a.png`, and then `a_0.png`, `a_1.png` and so on."""

    def __init__(self, location: str, options: SourceOptions) -> None:
        super().__init__(location, "reference", options)
        self._numbered: PackedMap | None = None

    def __reduce__(self) -> tuple[type["ReferenceFolder"], tuple[object, ...]]:
        return ReferenceFolder, (self.tree.root, self._options)

    def refresh(self) -> None:
        self._numbered = None
        super().refresh()

    def find(
        self, labels: Sequence[str], name: str, is_input: Callable[[str], bool] | None = None, allow_gaps: bool = False
    ) -> list[str]:
        """Return the paths of a target's references, in order.

        `a_1.png` is no reference of `a` if `a_1` is a target too. `is_input` tells that from a name without its
        extension. Without it, a plain name beside numbered ones is ambiguous.
        """
        plain, stem = super().find(labels, name), _stem(name)
        numbered = [each for each in self._with_numbers(labels, name) if not (is_input and is_input(stem + each[1]))]
        check_numbers([*(UNNUMBERED for _ in plain), *(number for number, _, _ in numbered)], allow_gaps)
        if plain and numbered and not is_input:
            raise BadInputError(
                f"{printable(numbered[0][2])} may be its reference or another image's; number the first one too"
            )
        return [*plain, *(path for _, _, path in numbered)]

    def files(self, paths: Iterable[str]) -> list[File]:
        try:
            return list(map(self.tree.media, paths))
        except BadInputError as error:
            raise BadInputError(f"its reference: {error}") from error

    def _with_numbers(self, labels: Sequence[str], name: str) -> list[tuple[int, str, str]]:
        """Return the number, the suffix and the path of each numbered file that begins with a target's name."""
        if self._numbered is None:
            matches = ((_NUMBERED.fullmatch(normal_stem(path)), path) for path in self._index().values())
            self._numbered = PackedMap((match[1], path) for match, path in matches if match)
        for path in (*(join(label, name) for label in labels if label), name, inside_container(name)):
            if found := self._numbered.get(_stem(path)):
                matches = ((_NUMBERED.fullmatch(normal_stem(each)), each) for each in found)
                return sorted((int(match[3]), match[2], each) for match, each in matches if match)
        return []


def _stem(name: str) -> str:
    return normal_stem(name) if is_media(name) else normal(name)
