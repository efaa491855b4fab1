"""Scoring, averaging and exporting, and what the shrunken real models learn."""

import json
import shutil

import pytest
import torch
import yaml

from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.tools import average, export, score, synthesize
from tests.checks import every
from tests.cosyvoice import workshop
from tests.cosyvoice.test_speaking import as_under_4_51
from tests.cosyvoice.test_their_script import config_for, largest_difference, script, their_average
from tests.tools import runs

pytestmark = pytest.mark.slow

PLACES = 4 * workshop.TOKENS_PER_LETTER


def train_parts(shop, folder, parts, *more):
    for part in parts:
        runs.fit(shop.words(part, *more), folder / part)


def scores_of(shop, part, out, *checkpoints):
    words = ["--model", part, "--config", shop.yaml, "--cv_data", shop.root / "cv/data.list", "--device=cpu"]
    words += ["--onnx_path", shop.pretrained, "--out", out, "--checkpoint", *checkpoints]
    score.main(list(map(str, [*words, "--html", out.with_suffix(".html")])))
    return {row["checkpoint"].rpartition("/")[2]: row for row in json.loads(out.read_text())}


@pytest.fixture(scope="module")
def trained(stand_in, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    more = "train_conf.max_epoch=3", "train_conf.seed=3", "train_conf.save_per_step=2"
    stand_in.launch(train_parts, 1, folder, ("llm", "flow", "hifigan"), *more)
    return folder


@pytest.mark.parametrize("part, figure", [("llm", "loss"), ("flow", "loss"), ("hifigan", "loss_mel")])
def test_score_repeats_the_cv_of_training(stand_in, trained, tmp_path, part, figure):
    start = stand_in.pretrained / f"{part.replace('hifigan', 'hift')}.pt"
    rows = stand_in.launch(scores_of, 2, part, tmp_path / "out.json", trained / part, start, check=False)
    rows = rows.results[0] or pytest.fail(rows.log)
    stored = read_info(trained / part / "epoch_2_whole.pt")["loss_dict"][figure]
    assert rows["epoch_2_whole.pt"]["loss_dict"]["loss"] == pytest.approx(stored, rel=1e-6)
    assert rows[start.name]["rank"] == len(rows) > 3


def test_a_checkpoint_never_names_the_code(stand_in, trained):
    for main, more in (
        (score.main, ["--cv_data", "x"]),
        (synthesize.main, ["--text", "a", "--out", "x.wav"]),
    ):
        message = workshop.refusal(main, ["--checkpoint", trained / "llm/best.pt", *more])
        assert "as --pretrained" in message


def write_as_cosyvoice(folder, weights, losses):
    """A run's folder with the files that CosyVoice's executor writes, from scaled `weights`."""
    folder.mkdir()
    infos = {
        "init": {"epoch": -1, "step": 0},
        "epoch_0_step_5": {"epoch": 0, "step": 4, "loss_dict": {"loss": 9}},
    }
    infos |= {
        f"epoch_{n}_whole": {"epoch": n, "step": 4 + 10 * n, "loss_dict": {"loss": x}}
        for n, x in enumerate(losses)
    }
    for name, info in infos.items():
        scaled = {key: value * (info["epoch"] + 1) for key, value in weights.items()}
        torch.save({**scaled, "epoch": info["epoch"], "step": info["step"]}, folder / f"{name}.pt")
        (folder / f"{name}.yaml").write_text(yaml.dump({**info, "tag": "CV", "betas": (0.9, 0.99)}))
    return folder


def as_with_deepspeed(run):
    for file in run.glob("*.pt"):
        weights, folder = torch.load(file), file.with_suffix("")
        counters = {key: weights.pop(key) for key in ("epoch", "step")}
        shapes = [{key: value.shape for key, value in weights.items()}]
        more = {
            "model": "flow",
            "optimizer": None,
            "param_shapes": shapes,
            "sparse_tensor_module_names": set(),
        }
        folder.mkdir()
        torch.save({"module": weights, **more, **counters}, folder / "mp_rank_00_model_states.pt")
        torch.save({}, folder / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
        file.unlink()


def score_export_and_train_on(shop, run, folder):
    names = ["--pretrained", shop.pretrained, "--checkpoint", run]
    cv = shop.root / "cv/data.list"
    score.main(list(map(str, [*names, "--cv_data", cv, "--device=cpu", "--out", folder / "out.json"])))
    export.main(list(map(str, [*names, "--train_data", cv, "--out", folder / "out"])))
    if not (run / "init.pt").exists():
        runs.fit(shop.words("flow", "--checkpoint", run, "train_conf.max_epoch=5"), folder / "more")


@pytest.mark.parametrize("engine", ["torch_ddp", "deepspeed"])
def test_a_folder_that_cosyvoice_trained_is_averaged_scored_and_exported(stand_in, tmp_path, engine):
    weights = stand_in.start("flow")
    run = write_as_cosyvoice(tmp_path / "run", weights, [2.0, 3.0, 1.0, float("nan")])
    if engine == "deepspeed":
        as_with_deepspeed(run)
    average.main(["--src_path", str(run), "--dst_model", str(run / "flow.pt"), "--num=2", "--val_best"])
    torch.testing.assert_close(
        torch.load(run / "flow.pt"), {key: 2 * value for key, value in weights.items()}
    )
    assert not (run / "flow.yaml").exists()  # CosyVoice's own script would stumble over it.
    stand_in.launch(score_export_and_train_on, 1, run, tmp_path)
    scored = {row["checkpoint"] for row in json.loads((tmp_path / "out.json").read_text())}
    files = [path for path in run.rglob("*.pt") if "optim" not in path.name]
    assert scored == set(map(str, [*files, stand_in.pretrained / "flow.pt"]))
    if engine == "deepspeed":
        assert [path.name for path in (tmp_path / "more").glob("epoch*.pt")] == ["epoch_4_whole.pt"]
    stored = workshop.made_up_rows(2, 1)[1]["spk_embedding"]
    torch.testing.assert_close(
        torch.load(tmp_path / "out/spk2info.pt")["s1"]["embedding"], torch.tensor([stored])
    )
    torch.testing.assert_close(
        torch.load(tmp_path / "out/flow.pt"), {key: 3 * value for key, value in weights.items()}
    )


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_export_replaces_its_parts_and_all_that_was_made_of_them(stand_in, trained, tmp_path):
    stand_in.launch(export_again_and_again, 1, trained, tmp_path)


def export_again_and_again(stand_in, trained, tmp_path):
    source, out = shutil.copytree(stand_in.pretrained, tmp_path / "source"), tmp_path / "out"
    stale = {
        "flow.encoder.fp16.zip",
        "flow.decoder.estimator.fp32.onnx",
        "flow.decoder.estimator.fp16.mygpu.plan",
    }
    for name in (
        *stale,
        "hifigan.pt",
        "llm.llm.fp32.zip",
        "llm.rl.pt",
        "vllm/model",
        "asset/logo.png",
        "README.md",
    ):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    older = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    hift = {
        f"layers.0.{older.get(key[9:], key[9:])}": value
        for key, value in torch.load(source / "hift.pt").items()
    }
    torch.save(hift, source / "hift.pt")
    before = contents(source)

    def exporting(*checkpoints, to=out):
        return workshop.refusal(
            export.main, ["--pretrained", source, "--out", to, "--checkpoint", *checkpoints]
        )

    assert exporting(trained / "llm") == "no error"
    assert set(before) - set(contents(out)) == {"llm.llm.fp32.zip", "llm.rl.pt", "vllm/model"}
    card = (out / "README.md").read_text()
    assert "leaves out llm.llm.fp32.zip, llm.rl.pt, vllm" in card and "holds one real clip" in card
    assert (out / "SOURCE_README.md").read_text() == "README.md"
    assert exporting(trained / "flow/epoch_0_whole.pt", trained / "hifigan") == "no error"
    after = contents(out)
    assert set(before) - set(after) == {*stale, "hifigan.pt"}
    assert {name for name in after if after[name] != before.get(name)} == {
        "flow.pt",
        "hift.pt",
        "spk2info.pt",
        "lockstep_export.json",
        "README.md",
        "SOURCE_README.md",
    }
    best = torch.load(trained / "hifigan/best.pt")
    torch.testing.assert_close({f"generator.{k}": v for k, v in torch.load(out / "hift.pt").items()}, best)

    torch.save({"tokens.weight": torch.ones(3)}, tmp_path / "other.pt")
    assert "nearest to flow.pt" in exporting(tmp_path / "other.pt")
    assert "both the llm" in exporting(trained / "llm", trained / "llm/best.pt")
    assert every("overlaps" in exporting(trained / "llm", to=to) for to in (source, source / "new", tmp_path))
    assert "is no export" in exporting(trained / "llm", to=trained / "flow")
    (plan := out / "flow.decoder.estimator.mine.plan").write_text("mine")
    assert f"has gained {plan.name}" in exporting(trained / "flow")
    assert contents(source) == before and contents(out) == after | {plan.name: b"mine"}
    plan.unlink()

    mine = ["README.md", "notes.txt", "asset/notes.txt"]
    for name in mine:
        (out / name).write_text("mine")
    assert exporting(trained / "llm") == "no error"
    assert [contents(out)[name] for name in mine] == [b"mine"] * 3 and contents(out)[
        "MODEL_CARD.md"
    ] == card.encode()
    assert not any(bytes(tmp_path.parent) in content for content in contents(out).values())
    torch.save({"enrolled": torch.ones(1)}, out / "spk2info.pt")
    enrolled = contents(out)
    assert "would be overwritten" in exporting(trained / "llm") and contents(out) == enrolled


def test_their_average_is_right_on_our_run_and_ours_on_theirs(shop_of, tmp_path):
    shop = shop_of(2)
    more = "train_conf.max_epoch=3", "train_conf.save_per_step=1", "train_conf.optim_conf.lr=1e-3"
    shop.launch(train_parts, 1, tmp_path, ["llm"], *more)
    config = config_for(shop, tmp_path / "train.yaml", max_epoch=3)
    shop.launch(script, 1, "theirs", config, "llm", shop.root / "train/data.list", tmp_path / "theirs")
    for run in (tmp_path / "llm", tmp_path / "theirs"):
        rows = shop.launch(scores_of, 1, "llm", tmp_path / "out.json", run).results[0]
        assert rows["epoch_2_whole.pt"]["rank"] < rows["epoch_0_whole.pt"]["rank"]
        files = [torch.load(run / f"epoch_{epoch}_whole.pt") for epoch in (1, 2)]
        mean = {key: (files[0][key] + files[1][key]) / 2 for key in shop.start("llm")}
        assert largest_difference(their_average(shop, run, 2), mean) == 0
    average.main(["--src_path", str(run), "--dst_model", str(run / "llm.pt"), "--num=2", "--val_best"])
    assert largest_difference(torch.load(run / "llm.pt"), mean) < 1e-6


def cv_curve(run, figure):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row[figure] for row in rows if figure in row]


def said(shop, run, texts):
    """The likeliest speech tokens for each text."""
    config = workshop.family_of(shop.words("llm")).config
    model = config.model.eval()
    model.load_state_dict(torch.load(run / "best.pt"))
    model.sampling = lambda scores, *_: int(scores.argmax())
    tokenizer, none = config.values["get_tokenizer"](), torch.zeros(1, 0).int()
    ids = [torch.tensor([tokenizer.encode(text)]) for text in texts]
    zero = torch.tensor([0])
    with as_under_4_51(model):
        return [
            list(model.inference(each, torch.tensor([each.shape[1]]), none, zero, none, zero, none))
            for each in ids
        ]


def placed_tokens(text):
    """A token tells its letter and its place in the text, since a model of one layer cannot count."""
    return [PLACES * workshop.LETTERS.index(text[n // workshop.TOKENS_PER_LETTER]) + n for n in range(PLACES)]


def learn_the_mapping(shop, folder, part, rate, epochs):
    """Returns the texts that were held out, their shards, and the CV losses."""
    rows = [row for row in workshop.made_up_rows(1200, 10, shop.version) if len(row["text"]) == 4]
    rows = [row | {"speech_token": placed_tokens(row["text"])} for row in rows]
    unseen = sorted({row["text"] for row in rows})[::25][:5]
    data = workshop.write_shards(folder / "data", [row for row in rows if row["text"] not in unseen])
    cv = workshop.write_shards(folder / "cv", [row for row in rows if row["text"] in unseen])
    settings = f"optim_conf.lr={rate} max_epoch={epochs} save_per_epoch=5 keep_last=1 keep_states=0"
    settings += " accum_grad=1 scheduler=cosine scheduler_conf.warmup_steps=20"
    words = ["data.max_frames=500", *(f"train_conf.{each}" for each in settings.split())]
    shop.launch(fit_words, 1, shop.words(part, *words, data=(data, cv)), folder / part)
    return unseen, cv, cv_curve(folder / part, "CV/loss")


def test_the_llm_learns_a_made_up_mapping(shop_of, tmp_path):
    shop = shop_of(2)
    unseen, _, losses = learn_the_mapping(shop, tmp_path, "llm", 2e-4, 40)
    spoken = shop.launch(said, 1, tmp_path / "llm", unseen).results[0]
    right = sum(tokens == placed_tokens(text) for tokens, text in zip(spoken, unseen, strict=True))
    print(f"llm: CV loss {losses[0]:.3f} to {losses[-1]:.3f}, {right} of {len(unseen)} unseen texts right")
    assert right >= 4


def test_the_flow_learns_a_made_up_mapping(shop_of, tmp_path):
    shop = shop_of(3)  # The code of version 2 fixes a width of 512, which makes its steps slow.
    _, cv, losses = learn_the_mapping(shop, tmp_path, "flow", 5e-3, 40)
    heard = shop.launch(letters_heard, 1, tmp_path / "flow", cv).results[0]
    print(f"flow: CV loss {losses[0]:.3f} to {losses[-1]:.3f}, {heard:.0%} of frames have the right letter")
    assert heard > 0.8


def fit_words(shop, words, folder):
    runs.fit(words, folder)


def letters_heard(shop, run, data):
    """The share of generated frames that lie nearest to the mean real frame of their own letter."""
    task = workshop.data_of(shop.words("flow"))
    batch = next(iter(task.loader(task.read([str(data)], train=False), train=False)))
    flow, none, zero = task.family.config.model.eval(), torch.zeros(1, 0).int(), torch.tensor([0])
    flow.load_state_dict(torch.load(run / "best.pt"))
    real, made, letters = [], [], []
    for row, length in enumerate(batch["speech_token_len"]):
        tokens, prompt = (
            batch["speech_token"][row : row + 1, :length],
            (none, zero, torch.zeros(1, 0, 80), zero),
        )
        made.append(
            flow.inference(tokens, length[None], *prompt, batch["embedding"][row : row + 1], False, True)[0][
                0
            ].T
        )
        real.append(batch["speech_feat"][row, : 2 * length])
        letters.append(tokens[0].repeat_interleave(2) // PLACES)
    real, made, letters = map(torch.cat, (real, made, letters))
    means = torch.stack([real[letters == letter].mean(0) for letter in range(4)])
    return float((torch.cdist(made, means).argmin(1) == letters).float().mean())


@pytest.mark.parametrize("kind", ["stand-in", 2])
def test_the_preference_term_alone_raises_the_margin_from_zero(shop_of, tmp_path, kind):
    shop = shop_of(kind)
    more = ["--dpo", "--ref_model", shop.pretrained / "llm.pt", "train_conf.dpo.sft_weight=0"]
    more += ["train_conf.log_interval=1", "train_conf.max_epoch=8", "train_conf.batches_per_step=99"]
    more += [f"train_conf.optim_conf.lr={1e-4 if shop.is_real else 1e-2}", "train_conf.save_per_epoch=0"]
    shop.launch(train_parts, 1, tmp_path, ["llm"], *more)
    margins = cv_curve(tmp_path / "llm", "TRAIN/margin")
    print(f"{kind}: margin {margins[0]} to {margins[-1]:.3f}")
    assert margins[0] == 0 and margins[-1] > 0.1
