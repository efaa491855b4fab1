"""Whole runs with CV and saves, against a loop in the style of CosyVoice's executor on the same batches."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lockstep.executor.checkpoint.manager import CheckpointManager
from lockstep.executor.distributed.ranks import Ranks
from lockstep.executor.evaluation import evaluate
from lockstep.executor.optim.build import build_optimizer, build_scheduler
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.loading.speech import SpeechLoader
from lockstep.frontend.speaker.embeddings import SpeakerEmbeddings
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.recipe import layered, load_recipe
from lockstep.tools.core.stored_recipe import Asked
from lockstep.tools.training.assembly import Launch, assemble
from lockstep.tools.training.networks import build_for_training

from .plain_campplus import PlainCAMPlusPlus, kaldi_fbank
from .team import Team, compare, in_turns

CPU = torch.device("cpu")
CAUSES = ("campplus", "barrier", "cv", "saving", "rest")


@dataclass
class Setting:
    recipe: str
    overrides: list[str]
    train: str
    cv: str
    weights: Path
    scratch: Path


class Timers:
    """Seconds by cause on this rank. Time in an inner cause does not count for the outer one."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._cause, self._since = "rest", time.perf_counter()

    @contextmanager
    def __call__(self, cause: str) -> Iterator[None]:
        outer = self._switch(cause)
        yield
        self._switch(outer)

    def result(self) -> dict[str, float]:
        dist.barrier()
        self._switch("rest")
        return {cause: self.seconds[cause] for cause in CAUSES}

    def _switch(self, cause: str) -> str:
        now, before = time.perf_counter(), self._cause
        self.seconds[before] += now - self._since
        self._cause, self._since = cause, now
        return before


def lockstep(setting: Setting) -> dict[str, float]:
    """Everything that tools/train.py does once its imports are done, with empty caches."""
    ranks = Ranks("cpu")
    folder = Path(ranks.broadcast_object(tempfile.mkdtemp(dir=setting.scratch)))
    overrides = [*setting.overrides, f"data.cache_dir={folder / 'cache'}"]
    launch = Launch([setting.train], [setting.cv])
    launch.options = {"model_dir": folder / "run", "device": "cpu"}
    timers = Timers()
    with (
        patch.object(SpeakerEmbeddings, "encode", timers("campplus")(SpeakerEmbeddings.encode)),
        patch("lockstep.executor.validation.evaluate", timers("cv")(evaluate)),
        patch.object(CheckpointManager, "save", timers("saving")(CheckpointManager.save)),
        patch.object(CheckpointManager, "finish", timers("saving")(CheckpointManager.finish)),
    ):
        assemble(launch, Asked.of(layered(setting.recipe, overrides, None), overrides), ranks).fit()
    return timers.result()


def cosyvoice_style(setting: Setting) -> dict[str, float]:
    """Its index, statistics and model are made before the clock starts, and its ranks never run out."""
    ranks, recipe = Ranks("cpu"), load_recipe(setting.recipe, setting.overrides)
    conf, family = recipe.train_conf, recipe.family(recipe, CPU, {})
    train, cv = (family.data.read([source], train=True) for source in (setting.train, setting.cv))
    family.data.learn(train)
    train_loader = SpeechLoader(
        train, family.data.vocabulary, train=True, rank=ranks.rank, world_size=ranks.world_size
    )
    cv_loader = SpeechLoader(cv, family.data.vocabulary, train=False)
    model = build_for_training(family, ranks)
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = build_optimizer(model.parameters(), conf)
    epochs, steps = conf.max_epoch or 1, int(conf.steps_per_epoch or 1)
    scheduler = build_scheduler(optimizer, conf, epochs * steps)
    encoder = PlainCAMPlusPlus(torch.load(setting.weights, map_location="cpu", weights_only=True))
    accumulation = conf.step_size(ranks.world_size) // ranks.world_size
    ranks.barrier()
    timers = Timers()

    def embedded(batch: Any) -> Any:
        with timers("campplus"), torch.no_grad():
            vectors = encoder(torch.stack([kaldi_fbank(wav) for wav in batch["wav_16k"]]))
        return batch | {"embedding": torch.nn.functional.normalize(vectors)}

    for epoch in range(epochs):
        train_loader.set_epoch(epoch)
        model.train()
        for number, batch in enumerate(islice(train_loader, steps * accumulation), 1):
            with timers("barrier"):
                dist.monitored_barrier()
            with ddp.no_sync() if number % accumulation else nullcontext():
                (ddp(embedded(batch), CPU)["loss"] / accumulation).backward()
            if number % accumulation == 0:
                if torch.nn.utils.clip_grad_norm_(model.parameters(), conf.grad_clip or 1.0).isfinite():
                    optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
        model.eval()
        with timers("cv"), torch.inference_mode():
            for batch in cv_loader:
                float(model(embedded(batch), CPU)["loss"])
        if ranks.rank == 0:
            with timers("saving"):
                torch.save(model.state_dict(), setting.scratch / f"peer_epoch_{epoch}.pt")
    return timers.result()


def measure(team: Team, setting: Setting, rounds: int) -> dict[str, Any]:
    recipe = load_recipe(setting.recipe, setting.overrides)
    corpus = Corpus.load(setting.train, recipe.data, recipe.mel)
    batches = SpeechLoader(corpus, corpus.vocabulary(), train=True)
    counts = []
    for epoch in range(recipe.train_conf.max_epoch or 1):
        batches.set_epoch(epoch)
        counts.append(batches.total_batches)
    # Both take full steps only, so the peer has no uneven end and waits out no timeout.
    steps = min(counts) // recipe.train_conf.step_size(2)
    if not steps:
        raise UsageError(f"The data fills no step of {setting.recipe}. Raise --minutes, or give more data.")
    setting.overrides.append(f"train_conf.steps_per_epoch={steps}")
    runs = in_turns(
        {run.__name__: partial(team.run, run, setting) for run in (lockstep, cosyvoice_style)}, rounds
    )
    ours, theirs = ({cause: median(run[cause] for run in side) for cause in CAUSES} for side in runs.values())
    gained = sum(theirs.values()) - sum(ours.values())
    return compare(*([sum(run.values()) for run in side] for side in runs.values())) | {
        "corpus": corpus.summary(),
        "epochs": len(counts),
        "steps_per_epoch": steps,
        "ours_by_cause": ours,
        "peer_by_cause": theirs,
        "share_of_gain": {cause: (theirs[cause] - ours[cause]) / gained for cause in CAUSES},
    }
