"""Offline scoring on two ranks against one, with a thread each."""

import io
from contextlib import redirect_stdout
from functools import partial
from typing import Any
from unittest.mock import patch

from lockstep.tools import score, train
from lockstep.tools.scoring.losses import evaluate

from .epochs import Setting, Timers
from .team import Team, compare, in_turns


def _score(words: list[str]) -> float:
    """From reading the first clip to the summed loss. Loading the model and CAM++ is start-up."""
    timers = Timers()
    with (
        redirect_stdout(io.StringIO()),
        patch("lockstep.tools.scoring.scorer.evaluate", timers("cv")(evaluate)),
    ):
        score.main(words)
    return timers.seconds["cv"]


def measure(pair: Team, single: Team, setting: Setting, data: str, rounds: int) -> dict[str, Any]:
    folder = setting.scratch / "scored"
    words = [
        f"--config={setting.recipe}",
        f"--train_data={setting.train}",
        f"--model_dir={folder}",
        "--device=cpu",
    ]
    single.run(train.main, [*words, *setting.overrides, "train_conf.max_steps=1"])
    words = [f"--checkpoint={next(folder.glob('epoch*.pt'))}", f"--cv_data={data}", "--device=cpu"]
    teams = {"two": partial(pair.run, _score, words), "one": partial(single.run, _score, words)}
    in_turns(teams, 1)  # Imports, the index and the speaker embeddings are start-up.
    times = in_turns(teams, rounds)
    return {"cv_two_ranks_vs_one": compare(times["two"], times["one"])}
