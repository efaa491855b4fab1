"""A run on Mandarin, from a list of Bert-VITS2's to speech."""

import numpy as np
import pytest
import soundfile

import lockstep
from lockstep.tools import synthesize
from lockstep.tools.core.errors import UsageError
from tests.frontend.corpora import RATE, sound, write_lines
from tests.tools import runs


def test_a_model_hears_tones_and_refuses_what_it_cannot_read(tmp_path):
    lines = []
    for number, text in enumerate(["妈妈骂马。", "你去哪儿?", "涨了15%。", "他说ありがとう", "好"]):
        soundfile.write(tmp_path / f"{number}.wav", sound(number, 1.5), RATE)
        lines.append(f"{number}.wav|ann|ZH|{text}")
    source, folder = write_lines(tmp_path / "a.list", lines), tmp_path / "run"
    words = ["--config=demo", f"--train_data={source}", f"--cv_data={source}", "text.kind=phonemes"]
    runs.fit(words, folder, "train_conf.max_steps=1")
    assert "unreadable_text" in next(folder.glob("skipped_*.tsv")).read_text(encoding="utf-8")
    voice = lockstep.Voice.load(folder, device="cpu")
    mother, scold, marked = (voice.mel(text, speaker="ann") for text in ("妈", "骂", "**妈**"))
    assert np.array_equal(mother, marked) and not np.array_equal(mother, scold)
    words = [f"--checkpoint={folder}", "--speaker=ann", f"--out={tmp_path / 'out.wav'}"]
    with pytest.raises(UsageError, match="'妈' cannot be read as en-us"):
        synthesize.main([*words, "--language=en", "--text=Say 妈."])
    assert not (tmp_path / "out.wav").exists()
