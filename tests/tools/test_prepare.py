"""`lockstep prepare` as a user runs it."""

import json
import os
import shutil
import signal
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import torchaudio
from rapidfuzz.distance import Levenshtein

import lockstep
from benchmarks import long_recording as long
from lockstep.frontend.audio import resample
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.errors import BadClip, DataError
from lockstep.frontend.text.phonemes import phonemize
from lockstep.tools import finetune, prepare
from lockstep.tools.core.errors import UsageError
from lockstep.tools.finetuning.corpora import identity_of
from lockstep.tools.preparation.recordings import asr, clips, command, work
from lockstep.tools.preparation.recordings.corrections import Place
from lockstep.tools.preparation.recordings.options import PrepareOptions
from tests.browser import chromium
from tests.checks import every
from tests.cosyvoice.test_speaking import run
from tests.cosyvoice.workshop import Workshop
from tests.frontend.videos import Sound, video
from tests.launch import launch
from tests.tools import prepared as found
from tests.tools.review_page import ENTER, Page

pytestmark = pytest.mark.slow

WHISPER = os.environ.get("LOCKSTEP_TEST_WHISPER", "")
SENTENCES = [
    "The morning train was late again.",
    "We waited on the platform for 20 minutes.",
    "Nobody knew what had happened to it.",
    "A woman with a yellow umbrella asked for the time.",
    "Then the rain began to fall on the roof.",
    "Everyone moved closer to the wall.",
    "At last we saw a light in the distance.",
    "It was only a man on a bicycle.",
]


@pytest.fixture(scope="module")
def speech():
    """The sentences in two of Piper's voices, at 16 kHz."""
    if not WHISPER:
        pytest.skip("set LOCKSTEP_TEST_WHISPER, which allows downloads from Hugging Face")
    import onnxruntime
    from huggingface_hub import hf_hub_download

    spoken = {}
    for name in ("ljspeech", "john"):
        file = f"en/en_US/{name}/medium/en_US-{name}-medium.onnx"
        with open(hf_hub_download("rhasspy/piper-voices", f"{file}.json"), encoding="utf-8") as config:
            ids = json.load(config)["phoneme_id_map"]
        voice = onnxruntime.InferenceSession(hf_hub_download("rhasspy/piper-voices", file))
        for text in SENTENCES:
            tokens = [token for symbol in f"^{phonemize(text, 'en-us')}$" for token in (*ids[symbol], 0)]
            inputs = {"input": [tokens], "input_lengths": [len(tokens)], "scales": np.float32([0, 1, 0])}
            samples = resample(torch.from_numpy(voice.run(None, inputs)[0].ravel()), 22050, long.RATE).numpy()
            spoken.setdefault(name, []).append(long.Spoken(samples, text, name))
    return SimpleNamespace(ann=spoken["ljspeech"], bob=spoken["john"])


@pytest.fixture(scope="module")
def flags(campplus_weights):
    return ["--device=cpu", f"--asr_model={WHISPER}", f"speaker_encoder.weights={campplus_weights}"]


def checksums(folder):
    return {path: zlib.crc32(path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, speech, flags):
    """One run on a story with a script that differs, and on a talk of two voices without any text."""
    source = tmp_path_factory.mktemp("source")
    story, _ = long.build(source / "story.flac", speech.ann, differing=0)
    script = ["The <script>Station", *SENTENCES[:2], "This line was skipped by the reader.", *SENTENCES[3:]]
    (source / "story.txt").write_text("\n".join(script).replace("the wall", "the door"), encoding="utf-16")
    turns = [(speech.ann, speech.bob)[at % 2][at] for at in range(6)]
    talk, _ = long.build(source / "talk.wav", turns, differing=0)
    before, out = checksums(source), tmp_path_factory.mktemp("prepared") / "out"
    prepare.main([str(source), "--out", str(out), "--speaker=ann", *flags])
    assert checksums(source) == before

    def rows(name, *lists):
        return [row for row in long.rows_in(out, *lists) if name in os.path.basename(row["source"])]

    return SimpleNamespace(source=source, out=out, story=story, talk=talk, rows=rows)


def test_a_script_gives_the_sentences_that_are_in_both(prepared):
    rows = prepared.rows("story")
    assert [row["text"] for row in rows] == [SENTENCES[at] for at in (0, 1, 3, 4, 6, 7)]
    for row in rows:
        (truth,) = long.within(prepared.story, row)
        assert truth.text == row["text"]
        assert 0 <= truth.start - row["source_start"] < 0.35 and 0 <= row["source_end"] - truth.end < 0.4
        wav, rate = soundfile.read(prepared.out / row["audio"], dtype="float32")
        assert len(wav) / rate == pytest.approx(row["source_end"] - row["source_start"], abs=1e-3)
        assert float(torchaudio.functional.loudness(torch.from_numpy(wav)[None], rate)) == pytest.approx(
            -23, abs=0.3
        )


def test_what_is_left_out_has_its_reason(prepared):
    rejected = prepared.rows("story", "rejected")
    assert [row["text"] for row in rejected if row["reason"] == "not_spoken"] == [
        "The <script>Station",
        "This line was skipped by the reader.",
    ]
    spoken = {
        row["reason"]: long.within(prepared.story, row)
        for row in rejected
        if row["audio"] and row["source_end"] > 9
    }
    assert spoken == {"not_in_text": [prepared.story[2]], "text_differs": [prepared.story[5]]}
    assert any(
        row["reason"] == "no_speech" and row["source_start"] < 4 < row["source_end"] for row in rejected
    )
    page = (prepared.out / "report.html").read_text()
    listed = found.on_page(page)
    assert "<script>Station" not in page and "The <script>Station" in listed["text"] and "door" in page
    assert set(listed["audio"]) == {row["audio"] for own in found.lists(prepared.out).values() for row in own}


def test_a_run_that_was_cut_off_goes_on_with_the_language_that_it_heard(prepared, flags, tmp_path):
    shutil.copytree(prepared.out / ".work", tmp_path / ".work")
    prepare.main([str(prepared.source), "--out", str(tmp_path), "--speaker=ann", *flags])
    assert long.rows_in(tmp_path) == long.rows_in(prepared.out)


def test_two_voices_without_text_are_told_apart_and_transcribed(prepared):
    rows = prepared.rows("talk")
    assert [long.within(prepared.talk, row) for row in rows] == [[truth] for truth in prepared.talk]
    assert [row["speaker"] for row in rows] == ["ann", "ann_2"] * 3
    assert {row["speaker"] for row in prepared.rows("story")} == {"ann"}
    figures = long.transcribed(
        prepared.talk, prepared.rows("talk"), prepared.rows("talk", "rejected"), WHISPER
    )
    assert figures["came_out"] == 1 and figures["wer"] <= figures["wer_on_true_clips"] + 0.05  # two words


def test_the_folder_is_both_the_training_and_the_cv_data(prepared):
    for name, train in (("train", True), ("cv", False)):
        corpus, rows = Corpus.load(prepared.out, train=train), long.rows_in(prepared.out, name)
        assert rows and not corpus.skipped
        found = [tuple(corpus.utterance(at)) for at in range(len(corpus))]
        assert found == sorted((row["utt"], row["text"], row["speaker"]) for row in rows)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, speech):
    """A lecture with subtitles, and a folder of short clips of which some are bad."""
    source = tmp_path_factory.mktemp("mixed")
    truths, cues = long.build(source / "lecture.mp3", speech.ann[:5], differing=0)
    (source / "lecture.en.srt").write_text(long.subtitles(cues))
    (source / "bob").mkdir()
    own, other = [each.samples / abs(each.samples).max() / 2 for each in speech.bob], speech.ann[3].samples
    hiss = np.random.default_rng(0).normal(0, 1, 40000)
    made = {
        "good": own[0],
        "quiet": own[1] / 100,
        "integers": own[2] * 32768,
        "padded": np.concatenate([hiss / 1e4, own[3], hiss / 1e4]),
        "fine": own[4],
        "clipped": (own[5] * 6).clip(-1, 1),
        "noisy": own[6] + hiss[: len(own[6])] * own[6].std() * 0.7,
        "two_speakers": np.concatenate([own[7], own[0], other]),
        "other_speaker": other,
    }
    for name, samples in made.items():
        soundfile.write(source / "bob" / f"{name}.wav", samples, long.RATE, "FLOAT")
    (source / "bob" / "unreadable_audio.wav").write_text("no audio")
    for path in list((source / "bob").iterdir()):
        path.with_suffix(".txt").write_text(f"It is {path.stem}.")
    return SimpleNamespace(source=source, truths=truths)


def killed_at_the_tenth_clip(argv):
    write, calls = clips.write_audio, []

    def dying(*args):
        calls.append(args)
        if len(calls) == 10:
            os.kill(os.getpid(), signal.SIGKILL)
        write(*args)

    clips.write_audio = dying
    prepare.main(argv)


@pytest.fixture(scope="module")
def trusted(tmp_path_factory, mixed, flags):
    out = tmp_path_factory.mktemp("trusted") / "out"
    argv = [str(mixed.source), "--trust_text", *flags, "--asr_model=/none", "--out"]
    prepare.main([*argv, str(out)])
    return SimpleNamespace(out=out, argv=argv)


def test_trusted_subtitles_need_no_recogniser_and_short_clips_get_the_same_checks(mixed, trusted):
    rows = long.rows_in(trusted.out)
    figures = long.scored(mixed.truths, [row for row in rows if row["source"].endswith(".mp3")])
    assert (figures["came_out"], figures["wrong_text"], figures["most_speech_cut_ms"]) == (1, [], 0)
    kept = {row["utt"]: row for row in rows if row["speaker"] == "bob"}
    assert set(kept) == {"good", "quiet", "integers", "padded", "fine"}
    assert 2.2 < kept["padded"]["source_start"] < 2.6
    assert every(0.03 < soundfile.read(trusted.out / row["audio"])[0].std() < 0.1 for row in kept.values())
    rejected = [row for row in long.rows_in(trusted.out, "rejected") if "/bob/" in row["source"]]
    assert len(rejected) == 5 and every(row["utt"] == row["reason"] for row in rejected)


def test_two_ranks_finish_a_killed_run_with_the_same_corpus(tmp_path, trusted):
    argv = [*trusted.argv, str(tmp_path / "out")]
    assert launch(killed_at_the_tenth_clip, 1, argv, check=False).codes == [-signal.SIGKILL]
    done = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*.flac")}
    assert len(done) == 9 and not (tmp_path / "out" / "train.jsonl").exists()
    launch(prepare.main, 2, argv)
    assert sum(path.stat().st_mtime_ns == time for path, time in done.items()) >= 8
    for name in ("train.jsonl", "cv.jsonl", "rejected.jsonl"):
        assert (tmp_path / "out" / name).read_text() == (trusted.out / name).read_text()


def in_short_sections(out, source, options, failing_rank=None):
    """Return the clips that this rank has written."""
    work._SECTION, written, write = 3.0, [], clips.write_audio

    def failing(*_):
        raise BadClip("truncated_audio", "it has changed")

    clips.write_audio = lambda path, *args: written.append(path.name) or write(path, *args)
    if failing_rank == os.environ["RANK"]:
        clips.paired = failing
    command.prepare(PrepareOptions((str(source),), out, **options))
    return written


def test_ranks_share_one_long_recording_and_give_the_same_corpus(tmp_path):
    source = found.record(tmp_path / "talk.wav", phrases=found.PHRASES * 3)
    options = {"trust_text": True, "speaker_weights": "untrained", "device": "cpu", "max_seconds": 2}

    def made(name, ranks, *more):
        written = launch(in_short_sections, ranks, tmp_path / name, source, options, *more).results
        sounds = sorted(checksums(tmp_path / name / "clips").values())
        return written, (found.lists(tmp_path / name), sounds)

    (alone,), expected = made("1", 1)
    assert len(found.kept(expected[0])) >= 6
    for ranks in (2, 3):
        written, corpus = made(str(ranks), ranks)
        assert corpus == expected and every(written) and sorted(sum(written, [])) == sorted(alone)
    assert made("failing", 2, "1")[1] == expected  # A rank that meets a fault alone holds no other up.


#: By a phrase's loudness: what Whisper writes, its log-probability, and what the aligner hears.
HEARD = {
    1: ("Good night.", -0.2, "goodnight"),
    2: ("Good day.", -0.01, "quickwalk"),
    3: ("Good luck.", -0.1, "goodluck"),
    4: ("Good work.", -0.4, "goodwork"),
}


def transcribed_in_short_sections(out, source, corrections):
    """Return how many phrases this rank has transcribed and aligned, with models that go by HEARD."""
    counts = {"transcribed": 0, "aligned": 0}

    def heard(task, phrases):
        counts[task] += len(phrases)
        return [HEARD[round(10 * float(phrase.abs().max()))] for phrase in phrases]

    def transcribe(phrases, _):
        return [asr.Transcript(f" {text}", chance) for text, chance, _ in heard("transcribed", phrases)]

    def emissions(phrases):
        frames = ([n for x in letters for n in (ord(x) - 96, 0)] for *_, letters in heard("aligned", phrases))
        return [(10.0 * torch.eye(27)[own]).log_softmax(1) for own in frames]

    work._SECTION = 3.0
    work.Transcriber = lambda *_: SimpleNamespace(transcribe=transcribe)
    work.CtcAligner = lambda *_: SimpleNamespace(emissions=emissions)
    options = {"language": "en", "speaker_weights": "untrained", "device": "cpu", "max_seconds": 2}
    command.prepare(PrepareOptions((str(source),), out, corrections=corrections, **options))
    return counts


def test_ranks_share_a_transcription_and_give_the_same_review(tmp_path):
    (samples, cues), source = found.speech(phrases=["good-morning"] * 8, pause=1.2), tmp_path / "talk.wav"
    for number, (_, start, end) in enumerate(cues):
        phrase = samples[round(start * found.RATE) : round(end * found.RATE)]
        phrase *= (number % 4 + 1) / 10 / abs(phrase).max()
    soundfile.write(source, samples, found.RATE)

    def made(ranks, *corrections):
        out = tmp_path / str(ranks)
        counts = launch(transcribed_in_short_sections, ranks, out, source, corrections).results
        return counts, found.on_page((out / "report.html").read_text())

    (alone,), page = made(1)
    assert alone == {"transcribed": 8, "aligned": 8}
    assert page["text"] == [HEARD[loudness][0] for loudness in (2, 2, 4, 4, 1, 1, 3, 3)]
    counts, shared = made(2)
    assert shared == page and every(count for own in counts for count in own.values())
    assert {task: sum(own[task] for own in counts) for task in alone} == alone

    place = {key: page[key][0] for key in Place._fields}
    saved = tmp_path / "saved.jsonl"
    saved.write_text(json.dumps({"place": place, "goes_to": "kept", "changes": {"text": "Quick walk."}}))
    counts, reviewed = made(2, saved)
    assert counts == [{"transcribed": 0, "aligned": 0}] * 2
    assert reviewed["text"] == [*page["text"][1:], "Quick walk."]
    assert "Quick walk." in found.texts(found.lists(tmp_path / "2"))


def test_more_recordings_and_other_flags_need_no_second_transcription(prepared, flags, tmp_path, monkeypatch):
    out, source = (
        shutil.copytree(prepared.out, tmp_path / "out"),
        shutil.copytree(prepared.source, tmp_path / "in"),
    )
    soundfile.write(source / "quiet.wav", np.zeros(16000), 16000)
    for model in (asr.Transcriber, asr.CtcAligner):
        monkeypatch.setattr(model, "__init__", lambda *_: pytest.fail("an ASR model was loaded"))
    prepare.main(
        [str(source), "--out", str(out), "--speaker=eve", "--language=en", "--max_seconds=15", *flags]
    )
    assert [row["text"] for row in long.rows_in(out)] == [row["text"] for row in long.rows_in(prepared.out)]
    assert {(row["speaker"], row["language"]) for row in long.rows_in(out)} == {
        ("eve", "en"),
        ("eve_2", "en"),
    }


def test_a_tag_passes_the_check_with_its_sound_and_a_wrong_word_does_not(tmp_path, speech, flags):
    (source := tmp_path / "ann").mkdir()
    words = [each.samples for each in speech.ann]
    aside = np.concatenate([words[0], words[5][:12000]])  # What the tag stands for is any sound.
    made = {
        "tagged": (aside, f"{SENTENCES[0]} <laugh>"),
        "untagged": (aside, SENTENCES[0]),
        "stressed": (words[7], "[breath] It was <strong>only</strong> a man on a bicycle."),
        "wrong": (words[4], "Then the snow began to fall on the street. [laughter]"),
    }
    for name, (samples, text) in made.items():
        soundfile.write(source / f"{name}.wav", samples, long.RATE)
        (source / f"{name}.txt").write_text(text)
    prepare.main([str(source), "--out", str(tmp_path / "out"), "--language=en", *flags])
    kept = {row["utt"]: row for row in long.rows_in(tmp_path / "out")}
    assert {name: row["text"] for name, row in kept.items()} == {
        name: made[name][1] for name in ("tagged", "stressed")
    }
    assert kept["tagged"]["source_end"] == pytest.approx(len(aside) / long.RATE, abs=0.05)


def test_mistakes_are_refused_before_any_work(tmp_path):
    (source := tmp_path / "source").mkdir()
    soundfile.write(source / "a.wav", np.zeros(16000), 16000)
    (source / "a.txt").write_text("Hello.")
    before, out = checksums(tmp_path), str(tmp_path / "out")
    for argv, message in (
        ([source, "--out", source / "out"], "lies in the source"),
        ([source / "a.wav", "--out", source], "did not make it"),
        ([source / "a.txt", "--out", out], "is the text of a.wav"),
        ([source / "b.wav", "--out", out], "b.wav does not exist"),
        ([source, "--out", out, "data.max_seconds=9"], "means nothing to prepare"),
        ([source, "--out", out, "--max_seconds=60"], "from 2 to 28"),
    ):
        with pytest.raises((UsageError, DataError), match=message):
            prepare.main(list(map(str, argv)))
    assert checksums(tmp_path) == before


@pytest.mark.gpu
def test_a_gpu_gives_the_clips_of_a_cpu(tmp_path, prepared, flags):
    prepare.main(
        [str(prepared.source), "--out", str(tmp_path / "out"), "--speaker=ann", *flags, "--device=cuda"]
    )
    assert long.rows_in(tmp_path / "out") == long.rows_in(prepared.out)


def from_a_video_to_speech(shop, words):
    printed = run(finetune, *words)
    voice = lockstep.Voice.load(words[words.index("--out") + 1], device="cpu")
    return printed, voice.speakers, voice.speak("abcd").samples.std()


def test_finetune_goes_from_a_video_without_a_script_to_speech_and_trains_on_a_review(
    speech, flags, tmp_path
):
    (tmp_path / "shop").mkdir()
    shop = Workshop.build(tmp_path / "shop", 2)
    shop.yaml.write_text(shop.yaml.read_text().replace("token_max_length: 40", "token_max_length: 200"))
    (data := tmp_path / "ann").mkdir()

    def record(name, sentences):
        samples = np.concatenate([np.pad(each.samples, (0, long.RATE)) for each in sentences])
        video(data / name, [Sound({1: samples}, "aac", long.RATE)], 1 + len(samples) / long.RATE)

    def tune(*more):
        words = ["--pretrained", shop.pretrained, "--data", data, "--out", tmp_path / "voice", *more, *flags]
        words += [
            "--measures=similarity",
            "loader.num_workers=0",
            "data.max_seconds=4",
            "data.max_frames=400",
        ]
        return shop.launch(from_a_video_to_speech, 1, [*words, "train_conf.max_epoch=1"]).results[0]

    record("talk.mp4", speech.ann[:6])
    printed, speakers, loudness = tune()
    corpus = tmp_path / "voice.work/data"
    assert speakers == ["ann"] and loudness > 0 and "voice is ready" in printed
    # whisper-tiny mishears a word here and there, and which one depends on the version of the AAC encoder.
    for row, sentence in zip(found.kept(found.lists(corpus)), SENTENCES[:6], strict=True):
        assert Levenshtein.normalized_distance(row["text"].lower(), sentence.lower()) < 0.15
    before_training, _, after = printed.partition("Training in")
    for part in (before_training, after):
        assert "6 clips that nobody has reviewed" in part and f"{corpus}/report.html" in part

    wrong, dropped, edited = found.lists(corpus)["train"][:3]
    with chromium() as browser:
        page = Page(browser, corpus, tmp_path / "Downloads")
        page.go_to(wrong["text"])
        page.retype("The corrected train was late again." + ENTER)
        page.go_to(dropped["text"])
        page.press("d")
        saved = page.save()
    found.edit(corpus, edited["utt"], text="This was edited in its list.")
    record("then.mp4", speech.ann[6:])
    printed = tune("--corrections", saved)[0]
    assert "voice.work/llm-2" in printed and "5 clips that nobody has reviewed" in printed
    texts = found.texts(found.lists(corpus))
    assert len(texts) == 7 and "This was edited in its list." in texts and dropped["text"] not in texts
    # With one CV clip in the corpus, the fine-tune has held out another in lists of its own.
    trained_on = Corpus.load(tmp_path / "voice.work/lists/train.jsonl")
    texts = trained_on.table["text"].to_pylist()
    assert "The corrected train was late again." in texts and not {wrong["text"], dropped["text"]} & {*texts}
    inputs = json.loads((tmp_path / "voice.work/finetune.json").read_text())["runs"]["llm-2"]["inputs"]
    assert inputs["data"]["train"] == identity_of(trained_on)
