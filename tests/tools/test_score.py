"""tools/score.py: the loss, the ranking and the page."""

import base64
import io
import json
import pickle
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import soundfile
import torch
import yaml

from lockstep.executor import ExecutorError
from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.executor.distributed.ranks import Ranks
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.loading.speech import SpeechBatches
from lockstep.tools import score
from lockstep.tools.core.errors import UsageError
from lockstep.tools.inference import speaker
from lockstep.tools.scoring import kept_clips, losses
from lockstep.tools.scoring.ranking import compared, rows_of
from lockstep.tools.scoring.scores import Score
from lockstep.tools.scoring.table import conclusions, names_of, table_of
from tests.checks import every
from tests.launch import launch
from tests.tools import runs

pytestmark = pytest.mark.slow


def scored(folder, checkpoint, cv, *more, ranks=1, device="cpu"):
    out = folder / "scores.json"
    words = ["--checkpoint", checkpoint, "--cv_data", cv, "--out", out, "--device", device, *more]
    words = list(map(str, words))
    score.main(words) if ranks == 1 else launch(score.main, ranks, words)
    return json.loads(out.read_text())


@pytest.mark.parametrize(("ranks", "frames"), [(1, 200), (1, 5000), (2, 90), (3, 200), (3, 5000)])
def test_the_loss_is_that_of_training_however_it_is_computed(speech_run, tmp_path, ranks, frames):
    best = speech_run.folder / "best.pt"
    (row,) = scored(tmp_path, best, speech_run.cv, f"data.max_frames={frames}", ranks=ranks)
    assert row["loss_dict"] == pytest.approx(read_info(best)["loss_dict"], abs=1e-5)
    assert (row["checkpoint"], row["step"]) == (str(best), read_info(best)["step"])
    utts = [line.split()[0] for line in (speech_run.cv / "text").read_text().splitlines()]
    assert [each["utt"] for each in row["per_utterance"]] == sorted(utts)


@pytest.mark.gpu
def test_a_gpu_gives_the_loss_of_the_cpu_and_measures_speech(speech_run, tmp_path):
    best = speech_run.folder / "best.pt"
    (row,) = scored(tmp_path, best, speech_run.cv, "--measures", "mcd", "similarity", device="cuda")
    assert row["loss_dict"] == pytest.approx(read_info(best)["loss_dict"], rel=1e-3)
    assert row["measures"]["mcd"] > row["ceiling"]["mcd"]


def test_a_folder_is_ranked_with_features_computed_once(speech_run, tmp_path, capsys, monkeypatch):
    clips, original = (
        [],
        SpeechBatches._checked_ids,
    )  # Every clip passes here, also one from the feature cache.
    monkeypatch.setattr(SpeechBatches, "_checked_ids", lambda *a: clips.append(a[1].utt) or original(*a))
    rows = scored(tmp_path, speech_run.folder, speech_run.cv)
    assert len(clips) == len(set(clips)) == 13

    infos = [read_info(path) for path in speech_run.folder.glob("*.pt")]
    expected = {(info["step"], info["ema"]): info["loss_dict"]["loss"] for info in infos}
    assert len(rows) == len(expected) < len(infos)
    assert {(r["step"], r["ema"]): r["loss_dict"]["loss"] for r in rows} == pytest.approx(expected, abs=1e-5)
    order = sorted(rows, key=lambda row: row["loss_dict"]["loss"])
    assert [row["rank"] for row in order] == list(range(1, len(rows) + 1))
    printed = [line.split()[1] for line in capsys.readouterr().out.splitlines()[1:]]
    assert printed == [row["checkpoint"].rpartition("/")[2] for row in order]

    last = order[-1]
    low, high = last["against_best"]["interval"]
    assert 0 < low < last["against_best"]["difference"] < high and order[0]["against_best"] is None
    assert last["worst"][0] == max(last["per_utterance"], key=lambda each: each["loss"])
    for name, values in [*last["per_speaker"].items(), (None, last["loss_dict"])]:
        own = [each for each in last["per_utterance"] if name in (None, each["speaker"])]
        mean = np.average([each["loss"] for each in own], weights=[each["weight"] for each in own])
        assert values["loss"] == pytest.approx(mean, abs=1e-5)

    monkeypatch.setattr(losses, "MEMORY_SHARE", 1e-9)
    assert scored(tmp_path, speech_run.folder, speech_run.cv) == rows
    assert len(clips) == 13 * (1 + len(rows))


@pytest.mark.parametrize("recipe", ["gpt_char", "speech_lm"])
def test_language_models(recipe, tmp_path):
    runs.fit([*runs.arguments(recipe, tmp_path), "train_conf.max_steps=2"], tmp_path / "run")
    best, page = tmp_path / "run" / "best.pt", tmp_path / "page.html"
    data = [tmp_path / "text.txt", "--held_out"] if recipe == "gpt_char" else [tmp_path / "cv" / "data.list"]
    (row,) = scored(tmp_path, best, *data, "--rank_by", "accuracy", "--html", page)
    assert "perplexity" in row["loss_dict"] and "perplexity" in page.read_text()
    assert row["loss_dict"] == pytest.approx(read_info(best)["loss_dict"], rel=1e-6)
    with pytest.raises(UsageError, match="lockstep generate"):
        scored(tmp_path, best, *data, "--measures", "mcd")


def test_a_model_of_labels(regression_run, tmp_path):
    best = regression_run.folder / "best.pt"
    (row,) = scored(tmp_path, best, regression_run.cv, "--rank_by", "mcd")
    assert row["loss_dict"] == pytest.approx(read_info(best)["loss_dict"], abs=1e-5)
    assert row["measures"]["mcd"] > row["ceiling"]["mcd"] > 0


class Noisy(torch.nn.Module):
    """Draws random numbers, changes its batch, and gives no loss per example."""

    def __init__(self):
        super().__init__()
        self.level = torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch, device):
        batch["mel"] += torch.randn(())
        return {"loss": (batch["mel"] - self.level).square().mean()}


def test_a_users_model_needs_its_recipe(speech_run, tmp_path):
    recipe, run = tmp_path / "own.yaml", tmp_path / "run"
    settings = {
        "model": {"name": "tests.tools.test_score:Noisy"},
        "speaker_encoder": {"weights": "untrained"},
    }
    settings |= {"mel": {"preset": "8k"}, "data": {"max_frames": 200}, "train_conf": {"max_epoch": 2}}
    recipe.write_text(json.dumps({"format_version": 1, **settings}))
    data = ["--train_data", str(speech_run.cv), "--cv_data", str(speech_run.cv)]
    runs.fit(["--config", str(recipe), "--device=cpu", *data], run)
    with pytest.raises(UsageError, match="--config"):
        scored(tmp_path, run, speech_run.cv)
    rows = scored(tmp_path, run, speech_run.cv, "--config", recipe, ranks=2)
    assert len(rows) == 2 and rows[0]["per_utterance"][0]["utt"].startswith("batch")
    for number, row in enumerate(rows):
        assert row["loss_dict"] == pytest.approx(read_info(run / f"epoch_{number}_whole.pt")["loss_dict"])


def test_damaged_and_diverged_checkpoints(speech_run, tmp_path, caplog):
    folder = tmp_path / "run"
    folder.mkdir()
    for path in speech_run.folder.glob("epoch_[012]_whole.*"):
        shutil.copy(path, folder)
    cut, diverged = folder / "epoch_0_whole.pt", folder / "epoch_2_whole.pt"
    cut.write_bytes(cut.read_bytes()[:5000])
    weights = torch.load(diverged)
    torch.save({k: v * torch.nan if k.startswith("decoder") else v for k, v in weights.items()}, diverged)
    good, bad = scored(tmp_path, folder, speech_run.cv, "--measures", "mcd", "--max_utts", 2)
    assert (good["rank"], bad["rank"], bad["loss_dict"]["loss"]) == (1, 2, None)
    assert "Leaving out epoch_0_whole.pt" in caplog.text and "counts as silence" in caplog.text
    with pytest.raises(ExecutorError, match="cut off"):
        scored(tmp_path, cut, speech_run.cv)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--measures", "pesq"], "no metric 'pesq'"),
        (["--rank_by", "los"], "Use one of loss"),
        (["--held_out"], "dataset.holdout"),
        (["--watch"], "give its folder"),
        (["mel.hop_length=64"], "other features"),
        (["--checkpoint", "nothing.pt"], "nothing.pt is no checkpoint"),
    ],
)
def test_mistakes(speech_run, tmp_path, more, message):
    with pytest.raises(UsageError, match=message):
        scored(tmp_path, speech_run.folder / "best.pt", speech_run.cv, *more)


def test_the_interval_is_paired_and_as_wide_as_theory_says():
    random = np.random.default_rng(1)
    hard, weights, gap = random.normal(5, 2, 400), random.integers(10, 99, 400), random.normal(0.02, 0.1, 400)
    mean = np.average(gap, weights=weights)
    own, other = (dict(enumerate(zip(values, weights, strict=True))) for values in (hard + gap, hard))
    low, high = compared(mean, own, other)["interval"]
    error = np.linalg.norm(weights * (gap - mean)) / weights.sum()
    assert (low, high) == pytest.approx((mean - 1.96 * error, mean + 1.96 * error), abs=0.02 * error)


def test_similarity_ranks_downwards_and_noise_is_not_significant():
    def made(name, values):
        examples = {str(n): {"speaker": "", "similarity": (value, 1)} for n, value in enumerate(values)}
        return Score(name, 1, 0, False, {"loss": 1.0}, "", examples, {"similarity": np.mean(values)})

    scores = [made("low", [0.1, 0.2] * 5), made("near", [0.7, 0.3] * 5), made("high", [0.31, 0.71] * 5)]
    table = table_of(rows_of(scores, "similarity"))
    assert [row[1] for row in table[1:]] == ["high", "near", "low"]
    assert table[2][-1].endswith("no significant difference") and table[3][-1].endswith("worse")


def test_the_loss_decides_within_the_noise_and_one_sentence_sums_up_the_fine_tune():
    def made(name, loss, values, baseline=False):
        examples = {str(n): {"speaker": "", "wer": (v, 5), "loss": (loss, 1)} for n, v in enumerate(values)}
        return Score(
            name, 1, 0, False, {"loss": loss}, "", examples, {"wer": np.mean(values)}, baseline=baseline
        )

    def said(*scores):
        rows = rows_of(scores, "wer")
        return [row["rank"] for row in rows], conclusions(rows, names_of(rows))

    lucky, fitted = made("lucky", 0.9, [0, 0.2] * 5), made("fitted", 0.7, [0.24, 0] * 5)
    ranks, (noise, verdict) = said(lucky, fitted, made("llm.pt", 0.5, [0.6, 0.8] * 5, True))
    assert ranks == [2, 1, 3] and "fitted, lucky shows no significant difference" in noise
    assert verdict.startswith("The fine-tune fitted is better than the pretrained model by wer (-0.5800 [")
    assert verdict.endswith("; it is worse by loss.")
    assert (
        "shows no significant difference from the pretrained"
        in said(lucky, made("llm.pt", 1, [0.2, 0] * 5, True))[1][-1]
    )
    assert "is worse than the pretrained" in said(lucky, made("llm.pt", 1, [0] * 10, True))[1][-1]


def test_a_fine_tune_is_held_against_its_source(speech_run, tmp_path, capsys, caplog):
    for suffix in (".pt", ".yaml"):
        shutil.copy(speech_run.folder / f"epoch_0_whole{suffix}", tmp_path / f"source{suffix}")
    run, source = tmp_path / "run", tmp_path / "source.pt"
    words = [*speech_run.words, "train_conf.save_per_step=0", "train_conf.ema_decay=null"]
    runs.fit(words, run, "--init_from", source, "train_conf.max_epoch=1")
    runs.fit(words, run, "train_conf.max_epoch=2")
    capsys.readouterr()
    more = ["--measures=runaway", "--max_utts=2", "--samples=1", "--html", tmp_path / "page.html"]
    *tuned, base = scored(tmp_path, run, speech_run.cv, *more)
    assert (base["checkpoint"], base["baseline"], len(tuned)) == (str(source), True, 2)
    assert base["loss_dict"] == pytest.approx(read_info(source)["loss_dict"], abs=1e-5)
    gain = tuned[1]["loss_dict"]["loss"] - base["loss_dict"]["loss"]
    assert tuned[1]["against_baseline"]["loss"]["difference"] == gain < 0
    sentence = capsys.readouterr().out.splitlines()[-1]
    assert sentence.startswith("The fine-tune epoch_1_whole.pt is better than the pretrained model by loss")
    page = Page(tmp_path / "page.html")
    tags = [tag for tag, _ in page.tags]
    assert sentence in page.text and (tags.count("audio"), tags.count("details")) == (3 + 3, 3)
    assert [row["baseline"] for row in scored(tmp_path, run, speech_run.cv, "--watch")] == [
        False,
        False,
        True,
    ]

    shutil.copy(run / "best.pt", source)
    assert len(scored(tmp_path, run, speech_run.cv)) == 2 and "is gone or has changed" in caplog.text


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_keeps_transcripts_as_text(speech_run, tmp_path):
    markup, audio = '<em>good</em> & "so"', runs.CORPUS / "audio"
    rows = [
        {"utt": f"<u>{n}", "audio": str(audio / f"alto_good_{n}.flac"), "text": markup, "speaker": "<i>"}
        for n in range(2)
    ]
    (tmp_path / "cv.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    first, last = (speech_run.folder / f"epoch_{epoch}_whole.pt" for epoch in (0, 3))
    more = ["--checkpoint", last, "--html", tmp_path / "page.html", "--measures", "mcd"]
    results = scored(tmp_path, first, tmp_path / "cv.jsonl", *more)
    page = Page(tmp_path / "page.html")
    assert markup in page.text and not {"em", "u", "i", "script", "link"} & {tag for tag, _ in page.tags}
    sources = [(tag, attributes["src"]) for tag, attributes in page.tags if "src" in attributes]
    assert every(source.startswith("data:") for _, source in sources)
    # With its mel each: both checkpoints, the prompt, the recording and the vocoder's. Then two curves.
    assert [tag for tag, _ in sources] == ["audio", "img"] * 10 + ["img"] * 2
    assert page.text.index("The best by loss is") < page.text.index("Listen") < page.text.index("Ranking")
    played = [soundfile.read(io.BytesIO(base64.b64decode(s.partition(",")[2])))[0] for _, s in sources[:20:2]]
    seconds = {row["utt"]: soundfile.info(row["audio"]).duration for row in rows}
    worst_first = sorted(results[1]["per_utterance"], key=lambda each: -each["loss"])
    expected = [seconds[each["utt"]] for each in worst_first]
    assert [len(wav) / 8000 for wav in played[3::5]] == pytest.approx(expected, abs=1e-3)


def test_the_page_plays_the_measured_speech_and_speaks_again_only_beyond_the_bound(
    speech_run, tmp_path, monkeypatch
):
    spoken, speak = [], speaker.speak_batch
    monkeypatch.setattr(speaker, "speak_batch", lambda *a: spoken.extend(a[2]) or speak(*a))

    def played():
        more = ["--rank_by=runaway", "--max_utts=3", "--samples=1", "--html", tmp_path / "page.html"]
        scored(tmp_path, speech_run.folder / "best.pt", speech_run.cv, *more)
        return [attributes["src"] for tag, attributes in Page(tmp_path / "page.html").tags if tag == "audio"]

    kept = played()
    assert (len(spoken), len(kept)) == (3, 4)
    monkeypatch.setattr(kept_clips, "MOST_BYTES", 1)
    sent, gather = [], Ranks.all_gather
    monkeypatch.setattr(Ranks, "all_gather", lambda *a: sent.append(pickle.dumps(a[1])) or gather(*a))
    assert played()[:3] == kept[:3] and len(spoken) == 3 * 3
    assert b"Clip" in b"".join(sent) and b"Corpus" not in b"".join(sent)


def test_one_call_uses_one_set_of_utterances_and_of_synthesis_settings(speech_run, tmp_path, caplog):
    """The same weights twice, so any difference in their scores would come from their settings."""
    info = read_info(speech_run.folder / "best.pt")
    seconds = Corpus.load(speech_run.cv).column("seconds")
    limit = float(np.mean(np.sort(seconds)[-3:-1]))
    for name, longest, speed in (("a", 30, 0.5), ("b", limit, 2.0)):
        shutil.copy(speech_run.folder / "best.pt", tmp_path / f"{name}.pt")
        info["recipe"]["data"] |= {"max_seconds": longest, "max_skipped_share": 0.5}
        info["recipe"]["synthesis"] |= {"speed": speed, "temperature": 0.1}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(info))
    more = ["--checkpoint", tmp_path / "b.pt", "--measures", "mcd", "--max_utts", 2]
    one, other = scored(tmp_path, tmp_path / "a.pt", speech_run.cv, *more)
    assert len(one["per_utterance"]) == len(other["per_utterance"]) == (seconds <= limit).sum() < len(seconds)
    assert one["loss_dict"] == pytest.approx(other["loss_dict"], abs=1e-6)
    assert one["measures"] == other["measures"] and one["synthesis"] == other["synthesis"]
    assert (one["synthesis"]["speed"], one["synthesis"]["temperature"]) == (1.0, 0.1)
    assert "keep different utterances" in caplog.text and "differ in synthesis.speed" in caplog.text
