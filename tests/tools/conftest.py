import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests import s3
from tests.tools import runs


@dataclass
class SpeechRun:
    folder: Path
    cv: Path
    words: list  # What it was trained with, but for --model_dir.
    prompt: Path = runs.CORPUS / "audio" / "alto_good_4.flac"

    def copy(self, target):
        return shutil.copytree(self.folder, target, ignore=shutil.ignore_patterns("tensorboard", "state"))


@pytest.fixture(scope="session")
def speech_run(tmp_path_factory):
    """A tiny flow model after 4 epochs, with step checkpoints and EMA. Copy its folder before changing it."""
    root = tmp_path_factory.mktemp("speech_run")
    train, cv = runs.kaldi_subset(root / "train", 11), runs.kaldi_subset(root / "cv", 19, 2)
    words = ["--config", "demo", "--device=cpu", "--train_data", str(train), "--cv_data", str(cv)]
    words += [*runs.TINY_ACOUSTIC, "data.max_frames=200", "synthesis.steps=2", "listening.utterances=0"]
    settings = "max_epoch=4 save_per_epoch=1 save_per_step=7 ema_decay=0.9 scheduler_conf.warmup_steps=2"
    words += [f"train_conf.{setting}" for setting in settings.split()]
    runs.fit(words, root / "run")
    return SpeechRun(root / "run", cv, words)


@pytest.fixture(scope="session")
def vocoder_run(tmp_path_factory):
    """A tiny vocoder for the mels of `speech_run`."""
    root = tmp_path_factory.mktemp("vocoder_run")
    train, cv = runs.kaldi_subset(root / "train", 11), runs.kaldi_subset(root / "cv", 60, 3)
    words = ["--config", "vocos", "--device=cpu", "--train_data", str(train), "--cv_data", str(cv)]
    words += ["model={width: 16, hidden: 16, layers: 1, periods: [2], spectrum_channels: 2}", "mel.preset=8k"]
    words += ["dataset.crop_frames=8", "data.max_frames=32", "listening.utterances=1"]
    words += [f"train_conf.{s}" for s in ("max_steps=6", "save_per_step=3", "scheduler_conf.warmup_steps=1")]
    runs.fit(words, root / "run")
    return SpeechRun(root / "run", cv, words)


@pytest.fixture(scope="session")
def regression_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("regression_run")
    words = [*runs.arguments("mel_regression", root), "train_conf.max_epoch=2"]
    runs.fit(words, root / "run")
    return SpeechRun(root / "run", root / "cv", words)


@pytest.fixture(scope="session", autouse=True)
def started_server(request, tmp_path_factory):
    """One S3 server for all files, if a test needs it. It warms up while other tests run."""
    if shutil.which("weed") and any("server" in item.fixturenames for item in request.session.items):
        with s3.starting(tmp_path_factory.mktemp("s3")) as started:
            yield started
    else:
        yield None


@pytest.fixture(scope="module")
def server(started_server):
    if started_server is None:
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    with s3.connected(*started_server) as process:
        yield process


@pytest.fixture
def address(server, tmp_path):
    with s3.machine(tmp_path / "own disk"):
        yield f"s3://bucket/{tmp_path.name}/run"
