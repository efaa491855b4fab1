"""What was stored and written with commit 4134067 goes on working. Never write tests/stored/release_1 again.

There, that commit ran the recipe of `arguments` twice. SIGTERM ended `stopped` after step 7. `unbroken` holds
the weights of the other run, which early stopping ended after step 14.
"""

import json
import re
import shutil
import sys

import pytest
import soundfile
import torch
from torch.optim.lr_scheduler import ExponentialLR

from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.tools import score, synthesize
from lockstep.tools.core.trained import Trained
from models import GriffinLim
from tests.executor import test_compat, toy
from tests.launch import ROOT, Job, launch
from tests.test_stored_formats import TINY
from tests.tools import runs

RELEASE = ROOT / "tests" / "stored" / "release_1"
SETTINGS = ["max_epoch=9", "ema_decay=0.9", "cv_per_step=2", "save_per_epoch=0", "keep_states=1"]
SETTINGS += ["early_stop_patience=6", "early_stop_min_delta=100"]  # Every CV but the first is a miss.


def arguments(folder):
    return [*runs.arguments("digits", folder), *TINY, *(f"train_conf.{setting}" for setting in SETTINGS)]


@pytest.mark.parametrize("world", [1, 2])
def test_a_run_stopped_in_mid_epoch_ends_as_the_unbroken_one_did(world, tmp_path):
    folder = shutil.copytree(RELEASE / "stopped", tmp_path / "run")
    assert "_step_7: step 7" in launch(runs.fit, world, arguments(tmp_path), folder).log
    assert (toy.status(folder)["state"], toy.status(folder)["step"]) == ("finished", 14)
    expected = sorted((RELEASE / "unbroken").glob("*.pt"))
    assert [path.stem.endswith("_ema") for path in expected] == [False, True]
    for path in expected:
        torch.testing.assert_close(torch.load(folder / path.name), torch.load(path), rtol=1e-4, atol=1e-5)
    assert [step for step, _ in toy.metrics(folder, "CV_EMA/loss")] == [2, 4, 6, 8, 10, 12, 14]


def test_its_checkpoints_score_and_speak(tmp_path, capsys):
    checkpoint = shutil.copytree(RELEASE / "stopped", tmp_path / "run") / "best_ema.pt"
    common = [f"--checkpoint={checkpoint}", "--device=cpu"]
    score.main([*common, f"--cv_data={runs.kaldi_subset(tmp_path / 'cv', 60, 3)}"])
    found = float(capsys.readouterr().out.splitlines()[-1].split()[3])
    assert found == pytest.approx(read_info(checkpoint)["loss_dict"]["loss"], rel=1e-3)
    prompt = min((runs.CORPUS / "audio").iterdir())
    synthesize.main([*common, "--text=hello", f"--prompt={prompt}", f"--out={tmp_path / 'hello.wav'}"])
    samples, rate = soundfile.read(tmp_path / "hello.wav")
    assert len(samples) > 0.05 * rate and 0 < samples.std() < 1


def programs(page):
    section = (RELEASE / "manual.md").read_text().partition(f"## {page}\n")[2].partition("\n## ")[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


def test_its_python_example(tmp_path):
    script = tmp_path / "example.py"
    script.write_text(f"import os\nos.chdir({str(tmp_path)!r})\n" + programs("python-api")[0])
    with Job([sys.executable, script]) as job:
        assert job.wait() == 0, job.log
    first, *_, last = toy.metrics(tmp_path / "exp/example", "CV/loss")
    assert last[1] < first[1] / 2


def test_its_own_model_dataset_and_hook(tmp_path):
    (tmp_path / "models").mkdir()
    for name, text in zip(("mine.yaml", "models/line.py"), programs("own-model"), strict=True):
        (tmp_path / name).write_text(text)
    (tmp_path / "points.json").write_text(json.dumps([[n / 50, 2 * n / 50 + 1] for n in range(50)]))
    words = [f"--config={tmp_path}/mine.yaml", f"--train_data={tmp_path}/points.json", "--device=cpu"]
    assert "epoch 19 is done" in launch(runs.fit, 2, words, tmp_path / "run").log
    assert toy.metrics(tmp_path / "run", "TRAIN/loss")[-1][1] < 0.01


def test_its_speaker_encoder_and_synthesis():
    names = {"weights": "untrained", "device": "cpu", "wav_16k": torch.randn(2, 4000)}
    exec(programs("speaker-encoder")[0], names := names | {"lengths": torch.tensor([4000, 3000])})

    trained = Trained.open(RELEASE / "stopped" / "best.pt", torch.device("cpu"))
    names |= {"model": trained.model(), "text_ids": torch.tensor([3, 4]), "GriffinLim": GriffinLim}
    names |= {"embedding": names["encoder"].embed(names["wav_16k"])[0], "n_fft": 256, "hop_length": 64}
    names |= {"mel_filters": torch.rand(trained.task.recipe.mel.n_mels, 129), "center": True}
    exec(programs("models")[0], names)
    assert names["wav"].isfinite().all() and names["wav"].any()


def test_its_cosyvoice_style_script(tmp_path):
    model, data = test_compat.Model(), test_compat.batches(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    names = {"model": model, "optimizer": optimizer, "scheduler": ExponentialLR(optimizer, 0.9)}
    names |= {"train_loader": data, "cv_loader": data, "writer": None, "group_join": None}
    names |= {"info_dict": {"model_dir": tmp_path, "accum_grad": 1}, "spk_enc": test_compat.Encoder()}
    exec(programs("cosyvoice")[0], names)
    assert names["executor"].step == len(data)
    toy.assert_identical(torch.load(tmp_path / "epoch_0_whole.pt"), model.state_dict())
