"""How long each command and `Voice` take on one core, on a small input and on one ten times as large.

Each is a process of its own with an empty cache, so start-up counts. Times are CPU seconds. With --against,
another checkout of Lockstep does the same right after.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import soundfile

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.tools.core.metrics import ASR_MODEL

HERE = Path(__file__).resolve().parent
_RATE = 24000
#: Versions before 0.4 have no `speak_many`.
_VOICE = """
import json, sys, lockstep
voice = lockstep.Voice.load(pretrained=sys.argv[1], overrides=sys.argv[3:], device="cpu")
rows = [{k: v for k, v in json.loads(line).items() if k != "utt"} for line in open(sys.argv[2])]
voice.speak_many(rows) if hasattr(voice, "speak_many") else [voice.speak(**row) for row in rows]
"""
Words = Sequence[object]


def run(checkout: Path, words: Words, folder: Path) -> float:
    """Run Python on one core in `folder`, with the Lockstep of `checkout`, and return its CPU seconds."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    more = {"PYTHONPATH": paths, "LOCKSTEP_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    core = {max(os.sched_getaffinity(0))}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=folder,
        env=os.environ | more | {"CUDA_VISIBLE_DEVICES": ""},
        preexec_fn=lambda: os.sched_setaffinity(0, core),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, words))} has failed in {checkout}:\n{done.stderr[-3000:]}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@dataclass
class Cases:
    """Each public method returns Python's arguments for an input of a size."""

    args: argparse.Namespace
    scratch: Path
    #: The checkout that trains the runs which `export` and `average` read. Later versions open those too.
    oldest: Path

    def start_up(self, _size: int) -> Words:
        return ["-m", "lockstep", "train", "--help"]

    def check_data(self, clips: int) -> Words:
        return ["-m", "lockstep", "check_data", "--config=sentences", self._clips(clips)]

    def prepare(self, clips: int) -> Words:
        pause, path = np.zeros(_RATE // 2, np.float32), self.scratch / f"talk_{clips}.flac"
        parts = (part for row in range(clips) for part in (self._corpus.audio(row, _RATE).numpy(), pause))
        soundfile.write(path, np.concatenate(list(parts)), _RATE)
        return ["-m", "lockstep", "prepare", path, "--out", "out", *self._heard]

    def synthesize(self, requests: int) -> Words:
        listed = ["--requests", self._requests(requests), "--out_dir", "wavs"]
        return ["-m", "lockstep", "synthesize", *self._model, *listed, *self.args.overrides]

    def voice(self, requests: int) -> Words:
        return ["-c", _VOICE, self.args.pretrained, self._requests(requests), *self.args.overrides]

    def score(self, requests: int) -> Words:
        model = self._model if self.args.checkpoint != self.args.pretrained else []
        data = ["--checkpoint", self.args.checkpoint, "--cv_data", self._clips(requests)]
        measures = ["--measures", "wer", "similarity", "--max_utts", requests]
        return ["-m", "lockstep", "score", *model, *data, *measures, *self._heard]

    def export(self, layers: int) -> Words:
        return ["-m", "lockstep", "export", "--checkpoint", self._trained(layers), "--out", "out"]

    def average(self, layers: int) -> Words:
        return [
            "-m",
            "lockstep",
            "average",
            "--src_path",
            self._trained(layers),
            "--dst_model=mean.pt",
            "--num=3",
        ]

    def finetune(self, clips: int) -> Words:
        """It trains for one epoch, so that the rest shows."""
        data = ["--data", self._clips(clips), "--out", "voice"]
        return ["-m", "lockstep", "finetune", *self._model, *data, *self._heard, "train_conf.max_epoch=1"]

    @property
    def _model(self) -> Words:
        return ["--pretrained", self.args.pretrained]

    @property
    def _heard(self) -> Words:
        return ["--asr_model", self.args.asr_model, *self.args.overrides]

    @cached_property
    def _corpus(self) -> Corpus:
        return Corpus.load(self.args.data)

    def _clips(self, count: int) -> Path:
        rows = np.random.default_rng(0).permutation(len(self._corpus))[:count]
        table = self._corpus.table.take(rows).select(["utt", "path", "text", "speaker"])
        lines = table.rename_columns(["utt", "audio", "text", "speaker"]).to_pylist()
        (path := self.scratch / f"clips_{count}.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return path

    def _requests(self, count: int) -> Path:
        rows = list(map(json.loads, self.args.requests.read_text().splitlines()[:count]))
        lines = (row | {"prompt": str(self.args.requests.parent / row["prompt"])} for row in rows)
        (path := self.scratch / f"requests_{count}.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return path

    def _trained(self, layers: int) -> Path:
        if not (folder := self.scratch / f"layers_{layers}").exists():
            flags = ["--config=demo", "--train_data", self._clips(4), "--model_dir=run"]
            size = f"model.decoder={{width: 512, heads: 8, layers: {layers}}}"
            steps = "train_conf={max_steps: 3, save_per_step: 1, batches_per_step: 1, keep_states: 1}"
            run(self.oldest, ["-m", "lockstep", "train", *flags, size, steps, "data.max_frames=400"], folder)
        return folder / "run"


#: The small input of each case, and what that counts.
SIZES = {
    "start_up": (1, ""),
    "check_data": (100, "clips"),
    "prepare": (6, "sentences"),
    "synthesize": (6, "requests"),
    "voice": (6, "requests"),
    "score": (4, "requests"),
    "export": (1, "layers"),
    "average": (1, "layers"),
    "finetune": (24, "clips"),
}


def operators(checkout: Path, words: Words, folder: Path) -> float:
    """Return how many operators of torch a `lockstep` command runs."""
    run(checkout, [HERE / "counting.py", "count.txt", *words[2:]], folder)
    return float((folder / "count.txt").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, path = parser.add_argument, lambda name: Path(name).resolve()
    add("--data", type=path, required=True, help="a corpus with a file for each of 1,000 clips")
    add("--requests", type=path, required=True, help="a JSONL file of 60 requests with prompts")
    add("--pretrained", type=path, required=True, help="a published folder or a run")
    add("--checkpoint", type=path, help="what `score` gets, if not --pretrained, such as its llm.pt")
    add("--asr_model", default=ASR_MODEL)
    add("--against", type=path, metavar="CHECKOUT")
    add("--only", nargs="+", choices=SIZES, default=list(SIZES))
    add("--size", type=int, help="run this size alone")
    add("--operators", action="store_true", help="count torch's operators, and not the seconds")
    add("overrides", nargs="*", help="for the commands that load a model, such as speaker_encoder.weights=F")
    args = parser.parse_intermixed_args()
    args.checkpoint = args.checkpoint or args.pretrained
    checkouts = [HERE.parent, *filter(None, [args.against])]
    measure: Callable[[Path, Words, Path], float] = operators if args.operators else run
    print(f"{'':12}{'input':>16}{'ours':>12}" + f"{'theirs':>12}{'ratio':>8}" * bool(args.against))
    with tempfile.TemporaryDirectory() as name:
        cases = Cases(args, Path(name), checkouts[-1])
        for case in args.only:
            small, unit = SIZES[case]
            for size in [args.size] if args.size else [small, 10 * small][: 1 + bool(unit)]:
                words = getattr(cases, case)(size)
                found = [measure(x, words, Path(name, f"{case}_{size}_{n}")) for n, x in enumerate(checkouts)]
                cells = [f"{each:12,.1f}" for each in found] + [f"{x / found[0]:8.2f}" for x in found[1:]]
                print(f"{case:12}{f'{size} {unit}' * bool(unit):>16}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
