"""This module checks the assumption that the rows which name no language are English."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import DataError
from ..text.identification import SAMPLE, count_languages, is_not_latin, main_language
from ..text.languages import base_of
from ..text.normalization import TextNormalizer

logger = logging.getLogger("lockstep.frontend")

#: The shares of passages in other languages above which English is doubted, and is plainly wrong.
_SOME, _MOST = 0.05, 0.5


def unlabelled_texts(table: pa.Table) -> list[str]:
    """Return an evenly spread sample of the texts of the rows that name no language."""
    rows = np.flatnonzero(pc.equal(table["language"], "").to_numpy())
    return table["text"].take(rows[:: 1 + len(rows) // SAMPLE]).to_pylist()


def rows_by_language(table: pa.Table, normalizer: TextNormalizer) -> dict[str, np.ndarray]:
    """Return the numbers of each language's rows, the commonest first.

    Rows that name none count for the language that most of them are in, or else for "".
    """
    groups: dict[str, np.ndarray] = {}
    for label in table["language"].unique().to_pylist():
        code = base_of(normalizer.named_language(label)) or main_language(unlabelled_texts(table))
        rows = np.flatnonzero(pc.equal(table["language"], label).to_numpy())
        groups[code] = np.union1d(groups.get(code, rows), rows)
    return dict(sorted(groups.items(), key=lambda item: (-len(item[1]), item[0])))


def count_unnamed_languages(table: pa.Table, normalizer: TextNormalizer) -> dict[str, int]:
    """Count the passages in each language among the rows that `normalizer` would assume to be English."""
    if normalizer.named_language() or not (normalizer.normalize or normalizer.phonemes):
        return {}
    texts = unlabelled_texts(table)
    # Another script gives a text away by itself, so beside it only the Latin rows can be in doubt.
    latin = [text for text in texts if not is_not_latin(text)]
    return dict(count_languages(latin if len(latin) > _SOME * len(texts) else texts))


def is_not_english(counts: Mapping[str, int], normalizer: TextNormalizer, sources: Sequence[str]) -> bool:
    """Tell whether a model should stop assuming English. Raise if English phonemes would be all wrong."""
    others = Counter({code: count for code, count in counts.items() if code not in ("", "en")})
    total = sum(counts.values())
    if others.total() <= _SOME * total:
        return False
    main = others.most_common(1)[0][0]
    seen = ", ".join(code for code, count in others.most_common(3) if count > _SOME * total) or main
    cause = f"{', '.join(sources)}: rows that name no language seem to be in {seen}"
    way_out = f"Give each row its language, or set one for all, as in text.language={main}."
    if not normalizer.phonemes:
        logger.warning("%s, so figures stay as they are unless a text is plainly English. %s", cause, way_out)
    elif others.total() > _MOST * total and counts.get("en", 0) < _SOME * total:
        raise DataError(
            f"{cause}, and would get the phonemes of English. {way_out} If they are English, set "
            "text.language=en."
        )
    else:
        logger.warning(
            "%s besides English. They get the phonemes of English, and those with figures are skipped. %s",
            *(cause, way_out),
        )
    return True
