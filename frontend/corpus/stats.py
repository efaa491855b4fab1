"""This module computes what `check_data` reports of a corpus, and of its overlap with the CV data."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..text.markup import MODEL_TAG
from ..text.vocabulary import Vocabulary
from .corpus import Corpus
from .filters import normalized_texts
from .formats.rows import LABELS, first_occurrences
from .signatures import CHUNK

_EDGES = (0, 0.5, 1, 2, 3, 5, 7, 10, 15, 20, 30, 60, 3600)  # seconds
_FIRST_ROWS = 5
# A rate is odd if it is off the median by this factor, and by this many median deviations.
_ODD_FACTOR, _ODD_SPREADS = 2, 4
_FEW = 5  # clips that a median takes
_NOTE = r"(?P<note>\[[^\]]*\]|\([^)]*\)|<[^>]*>|\{[^}]*\}|【[^】]*】|（[^）]*）)"


def describe(corpus: Corpus, vocabulary: Vocabulary, tags: Collection[str] = ()) -> dict[str, Any]:
    """Return statistics for JSON. `unknown` counts the utterances with each symbol outside `vocabulary`.

    `tags` are those that the model takes for one token.
    """
    seconds, labels = corpus.column("seconds"), corpus.labels()
    counts = np.histogram(seconds, _EDGES)[0]
    filled = np.flatnonzero(counts)
    bins = range(filled[0], filled[-1] + 1) if len(filled) else range(0)
    unknown: Counter[str] = Counter()
    symbols: Counter[str] = Counter()
    for normalized in _normalized_texts(corpus, vocabulary):
        unknown.update(vocabulary.unknown_in_normalized(normalized))
        if vocabulary.kind != "tokenizer":
            symbols.update(set(vocabulary.symbols_of(normalized)))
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
        "first_rows": list(rows_of(corpus.table.slice(0, _FIRST_ROWS))),
        "odd_rates": odd_rates(corpus),
        "notes": bracketed_notes(corpus, tags),
        **corpus.flawed(),
    }


def _normalized_texts(corpus: Corpus, vocabulary: Vocabulary) -> Iterator[str]:
    """Yield the index's normalised texts, or new ones if `vocabulary` normalises in another way."""
    if corpus.vocabulary().normalizer == vocabulary.normalizer:
        return chain.from_iterable(normalized_texts(corpus.table))
    return map(vocabulary.normalized, *(corpus.table[name].to_pylist() for name in ("text", "language")))


def rows_of(table: pa.Table) -> Iterator[dict[str, Any]]:
    """Yield the rows of an index as they were understood. Audio that lies in a shard has no path."""
    audio = pc.if_else(pc.less(table["group"], 0), table["path"], None)
    shown = table.select(["utt", "text", *LABELS, "seconds"]).add_column(1, "audio", audio)
    for batch in shown.to_batches(CHUNK):
        yield from batch.to_pylist()


def rows_as_read(corpus: Corpus, vocabulary: Vocabulary) -> Iterator[dict[str, Any]]:
    """Yield `rows_of`, with each text as it is `spelt`, and with the model's symbols as its `reading`."""
    normalizer = vocabulary.normalizer
    for row, normalized in zip(rows_of(corpus.table), _normalized_texts(corpus, vocabulary), strict=True):
        normalized = vocabulary.adapted(normalized) if normalizer.normalize else normalized
        yield row | {"spelt": normalizer.spelt(row["text"], row["language"]), "reading": normalized}


def odd_rates(corpus: Corpus) -> list[dict[str, Any]]:
    """Return the utterances whose symbols per second are far from their speaker's, the farthest first.

    Such a text is often incomplete, or another clip's. A speaker with few clips is held to the language's.
    """
    rates = np.log(corpus.column("text_length") / corpus.column("seconds"))
    speaker, language = (first_occurrences(corpus.table[name]).astype(np.int64) for name in LABELS[:2])
    usual, spread = rates.copy(), np.zeros_like(rates)
    for group in (language, language << 32 | speaker):
        order = np.argsort(group, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(group[order])) + 1):
            if len(rows) >= _FEW:
                usual[rows] = np.median(rates[rows])
                spread[rows] = np.median(abs(rates[rows] - usual[rows]))
    distance = abs(rates - usual)
    rows = np.flatnonzero(distance > np.maximum(np.log(_ODD_FACTOR), _ODD_SPREADS * spread))
    rows = rows[np.argsort(-distance[rows], kind="stable")]
    return [
        {
            "utt": utt,
            "rate": round(float(np.exp(rates[row])), 1),
            "usual": round(float(np.exp(usual[row])), 1),
        }
        for row, utt in zip(rows, corpus.table["utt"].take(rows).to_pylist(), strict=True)
    ]


def count_tags(corpus: Corpus) -> dict[str, int]:
    """Return the number of utterances with each tag such as [laugh], the commonest first."""
    texts = corpus.table["text"]
    texts = texts.filter(pc.match_substring_regex(texts, r"[\[<]")).to_pylist()
    return dict(
        Counter(tag for text in texts for tag in dict.fromkeys(MODEL_TAG.findall(text))).most_common()
    )


def bracketed_notes(corpus: Corpus, tags: Collection[str] = ()) -> list[dict[str, str]]:
    """Return the utterances with a note such as (laughs), which a model would read out, unlike its `tags`."""
    texts = corpus.table["text"]
    for tag in tags:
        texts = pc.replace_substring(texts, tag, "")
    notes = pc.struct_field(pc.extract_regex(texts, _NOTE), "note")
    return pa.table({"utt": corpus.table["utt"], "note": notes}).filter(notes.is_valid()).to_pylist()


def overlap(train: Corpus, cv: Corpus) -> dict[str, int]:
    """Count the CV utterances that share their id, audio, text or speaker with a training utterance."""
    counts = {}
    for name, column in (("ids", "utt"), ("audio", "key"), ("texts", "text"), ("speakers", "speaker")):
        shared = pc.is_in(cv.table[column], train.table[column])
        if column == "speaker":
            shared = pc.and_(shared, pc.not_equal(cv.table[column], ""))
        counts[name] = int(shared.to_numpy().sum())
    return counts
