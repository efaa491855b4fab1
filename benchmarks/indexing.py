"""Measure how the first indexing grows: ten times the shards, and ten times the rows without durations.

Usage: python -m benchmarks.indexing [--shards N] [--rows N] [--scratch DIR]

Every clip is decoded. Clips last 0.2 s, so that the work around the decoding shows.
"""

import argparse
import io
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from lockstep.frontend.corpus.config import DataConfig
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.mel import MelConfig

RATE, FILES, ROWS_PER_SHARD = 8000, 1000, 20


def _clip(number: int) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, np.random.default_rng(number).normal(0, 0.1, RATE // 5), RATE, format="WAV")
    return file.getvalue()


def write_shards(root: Path, count: int) -> int:
    clips = [_clip(number) for number in range(ROWS_PER_SHARD)]
    for shard in range(count):
        utts = [f"{shard}_{number}" for number in range(ROWS_PER_SHARD)]
        table = pa.table({"utt": utts, "audio_data": clips, "text": ["hello"] * ROWS_PER_SHARD})
        pq.write_table(table, root / f"{shard}.parquet")
    return count * ROWS_PER_SHARD


def write_rows(root: Path, count: int) -> int:
    """The paths are distinct, but lead through linked folders to the same files."""
    (root / "audio").mkdir()
    for number in range(min(count, FILES)):
        (root / "audio" / f"{number}.wav").write_bytes(_clip(number))
    for folder in range(-(-count // FILES)):
        (root / str(folder)).symlink_to("audio")
    rows = ({"audio": "{}/{}.wav".format(*divmod(row, FILES)), "text": "hello"} for row in range(count))
    (root / "manifest.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return count


def cost(write: Callable[[Path, int], int], count: int, scratch: str | None) -> dict[str, float]:
    """Seconds to index a new corpus. The CPU time includes the decoding processes'."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        (root := Path(folder, "corpus")).mkdir()
        rows, before = write(root, count), os.times()
        corpus = Corpus.load(root, DataConfig(cache_dir=f"{folder}/cache"), MelConfig(preset="8k"))
        *busy, wall = (now - then for now, then in zip(os.times(), before, strict=True))
        if len(corpus) != rows:
            raise RuntimeError(f"Only {len(corpus)} of {rows} rows were kept: {corpus.skipped}")
    return {"cpu_seconds": round(sum(busy), 2), "seconds": round(wall, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shards", type=int, default=200, help="the smaller number of shards")
    parser.add_argument("--rows", type=int, default=100_000, help="the smaller number of rows")
    parser.add_argument("--scratch", help="where to put up to 1 GB of temporary files")
    args = parser.parse_args()
    for name, write, count in (("shards", write_shards, args.shards), ("rows", write_rows, args.rows)):
        cost(write, 10, args.scratch)  # What a process pays only once would flatter the ratio.
        small, large = (cost(write, size, args.scratch) for size in (count, 10 * count))
        growth = {key: round(large[key] / max(small[key], 0.01), 1) for key in small}
        print(json.dumps({name: {count: small, 10 * count: large}, "growth": growth}), flush=True)


if __name__ == "__main__":
    main()
