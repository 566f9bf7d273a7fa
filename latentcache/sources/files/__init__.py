"""Files and their names, wherever they lie."""

from latentcache.sources.files.local import LocalTree
from latentcache.sources.files.remote import RemoteTree
from latentcache.sources.files.trees import Tree
from latentcache.storage import is_remote


def open_tree(root: str) -> Tree:
    return RemoteTree(root) if is_remote(root) else LocalTree(root)
