"""Seed-TTS-eval's meta.lst as a list of requests, and that benchmark's word error rate."""

import pytest

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.errors import DataError
from lockstep.tools.core.errors import UsageError
from lockstep.tools.inference.request_lists import SpeechRequest, read_requests
from lockstep.tools.scoring.seed_wer import seed_wer
from tests.tools.runs import CORPUS


def requests_in(folder, text):
    (folder / "prompts").mkdir()
    (folder / "prompts" / "p.wav").touch()
    (folder / "meta.lst").write_text(text)
    return read_requests(folder / "meta.lst", folder / "out", SpeechRequest("", None, {}, folder), False)


def test_every_form_of_a_line_is_read_as_the_benchmark_reads_it(tmp_path):
    prompt = tmp_path / "prompts" / "p.wav"
    lines = [
        'a|"Yes," he said.',
        "b.wav|你好|prompts/p.wav",
        f"c|Before.|{prompt}|After.",
        "d.wav|Before.|prompts/p.wav|After.|wavs/d.wav",
        "e | | prompts/p.wav | After. |",
    ]
    requests = requests_in(tmp_path, "\r\n".join(lines))
    assert [
        (each.out.name, each.text, each.prompt, each.options, each.ground_truth) for each in requests
    ] == [
        ("a.wav", '"Yes," he said.', None, {}, ""),
        ("b.wav", "你好", prompt, {}, ""),
        ("c.wav", "After.", prompt, {"prompt_text": "Before."}, ""),
        ("d.wav.wav", "After.", prompt, {"prompt_text": "Before."}, "wavs/d.wav"),
        ("e.wav", "After.", prompt, {}, ""),
    ]


def test_the_quotes_of_a_spreadsheet_are_no_part_of_a_field(tmp_path):
    (request,) = requests_in(tmp_path, '"a"|"Say ""no""."')
    assert (request.out.name, request.text) == ("a.wav", 'Say "no".')


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("b", "the line has 1 field"),
        ("b|x|prompts/p.wav|y|z.wav|more", "the line has 6 fields"),
        ("b|x|prompts/p.wav|this|or that", "the ground_truth 'or that' is no audio file"),
        ("b|Dr. No|Doctor No", "the prompt 'Doctor No' is no audio file"),
        ("b|Before.|prompts/p.wav|", "the text is empty"),
        ("b|x|prompts/q.wav|y", "there is no prompt prompts/q.wav"),
        ("Good night.|b", "the utt 'Good night.' looks like the text"),
        ("a|Again.", "the utt 'a' is there twice"),
    ],
)
def test_a_wrong_line_is_named(tmp_path, line, message):
    with pytest.raises(UsageError, match=f"meta.lst:2: {message}"):
        requests_in(tmp_path, f"a|Hello.\n{line}\n")


def table(path, line):
    texts = ["We asked twenty people.", "The boy had left at noon.", "Nobody saw it coming."]
    rows = (
        line.format(n=n, audio=CORPUS / "audio" / f"alto_good_{n}.flac", text=texts[n], other=texts[n - 1])
        for n in range(3)
    )
    path.write_text("\n".join(rows))
    return path


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("meta.lst", "u{n}|{text}|{audio}"),
        ("meta.lst", "u{n}|good|{audio}|no"),
        ("hardcase.lst", "u{n}|我们问了很多人{n}|{audio}|男孩中午就走了"),
        ("test.txt", "u{n}|{other}|{audio}|{text}"),
        ("non_para_reconstruct_meta.lst", "u{n}|{other}|{audio}|{text}|wavs/u{n}.wav"),
    ],
)
def test_a_meta_list_is_no_corpus(tmp_path, name, line):
    with pytest.raises(DataError, match="Seed-TTS-eval.* --requests") as refusal:
        Corpus.load(table(tmp_path / name, line))
    assert "data.columns" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("meta.lst", "alto_good_{n}|{text}|{audio}"),
        ("list.txt", "u{n}|{text}|{audio}"),
        ("list.txt", "u{n}|ann|{audio}|{text}"),
        ("list.txt", "u{n}|{text}|{audio}|{text}"),
    ],
)
def test_a_corpus_with_its_audio_in_third_place_stays_one(tmp_path, name, line):
    assert len(Corpus.load(table(tmp_path / name, line), check=False)) == 3


# The rates are those that the benchmark's run_wer.py gives.
@pytest.mark.parametrize(
    ("text", "heard", "language", "rate"),
    [
        ("He didn’t pay twenty dollars.", "he didn't pay $20", "en", 0.6),
        ("A well-known, old man.", "a well known old man", "en", 0.5),
        ("Red cat!", "red cat on and on and on", "en", 2.5),
        ("Red cat!", "", "en", 1),
        ("“Wait — no…” she said", "WAIT, no. She  said", "", 0),
        ("ten\xa0km away", "ten km away", "en", 1),
        ("你好，世界！", "你 好 世 间", "", 0.25),
        ("他说：“这里没有问题。”", "他說這裡沒有問題", "zh", 0),
        ("我用Python写了2个", "我用 python 写了两个", "zh-CN", 2 / 12),
        ("三公尺", "三公尺", "zh", 2 / 3),
        ("OK, go", "ok go", "zh", 0.5),
    ],
)
def test_the_benchmarks_word_error_rate(text, heard, language, rate):
    pytest.importorskip("zhconv")
    assert seed_wer(text, heard, language) == {"seed_wer": (pytest.approx(rate), 1)}


def test_a_text_without_words_has_no_rate():
    assert seed_wer("…!", "you", "en") == {}
