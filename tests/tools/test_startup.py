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
