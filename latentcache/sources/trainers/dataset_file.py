"""Recognises a trainer's dataset file, and finds the folders and files that it names."""

import json
import os
import posixpath
import tomllib
from contextlib import suppress

from latentcache import limits
from latentcache.errors import BadInputError
from latentcache.sources.captions import decode_text, tidy
from latentcache.sources.names import printable, split_extension
from latentcache.sources.options import SourceOptions
from latentcache.sources.tables.rows import parse_json
from latentcache.sources.trainers import ai_toolkit, diffusion_pipe, kohya, musubi, onetrainer, simpletuner
from latentcache.sources.trainers.description import DescribedSubset, without
from latentcache.sources.trees import LocalTree, Tree, open_tree

DATASET_FILES = (".toml", ".json", ".yaml", ".yml")
_IN_JSON = (onetrainer, simpletuner, ai_toolkit)
_NAMING_A_DATASET = ("dataset_config", "dataset", "train_data_dir")  # in the configuration of a training run


class DatasetFile:
    """A file that may be a trainer's. A fault of it raises `BadInputError`."""

    def __init__(self, home: Tree, name: str, options: SourceOptions) -> None:
        self.home, self._name, self._options = home, name, options
        self.where = printable(home.url(name))

    def is_one(self) -> bool:
        """Tell whether it is a dataset file. A `.json` file is more often a table."""
        extension = split_extension(self._name)[1]
        with suppress(BadInputError, json.JSONDecodeError):
            if extension == ".json" and self.home.size(self._name) <= limits.ROW_BYTES:
                text = self._text(self.home, self._name)
                likely = [trainer for trainer in _IN_JSON if any(mark in text for mark in trainer.MARKS)]
                return any(trainer.recognises(parse_json(text)) for trainer in likely)
        return extension in DATASET_FILES and extension != ".json"

    def subsets(self) -> list[DescribedSubset]:
        text, extension = self._text(self.home, self._name), split_extension(self._name)[1]
        if extension == ".json":
            return self._from_json(parse_json(text))
        return self._from_toml(text) if extension == ".toml" else self._from_yaml(text)

    def _from_json(self, document: object) -> list[DescribedSubset]:
        if not onetrainer.recognises(document):
            return (simpletuner if simpletuner.recognises(document) else ai_toolkit).describe(document)
        try:
            return onetrainer.describe(document, self._named_text)
        except json.JSONDecodeError as error:
            raise BadInputError(f"line {error.lineno} of its concepts is not valid JSON") from error

    def _from_yaml(self, text: str) -> list[DescribedSubset]:
        import yaml

        try:
            document = yaml.safe_load(text)
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            remedy = "; put a Windows path in single quotes" if "\\" in text else ""
            raise BadInputError(f"it is not valid YAML: {' '.join(str(error).split())}{remedy}") from error
        if not ai_toolkit.recognises(document):
            raise BadInputError(
                "it is no job of ai-toolkit, with datasets under config and process; "
                "give the folder of the images as the source"
            )
        return ai_toolkit.describe(document)

    def _from_toml(self, text: str) -> list[DescribedSubset]:
        try:
            config = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            remedy = "; put a Windows path in single quotes" if "\\" in text else ""
            raise BadInputError(f"it is not valid TOML: {error}{remedy}") from error
        if "directory" in config:
            return diffusion_pipe.describe(config)
        datasets = config.get("datasets")
        if isinstance(datasets, list) and any(key in without(each) for each in datasets for key in musubi.INPUT_KEYS):
            return musubi.describe(config)
        if "datasets" in config:
            return kohya.describe(config)
        for key in _NAMING_A_DATASET:
            if isinstance(config.get(key), str) and config[key]:
                raise BadInputError(f"it configures a training run; give its {key}, {config[key]!r}, as the source")
        raise BadInputError(
            "it is no dataset file of kohya or musubi-tuner, with [[datasets]], or of diffusion-pipe, with "
            "[[directory]]; give the folder of the images as the source"
        )

    def folder(self, path: str) -> Tree:
        tree = open_tree(self.locate(path))
        if not (os.path.isdir(tree.root) if isinstance(tree, LocalTree) else any(tree.listing(""))):
            raise BadInputError(f"{path!r} is not a folder")
        return tree

    def file(self, path: str) -> tuple[Tree, str]:
        folder, _, name = self.locate(path).rpartition("/")
        return open_tree(folder or "/"), name

    def locate(self, path: str) -> str:
        """Return a path's full location. Trainers start at the working folder, but the file's own is tried first."""
        path = path.replace("\\", "/")
        if not isinstance(self.home, LocalTree):
            if posixpath.isabs(path) or ".." in path.split("/"):
                raise BadInputError(f"{path!r} is not below the file's own folder")
            return self.home.url(posixpath.normpath(path)).removesuffix("/.")
        beside = self.home.url(os.path.expanduser(path))
        # The trainers that use JSON or YAML keep these files one folder below their working folder.
        above = [] if self._name.lower().endswith(".toml") else [posixpath.join(self.home.root, "..", path)]
        for candidate in (beside, path, *above) if "\0" not in path else ():
            if os.path.exists(candidate):
                return os.path.abspath(candidate).replace(os.sep, "/")
        is_relative = beside != os.path.expanduser(path) and path[1:3] != ":/"
        rest = (
            ", beside it or in the working folder"
            if is_relative
            else "; give its path on this machine, or from the file's folder"
        )
        raise BadInputError(f"{path!r} does not exist{rest}")

    def _named_text(self, path: str) -> str:
        return tidy(self._text(*self.file(path), what=repr(path)))

    def _text(self, tree: Tree, name: str, what: str = "it") -> str:
        return decode_text(tree.read(name, limits.ROW_BYTES, what), what, self._options.text_encoding)
