"""The demo: training on the bundled corpus, a score, and a first sentence."""

import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from lockstep.conf.loader import FOLDER

from . import score, synthesize
from .core.errors import UsageError

CORPUS = FOLDER / "demo_corpus"
TEXT = "hello world"


def train_command(model_dir: Path, device: str) -> list[str]:
    one_gpu = device.startswith("cuda:") or (device != "cpu" and torch.cuda.device_count() == 1)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", "--nproc_per_node=2"]
    command = [sys.executable, *([] if one_gpu else launcher), str(Path(__file__).parent / "train.py")]
    command += ["--config", str(FOLDER / "demo.yaml"), "--model_dir", str(model_dir), "--device", device]
    return command + ["--train_data", str(CORPUS / "train"), "--cv_data", str(CORPUS / "cv")]


def demo(args: Any) -> None:
    folder, device = args.model_dir, ["--device", args.device]

    environment = {"OMP_NUM_THREADS": "1", **os.environ}  # As torchrun would set it, without its warning.
    with subprocess.Popen([*train_command(folder, args.device), *args.overrides], env=environment) as job:
        if job.wait():
            raise UsageError("Training failed; the cause is above. To start anew, give another --model_dir.")

    best, wav = folder / "best.pt", folder / "hello.wav"
    first, *_, last = sorted((CORPUS / "audio").iterdir())
    scores = folder / "score.json"
    score.main([f"--checkpoint={best}", f"--cv_data={CORPUS / 'cv'}", f"--out={scores}", *device])
    synthesize.main([f"--checkpoint={best}", f"--text={TEXT}", f"--prompt={first}", f"--out={wav}", *device])

    installed = Path(sys.executable).parent
    prefix = "" if str(installed) in os.environ.get("PATH", "").split(os.pathsep) else f"{installed}{os.sep}"
    speak = ["synthesize", f"--checkpoint={best}", f"--text={TEXT}", f"--prompt={last}", "--out=other.wav"]
    print(
        f"\nListen to {wav}: '{TEXT}' in the voice of {first.name}.\n"
        f"The CV score is in {scores}.\n"
        f"\nTry another voice:\n  {prefix}lockstep {shlex.join(speak)}"
        f"\nSee the curves:\n  {prefix}tensorboard --logdir {shlex.quote(str(folder))}"
        f"\nCheck your own corpus, then train on it:\n  {prefix}lockstep check_data --config flow_base DATA"
        f"\n  {prefix}torchrun --nproc_per_node=8 --no-python {prefix}lockstep train --config flow_base "
        "--train_data DATA --cv_data CV_DATA --model_dir exp/base"
    )
