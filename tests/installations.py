"""Installs Lockstep in each way, and runs its demo beside a user's own `models`, `tools` and `conf`.

    python -m tests.installations [--only sdist git copy editable]

It takes some minutes. The new venvs borrow this one's dependencies. `git` installs the last commit.
"""

import argparse
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("executor", "frontend", "models", "conf", "tools")
OWN = ("models", "tools", "conf")
WAYS = ("sdist", "git", "copy", "editable")


def run(*command, cwd, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | variables
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, timeout=1200
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


def copy_of_checkout(target, links):
    """Without `links`, each is a file that holds its target, as from a zip or from git on Windows."""
    for name in ("lockstep", *FOLDERS, "benchmarks"):
        shutil.copytree(
            ROOT / name, target / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, target)
    for name in () if links else FOLDERS:
        (target / "lockstep" / name).unlink(missing_ok=True)
        (target / "lockstep" / name).write_text(f"../{name}")
    return target


def wheel_from_sdist(checkout):
    run(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", cwd=checkout)
    (wheel,) = checkout.glob("dist/*.whl")
    return wheel


def users_project(folder):
    for name in OWN:
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").write_text(f"raise SystemExit('Lockstep took my {name} for its own')")
    return folder


def check(way, folder):
    venv.create(folder / "venv", with_pip=True)
    python = folder / "venv/bin/python"
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder / "venv"}))
    # A path that is listed so has its own .pth files ignored, and with them an editable Lockstep.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    if way == "git":
        source = [f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"]
    else:
        checkout = copy_of_checkout(folder / "checkout", links=way == "sdist")
        source = [wheel_from_sdist(checkout)] if way == "sdist" else [*["-e"] * (way == "editable"), checkout]
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", *source, cwd=folder)
    if way in ("sdist", "copy"):
        shutil.rmtree(checkout)

    found = f"import importlib.util as u; print([n for n in {(*FOLDERS, 'benchmarks')} if u.find_spec(n)])"
    assert run(python, "-c", found, cwd=folder).strip() == "[]", "it takes names that users have"
    project = users_project(folder / "project")
    variables = {"PYTHONPATH": str(project), "LOCKSTEP_CACHE": str(folder / "cache")}
    home = run(python, "-c", "import lockstep.conf as c; print(c.__file__)", cwd=project, **variables)
    assert Path(home.strip()).is_relative_to(folder), home
    run(
        folder / "venv/bin/lockstep",
        "demo",
        "--model_dir",
        "exp",
        "--device",
        "cpu",
        cwd=project,
        **variables,
    )
    assert (project / "exp/hello.wav").stat().st_size > 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=WAYS, default=WAYS)
    for way in parser.parse_args().only:
        with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
            check(way, Path(folder).resolve())
        print(f"{way}: the demo has spoken", flush=True)


if __name__ == "__main__":
    main()
