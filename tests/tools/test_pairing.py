"""What `prepare` makes of Whisper's transcripts, here given by a script."""

from types import SimpleNamespace

import pytest
import torch

from lockstep.frontend.recordings.cues import Cue
from lockstep.frontend.recordings.pauses import Phrase
from lockstep.tools.preparation.recordings.pairing import paired

PHRASES = [Phrase(0, 1.2, 0.1, 1.1), Phrase(1.2, 2.5, 1.3, 2.3), Phrase(4, 5.5, 4.1, 5.3)]
ALONE = {0: "Radio", 1.2: "Madrid.", 4: "Buenos días."}


def each(task, spans, *_):
    """Heard together, the first phrase gets the words of the second. No second opinion objects."""
    starts = [start for start, _ in spans]
    if task == "checking":
        return ([0.0, 0.0] for _ in spans)
    texts = ALONE | ({0: "Radio Madrid.", 1.2: ""} if {0, 1.2} <= {*starts} else {})
    return ((texts[start], -0.1) for start in starts)


def kept(phrases, script):
    work = SimpleNamespace(phrases=phrases, seconds=60, each=each)
    work.recording = SimpleNamespace(cues=[Cue(line) for line in script])
    work.settings = SimpleNamespace(max_seconds=20, trust_text=False)
    work.models = SimpleNamespace(asr_key="whisper")
    work.span = lambda some: (phrases[some.start].start, phrases[some.stop - 1].end)
    pieces, words = paired(work, "es")
    return [[words[at].text.strip() for at in piece.words] for piece in pieces if not piece.reason]


def test_a_phrase_does_not_keep_the_words_of_its_neighbour():
    for script in ([], ["Radio Madrid.", "Buenos días."]):
        assert kept(PHRASES, script) == [["Radio"], ["Madrid."], ["Buenos", "días."]]


def test_a_last_word_of_which_nothing_was_heard_needs_no_second_opinion():
    assert kept(PHRASES[::2], ["Radio tv.", "Buenos días."]) == [["Buenos", "días."]]


@pytest.mark.parametrize(("language", "order"), [("en", [0, 2, 1]), ("de", [0, 1, 2])])
def test_a_transcript_is_uncertain_by_whisper_and_in_english_by_the_aligner_too(language, order):
    def emissions(letters):
        frames = torch.tensor([each for letter in letters for each in (ord(letter) - 96, 0)])
        return (10.0 * torch.nn.functional.one_hot(frames, 27)).log_softmax(1)

    written = [(" Bring it.", -0.05), (" Ring it.", -0.1), (" Bring it.", -0.3)]
    work = SimpleNamespace(phrases=PHRASES, seconds=60, recording=SimpleNamespace(cues=[]))
    work.each = lambda task, spans, *_: iter(
        [emissions("bringit")] * 3 if task == "recognising" else written[: len(spans)]
    )
    pieces = paired(work, language)[0]
    assert sorted(range(3), key=lambda at: pieces[at].uncertainty) == order
    assert pieces[1].joined(pieces[2]).uncertainty == pieces[order[-1]].uncertainty


def test_chinese_transcripts_are_stored_in_one_script():
    work = SimpleNamespace(phrases=PHRASES[1:], seconds=60, recording=SimpleNamespace(cues=[]))
    work.each = lambda task, spans, *_: iter([("我們來了。", -0.1), ("他们走了。", -0.1)][: len(spans)])
    work.settings = SimpleNamespace(max_seconds=20, trust_text=False)
    work.span = lambda some: (work.phrases[some.start].start, work.phrases[some.stop - 1].end)
    assert "".join(word.text for word in paired(work, "zh")[1]).strip() == "我们来了。他们走了。"
