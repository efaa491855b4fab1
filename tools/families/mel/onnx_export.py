"""This module writes a model and its vocoder as ONNX graphs, and checks them against torch."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep.models import GriffinLim
from lockstep.models.tts.graphs import EncoderGraph
from lockstep.models.vocoders.graphs import VocoderGraph
from lockstep.models.vocoders.vocos import Vocos
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.exported import GRAPHS
from lockstep.tools.core.speech import Request

from .family import MelFamily
from .onnx_voice import OnnxVoice

log = logging.getLogger("lockstep.tools")

CHECKED_LENGTHS = (3, 30, 120)  # tokens
TOLERANCE = 1e-3  # of the log-mel
#: Of the speech's mel magnitudes, as a share of their norm. Griffin-Lim's search makes much of rounding.
SOUND_TOLERANCE = {Vocos: 0.01, GriffinLim: 0.25}
_LENGTHS = {
    "ids": "tokens",
    "durations": "tokens",
    "hidden": "tokens",
    "means": "tokens",
    "x": "frames",
    "mel": "frames",
}


def require_onnx() -> None:
    try:
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    except ImportError:
        raise UsageError("--onnx needs: pip install onnx onnxruntime onnxscript") from None


@torch.no_grad()
def write_graphs(folder: Path, model: Any, family: MelFamily) -> None:
    """The model and the vocoder are on the CPU."""
    voice = model.embedding_mean.clone() if family.takes_embedding else torch.zeros(3, dtype=torch.long)
    inputs = {"ids": torch.full((7,), 2), "voice": voice, "speed": torch.tensor(1.0)}
    encoder, names = EncoderGraph(model), ["durations", "hidden", "means", "style"]
    _write(folder / GRAPHS["encoder"], encoder, inputs, names)

    x = torch.zeros(21, len(model.mel_mean))
    inputs = {"x": x, **dict(zip(names, encoder(**inputs), strict=True)), "durations": torch.full((7,), 3)}
    decoder, more, outputs = family.decoder_graph(model)
    _write(folder / GRAPHS["decoder"], decoder, inputs | more, outputs)
    assert isinstance(family.vocoder, Vocos | GriffinLim)
    _write(folder / GRAPHS["vocoder"], VocoderGraph(family.vocoder), {"mel": x}, ["samples"])


def _write(path: Path, graph: nn.Module, inputs: dict[str, Tensor], outputs: list[str]) -> None:
    log.info("Tracing %s.", path.name)
    shapes = {name: {0: _LENGTHS[name]} if name in _LENGTHS else None for name in inputs}
    with _quiet():
        program = torch.onnx.export(
            graph.eval(),
            kwargs=inputs,
            dynamic_shapes=shapes,
            output_names=outputs,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.graph.metadata_props.clear()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with the paths of this machine.
    program.save(path)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own insides, and of packages that no graph here needs."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


@torch.no_grad()
def check_graphs(folder: Path, model: Any, family: MelFamily) -> None:
    """Speak random tokens of several lengths both ways, from the same noise, and compare mels and speech."""
    runtime, settings = OnnxVoice(folder), family.recipe.synthesis
    request = Request("", settings, speaker=next(iter(family.speakers), None))
    nameless = family.takes_embedding and request.speaker is None
    voice = {"embedding": model.embedding_mean} if nameless else family.voice_of(request)
    given = voice["embedding"].numpy() if family.takes_embedding else np.array([*voice.values()])

    def noise(shape: tuple[int, int]) -> np.ndarray:
        return torch.randn(shape, generator=torch.Generator().manual_seed(settings.seed)).numpy()

    limits = {"mel": TOLERANCE, "speech": SOUND_TOLERANCE[type(family.vocoder)]}
    worst = dict.fromkeys(limits, 0.0)
    for length in CHECKED_LENGTHS:
        ids = np.random.default_rng(length).integers(2, len(family.data.vocabulary), length)
        expected = family.mel(model, request.piece(0, "", (ids.tolist(), voice)))
        mel = runtime.mel_of_ids(ids, given, noise)
        found = {"mel": float(abs(mel - expected.numpy()).max()) if mel.shape == expected.shape else np.inf}
        found["speech"] = _distance(runtime.vocode(mel), family.vocode([expected])[0], family)
        for name, difference in found.items():
            if not difference <= limits[name]:
                raise UsageError(
                    f"For {length} tokens the ONNX graphs' {name} is {difference:.2g} from torch's, above "
                    f"{limits[name]:g}. Nothing was written. Export without --onnx, or another checkpoint."
                )
            worst[name] = max(worst[name], difference)
    log.info("The graphs give torch's mel to %(mel).1e, and its speech to %(speech).1e.", worst)


def _distance(samples: np.ndarray, expected: Tensor, family: MelFamily) -> float:
    if samples.shape != expected.shape:
        return np.inf
    own, theirs = (family.spectrogram(wav).exp() for wav in (torch.from_numpy(samples), expected))
    return float((own - theirs).norm() / theirs.norm())
