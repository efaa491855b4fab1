"""`lockstep serve` with a `codec_lm`."""

import pytest

import lockstep
from tests.codec_lm import parts
from tests.tools import runs
from tests.tools.served import check_a_crowd, heard, openai, served

pytestmark = pytest.mark.slow


def test_callers_get_what_each_gets_alone(tmp_path):
    words = parts.arguments(parts.corpora(tmp_path), parts.save_lm(tmp_path / "lm"))
    runs.fit(words, tmp_path / "run", "train_conf.max_steps=1")
    named = f"codec.name={parts.TOY}"
    voice = lockstep.Voice.load(tmp_path / "run", overrides=[named], device="cpu")
    with served("--checkpoint", tmp_path / "run", named) as client:
        check_a_crowd(client, voice, ["no", "Yes. No."], "alto")
        assert heard(client, "no", "bass", speed=1.0).any()
        with pytest.raises(openai.BadRequestError, match="takes no speed"):
            heard(client, "no", "bass", speed=1.5)
