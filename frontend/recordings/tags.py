"""This module tells a model's own tags, such as [laughter] and <laugh>, from a transcriber's notes.

A tag stays in a clip's text, but it is no word, and so it is never compared with the speech.
"""

import re

from ..text.markup import MODEL_TAG

#: Published models have these in square brackets.
_SOUNDS = (
    "accent|breath|chuckle|clucking|cough|gasp|giggle|groan|hissing|laugh|laughter|lipsmack|mn|noise"
    "|quick_breath|sigh|sniffle|vocalized-noise|yawn"
)
_KNOWN = re.compile(rf"\[(?:{_SOUNDS})\]|<.*>")
_SOUNDLESS = re.compile(r"</?strong>|<\|\w+\|>")
_NO_SOUND_OF_A_VOICE = re.compile(
    r"(?i).(?:music|applause|silence|blank_audio|inaudible|unintelligible|crosstalk|unk|sil|eps|speaker_\w+)."
)


def is_tag(text: str, in_clip: bool) -> bool:
    """Return whether this bracket is a tag. In the text of one clip, it need not be one that is known."""
    is_possible = MODEL_TAG.fullmatch(text) and " " not in text and not _NO_SOUND_OF_A_VOICE.fullmatch(text)
    return bool(is_possible and (in_clip or _KNOWN.fullmatch(text)))


def split_at_tags(text: str) -> list[str]:
    """Return the parts of a text, of which every second one is a tag."""
    return re.split(f"({MODEL_TAG.pattern})", text)


def without_tags(text: str) -> str:
    return " ".join(MODEL_TAG.sub("", text).split())


def count_sounds(text: str) -> int:
    """Return how many tags of a text stand for a sound, and not for emphasis or a language."""
    return len(MODEL_TAG.findall(_SOUNDLESS.sub("", text)))


def tagged_edges(text: str) -> tuple[bool, bool]:
    """Return whether the tag of a sound stands before the first word, and whether one does after the last."""
    parts = split_at_tags(_SOUNDLESS.sub("", text))
    before, after = (len(parts) > 1 and not any(map(str.isalnum, parts[at])) for at in (0, -1))
    return before, after
