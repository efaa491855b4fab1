"""This module lays an utterance out as the package's `generate` does, and stacks such lines into a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lockstep.frontend.text.languages import base_of

from .folder import Config

Batch = dict[str, Tensor]

#: These stand on the codec's side where it has no row of the talker's table: nothing, or the voice's vector.
NOTHING, VOICE = -1, -2


class Line(NamedTuple):
    """Each position of a Line is the sum of a text side and a codec side. Frames follow the `controls`."""

    #: The text side. Padding follows it, and it may reach into the frames or beyond.
    text: list[int]
    controls: list[int]
    voice: Tensor | None
    #: (frames, codebooks), of which the first `given` frames are not to be predicted.
    codes: Tensor
    given: int = 0
    #: Whether the end mark follows the last frame.
    ended: bool = False

    @property
    def length(self) -> int:
        return len(self.controls) + len(self.codes)


class Layout:
    def __init__(self, config: Config, tokenizer: Any) -> None:
        self.tokenizer, self._talker = tokenizer, config["talker_config"]
        self.pad, self._start, self._end = (config[f"tts_{name}_token_id"] for name in ("pad", "bos", "eos"))
        self._role = self._ids("<|im_start|>assistant\n")
        self._languages: dict[str, int] = self._talker["codec_language_id"]
        self._by_code = {base_of(name): row for name, row in self._languages.items() if "dialect" not in name}

    def language_id(self, language: str, speaker: str = "") -> int | None:
        """Return the id for a label such as `en` or `English`. None stands for the package's Auto."""
        dialect = self._talker["spk_is_dialect"].get(speaker.lower())
        if dialect and (not language or base_of(language) == "zh"):
            return self._languages[dialect]
        return self._languages.get(language.lower(), self._by_code.get(base_of(language)))

    def text_ids(self, text: str) -> list[int]:
        return self._ids(text.strip())

    def instruct_ids(self, instruct: str) -> list[int]:
        return self._ids(f"<|im_start|>user\n{instruct}<|im_end|>\n") if instruct else []

    def line(
        self,
        text: Sequence[int],
        codes: Tensor,
        voice: Tensor | None,
        *,
        streaming: bool,
        language: int | None = None,
        instruct: str = "",
    ) -> Line:
        """Return the line in which the `text` runs beside the frames if `streaming`, and else before them.

        A prompt's text and codes simply go in front of the utterance's own.
        """
        think, nothink, opening, closing, pad, start = (
            self._talker[f"codec_{name}_id"]
            for name in ("think", "nothink", "think_bos", "think_eos", "pad", "bos")
        )
        turn = [*self.instruct_ids(instruct), *self._role]
        tags = [nothink, opening, closing] if language is None else [think, opening, language, closing]
        tags += [] if voice is None else [VOICE]
        waiting = [] if streaming else [pad] * (len(text) + 1)
        return Line(
            text=[*turn, *[self.pad] * len(tags), self._start, *text, self._end],
            controls=[*[NOTHING] * len(turn), *tags, pad, *waiting, start],
            voice=voice,
            codes=codes,
        )

    def batch(self, lines: Sequence[Line]) -> Batch:
        """Stack B lines of up to T positions. Padding is on the right, where a causal model never looks.

        `text` (B, T) points into the distinct `text_ids`, and `controls` (B, T) is the codec's side. The N
        frames of `codes` lie at `places` in the flat positions. Vectors stay on the host, so nothing waits.
        """
        length = max(line.length for line in lines)
        text = torch.tensor([[*line.text, *[self.pad] * length][:length] for line in lines])
        text_ids, text = text.unique(return_inverse=True)
        controls = pad_sequence([torch.tensor(line.controls) for line in lines], True, NOTHING)
        controls = F.pad(controls, (0, length - controls.shape[1]), value=NOTHING)
        places = [
            row * length + torch.arange(len(line.controls), line.length) for row, line in enumerate(lines)
        ]
        codes = torch.cat([line.codes for line in lines])
        batch = {"text_ids": text_ids, "text": text, "controls": controls, "codes": codes, "targets": codes}
        batch |= {"places": torch.cat(places), "frames": torch.tensor([len(line.codes) for line in lines])}
        batch |= {"given": torch.tensor([line.given for line in lines])}
        batch |= {"ends": torch.tensor([line.length - 1 if line.ended else -1 for line in lines])}
        if voices := [line.voice for line in lines if line.voice is not None]:
            batch["voices"] = torch.stack(voices)
            batch["voice_places"] = (controls == VOICE).flatten().nonzero()[:, 0]
        return batch

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids
