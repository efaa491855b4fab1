"""This module speaks from an exported folder's graphs with ONNX Runtime.

This must work with only the few packages that docs/synthesis.md names, so without torch or the recipe loader.
"""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.frontend.speaker.voices import label_id, unpack_voice
from lockstep.frontend.text.normalization import Unreadable
from lockstep.frontend.text.speaking import PAUSE_SECONDS, pieces_of
from lockstep.frontend.text.vocabulary import Vocabulary
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.exported import DROPPED, GRAPHS, read_settings

log = logging.getLogger("lockstep.tools")

#: Gives standard normal values of a shape (frames, n_mels).
Noise = Callable[[tuple[int, int]], np.ndarray]


class OnnxVoice:
    """The synthesis settings are those of the export, and keywords such as `speed=1.2` replace them."""

    def __init__(
        self, folder: str | os.PathLike[str], providers: Sequence[str] = ("CPUExecutionProvider",)
    ) -> None:
        import onnxruntime

        self._folder = folder
        self._stored = stored = read_settings(Path(folder))
        paths = {name: Path(folder) / file for name, file in GRAPHS.items()}
        if not all(path.is_file() for path in paths.values()):
            raise UsageError(f"{folder} has no ONNX graphs. Export it again with --onnx.")
        self._graphs = {
            name: onnxruntime.InferenceSession(path, providers=providers) for name, path in paths.items()
        }
        self._vocabulary = Vocabulary.from_dict(stored["vocabulary"])
        self._flow = stored["recipe"]["model"]["name"] == "flow_tts"
        self.sample_rate: int = stored["recipe"]["mel"]["sample_rate"]
        names = stored.get("voices", ()) if self._flow else stored["labels"]["speaker"]
        self.speakers = [name for name in names if not name.startswith(DROPPED)]

    def speak(self, text: str, **options: Any) -> np.ndarray:
        """Return (N,) samples. The keywords are those of `stream`."""
        return np.concatenate(list(self.stream(text, **options)))

    def stream(
        self,
        text: str,
        *,
        speaker: str | None = None,
        language: str | None = None,
        emotion: str | None = None,
        **settings: Any,
    ) -> Iterator[np.ndarray]:
        """Yield the samples of one sentence at a time.

        The noise is NumPy's, so a seed differs from torch's.
        """
        chosen, languages = self._settings(settings), self._stored.get("languages", {})
        language = language or languages.get(speaker, languages.get("", ""))
        voice = self._voice({"speaker": speaker, "language": language, "emotion": emotion})
        try:
            pieces = pieces_of(self._vocabulary, text, language, chosen["max_characters"])
        except Unreadable as error:
            raise UsageError(f"Cannot say {text!r:.200}: {error}") from None
        if not (rows := [piece.ids for piece in pieces if piece.ids]):
            raise UsageError(f"The model knows no symbol of {text!r:.200}.")
        if unknown := sorted({symbol for piece in pieces for symbol in piece.unknown}):
            log.warning("Leaving out what is unknown to the model: %s", ", ".join(map(repr, unknown[:20])))
        for number, ids in enumerate(rows):
            noise = np.random.default_rng(chosen["seed"] + number).standard_normal
            samples = self.vocode(self.mel_of_ids(np.array(ids), voice, noise, **settings))
            if not np.isfinite(samples).all():
                raise UsageError(
                    "The graphs give samples that are not numbers. Write them anew: "
                    f"lockstep export --checkpoint {self._folder} --out {self._folder} --onnx"
                )
            yield np.pad(samples, (0, round(PAUSE_SECONDS * self.sample_rate) * (number + 1 < len(rows))))

    def vocode(self, mel: np.ndarray) -> np.ndarray:
        """Turn a log-mel (T, n_mels) into samples (N,)."""
        return self._graphs["vocoder"].run(None, {"mel": mel if len(mel) > 1 else mel.repeat(2, 0)})[0]

    def mel_of_ids(self, ids: np.ndarray, voice: np.ndarray, noise: Noise, **settings: Any) -> np.ndarray:
        """Turn ids (L,), and an embedding (D,) or the label ids (3,), into the log-mel (T, n_mels)."""
        chosen, decoder = self._settings(settings), self._graphs["decoder"]
        speed, steps, guidance = (np.array(chosen[key], np.float32) for key in ("speed", "steps", "guidance"))
        encoded = self._graphs["encoder"].run(
            None, {"ids": ids.astype(np.int64), "voice": voice, "speed": speed}
        )
        inputs = dict(zip(("durations", "hidden", "means", "style"), encoded, strict=True))
        shape = int(inputs["durations"].sum()), inputs["means"].shape[1]
        x = (chosen["temperature"] * noise(shape)).astype(np.float32)
        if not self._flow:
            return decoder.run(None, {"x": x, **inputs})[0]
        inputs |= {"steps": steps, "guidance": guidance}
        for step in range(chosen["steps"]):
            x, mel = decoder.run(None, {"x": x, "step": np.array(step, np.float32), **inputs})
        return mel

    def _settings(self, given: dict[str, Any]) -> dict[str, Any]:
        own = {key: value for key, value in self._stored["recipe"]["synthesis"].items() if key != "vocoder"}
        if unknown := sorted(given.keys() - own.keys()):
            raise UsageError(f"There is no setting {unknown[0]}. The graphs take {', '.join(own)}.")
        chosen = own | given
        if min(chosen["steps"], chosen["max_characters"]) < 1 or not 0.1 <= chosen["speed"] <= 10:
            raise UsageError("steps and max_characters must be 1 or more, and speed between 0.1 and 10.")
        return chosen

    def _voice(self, names: dict[str, str | None]) -> np.ndarray:
        """Return the encoder's input `voice`.

        `names` has the labels in the order that the graph takes them.
        """
        speaker = names["speaker"] or (self.speakers[0] if len(self.speakers) == 1 else None)
        if speaker not in self.speakers and (self._flow or self.speakers):
            raise UsageError(
                f"Name one of the export's speakers: {', '.join(self.speakers[:20]) or 'it has none'}."
            )
        if self._flow:
            return unpack_voice(self._stored["voices"][speaker])
        ids, usual = [], self._stored.get("languages", {})
        for label, name in names.items():
            known = self._stored["labels"][label]
            if (number := label_id(label, name, known, usual)) is None and known:
                raise UsageError(f"The model has no {label} {name!r:.80}. It knows {', '.join(known[:20])}.")
            ids.append(number or 0)
        return np.array(ids, np.int64)
