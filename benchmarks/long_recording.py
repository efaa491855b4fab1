"""This benchmark joins a corpus into a long recording, and measures how well `lockstep prepare` cuts it.

python -m benchmarks.long_recording CORPUS DIR --minutes 10 --text script [-- flags of prepare]
"""

import argparse
import json
import random
import re
import resource
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.levels import decibels

RATE = 16000
TITLE = "A Title That Nobody Reads"
_FRAME = RATE // 100


class Spoken(NamedTuple):
    samples: np.ndarray
    text: str
    speaker: str


class Truth(NamedTuple):
    start: float  # of the speech: the frames within 35 dB of its loudest
    end: float
    text: str
    speaker: str
    written: bool  # whether the text has it as it is spoken


def music(seconds: float, chance: random.Random) -> np.ndarray:
    """Return plucked chords."""
    times, notes = np.arange(RATE * 2 // 5) / RATE, []
    for _ in range(round(seconds * 2.5)):
        root = 110 * 2 ** (chance.randrange(24) / 12)
        waves = (
            np.sin(2 * np.pi * root * step * n * times) / n for step in (1, 1.26, 1.5) for n in (1, 2, 3, 4)
        )
        notes.append(0.05 * np.exp(-5 * times) * sum(waves))
    return np.concatenate(notes)


def build(
    path: Path, clips: Iterable[Spoken], differing: float = 0.1, snr: float = 25, seed: int = 0
) -> tuple[list[Truth], list[Any]]:
    """Write the audio, and return what it holds and the cues (start, end, text) of a text for it.

    A share `differing` of the sentences is an aside, follows one that is skipped, or has a word changed.
    """
    chance, noise, truths = random.Random(seed), np.random.default_rng(seed), list[Truth]()
    cues, others = [(1.0, 4.0, TITLE)], ["Nothing of this is ever said aloud."]
    with soundfile.SoundFile(path, "w", RATE, 1) as file:

        def add(samples: np.ndarray) -> None:
            file.write((samples + noise.normal(0, 0.05 * 10 ** (-snr / 20), len(samples))).clip(-1, 1))

        add(music(8, chance))
        for number, (samples, text, speaker) in enumerate(clips):
            add(np.zeros(int(RATE * chance.uniform(0.25, 1.0))))
            levels = decibels(samples, _FRAME)
            loud = np.flatnonzero(levels > levels.max() - 35)
            start, end = (file.frames / RATE + frame / 100 for frame in (loud[0], loud[-1] + 1))
            add(samples * 0.05 / samples[loud[0] * _FRAME : loud[-1] * _FRAME].std())
            change = chance.choice(["aside", "skipped", "word"]) if chance.random() < differing else ""
            truths.append(Truth(float(start), float(end), text, speaker, change in ("", "skipped")))
            words = text.split()
            if change == "skipped":
                cues.append((start - 0.2, start - 0.1, " ".join(reversed(chance.choice(others).split()))))
            if change == "word":
                new = chance.choice(
                    [word for word in chance.choice(others).split() if word not in words] or ["x"]
                )
                at = chance.randrange(len(words))
                words[at : at + 1] = chance.choice([[new], [], [new, words[at]]])
            if change != "aside" and words:
                cues.append((start, end, " ".join(words)))
            others.append(text)
            if number % 100 == 50:
                add(np.concatenate([np.zeros(RATE), music(5, chance)]))
        add(np.zeros(RATE))
    return truths, cues


def subtitles(cues: Sequence[Any]) -> str:
    """Return SRT with times that are up to 0.3 s off, and with long sentences broken in two."""
    chance, blocks = random.Random(1), list[str]()

    def clock(seconds: float) -> str:
        ms = max(round((seconds + chance.uniform(-0.3, 0.3)) * 1000), 0)
        return f"{ms // 3600000:02d}:{ms // 60000 % 60:02d}:{ms // 1000 % 60:02d},{ms % 1000:03d}"

    for start, end, text in cues:
        cut = text.find(" ", len(text) // 2) if len(text) > 60 else -1
        middle = start + (end - start) * cut / len(text)
        for part in (
            [(start, middle, text[:cut]), (middle, end, text[cut + 1 :])] if cut > 0 else [(start, end, text)]
        ):
            blocks.append(f"{len(blocks) + 1}\n{clock(part[0])} --> {clock(part[1])}\n{part[2]}\n")
    return "\n".join(blocks)


def rows_in(out: Path, *names: str) -> list[dict[str, Any]]:
    lines = (
        line
        for name in names or ("train", "cv")
        for line in (out / f"{name}.jsonl").read_bytes().splitlines()
    )
    return sorted(map(json.loads, lines), key=lambda row: (row["source"], row["source_start"] or 0))


def plain(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.lower()))


def within(truths: Sequence[Truth], row: dict[str, Any]) -> list[Truth]:
    return [
        each
        for each in truths
        if min(each.end, row["source_end"]) - max(each.start, row["source_start"]) > 0.1
    ]


def scored(truths: Sequence[Truth], rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A sentence has come out if the clips that it lies in hold all its words, and all its speech."""
    wrong, pairs = [], Counter[tuple[str, str]]()
    parts: dict[Truth, list[dict[str, Any]]] = {each: [] for each in truths}
    for row in rows:
        own = within(truths, row)
        said, text = (f" {plain(each)} " for each in (" ".join(each.text for each in own), row["text"]))
        starts, ends = (
            bool(own) and test
            for test in (
                own and row["source_start"] < own[0].start + 0.2,
                own and row["source_end"] > own[-1].end - 0.2,
            )
        )
        if text not in said or starts and not said.startswith(text) or ends and not said.endswith(text):
            wrong.append({"text": row["text"], "said": said})
        for each in own:
            parts[each].append(row)
            pairs[row["speaker"], each.speaker] += 1
    whole = [
        each for each, own in parts.items() if plain(each.text) in plain(" ".join(row["text"] for row in own))
    ]
    taken = [
        max(parts[each][0]["source_start"] - each.start, each.end - parts[each][-1]["source_end"], 0)
        for each in whole
        if parts[each]
    ]
    purest = sum(
        max(count for (name, _), count in pairs.items() if name == each)
        for each in {name for name, _ in pairs}
    )
    return {
        "sentences_in_both": (both := sum(each.written for each in truths)),
        "came_out": sum(each.written for each in whole) / both,
        "wrong_text": wrong,
        "most_speech_cut_ms": round(1000 * max(taken, default=0)),
        "speakers": len({name for name, _ in pairs}),
        "purity": purest / max(pairs.total(), 1),
    }


def transcribed(
    truths: Sequence[Truth], rows: Sequence[dict[str, Any]], lost: Sequence[dict[str, Any]], model: str
) -> dict[str, float]:
    """Return the word error rate of the sentences that were kept whole, and Whisper's on their true clips."""
    import torch

    from lockstep.tools.scoring.asr.base import Utterance
    from lockstep.tools.scoring.recognizer import Recognizer

    groups: list[tuple[list[Truth], list[dict[str, Any]]]] = []
    for row in rows:
        own = within(truths, row)
        if groups and own and own[0] in groups[-1][0]:
            groups[-1] = (sorted({*groups[-1][0], *own}), [*groups[-1][1], row])
        else:
            groups.append((own, [row]))
    rejected = {each for row in lost if row["audio"] for each in within(truths, row)}
    groups = [(own, clips) for own, clips in groups if rejected.isdisjoint(own)]
    recognizer, samples = (
        Recognizer(model, "en"),
        torch.from_numpy(soundfile.read(rows[0]["source"], dtype="float32")[0]),
    )
    ours, theirs = [], []
    for own, clips in groups:
        text = " ".join(each.text for each in own)
        true = (samples[int((each.start - 0.1) * RATE) : int((each.end + 0.1) * RATE)] for each in own)
        ours.append(recognizer.error_rates(text, " ".join(row["text"] for row in clips)).get("wer", (1, 1)))
        heard = recognizer.transcribe(list(map(Utterance, true)))
        theirs.append(recognizer.error_rates(text, " ".join(heard)).get("wer", (1, 1)))
    rates = {"wer": ours, "wer_on_true_clips": theirs}
    kept = sum(len(own) for own, _ in groups) / len(truths)
    return {"came_out": kept} | {
        name: float(np.average(np.array(each)[:, 0], weights=np.array(each)[:, 1]))
        for name, each in rates.items()
    }


def sentences(source: str, speakers: Sequence[str] | None, seconds: float, seed: int) -> Iterator[Spoken]:
    """Yield sentences of three words or more without notes. Speakers take turns. A short corpus repeats."""
    corpus = Corpus.load(source, check=False)
    rows = [
        at
        for at in random.Random(seed).sample(range(len(corpus)), len(corpus))
        if len((text := corpus.utterance(at).text).split()) > 2 and not re.search(r"[\[(<]", text)
    ]
    turns = [
        cycle([at for at in rows if name in ("", corpus.utterance(at).speaker)]) for name in speakers or [""]
    ]
    for at in (next(turn) for turn in cycle(turns)):
        if seconds <= 0:
            return
        samples = corpus.audio(at, RATE).numpy()
        seconds -= len(samples) / RATE + 0.625
        yield Spoken(samples, *islice(corpus.utterance(at), 1, 3))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--text", choices=["script", "subtitles", "none"], default="script")
    parser.add_argument("--speakers", nargs="+", help="those of the corpus that take turns")
    parser.add_argument(
        "--differing", type=float, default=0.1, help="the share of sentences that the text has wrong"
    )
    parser.add_argument("--snr", type=float, default=25, help="of the white noise, in dB")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--asr_model", default="openai/whisper-small")
    args, flags = parser.parse_known_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    audio, known = args.folder / "talk.flac", args.folder / "truth.json"
    if not known.exists():
        clips = sentences(args.corpus, args.speakers, 60 * args.minutes, args.seed)
        known.write_text(
            json.dumps(build(audio, clips, args.differing * (args.text != "none"), args.snr, args.seed))
        )
    listed, cues = json.loads(known.read_text())
    truths = [Truth(*each) for each in listed]
    for suffix, kind, text in (
        (".txt", "script", "\n".join(cue[2] for cue in cues)),
        (".srt", "subtitles", subtitles(cues)),
    ):
        audio.with_suffix(suffix).unlink(missing_ok=True)
        if kind == args.text:
            audio.with_suffix(suffix).write_text(text, encoding="utf-8")
    began, out = time.monotonic(), args.folder / "out"
    command = [
        "prepare",
        str(audio),
        "--out",
        str(out),
        "--asr_model",
        args.asr_model,
        *(each for each in flags if each != "--"),
    ]
    subprocess.run([sys.executable, "-m", "lockstep", *command], check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    cost = {
        "seconds": time.monotonic() - began,
        "cpu_seconds": used.ru_utime + used.ru_stime,
        "peak_gib": used.ru_maxrss / 2**20,
    }
    metrics = scored(truths, rows_in(out))
    if args.text == "none":
        metrics = {key: metrics[key] for key in ("speakers", "purity")} | transcribed(
            truths, rows_in(out), rows_in(out, "rejected"), args.asr_model
        )
    print(
        json.dumps(
            {"minutes": soundfile.info(audio).duration / 60, **cost, **metrics}, indent=2, ensure_ascii=False
        )
    )


if __name__ == "__main__":
    main()
