"""Imports point down the layers, and form no cycle."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    "__main__", "integrations", "api", "strategies", "plugins", "forest", "engine", "search", "runtime", "constraints",
    "common", "errors",
]  # fmt: skip
FILES = {
    path.relative_to(ROOT / "neurologic_fast").with_suffix("").parts: path
    for path in (ROOT / "neurologic_fast").rglob("*.py")
    if path != ROOT / "neurologic_fast" / "__init__.py"
}


def imports(module):
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = module[: -node.level] + tuple(node.module.split(".") if node.module else ())
            for name in node.names:
                yield from [one for one in ((*base, name.name), base, (*base, "__init__")) if one in FILES][:1]


def test_no_import_points_up_or_goes_round():
    graph = {module: set(imports(module)) for module in FILES}
    edges = [(module, other) for module, others in graph.items() for other in others]
    assert len(edges) > 300
    assert [(a, b) for a, b in edges if LAYERS.index(a[0]) > LAYERS.index(b[0])] == []
    graphlib.TopologicalSorter(graph).prepare()  # it raises on a cycle


def test_every_triton_kernel_is_in_kernels():
    assert [path.name for path in FILES.values() if "triton.language" in path.read_text(encoding="utf-8")] == []


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in FILES.values()]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []
