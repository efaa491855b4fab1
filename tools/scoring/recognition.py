"""This module tests a recogniser on real recordings. Where it fails on those, it cannot judge a model."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from lockstep.executor.distributed.ranks import Ranks
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.corpus.unnamed_languages import rows_by_language
from lockstep.frontend.errors import DataError
from lockstep.frontend.text.languages import name_of
from lockstep.frontend.text.normalization import TextNormalizer

from ..core.recipe import Recipe
from .asr.base import Utterance
from .losses import full_precision
from .metric_cache import cached
from .recognizer import Recognizer
from .speech import one_thread

#: So many clips of each language are heard.
CLIPS = 16
#: A language with a smaller share of the clips hardly moves a mean error rate.
_LEAST_SHARE = 0.1


class Recognition(NamedTuple):
    wer: float
    cer: float
    clips: int

    def __str__(self) -> str:
        if not self.clips:
            return "no clip with words to hear"
        return f"{self.wer:.0%} of words and {self.cer:.0%} of characters wrong in {self.clips} real clips"


def recognition_of(recognizer: Recognizer, corpus: Corpus, rows: np.ndarray, language: str) -> Recognition:
    """Hear a seeded sample of the rows, which are in `language`. It is empty if that is not known."""
    said = []
    for row in np.sort(np.random.default_rng(0).permutation(rows)[:CLIPS]).tolist():
        with suppress(DataError):  # The loader reports a broken clip.
            samples = corpus.audio(row, recognizer.sample_rate)
            said.append(Utterance(samples, corpus.table["text"][row].as_py(), language))
    with one_thread(recognizer.model.device), full_precision():
        heard = cached(lambda: ("heard", recognizer.identity, said), lambda: recognizer.transcribe(said))
    rates = [recognizer.error_rates(one.text, text, language) for one, text in zip(said, heard, strict=True)]
    if not (rates := list(filter(None, rates))):
        return Recognition(0.0, 0.0, 0)
    means = (np.array([each[name] for each in rates]).T for name in ("wer", "cer"))
    wer, cer = (float(np.average(values, weights=weights)) for values, weights in means)
    return Recognition(wer, cer, len(rates))


def why_unfit(recognizer: Recognizer, corpus: Corpus, recipe: Recipe, ranks: Ranks) -> str | None:
    """Say why the recogniser cannot judge speech like that of `corpus`, if so. All ranks must call this."""
    limit, name = recipe.listening.max_asr_cer, recipe.listening.asr_model

    def find() -> str | None:
        before = recognizer.model.device
        recognizer.model.to(ranks.device)
        found = _main_languages(recognizer, corpus, recipe.text.normalizer)
        recognizer.model.to(before)
        for language, each in found.items():
            if each.cer > limit:
                return (
                    f"{name} gets {each}{f' in {name_of(language)}' if language else ''}, above "
                    f"listening.max_asr_cer ({limit:g}). Check the transcripts and their language, or take a "
                    "recogniser that knows it, such as openai/whisper-large-v3."
                )
        return None

    if limit >= 1:
        return None
    with ranks.watchdog.watching(None), torch.no_grad():
        return ranks.on_rank_zero(find)


def _main_languages(
    recognizer: Recognizer, corpus: Corpus, normalizer: TextNormalizer
) -> Mapping[str, Recognition]:
    groups = rows_by_language(corpus.table, normalizer)
    least = min(_LEAST_SHARE * len(corpus), max(map(len, groups.values()), default=0))
    return {
        language: recognition_of(recognizer, corpus, rows, language)
        for language, rows in groups.items()
        if len(rows) >= least
    }
