"""A full or failing GPU is never scored as silence, and never blamed on a file or on Triton."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lockstep.executor import ExecutorError
from lockstep.frontend.codecs import PublishedCodec
from lockstep.frontend.speaker import onnx_network
from lockstep.models import ModelError
from lockstep.models.tts import search
from lockstep.models.vocoders.vocos import Vocos
from lockstep.tools import cli, synthesize
from lockstep.tools.families.cosyvoice import inference
from lockstep.tools.families.mel.family import MelFamily
from tests.executor.test_full_gpu import CUBLAS, ILLEGAL_ACCESS, ONNX, OUT_OF_MEMORY
from tests.tools.test_score import scored
from tests.tools.test_synthesize import speak


def raising(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


@pytest.mark.parametrize("message", [*OUT_OF_MEMORY, ILLEGAL_ACCESS])
def test_cosyvoice_does_not_take_it_for_weights_that_cannot_speak(message):
    with pytest.raises(RuntimeError), inference.speaking(torch.device("cpu")):
        raise RuntimeError(message)
    with pytest.raises(ModelError), inference.speaking(torch.device("cpu")):
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")


def test_it_is_not_scored_as_silence_when_a_family_wraps_it(speech_run, tmp_path, monkeypatch):
    def fail(*_):
        raise ModelError("The model fails to speak.") from RuntimeError(CUBLAS)

    monkeypatch.setattr(MelFamily, "speak_many", fail)
    with pytest.raises(ModelError, match="fails to speak"):
        scored(tmp_path, speech_run.folder / "best.pt", speech_run.cv, "--measures", "mcd", "--max_utts", 2)
    assert not (tmp_path / "scores.json").exists()


def printed_by(tool, argv, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.NullHandler()])  # Or `run` would add its own.
    with pytest.raises(SystemExit, match="1"):
        cli.run(tool, argv)
    return capsys.readouterr().err


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("message", OUT_OF_MEMORY)
def test_a_command_ends_with_one_message(speech_run, tmp_path, capsys, monkeypatch, message, wrapped):
    def fail(*_):
        if wrapped:
            raise ModelError("The model fails to speak.") from RuntimeError(message)
        raise RuntimeError(message)

    monkeypatch.setattr(MelFamily, "speak_many", fail)
    argv = [f"--checkpoint={speech_run.folder}", f"--prompt={speech_run.prompt}", "--device=cpu"]
    argv += ["--text=good", f"--out={tmp_path / 'a.wav'}"]
    advice, cause = printed_by(synthesize.main, argv, capsys, monkeypatch).splitlines()[-2:]
    assert advice.startswith("error: Out of memory.") and "--device cpu" in advice
    assert cause == message.splitlines()[0] and not (tmp_path / "a.wav").exists()


def test_other_faults_keep_their_traceback_and_training_its_own_advice(capsys, monkeypatch):
    def train(_):
        raise ExecutorError("Lower data.max_frames.") from RuntimeError(CUBLAS)

    assert printed_by(raising(ILLEGAL_ACCESS), [], capsys, monkeypatch).startswith("Traceback")
    assert printed_by(train, [], capsys, monkeypatch) == "error: Lower data.max_frames.\n"


def test_a_vocoder_is_not_called_damaged(speech_run, vocoder_run, tmp_path, monkeypatch):
    monkeypatch.setattr(Vocos, "to", raising("CUDA error: out of memory"))
    with pytest.raises(RuntimeError, match="out of memory"):
        speak(speech_run, tmp_path / "a.wav", f"synthesis.vocoder={vocoder_run.folder / 'best.pt'}")


def test_a_codec_is_not_called_damaged():
    codec = SimpleNamespace(_load=raising("CUDA error: out of memory"), _unusable=ValueError)
    with pytest.raises(RuntimeError, match="out of memory"):
        PublishedCodec.network.func(codec)


def test_an_onnx_file_is_not_called_damaged(tmp_path, monkeypatch):
    runtime = pytest.importorskip("onnxruntime")
    (path := tmp_path / "identity.onnx").write_bytes(onnx_network._PROBE)
    model = onnx_network.OnnxModel(path)
    monkeypatch.setattr(runtime.InferenceSession, "run", raising(ONNX))
    with pytest.raises(RuntimeError, match="Failed to allocate"):
        model(np.ones(1, np.float32))
    monkeypatch.setattr(runtime, "InferenceSession", raising(ONNX))
    with pytest.raises(RuntimeError, match="Failed to allocate"):
        onnx_network.OnnxModel(path)


def test_triton_is_not_given_up(monkeypatch):
    kernel = pytest.importorskip("lockstep.models.tts.search_kernel")
    monkeypatch.setattr(search, "_triton_runs_on", lambda device: True)
    monkeypatch.setattr(search, "_without_kernel", set())
    monkeypatch.setattr(kernel, "best_starts_triton", raising("Triton Error [CUDA]: out of memory"))
    with pytest.raises(RuntimeError, match="out of memory"):
        search._best_starts_by_kernel(torch.zeros(1, 2, 3), torch.tensor([2]), torch.tensor([3]))
    assert not search._without_kernel
