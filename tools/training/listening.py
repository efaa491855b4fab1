"""This module sends speech to a run's loggers: a few fixed sentences, and what has been measured anyway."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch
from torch import nn

from lockstep.device_errors import is_out_of_memory
from lockstep.executor import Executor, Hook
from lockstep.executor.distributed.fsdp import is_sharded
from lockstep.executor.metrics.loggers import Logger
from lockstep.executor.model_parts import evaluating, unshipped
from lockstep.executor.protocols import ConvertsWeights, supports
from lockstep.executor.seeding import kept_random_state
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.errors import DataError
from lockstep.models.errors import ModelError

from ..core.errors import UsageError
from ..core.family import Family
from ..core.networks import CPU, build_model
from ..core.speech import Request, Speech
from ..inference.samples import request_for, sample_of
from ..inference.speaker import Script, mel_of, speak_scripts
from ..scoring.kept_clips import KeptClips
from ..scoring.metric_models import AT_ONCE_SECONDS, SILENCE_SECONDS
from ..scoring.scores import Examples

log = logging.getLogger("lockstep.tools")

#: So many clips of a round, and of a fine-tune's result, go to TensorBoard.
SHOWN = 8


def listening_hooks(family: Family, cv: object) -> list[Hook]:
    """Return the hook, if there is a CV corpus and the family speaks."""
    config, corpus = family.recipe.listening, None if cv is None else family.data.corpus_of(cv)
    wanted = corpus is not None and (config.utterances or config.sentences) and family.speaks
    return [Listen(family, corpus)] if wanted and corpus is not None else []


class Listen(Hook):
    """Listen has rank 0 speak after each CV. It changes neither the model nor any random state.

    The save comes after this hook, so a sample that fails in any way only gives a warning.
    """

    def __init__(self, family: Family, cv: Corpus) -> None:
        self._family, self._cv = family, cv
        self._introduced: set[str] = set()
        self._has_shown_traceback = False

    def on_fit_start(self, executor: Executor) -> None:
        if executor.rank == 0:
            with executor.patient(), kept_random_state(executor.device):
                _ = self._family.vocoder  # One that does not fit should fail now, not at the first CV.

    def on_cv_end(self, executor: Executor, loss_dict: dict[str, float]) -> None:
        def log_samples(model: nn.Module) -> None:
            for tag, (script, speech) in self._speak(model, executor.step).items():
                with self._forgiving(executor.step):
                    self._log(executor, tag, script, speech)

        self._with_model(executor, log_samples)

    def rehearse(self, executor: Executor) -> None:
        self._with_model(executor, lambda model: self._speak(model, executor.step))

    def _speak(self, model: nn.Module, step: int) -> dict[str, tuple[Script, Speech]]:
        """Speak all samples together, and return those that have not failed by their tags."""
        scripts, spoken = {}, {}
        for tag, request in self._requests.items():
            with self._forgiving(step):
                scripts[tag] = Script.of(self._family, model, request)
        for (tag, script), outcomes in zip(scripts.items(), speak_scripts([*scripts.values()]), strict=True):
            with self._forgiving(step):
                spoken[tag] = script, script.speech(script.sentences(outcomes))
        return spoken

    def _with_model(self, executor: Executor, speak: Callable[[nn.Module], object]) -> None:
        """Call `speak` with the whole model on the rank that has loggers. All ranks must call this."""
        with executor.patient(), kept_random_state(executor.device):
            # A rank that went on after an error in this collective would leave the others waiting in it.
            weights = _gathered_weights(executor.model, wanted=bool(executor.logger))
            if not executor.logger:
                return
            with self._forgiving(executor.step):
                model = executor.model if weights is None else _copy_with(weights, self._family, executor)
                with evaluating(model):
                    speak(model)
            with self._forgiving(executor.step):
                self._family.leave_device()

    @contextmanager
    def _forgiving(self, step: int) -> Iterator[None]:
        """Turn any error into a warning. The first one that looks like a bug gets its traceback."""
        try:
            yield
        except Exception as error:
            is_expected = isinstance(error, ModelError | DataError | UsageError) or is_out_of_memory(error)
            log.warning(
                "A listening sample failed at step %d, and training goes on: %s",
                *(step, str(error) if is_expected else f"{type(error).__name__}: {error}"),
                exc_info=not (is_expected or self._has_shown_traceback),
            )
            self._has_shown_traceback |= not is_expected

    @cached_property
    def _requests(self) -> dict[str, Request]:
        """By their tags."""
        recipe, config = self._family.recipe, self._family.recipe.listening
        pairs = sample_of(self._cv, max(config.utterances, len(config.sentences)))
        recorded = [request_for(self._cv, *pair, recipe.synthesis) for pair in pairs]
        names = [self._cv.utterance(row).utt for row, _ in pairs[: config.utterances]]
        return {f"listen_{name}": request for name, request in zip(names, recorded, strict=False)} | {
            f"listen_sentence_{n + 1}": replace(recorded[n % len(recorded)], text=text, recording=None)
            for n, text in enumerate(config.sentences)
        }

    def _log(self, executor: Executor, tag: str, script: Script, speech: Speech) -> None:
        from ..core.pictures import mel_picture  # matplotlib is slow to import.

        family, logger, step = self._family, executor.logger, executor.step
        request, rate = self._requests[tag], family.sample_rate
        heard = {"synthesised": torch.from_numpy(speech.samples)}
        if tag not in self._introduced:
            logger.log_text(tag, request.text, step)
            heard |= {"recording": request.recording.samples(rate)} if request.recording else {}
        pictures = script.pictures()
        for name, samples in heard.items():
            if len(samples) <= AT_ONCE_SECONDS * rate:
                samples = torch.zeros(round(SILENCE_SECONDS * rate))
            logger.log_audio(f"{tag}/{name}", samples, rate, step)
            shown = "mel" if name == "synthesised" else f"{name}_mel"
            pictures[shown] = mel_picture(mel_of(family, samples), family.recipe.mel)
        for name, picture in pictures.items():
            logger.log_image(f"{tag}/{name}", picture, step)
        self._introduced.add(tag)


def show_speech(board: Logger | None, tag: str, clips: KeptClips, examples: Examples, step: int) -> None:
    """Give `board` the first clips that were measured, each under `tag` with its id in place of `{}`.

    All ranks must call this, and only rank 0 needs a `board`.
    """
    spoken = sorted(utt for utt, example in examples.items() if "prompt" in example)
    for utt, clip in clips.gathered(spoken[:SHOWN]).items():
        if board is not None:
            heard = f"\nheard: {examples[utt]['heard']}" if "heard" in examples[utt] else ""
            board.log_audio(tag.format(utt), clip.padded.clamp(-1, 1).numpy(), clip.sample_rate, step)
            board.log_text(tag.format(utt), f"text:  {clip.text}{heard}", step)


def whole_model(
    family: Family, executor: Executor, wanted: bool, copy: nn.Module | None = None
) -> nn.Module | None:
    """Return the model, in a form that needs no other rank, where it is `wanted`. All ranks take part.

    Under FSDP that is a copy, which stays on the CPU unless the GPU has room to spare. An earlier `copy`
    is used again.
    """
    weights = _gathered_weights(executor.model, wanted)
    if not wanted:
        return None
    return executor.model if weights is None else _copy_with(weights, family, executor, copy)


def _gathered_weights(model: nn.Module, wanted: bool) -> dict[str, torch.Tensor] | None:
    """Gather a sharded model's weights on the CPU of the ranks that want them. All ranks must call this.

    The result is None for a model that is not sharded.
    """
    if not any(map(is_sharded, model.parameters())):
        return None
    weights = {}
    for name, value in model.state_dict().items():
        if name.startswith("reference.") and unshipped(model, [name]):
            continue
        whole = value.full_tensor() if is_sharded(value) else value
        if wanted:
            weights[name] = whole.cpu()
    return weights


def _copy_with(
    weights: dict[str, torch.Tensor], family: Family, executor: Executor, copy: nn.Module | None = None
) -> nn.Module:
    """Load gathered weights into `copy`, or else into a new model that goes to the GPU if there is room."""
    is_new, device = copy is None, executor.device
    copy = build_model(family).eval() if copy is None else copy
    if supports(executor.model, ConvertsWeights):
        weights = dict(executor.model.plain_weights(weights))
    copy.load_state_dict({key: weights[key] for key in copy.state_dict()})
    if not is_new:
        return copy
    size = sum(parameter.nbytes for parameter in copy.parameters())
    return copy.to(device if device.type == "cuda" and 2 * size < torch.cuda.mem_get_info(device)[0] else CPU)
