"""Kill runs again and again, and check that each ends with the weights and curves of an unbroken run.

    python -m tests.soak [--kills 200] [--seed 0] [section.key=value ...]

Half of the runs train a small flow model on 2 ranks, and a quarter a GAN; those must end bit for bit alike.
The others train the flow model on 1, 2 or 3 ranks, drawn anew after each kill, and must agree to 1e-4.

SIGKILL goes to one rank or to all. A third of the kills wait for a half-written checkpoint file, a tenth
strike during start-up, and the rest at a random moment of training. The first launch of each run is a real
torchrun, which may be killed too. The others are forked, which saves importing torch. It needs Linux.
"""

import argparse
import json
import math
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.launch import ROOT, Job, descendants, launch, start_ranks, torchrun
from tests.tools import runs

DEADLINE, KILLS_PER_RUN, STEPS_PER_KILL = 600, 10, 10
SETTINGS = ["max_epoch=null", "batches_per_step=3", "ema_decay=0.9", "log_interval=2", "threads=1"]
SETTINGS += ["save_per_step=3", "cv_per_step=12", "max_cv_batches=2", "keep_last=2"]
FLOW = ["--config=demo", f"--train_data={runs.CORPUS / 'train'}", f"--cv_data={runs.CORPUS / 'cv'}"]
FLOW += [*runs.TINY_ACOUSTIC, "data.max_frames=150", "listening.utterances=0"]
GAN = [
    f"--config={ROOT / 'tests/executor/gan.yaml'}",
    "--train_data=90",
    "--cv_data=12",
    "hooks=[tests.tools.runs:Slow]",
]


@dataclass(frozen=True)
class Kind:
    name: str
    words: tuple[str, ...]
    world_sizes: tuple[int, ...]
    #: The largest difference of a tensor from the unbroken run's, over its norm.
    tolerance: float


SAME = Kind("flow", tuple(FLOW), (2,), 0)
KINDS = [SAME, Kind("GAN", tuple(GAN), (2,), 0), Kind("resized flow", tuple(FLOW), (1, 2, 3), 1e-4), SAME]


class Forked:
    """Ranks without a launcher, with the members of `Job` that are used here."""

    def __init__(self, words, folder, world_size, address=None):
        """The run goes to `address`, if that is given."""
        self._logs = Path(tempfile.mkdtemp(dir=folder.parent))
        self._ranks = start_ranks(runs.fit, world_size, (words, address or folder), self._logs)
        self._end = time.monotonic() + DEADLINE
        self.victims = [[rank.pid] for rank in self._ranks] + [[rank.pid for rank in self._ranks]]

    @property
    def log(self):
        return "".join(path.read_text() for path in self._logs.glob("*.log"))

    @property
    def codes(self):
        return [rank.exitcode for rank in self._ranks]

    def wait_until(self, condition):
        while not condition():
            assert time.monotonic() < self._end and all(rank.is_alive() for rank in self._ranks), self.log
            time.sleep(0.005)

    def wait(self):
        for rank in self._ranks:
            rank.join(max(0, self._end - time.monotonic()))
            assert not rank.is_alive(), f"A rank outlives the kill:\n{self.log}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for rank in self._ranks:
            rank.kill()


class Torchrun(Job):
    def __init__(self, words, folder, world_size):
        super().__init__(
            torchrun("tools/train.py", *words, f"--model_dir={folder}", ranks=world_size), DEADLINE
        )

    @property
    def victims(self):
        everyone = descendants(self.process.pid)
        loaders = {pid for parent in everyone for pid in descendants(parent)}
        ranks = [pid for pid in everyone if pid not in loaders]
        return [*([pid] for pid in ranks), ranks, [*ranks, self.process.pid]]


def half_written(folder):
    names = (name for *_, names in os.walk(folder) for name in names)
    return any(name.endswith(".partial") and "status" not in name for name in names)


def break_once(job, folder, moment, draw):
    if moment == "start-up":
        job.wait_until((folder / "status.json").exists)
    else:
        lines = draw.randint(2, 4)  # Counted in log lines, so that the run gets as far on a slow machine.
        job.wait_until(lambda: job.log.count("TRAIN epoch") >= lines)
        time.sleep(draw.uniform(0, 0.05))
    if moment == "save":
        job.wait_until(lambda: half_written(folder))
    for pid in draw.choice(job.victims):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    job.wait()


def break_often(kind, words, folder, kills, draw, counts):
    moments = ["save" if n % 3 == 0 else "start-up" if n % 9 == 2 else "training" for n in range(kills)]
    resumed_from, world_size = set(), 2
    for number, moment in enumerate(draw.sample(moments, kills)):
        (folder / "status.json").unlink(missing_ok=True)
        with (Forked if number else Torchrun)(words, folder, world_size) as job:
            break_once(job, folder, moment, draw)
        resumed_from.update(sorted(path.parent.name for path in folder.glob("state/*/part_0.json"))[-1:])
        before, world_size = world_size, draw.choice(kind.world_sizes)
        counts.update({f"kills of a {kind.name}": 1, "left a half-written file": int(half_written(folder))})
        counts["changed the world size"] += before != world_size
    assert len(resumed_from) >= kills // 3, (
        "Most kills came before a new state was saved. Use a quicker disk."
    )
    launch(runs.fit, world_size, words, folder, deadline=DEADLINE)


def difference(broken, whole):
    """The largest relative difference between the weights files, and between the curves, of two runs."""
    names = sorted(path.name for path in whole.glob("*.pt"))
    assert names and names == sorted(path.name for path in broken.glob("*.pt")), "The files differ."
    pairs = [(curves(broken), curves(whole))]
    for name in names:
        found, expected = (torch.load(run / name, weights_only=True) for run in (broken, whole))
        pairs += [(found[key].double(), expected[key].double()) for key in expected]
    return torch.stack([(a - b).norm() / b.norm().clamp(min=1e-12) for a, b in pairs]).max().item()


def curves(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    points = [(row["step"], row.get("TRAIN/loss", 0), row.get("CV/loss", 0)) for row in rows]
    return torch.tensor(points, dtype=torch.float64) / torch.tensor([len(points), 1, 1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    draw, counts, worst = random.Random(args.seed), Counter(), Counter()
    per_run = min(KILLS_PER_RUN, math.ceil(args.kills / 3))
    settings = [f"train_conf.{each}" for each in (*SETTINGS, f"max_steps={STEPS_PER_KILL * (per_run + 3)}")]
    with tempfile.TemporaryDirectory(prefix="lockstep-soak-") as scratch:
        os.environ["LOCKSTEP_CACHE"] = f"{scratch}/cache"
        for number, done in enumerate(range(0, args.kills, per_run)):
            kind, kills = KINDS[number % len(KINDS)], min(per_run, args.kills - done)
            words = [*kind.words, "--device=cpu", "--num_workers=1", *settings, *args.overrides]
            whole, broken = Path(scratch, kind.name.split()[-1]), Path(scratch, f"broken_{number}")
            if not whole.exists():
                launch(runs.fit, 2, words, whole, deadline=DEADLINE)
            break_often(kind, words, broken, kills, draw, counts)
            found = difference(broken, whole)
            print(f"A {kind.name} differs by {found:.2g} after {kills} kills.", flush=True)
            if not found <= kind.tolerance:
                sys.exit(f"That is more than {kind.tolerance:g}.")
            worst[kind.name] = max(worst[kind.name], found)
    print(f"Survived {args.kills} kills: {dict(counts)}. The largest differences: {dict(worst)}.")


if __name__ == "__main__":
    main()
