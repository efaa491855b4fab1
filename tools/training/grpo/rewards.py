"""A sample's reward comes from the metrics on speech, and from the user's own functions."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import SupportsFloat

import torch

from lockstep.executor.distributed.ranks import Ranks
from lockstep.frontend.corpus.corpus import Corpus

from ...core import plugins
from ...core.errors import UsageError
from ...core.family import Family
from ...core.metrics import SPEECH_METRICS
from ...core.speech import Request, Speech
from ...scoring.metric_models import Clip, MetricModels, with_recipe_keys
from ...scoring.recognition import why_unfit

#: The metrics that the log has besides those of the rewards.
_TAKEN = {"loss", "reward", "kl", "equal_groups", "weight", "lr", "grad_norm", "epoch", *SPEECH_METRICS}


class Rewards:
    """A reward that cannot be had ends the run. Any number in its place would be learnt from."""

    def __init__(self, family: Family, weights: Mapping[str, float]) -> None:
        self._family, listening = family, family.recipe.listening
        self._functions: dict[str, Callable[[Speech, Request], float]] = {}
        #: By the name of the metric, signed so that more is better.
        self._weights: dict[str, float] = {}
        for name, weight in weights.items():
            if name in SPEECH_METRICS:
                self._weights |= (
                    {name: weight if SPEECH_METRICS[name] == "max" else -weight} if weight else {}
                )
            elif (metric := plugins.class_name(name)) in _TAKEN | self._functions.keys():
                raise UsageError(f"The log has a metric named {metric} already. Rename the reward {name}.")
            else:
                self._functions[metric], self._weights[metric] = plugins.find(name), weight
        try:
            self._metric_models = MetricModels.of_recipe({*self._weights, "runaway"}, listening)
        except UsageError as error:
            raise UsageError(
                f"{with_recipe_keys(error)}\nOr leave that metric out of train_conf.grpo.rewards."
            ) from None
        self._metric_models.to(family.device)
        _ = self._metric_models.needs_encoder and family.data.encoder  # Missing weights should fail now.

    def check_recognizer(self, prompts: Corpus, ranks: Ranks) -> None:
        """Refuse a recogniser that does not understand the real recordings. All ranks must call this."""
        recognizer = self._metric_models.recognizer
        if recognizer and (why := why_unfit(recognizer, prompts, self._family.recipe, ranks)):
            raise UsageError(f"{why}\nOr leave the error rate out of train_conf.grpo.rewards.")

    def measure(
        self, speeches: Sequence[Speech], requests: Sequence[Request], seconds: Sequence[float]
    ) -> list[dict[str, float]]:
        """Return each sample's metrics, with their weighted sum as `reward`.

        Each text should take its `seconds`.
        """
        language_of, found = self._family.recipe.text.normalizer.named_language, []
        clips = [
            Clip(
                torch.from_numpy(speech.samples),
                speech.sample_rate,
                request.text,
                language_of(request.language),
                request.prompt,
                expected,
                speech.ended,
            )
            for speech, request, expected in zip(speeches, requests, seconds, strict=True)
        ]
        examples = self._metric_models.measure(clips, lambda: self._family.data.encoder)
        for example, speech, request in zip(examples, speeches, requests, strict=True):
            own = {name: value[0] for name, value in example.items() if not isinstance(value, str)}
            own |= {name: function(speech, request) for name, function in self._functions.items()}
            own = {name: _number(name, value, request) for name, value in own.items()}
            # A text without words has no error rate, in any of its samples.
            own["reward"] = math.fsum(weight * own.get(name, 0) for name, weight in self._weights.items())
            found.append(own)
        return found


def _number(name: str, value: SupportsFloat | str, request: Request) -> float:
    try:
        if not isinstance(value, str) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, RuntimeError):
        pass
    raise UsageError(
        f"The reward {name} is {value!r:.80} for a sample of {request.text!r:.200}. It must be a finite "
        "number. Correct it, and run the same command to go on."
    )
