"""No test runs the benchmarks, so this finds a name of ours that a script uses and that has moved."""

import ast
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType

import pytest

from tests.support import ROOT

FOLDERS = [ROOT / "tools", ROOT / "tools/benchmarks"]
SCRIPTS = sorted(script for folder in FOLDERS for script in folder.glob("*.py"))
OURS = {"latentcache", "tests", "tools", *(script.stem for script in SCRIPTS)}


def names_used(source):
    """The dotted name of each thing that is imported, also within a function, or is read from an imported name."""
    nodes = list(ast.walk(ast.parse(source)))
    # What a handler imports is a fallback for an earlier release.
    fallbacks = {inner for node in nodes if isinstance(node, ast.ExceptHandler) for inner in ast.walk(node)}
    names, bound = set(), {}
    for node in set(nodes) - fallbacks:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                names.add(name := alias.name if isinstance(node, ast.Import) else f"{node.module}.{alias.name}")
                bound[alias.asname or alias.name] = name
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in bound:
            names.add(f"{bound[node.value.id]}.{node.attr}")
    return {name for name in names if name.partition(".")[0] in OURS}


def exists(name):
    parent, _, last = name.rpartition(".")
    try:
        owner = resolve_name(parent) if parent else import_module(name)
        # Only a module's attributes are checked, since a local variable may hide any other name.
        return not parent or not isinstance(owner, ModuleType) or hasattr(owner, last) or bool(import_module(name))
    except (ImportError, AttributeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name.partition(".")[0] not in OURS:
            pytest.skip(f"{error.name} is missing")
        return False


def missing(source):
    return sorted(name for name in names_used(source) if not exists(name))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_script_finds_what_it_names(script, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    assert missing(script.read_bytes()) == []


def test_a_moved_name_is_noticed():
    source = """
import latentcache as lc, latentcache.gone
def main():
    from latentcache import errors
    from latentcache.errors import UsageError, Moved
    return lc.encode, lc.moved, errors.UsageError, errors.Renamed
"""
    assert missing(source) == [f"latentcache.{name}" for name in ("errors.Moved", "errors.Renamed", "gone", "moved")]
