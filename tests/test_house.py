"""Rules of the layout that the import linter cannot state."""

import ast
from collections import defaultdict

from tests.support.servers import ROOT


def test_a_class_name_means_one_thing():
    homes = defaultdict(list)
    for file in (ROOT / "shim/oneletter").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(file.name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
