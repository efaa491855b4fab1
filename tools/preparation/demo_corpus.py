"""Make the demo corpus in conf/demo_corpus with espeak-ng: five voices say twelve short phrases.

Usage: python -m lockstep.tools.preparation.demo_corpus [FOLDER]
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from lockstep.frontend.audio import read_audio, write_audio

RATE = 8000
VOICES = {  # an espeak-ng voice and its pitch
    "bass": ("en-us+m1", 15),
    "tenor": ("en-us+m3", 60),
    "alto": ("en-us+f2", 35),
    "soprano": ("en-us+f4", 80),
    "robot": ("en-us+klatt", 40),
}
PHRASES = (
    *("hello", "world", "hello world", "good", "morning", "good morning"),
    *("one", "two", "one two", "yes", "no", "thank you"),
)
# Words a minute and change of pitch. The last take is for CV.
TAKES = ((165, 0), (180, 4), (195, -4), (210, 2), (187, -2))


def speak(text: str, voice: str, pitch: int, speed: int) -> torch.Tensor:
    """(N,) samples with 20 ms around the speech, over faint noise: digital silence has no finite log-mel."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/clip.wav"
        subprocess.run(
            ["espeak-ng", "-v", voice, "-p", str(pitch), "-s", str(speed), "-w", path, text], check=True
        )
        wav = read_audio(path, RATE)
    wav = 0.5 * wav / wav.abs().max()
    loud = (wav.abs() > 0.005).nonzero()
    wav = torch.nn.functional.pad(wav[int(loud[0]) : int(loud[-1])], (RATE // 50, RATE // 50))
    return wav + 3e-4 * torch.randn(len(wav))


def main(root: Path) -> None:
    if not shutil.which("espeak-ng"):
        sys.exit("espeak-ng is not installed")
    torch.manual_seed(0)
    files: dict[Path, list[str]] = {}
    for speaker, (voice, pitch) in VOICES.items():
        for text in PHRASES:
            for take, (speed, change) in enumerate(TAKES):
                utt = f"{speaker}_{text.replace(' ', '-')}_{take}"
                write_audio(root / "audio" / f"{utt}.flac", speak(text, voice, pitch + change, speed), RATE)
                folder = root / ("cv" if take == len(TAKES) - 1 else "train")
                for name, value in (
                    ("wav.scp", f"../audio/{utt}.flac"),
                    ("text", text),
                    ("utt2spk", speaker),
                ):
                    files.setdefault(folder / name, []).append(f"{utt} {value}\n")
    for path, lines in files.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(sorted(lines)), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[2] / "conf" / "demo_corpus")
