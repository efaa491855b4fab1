"""Whether a model learns a tag that stands for a silence before the phrase.

    python -m benchmarks.pause_tag PRETRAINED CORPUS TEXTS DIR [FLAGS OF finetune]

It puts the silence and the tag before 100 clips of CORPUS, and leaves another 100 as they are. After one
`finetune`, each of the first 60 lines of TEXTS is spoken with and without the tag. A CosyVoice then
speaks again with a sampler that lets it repeat a token.
"""

import argparse
import json
import re
import shutil
from pathlib import Path

import numpy as np
import soundfile

import lockstep
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.tools import finetune

TAG, CLIPS, TEXTS, RATE = "[pause]", 200, 60, 24000
#: The seconds of silence in the clips, and those after which speech counts as late.
SILENCE, LATE = 0.8, 0.2


def write_corpus(source: str, folder: Path) -> Path:
    corpus, rows = Corpus.load(source), []
    folder.mkdir(parents=True, exist_ok=True)
    for number, row in enumerate(np.random.default_rng(0).permutation(len(corpus))[:CLIPS].tolist()):
        (utt, text, speaker), is_tagged = corpus.utterance(row), number % 2
        samples = np.pad(corpus.audio(row, RATE).numpy(), (round(SILENCE * RATE) * is_tagged, 0))
        soundfile.write(folder / f"{utt}.flac", samples, RATE)
        rows.append({"audio": f"{utt}.flac", "text": f"{TAG} " * is_tagged + text, "speaker": speaker})
    (folder / "all.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder / "all.jsonl"


def onset(samples: np.ndarray, rate: int) -> float:
    """Return the time of the first 10 ms that are within 26 dB of the loudest."""
    frames = samples[: len(samples) // (hop := rate // 100) * hop].reshape(-1, hop)
    levels = np.sqrt((frames**2).mean(1))
    return float((levels >= levels.max() / 20).argmax()) / 100 if len(levels) else 0.0


def measure(export: Path, texts: list[str]) -> dict[str, float]:
    """Return the shares of the texts that start late only with the tag, and that are still said with it."""
    voice = lockstep.Voice.load(pretrained=export)

    def starts_and_ends(lead: str) -> np.ndarray:
        requests = [
            {"text": lead + text, "speaker": voice.speakers[n % len(voice.speakers)], "seed": n}
            for n, text in enumerate(texts)
        ]
        spoken = voice.speak_many(requests)
        return np.array([(onset(each.samples, each.sample_rate), each.seconds) for each in spoken]).T

    (plain, plain_ends), (tagged, ends) = starts_and_ends(""), starts_and_ends(f"{TAG} ")
    is_late, is_said = (tagged > LATE) & (plain <= LATE), ends - tagged > (plain_ends - plain) / 2
    return {
        "median_start": float(np.median(tagged)),
        "latest_plain_start": plain.max(),
        "later_than_all_plain": (tagged > plain.max()).mean(),
        "late_only_with_the_tag": is_late.mean(),
        "said": is_said.mean(),
        "late_and_said": (is_late & is_said).mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("pretrained", "corpus", "texts", "dir"):
        parser.add_argument(name)
    args, flags = parser.parse_known_args()
    data, out = write_corpus(args.corpus, Path(args.dir, "clips")), Path(args.dir, "voice")
    words = ["--pretrained", args.pretrained, "--data", str(data), "--out", str(out)]
    finetune.main([*words, f'model.new_tokens=["{TAG}"]', *flags])

    texts = Path(args.texts).read_text().splitlines()[:TEXTS]
    results = {"as_exported": measure(out, texts)}
    for file in out.glob("cosyvoice*.yaml"):
        copy = Path(shutil.copytree(out, out.with_name("repeating"), dirs_exist_ok=True))
        (copy / file.name).write_text(re.sub(r"tau_r: .*", "tau_r: 2", file.read_text()))
        results["with_repeats_allowed"] = measure(copy, texts)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
