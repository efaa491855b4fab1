"""From text and a voice to a waveform: what synthesis, scoring and the listening hook share."""

import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.conf.loader import nearest
from lockstep.frontend import Corpus, MelSpectrogram
from lockstep.frontend.speaker.embeddings import stored_embedding
from lockstep.frontend.speaker.encoder import RATE
from lockstep.frontend.text.sentences import LONGEST, split_sentences
from lockstep.models import GriffinLim

from ..errors import UsageError
from ..training.tasks import SpeechTask, Task
from .flags import LABELS

log = logging.getLogger("lockstep.tools")

PAUSE_SECONDS = 0.2  # Between sentences.
PROBE_SYMBOLS = 64

#: The arguments of a model's `synthesize` that say who speaks: an `embedding`, or label ids.
Conditioning = dict[str, Any]


@dataclass
class Spoken:
    """On the CPU."""

    wav: Tensor  # (N,)
    mel: Tensor  # (T, n_mels), without the pauses
    durations: Tensor  # (L,) frames per token; empty if the model does not tell


class Synthesizer:
    """Speaks with any model of `task`, by the recipe's `synthesis` section."""

    def __init__(self, task: Task, model: Any) -> None:
        if not isinstance(task, SpeechTask) or task.speech_tokens or not hasattr(model, "synthesize"):
            hint = "Use `lockstep generate`." if hasattr(model, "generate") else "See docs/synthesis.md."
            raise UsageError(f"The model {task.recipe.model.name} does not turn text into a mel. {hint}")
        self.task, self.vocabulary, self.rate = task, task.vocabulary, task.recipe.mel.sample_rate
        self.spectrogram = MelSpectrogram(task.recipe.mel)
        self._accepted = inspect.signature(model.synthesize).parameters
        self.takes_embedding = "embedding" in self._accepted
        self._spectra: dict[tuple[int, ...], Tensor] = {}

    @cached_property
    def vocoder(self) -> Callable[[Tensor], Tensor]:
        """Log-mel (T, n_mels) to samples (N,), on the task's device."""
        mel, name = self.task.recipe.mel, self.task.recipe.synthesis.vocoder
        if name == "griffin_lim":
            return GriffinLim(self.spectrogram.filters, mel.n_fft, mel.hop_length, mel.center)
        from lockstep.models.vocoders.vocos import Vocos

        return Vocos.load(name, mel.model_dump(exclude={"preset"})).to(self.task.device)

    def vocode(self, mel: Tensor) -> Tensor:
        """(T, n_mels) to (N,) on the CPU. What would clip is turned down instead."""
        wav = self.vocoder(mel.to(self.task.device)).cpu()
        return wav / (wav.abs().max() / 0.99).clamp(min=1)

    def speak(self, model: Any, text: str, voice: Conditioning, longest: int | None = LONGEST) -> Spoken:
        """Sentence by sentence, or all at once if `longest` is None. The model must be in eval mode."""
        whole = longest is None or (self.vocabulary.kind == "tokens" and len(text.split()) <= longest)
        pieces = [text] if longest is None or whole else split_sentences(text, longest)
        rows = [ids for ids in map(self.ids_of, pieces) if len(ids)]
        if not rows:
            raise UsageError(f"The model knows no symbol of {text!r}.")
        results = [self._synthesize(model, ids, voice, number) for number, ids in enumerate(rows)]
        pause = torch.zeros(round(PAUSE_SECONDS * self.rate))
        wavs = [part for mel, _ in results for part in (pause, self.vocode(mel))][1:]
        mels, durations = zip(*results, strict=True)
        return Spoken(torch.cat(wavs), torch.cat(mels).cpu(), torch.cat(durations).cpu())

    def ids_of(self, text: str) -> Tensor:
        """(L,). Unknown symbols are left out, since training has never seen their id."""
        return torch.tensor(
            [i for i in self.vocabulary.encode(self.respelt(text)) if i > 1], dtype=torch.long
        )

    def respelt(self, text: str) -> str:
        """With unknown letters in the other case, where the model knows that."""
        if self.vocabulary.kind != "characters":
            return text
        unknown = self.vocabulary.unknown
        swaps = {ord(c): c.swapcase() for c in unknown(text) if not unknown(c.swapcase())}
        return text.translate(swaps)

    def voice_of(self, wav_16k: Tensor) -> Conditioning:
        return {"embedding": self.task.encoder.embed(wav_16k)[0]}

    def voice_named(self, names: Mapping[str, str | None]) -> Conditioning:
        """Label ids. Where training had only one language, say, it need not be named."""
        voice = {}
        for label in LABELS:
            known, name = self.task.learnt["labels"].get(label, []), names.get(label)
            if name and name not in known:
                guess = nearest(name, known)
                listed = f"It knows {', '.join(known[:20]) or 'none'}{', ...' * (len(known) > 20)}."
                raise UsageError(
                    f"The model has no {label} '{name}'. {f'Did you mean {guess}?' if guess else listed}"
                )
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

    def nearest_speaker(self, model: Any, wav: Tensor, voice: Conditioning) -> str:
        """For a model of labels: the speaker in whose voice its average spectrum is nearest that of `wav`."""
        names = self.task.learnt["labels"]["speaker"]
        probe = torch.arange(2, min(len(self.vocabulary), 2 + PROBE_SYMBOLS))
        keys = [(number, voice["language"], voice["emotion"]) for number in range(1, len(names) + 1)]
        for key in keys:
            if key not in self._spectra:
                mel, _ = self._synthesize(model, probe, dict(zip(LABELS, key, strict=True)), 0)
                self._spectra[key] = _average_spectrum(mel.cpu())
        spectra = torch.stack([self._spectra[key] for key in keys])
        return names[int((spectra - _average_spectrum(self.spectrogram(wav))).norm(dim=1).argmin())]

    @torch.no_grad()
    def _synthesize(self, model: Any, ids: Tensor, voice: Conditioning, number: int) -> tuple[Tensor, Tensor]:
        recipe = self.task.recipe
        offered = {**recipe.synthesis.model_dump(exclude={"vocoder"}), **voice}
        offered["seed"] += number
        if getattr(recipe.model, "condition_dropout", None) == 0 and offered["guidance"] == 1:
            offered["guidance"] = 0.0  # The default must not fail on a model that cannot be guided.
        device = next(model.parameters()).device
        if "embedding" in offered:
            offered["embedding"] = offered["embedding"].to(device)
        arguments = {name: value for name, value in offered.items() if name in self._accepted}
        result = model.synthesize(ids.to(device), **arguments)
        return getattr(result, "mel", result), getattr(result, "durations", ids[:0])


def _average_spectrum(mel: Tensor) -> Tensor:
    """(T, n_mels) to (n_mels,): the mean of the louder half of the frames, less its level."""
    loudness = mel.mean(1)
    mean = mel[loudness >= loudness.median()].mean(0)
    return mean - mean.mean()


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
