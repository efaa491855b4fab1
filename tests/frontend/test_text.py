import json

import pytest
import yaml

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.errors import DataError
from lockstep.frontend.text.vocabulary import TextConfig, Vocabulary
from tests.frontend.corpora import MEL, write_jsonl


def test_characters_ignore_how_accents_and_spaces_are_spelt():
    vocabulary = Vocabulary("characters", " aé")
    assert vocabulary.encode("\ufeff a\t\u00a0e\u0301\u200bx\r\n") == [3, 2, 4, 1]
    assert vocabulary.unknown("xayx") == ["x", "y"]
    assert len(vocabulary) == 5


def test_tokens_are_learnt_from_the_corpus_and_keep_their_ids_when_extended(tmp_path, rows):
    source = write_jsonl(tmp_path, [{**rows[0], "text": "HH AH0  no"}, {**rows[1], "text": "AH0 007"}])
    learnt = Corpus.load(source, mel=MEL, text=TextConfig(kind="tokens")).vocabulary()
    assert learnt.symbols == ("007", "AH0", "HH", "no")
    grown = learnt.extended(Vocabulary("tokens", ["AA", "HH"]))
    assert grown.encode("HH AA 007 ZH") == [4, 6, 2, 1]
    assert Vocabulary.from_dict(yaml.safe_load(yaml.safe_dump(grown.to_dict()))) == grown
    with pytest.raises(DataError, match="cannot grow"):
        learnt.extended(Vocabulary("characters", "a"))


def test_a_stored_tokenizer_needs_no_file_and_neither_pads_nor_truncates(tmp_path, rows):
    pytest.importorskip("tokenizers")
    description = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"plain": 0, "words": 1, "[UNK]": 2}, "unk_token": "[UNK]"},
    }
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(description), encoding="utf-8-sig")
    config = TextConfig(kind="tokenizer", tokenizer=str(path))
    stored = Corpus.load(write_jsonl(tmp_path, rows), mel=MEL, text=config).vocabulary().to_dict()
    path.write_text("{}")
    vocabulary = Vocabulary.from_dict(yaml.safe_load(yaml.safe_dump(stored)))
    assert vocabulary.encode("words plain other words") == [3, 2, 1, 3]
    assert (len(vocabulary), vocabulary.unknown("plain other")) == (5, ["other"])
    with pytest.raises(DataError, match="tokenizer.json"):
        Vocabulary.empty(config)


@pytest.mark.parametrize("stored", [{"format_version": 2}, {"format_version": 1, "kind": "tokens"}, []])
def test_a_foreign_vocabulary_is_refused(stored):
    with pytest.raises(DataError, match="stored vocabulary"):
        Vocabulary.from_dict(stored)
