"""Waveform to embedding on one thread: our CAM++ against Kaldi's fbank and ONNX Runtime, clip by clip."""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.speaker.encoder import SpeakerEncoder

from .plain_campplus import PlainCAMPlusPlus, kaldi_fbank
from .team import compare, in_turns

CLIPS = 15


def _onnx_session(weights: Path, path: Path) -> Any:
    import onnxruntime

    network = PlainCAMPlusPlus(torch.load(weights, map_location="cpu", weights_only=True)).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names: dict[str, Any] = {"input_names": ["fbank"], "dynamic_axes": {"fbank": {1: "frames"}}}
        torch.onnx.export(
            network, (torch.randn(1, 300, 80),), str(path), dynamo=False, opset_version=14, **names
        )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def measure(data: Path, weights: Path, scratch: Path, rounds: int) -> dict[str, Any]:
    corpus = Corpus.load(data)
    rows = np.random.default_rng(0).permutation(len(corpus))[: (rounds + 1) * CLIPS]
    # Each round has other clips: a corpus is embedded once, and a length that was seen before is cheaper.
    first, *timed = (
        [corpus.audio(int(row), 16000) for row in part] for part in np.array_split(rows, rounds + 1)
    )
    encoder, session = SpeakerEncoder.load(weights), _onnx_session(weights, scratch / "campplus.onnx")

    def onnx(clip: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"fbank": kaldi_fbank(clip)[None].numpy()})[0])

    embedders: dict[str, Callable[[list[Tensor]], Tensor]] = {
        "campplus": lambda clips: torch.cat([encoder.embed(clip) for clip in clips]),  # As training on a CPU.
        "campplus_batched": lambda clips: encoder.embed(
            pad_sequence(clips, batch_first=True), [len(clip) for clip in clips]
        ),
        "onnx": lambda clips: torch.cat([onnx(clip) for clip in clips]),
    }

    def seconds(embed: Callable[[list[Tensor]], Tensor], sets: Iterator[list[Tensor]]) -> float:
        clips, started = next(sets), time.process_time()
        embed(clips)
        return time.process_time() - started

    *ours, theirs = (embed(first) for embed in embedders.values())
    times = in_turns(
        {name: partial(seconds, embed, iter(timed)) for name, embed in embedders.items()}, rounds
    )
    clips, peer = [clip for part in timed for clip in part], times.pop("onnx")
    facts = {"clips": len(clips), "audio_seconds": sum(map(len, clips)) / 16000}
    facts["lowest_cosine"] = min(torch.cosine_similarity(each, theirs).min().item() for each in ours)
    return {f"{name}_vs_onnxruntime": compare(own, peer) | facts for name, own in times.items()}
