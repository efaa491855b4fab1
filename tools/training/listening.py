"""The hook that writes audio, mel pictures and alignments of a few fixed sentences to TensorBoard."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.executor import Executor, Hook
from lockstep.executor.distributed.fsdp import is_sharded
from lockstep.executor.evaluation import evaluating
from lockstep.executor.seeding import kept_random_state
from lockstep.frontend import Corpus, DataError
from lockstep.models import ModelError
from lockstep.models.tts.acoustic import AcousticModel

from ..errors import UsageError
from ..inference.synthesizer import Conditioning, Synthesizer, sample_of
from .networks import CPU, build_model
from .tasks import Task

log = logging.getLogger("lockstep.tools")

PICTURE = (240, 640)

#: A tag, a text, a voice, and the row of the recording if there is one.
Line = tuple[str, str, Conditioning, int | None]


def listening_hooks(task: Task, cv: Any, model: nn.Module) -> list[Hook]:
    """The hook, if there is CV data and a model that speaks."""
    config = task.recipe.listening
    possible = isinstance(cv, Corpus) and hasattr(model, "synthesize") and "mel_statistics" in task.learnt
    return [Listen(task, cv, model)] if possible and (config.utterances or config.sentences) else []


class Listen(Hook):
    """Rank 0 speaks. It changes neither the model nor any random state, and a failure is only a warning."""

    def __init__(self, task: Task, cv: Corpus, model: nn.Module) -> None:
        self._synthesizer, self._cv = Synthesizer(task, model), cv
        self._recipe = task.recipe
        self._introduced: set[str] = set()

    def on_fit_start(self, executor: Executor) -> None:
        if executor.rank == 0:
            with executor.patient(), kept_random_state(executor.device):
                _ = self._synthesizer.vocoder  # One that does not fit should fail now, not at the first CV.

    def on_cv_end(self, executor: Executor, loss_dict: dict[str, float]) -> None:
        with executor.patient(), kept_random_state(executor.device):
            weights = _gathered(executor) if any(map(is_sharded, executor.model.parameters())) else None
            if executor.writer is None:
                return
            # Compiled blocks would compile again for these shapes.
            eager = (
                torch.compiler.set_stance("force_eager") if self._recipe.train_conf.compile else nullcontext()
            )
            with eager, _forgiving(executor.step):
                model = executor.model if weights is None else self._whole_model(weights, executor.device)
                for line in self._lines:
                    with evaluating(model), _forgiving(executor.step):
                        self._write(model, executor.writer, executor.step, line)

    def _whole_model(self, weights: dict[str, Any], device: torch.device) -> nn.Module:
        """A copy that needs no other rank. It stays on the CPU unless the GPU has room to spare."""
        model = build_model(self._synthesizer.task)
        model.load_state_dict(weights)
        size = sum(parameter.nbytes for parameter in model.parameters())
        return model.to(
            device if device.type == "cuda" and 2 * size < torch.cuda.mem_get_info(device)[0] else CPU
        )

    @cached_property
    def _lines(self) -> list[Line]:
        config, cv = self._recipe.listening, self._cv
        pairs = sample_of(cv, max(config.utterances, len(config.sentences)))
        voices = [self._synthesizer.voice_in(cv, *pair) for pair in pairs]
        lines: list[Line] = [
            (f"listen_{cv.utterance(row).utt}", cv.utterance(row).text, voice, row)
            for (row, _), voice in zip(pairs[: config.utterances], voices, strict=False)
        ]
        own = enumerate(config.sentences)
        return lines + [(f"listen_sentence_{n + 1}", text, voices[n % len(voices)], None) for n, text in own]

    def _write(self, model: nn.Module, writer: Any, step: int, line: Line) -> None:
        synthesizer, rate = self._synthesizer, self._synthesizer.rate
        tag, text, voice, row = line
        spoken = synthesizer.speak(model, text, voice)
        writer.add_audio(f"{tag}/synthesised", spoken.wav, step, rate)
        pictures = {"mel": spoken.mel.T}
        if len(spoken.durations):
            pictures["predicted_alignment"] = F.one_hot(torch.repeat_interleave(spoken.durations)).T
        if tag not in self._introduced:
            writer.add_text(tag, "    " + " ".join(text.split()), step)  # As a code block, not as Markdown.
        if row is not None:
            real = self._cv.audio(row, rate)
            mel = synthesizer.spectrogram(real)
            if isinstance(model, AcousticModel):
                pictures["searched_alignment"] = self._searched(model, text, mel, voice)
            if tag not in self._introduced:
                writer.add_audio(f"{tag}/recording", real.clamp(-1, 1), step, rate)
                pictures["recording_mel"] = mel.T
        for name, values in pictures.items():
            writer.add_image(f"{tag}/{name}", _picture(values), step, dataformats="HWC")
        self._introduced.add(tag)

    def _searched(self, model: AcousticModel, text: str, mel: Tensor, voice: Conditioning) -> Tensor:
        """(L, T): the frames of the recording that training gives to each token."""
        ids = torch.tensor(self._synthesizer.vocabulary.encode(text))
        batch = {"text": ids, "text_lengths": len(ids), "mel": mel, "mel_lengths": len(mel)}
        batch |= {name if name == "embedding" else f"{name}_id": value for name, value in voice.items()}
        return model.align({k: torch.as_tensor(v)[None] for k, v in batch.items()}, model.mel_mean.device)[0]


@contextmanager
def _forgiving(step: int) -> Iterator[None]:
    try:
        yield
    except (ModelError, DataError, UsageError, torch.OutOfMemoryError) as error:
        log.warning("A sentence of step %d is missing from TensorBoard: %s", step, error)


def _gathered(executor: Executor) -> dict[str, Any]:
    """The whole weights on rank 0's CPU, one tensor at a time. All ranks take part."""
    weights = {}
    for name, value in executor.model.state_dict().items():
        whole = value.full_tensor() if is_sharded(value) else value
        if executor.rank == 0:
            weights[name] = whole.cpu()
    return weights


def _picture(values: Tensor) -> np.ndarray:
    """(rows, T) to colours (H, W, 3), with row 0 at the bottom."""
    from matplotlib import colormaps

    size = max(PICTURE[0], len(values)), max(PICTURE[1], values.shape[1])
    scaled = F.interpolate(values.float().cpu().flip(0)[None, None], size)[0, 0]
    scaled = (scaled - scaled.min()) / (scaled.max() - scaled.min()).clamp(min=1e-6)
    return colormaps["magma"](scaled.numpy(), bytes=True)[..., :3]
