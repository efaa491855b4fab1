"""The hook that sends audio, mel pictures and alignments of a few fixed sentences to the run's loggers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.executor import Executor, Hook
from lockstep.executor.distributed.fsdp import is_sharded
from lockstep.executor.model_parts import evaluating
from lockstep.executor.seeding import kept_random_state
from lockstep.frontend import Corpus, DataError
from lockstep.models import ModelError
from lockstep.models.tts.acoustic import AcousticModel
from lockstep.models.vocoders.gan import VocosGAN

from ..core.errors import UsageError
from ..inference.synthesizer import Conditioning, Synthesizer, sample_of
from ..core.vocoders import Vocoding
from .networks import CPU, build_model
from ..core.data import Task
from ..core.speech_data import CropTask

log = logging.getLogger("lockstep.tools")


class Line(NamedTuple):
    tag: str
    text: str
    language: str
    voice: Conditioning
    #: Of the recording, if there is one.
    row: int | None


def listening_hooks(task: Task, cv: Any, model: nn.Module) -> list[Hook]:
    """The hook, if there is CV data and a model that speaks or a vocoder."""
    config = task.recipe.listening
    if not isinstance(cv, Corpus) or not (config.utterances or config.sentences):
        return []
    if isinstance(task, CropTask) and isinstance(model, VocosGAN):
        return [Listen(Vocoding(task), cv)]
    speaks = hasattr(model, "synthesize") and "mel_statistics" in task.learnt
    return [Listen(Synthesizer(task, model), cv)] if speaks else []


class Listen(Hook):
    """Rank 0 speaks. It changes neither the model nor any random state, and a failure is only a warning."""

    def __init__(self, speaker: Vocoding, cv: Corpus) -> None:
        self._speaker, self._cv = speaker, cv
        self._introduced: set[str] = set()

    def on_fit_start(self, executor: Executor) -> None:
        if executor.rank == 0:
            with executor.patient(), kept_random_state(executor.device):
                _ = self._speaker.vocoder  # One that does not fit should fail now, not at the first CV.

    def on_cv_end(self, executor: Executor, loss_dict: dict[str, float]) -> None:
        with executor.patient(), kept_random_state(executor.device):
            weights = _gathered(executor) if any(map(is_sharded, executor.model.parameters())) else None
            if not executor.logger:
                return
            with _forgiving(executor.step):
                model = executor.model if weights is None else self._whole_model(weights, executor.device)
                for line in self._lines:
                    with evaluating(model), _forgiving(executor.step):
                        self._log(model, executor, line)

    def _whole_model(self, weights: dict[str, Any], device: torch.device) -> nn.Module:
        """A copy that needs no other rank. It stays on the CPU unless the GPU has room to spare."""
        model = build_model(self._speaker.task)
        model.load_state_dict(weights)
        size = sum(parameter.nbytes for parameter in model.parameters())
        return model.to(
            device if device.type == "cuda" and 2 * size < torch.cuda.mem_get_info(device)[0] else CPU
        )

    @cached_property
    def _lines(self) -> list[Line]:
        speaker, config, cv = self._speaker, self._speaker.task.recipe.listening, self._cv
        sentences = config.sentences if isinstance(speaker, Synthesizer) else []
        recorded = []
        for row, prompt in sample_of(cv, max(config.utterances, len(sentences))):
            utterance, language = cv.utterance(row), cv.table["language"][row].as_py()
            voice = speaker.voice_in(cv, row, prompt) if isinstance(speaker, Synthesizer) else {}
            recorded.append(Line(f"listen_{utterance.utt}", utterance.text, language, voice, row))
        return recorded[: config.utterances] + [
            recorded[n % len(recorded)]._replace(tag=f"listen_sentence_{n + 1}", text=text, row=None)
            for n, text in enumerate(sentences)
        ]

    def _log(self, model: Any, executor: Executor, line: Line) -> None:
        from ..core.pictures import alignment_picture, mel_picture  # matplotlib is slow to import.

        speaker, logger, step = self._speaker, executor.logger, executor.step
        config, pictures = speaker.task.recipe.mel, {}
        real = None if line.row is None else self._cv.audio(line.row, speaker.rate)
        if isinstance(speaker, Synthesizer):
            spoken = speaker.speak(model, line.text, line.voice, line.language, whole=real is not None)
            wav, mel, vocabulary = spoken.wav, spoken.mel, speaker.vocabulary
            if len(spoken.durations):
                path = F.one_hot(torch.repeat_interleave(spoken.durations), len(spoken.ids)).T
                symbols = list(map(vocabulary.symbol, spoken.ids))
                pictures["predicted_alignment"] = alignment_picture(path, symbols, config)
            if real is not None and isinstance(model, AcousticModel):
                ids = vocabulary.encode(line.text, line.language)
                path = _searched(model, ids, speaker.spectrogram(real), line.voice)
                symbols = list(map(vocabulary.symbol, ids))
                pictures["searched_alignment"] = alignment_picture(path, symbols, config)
        else:
            wav = speaker.vocode(speaker.spectrogram(real), model.generator)
            mel = speaker.spectrogram(wav)
        logger.log_audio(f"{line.tag}/synthesised", wav, speaker.rate, step)
        pictures["mel"] = mel_picture(mel, config)
        if line.tag not in self._introduced:
            logger.log_text(line.tag, line.text, step)
            if real is not None:
                logger.log_audio(f"{line.tag}/recording", real, speaker.rate, step)
                pictures["recording_mel"] = mel_picture(speaker.spectrogram(real), config)
        for name, picture in pictures.items():
            logger.log_image(f"{line.tag}/{name}", picture, step)
        self._introduced.add(line.tag)


def _searched(model: AcousticModel, ids: list[int], mel: Tensor, voice: Conditioning) -> Tensor:
    """(L, T): the frames of the recording that training gives to each token."""
    batch = {"text": ids, "text_lengths": len(ids), "mel": mel, "mel_lengths": len(mel)}
    batch |= {name if name == "embedding" else f"{name}_id": value for name, value in voice.items()}
    return model.align({k: torch.as_tensor(v)[None] for k, v in batch.items()}, model.mel_mean.device)[0]


@contextmanager
def _forgiving(step: int) -> Iterator[None]:
    try:
        yield
    except (ModelError, DataError, UsageError, torch.OutOfMemoryError) as error:
        log.warning("There is a sentence less to listen to at step %d: %s", step, error)


def _gathered(executor: Executor) -> dict[str, Any]:
    """The whole weights on rank 0's CPU, one tensor at a time. All ranks take part."""
    weights = {}
    for name, value in executor.model.state_dict().items():
        whole = value.full_tensor() if is_sharded(value) else value
        if executor.rank == 0:
            weights[name] = whole.cpu()
    return weights
