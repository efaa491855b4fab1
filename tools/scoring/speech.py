"""Measures on synthesised speech, and the same on the recordings through the same vocoder."""

import base64
import io
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import soundfile
import torch
from matplotlib.image import imsave
from torch import Tensor, nn

from lockstep.executor.distributed.ranks import Ranks
from lockstep.frontend.audio import resample
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.progress import progress
from lockstep.frontend.speaker.encoder import RATE
from lockstep.models import ModelError

from ..core.errors import UsageError
from ..core.family import Family
from ..core.pictures import mel_picture
from ..core.speech import Request, levelled
from ..inference.samples import prompts_for, request_for, sample_of
from ..inference.speaker import Script, mel_of
from .distances import mel_cepstral_distortion
from .options import Options
from .ranking import Score, weighted_mean
from .recognition import Recognizer

log = logging.getLogger("lockstep.tools")

#: An utterance that a checkpoint cannot speak is measured as this much silence.
SILENCE_SECONDS = 0.5
_MEL_INCHES = (3.2, 1.4)


@dataclass
class _Item:
    utt: str
    request: Request
    mel: Tensor  # (T, n_mels), of the recording
    embedding: Tensor | None  # (D,), of the prompt, if that is another utterance
    audio: dict[str, str]  # empty unless the page plays this one


class SpeechBench:
    """A fixed sample of the CV data, dealt among the ranks. All ranks take part in every method."""

    def __init__(
        self,
        family: Family,
        corpus: Corpus,
        options: Options,
        recognizer: Recognizer | None,
        ranks: Ranks,
    ) -> None:
        self._family, self._corpus, self._rate = family, corpus, family.sample_rate
        self._measures, self._recognizer, self._ranks = options.measures, recognizer, ranks
        self._pairs = pairs = sample_of(corpus, options.max_utts if options.measures else options.samples)
        if "similarity" in self._measures and all(row == prompt for row, prompt in pairs):
            raise UsageError(
                "similarity needs two utterances of one speaker in the CV data. Name the speakers there."
            )
        own = list(enumerate(pairs))[ranks.rank :: ranks.world_size]
        self._items, results = [], []
        with progress("Measuring the recordings", len(own)) as advance:
            for number, (row, prompt) in own:
                item, vocoded = self._prepare(row, prompt, played=number < options.samples)
                self._items.append(item)
                results.append(self._measure(item, vocoded))
                advance(1)
        self._ceiling = self._means(self._gathered(results))

    def add_to(self, score: Score, model: nn.Module) -> None:
        results = []
        with progress("Synthesising", len(self._items)) as advance:
            for item in self._items:
                wav = self._speak(model, item, score.checkpoint)
                asked: Any = item.request
                text = {"speaker": asked.speaker, "text": asked.text, "prompt": asked.prompt.name}
                audio = item.audio and item.audio | self._media(synthesised=wav)
                results.append((item.utt, text | self._measure(item, wav), audio))
                advance(1)
        results = self._gathered(results)
        for utt, values, audio in results:
            score.examples.setdefault(utt, {}).update(values)
            if audio:
                score.audio[utt] = audio
        score.measures, score.ceiling = self._means([values for _, values, _ in results]), self._ceiling

    def add_worst(self, score: Score, model: nn.Module, utts: Sequence[str]) -> None:
        """Add the recording and the speech of each of `utts`, which need not be in the sample."""
        ids = self._corpus.table["utt"]
        rows = pc.index_in(pa.array(utts, ids.type), ids).drop_null().to_pylist()
        prompts, own = prompts_for(self._corpus, rows), {}
        prompts |= {row: prompt for row, prompt in self._pairs if row in prompts}  # As they were measured.
        for row in rows[self._ranks.rank :: self._ranks.world_size]:
            item, real = self._item(row, prompts[row])
            wav = self._speak(model, item, score.checkpoint)
            own[item.utt] = self._media(real=real, synthesised=wav)
        score.worst_audio = {
            utt: media for part in self._ranks.all_gather(own) for utt, media in part.items()
        }

    def _item(self, row: int, prompt: int) -> tuple[_Item, Tensor]:
        """Also returns the recording."""
        request = request_for(self._corpus, row, prompt, self._family.recipe.synthesis)
        real = self._corpus.audio(row, self._rate)
        return _Item(self._corpus.utterance(row).utt, request, mel_of(self._family, real), None, {}), real

    def _prepare(self, row: int, prompt: int, played: bool) -> tuple[_Item, Tensor]:
        """Also returns the recording through the vocoder."""
        corpus = self._corpus
        item, real = self._item(row, prompt)
        with torch.no_grad():
            vocoded = levelled(self._family.resynthesize(real))
        if "similarity" in self._measures and prompt != row:
            item.embedding = self._family.data.encoder.embed(corpus.audio(prompt, RATE))[0]
        if played:
            item.audio = self._media(prompt=corpus.audio(prompt, self._rate), real=real, vocoded=vocoded)
        return item, vocoded

    def _speak(self, model: Any, item: _Item, checkpoint: str) -> Tensor:
        try:
            return torch.from_numpy(Script.of(self._family, model, item.request).speech().samples)
        except (ModelError, UsageError) as error:  # A diverged checkpoint should rank last, not end the job.
            log.warning("%s cannot speak %s, which counts as silence: %s", checkpoint, item.utt, error)
            return item.mel.new_zeros(round(SILENCE_SECONDS * self._rate))

    def _measure(self, item: _Item, wav: Tensor) -> dict[str, Any]:
        values: dict[str, Any] = {}
        wav_16k = resample(wav, self._rate, RATE)
        if item.embedding is not None:
            values["similarity"] = float(self._family.data.encoder.embed(wav_16k)[0] @ item.embedding), 1
        if "mcd" in self._measures:
            values["mcd"] = mel_cepstral_distortion(mel_of(self._family, wav), item.mel), 1
        if self._recognizer is not None:
            text, config = item.request.text, self._family.recipe.text
            language = config.languages.get(item.request.language, item.request.language)
            heard = self._recognizer.transcribe(wav_16k, text, language)
            rates = self._recognizer.error_rates(text, heard, language)
            values |= {name: rate for name, rate in rates.items() if name in self._measures}
            values["heard"] = heard
        return values

    def _gathered(self, own: list[Any]) -> list[Any]:
        """All ranks' results, back in the order of the sample."""
        parts = self._ranks.all_gather(own)
        return [parts[number % len(parts)][number // len(parts)] for number in range(sum(map(len, parts)))]

    def _means(self, results: list[dict[str, Any]]) -> dict[str, float]:
        return {
            name: weighted_mean(each[name] for each in results if name in each) for name in self._measures
        }

    def _media(self, **wavs: Tensor) -> dict[str, str]:
        """In base64: each as FLAC under its name, and a picture of its mel as JPEG under `NAME_mel`."""
        files: dict[str, io.BytesIO] = defaultdict(io.BytesIO)
        for name, wav in wavs.items():
            soundfile.write(files[name], wav.clamp(-1, 1).numpy(), self._rate, format="FLAC")
            picture = mel_picture(mel_of(self._family, wav), self._family.recipe.mel, _MEL_INCHES)
            imsave(files[f"{name}_mel"], picture, format="jpeg", pil_kwargs={"quality": 85})
        return {name: base64.b64encode(file.getvalue()).decode() for name, file in files.items()}
