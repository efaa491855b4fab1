"""tools/synthesize.py."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch

from lockstep import Voice
from lockstep.conf import RecipeError
from lockstep.frontend.text.speaking import PAUSE_SECONDS
from lockstep.models import ModelError
from lockstep.tools import synthesize
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.trained import Trained
from tests.checks import every
from tests.models.test_vocos import save_vocos
from tests.tools import runs


def speak(run, out, *more, text="good morning", prompt=True):
    words = ["--text", text, "--out", out, "--device=cpu"]
    words += [] if "--checkpoint" in more else ["--checkpoint", run.folder / "best.pt"]
    synthesize.main(list(map(str, [*words, *(["--prompt", run.prompt] if prompt else []), *more])))
    wav, rate = soundfile.read(out)
    assert rate == 8000 and 0 < abs(wav).max() < 1
    return wav


def same_to_rounding(batched, alone):
    """A batch changes the rounding of a mel, and Griffin-Lim amplifies that."""
    return len(batched) == len(alone) and np.linalg.norm(batched - alone) < 0.05 * np.linalg.norm(alone)


def test_each_setting_has_its_effect(speech_run, tmp_path):
    out = tmp_path / "new" / "a.wav"
    plain = speak(speech_run, out)
    assert np.array_equal(plain, speak(speech_run, out))
    other = speech_run.prompt.with_stem("alto_hello_1")
    for change in (
        ["--seed=1"],
        ["--steps=3"],
        ["--guidance=0"],
        ["synthesis.temperature=0"],
        ["--prompt", other],
    ):
        assert not np.array_equal(plain, speak(speech_run, out, *change)), change
    slow, slower = (len(speak(speech_run, out, "--speed", speed)) for speed in (0.5, 0.25))
    assert slower == pytest.approx(2 * slow, rel=0.05)


def test_sentences_are_spoken_one_by_one_and_unknown_characters_reported(speech_run, tmp_path, caplog):
    out = tmp_path / "a.wav"
    first, second = speak(speech_run, out, text="hello"), speak(speech_run, out, "--seed=1", text="good")
    assert "unknown to the model" not in caplog.text
    both = speak(speech_run, out, text="Hello. Goo€d!")
    assert np.array_equal(both, np.concatenate([first, np.zeros(int(8000 * PAUSE_SECONDS)), second]))
    assert "unknown to the model in 'Hello. Goo€d!': '.', '€', '!'" in caplog.text


def test_a_text_file_is_read_as_people_save_it(speech_run, tmp_path):
    file, out = tmp_path / "text.txt", tmp_path / "b.wav"
    words = [f"--checkpoint={speech_run.folder}", f"--text_file={file}", f"--out={out}", "--speaker=alto"]
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        file.write_bytes("Le café est très bon.\r\nÇa va déjà mieux.".encode(encoding))
        assert synthesize.parse(words).text == "Le café est très bon.\nÇa va déjà mieux."
    file.write_bytes("да".encode("cp1251"))
    assert synthesize.parse([*words, "data.encoding=cp1251"]).text == "да"
    for content, more, message in (
        (b"\xe4", ["data.encoding=russian"], "no text encoding"),
        (b" \r\n", [], "text.txt holds no text"),
        (speech_run.prompt.read_bytes(), [], "text.txt is not a text file"),
        (b"good", ["--text=good"], "give either"),
    ):
        file.write_bytes(content)
        with pytest.raises(UsageError, match=message):
            synthesize.parse([*words, *more])
    file.write_bytes("hello\r\n\r\ngood\r\nmorning\r\n".encode("utf-16"))
    synthesize.main([*words, "--device=cpu", "data.encoding=cp1251"])
    text = "hello. good morning"
    expected = speak(speech_run, tmp_path / "a.wav", "--speaker=alto", text=text, prompt=False)
    assert np.array_equal(soundfile.read(out)[0], expected)


def test_requests_find_prompts_beside_the_file_and_then_here(speech_run, tmp_path, monkeypatch):
    (tmp_path / "list").mkdir()
    monkeypatch.chdir(tmp_path)
    for name in ("list/near.flac", "far.flac"):
        shutil.copy(speech_run.prompt, name)
    (tmp_path / "near.flac").write_text("not this one")
    rows = [{"utt": 1, "text": "good morning", "prompt": "near.flac"}]
    rows += [{"utt": "b", "text": "good morning", "prompt": "far.flac"}]
    (tmp_path / "list" / "r.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    checkpoint = str(speech_run.folder / "best.pt")
    synthesize.main(
        ["--checkpoint", checkpoint, "--requests", "list/r.jsonl", "--out-dir", "out", "--device=cpu"]
    )
    alone = speak(speech_run, tmp_path / "alone.wav")
    assert every(same_to_rounding(soundfile.read(f"out/{utt}.wav")[0], alone) for utt in "1b")


def test_a_request_has_its_own_settings_and_speaker(speech_run, tmp_path):
    own = {"slow": {"speed": 0.5}, "seeded": {"seed": 3}, "named": {"speaker": "bass"}, "plain": {}}
    rows = [json.dumps({"utt": utt, "text": "good morning", **more}) for utt, more in own.items()]
    (tmp_path / "r.jsonl").write_text("\n".join(rows))
    words = ["--checkpoint", speech_run.folder / "best.pt", "--prompt", speech_run.prompt, "--device=cpu"]
    synthesize.main(list(map(str, [*words, "--requests", tmp_path / "r.jsonl", "--out_dir", tmp_path])))
    wavs = {utt: soundfile.read(tmp_path / f"{utt}.wav")[0] for utt in own}
    for utt, more in own.items():
        flags = [f"--{key}={value}" for key, value in more.items()]
        alone = speak(speech_run, tmp_path / "a.wav", *flags, prompt=utt != "named")
        assert [name for name in own if same_to_rounding(wavs[name], alone)] == [utt]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{oops", "not valid JSON"),
        ('{"utt": "b"}', "needs utt and text"),
        ('{"utt": "b", "text": ["good"]}', "text must be a string"),
        ('{"utt": "sub/b", "text": "good"}', "cannot be a file's name"),
        ('{"utt": "a", "text": "good"}', "twice"),
        ('{"utt": "b", "text": "good", "prompt": "gone.wav"}', "no prompt gone.wav"),
        ('{"utt": "b", "text": "good", "prompt": "r.jsonl"}', "cannot be read as audio"),
        ('{"utt": "b", "text": " "}', "empty"),
        ('{"utt": "b", "text": "good", "speed": 0}', "speed"),
        ('{"utt": "b", "text": "good", "seed": "soon"}', "seed"),
        ('{"utt": "b", "text": "good", "vocoder": "vocos"}', "chosen once"),
        ('{"utt": "b", "text": "good", "speaker": "altoo"}', "Did you mean alto"),
        ('{"utt": "b", "text": "你好 世界"}', "knows no symbol"),
    ],
)
def test_a_bad_request_is_named_before_anything_is_written(speech_run, tmp_path, line, message):
    (tmp_path / "r.jsonl").write_text('{"utt": "a", "text": "good"}\n' + line)
    words = ["--checkpoint", speech_run.folder / "best.pt", "--prompt", speech_run.prompt]
    with pytest.raises(UsageError, match=f"(?s)r.jsonl:2: .*{message}"):
        synthesize.main(
            list(map(str, [*words, "--requests", tmp_path / "r.jsonl", "--out_dir", tmp_path / "out"]))
        )
    assert not (tmp_path / "out").exists()


def test_mistakes(speech_run, tmp_path):
    out = tmp_path / "a.wav"
    with pytest.raises(UsageError, match="Give a prompt, or name a speaker: alto, bass"):
        speak(speech_run, out, prompt=False)
    with pytest.raises(UsageError, match="either --text and --out"):
        speak(speech_run, out, "--out_dir", tmp_path)
    with pytest.raises(RecipeError, match="synthesis.speed"):
        speak(speech_run, out, "--speed=0")
    with pytest.raises(ModelError, match="sample_rate 24000, not 8000"):
        speak(speech_run, out, "--vocoder", save_vocos(tmp_path / "vocos")[0])
    soundfile.write(out, np.zeros(8000), 8000)
    with pytest.raises(UsageError, match="would be overwritten"):
        speak(speech_run, out, "--prompt", out)
    with pytest.raises(UsageError, match="is silent"):
        speak(speech_run, tmp_path / "b.wav", "--prompt", out)


def test_vocos_speaks_for_a_model_with_its_mel(speech_run, tmp_path):
    runs.fit([*speech_run.words, "mel.preset=vocos", "train_conf.max_steps=1"], tmp_path)
    folder, theirs = save_vocos(tmp_path / "vocos")
    spoken = Voice.load(tmp_path / "best.pt", device="cpu", vocoder=folder).speak("good", speaker="alto")
    expected = theirs.decode(torch.from_numpy(spoken.mel).T[None])[0]
    torch.testing.assert_close(torch.from_numpy(spoken.samples), expected, atol=1e-5, rtol=0)


def test_a_model_of_labels(regression_run, tmp_path):
    trained = Trained.open(regression_run.folder / "best.pt", torch.device("cpu"))
    speakers = trained.family.data.state["labels"]["speaker"]
    wavs = {
        name: speak(regression_run, tmp_path / "a.wav", "--speaker", name, prompt=False) for name in speakers
    }
    assert len({wav.tobytes() for wav in wavs.values()}) == len(speakers)
    with pytest.raises(UsageError, match="cannot copy a voice.*name a speaker: alto"):
        speak(regression_run, tmp_path / "a.wav")
    with pytest.raises(UsageError, match="Did you mean alto"):
        speak(regression_run, tmp_path / "a.wav", "--speaker=altoo")
    with pytest.raises(UsageError, match="Name a speaker"):
        speak(regression_run, tmp_path / "a.wav", prompt=False)
