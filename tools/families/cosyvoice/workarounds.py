"""These work around the faults of CosyVoice's own inference. Each holds only within its `with` block."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from lockstep.frontend.errors import DataError
from lockstep.frontend.speaker.onnx_network import open_session
from lockstep.tools.core.errors import SetupError

from .config import quiet
from .extraction import RATE, resampler
from .imports import Deferred, in_place_of

#: A recording's (N,) samples and their rate.
Audio = tuple[Tensor, int]
#: An llm's `forward_one_step`: from new inputs (1, T, D), a mask and a cache to states and the next cache.
Step = Callable[..., tuple[Tensor, Any]]

_CACHED_STEP = "forward_one_step"


@contextmanager
def reading_audio(frontend: ModuleType, sample_rate: int) -> Iterator[None]:
    """Let CosyVoice's `frontend` module take an `Audio` in place of a path, so that it needs no torchcodec.

    The module asks for 24 kHz for every prompt's mel. It gets the model's `sample_rate`, which is 22,050 Hz
    in version 1.
    """

    @lru_cache(maxsize=2)  # The speech tokens and the speaker's embedding each ask for 16 kHz.
    def load_wav(audio: Audio, rate: int, *_: Any) -> Tensor:
        return resampler(audio[1], RATE if rate == RATE else sample_rate)(audio[0][None])

    with patch.object(frontend, "load_wav", load_wav), quiet(), torch.no_grad():
        yield


@contextmanager
def building_frontend(frontend: ModuleType, device: torch.device, lazily: bool = False) -> Iterator[None]:
    """Have CosyVoice's `frontend` module open its ONNX files on `device`, in the way that training does.

    `lazily` opens each when it is first run. Its tools to normalise text, which Lockstep never calls, are
    left out: they take seconds to load.
    """

    def opened(path: str) -> Any:
        try:
            return open_session(Path(path), device)
        except DataError as error:
            raise SetupError(str(error)) from None

    def session(path: str, **_: Any) -> Any:
        return Deferred(partial(opened, path)) if lazily else opened(path)

    with (
        patch.object(frontend, "onnxruntime", _changed(frontend.onnxruntime, InferenceSession=session)),
        patch.object(frontend, "inflect", SimpleNamespace(engine=lambda: None), create=True),
        in_place_of({"ttsfrd": None, "wetext": None}),
    ):
        yield


@contextmanager
def skipping_linear_weights() -> Iterator[None]:
    """Leave linear layers without random weights, for networks whose weights are all loaded afterwards.

    That ends when the flow sets the seed 0, since version 3's vocoder draws its fixed noise from where all
    later draws have left off. Other threads are not affected.
    """
    reset, thread = nn.Linear.reset_parameters, threading.get_ident()

    def reset_parameters(layer: nn.Linear) -> None:
        if torch.initial_seed() == 0 or threading.get_ident() != thread:
            reset(layer)

    with patch.object(nn.Linear, "reset_parameters", reset_parameters):
        yield


@contextmanager
def hiding_gpus() -> Iterator[None]:
    """Keep the imported modules of `cosyvoice.cli` from taking the first GPU, whatever device was chosen.

    They then build everything on the CPU, and their caller moves it.
    """
    cpu_only = _changed(torch, cuda=_changed(torch.cuda, is_available=lambda: False))
    modules = (sys.modules.get(f"cosyvoice.cli.{name}") for name in ("cosyvoice", "frontend", "model"))
    with ExitStack() as stack:
        for module in modules:
            if module is not None and "torch" in vars(module):
                stack.enter_context(patch.object(module, "torch", cpu_only))
        yield


def cached_steps(llm: nn.Module) -> list[tuple[nn.Module, Step]]:
    """Return the modules of an llm that have a cached step, each with its step. Version 1 has none."""
    return [(each, step) for each in llm.modules() if (step := getattr(each, _CACHED_STEP, None))]


@contextmanager
def wrapping_steps(llm: nn.Module, wrap: Callable[[Step], Step]) -> Iterator[None]:
    """Replace each cached step of an llm by `wrap` of it."""
    with ExitStack() as stack:
        for module, step in cached_steps(llm):
            stack.enter_context(patch.object(module, _CACHED_STEP, wrap(step)))
        yield


def with_whole_mask(step: Step) -> Step:
    """Give a cached step a mask over the cached positions too.

    CosyVoice's mask covers only the new ones. transformers 4.51 ignores such a mask, but later versions take
    it for that of the first positions, and hide the rest. The llm then speaks gibberish. With this
    mask, it has given the same speech under 4.51.3, 4.57.6 and 5.27.1.
    """
    length = 0

    def masked(xs: Tensor, masks: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        nonlocal length
        cached = 0 if cache is None else length
        length = cached + xs.shape[1]
        return step(xs, masks=masks.new_ones(1, xs.shape[1], length).tril(cached), cache=cache)

    return masked


def _changed(module: ModuleType, **members: Any) -> SimpleNamespace:
    return SimpleNamespace(**vars(module) | members)
