"""`score` on a list of requests: checkpoints, a pretrained model alone, and folders of WAVs."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
import soundfile

from lockstep.executor.checkpoint.weights_files import read_info, read_weights, write_weights
from lockstep.frontend.audio import read_audio
from lockstep.frontend.speaker.encoder import SpeakerEncoder
from lockstep.tools import score, synthesize
from lockstep.tools.core.errors import UsageError
from lockstep.tools.inference import speaker
from lockstep.tools.scoring import kept_clips
from tests.checks import every
from tests.launch import launch
from tests.tools.runs import CORPUS
from tests.tools.test_metric_cache import tiny_recognizer
from tests.tools.test_score import Page

pytestmark = pytest.mark.slow

UNTRAINED = "speaker_encoder.weights=untrained"


def scored(folder, *words, ranks=1):
    words = list(map(str, [*words, "--out", folder / "scores.json", "--device=cpu"]))
    score.main(words) if ranks == 1 else launch(score.main, ranks, words)
    return json.loads((folder / "scores.json").read_text())


def benchmark(folder, count):
    """Write a meta.lst with its prompts, and the ground truth in the folder `real`."""
    recordings, lines = sorted((CORPUS / "audio").glob("*.flac")), []
    (folder / "real").mkdir()
    for n in range(count):
        real, prompt = recordings[n], shutil.copy(recordings[n + 1], folder / f"p{n}.flac")
        soundfile.write(folder / "real" / f"u{n}.wav", *soundfile.read(real))
        lines.append(f"u{n}|good|{prompt.name}|{real.stem.split('_')[1]}|real/u{n}.wav\n")
    (folder / "meta.lst").write_text("".join(lines))
    return folder / "meta.lst"


def values(row, metric):
    return [each[metric] for each in row["per_utterance"]]


def test_a_checkpoint_is_measured_on_what_synthesize_writes(speech_run, tmp_path, capsys):
    listing, best, made = benchmark(tmp_path, 3), speech_run.folder / "best.pt", tmp_path / "made"
    words = ["--checkpoint", best, "--requests", listing, "--seed=5"]
    synthesize.main([*map(str, words), "--out_dir", str(made), "--device=cpu"])
    more = ["--wavs", made, tmp_path / "real", "--measures=similarity,runaway", "--rank_by=mcd"]
    folder, real, model = scored(tmp_path, *words, *more)
    assert [row["wavs"] for row in (folder, real, model)] == [True, True, False] and not model["loss_dict"]
    assert values(model, "similarity") == pytest.approx(values(folder, "similarity"), abs=2e-3)
    assert values(model, "runaway") == values(folder, "runaway")
    assert (real["rank"], real["measures"]["runaway"]) == (1, 0)
    assert real["measures"]["mcd"] < 1e-3 and model["measures"]["mcd"] > 1
    gaps = np.subtract(values(folder, "mcd"), values(real, "mcd"))
    margin = 4.303 * gaps.std(ddof=1) / 3**0.5
    assert folder["against_best"]["interval"] == pytest.approx([gaps.mean() - margin, gaps.mean() + margin])
    assert real["against_second"]["other_metrics"].keys() == {"similarity", "runaway"}
    assert "real is better than " in capsys.readouterr().out.splitlines()[-1]


def test_models_with_other_mels_are_ranked_by_mcd(speech_run, tmp_path):
    best = speech_run.folder / "best.pt"
    weights, info = read_weights(best)[0], read_info(best)
    info["recipe"]["mel"]["f_min"] = info["identity"]["mel"]["f_min"] = 200.0
    write_weights(other := tmp_path / "other.pt", weights, info)
    words = ["--requests", benchmark(tmp_path, 2), "--measures=mcd", "--checkpoint", best]
    (alone,), (first, second) = scored(tmp_path, *words), scored(tmp_path, *words, other)
    assert alone["measures"] == first["measures"] != second["measures"]


def test_folders_need_no_model(tmp_path):
    listing, page = benchmark(tmp_path, 2), tmp_path / "page.html"
    more = ["--wavs", tmp_path / "real", "--measures=similarity", UNTRAINED, "--html", page, "--samples=1"]
    (row,) = scored(tmp_path, "--requests", listing, *more)
    encoder = SpeakerEncoder.load("untrained")
    for n, similarity in enumerate(values(row, "similarity")):
        paths = tmp_path / "real" / f"u{n}.wav", tmp_path / f"p{n}.flac"
        own, prompt = (encoder.embed(read_audio(path, 16000))[0] for path in paths)
        assert similarity == pytest.approx(float(own @ prompt), abs=1e-4)
    tags = [tag for tag, _ in Page(page).tags]
    assert tags.count("audio") == 3 and tags.index("audio") < tags.index("table")


def test_a_pretrained_model_alone_and_as_the_baseline(speech_run, tmp_path, capsys, monkeypatch):
    source, best = speech_run.folder / "epoch_0_whole.pt", speech_run.folder / "best.pt"
    words = ["--pretrained", source, "--measures=mcd", "--max_utts=2", "--html", tmp_path / "page.html"]
    (row,) = scored(tmp_path, *words, "--cv_data", speech_run.cv, "--samples=1")
    assert row["baseline"] and row["loss_dict"]["loss"] > 0 and row["measures"]["mcd"] > 0

    spoken, speak = [], speaker.speak_batch
    monkeypatch.setattr(speaker, "speak_batch", lambda *a: spoken.extend(a[2]) or speak(*a))
    words += ["--requests", benchmark(tmp_path, 3), "--samples=1"]
    (alone,) = scored(tmp_path, *words)
    played = next(own["src"] for tag, own in Page(tmp_path / "page.html").tags if tag == "audio")
    assert values(alone, "utt") == ["u0", "u1"] and len(spoken) == 2
    monkeypatch.setattr(kept_clips, "MOST_BYTES", 1)
    assert scored(tmp_path, *words) == [alone] and len(spoken) == 3 * 2
    assert played in (tmp_path / "page.html").read_text()

    real, tuned, base = scored(tmp_path, *words, "--checkpoint", best, "--wavs", tmp_path / "real")
    assert base["measures"] == alone["measures"] and tuned["against_baseline"].keys() == {"mcd"}
    assert real["against_baseline"]["mcd"]["difference"] == pytest.approx(-base["measures"]["mcd"], abs=1e-3)
    folder, fine_tune = capsys.readouterr().out.splitlines()[-2:]
    assert folder.startswith("The folder ") and fine_tune.startswith("The fine-tune ")


def test_metrics_do_not_depend_on_the_ranks(speech_run, tmp_path):
    words = ["--checkpoint", speech_run.folder / "best.pt", "--requests", benchmark(tmp_path, 17)]
    words += ["--wavs", tmp_path / "real", "--measures=similarity,mcd,runaway"]
    alone = scored(tmp_path, *words)
    assert every(len(row["per_utterance"]) == 17 for row in alone)
    assert scored(tmp_path, *words, ranks=2) == alone
    assert scored(tmp_path, *words, "--html", tmp_path / "page.html", "--samples=1", ranks=3) == alone


def test_a_list_is_measured_whole(tmp_path):
    (tmp_path / "wavs").mkdir()
    rows = [{"utt": n, "text": "no", "ground_truth": "wavs/0.wav"} for n in range(101)]
    for n in range(101):
        soundfile.write(tmp_path / "wavs" / f"{n}.wav", np.full(2000, 0.1 * (n < 100)), 8000)
    (tmp_path / "r.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["--requests", tmp_path / "r.jsonl", "--wavs", tmp_path / "wavs"]
    assert scored(tmp_path, *words, "--measures=runaway")[0]["measures"] == {"runaway": 1 / 101}
    with pytest.raises(UsageError, match="similarity needs prompts"):
        scored(tmp_path, *words, "--measures=similarity")


def test_a_folder_with_gaps_is_refused_in_one_message(tmp_path):
    listing, gaps = benchmark(tmp_path, 6), tmp_path / "gaps"
    shutil.copytree(tmp_path / "real", gaps)
    (gaps / "u1.wav").unlink()
    (gaps / "u2.wav").write_bytes(b"")
    (gaps / "u3.wav").write_bytes((gaps / "u3.wav").read_bytes()[:500])
    (gaps / "u4.wav").write_text("no audio")
    soundfile.write(gaps / "u5.wav", np.zeros(0), 8000)
    with pytest.raises(UsageError, match=r"for 5 of 6 requests \(u1, u2, u3, u4, u5\).*meta.lst:2: .*u1.wav"):
        scored(tmp_path, "--requests", listing, "--wavs", tmp_path / "real", gaps)
    assert not (tmp_path / "scores.json").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--wavs real", "--wavs needs the --requests"),
        ("--requests meta.lst", "give --checkpoint or --pretrained, or --wavs"),
        ("--requests meta.lst --wavs real --cv_data real", "either --cv_data or --requests"),
        ("--requests meta.lst --wavs real --rank_by loss", "--requests gives no loss"),
        ("--requests meta.lst --checkpoint real --watch", "--watch is for --cv_data"),
        ("--requests meta.lst --wavs real --speed 2", "synthesis.speed is for a model"),
        ("--requests meta.lst --wavs nowhere", "nowhere is no folder"),
        ("--requests short.lst --wavs real --measures mcd", "short.lst:1: mcd needs a real recording"),
        ("--requests bob.jsonl --checkpoint BEST --measures runaway", "cannot speak bob.jsonl:1: .*'bob'"),
    ],
)
def test_mistakes(speech_run, tmp_path, monkeypatch, words, message):
    benchmark(tmp_path, 1)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.lst").write_text("u0|good")
    row = {"utt": "u0", "text": "good", "speaker": "bob", "ground_truth": "p0.flac"}
    (tmp_path / "bob.jsonl").write_text(json.dumps(row))
    with pytest.raises(UsageError, match=message):
        scored(tmp_path, *words.replace("BEST", str(speech_run.folder / "best.pt")).split())


def test_chinese_without_zhconv_is_refused_before_anything_is_heard(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "zhconv", None)
    soundfile.write(tmp_path / "a.wav", np.full(4000, 0.1), 8000)
    (tmp_path / "meta.lst").write_text("a|我们来了。\n", encoding="utf-8")
    words = ["--requests", tmp_path / "meta.lst", "--wavs", tmp_path]
    with pytest.raises(UsageError, match="pip install zhconv"):
        scored(tmp_path, *words, "--asr_model", tiny_recognizer(tmp_path / "asr"))


def test_a_meta_list_gets_both_error_rates(test_data, tmp_path):
    if not (whisper := os.environ.get("LOCKSTEP_TEST_WHISPER")):
        pytest.skip("set LOCKSTEP_TEST_WHISPER to openai/whisper-tiny, or to a folder that holds it")
    soundfile.write(tmp_path / "a.wav", *soundfile.read(test_data / "digits/audio/lucas_7_00.flac"))
    soundfile.write(tmp_path / "b.wav", np.zeros(4000), 8000)
    (tmp_path / "meta.lst").write_text("a|Seven.\nb|Thank you all.\n")
    more = ["--asr_model", whisper, "--asr_language=en"]
    (row,) = scored(tmp_path, "--requests", tmp_path / "meta.lst", "--wavs", tmp_path, *more)
    is_figure = "7" in values(row, "heard")[0]  # Only the benchmark counts that as an error.
    assert row["measures"] == {"wer": 3 / 4, "seed_wer": (is_figure + 1) / 2} and row["rank_by"] == "wer"
