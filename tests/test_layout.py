import ast
import subprocess
import sys

import pytest

import lockstep
from lockstep.tools.cli import TOOLS
from tests.launch import ROOT

FOLDERS = {"executor", "frontend", "models", "conf", "tools"}


def imports_in(folder):
    """The full name of everything that the files of a folder import."""
    for path in (ROOT / folder).rglob("*.py"):
        package = ["lockstep", *path.relative_to(ROOT).parts[:-1]]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) + 1 - node.level] if node.level else []
                yield from (
                    [*base, *filter(None, (node.module or "").split(".")), a.name] for a in node.names
                )


@pytest.mark.parametrize("folder", sorted(FOLDERS))
def test_only_tools_imports_the_other_folders_and_none_uses_a_name_that_users_have(folder):
    names = list(imports_in(folder))
    assert not {name[0] for name in names} & FOLDERS
    inner = {name[1] for name in names if name[0] == "lockstep" and len(name) > 1} - {"migrations"}
    assert inner == (FOLDERS if folder == "tools" else {folder})


def test_the_public_face():
    assert all(getattr(lockstep, name).__name__ == name for name in lockstep.__all__)


def test_no_help_imports_torch():
    program = f"""
import contextlib, importlib, sys
for tool in {list(TOOLS)}:
    with contextlib.suppress(SystemExit):
        importlib.import_module("lockstep.tools." + tool).main(["--help"])
assert not {{"torch", "numpy", "pydantic"}} & set(sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0 and done.stdout.count("usage: lockstep") == len(TOOLS), done.stderr
