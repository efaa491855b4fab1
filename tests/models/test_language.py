import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lockstep.models import ModelError
from lockstep.models.layers.transformer import rotary_table, rotate
from tests.models.samples import EMBEDDING, SPEECH, VOCAB, build, collate, examples, fit

TOKENS = torch.randint(VOCAB, (3, 9), generator=torch.Generator().manual_seed(0))


def test_rotary_scores_depend_on_distance_alone():
    torch.manual_seed(0)
    table = rotary_table(6, 8, torch.device("cpu"))
    q, k = (rotate(torch.randn(8).expand(1, 6, 1, 8), table)[0, :, 0] for _ in range(2))
    scores = q @ k.T
    assert_close(scores[1:, 1:], scores[:-1, :-1])
    assert scores[0].std() > 0.1


def test_no_position_sees_the_future():
    model, changed = build("gpt"), TOKENS.clone()
    changed[:, 5] = (changed[:, 5] + 1) % VOCAB
    moved = (model.logits(TOKENS) - model.logits(changed)).abs().amax((0, 2))
    assert (moved[:5] == 0).all() and (moved[5:] > 0).all()


def test_every_batch_form_gives_the_next_token_loss():
    model = build("gpt")
    logits = model.logits(TOKENS[:, :-1]).transpose(1, 2)
    pair = (TOKENS[:, :-1], TOKENS[:, 1:])
    for batch in (pair, list(pair), {"input_ids": TOKENS.int()}, {"input_ids": TOKENS, "labels": TOKENS}):
        result = model(batch, "cpu")
        assert_close(result["loss"], F.cross_entropy(logits, TOKENS[:, 1:]))
        assert_close(result["accuracy"], (logits.argmax(1) == TOKENS[:, 1:]).float().mean())
        assert result["weight"] == 24
    real = (torch.arange(9) < 5).expand(3, -1)
    for extra in ({"labels": TOKENS.masked_fill(~real, -100)}, {"attention_mask": real.long()}):
        result = model({"input_ids": TOKENS, **extra}, "cpu")
        assert_close(result["loss"], F.cross_entropy(logits[..., :4], TOKENS[:, 1:5]))
        assert result["weight"] == 12


def test_a_batch_without_targets_weighs_nothing():
    result = build("gpt")((TOKENS, torch.full_like(TOKENS, -100)), "cpu")
    assert result["loss"] == 0 and result["weight"] == 0


def test_gpt_learns_to_count_and_generates_past_its_context():
    rows = (torch.arange(VOCAB)[:, None] + torch.arange(9)) % VOCAB
    model = fit(build("gpt", context=8), lambda: {"input_ids": rows}, 30)
    expected = [(5 + step) % VOCAB for step in range(20)]
    assert model.generate(torch.tensor([3, 4]), 20, temperature=0).tolist() == expected
    assert model.generate(torch.tensor([3, 4]), 20, temperature=9, top_k=1).tolist() == expected
    first, again, other = (model.generate(rows[0], 10, temperature=9, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_speech_lm_learns_a_mapping_that_needs_text_and_speaker():
    rows = [
        {
            "text": torch.tensor(text),
            "embedding": 2 * torch.eye(EMBEDDING)[speaker],
            "speech_token": torch.tensor(text) + 3 * speaker,
        }
        for text in ([2], [3, 2], [4, 2, 3], [2, 4])
        for speaker in (0, 1)
    ]
    batch = collate(rows)
    model = fit(build("speech_lm"), lambda: batch, 60)
    result = model(batch, "cpu")
    assert result["accuracy"] == 1
    assert result["weight"] == batch["speech_token_lengths"].sum() + len(rows)
    for row in rows:
        assert torch.equal(
            model.generate(row["text"], row["embedding"], 9, temperature=0), row["speech_token"]
        )


def test_bad_input_is_named():
    gpt, batch = build("gpt", context=8), collate(examples(2))
    with pytest.raises(ModelError, match="context is 8"):
        gpt((TOKENS, TOKENS), "cpu")
    with pytest.raises(ModelError, match="input_ids"):
        gpt({"tokens": TOKENS}, "cpu")
    with pytest.raises(ModelError, match="at least one token"):
        gpt.generate(TOKENS[0, :0], 3)
    with pytest.raises(ModelError, match="top_k"):
        gpt.generate(TOKENS[0], 3, top_k=-1)
    with pytest.raises(ModelError, match="speech_vocab_size"):
        build("speech_lm")({**batch, "speech_token": batch["speech_token"] + SPEECH}, "cpu")
