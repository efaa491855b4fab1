"""A model's own tags go through normalisation, scripts and error rates as they are written."""

import random

import pytest
from pydantic import ValidationError

from lockstep.frontend.recordings.scripts import cues_of
from lockstep.frontend.recordings.words import words_of
from lockstep.frontend.text.speaking import pieces_of
from lockstep.frontend.text.vocabulary import UNKNOWN, TextConfig, Vocabulary
from lockstep.tools.core.tags import NewTokens
from lockstep.tools.scoring.error_rates import error_rates
from tests.codec_lm.parts import save_tokenizer

TAGS = ["[laugh]", "<sigh>", "</sigh>", "[clears throat]", "[S2]", "<|ja|>", "[смех]"]
WORDS = ["Dr.", "Lee", "has", "12", "cats,", "and", "$3.", "Why?", "well"]


def learnt(vocabulary, texts):
    normalized = [vocabulary.checked_normalized(text) for text in texts]
    return vocabulary.with_symbols(sorted(vocabulary.symbols_in(normalized)))


@pytest.fixture(params=["characters", "phonemes", "tokens", "tokenizer"])
def empty(request, tmp_path):
    if request.param == "phonemes":
        pytest.importorskip("phonemizer")
    if request.param == "tokenizer":
        save_tokenizer(tmp_path)
    path = str(tmp_path) if request.param == "tokenizer" else None
    return Vocabulary.empty(TextConfig(kind=request.param, tokenizer=path))


def test_each_tag_is_one_symbol_in_training_and_in_speech_and_no_id_moves(empty):
    draw = random.Random(0)
    old = learnt(empty, [" ".join(WORDS)])
    texts = [["well", *draw.choices([*WORDS, *TAGS], k=draw.randint(1, 8))] for _ in range(60)]
    new = old.extended(learnt(empty.with_tags(TAGS), map(" ".join, texts)))
    new = Vocabulary.from_dict(new.to_dict())
    assert new.encode(" ".join(WORDS)) == old.encode(" ".join(WORDS))
    for words in texts:
        text, expected = " ".join(words), [word for word in words if word in TAGS]
        trained, spoken = new.encode(text), [each for piece in pieces_of(new, text) for each in piece.ids]
        assert new.lengths([new.normalized(text)]) == [len(trained)] and UNKNOWN not in trained
        for ids in (trained, spoken):
            tags = [each for each in ids if new.symbol(each) in TAGS]
            assert list(map(new.symbol, tags)) == expected
            assert all(len(old) <= each < len(new) for each in tags)


def test_a_tag_takes_no_word_and_no_mark_from_its_sentence():
    pytest.importorskip("phonemizer")
    plain = Vocabulary.empty(TextConfig(kind="phonemes"))
    assert plain.with_tags(TAGS).normalized("Is it 12 [S2]?") == plain.normalized("Is it 12?")[:-1] + " [S2]⟩"


@pytest.mark.parametrize("tag", TAGS)
def test_a_listed_tag_stays_in_a_script_and_is_no_word(tag):
    cues = cues_of(f"We have two {tag} cats. [door slams]\nAnd a dog.", [tag])
    assert [cue.text for cue in cues] == [f"We have two {tag} cats.", "And a dog."]
    assert "".join(word.letters for word in words_of(cues, "en")) == "wehavetwocatsandadog"
    assert error_rates(cues[0].text, "we have two cats", "en", str.lower)["cer"][1] == len("wehavetwocats.")


@pytest.mark.parametrize(
    ("given", "message"),
    [(["laugh"], "is no tag"), ([["laugh"]], "in quotes"), ("[laugh]", "in quotes"), (["<em>"], "HTML")],
)
def test_what_cannot_be_a_tag_is_refused(given, message):
    with pytest.raises(ValidationError, match=message):
        NewTokens(new_tokens=given)


@pytest.mark.parametrize("line", ["[scoff]: Hi there.", "[scoff] ANN: Hi there.", "ANN [scoff]: Hi there."])
def test_a_listed_tag_outlasts_the_label_of_a_speaker(line):
    cues = cues_of(f"{line}\n\nANN: Hello.\n\nBOB: Well.", ["[scoff]"])
    assert cues[0].text == "[scoff] Hi there." and cues[0].speaker != "scoff"
