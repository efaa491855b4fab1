"""This module validates by speech, for a run whose `train_conf.monitor` is a metric on speech."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from torch import nn

from lockstep.conf.loader import RecipeError
from lockstep.executor import Executor
from lockstep.executor.distributed.ranks import Ranks
from lockstep.executor.hooks import Evaluator
from lockstep.executor.model_parts import evaluating
from lockstep.executor.seeding import kept_random_state
from lockstep.frontend.cache import digest
from lockstep.frontend.errors import DataError

from ..core.cv_parts import members
from ..core.errors import UsageError
from ..core.family import Family
from ..core.metrics import SPEECH_METRICS
from ..core.networks import CPU
from ..core.runs import content_of, resolved
from ..scoring import error_rates
from ..scoring.losses import full_precision
from ..scoring.metric_cache import uncached
from ..scoring.metric_models import MetricModels, with_recipe_keys
from ..scoring.recognition import why_unfit
from ..scoring.scores import Examples, corpus_means, samples_of, values_of
from ..scoring.speech import SpeechBench
from .listening import show_speech, whole_model

log = logging.getLogger("lockstep.tools")


class CannotEvaluate(UsageError):
    """All ranks raise this if the monitored metric cannot be computed."""


class UnfitRecognizer(CannotEvaluate):
    """The recogniser does not understand the real recordings, so its error rates would be noise."""


class SpeechEvaluator(Evaluator):
    """A SpeechEvaluator speaks a sample of the CV data. It changes neither the model nor any random state."""

    def __init__(self, family: Family, cv: Any, corpora: Mapping[str, Any], ranks: Ranks) -> None:
        """Load the metric's models. All ranks must call this, and then `pace`.

        `corpora` has each of several --cv_data by its name. A monitor such as `me/wer` speaks only that one.
        """
        recipe, fault = family.recipe, None
        self._ranks = ranks
        self._family, self._monitor, config = family, recipe.train_conf.monitor, recipe.listening
        name, _, self._metric = self._monitor.rpartition("/")
        cv, self._members = (corpora[name], {}) if name else (cv, members(family.data, cv, corpora))
        if recipe.train_conf.monitor_mode != SPEECH_METRICS[self._metric]:
            raise RecipeError(
                f"train_conf.monitor_mode of {self._metric} is {SPEECH_METRICS[self._metric]}. Leave it out."
            )
        if (corpus := None if cv is None else family.data.corpus_of(cv)) is None:
            raise CannotEvaluate(f"{self._metric} is measured on CV data. Give a speech corpus as --cv_data.")
        try:
            with kept_random_state(ranks.device):
                self._models = MetricModels.of_recipe([self._metric], config)
                self._bench = SpeechBench(
                    family, corpus, config.requests, [self._metric], self._models, ranks, config.by_name
                )
                _ = family.vocoder, self._models.needs_encoder and family.data.encoder
        except (UsageError, DataError) as error:
            fault = with_recipe_keys(error)
        if fault := next(filter(None, ranks.all_gather(fault)), None):
            raise CannotEvaluate(fault)
        self._corpus = corpus
        self.config = ranks.on_rank_zero(self._digest)
        if config.skip_losing_rounds and SPEECH_METRICS[self._metric] == "min":
            self.flawless = 0.0
        self._started = self._spent = 0.0
        self._shown_step: int | None = None

    def check_recognizer(self) -> None:
        """Raise `UnfitRecognizer` if need be. All ranks must call this."""
        if (recognizer := self._models.recognizer) is not None:
            with kept_random_state(self._ranks.device):
                if why := why_unfit(recognizer, self._corpus, self._family.recipe, self._ranks):
                    raise UnfitRecognizer(why)

    def _digest(self) -> str:
        """Return a digest of all that bears on the metric. Weights count by their content, and may move."""
        listening, synthesis = self._family.recipe.listening, self._family.recipe.synthesis
        recogniser = None
        if self._models.recognizer is not None:
            languages = listening.asr_language, sorted(self._bench.languages)
            recogniser = _by_content(listening.asr_model), *languages, error_rates.VERSION
        settings = synthesis.model_dump() | {"vocoder": _by_content(synthesis.vocoder)}
        voice = filter(None, (listening.by_name, sorted(map(_by_content, listening.checkpoints))))
        speaker = [_by_content(str(listening.speaker_model))] if self._models.speaker_model else []
        return digest(self._monitor, len(self._bench), recogniser, settings, *voice, *speaker)

    def pace(self, utterances_per_step: float, run_steps: int | None) -> None:
        """Set the interval by work and never by the clock, so that every launch evaluates the same steps."""
        config, passes = self._family.recipe.listening, 2 if self._family.recipe.train_conf.ema_decay else 1
        paid = passes * len(self._bench) * config.utterances_per_request / utterances_per_step
        self.interval = math.ceil(min(paid, (run_steps or math.inf) / config.rounds))
        log.info(
            "Choosing by %s: the first CV in every %d steps and the last one speak %d requests.",
            *(self._monitor, self.interval, len(self._bench)),
        )

    def on_fit_start(self, executor: Executor) -> None:
        self._started, self._spent = time.monotonic(), 0.0

    def rehearse(self, executor: Executor) -> None:
        with self._speaking(executor) as model, uncached():
            if model is not None:
                self._bench.trial_run(model)

    @contextmanager
    def _speaking(self, executor: Executor) -> Iterator[nn.Module | None]:
        with executor.patient(), kept_random_state(executor.device), full_precision():
            model = whole_model(self._family, executor, wanted=executor.rank < len(self._bench))
            self._models.to(executor.device)
            with nullcontext() if model is None else evaluating(model):
                yield model
            self._models.to(CPU)  # Training has the device's memory to itself.
            self._family.leave_device()

    def samples(self, executor: Executor, interrupted: Callable[[], bool]) -> list[float]:
        began = time.monotonic()
        with self._speaking(executor) as model:
            examples = self._bench.measure(model, f"Step {executor.step}", interrupted)
        if not any(self._ranks.all_gather(interrupted())):
            self._show(executor, examples)
        self._spent += time.monotonic() - began
        self.metrics = corpus_means(examples, self._members, [self._metric])
        return samples_of(values_of(examples, self._metric).values()) or [math.nan]

    def _show(self, executor: Executor, examples: Examples) -> None:
        """Only TensorBoard gets the clips, since a tracker would upload a voice unasked."""
        weights = "CV_EMA" if executor.step == self._shown_step else "CV"  # The EMA speaks second.
        board, self._shown_step = executor.logger.members.get("tensorboard"), executor.step
        show_speech(board, f"{weights}_speech/{{}}", self._bench.clips, examples, executor.step)

    def on_fit_end(self, executor: Executor) -> None:
        if self._spent:
            share = self._spent / (time.monotonic() - self._started)
            log.info("Validation by speech took %.0f s, %.0f%% of this launch.", self._spent, 100 * share)


def _by_content(name: str) -> str:
    """Return a hash of the weights at the path `name`. Any other name, such as a hub id, stays as it is."""
    path = Path(name).expanduser()
    with suppress(UsageError):  # A folder without a run's weights files counts as a whole.
        path = resolved(path)
    return content_of(path) if path.exists() else name
