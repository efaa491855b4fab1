"""The terms that all checkpoints of one call are scored on, whatever each was trained with."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.frontend import Corpus
from lockstep.frontend.cache import digest

from ..inference.settings import SynthesisSection
from ..training.task import Task
from ..training.tasks import SpeechTask

log = logging.getLogger("lockstep.tools")


@dataclass
class Terms:
    #: Recipe values by dotted key, which replace those of each checkpoint.
    values: dict[str, Any] = field(default_factory=dict)
    #: The utterances to score on. None is all that a checkpoint's settings keep.
    utts: frozenset[str] | None = None

    @classmethod
    def of_synthesis(cls, settings: dict[str, Any]) -> "Terms":
        return cls({f"synthesis.{key}": value for key, value in settings.items()})

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in self.values.items()]


def common_terms(tasks: Sequence[Task], sources: Sequence[str], speaking: bool) -> Terms:
    """They do not depend on the order of `tasks`."""
    terms = Terms.of_synthesis(_common_synthesis(tasks) if speaking else {})
    if len(holdouts := {task.recipe.dataset.holdout for task in tasks} - {0.0}) > 1:
        terms.values["dataset.holdout"] = min(holdouts)  # The tail that none of them was trained on.
    # What decides which rows are kept: limits on duration, and whether a text's symbols fit its frames.
    sections = {"data", "mel", "text"}
    distinct = {
        digest(task.recipe.model_dump(mode="json", include=sections)): task
        for task in tasks
        if isinstance(task, SpeechTask)
    }
    if len(distinct) > 1:
        corpora: list[Corpus] = [task.read(sources, train=False) for task in distinct.values()]
        kept = [frozenset(corpus.table["utt"].to_pylist()) for corpus in corpora]
        if len(shared := frozenset.intersection(*kept)) < len(every := frozenset.union(*kept)):
            log.warning(
                "These checkpoints' settings, such as data.max_seconds, keep different utterances. "
                "All are scored on the %d of %d that each of them keeps.",
                *(len(shared), len(every)),
            )
            terms.utts = shared
    return terms


def _common_synthesis(tasks: Sequence[Task]) -> dict[str, Any]:
    """The default of each setting that the checkpoints disagree on."""
    stored = [task.recipe.synthesis.model_dump() for task in tasks]
    defaults = SynthesisSection().model_dump()
    chosen = {key: value for key, value in defaults.items() if len({each[key] for each in stored}) > 1}
    for key, value in chosen.items():
        log.warning(
            "These checkpoints differ in synthesis.%s. All speak with %s; --%s sets another.", key, value, key
        )
    return chosen
