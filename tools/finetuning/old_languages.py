"""Some clips of --mix_data show whether the languages that --data lacks have survived a fine-tune."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.corpus.unnamed_languages import rows_by_language
from lockstep.frontend.text.normalization import TextNormalizer

from ..inference.samples import sample_of


@dataclass
class OldLanguages:
    codes: list[str]
    #: The corpus to measure them on.
    sources: list[str]
    #: Whether that is a list of held-out clips, which join the CV data. Else training has them too.
    is_held_out: bool
    #: Some texts in the first of the languages.
    texts: list[str]
    #: Whether some speaker has two clips, as `similarity` needs.
    has_a_pair: bool

    def possible(self, measures: Sequence[str]) -> list[str]:
        return [name for name in measures if name != "similarity" or self.has_a_pair] or ["runaway"]


def other_rows(corpus: Corpus, new: Collection[str], normalizer: TextNormalizer) -> dict[str, np.ndarray]:
    """Return the rows of each language that is not among the `new` ones, the commonest first."""
    groups = rows_by_language(corpus.table, normalizer)
    return {code: rows for code, rows in groups.items() if code and code not in new}


def sample_in(corpus: Corpus, groups: dict[str, np.ndarray], count: int) -> Corpus:
    """Return up to `count` of these rows, in pairs of one speaker, since each needs a prompt."""
    ids = corpus.table["utt"]
    own = corpus.only(ids.take(np.sort(np.concatenate(list(groups.values())))).to_pylist())
    chosen: set[int] = set()
    for pair in sample_of(own, count):
        chosen |= {*pair} if len(chosen | {*pair}) <= count else set()
    return own.only(own.table["utt"].take(sorted(chosen)).to_pylist())
