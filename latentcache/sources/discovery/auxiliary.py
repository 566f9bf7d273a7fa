"""Pictures that lie in a dataset and are not to be trained on: masks, control images, previews and illustrations."""

import re
from contextlib import suppress
from functools import cached_property
from urllib.parse import unquote

from latentcache import limits
from latentcache.errors import BadInputError
from latentcache.sources.discovery.entries import Entry, passed_over
from latentcache.sources.files.names import is_image, is_media, join, printable, split_extension
from latentcache.sources.files.trees import FolderListing, Tree
from latentcache.sources.options import SourceOptions

CONTROLS = "_controls"  # ai-toolkit's folder, with names such as a.depth.jpg
LABELS = {"mask": "masklabel", "pair": "condlabel"}  # OneTrainer's suffixes

_SURE_FOLDERS = {
    CONTROLS: "ai-toolkit's _controls are no samples; --pairs with their kind, such as depth, stores them",
    "conditioning_images": "conditioning_images are no samples; --pairs with that folder stores them",
}
_PARTNER_FOLDER = re.compile(r"masks?|controls?|cond(itioning)?|depth|canny", re.IGNORECASE)
_IMAGE_FOLDER = re.compile(r"images?|imgs?|targets?", re.IGNORECASE)
_PREVIEW = re.compile(
    r"""(?:.*/)?samples?/(?:.*/)?(?:
          (?:.*_)?(?:e\d{6}_\d\d | \d{14}_\d{6}_\d\d | \d{6}_\d\d_\d{14})(?:_\d+)*  # kohya and musubi-tuner
        | \d{10,13}_+\d{9}_\d+                                                     # ai-toolkit
        | .*-training-sample-[-\d]+                                                # OneTrainer
    )\.\w+""",
    re.VERBOSE,
)
_LINK = re.compile(r"""(?:\]\(|src=["']?)(?:\S*?/(?:resolve|blob|raw)/[^/]+/|\./)?([^\s"')?>]+)""")


class Auxiliaries:
    """Each method gives the reason why something is no sample, or None."""

    def __init__(self, tree: Tree, options: SourceOptions) -> None:
        self._tree, self._options = tree, options
        self._illustrated: dict[str, bool] = {}

    def left_out(self, entry: Entry, reason: str) -> Entry:
        """A cache that has these pictures keeps them until it is told otherwise."""
        if self._options.conventions:
            return passed_over(entry["path"], reason)
        return {**entry, "warning": f"pictures were taken that --conventions would leave out: {reason}"}

    def file(self, entry: Entry) -> str | None:
        path = entry["path"]
        for role, label in LABELS.items() if "label." in path else ():
            if split_extension(path)[0].endswith(f"-{label}"):
                return f"OneTrainer's -{label} files are no samples; --{role}s {label} stores them"
        if "caption_file" in entry or "json_file" in entry:
            return None
        if "sample" in path and _PREVIEW.fullmatch(path):
            return "a trainer's previews are no samples; to train on them, give their folder as a source"
        if path in self._shown and self._only_illustrations(path.rpartition("/")[0]):
            return f"{printable(path)} is a picture of the README; to train on it, give it a caption file"
        return None

    def folder(self, parent: str, name: str, around: FolderListing) -> str | None:
        """One called `masks` may be a class, unless it repeats the names of the images above it or next door."""
        if name in _SURE_FOLDERS:
            return _SURE_FOLDERS[name]
        if not _PARTNER_FOLDER.fullmatch(name):
            return None
        with suppress(BadInputError):
            own, originals = self._tree.listing(join(parent, name)).files, _stems(around.files)
            for neighbour in filter(_IMAGE_FOLDER.fullmatch, around.folders):
                originals |= _stems(self._tree.listing(join(parent, neighbour)).files)
            if own and _stems(own) <= originals and not any(file.endswith(".txt") for file in own):
                return f"the folder {name} repeats the images' names; --masks or --pairs with that folder stores it"
        return None

    @cached_property
    def _shown(self) -> set[str]:
        try:
            card = self._tree.read("README.md", limits.ROW_BYTES) if self._tree.is_file("README.md") else b""
        except BadInputError:
            return set()
        return set(map(unquote, _LINK.findall(card.decode(errors="replace"))))

    def _only_illustrations(self, folder: str) -> bool:
        """A README may also show a few of a folder of real samples, which then have no captions either."""
        if folder not in self._illustrated:
            files = self._tree.listing(folder).files
            described = {split_extension(name)[0] for name in files if not is_media(name)}
            bare = (name for name in files if is_image(name) and split_extension(name)[0] not in described)
            self._illustrated[folder] = all(join(folder, name) in self._shown for name in bare)
        return self._illustrated[folder]


def _stems(names: list[str]) -> set[str]:
    return {split_extension(name)[0] for name in names if is_media(name)}
