"""Measures on synthesised speech, and the same on the recordings through the same vocoder."""

import base64
import io
import logging
from dataclasses import dataclass
from typing import Any

import soundfile
from torch import Tensor, nn

from lockstep.executor.distributed.ranks import Ranks
from lockstep.frontend import Corpus
from lockstep.frontend.audio import resample
from lockstep.frontend.corpus.corpus import Utterance
from lockstep.frontend.progress import progress
from lockstep.frontend.speaker.encoder import RATE
from lockstep.models import ModelError

from ..errors import UsageError
from ..inference.synthesizer import Conditioning, Synthesizer, sample_of
from ..training.tasks import Task
from .distances import mel_cepstral_distortion
from .options import Options
from .ranking import Score, weighted_mean
from .recognition import Recognizer

log = logging.getLogger("lockstep.tools")

#: An utterance that a checkpoint cannot speak is measured as this much silence.
SILENCE_SECONDS = 0.5


@dataclass
class _Item:
    utterance: Utterance
    prompt: str
    voice: Conditioning
    mel: Tensor  # (T, n_mels), of the recording
    embedding: Tensor | None  # (D,), of the prompt, if that is another utterance
    audio: dict[str, str]  # empty unless the page plays this one


class SpeechBench:
    """A fixed sample of the CV data, dealt among the ranks. All ranks take part in every method."""

    def __init__(
        self,
        task: Task,
        corpus: Corpus,
        model: nn.Module,
        options: Options,
        recognizer: Recognizer | None,
        ranks: Ranks,
    ) -> None:
        self._synthesizer = Synthesizer(task, model)
        self._measures, self._recognizer, self._ranks = options.measures, recognizer, ranks
        pairs = sample_of(corpus, options.max_utts if options.measures else options.samples)
        if "similarity" in self._measures and all(row == prompt for row, prompt in pairs):
            raise UsageError(
                "similarity needs two utterances of one speaker in the CV data. Name the speakers there."
            )
        own = list(enumerate(pairs))[ranks.rank :: ranks.world_size]
        self._items, results = [], []
        with progress("Measuring the recordings", len(own)) as advance:
            for number, (row, prompt) in own:
                item, vocoded = self._prepare(corpus, row, prompt, played=number < options.samples)
                self._items.append(item)
                results.append(self._measure(item, vocoded))
                advance(1)
        self._ceiling = self._means(self._gathered(results))

    def add_to(self, score: Score, model: nn.Module) -> None:
        results = []
        with progress("Synthesising", len(self._items)) as advance:
            for item in self._items:
                wav = self._speak(model, item, score.checkpoint)
                text = {"speaker": item.utterance.speaker, "text": item.utterance.text, "prompt": item.prompt}
                audio = item.audio and {**item.audio, "synthesised": self._flac(wav)}
                results.append((item.utterance.utt, text | self._measure(item, wav), audio))
                advance(1)
        results = self._gathered(results)
        for utt, values, audio in results:
            score.examples.setdefault(utt, {}).update(values)
            if audio:
                score.audio[utt] = audio
        score.measures, score.ceiling = self._means([values for _, values, _ in results]), self._ceiling

    def _prepare(self, corpus: Corpus, row: int, prompt: int, played: bool) -> tuple[_Item, Tensor]:
        """Also returns the recording through the vocoder."""
        synthesizer = self._synthesizer
        real, voice = corpus.audio(row, synthesizer.rate), synthesizer.voice_in(corpus, row, prompt)
        mel = synthesizer.spectrogram(real)
        vocoded = synthesizer.vocode(mel)
        embedding = None
        if "similarity" in self._measures and prompt != row:
            embedding = synthesizer.task.encoder.embed(corpus.audio(prompt, RATE))[0]
        wavs = {"prompt": corpus.audio(prompt, synthesizer.rate), "real": real, "vocoded": vocoded}
        audio = {kind: self._flac(wav) for kind, wav in wavs.items() if played}
        return _Item(
            corpus.utterance(row), corpus.utterance(prompt).utt, voice, mel, embedding, audio
        ), vocoded

    def _speak(self, model: nn.Module, item: _Item, checkpoint: str) -> Tensor:
        try:
            return self._synthesizer.speak(model, item.utterance.text, item.voice, longest=None).wav
        except (ModelError, UsageError) as error:  # A diverged checkpoint should rank last, not end the job.
            log.warning(
                "%s cannot speak %s, which counts as silence: %s", checkpoint, item.utterance.utt, error
            )
            return item.mel.new_zeros(round(SILENCE_SECONDS * self._synthesizer.rate))

    def _measure(self, item: _Item, wav: Tensor) -> dict[str, Any]:
        synthesizer = self._synthesizer
        values: dict[str, Any] = {}
        wav_16k = resample(wav, synthesizer.rate, RATE)
        if item.embedding is not None:
            values["similarity"] = float(synthesizer.task.encoder.embed(wav_16k)[0] @ item.embedding), 1
        if "mcd" in self._measures:
            values["mcd"] = mel_cepstral_distortion(synthesizer.spectrogram(wav), item.mel), 1
        if self._recognizer is not None:
            heard = self._recognizer.transcribe(wav_16k)
            rates = self._recognizer.error_rates(item.utterance.text, heard)
            values |= {name: rate for name, rate in rates.items() if name in self._measures} | {
                "heard": heard
            }
        return values

    def _gathered(self, own: list[Any]) -> list[Any]:
        """All ranks' results, back in the order of the sample."""
        parts = self._ranks.all_gather(own)
        return [parts[number % len(parts)][number // len(parts)] for number in range(sum(map(len, parts)))]

    def _means(self, results: list[dict[str, Any]]) -> dict[str, float]:
        return {
            name: weighted_mean(each[name] for each in results if name in each) for name in self._measures
        }

    def _flac(self, wav: Tensor) -> str:
        file = io.BytesIO()
        soundfile.write(file, wav.clamp(-1, 1).numpy(), self._synthesizer.rate, format="FLAC")
        return base64.b64encode(file.getvalue()).decode()
