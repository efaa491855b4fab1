"""This module takes rows through the three networks: in groups where that is exact, and else one by one."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.device_errors import is_device_error
from lockstep.executor.forward import tf32
from lockstep.length_groups import length_groups, map_groups
from lockstep.products import fast_products

from ..inference import Row, sound_alone, speaking, write_alone
from ..parts import CAUSAL_FLOWS, QWEN_LLMS
from . import flow, llm, vocoder

log = logging.getLogger("lockstep.tools")

#: Less speech than this is none, and is too short for the vocoders' windows.
LEAST_SECONDS = 0.2
#: The classes that a stage knows, and a function that raises unless the checkout's code gives our results.
_STAGES = {
    "llm": (QWEN_LLMS, llm.check),
    "flow": (CAUSAL_FLOWS, flow.check),
    "vocoder": (("HiFTGenerator", "CausalHiFTGenerator"), vocoder.check),
}
#: A group's most positions or frames, and a row's most padding. A CPU gains little from batches that
#: outgrow its cache, and pays for padding in full.
_CPU_LIMITS = {"llm": (math.inf, 100), "flow": (2400, 32), "vocoder": (300, 8)}
_GPU_LIMITS = {"llm": (math.inf, math.inf), "flow": (16_000, math.inf), "vocoder": (6000, math.inf)}


class Synthesis:
    """A Synthesis compares each batched stage with the checkout's own code, before it first relies on it."""

    def __init__(self) -> None:
        self._agrees: dict[str, bool] = {}

    def write(self, model: Any, rows: Sequence[Row]) -> None:
        """Give each row the tokens that the llm of one of CosyVoice's `model`s says."""
        device = model.device
        with speaking(device), fast_products(model.llm), torch.inference_mode():
            if not self._takes_batches("llm", model.llm, device):
                for row in rows:
                    write_alone(model, row)
                return
            starts = [llm.start_of(model, row) for row in rows]
            for group in _groups("llm", [len(each.prefix) for each in starts], device):
                llm.write(model, [starts[number] for number in group])

    def sounds(self, model: Any, rows: Sequence[Row]) -> list[Tensor]:
        """Return the (N,) samples of each row's tokens, on the CPU. Too few tokens give none."""
        least = LEAST_SECONDS * model.flow.input_frame_rate
        heard = [number for number, row in enumerate(rows) if len(row.tokens) / max(row.speed, 1) >= least]
        with speaking(model.device), fast_products(model.flow):
            sounds = dict(zip(heard, self._sounds(model, [rows[number] for number in heard]), strict=True))
        return [sounds.get(number, torch.zeros(0)) for number in range(len(rows))]

    def _sounds(self, model: Any, rows: Sequence[Row]) -> list[Tensor]:
        network, device = model.flow, model.device
        if len(rows) < 2 or not self._takes_batches("flow", network, device):
            return [sound_alone(model, row) for row in rows]
        groups = _groups("flow", [flow.frames_of(network, row) for row in rows], device)
        mels = map_groups(partial(flow.mels, network, device), rows, groups)
        mels = [_at_speed(mel, row.speed) for mel, row in zip(mels, rows, strict=True)]
        return self.vocoded(model.hift, mels, [row.generator for row in rows], device)

    def vocoded(
        self, hift: Any, mels: Sequence[Tensor], generators: Sequence[torch.Generator], device: torch.device
    ) -> list[Tensor]:
        """Return the (N,) samples of each mel (bins, T), on the CPU."""
        groups = _groups("vocoder", [mel.shape[1] for mel in mels], device)
        with speaking(device):
            if len(groups) < len(mels) and not self._takes_batches("vocoder", hift, device):
                groups = [[number] for number in range(len(mels))]
            found = map_groups(partial(vocoder.samples, hift), [*map(vocoder.Mel, mels, generators)], groups)
            return [each.to("cpu", copy=True) for each in found]

    def _takes_batches(self, stage: str, network: object, device: torch.device) -> bool:
        kind, (known, check) = type(network), _STAGES[stage]
        if kind.__name__ not in known or not kind.__module__.startswith("cosyvoice."):
            return False
        if stage not in self._agrees:
            try:
                with tf32(device, False):
                    check(network, device)
                self._agrees[stage] = True
            except Exception as error:  # Other code than the known fails in many ways.
                if is_device_error(error):
                    raise
                self._agrees[stage] = False
                log.info(
                    "This %s takes one request at a time, which is slower. It is not the one that "
                    "Lockstep's batches were written for (%s: %.200s).",
                    *(kind.__name__, type(error).__name__, error),
                )
        return self._agrees[stage]


def _groups(stage: str, lengths: Sequence[int], device: torch.device) -> list[list[int]]:
    return length_groups(lengths, *(_CPU_LIMITS if device.type == "cpu" else _GPU_LIMITS)[stage])


def _at_speed(mel: Tensor, speed: float) -> Tensor:
    return mel if speed == 1 else F.interpolate(mel[None], int(mel.shape[1] / speed), mode="linear")[0]
