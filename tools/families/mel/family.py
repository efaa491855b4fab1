"""From text and a voice to a waveform: what synthesis, scoring and the listening hook share."""

import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.conf.loader import nearest
from lockstep.frontend import Corpus
from lockstep.frontend.speaker.embeddings import stored_embedding
from lockstep.frontend.speaker.encoder import RATE
from lockstep.frontend.speaker.voices import unpack_voice
from lockstep.frontend.text.speaking import PAUSE_SECONDS, Piece, pieces_of

from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.data import Task
from lockstep.tools.core.speech_data import SpeechTask
from lockstep.tools.core.flags import LABELS
from lockstep.tools.core.voices import prompt_encoder
from lockstep.tools.core.settings import SynthesisSection
from lockstep.tools.core.vocoders import Vocoding

log = logging.getLogger("lockstep.tools")

#: The arguments of a model's `synthesize` that say who speaks: an `embedding`, or label ids.
Conditioning = dict[str, Any]


@dataclass
class Spoken:
    """On the CPU."""

    wav: Tensor  # (N,)
    mel: Tensor  # (T, n_mels), without the pauses
    durations: Tensor  # (L,) frames per token; empty if the model does not tell
    ids: list[int]  # the L tokens


class Synthesizer(Vocoding):
    """Speaks with any model of `task`, by the recipe's `synthesis` section."""

    def __init__(self, task: Task, model: Any) -> None:
        if not isinstance(task, SpeechTask) or task.speech_tokens or not hasattr(model, "synthesize"):
            hint = "Use `lockstep generate`." if hasattr(model, "generate") else "See docs/synthesis.md."
            raise UsageError(f"The model {task.recipe.model.name} does not turn text into a mel. {hint}")
        super().__init__(task)
        self.vocabulary = task.vocabulary
        self.accepted = inspect.signature(model.synthesize).parameters
        self.takes_embedding = "embedding" in self.accepted

    def pieces(self, text: str, language: str = "", longest: int | None = None) -> list[Piece]:
        """What `text` is spoken as: sentences of at most `longest` characters, or by default one piece."""
        if not text.strip():
            raise UsageError("The text is empty.")
        pieces = pieces_of(self.vocabulary, text, language, longest)
        if not any(piece.ids for piece in pieces):
            symbols = self.vocabulary.symbols
            known = f" It knows: {' '.join(symbols[:200])}" if symbols else ""
            raise UsageError(f"The model knows no symbol of {text!r:.200}.{known}")
        return pieces

    def mels(
        self, model: Any, pieces: Sequence[Piece], voice: Conditioning, settings: SynthesisSection
    ) -> Iterator[tuple[Piece, Tensor, Tensor]]:
        """Each piece that can be spoken, with its mel and durations. The model must be in eval mode."""
        for number, piece in enumerate(piece for piece in pieces if piece.ids):
            own = settings.model_copy(update={"seed": settings.seed + number})
            yield piece, *self.synthesize(model, torch.tensor(piece.ids), voice, own)

    def speak(
        self, model: Any, text: str, voice: Conditioning, language: str = "", *, whole: bool = False
    ) -> Spoken:
        """By the recipe's settings: sentence by sentence, unless `whole`."""
        settings = self.task.recipe.synthesis
        pieces = self.pieces(text, language, None if whole else settings.max_characters)
        spoken, mels, durations = zip(*self.mels(model, pieces, voice, settings), strict=True)
        wavs = [part for mel in mels for part in (self.pause, self.vocode(mel))][1:]
        ids = [index for piece in spoken for index in piece.ids]
        return Spoken(torch.cat(wavs), torch.cat(mels).cpu(), torch.cat(durations).cpu(), ids)

    @property
    def pause(self) -> Tensor:
        return torch.zeros(round(PAUSE_SECONDS * self.rate))

    @property
    def speakers(self) -> list[str]:
        """Those that can be asked for by name."""
        learnt = self.task.learnt
        return list(learnt.get("voices", ()) if self.takes_embedding else learnt["labels"].get("speaker", ()))

    def usual_language(self, speaker: str | None = None) -> str:
        """The label that most training rows of `speaker` had, or most of all rows."""
        languages = self.task.learnt.get("languages", {})
        return str(languages.get(speaker, languages.get("", "")))

    def stored_voice(self, name: str) -> Conditioning:
        _check_name("speaker", name, self.speakers)
        return {"embedding": torch.from_numpy(unpack_voice(self.task.learnt["voices"][name]))}

    def voice_of(self, wav_16k: Tensor) -> Conditioning:
        return {"embedding": prompt_encoder(self.task).embed(wav_16k)[0]}

    def voice_named(self, names: Mapping[str, str | None]) -> Conditioning:
        """Label ids. Where training had only one language, say, it need not be named."""
        voice = {}
        for label in LABELS:
            known, name = self.task.learnt["labels"].get(label, []), names.get(label)
            if name:
                _check_name(label, name, known)
            voice[label] = known.index(name) + 1 if name else int(len(known) == 1)
        return voice

    def voice_in(self, corpus: Corpus, row: int, prompt: int) -> Conditioning:
        """For speaking utterance `row` again: the voice of utterance `prompt`, or else its own labels."""
        if not self.takes_embedding:
            known, own = self.task.learnt["labels"], {k: corpus.table[k][row].as_py() for k in LABELS}
            return {k: known[k].index(own[k]) + 1 if own[k] in known.get(k, ()) else 0 for k in LABELS}
        if not self.task.recipe.speaker_encoder.stored:
            return self.voice_of(corpus.audio(prompt, RATE))
        stored = self.task.embeddings(corpus)
        assert stored.stored_column is not None
        ((_, clip),) = corpus.read(np.array([prompt]), [stored.stored_column])
        return {"embedding": torch.from_numpy(stored_embedding(clip, stored.stored_column, stored.dim))}

    @torch.no_grad()
    def synthesize(
        self, model: Any, ids: Tensor, voice: Conditioning, settings: SynthesisSection
    ) -> tuple[Tensor, Tensor]:
        """ids (L,) -> the mel and the durations, on the model's device."""
        offered = {**settings.model_dump(exclude={"vocoder", "max_characters"}), **voice}
        if getattr(self.task.recipe.model, "condition_dropout", None) == 0 and offered["guidance"] == 1:
            offered["guidance"] = 0.0  # The default must not fail on a model that cannot be guided.
        device = next(model.parameters()).device
        if "embedding" in offered:
            offered["embedding"] = offered["embedding"].to(device)
        arguments = {name: value for name, value in offered.items() if name in self.accepted}
        result = model.synthesize(ids.to(device), **arguments)
        return getattr(result, "mel", result), getattr(result, "durations", ids[:0])


def _check_name(label: str, name: str, known: Sequence[str]) -> None:
    if name not in known:
        name = str(name)
        guess = nearest(name[:200], known)
        listed = f"It knows {', '.join(known[:20]) or 'none'}{', ...' * (len(known) > 20)}."
        raise UsageError(
            f"The model has no {label} '{name:.80}'. {f'Did you mean {guess}?' if guess else listed}"
        )


def sample_of(corpus: Corpus, count: int) -> list[tuple[int, int]]:
    """A fixed sample that takes the speakers in turn: each row, and a row of the same speaker as its prompt.

    The prompt has another text where there is one. It is the row itself only if there is no other.
    """
    speakers, texts = corpus.table["speaker"].to_pylist(), corpus.table["text"].to_pylist()
    groups: dict[Any, list[int]] = {}
    for row in np.random.default_rng(0).permutation(len(corpus)).tolist():
        groups.setdefault(speakers[row] or row, []).append(row)
    turns = sorted(
        (len(rows) == 1, turn, order, rows)
        for order, rows in enumerate(groups.values())
        for turn in range(min(len(rows), count))
    )
    pairs = []
    for _, turn, _, rows in turns[:count]:
        row, others = rows[turn], rows[turn + 1 :] + rows[:turn]
        pairs.append(
            (row, next((other for other in others if texts[other] != texts[row]), [*others, row][0]))
        )
    return pairs


def prompts_for(corpus: Corpus, rows: Sequence[int]) -> dict[int, int]:
    """For each row the first other row of its speaker, or itself if there is none."""
    speakers, prompts = corpus.table["speaker"].to_numpy(), {}
    for row in rows:
        others = np.flatnonzero(speakers == speakers[row])[:2].tolist() if speakers[row] else []
        prompts[row] = next((other for other in others if other != row), row)
    return prompts
