"""Small recordings from the demo corpus, and `prepare` on them with no model that needs a download."""

import json
import re
from pathlib import Path

import numpy as np
import soundfile

from lockstep.tools.preparation.recordings.command import prepare
from lockstep.tools.preparation.recordings.options import PrepareOptions
from tests.frontend.test_spoken_text import subtitles

AUDIO = Path(__file__).parents[2] / "conf/demo_corpus/audio"
RATE = 8000
PHRASES = ("good-morning", "hello-world", "thank-you", "one-two")


def speech(take=0, phrases=PHRASES, pause=0.6, texts=None):
    """The samples of some phrases, and the cues (text, start, end) of those."""
    parts, cues = [], []
    for at, phrase in enumerate(phrases):
        parts += [np.zeros(int(pause * RATE)), soundfile.read(AUDIO / f"alto_{phrase}_{take}.flac")[0]]
        end = sum(map(len, parts)) / RATE
        text = texts[at] if texts else phrase.replace("-", " ").capitalize() + "."
        cues.append((text, end - len(parts[-1]) / RATE, end))
    return np.concatenate([*parts, np.zeros(RATE // 2)]), cues


def record(path, *args, **keywords):
    """Write a recording with its subtitles."""
    samples, cues = speech(*args, **keywords)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, RATE)
    path.with_suffix(".srt").write_text(subtitles("srt", cues))
    return path


def run(out, *sources, **options):
    options = {"trust_text": True, "speaker_weights": "untrained", "device": "cpu"} | options
    assert prepare(PrepareOptions(tuple(map(str, sources)), out, **options)) == out
    return lists(out)


def lists(out):
    paths = {name: out / f"{name}.jsonl" for name in ("train", "cv", "rejected")}
    return {name: list(map(json.loads, path.read_text().splitlines())) for name, path in paths.items()}


def on_page(page):
    """The columns of the clips that a page lists."""
    return json.loads(re.search('type="application/json">(.*?)</script>', page)[1])["columns"]


def kept(found):
    return sorted(found["train"] + found["cv"], key=lambda row: (row["source"], row["source_start"]))


def texts(found):
    return [row["text"] for row in kept(found)]


def edit(out, utt, to=None, **changes):
    """Change a row where it is, or move it `to` another list. `to="nowhere"` deletes it."""
    found = lists(out)
    ((name, row),) = [(name, row) for name, rows in found.items() for row in rows if row["utt"] == utt]
    row.update(changes)
    if to:
        found[name].remove(row)
        found.get(to, []).append(row)
    for each in {name, to} & found.keys():
        (out / f"{each}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in found[each]))
