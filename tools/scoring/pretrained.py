"""This module loads the metric models of transformers, and runs them so that padding changes nothing."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lockstep.device_errors import is_device_error
from lockstep.executor.seeding import kept_random_state
from lockstep.frontend.codecs import without_bars
from lockstep.length_groups import length_groups
from lockstep.loaded_models import loaded_once
from lockstep.products import fast_products

from ..core.errors import UsageError

log = logging.getLogger("lockstep.tools")

#: Published files may lack these weights, which are fixed or serve only training.
_NOT_NEEDED = re.compile(r"masked_spec_embed|embed_positions|^objective\.")
#: These hide padding from their transformer. Others, such as conformers, convolve over it.
_MASKING = ("hubert", "unispeech", "unispeech-sat", "wav2vec2", "wavlm")
_CPU_SECONDS, _GPU_SECONDS = 48, 300  # of padded audio in a batch
_LONGEST_SECONDS = 30


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers, which warns of a model's own settings."""
    from transformers.utils import logging as their_log

    before = their_log.get_verbosity()
    their_log.set_verbosity_error()
    try:
        with without_bars():
            yield
    finally:
        their_log.set_verbosity(before)


@contextmanager
def loading(what: str, way_out: str) -> Iterator[None]:
    """Turn any failure to load `what` into one message."""
    try:
        import transformers  # noqa: F401
    except ImportError:
        raise UsageError(f"To load {what}: pip install transformers") from None
    try:
        with quiet():
            yield
    except Exception as error:  # The hub and the library fail in many ways.
        if is_device_error(error):
            raise
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"Cannot load {what}: {reason}\n{way_out}") from error


def load_whole(auto_class: Any, name: str) -> Any:
    """Load a model in fp32. transformers would fill in a missing head with random numbers."""
    return loaded_once(lambda: (auto_class, name), lambda: _load_whole(auto_class, name))


def _load_whole(auto_class: Any, name: str) -> Any:
    log.info("Loading %s.", name)
    model, info = auto_class.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    if missing := sorted(key for key in info["missing_keys"] if not _NOT_NEEDED.search(key)):
        raise ValueError(f"it has no weights for {missing[0]}, so it was not trained for this task")
    return model.to(torch.float32).eval()


@contextmanager
def inferring(model: nn.Module) -> Iterator[None]:
    """Run `model` in fp32. Random generators stay as they are, though LayerDrop draws in eval mode too."""
    device = next(model.parameters()).device
    with (
        torch.inference_mode(),
        torch.autocast(device.type, enabled=False),
        kept_random_state(device),
        fast_products(model),
        quiet() if "transformers" in sys.modules else nullcontext(),  # DistillMOS does without it.
    ):
        yield


def pieces_of(wav: Tensor, rate: int) -> list[Tensor]:
    """Cut (N,) samples at their quietest moments, into pieces of at most 30 s."""
    pieces, frame, longest = [], rate // 10, _LONGEST_SECONDS * rate
    while len(wav) > longest:
        first, last = longest // 2, min(longest, len(wav) - 2 * rate)
        quietest = int(wav[first:last].unfold(0, frame, frame).square().sum(1).argmin())
        piece, wav = wav.tensor_split([first + quietest * frame + frame // 2])
        pieces.append(piece)
    return [*pieces, wav]


class Batcher:
    """A Batcher runs a model on clips, each with the result that it has alone, but for rounding.

    Only wav2vec2 and its close relatives can take clips of unequal lengths together.
    """

    def __init__(self, name: str, model: Any) -> None:
        from transformers import AutoFeatureExtractor

        self._model, settings = model, model.config.to_dict()
        self._extractor = AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        self.sample_rate: int = self._extractor.sampling_rate
        is_leaky = settings.get("add_adapter") or settings.get("conv_pos_batch_norm")
        self._pads = model.config.model_type in _MASKING and not is_leaky

    def groups(self, wavs: Sequence[Tensor]) -> list[list[int]]:
        seconds = _CPU_SECONDS if self._model.device.type == "cpu" else _GPU_SECONDS
        return length_groups([len(wav) for wav in wavs], self._pads * seconds * self.sample_rate)

    def inputs(self, wav: Tensor) -> Any:
        """Return the model's keyword arguments for (N,) samples alone."""
        inputs = self._extractor(wav.numpy(), sampling_rate=self.sample_rate, return_tensors="pt")
        return inputs.to(self._model.device)

    def forward(self, wavs: Sequence[Tensor]) -> tuple[Any, list[int]]:
        """Return the model's output for one of the `groups`, and each clip's frames of padding."""
        if len(wavs) == 1:
            return self._model(**self.inputs(wavs[0])), [0]
        # Each clip goes through the first convolutions alone, since their group norm would see the padding.
        convolutions = self._model.base_model.feature_extractor
        frames = [convolutions(self.inputs(wav).input_values)[0].T for wav in wavs]
        lengths = torch.tensor([len(wav) for wav in wavs], device=self._model.device)
        mask = (torch.arange(max(map(len, wavs)), device=lengths.device) < lengths[:, None]).long()
        vars(convolutions)["forward"] = lambda _: pad_sequence(frames, batch_first=True).mT
        try:
            output = self._model(mask.float(), attention_mask=mask)
        finally:
            del vars(convolutions)["forward"]
        return output, [max(map(len, frames)) - len(each) for each in frames]
