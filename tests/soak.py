"""Kill a 2-rank run again and again, and check that it ends with the weights of an unbroken run.

    python tests/soak.py [--kills 30] [--seed 0] [section.key=value ...]

Each launch is killed with SIGKILL: one worker, both, or both and torchrun. A third of the kills wait for a
half-written checkpoint file, a tenth strike during start-up, and the rest at a random moment of training.
It needs Linux, for /proc.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
CORPUS = ROOT / "conf" / "demo_corpus"
DEADLINE = 600


def start(folder: Path, steps: int, overrides: list[str]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1"]
    command += ["--nproc_per_node=2", str(ROOT / "tools" / "train.py"), "--config=demo", "--device=cpu"]
    command += [f"--train_data={CORPUS / 'train'}", f"--cv_data={CORPUS / 'cv'}", f"--model_dir={folder}"]
    settings = [
        f"max_steps={steps}",
        "max_epoch=null",
        "batches_per_step=3",
        "ema_decay=0.9",
        "log_interval=2",
    ]
    settings += ["save_per_step=3", "cv_per_step=12", "max_cv_batches=2", "keep_last=2"]
    command += [
        "--num_workers=1",
        "listening.utterances=0",
        *(f"train_conf.{setting}" for setting in settings),
        *overrides,
    ]
    with open(folder.with_suffix(".log"), "w") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, "OMP_NUM_THREADS": "1"})


def children(pid: int) -> list[int]:
    with suppress(OSError):
        return [
            int(n) for path in Path(f"/proc/{pid}/task").glob("*/children") for n in path.read_text().split()
        ]
    return []


def kill(pids: list[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def wait_until(condition: Callable[[], object], job: subprocess.Popen[bytes], folder: Path) -> None:
    end = time.monotonic() + DEADLINE
    while not condition():
        if job.poll() is not None or time.monotonic() > end:
            kill([*children(job.pid), job.pid] if job.poll() is None else [])
            sys.exit(f"The run ended or hung by itself:\n{folder.with_suffix('.log').read_text()}")
        time.sleep(0.005)


def finish(folder: Path, steps: int, overrides: list[str]) -> None:
    job = start(folder, steps, overrides)
    wait_until(lambda: job.poll() == 0, job, folder)


def half_written(folder: Path) -> bool:
    return any(
        name.endswith(".partial") and "status" not in name for *_, names in os.walk(folder) for name in names
    )


def break_once(folder: Path, steps: int, overrides: list[str], moment: str, draw: random.Random) -> None:
    (folder / "status.json").unlink(missing_ok=True)
    job = start(folder, steps, overrides)
    if moment == "start-up":
        wait_until(lambda: (folder / "status.json").exists(), job, folder)
    else:
        # Counted in log lines, two steps each, so that the run gets as far on a slow machine.
        lines = draw.randint(2, 5)
        wait_until(lambda: folder.with_suffix(".log").read_text().count(" TRAIN ") >= lines, job, folder)
        time.sleep(draw.uniform(0, 0.2))
    if moment == "save":
        wait_until(lambda: half_written(folder), job, folder)
    workers = children(job.pid)
    if not workers:
        sys.exit("The run was over before the kill. Raise --steps_per_kill.")
    kill(draw.choice([workers[:1], workers[1:], workers, [*workers, job.pid]]))
    wait_until(lambda: job.poll() is not None, job, folder)


def curves(folder: Path) -> list[tuple[object, ...]]:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row.get("TRAIN/loss"), row.get("CV/loss")) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--steps_per_kill", type=int, default=10, help="sets the length of the run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    draw, steps = random.Random(args.seed), args.steps_per_kill * (args.kills + 2)
    moments = ["save" if n % 3 == 0 else "start-up" if n % 9 == 2 else "training" for n in range(args.kills)]
    draw.shuffle(moments)

    with tempfile.TemporaryDirectory(prefix="lockstep-soak-") as scratch:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        cut_files, resumed_from = 0, set()
        for number, moment in enumerate(moments, 1):
            break_once(broken, steps, args.overrides, moment, draw)
            cut_files += half_written(broken)
            states = sorted(path.parent.name for path in broken.glob("state/*/part_0.json"))
            resumed_from.update(states[-1:])
            print(f"kill {number} during {moment}; states: {', '.join(states) or 'none'}", flush=True)
        if len(resumed_from) < args.kills // 3:
            sys.exit(
                "Most kills came before a new state was saved, so they prove little. Use a quicker disk."
            )
        finish(broken, steps, args.overrides)
        finish(whole, steps, args.overrides)
        names = sorted(path.name for path in whole.glob("*.pt"))
        if not names or names != sorted(path.name for path in broken.glob("*.pt")):
            sys.exit(f"The runs left different files: {names} and {sorted(broken.glob('*.pt'))}")
        for name in names:
            found, expected = (torch.load(run / name, weights_only=True) for run in (broken, whole))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
        if curves(broken) != curves(whole):
            sys.exit("The weights are equal, but metrics.jsonl differs.")
    print(
        f"After {args.kills} kills ({dict(Counter(moments))}; {cut_files} left a half-written file) "
        f"in {steps} steps and {len(resumed_from)} resume points, "
        f"{len(names)} weights files and the curves equal the unbroken run's, bit for bit."
    )


if __name__ == "__main__":
    main()
