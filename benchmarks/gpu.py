"""Speed and peak memory of the large models on one device, fed by the real loader. It needs no download."""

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
from lockstep.tools import train

from .team import spread

HOURS, EPOCHS, RATE = 5.0, 3, 24_000
_RECORDING_SECONDS, _LETTERS_PER_SECOND = 120, 15
_TAGS = ("mfu", "audio_seconds_per_second", "steps_per_second", "data_wait_share", "peak_memory_gib")


#: The sizes of SmolLM2-135M.
_LM = "{model_type: llama, hidden_size: 576, intermediate_size: 1536, num_hidden_layers: 30, "
_LM += "num_attention_heads: 9, num_key_value_heads: 3, tie_word_embeddings: true}"


class RandomCodec:
    """Has Mimi's shape, and costs nothing."""

    sample_rate, frame_rate, codebook_size = RATE, 12.5, 2048

    def __init__(self, codebooks: int) -> None:
        self._codebooks = codebooks

    def encode(self, samples: torch.Tensor) -> torch.Tensor:
        frames, draw = len(samples) // 1920 + 1, torch.Generator().manual_seed(len(samples))
        return torch.randint(self.codebook_size, (frames, self._codebooks), generator=draw)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return torch.zeros(1920 * len(codes))


def runs(corpus: Path, with_cosyvoice: bool) -> dict[str, list[str]]:
    """The words of `lockstep train`, by the name of the run. Those that compile come last."""
    data, found = [f"--train_data={corpus}", f"data.cache_dir={json.dumps(str(corpus.parent / 'cache'))}"], {}
    if with_cosyvoice:
        from . import full_size

        full_size.write(folder := corpus.parent / "cosyvoice", batches=20)
        quiet = ["--use_amp", "train_conf.monitor=loss", "listening.utterances=0"]
        found = {f"cosyvoice_{part}": [*full_size.flags(folder, part), *quiet] for part in ("llm", "flow")}
        found["cosyvoice_llm_lora"] = [*found["cosyvoice_llm"], "train_conf.lora.rank=16"]
    codec = f"codec={{name: {__name__}.RandomCodec, codebooks: 8}}"
    found["codec_lm"] = ["--config=codec_lm", *data, "model.pretrained=null", f"model.config={_LM}", codec]
    found["codec_lm"] += ["train_conf.steps_per_epoch=5"]
    plain = [*data, "speaker_encoder.weights=untrained", "text.kind=characters"]
    return found | {
        f"{recipe}_{mode}": [f"--config={recipe}", *plain, f"train_conf.compile={mode == 'compiled'}"]
        for mode in ("eager", "compiled")
        for recipe in ("flow_large", "flow_base")
    }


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


def measure(device: str, folder: Path, words: Sequence[str]) -> dict[str, Any]:
    """What `lockstep train` logs for each epoch but the first, which fills the caches and compiles."""
    settings = [f"max_epoch={EPOCHS}", "log_interval=1000000", "keep_states=0", "save_per_epoch=0"]
    overrides = [f"train_conf.{setting}" for setting in (*settings, "loggers=[jsonl]")]
    started, ranks = time.monotonic(), Ranks(device)
    train.main([f"--model_dir={folder}", f"--device={device}", *overrides, *words])
    for weights in folder.glob("*.pt"):
        weights.unlink()
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    rows = [row for row in rows if "TRAIN/loss" in row][1:]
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
