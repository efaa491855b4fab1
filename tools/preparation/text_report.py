"""This part of `check_data`'s report says whether a model is ready for a corpus's tags and languages."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.corpus.stats import count_tags
from lockstep.frontend.corpus.unnamed_languages import rows_by_language
from lockstep.frontend.errors import DataError
from lockstep.frontend.text.languages import name_of

from ..core.errors import UsageError
from ..core.family import Family
from ..core.tags import new_tokens_override
from ..scoring.metric_models import with_recipe_keys
from ..scoring.recognition import Recognition, recognition_of
from ..scoring.recognizer import Recognizer

Facts = dict[str, Any]

_SHOWN_TAGS, _LANGUAGES, _TEXTS = 20, 5, 500
#: A tokenizer is compared with itself on this text, which takes about 12 seconds to say.
_ENGLISH = (
    "We left the house early in the morning, and walked down to the river. Nobody had told us that the "
    "bridge was closed, so we had to wait for a boat, which did not come until the afternoon."
)
_ENGLISH_SECONDS = 12
_STATES = {
    "known": "the model knows it",
    "new": "model.new_tokens adds it",
    "unknown": "the model would read it as plain text",
}


def tag_facts(family: Family, corpus: Corpus, symbols: Collection[str], added: Collection[str]) -> Facts:
    """Return each tag's `examples` and `state`. A run has `added` some, and learns `symbols` anyway."""

    def state_of(tag: str) -> str:
        if tag in added:
            return "new"
        with suppress(DataError):  # A phonemiser may have no words for it.
            tokens = family.tokenize(tag, "")
            if tag in symbols if tokens is None else len(tokens) == 1 and None not in tokens:
                return "known"
        return "unknown"

    counts = dict.fromkeys(added, 0) | count_tags(corpus)
    return {tag: {"examples": count, "state": state_of(tag)} for tag, count in counts.items()}


def tag_lines(tags: Facts, family: Family) -> Iterator[str]:
    if tags:
        yield (
            f"{len(tags):,} tags, with their utterances:" if len(tags) > 1 else "1 tag, with its utterances:"
        )
    for tag, each in list(tags.items())[:_SHOWN_TAGS]:
        yield f"  {tag} {each['examples']:,}: {_STATES[each['state']]}"
    unknown = [tag for tag, each in tags.items() if each["state"] == "unknown"][:_SHOWN_TAGS]
    if unknown and "new_tokens" in family.Settings.model_fields:
        override = new_tokens_override([*family.recipe.new_tokens, *unknown])
        yield f"If these are sounds to learn, add {override}"


def language_facts(family: Family, corpus: Corpus, hears: bool | None) -> Facts:
    """Return how the tokenizer and the recogniser cope with each of the commonest languages.

    If `hears` is None, the recogniser hears all but English, and is passed over if it cannot be loaded.
    """
    recipe, facts, recognizer = family.recipe, Facts(), None
    groups = dict(list(rows_by_language(corpus.table, recipe.text.normalizer).items())[:_LANGUAGES])
    heard = [language for language in groups if hears or (hears is None and language not in ("", "en"))]
    for language, rows in groups.items():
        facts[language or "und"] = own = Facts(utterances=len(rows), **_token_facts(family, corpus, rows))
        if language not in heard:
            continue
        try:
            recognizer = recognizer or Recognizer(recipe.listening.asr_model, recipe.listening.asr_language)
        except UsageError as error:
            if hears:
                raise
            own["asr_error"] = with_recipe_keys(error)
        else:
            recognizer.model.to("cuda" if torch.cuda.is_available() else "cpu")
            own["asr"] = recognition_of(recognizer, corpus, rows, language)._asdict()
    return facts


def _token_facts(family: Family, corpus: Corpus, rows: np.ndarray) -> Facts:
    sample = corpus.table.select(["text", "language", "seconds"]).take(rows[:: 1 + len(rows) // _TEXTS])
    if (english := family.tokenize(_ENGLISH, "en")) is None:
        return {}
    tokens = [
        each for row in sample.to_pylist() for each in family.tokenize(row["text"], row["language"]) or ()
    ]
    return {
        "tokens_per_second": len(tokens) / sum(sample["seconds"].to_pylist()),
        "english_tokens_per_second": len(english) / _ENGLISH_SECONDS,
        "unknown_share": tokens.count(None) / max(1, len(tokens)),
    }


def language_lines(languages: Facts, family: Family) -> Iterator[str]:
    listening = family.recipe.listening
    for language, each in languages.items():
        if len(each) > 1:
            yield f"{name_of(language)}, {each['utterances']:,} utterances:"
        if "tokens_per_second" in each:
            own, english = each["tokens_per_second"], each["english_tokens_per_second"]
            yield f"  The tokenizer gives {own:.1f} tokens a second, and about {english:.1f} in English."
            if own > 2 * english:
                yield "  So it has seen little of this language, and the model will need more speech."
            if each["unknown_share"]:
                yield f"  {each['unknown_share']:.1%} of them are symbols that the model has yet to learn."
        if "asr" in each:
            yield f"  {listening.asr_model} gets {Recognition(**each['asr'])}."
            if each["asr"]["cer"] > listening.max_asr_cer:
                yield "  That is too poor, so training will choose by the loss. Try another --asr_model."
        if "asr_error" in each:
            yield f"  The recogniser was not tried. {each['asr_error']}"
