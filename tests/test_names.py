import ast
from collections import defaultdict

from tests.support import ROOT


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for file in (ROOT / "latentcache").rglob("*.py"):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(file.name)
    assert "LatentStream" in homes
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
