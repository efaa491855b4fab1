"""What datasets, lhotse and webdataset write themselves trains as the Kaldi folder that it was made from."""

import os
import shutil
from pathlib import Path

import pytest
import soundfile
import torch

from lockstep.executor.checkpoint.weights_files import read_info
from tests.frontend.corpora import load, utterances
from tests.tools import runs


def rows_in(kaldi):
    files = ((kaldi / name).read_text().splitlines() for name in ("wav.scp", "text", "utt2spk"))
    return [
        (lines[0].split()[0], *(line.split(" ", 1)[1] for line in lines))
        for lines in zip(*files, strict=True)
    ]


def by_datasets(kaldi, root, split):
    datasets = pytest.importorskip("datasets")
    _, paths, texts, speakers = zip(*rows_in(kaldi), strict=True)
    audio = [{"bytes": Path(path).read_bytes(), "path": os.path.basename(path)} for path in paths]
    data = datasets.Dataset.from_dict({"audio": audio, "text": texts, "speaker": speakers})
    data = data.cast_column("audio", datasets.Audio(decode=False)).class_encode_column("speaker")
    for number in range(2):
        data.shard(2, number).to_parquet(root / f"data/{split}-{number:05d}-of-00002.parquet", batch_size=3)


def cuts_of(kaldi):
    """Lhotse's import rounds durations down to milliseconds, unless the folder states them."""
    lhotse = pytest.importorskip("lhotse")
    recordings, supervisions, _ = lhotse.load_kaldi_data_dir(kaldi, 8000)
    return lhotse.CutSet.from_manifests(recordings, supervisions).to_eager()


def by_lhotse(kaldi, root, split):
    cuts_of(kaldi).to_file(root / f"demo_cuts_{split}.jsonl.gz")


def by_lhotse_shar(kaldi, root, split):
    exact = shutil.copytree(kaldi, root.parent / f"exact_{split}")
    lines = (f"{utt} {soundfile.info(path).duration}\n" for utt, path, _, _ in rows_in(kaldi))
    (exact / "reco2dur").write_text("".join(lines))
    (root / split).mkdir()
    cuts_of(exact).to_shar(root / split, {"recording": "flac"}, shard_size=4)


def by_webdataset(kaldi, root, split):
    webdataset = pytest.importorskip("webdataset")
    with webdataset.ShardWriter(f"{root}/{split}-%06d.tar", maxcount=4, verbose=0) as writer:
        for utt, path, text, speaker in rows_in(kaldi):
            writer.write(
                {"__key__": utt, "flac": Path(path).read_bytes(), "txt": text, "json": {"speaker": speaker}}
            )


def fit(train, cv, folder, *more):
    words = ["--config", "mel_regression", "--device=cpu", "--train_data", str(train), "--cv_data", str(cv)]
    words += [*runs.TINY_ACOUSTIC, "data.max_frames=100", "listening.utterances=0", "--num_workers=0"]
    settings = ("max_epoch=2", "batches_per_step=1", "scheduler_conf.warmup_steps=2")
    runs.fit([*words, *(f"train_conf.{setting}" for setting in settings)], folder, *more)
    return max(map(read_info, folder.glob("epoch*.pt")), key=lambda info: info["step"])


@pytest.fixture(scope="module")
def kaldi(tmp_path_factory):
    root = tmp_path_factory.mktemp("kaldi")
    train, cv = runs.kaldi_subset(root / "train", 20), runs.kaldi_subset(root / "cv", 60, 3)
    return train, cv, fit(train, cv, root / "run")


@pytest.mark.parametrize("write", [by_datasets, by_lhotse, by_lhotse_shar, by_webdataset])
def test_they_give_the_same_utterances_and_cv_loss_and_resume_in_mid_epoch(tmp_path, kaldi, write):
    train, cv, reference = kaldi
    (root := tmp_path / "set").mkdir()
    write(train, root, "train")
    write(cv, root, "validation")
    assert utterances(load(root)) == utterances(load(train))
    assert fit(root, root, tmp_path / "whole")["loss_dict"] == reference["loss_dict"] != {}

    streamed = "data.shard_buffer_mb=0.001"
    assert load(root, shard_buffer_mb=0.001).streams == (write is not by_lhotse)
    straight = fit(root, root, tmp_path / "straight", streamed)
    stopped = fit(root, root, tmp_path / "resumed", streamed, "train_conf.max_steps=2")
    assert stopped["step"] == 2 < straight["step"] // 2
    assert fit(root, root, tmp_path / "resumed", streamed)["loss_dict"] == straight["loss_dict"]
    torch.testing.assert_close(
        runs.weights(tmp_path / "resumed"), runs.weights(tmp_path / "straight"), rtol=0, atol=0
    )
