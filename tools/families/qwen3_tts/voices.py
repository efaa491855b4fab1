"""A named voice is one vector, which stands where the speaker encoder's would. An export gives it a row."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lockstep.frontend.corpus.signatures import hash64
from lockstep.frontend.errors import BadClip
from lockstep.frontend.features import CachedFeature
from lockstep.frontend.speaker.voices import UNNAMED
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.rows import Rows

log = logging.getLogger("lockstep.tools")

#: The talker's table has about a thousand free rows, and each name makes a checkpoint's YAML larger.
MOST_VOICES = 500
#: The spread of a vector's values where there is no voice to go by. A frame's embedding has about as much.
SPREAD = 0.05
_CLIPS = 200


@dataclass(frozen=True)
class Voices:
    vectors: Mapping[str, np.ndarray]
    width: int

    def known_as(self, name: str) -> str | None:
        """Return the known name that is the same to the package, which ignores case."""
        return next((each for each in self.vectors if each.lower() == name.lower()), None)

    def vector_of(self, name: str) -> Tensor:
        """Return a voice's vector (D,). An unknown name gets one that is made up like the known ones."""
        if (name := name or UNNAMED) in self.vectors:
            return torch.from_numpy(self.vectors[name])
        known, noise = (
            list(self.vectors.values()),
            np.random.default_rng(hash64(name)).normal(size=self.width),
        )
        vector = np.mean(known, 0) + np.std(known, 0) * noise if len(known) > 1 else SPREAD * noise
        return torch.from_numpy(vector).float()

    def with_speakers(self, rows: Rows, clips: CachedFeature | None) -> dict[str, np.ndarray]:
        """Return the vectors with those of a corpus's speakers, each the mean of their `clips` if any."""
        groups, seconds = rows.by_speaker(), rows.corpus.column("seconds")
        vectors, spelt = dict(self.vectors), dict[str, str]()
        for label in sorted(groups, key=lambda label: -seconds[groups[label]].sum()):
            name, known = label or UNNAMED, self.known_as(label or UNNAMED)
            if (other := spelt.setdefault(name.lower(), name)) != name:
                raise UsageError(
                    f"Qwen3-TTS takes the speakers {other} and {name} for one. Rename one of them."
                )
            if known is None and len(vectors) >= MOST_VOICES:
                continue
            vector = vectors.pop(known) if known else self.vector_of(name).numpy()
            own = some_vectors(clips, groups[label]) if clips else []
            vectors[name] = np.mean(own, 0) if own else vector
        if unnamed := len({*spelt.values()} - vectors.keys()):
            log.info(
                "A model has up to %d names, so the %d smallest speakers get none.", MOST_VOICES, unnamed
            )
        return vectors


def some_vectors(clips: CachedFeature, numbers: np.ndarray) -> list[np.ndarray]:
    """Return the vectors of an even sample of these rows, less the broken ones."""
    return [
        each for each in clips.get(numbers[:: -(-len(numbers) // _CLIPS)]) if not isinstance(each, BadClip)
    ]
