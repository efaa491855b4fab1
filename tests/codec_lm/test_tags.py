"""`model.new_tokens` in `codec_lm`, against plain transformers."""

import pytest
import torch

from lockstep.tools.core.networks import CPU
from lockstep.tools.core.trained import Trained
from tests.codec_lm import parts
from tests.codec_lm.test_family import HEAD, LORA, NAMED, TABLE, exported
from tests.tools import runs
from tests.tools.test_tags_and_languages import LAUGH, corpus

pytestmark = [pytest.mark.slow, parts.NEW_TRANSFORMERS]


@pytest.mark.parametrize("tied", [True, False])
def test_tags_train_under_lora_and_move_no_id_from_one_fine_tune_to_the_next(tmp_path, tied):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    words = parts.arguments(parts.corpora(tmp_path), parts.save_lm(tmp_path / "lm", tied))
    words[words.index("--train_data") + 1] = str(corpus(tmp_path / "a.jsonl", ["[laugh] no", "yes"] * 3))
    runs.fit(words, tmp_path / "first", LAUGH, *LORA, "train_conf.max_steps=2")
    first = exported(tmp_path / "first", tmp_path / "one", *NAMED)
    known = AutoTokenizer.from_pretrained(first).get_vocab()
    assert known["[laugh]"] == 96 + 4 + 16 == len(known) - 1

    data = corpus(tmp_path / "b.jsonl", ["<sigh> no", "yes"] * 3)
    for number, source in enumerate((first, tmp_path / "first")):
        words = ["--pretrained", source, "--train_data", data, "--device=cpu", 'model.new_tokens=["<sigh>"]']
        words += [*NAMED, *LORA, "train_conf={max_steps: 4, save_per_step: 2}", "listening.utterances=0"]
        runs.fit(list(map(str, words)), run := tmp_path / f"second{number}")
        early, late = runs.weights(run, 2), runs.weights(run)
        assert 0 < (late[TABLE] - early[TABLE])[-1].abs().max() < late[TABLE][-1].abs().max() < 0.2
        assert torch.equal(late[TABLE], late[HEAD]) == tied and late[HEAD].isfinite().all()

        out = exported(run, tmp_path / f"two{number}", *NAMED)
        tokenizer = AutoTokenizer.from_pretrained(out)
        assert tokenizer.get_vocab() == known | {"<sigh>": len(known)}
        ids = tokenizer.encode("a[laugh]<sigh>", add_special_tokens=False)
        assert ids[1:] == [len(known) - 1, len(known)]
        assert Trained.open(out, CPU, overrides=NAMED).family.tokenize("a[laugh]<sigh>", "") == ids
        assert len(AutoModelForCausalLM.from_pretrained(out).get_input_embeddings().weight) == len(known) + 1
