"""The training speakers' mean embeddings, in the form that a checkpoint's YAML holds them."""

import base64
from collections.abc import Mapping

import numpy as np

from ..errors import DataError

#: The name of the one voice of a corpus that names no speakers.
UNNAMED = "default"


def pack_voices(means: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Little-endian float32 in base64. As lists of numbers, thousands of speakers would stall every save."""
    return {
        name or UNNAMED: base64.b64encode(mean.astype("<f4").tobytes()).decode()
        for name, mean in means.items()
    }


def unpack_voice(packed: str) -> np.ndarray:
    try:
        return np.frombuffer(base64.b64decode(packed, validate=True), "<f4").astype(np.float32)
    except (TypeError, ValueError):
        raise DataError("a stored voice is damaged; copy the checkpoint's YAML again") from None
