import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from tests.launch import ROOT


def test_no_module_of_the_frontend_imports_itself_by_way_of_others():
    """Imports inside functions count too."""
    graph = {}
    for path in (ROOT / "frontend").rglob("*.py"):
        *package, name = ["lockstep", *path.relative_to(ROOT).with_suffix("").parts]
        imported = graph.setdefault(".".join([*package, name]).removesuffix(".__init__"), set())
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), ".".join(package))
                imported |= {module} if node.module else {f"{module}.{alias.name}" for alias in node.names}
    assert "lockstep.frontend.corpus.config" in graph["lockstep.frontend.corpus.index"]
    TopologicalSorter(graph).prepare()  # raises CycleError
