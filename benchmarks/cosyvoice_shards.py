"""A corpus as CosyVoice's recipes prepare it: parquet shards with stored embeddings and speech tokens."""

import importlib.util
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.tools.core.errors import UsageError

from . import small_cosyvoice

#: The models' own rate, as LibriTTS has it, so that neither side resamples.
RATE, TOKEN_RATE, EMBEDDING = 24_000, 25, 192
#: One for each of its two workers on each of two ranks. With fewer, its loader would repeat them.
SHARDS = 4
CV_SHARE = 0.1
_MIN_SECONDS, _MAX_SECONDS, _MAX_TEXT_BYTES = 1.1, 30, 150  # Within these, its `filter` drops nothing.


def find_checkout() -> Path:
    return Path(cast(Any, importlib.util.find_spec("cosyvoice")).origin).parent.parent


@dataclass
class Workload:
    checkout: Path
    config: Path
    train: Path
    cv: Path

    @classmethod
    def write(cls, data: Path, minutes: float, folder: Path, version: int, **values: Any) -> "Workload":
        """`values` go into the shrunken YAML."""
        checkout = find_checkout()
        config = small_cosyvoice.write_pretrained(folder / "pretrained", checkout, version, **values)
        train = write_shards(data / "train", minutes * 60, folder / "train", version)
        cv = write_shards(data / "cv", minutes * 60 * CV_SHARE, folder / "cv", version)
        return cls(checkout, config, train, cv)

    @property
    def text_model(self) -> Path:
        return self.config.parent / "CosyVoice-BlankEN"

    def flags(self, model_dir: Path, part: str = "flow") -> list[str]:
        """Those that its train.py and ours have in common."""
        flags = {"model": part, "config": self.config, "qwen_pretrain_path": self.text_model}
        flags |= {"train_data": self.train, "cv_data": self.cv}
        flags |= {"model_dir": model_dir, "tensorboard_dir": model_dir / "tensorboard"}
        return [word for name, value in flags.items() for word in (f"--{name}", str(value))]


def write_shards(source: Path, seconds: float, folder: Path, version: int) -> Path:
    """A seeded sample of a corpus, with random embeddings and tokens. Returns the list of the shards.

    Clips are cut so that all shards hold the same lengths. CosyVoice's ranks then get equally many batches:
    none waits out a timeout, and none leaves data untrained.
    """
    corpus, random = Corpus.load(source), np.random.default_rng(0)
    lengths = corpus.column("seconds")
    rows = np.array(
        [
            row
            for row in random.permutation(len(corpus)).tolist()
            if _MIN_SECONDS <= lengths[row] <= _MAX_SECONDS
            and len(corpus.utterance(row).text.encode()) <= min(_MAX_TEXT_BYTES, 50 * lengths[row])
        ],
        int,
    )
    if len(rows) < SHARDS:
        raise UsageError(f"{source} has too few clips of over {_MIN_SECONDS} s. Give --data whole sentences.")
    count = min(max(int(np.searchsorted(lengths[rows].cumsum(), seconds)), SHARDS), len(rows))
    rows = rows[: count - count % SHARDS]
    shards: list[list[dict[str, Any]]] = [[] for _ in range(SHARDS)]
    for alike in rows[np.argsort(lengths[rows])].reshape(-1, SHARDS).tolist():
        tokens = int(lengths[alike].min() * TOKEN_RATE) - 1
        for shard, row in zip(shards, alike, strict=True):
            audio, wav = io.BytesIO(), corpus.audio(row, RATE)[: tokens * RATE // TOKEN_RATE]
            soundfile.write(audio, wav.clamp(-1, 1).numpy(), RATE, format="WAV")
            shard.append(
                {
                    "utt": f"{source.name}_{row}",
                    "audio_data": audio.getvalue(),
                    "text": corpus.utterance(row).text,
                    "spk": "one",
                    "utt_embedding": random.normal(size=EMBEDDING).tolist(),
                    "spk_embedding": [1.0] * EMBEDDING,
                    "speech_token": random.integers(small_cosyvoice.SPEECH_TOKENS, size=tokens).tolist(),
                    **({"instruct": "Speak.<|endofprompt|>"} if version == 3 else {}),
                }
            )
    folder.mkdir(parents=True)
    paths = [folder / f"parquet_{number:09d}.tar" for number in range(SHARDS)]
    for path, shard in zip(paths, shards, strict=True):
        pq.write_table(pa.Table.from_pylist(shard), path)
    (folder / "data.list").write_text("".join(f"{path}\n" for path in paths))
    return folder / "data.list"
