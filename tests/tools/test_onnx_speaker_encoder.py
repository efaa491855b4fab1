"""`speaker_encoder.weights` as an ONNX file, such as CosyVoice's campplus.onnx."""

import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from torchaudio.compliance import kaldi

import lockstep
from benchmarks.small_cosyvoice import write_onnx_files
from lockstep.frontend.errors import DataError
from lockstep.frontend.speaker.encoder import SpeakerEncoder
from lockstep.tools import export
from tests.tools import runs


@pytest.fixture
def pretrained(tmp_path):
    (folder := tmp_path / "pretrained").mkdir()
    write_onnx_files(folder, 2)
    (folder / "llm.pt").touch()
    return folder


def test_each_clip_of_a_batch_gets_what_the_file_gives_for_it_alone(pretrained):
    wavs, lengths = torch.randn(2, 16000, generator=torch.Generator().manual_seed(0)) / 9, [16000, 9000]
    session = onnxruntime.InferenceSession(pretrained / "campplus.onnx")
    for wav, length, vector in zip(
        wavs, lengths, SpeakerEncoder.load(pretrained).embed(wavs, lengths), strict=True
    ):
        fbank = kaldi.fbank(wav[None, :length], num_mel_bins=80, dither=0)
        ((expected,),) = session.run(None, {"fbank": (fbank - fbank.mean(0))[None].numpy()})
        np.testing.assert_allclose(vector, expected / np.linalg.norm(expected), atol=1e-5)
    with pytest.raises(DataError, match="Check that it is the right file"):
        SpeakerEncoder.load(pretrained / "speech_tokenizer_v2.onnx")


def test_a_model_trains_with_it_and_its_export_takes_it_along(speech_run, pretrained, tmp_path):
    weights = f"speaker_encoder.weights={pretrained / 'campplus.onnx'}"
    runs.fit(speech_run.words, tmp_path / "run", weights, "train_conf.max_steps=1")
    export.main(["--checkpoint", str(tmp_path / "run/best.pt"), "--out", str(tmp_path / "out")])
    before = lockstep.Voice.load(tmp_path / "run/best.pt").speak("good", prompt=speech_run.prompt)
    shutil.rmtree(pretrained)
    after = lockstep.Voice.load(tmp_path / "out").speak("good", prompt=speech_run.prompt)
    np.testing.assert_array_equal(before.samples, after.samples)
