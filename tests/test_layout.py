import ast

import pytest

from tests.launch import ROOT

PACKAGES = {"executor", "frontend", "models", "conf", "tools"}


@pytest.mark.parametrize("package", sorted(PACKAGES - {"tools"}))
def test_only_tools_imports_the_other_packages(package):
    imported = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.split(".")[0])
    assert imported & PACKAGES == {package}
