"""This module turns a batch of texts into rewarded samples. The executor runs it ahead of each forward."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from lockstep.executor import Executor, Hook
from lockstep.executor.forward import autocast
from lockstep.executor.seeding import seed_of
from lockstep.frontend.loading.batching import Batch

from ...core.speech import Speech
from ...inference.speaker import as_speech
from ...scoring.losses import full_precision
from ...scoring.metric_models import SILENCE_SECONDS
from ...scoring.speech import one_thread
from ..listening import whole_model
from .data import Group, GrpoData
from .objective import Rollout, temperature_of
from .rewards import Rewards


class _Heard(NamedTuple):
    speech: Speech
    metrics: dict[str, float]


class Rollouts(Hook):
    """Give it to the executor as its frontend and as a hook, and then set `executor`."""

    executor: Executor

    def __init__(self, data: GrpoData) -> None:
        self._data, self._family = data, data.family
        self._conf = data.recipe.train_conf
        assert self._conf.grpo is not None
        self.rewards, self._count = Rewards(data.family, self._conf.grpo.rewards), self._conf.grpo.samples
        self._temperature = temperature_of(data.recipe)
        self._copy: nn.Module | None = None
        #: The best and the worst of the group that spreads most, among this rank's since the last log.
        self._shown: tuple[_Heard, _Heard] | None = None

    def __call__(self, batch: Batch) -> Batch:
        """Under FSDP all ranks take part, and each samples from a whole copy."""
        executor, count = self.executor, self._count
        groups: list[Group] = batch["groups"]
        requests = [
            replace(request, settings=request.settings.model_copy(update={"seed": seed}))
            for _, request, _ in groups
            for seed in (seed_of(request.settings.seed, number) for number in range(count))
        ]
        with executor.patient():
            model = self._copy = whole_model(self._family, executor, wanted=True, copy=self._copy)
            narrow = executor.model.training or self._conf.cv_autocast
            with autocast(executor.device, self._conf.precision, narrow):
                samples = list(self._family.sample(model, requests, self._temperature))
            heard = self._heard([group for group in groups for _ in range(count)], samples)
        rollouts = []
        for number, group in enumerate(groups):
            own = slice(number * count, (number + 1) * count)
            rollouts.append(Rollout(group.request, samples[own], [each.metrics for each in heard[own]]))
            if executor.model.training:
                ranked = sorted(heard[own], key=lambda each: each.metrics["reward"])
                self._shown = max(filter(None, [self._shown, (ranked[-1], ranked[0])]), key=_spread)
        return {"utts": batch["utts"], "rollouts": rollouts}

    def _heard(self, groups: list[Group], samples: list[object]) -> list[_Heard]:
        """The decoder adds the same noise to a group's samples, so that only their tokens tell them apart."""
        family, data, requests = self._family, self._data, [group.request for group in groups]
        with one_thread(family.device), full_precision():
            sounds = family.decode_many(requests, samples)
            speeches = [as_speech(family, *pair) for pair in zip(requests, sounds, strict=True)]
            prompted = [replace(group.request, prompt=data.recording(group.prompt)) for group in groups]
            seconds = [data.expected_seconds(request.text) for request in requests]
            return list(map(_Heard, speeches, self.rewards.measure(speeches, prompted, seconds)))

    def on_fit_start(self, executor: Executor) -> None:
        self._shown = None  # That of the trial for memory.

    def on_log(self, executor: Executor, metrics: dict[str, float]) -> None:
        shown, self._shown = self._shown, None
        for name, (speech, metrics) in zip(("best", "worst"), shown or (), strict=False):
            rate, values = speech.sample_rate, ", ".join(f"{key} {metrics[key]:.3g}" for key in metrics)
            samples = speech.samples if len(speech.samples) else torch.zeros(round(SILENCE_SECONDS * rate))
            executor.logger.log_audio(f"grpo/{name}", samples, rate, executor.step)
            executor.logger.log_text(f"grpo/{name}", f"{speech.text} ({values})", executor.step)


def _spread(pair: tuple[_Heard, _Heard]) -> float:
    return pair[0].metrics["reward"] - pair[1].metrics["reward"]
