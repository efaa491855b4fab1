"""A checkpoint's YAML holds the training speakers' mean embeddings and their languages in this form."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from ..errors import DataError
from ..text.languages import label_among

#: The name of the one voice of a corpus that names no speakers.
UNNAMED = "default"


def pack_voices(means: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Return little-endian float32 in base64. As numbers, thousands of speakers would stall every save."""
    return {
        name or UNNAMED: base64.b64encode(mean.astype("<f4").tobytes()).decode()
        for name, mean in means.items()
    }


def unpack_voice(packed: str) -> np.ndarray:
    try:
        return np.frombuffer(base64.b64decode(packed, validate=True), "<f4").astype(np.float32)
    except (TypeError, ValueError):
        raise DataError("a stored voice is damaged; copy the checkpoint's YAML again") from None


def label_id(kind: str, name: str | None, known: Sequence[str], usual: Mapping[str, str]) -> int | None:
    """Return the id that training gave a speaker, language or emotion, or None if it had no such rows.

    Rows without a label have id 0, and may be in any language. `usual` comes from `usual_languages`.
    """
    had_unlabelled = kind == "language" and not (known and {*usual.values()} <= {*known})
    if not name:
        return int(len(known) == 1 and not had_unlabelled)
    if (label := label_among(known, name) if kind == "language" else name) in known:
        return known.index(label) + 1
    return 0 if had_unlabelled else None


def usual_languages(speakers: Sequence[str], languages: Sequence[str]) -> dict[str, str]:
    """Return the rows' commonest language under "", and each speaker's where it is another."""
    overall = Counter(languages).most_common(1)[0][0]
    own = {
        speaker: language
        for (speaker, language), _ in Counter(zip(speakers, languages, strict=True)).most_common()[::-1]
    }
    return {"": overall} | {name: own[name] for name in sorted(own) if name and own[name] != overall}
