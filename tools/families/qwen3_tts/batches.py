"""This module turns rows into a batch of lines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.errors import BadClip
from lockstep.frontend.features import CachedFeature
from lockstep.frontend.row import Row, for_each
from lockstep.frontend.text.vocabulary import Vocabulary

from ..codec_lm.codes import variants_in
from ..codec_lm.prompts import Prompts
from .layout import Batch, Layout, Line
from .settings import Qwen3Settings
from .voices import Voices

#: The share of training clips whose language is withheld, as it is in the package's calls by default.
_AUTO_SHARE = 0.2


def as_read(vocabulary: Vocabulary, text: str, language: str) -> str:
    """Return a text as the package would take it, unless the recipe normalises."""
    return vocabulary.normalized(text, language) if vocabulary.normalizer.rewrites else text


@dataclass
class LineBatches:
    """LineBatches looks the features up itself, so it runs in the rank's process and needs no worker.

    What is drawn for a clip goes by the seed, the epoch and its id. In CV it goes by the id alone.
    """

    corpus: Corpus
    #: The `codes`, and where the model has a speaker encoder each clip's own `voice`.
    features: Mapping[str, CachedFeature]
    prompts: Prompts
    layout: Layout
    vocabulary: Vocabulary
    voices: Voices
    settings: Qwen3Settings
    codebook_size: int
    train: bool

    def collate(self, rows: Sequence[Row]) -> Batch:
        randoms = {row: row.generator() for row in rows}
        if not (lines := dict(for_each(rows, lambda row: self._line(row, randoms[row])))):
            return {}
        batch = self.layout.batch(list(lines.values()))
        if self.train and self.settings.code_noise:
            draws = [randoms[row].random((2, *line.codes.shape)) for row, line in lines.items()]
            chance, value = torch.from_numpy(np.concatenate(draws, 1))
            others = (value * self.codebook_size).long()
            batch["codes"] = others.where(chance < self.settings.code_noise, batch["targets"])
        return batch

    def _line(self, row: Row, random: np.random.Generator) -> Line:
        text, codes = self._utterance(row.number, random)
        streaming, is_auto = random.random(2) < (self.settings.streaming_share, _AUTO_SHARE * self.train)
        if prompted := self._prompt(row, random):
            text, codes = [*prompted[0], *text], torch.cat([prompted[1], codes])
            voice, streaming = prompted[2], True
        elif row.speaker in self.voices.vectors or "voice" not in self.features:
            voice = self.voices.vector_of(row.speaker)
        else:
            voice = torch.from_numpy(self._feature("voice", row.number))
        language = "" if is_auto else self.vocabulary.normalizer.named_language(row.language)
        return self.layout.line(
            text,
            codes,
            None if self.settings.tts_model_type == "voice_design" else voice,
            streaming=streaming and len(text) <= len(codes),  # Or the speech would end before its text.
            language=self.layout.language_id(language, "" if prompted else row.speaker),
            instruct=row.instruct,
        )._replace(ended=True)

    def _prompt(self, row: Row, random: np.random.Generator) -> tuple[list[int], Tensor, Tensor] | None:
        """Return the text, the codes and the voice of a clip to go before the row. It is trained on too."""
        table, number = self.corpus.table, self.prompts.draw(row.number, random)
        if number is None or any(
            table[key][number] != table[key][row.number] for key in ("language", "instruct")
        ):
            return None
        try:
            return *self._utterance(number, random), torch.from_numpy(self._feature("voice", number))
        except BadClip:  # A broken prompt is reported when its own turn comes.
            return None

    def _utterance(self, number: int, random: np.random.Generator) -> tuple[list[int], Tensor]:
        text, language = (self.corpus.table[key][number].as_py() or "" for key in ("text", "language"))
        if not (ids := self.layout.text_ids(as_read(self.vocabulary, text, language))):
            raise BadClip("dropped_by_family", "its text has no tokens")
        variants = variants_in(self._feature("codes", number))
        return ids, variants[random.integers(len(variants))]

    def _feature(self, name: str, number: int) -> np.ndarray:
        if isinstance(value := self.features[name].get(np.array([number]))[0], BadClip):
            raise value
        return value
