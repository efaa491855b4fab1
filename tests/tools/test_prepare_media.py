"""`prepare` takes the track and the text that belong together, and names every file that it does not use."""

import time

import numpy as np
import pytest
import soundfile

from lockstep.tools import prepare
from lockstep.tools.core.errors import UsageError
from lockstep.tools.preparation.recordings.options import PrepareOptions
from lockstep.tools.preparation.recordings.report import page
from tests.frontend.test_spoken_text import subtitles
from tests.frontend.videos import Sound, video
from tests.tools.prepared import PHRASES, RATE, kept, on_page, record, run, speech, texts


def assert_says(found, cues):
    assert texts(found) == [text for text, _, _ in cues]
    for row, (_, start, end) in zip(kept(found), cues, strict=True):
        assert (row["source_start"], row["source_end"]) == pytest.approx((start, end), abs=0.25)


@pytest.mark.parametrize(("suffix", "codec"), [("mkv", "flac"), ("ts", "aac")])
def test_subtitles_fit_a_video_whose_sound_starts_late(tmp_path, suffix, codec):
    samples, cues = speech()
    (source := tmp_path / "in").mkdir()
    video(source / f"talk.{suffix}", [Sound({1.4: samples}, codec, RATE)], 8)
    cues = [(text, start + 1.4, end + 1.4) for text, start, end in cues]
    (source / "talk.eng.srt").write_text(subtitles("srt", cues))
    assert_says(run(tmp_path / "out", source), cues)


def test_the_track_and_the_subtitles_are_in_one_language(tmp_path):
    german, english = speech(0, PHRASES[:2], 1, ["Morgen.", "Hallo."]), speech(1, PHRASES[2:])
    sounds = [
        Sound({0: german[0]}, rate=RATE, language="ger"),
        Sound({0: english[0]}, "flac", RATE, "mono", "eng", True),
    ]
    path, out = video(tmp_path / "talk.mkv", sounds, 5), tmp_path / "out"
    (tmp_path / "talk.de.srt").write_text(subtitles("srt", german[1]))
    assert_says(run(out, path), german[1])
    (tmp_path / "talk.en.srt").write_text(subtitles("srt", english[1]))
    assert_says(run(out, path), english[1])
    assert_says(run(out, path, track=1), german[1])
    assert_says(run(out, path, language="de"), german[1])
    for options in ({"track": 3}, {"language": "fr"}):
        with pytest.raises(UsageError, match=r"Give --track one of: 1 \(de\), 2 \(en\)"):
            run(out, path, **options)
    with pytest.raises(UsageError, match="No recording has a track 2"):
        run(out, record(tmp_path / "one.flac"), track=2)
    (tmp_path / "talk.en.srt").unlink()
    with pytest.raises(UsageError, match="may be a translation"):
        run(out, path, track=2)


def test_every_file_that_is_passed_over_is_named(tmp_path, capsys):
    source = record(tmp_path / "in/talk.flac").parent
    soundfile.write(source / "odd.xyz", speech()[0], RATE, format="WAV")
    unused = ["talk.txt", "talk_en.srt", "cover.jpg", "broken.mp4", "talk.info.json"]
    for name in unused:
        (source / name).write_text("Hello.")
    for _ in range(2):
        run(tmp_path / "out", source)
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Passed over")]
        assert {line.split()[2] for line in lines} == {f"{source / name}:" for name in [*unused, "odd.xyz"]}
    assert "cover.jpg" in (tmp_path / "out/report.html").read_text()
    (source / "odd.srt").write_text((source / "talk.srt").read_text())
    assert len(kept(run(tmp_path / "out", source / "odd.xyz", source / "talk.flac"))) == 8
    assert "talk_en.srt" in capsys.readouterr().out


def test_a_tags_sound_stays_in_its_clip(tmp_path):
    samples, cues = speech(pause=2, texts=["[breath] Good morning.", "Hello. <laugh>", "Thanks.", "Two."])
    for start in (cues[0][1] - 0.7, cues[1][2] + 0.4, cues[2][2] + 0.4):
        samples[round(start * RATE) :][:2400] = np.random.default_rng(0).normal(0, 0.01, 2400)
    soundfile.write(tmp_path / "a.flac", samples, RATE)
    (tmp_path / "a.srt").write_text(subtitles("srt", cues))
    rows = kept(run(tmp_path / "out", tmp_path / "a.flac"))
    assert [row["text"] for row in rows] == [text for text, _, _ in cues]
    assert rows[0]["source_start"] <= cues[0][1] - 0.7 and rows[1]["source_end"] >= cues[1][2] + 0.7
    assert rows[2]["source_end"] < cues[2][2] + 0.4


def test_flags_become_options(tmp_path):
    argv = [
        "a.mkv",
        "--out",
        str(tmp_path),
        "--track=2",
        "data.encoding=gbk",
        "speaker_encoder.weights=untrained",
    ]
    assert prepare.parse(argv) == PrepareOptions(
        ("a.mkv",), tmp_path, track=2, encoding="gbk", speaker_weights="untrained"
    )


def test_the_report_takes_linear_time_and_puts_the_least_certain_clips_first():
    row = {"audio": "a.flac", "text": "", "speaker": "ann", "source": "a", "reason": "", "detail": ""}
    rows = [row | {"utt": f"u{at}", "source_start": at, "source_end": at + 1} for at in range(50_000)]
    rows[0] |= {"reason": "noisy"}
    rows[1] |= {"uncertainty": 2, "is_reviewed": True}
    rows[7] |= {"uncertainty": 0.5}
    rows[8] |= {"text": "Far too long for its second."}
    rows[9] |= {"uncertainty": 1}
    began = time.process_time()
    starts = on_page(page(rows, [], [], {}))["source_start"]
    assert starts == [9, 7, 8, *range(2, 7), *range(10, 50_000), 1, 0]
    assert time.process_time() - began < 3
