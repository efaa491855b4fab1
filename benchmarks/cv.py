"""Offline scoring on two ranks against one, with a thread each."""

import io
import json
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from lockstep.frontend.audio import write_audio
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.tools import score, train
from lockstep.tools.core.recipe import load_recipe
from lockstep.tools.scoring.losses import evaluate

from .team import Team, compare, in_turns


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


def _score(words: list[str]) -> float:
    """From reading the first clip to the summed loss. Loading the model and CAM++ is start-up."""
    seconds = []

    def timed(*arguments: Any) -> Any:
        started, result = time.perf_counter(), evaluate(*arguments)
        seconds.append(time.perf_counter() - started)
        return result

    with redirect_stdout(io.StringIO()), patch("lockstep.tools.scoring.scorer.evaluate", timed):
        score.main(words)
    return sum(seconds)


def measure(pair: Team, single: Team, args: Any, scratch: Path, rounds: int) -> dict[str, Any]:
    data, folder = _excerpt(args.data / "train", 60 * args.minutes, scratch / "data"), scratch / "scored"
    words = ["--config=digits", f"--train_data={data}", f"--model_dir={folder}", "--device=cpu"]
    words += [f"speaker_encoder.weights={json.dumps(str(args.campplus))}", "loader.num_workers=0"]
    single.run(
        train.main, [*words, "listening.utterances=0", "train_conf.threads=1", "train_conf.max_steps=1"]
    )
    words = [f"--checkpoint={next(folder.glob('epoch*.pt'))}", f"--cv_data={data}", "--device=cpu"]
    teams = {"two": partial(pair.run, _score, words), "one": partial(single.run, _score, words)}
    in_turns(teams, 1)  # Imports, the index and the speaker embeddings are start-up.
    times = in_turns(teams, rounds)
    return {"cv_two_ranks_vs_one": compare(times["two"], times["one"])}
