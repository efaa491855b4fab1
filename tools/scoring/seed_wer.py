"""This word error rate is counted as Seed-TTS-eval counts it, so that it compares with those of papers."""

import re
import string

from rapidfuzz.distance import Levenshtein

from lockstep.frontend.text.chinese import is_chinese
from lockstep.frontend.text.languages import base_of

from ..core.errors import SetupError

#: The marks that the package zhon lists for Chinese, as ranges.
_CHINESE_MARKS = "·–—‘’‛-‟…‧\u3000-〃〈-】〔-〟〰〾〿﹏﹑﹔！-／：-＠［-｀｛-､"
#: The benchmark deletes those and ASCII's, without a space in their place. Only the plain apostrophe stays.
_PUNCTUATION = re.compile(f"(?!')[{re.escape(string.punctuation)}{_CHINESE_MARKS}]")


def seed_wer(text: str, heard: str, language: str) -> dict[str, tuple[float, float]]:
    """Return `seed_wer` with a weight of 1, since the benchmark averages over utterances and not words.

    The rate has no upper limit. A text without words has none. `language` may be empty.
    """
    if base_of(language) == "zh" or is_chinese(text, language):
        said, written = _characters(text), _characters(_simplified(heard))
    else:
        said, written = _words(text), _words(heard)
    return {"seed_wer": (Levenshtein.distance(said, written) / len(said), 1)} if said else {}


def _simplified(heard: str) -> str:
    """Convert as the benchmark does. OpenCC would write one word in a thousand otherwise."""
    try:
        from zhconv import convert
    except ImportError:
        raise SetupError(
            "seed_wer on Chinese needs zhconv, which is under the GPL: pip install zhconv"
        ) from None
    return convert(heard, "zh-cn")


def _characters(text: str) -> list[str]:
    return [character for character in _PUNCTUATION.sub("", text) if not character.isspace()]


def _words(text: str) -> list[str]:
    """Split as jiwer does: at a space or a run of white space, but not at a lone no-break space."""
    text = _PUNCTUATION.sub("", text).replace("  ", " ").lower().strip()
    return re.split(r"\s{2,}| ", text) if text else []
