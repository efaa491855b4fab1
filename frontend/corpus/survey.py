"""Figures that describe a corpus, and how a CV corpus relates to the training corpus."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ..text.vocabulary import Vocabulary
from .corpus import Corpus
from .formats.rows import LABELS
from .screening import texts_of

_EDGES = (0, 0.5, 1, 2, 3, 5, 7, 10, 15, 20, 30, 60, 3600)  # seconds


def describe(corpus: Corpus, vocabulary: Vocabulary) -> dict[str, Any]:
    """Plain values for JSON. `unknown` counts the utterances with each symbol that `vocabulary` lacks."""
    seconds, labels = corpus.column("seconds"), corpus.labels()
    counts = np.histogram(seconds, _EDGES)[0]
    filled = np.flatnonzero(counts)
    bins = range(filled[0], filled[-1] + 1) if len(filled) else range(0)
    unknown: Counter[str] = Counter()
    symbols: Counter[str] = Counter()
    for texts, languages in texts_of(corpus.table):
        for text, language in zip(texts, languages, strict=True):
            unknown.update(vocabulary.unknown(text, language))
            if vocabulary.kind != "tokenizer":
                symbols.update(set(vocabulary.split(text, language)))
    return {
        "kept": len(corpus),
        "skipped": corpus.skipped,
        "examples": corpus.examples,
        "trusted": corpus.trusted,
        "hours": float(seconds.sum()) / 3600,
        **{f"{label}s": len(labels[label]) for label in LABELS},
        "with_speech_tokens": int((corpus.column("token_count") > 0).sum()),
        "histogram": [{"from": _EDGES[at], "to": _EDGES[at + 1], "count": int(counts[at])} for at in bins],
        "symbols": dict(sorted(symbols.items(), key=lambda item: (-item[1], item[0]))),
        "unknown": dict(unknown.most_common()),
    }


def overlap(train: Corpus, cv: Corpus) -> dict[str, int]:
    """How many CV utterances share their id, their audio, their text or their speaker with a training one."""
    counts = {}
    for name, column in (("ids", "utt"), ("audio", "key"), ("texts", "text"), ("speakers", "speaker")):
        shared = pc.is_in(cv.table[column], train.table[column])
        if column == "speaker":
            shared = pc.and_(shared, pc.not_equal(cv.table[column], ""))
        counts[name] = int(shared.to_numpy().sum())
    return counts
