"""Corpora as they are downloaded, or as they come from another machine."""

import json
import os

import pytest
import soundfile

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.corpus.formats.timed_labels import without_times
from lockstep.frontend.errors import DataError
from tests.frontend.corpora import MEL, RATE, load, sound, write_lines

TEXTS = ["The kettle is on.", "Mira paid 12, then left.", "We walk.", "Rain fell all night."]
SPEAKERS = ["p225", "p226"] * 2


def build(root, audio, files):
    """Four clips. A template has {n}, {s} for the speaker, {t} for the text, and {k}, which repeats."""
    paths = []
    for number, (text, speaker) in enumerate(zip(TEXTS, SPEAKERS, strict=True)):
        values = {"n": number, "k": number // 2, "s": speaker, "t": text}
        for template in audio.split():
            paths.append(root / template.format(**values))
            paths[-1].parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(paths[-1], sound(number, 0.6), RATE)
        for name, line in files.items():
            path = root / name.format(**values)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(line.format(**values) + "\n")
    return paths[:: len(audio.split())]


# The source, the audio, the other files, and whether the speakers can be known.
LAYOUTS = {
    "VCTK 0.80": ("", "wav48/{s}/{s}_{n}.wav", {"txt/{s}/{s}_{n}.txt": "{t}", "README.txt": "Hi"}, True),
    "VCTK 0.92": (
        "", "wav48_trimmed/{s}/{s}_{n}_mic1.flac wav48_trimmed/{s}/{s}_{n}_mic2.flac",
        {"txt/{s}/{s}_{n}.txt": "{t}"}, True,
    ),
    "L2-ARCTIC": ("", "{s}/wav/a{k}.wav", {"{s}/transcript/a{k}.txt": "{t}"}, True),
    "two flat folders": ("", "wavs/{n}.wav", {"texts/{n}.txt": "{t}"}, False),
    "splits": ("", "train-clean-100/{s}/{k}.wav", {"train-clean-100/{s}/{k}.lab": "{t}"}, True),
    "a split alone": ("", "train/{n}.wav", {"train/{n}.lab": "{t}"}, False),
    "JSON beside": ("", "x/{n}.flac", {"x/{n}.json": '{{"text": "{t}", "spk": "{s}", "start": 9}}'}, True),
    "AISHELL-1": ("text/all.txt", "wav/train/{s}/B{n}.wav", {"text/all.txt": "B{n} {t}"}, True),
    "AISHELL-3": ("", "train/wav/{s}/B{n}.wav", {"train/content.txt": "B{n}.wav\t{t}"}, True),
    "MLS": ("", "audio/{s}/7/{s}_7_{n}.flac", {"transcripts.txt": "{s}_7_{n}\t{t}"}, True),
    "VIVOS": ("", "waves/{s}/R{n}.wav", {"prompts.txt": "R{n} {t}", "genders.txt": "{s} f"}, True),
    "JSUT": ("", "wav/B_{n}.wav", {"transcript_utf8.txt": "B_{n}:{t}"}, False),
    "JVS": ("", "{s}/all/wav24kHz16bit/V{k}.wav", {"{s}/all/transcripts_utf8.txt": "V{k}:{t}"}, True),
    "ARCTIC": ("", "{s}/wav/a{k}.wav", {"{s}/etc/txt.done.data": '( a{k} "{t}" )'}, True),
    "M-AILABS": ("", "book_{s}/wavs/b{n}.wav", {"book_{s}/metadata.csv": "b{n}|{t}|{t}"}, False),
    "Baker": ("", "Wave/{n}.wav", {"Prosody/0-3.txt": "{n}\t{t}\n\txiao3 mao1"}, False),
    "Windows": ("a.list", "x/{s}/{k}.wav", {"a.list": "C:\\Me Too\\x\\{s}\\{k}.wav|{s}|{t}"}, True),
    "Windows' case": ("a.list", "wavs/c{n}.wav", {"a.list": ".\\Wavs\\C{n}.WAV|{t}"}, False),
    "Windows' Kaldi": ("", "wavs/{n}.wav", {"wav.scp": "{n} D:\\wavs\\{n}.wav", "text": "{n} {t}"}, False),
    "a notebook's": ("a.txt", "wavs/{n}.wav", {"a.txt": "/content/drive/wavs/{n}.wav|{t}"}, False),
    "VITS": ("lists/a.txt", "wavs/{n}.wav", {"lists/a.txt": "DUMMY1/{n}.wav|{t}"}, False),
}  # fmt: skip


@pytest.mark.parametrize(("source", "audio", "files", "named"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_clip_gets_its_own_text_and_speaker(tmp_path, source, audio, files, named):
    paths = build(tmp_path, audio, files)
    corpus = load(tmp_path / source)
    found = {os.path.normpath(row["path"]): (row["text"], row["speaker"]) for row in corpus.table.to_pylist()}
    wanted = zip(map(str, paths), TEXTS, SPEAKERS, strict=True)
    assert found == {path: (text, speaker * named) for path, text, speaker in wanted}
    assert set(corpus.skipped) <= {"duplicate"}


def test_a_missing_file_is_not_replaced_by_another_speakers(tmp_path):
    paths = build(tmp_path, "{s}/{k}.wav", {"a.list": "D:\\x\\{s}\\{k}.wav|{t}"})
    paths[3].unlink()
    corpus = load(tmp_path / "a.list")
    assert corpus.skipped == {"missing_audio": 1} and TEXTS[3] not in corpus.table["text"].to_pylist()
    soundfile.write(paths[3], sound(3, 0.6), RATE)
    assert len(load(tmp_path / "a.list")) == 4


@pytest.mark.parametrize(
    ("audio", "files", "message"),
    [
        ("{s}/{k}.wav", {"a.txt": "{k}.wav|{t}"}, "may be .*0.wav or .*0.wav"),
        ("wav/{n}.wav", {"text_a/{n}.txt": "{t}", "text_b/{n}.txt": "{t}"}, "both have a transcript"),
        ("wav/{n}.wav", {"list1.csv": "{n}|{t}", "list2.csv": "{n}|{t}"}, "Did you mean .*list1.csv or"),
        ("wav/a{n}.wav", {"all.txt": "a{n} 0.{n} 1.5 {t}"}, "may be a speaker or a time"),
        ("{n}.wav", {"{n}.lab": "0 2500 xx^xx-sil+m=i/A:xx\n2500 5000 xx^sil-m+i=z/A:-2"}, "full-context"),
        ("{n}.wav", {}, "no transcript lies beside it"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, audio, files, message):
    build(tmp_path, audio, files)
    with pytest.raises(DataError, match=message):
        load(tmp_path)


def test_a_root_gives_the_list_of_the_split_that_suits_the_use(tmp_path):
    build(tmp_path, "clips/{n}.wav", {})
    for name, numbers in {"train": [0, 1], "dev": [2], "test": [3], "validated": range(4)}.items():
        write_lines(tmp_path / f"{name}.tsv", ["path\tsentence", *(f"{n}.wav\t{TEXTS[n]}" for n in numbers)])
    for source, train, utts in (
        (tmp_path, True, "01"),
        (tmp_path, False, "2"),
        (f"{tmp_path}:test", True, "3"),
    ):
        assert Corpus.load(source, mel=MEL, train=train).table["utt"].to_pylist() == list(utts)


def test_speechbrains_json_is_keyed_by_id(tmp_path):
    build(tmp_path, "wavs/{n}.wav", {})
    items = {f"u{n}": {"wav": f"{{data_root}}/wavs/{n}.wav", "words": text} for n, text in enumerate(TEXTS)}
    (tmp_path / "a.json").write_text(json.dumps(items, indent=2))
    assert load(tmp_path / "a.json").utterance(1) == ("u1", TEXTS[1], "")


def test_clips_that_are_cut_already_are_read_whole_but_true_segments_are_cut(tmp_path, caplog):
    line = '{{"audio": "{n}.wav", "text": "a", "start": %s, "end": %s}}'
    build(tmp_path, "{n}.wav", {"cut.jsonl": line % (0.25, 0.85), "uncut.jsonl": line % (0.25, 0.55)})
    assert load(tmp_path / "uncut.jsonl").column("seconds").tolist() == [0.3] * 4 and not caplog.messages
    assert load(tmp_path / "cut.jsonl").column("seconds").tolist() == [0.6] * 4
    assert "cut already" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "0 2500000 we\n2500000 5000000 walk",
        "0 2500000 we -120.5\n2500000 5000000 walk -80.25",
        "0.00\t0.50\twe\r\n0.50\t0.70\t\r\n0.70\t1.20\twalk\r\n",
        "0.00,0.50,we\n0.50,1.20,walk",
        "0 46797 we walk",
        "separator ;\n#\n0.50 125 we\n1.20 125 walk",
        "0.50 we\n1.20 walk",
        "we 0.00 0.50\nwalk 0.50 1.20",
        "1\n00:00:00,000 --> 00:00:00,500\nwe\n\n2\n00:00:00,500 --> 00:00:01,200\nwalk",
        "[00:00.000 --> 00:01.500]  we walk",
    ],
)
def test_times_are_no_text(text):
    assert without_times(text).split() == ["we", "walk"]


@pytest.mark.parametrize(
    "text", ["1 2 3 go", "19 84 was a year", "3.5 million\nwere there", "1,000 men", "7"]
)
def test_figures_in_a_sentence_stay(text):
    assert without_times(text) == text
