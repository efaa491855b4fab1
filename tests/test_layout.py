import ast
import importlib
import shlex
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
def test_no_folder_is_imported_by_a_name_that_users_have(folder):
    packages = {name[0] for name in imports_in(folder)}
    assert "lockstep" in packages and not packages & FOLDERS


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
    for tool, text in zip(TOOLS, done.stdout.split("usage: ")[1:], strict=True):
        example = shlex.split(text.rpartition("Example:")[2].replace("\\\n", ""))
        assert example[:2] == ["lockstep", tool]
        importlib.import_module(f"lockstep.tools.{tool}").parse(example[2:])
