"""This is CosyVoice's own inference, which takes one request at a time."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from lockstep.device_errors import is_device_error
from lockstep.executor.seeding import kept_random_state, seed_all
from lockstep.models.errors import ModelError

from .config import quiet
from .workarounds import hiding_gpus, with_whole_mask, wrapping_steps

NO_TOKENS = torch.zeros(1, 0, dtype=torch.int32)

#: What CosyVoice's frontend makes for its `tts`.
Inputs = dict[str, Any]


@dataclass
class Row:
    """A Row is one request on its way through the three networks."""

    inputs: Inputs
    #: It stands for the device's global generator, from which CosyVoice's networks draw one after the other.
    generator: torch.Generator
    speed: float = 1.0
    #: The speech tokens, and whether the llm has ended them by itself.
    tokens: list[int] = field(default_factory=list)
    ended: bool = True


@contextmanager
def speaking(device: torch.device) -> Iterator[None]:
    """Run CosyVoice's inference within this. Its failures become a `ModelError`."""
    try:
        with quiet(), hiding_gpus(), torch.autocast(device.type, enabled=False), torch.no_grad():
            yield
    except (AssertionError, RuntimeError) as error:  # Such as sampling from weights that have diverged.
        if is_device_error(error):
            raise
        raise ModelError(f"CosyVoice fails to speak ({type(error).__name__}: {error})") from error


def generator_of(seed: int, device: torch.device) -> torch.Generator:
    """Return a generator in the state that the device's global one has after `torch.manual_seed(seed)`."""
    return torch.Generator(device).manual_seed(seed)


@contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Let the global generator of a device take its numbers from `generator`. The others get its seed."""
    device, seed = generator.device, generator.initial_seed()
    with kept_random_state(device):
        seed_all(device, seed)
        default = torch.default_generator.manual_seed(seed)
        default = torch.cuda.default_generators[device.index] if device.type == "cuda" else default
        default.set_state(generator.get_state())
        yield
        generator.set_state(default.get_state())


def write_alone(model: Any, row: Row) -> None:
    """Give a row the tokens that the llm of one of CosyVoice's `model`s says."""
    with speaking(model.device), wrapping_steps(model.llm, with_whole_mask), drawing_from(row.generator):
        row.tokens, row.ended = speech_tokens(model, row.inputs)


def speech_tokens(model: Any, inputs: Inputs) -> tuple[list[int], bool]:
    """Return what the llm says by CosyVoice's unmended code, and whether it has ended by itself."""
    llm, written = model.llm, 0

    def counting(**arguments: object) -> Iterator[int]:
        nonlocal written
        for token in llm.inference(**arguments):
            written += 1
            yield token

    tokens = _llm_job(model, inputs, counting)
    ratio = inspect.signature(llm.inference).parameters["max_token_text_ratio"].default
    return tokens, written < int(ratio * inputs["text"].shape[1])


def kept_tokens(model: Any, inputs: Inputs, written: list[int]) -> list[int]:
    """Return what the flow gets if the llm has `written` these tokens. Version 3 shortens their silences."""
    return _llm_job(model, inputs, lambda **_: written)


def _llm_job(model: Any, inputs: Inputs, inference: object) -> list[int]:
    """`tts` would run this in a thread, where an error is lost."""
    prompt = (inputs.get(key, NO_TOKENS) for key in ("prompt_text", "llm_prompt_speech_token"))
    model.tts_speech_token_dict[""] = []
    with patch.object(model, "llm", SimpleNamespace(inference=inference)):
        model.llm_job(inputs["text"], *prompt, inputs.get("llm_embedding", torch.zeros(0, 192)), "")
    return model.tts_speech_token_dict.pop("")


def sound_alone(model: Any, row: Row) -> Tensor:
    """Return the (N,) samples that the flow and the vocoder make of a row's tokens."""
    inputs = row.inputs | {"source_speech_token": torch.tensor([row.tokens])}
    with drawing_from(row.generator):
        return torch.cat([each["tts_speech"] for each in model.tts(**inputs, speed=row.speed)], 1)[0]
