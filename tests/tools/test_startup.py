"""A command spends no time at its start on what it does not need."""

import subprocess
import sys

import pytest

from tests.launch import ROOT

pytestmark = pytest.mark.slow

PROGRAM = """
import gc, sys
from lockstep.tools import synthesize
synthesize.main(sys.argv[1:])
assert "torch._dynamo" not in sys.modules
assert gc.isenabled() and gc.get_freeze_count() > 10_000
"""


def test_speaking_imports_no_compiler_and_keeps_the_collector_off_torch(speech_run, tmp_path):
    argv = [f"--checkpoint={speech_run.folder}", "--text=good", "--speaker=alto", "--device=cpu"]
    command = [sys.executable, "-c", PROGRAM, *argv, f"--out={tmp_path}/good.wav"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=120)


LEAVES_A_FILE_OPEN = """
import gc, sys
from lockstep.tools.cli import run

def main(argv):
    hook = {"file": open(argv[0], "w")}
    hook["executor"] = [hook]
    hook["file"].write("last line")
    gc.collect()

run(main, sys.argv[1:])
"""


def test_a_file_that_a_hook_leaves_open_is_written_at_the_exit(tmp_path):
    command = [sys.executable, "-c", LEAVES_A_FILE_OPEN, tmp_path / "log"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=120)
    assert (tmp_path / "log").read_text() == "last line"
