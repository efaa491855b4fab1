"""All checkpoints of one call are scored with one evaluation config, whatever each was trained with."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lockstep.frontend.cache import digest
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.text.languages import base_of

from ..core.errors import UsageError
from ..core.family import Family
from ..core.metrics import SPEECH_METRICS, base_metric
from ..core.settings import SynthesisSection
from ..core.speech_data import SpeechData

log = logging.getLogger("lockstep.tools")


@dataclass
class EvaluationConfig:
    """An EvaluationConfig holds what all checkpoints get in place of their own settings."""

    #: Recipe values by dotted key, which replace those of each checkpoint.
    values: dict[str, object] = field(default_factory=dict)
    #: The utterances to score on. None is all that a checkpoint's settings keep.
    utts: frozenset[str] | None = None

    @classmethod
    def of_synthesis(cls, settings: Mapping[str, object]) -> "EvaluationConfig":
        return cls({f"synthesis.{key}": value for key, value in settings.items()})

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in self.values.items()]


def scale_of(family: Family, metric: str, speaker_model: str | None = None) -> dict[str, object]:
    """Return the settings that give a metric its scale, by the names that a message calls them."""
    recipe, state, metric = family.recipe, family.data.state, base_metric(metric)
    if metric == "mcd":
        return {"mel settings": family.identity().get("mel")}
    if metric == "similarity" and not speaker_model:
        known = state.get("speaker_encoder", {}).get("identity", "stored")
        return {"speaker encoder": recipe.speaker_encoder.weights if known == "stored" else known}
    if metric in SPEECH_METRICS:
        return {}
    return family.loss_scale()


def refuse_other_scales(families: Mapping[Path, Family], metric: str, speaker_model: str | None) -> None:
    (first, scale), *others = (
        (path, scale_of(each, metric, speaker_model)) for path, each in families.items()
    )
    for path, other in others:
        if differing := [name for name in scale | other if scale.get(name) != other.get(name)]:
            choices = [
                m
                for m in SPEECH_METRICS
                if len({digest(scale_of(t, m, speaker_model)) for t in families.values()}) == 1
            ]
            speak = all(family.speaks for family in families.values())
            raise UsageError(
                f"{first} and {path} differ in their {differing[0]}, so their {metric} cannot be compared. "
                + f"Give --rank_by one of {', '.join(choices)}. Or: " * speak
                + "Score each in a call of its own."
            )


def common_config(families: Sequence[Family], sources: Sequence[str], speaking: bool) -> EvaluationConfig:
    """Return the config that all `families` can be scored with. It does not depend on their order."""
    config = EvaluationConfig.of_synthesis(_common_synthesis(families) if speaking else {})
    if len(holdouts := {family.recipe.dataset.holdout for family in families} - {0.0}) > 1:
        config.values["dataset.holdout"] = min(holdouts)  # The tail that none of them was trained on.
    for name in set.intersection(*({*family.loss_settings} for family in families)):
        if len(values := {family.settings.model_dump()[name] for family in families}) > 1:
            config.values[key := f"model.{name}"] = max(values)
            log.warning("These checkpoints differ in %s. All are scored with %s.", key, config.values[key])
    named = {base_of(family.recipe.text.normalizer.named_language()) for family in families} - {""}
    if speaking and len(named) > 1:
        log.warning(
            "These checkpoints differ in text.language (%s), in which each reads and is heard on rows that "
            "name no language. To give all the same, pass text.language.",
            ", ".join(sorted(named)),
        )
    # What decides which rows are kept: limits on duration, and whether a text's symbols fit its frames.
    sections = {"data", "mel", "text"}
    distinct = {
        digest(family.recipe.model_dump(mode="json", include=sections)): family
        for family in families
        if isinstance(family.data, SpeechData)
    }
    if sources and len(distinct) > 1:
        corpora: list[Corpus] = [family.data.read(sources, train=False) for family in distinct.values()]
        kept = [frozenset(corpus.table["utt"].to_pylist()) for corpus in corpora]
        if len(shared := frozenset.intersection(*kept)) < len(every := frozenset.union(*kept)):
            log.warning(
                "These checkpoints' settings, such as data.max_seconds, keep different utterances. "
                "All are scored on the %d of %d that each of them keeps.",
                *(len(shared), len(every)),
            )
            config.utts = shared
    return config


def _common_synthesis(families: Sequence[Family]) -> dict[str, object]:
    """Return the default of each synthesis setting that the checkpoints disagree on."""
    stored = [family.recipe.synthesis.model_dump() for family in families]
    defaults = SynthesisSection().model_dump()
    chosen = {key: value for key, value in defaults.items() if len({each[key] for each in stored}) > 1}
    for key, value in chosen.items():
        log.warning(
            "These checkpoints differ in synthesis.%s. All speak with %s; --%s sets another.", key, value, key
        )
    return chosen
