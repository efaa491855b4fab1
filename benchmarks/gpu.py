"""Model FLOP utilisation of a flow recipe on one device, fed by the real loader. It needs no download."""

import json
import multiprocessing
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch

from lockstep.executor.distributed.ranks import Ranks
from lockstep.tools.core.recipe import layered
from lockstep.tools.core.stored_recipe import Asked
from lockstep.tools.training.assembly import Launch, assemble

from .team import spread

#: A recipe and its overrides, by the name of the run.
RUNS = {
    f"{recipe}_{mode}": (recipe, [f"train_conf.compile={mode == 'compiled'}"])
    for recipe in ("flow_large", "flow_base")
    for mode in ("eager", "compiled")
}
HOURS, EPOCHS, RATE = 5.0, 3, 24_000
_RECORDING_SECONDS, _LETTERS_PER_SECOND = 120, 15
_TAGS = ("mfu", "audio_seconds_per_second", "steps_per_second", "data_wait_share", "peak_memory_gib")


def write_corpus(folder: Path, hours: float = HOURS, longest: float = 30.0) -> Path:
    """Clips with the lengths of read speech and random texts, all cut from one recording of noise."""
    random = np.random.default_rng(0)
    folder.mkdir(parents=True)
    soundfile.write(folder / "noise.wav", random.normal(0, 0.1, _RECORDING_SECONDS * RATE), RATE)
    rows: list[dict[str, Any]] = []
    total, letters = 0.0, list("abcdefghijklmnopqrstuvwxyz")
    while total < hours * 3600:
        seconds = round(float(np.clip(random.lognormal(1.5, 0.75), 0.5, longest)), 2)
        offset = round(random.uniform(0, _RECORDING_SECONDS - seconds), 3)
        text = "".join(random.choice(letters, round(seconds * _LETTERS_PER_SECOND)))
        rows.append({"utt": str(len(rows)), "offset": offset, "duration": seconds, "text": text})
        total += seconds
    lines = (json.dumps({**row, "audio": "noise.wav", "speaker": "one"}) + "\n" for row in rows)
    (folder / "clips.jsonl").write_text("".join(lines))
    return folder / "clips.jsonl"


def measure(device: str, corpus: Path, folder: Path, recipe: str, overrides: Sequence[str]) -> dict[str, Any]:
    """What `lockstep train` logs for each epoch but the first, which fills the caches and compiles."""
    settings = [f"max_epoch={EPOCHS}", "log_interval=1000000", "keep_states=0", "save_per_epoch=0"]
    overrides = [
        "speaker_encoder.weights=untrained",
        f"data.cache_dir={json.dumps(str(corpus.parent / 'cache'))}",
        *(f"train_conf.{setting}" for setting in (*settings, "loggers=[jsonl]")),
        "text.kind=characters",
        *overrides,
    ]
    launch = Launch([str(corpus)], None, options={"model_dir": folder, "device": device})
    started, ranks = time.monotonic(), Ranks(device)
    assemble(launch, Asked.of(layered(recipe, overrides, None), overrides), ranks).fit()
    for weights in folder.glob("*.pt"):
        weights.unlink()
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()[1:]]
    name = torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "cpu"
    tags = [tag for tag in _TAGS if f"TRAIN/{tag}" in rows[0]]
    figures = {tag: spread([row[f"TRAIN/{tag}"] for row in rows]) for tag in tags}
    return {"device": name, "seconds": time.monotonic() - started, **figures}


def measure_apart(*arguments: Any, deadline: float | None = None) -> dict[str, Any]:
    """`measure` in a process of its own, so that no run inherits another's memory, graphs or plans.

    Past `deadline` seconds that process is killed, and TimeoutError is raised.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_send, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        if not ours.poll(deadline):
            raise TimeoutError(f"it took over {deadline:.0f} s")
        return ours.recv()
    except EOFError:
        raise RuntimeError("the run failed; its messages are above") from None
    finally:
        process.kill()
        process.join()


def _send(connection: Any, *arguments: Any) -> None:
    connection.send(measure(*arguments))
