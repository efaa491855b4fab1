"""Running the benchmark's parts, and writing their report."""

import importlib.metadata
import json
import os
import platform
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lockstep.executor.files import write_atomically
from lockstep.frontend import Corpus, write_audio

from ..errors import UsageError
from ..training.recipe import load_recipe
from . import PARTS, cv, epochs, gpu, loops, saving, speaker
from .team import Team

FORMAT_VERSION = 1
ROUNDS = {"loop": 20, "epochs": 2, "flow_base": 1, "campplus": 15, "cv": 5, "save": 3}
PEERS = {"loop": ("accelerate", "lightning"), "campplus": ("onnx", "onnxruntime")}
NEED_DATA = {"epochs", "flow_base", "campplus", "cv"}


def _excerpt(source: Path, seconds: float, folder: Path) -> str:
    """A seeded sample of a corpus, as a folder of clips with their transcripts."""
    recipe = load_recipe("digits")
    corpus = Corpus.load(source, recipe.data, recipe.mel)
    rows = np.random.default_rng(0).permutation(len(corpus))
    count = max(8, int(np.searchsorted(corpus.column("seconds")[rows].cumsum(), seconds)))
    folder.mkdir(parents=True)
    for row in map(int, rows[:count]):
        write_audio(folder / f"{row}.wav", corpus.audio(row, recipe.mel.sample_rate), recipe.mel.sample_rate)
        (folder / f"{row}.txt").write_text(corpus.utterance(row).text, encoding="utf-8")
    return str(folder)


def _setting(args: Any, recipe: str, share: float, scratch: Path, *overrides: str) -> epochs.Setting:
    """`share` of --minutes of the training data, and a twentieth as much CV data."""
    scratch.mkdir()
    seconds = args.minutes * 60 * share
    train, held = (
        _excerpt(args.data / n, seconds / cut, scratch / n) for n, cut in (("train", 1), ("cv", 20))
    )
    common = [
        f"speaker_encoder.weights={json.dumps(str(args.campplus))}",
        "train_conf.threads=1",
        "loader.num_workers=0",
        "listening.utterances=0",  # The peer does not synthesise at each CV.
    ]
    return epochs.Setting(recipe, [*common, *overrides], train, held, args.campplus, scratch)


def _cpu_parts(args: Any, parts: list[str], scratch: Path) -> Iterator[dict[str, Any]]:
    rounds = {part: args.rounds or count for part, count in ROUNDS.items()}
    with Team(2) as pair, Team(1) as single:
        if "loop" in parts:
            yield loops.measure(pair, scratch, rounds["loop"])
        if "epochs" in parts:
            setting = _setting(args, "digits", 1, scratch / "epochs", "train_conf.max_epoch=5")
            yield {"epochs_vs_cosyvoice_style": epochs.measure(pair, setting, rounds["epochs"])}
        if "flow_base" in parts:
            # What a CPU can bear: short batches in fp32. The peer has no EMA, so neither side does.
            small = ["max_epoch=2", "precision=fp32", "ema_decay=null"]
            overrides = ["data.max_frames=400", *(f"train_conf.{each}" for each in small)]
            setting = _setting(args, "flow_base", 0.15, scratch / "base", *overrides)
            yield {"flow_base_epochs_vs_cosyvoice_style": epochs.measure(pair, setting, rounds["flow_base"])}
        if "campplus" in parts:
            yield single.run(speaker.measure, args.data / "train", args.campplus, scratch, rounds["campplus"])
        if "cv" in parts:
            setting = _setting(args, "digits", 1, scratch / "cv")
            yield cv.measure(pair, single, setting, setting.train, rounds["cv"])
        if "save" in parts:
            yield saving.measure(pair, scratch, rounds["save"])


def _machine() -> dict[str, Any]:
    versions = {}
    for package in ("torch", *(peer for peers in PEERS.values() for peer in peers)):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    processor = platform.processor()
    with suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    return {"processor": processor, "cores": os.cpu_count(), "python": platform.python_version(), **versions}


def _chosen_parts(args: Any, machine: dict[str, Any]) -> list[str]:
    parts = args.only or [part for part in PARTS if part != "gpu" or torch.cuda.is_available()]
    if "gpu" in parts and not torch.cuda.is_available():
        raise UsageError("The part gpu needs a GPU, and torch sees none.")
    if missing := [peer for part in parts for peer in PEERS.get(part, ()) if peer not in machine]:
        raise UsageError(f'The peers {", ".join(missing)} are not installed. Run: pip install ".[bench]"')
    if NEED_DATA & set(parts):
        if args.data is None or not all((args.data / name).exists() for name in ("train", "cv")):
            raise UsageError(
                "Give --data a folder that holds the corpora train/ and cv/, or choose parts with --only."
            )
        if args.campplus is None or not args.campplus.is_file():
            raise UsageError("Give --campplus a file of CAM++ weights, or choose parts with --only.")
    return parts


def run_benchmarks(args: Any) -> None:
    started, machine = time.monotonic(), _machine()
    parts = _chosen_parts(args, machine)
    report: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "machine": machine,
        "ratios": {},
        "details": {},
    }

    def write() -> None:
        write_atomically(
            {args.out: json.dumps(report | {"seconds": time.monotonic() - started}, indent=1) + "\n"}
        )

    write()
    # Beside the output, since the system's temporary folder may be in memory, where a sync is free.
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=args.out.parent) as name:
        scratch = Path(name).resolve()
        os.environ["LOCKSTEP_CACHE"] = str(scratch / "cache")
        for results in _cpu_parts(args, parts, scratch) if parts != ["gpu"] else ():
            for key, result in results.items():
                report["ratios"][key], report["details"][key] = result["ratio"]["median"], result
                print(
                    "{:<38}{median:6.2f}   ({min:.2f} to {max:.2f})".format(key, **result["ratio"]),
                    flush=True,
                )
            write()
        for mode in ("eager", "compiled") if "gpu" in parts else ():
            result = gpu.measure("cuda", scratch, [f"train_conf.compile={mode == 'compiled'}"])
            report.setdefault("gpu", {})[mode] = result
            print(f"flow_large, {mode}: {json.dumps(result)}", flush=True)
            write()
