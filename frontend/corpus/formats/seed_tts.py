"""This module knows Seed-TTS-eval's `meta.lst`. It lists requests for speech, and is no corpus."""

import os
import re

from ...audio import AUDIO_SUFFIXES
from .columns import same_words
from .values import is_name, is_path, mostly

#: The fields of a line, by their number.
LAYOUTS = {
    2: ("utt", "text"),
    3: ("utt", "text", "prompt"),
    4: ("utt", "prompt_text", "prompt", "text"),
    5: ("utt", "prompt_text", "prompt", "text", "ground_truth"),
}
_NAMES = re.compile(r"(?i).*(meta|hardcase).*\.lst")


def lists_prompts(name: str, rows: list[list[str]]) -> bool:
    """Return whether the rows of a pipe table, all of one width, are requests with prompts."""
    if not rows or len(rows[0]) not in (3, 4, 5):
        return False
    utts, first, audio, *rest = ([cell.strip() for cell in column] for column in zip(*rows, strict=True))
    if not mostly(audio, lambda cell: cell.lower().endswith(AUDIO_SUFFIXES)):
        return False
    if 2 * sum(_stem(utt) == _stem(path) for utt, path in zip(utts, audio, strict=True)) > len(rows):
        return False
    if _NAMES.fullmatch(name):
        return True
    # Under another name, only two different sentences around the audio give it away.
    texts = [first, *rest[:1]]
    return (
        len(texts) == 2 and all(mostly(each, _is_sentence, 0.5) for each in texts) and not same_words(*texts)
    )


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0] if is_path(path) else path


def _is_sentence(cell: str) -> bool:
    return not is_name(cell) and not is_path(cell) and any(map(str.isalpha, cell))
