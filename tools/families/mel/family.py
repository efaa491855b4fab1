"""This family speaks with a network whose `synthesize` turns symbol ids and a voice into a log-mel."""

import inspect
import logging
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.frontend.speaker.voices import label_id
from lockstep.frontend.text.speaking import pieces_of
from lockstep.products import fast_products
from lockstep.protocols import supports
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.exported import DROPPED
from lockstep.tools.core.family import Family
from lockstep.tools.core.family.model import M
from lockstep.tools.core.protocols import Synthesizes
from lockstep.tools.core.speech import Request, Speech, levelled
from lockstep.tools.core.vocoders import Vocoder
from lockstep.tools.core.voices import check_name

log = logging.getLogger("lockstep.tools")


class _HasDurations(Protocol):
    #: (L,) the frames of each token, in what a model's `synthesize` returns.
    durations: Tensor | None


class _Aligns(Protocol):
    mel_mean: Tensor

    def align(self, batch: Mapping[str, Tensor], device: torch.device) -> Tensor:
        """Return (B, L, T) which token each frame of a recording belongs to."""


class MelFamily(Family[M]):
    """A prepared request holds its ids, and the arguments of `synthesize` that say who speaks."""

    #: The model's class. Its `synthesize` gets the voice and the settings that it has parameters for.
    network: type[nn.Module]

    @cached_property
    def accepted(self) -> Collection[str]:
        assert supports(self.network, Synthesizes)
        return inspect.signature(self.network.synthesize).parameters

    @property
    def request_keys(self) -> Collection[str]:  # type: ignore[override]
        return {*self.accepted, "max_characters"}

    @property
    def takes_embedding(self) -> bool:
        return "embedding" in self.accepted

    @property
    def speakers(self) -> list[str]:
        if self.takes_embedding:
            return super().speakers
        return [name for name in self.data.state["labels"].get("speaker", ()) if not name.startswith(DROPPED)]

    def drop_speakers(self, names: Collection[str]) -> None:
        super().drop_speakers(names)
        if not self.takes_embedding and names:
            labels = self.data.state["labels"]
            kept = [f"{DROPPED}{n}" if name in names else name for n, name in enumerate(labels["speaker"])]
            self.data.state["labels"] = labels | {"speaker": kept}

    def prepare(self, request: Request) -> Sequence[Request]:
        vocabulary, longest = (
            self.data.vocabulary,
            None if request.recording else request.settings.max_characters,
        )
        pieces = pieces_of(vocabulary, request.text, request.language, longest)
        if not (audible := [piece for piece in pieces if piece.ids]):
            known = f" It knows: {' '.join(vocabulary.symbols[:200])}" if vocabulary.symbols else ""
            raise UsageError(f"The model knows no symbol of {request.text!r:.200}.{known}")
        voice = self.voice_of(request)
        unknown = list(dict.fromkeys(symbol for piece in pieces for symbol in piece.unknown))
        if unknown and not request.recording:
            listed = ", ".join(map(repr, unknown[:20])) + ", ..." * (len(unknown) > 20)
            log.warning("Leaving out what is unknown to the model in %.60r: %s", request.text, listed)
        return [request.piece(number, piece.text, (piece.ids, voice)) for number, piece in enumerate(audible)]

    def voice_of(self, request: Request) -> dict[str, Any]:
        """Return an `embedding`, or label ids.

        Where training had only one language, say, it need not be named.
        """
        if self.takes_embedding:
            return {"embedding": self.data.embedding_of(request)}
        asked = {"speaker": request.speaker, "language": request.language, "emotion": request.emotion}
        voice, listed, usual = {}, ", ".join(self.speakers[:20]), self.data.state.get("languages", {})
        # The labels of a corpus's row may be new to the model.
        of_corpus = any(each and each.place for each in (request.prompt, request.recording))
        for label, name in asked.items():
            known = self.data.state["labels"].get(label, [])
            number = 0 if of_corpus and not name else label_id(label, name, known, usual)
            if name and not of_corpus and (number is None or label == "speaker"):  # It may have been dropped.
                check_name(label, name, self.speakers if label == "speaker" else known)
            voice[label] = number or 0
        if request.prompt is not None and not request.speaker and not of_corpus:
            way_out = f", and name a speaker: {listed}" if listed else ""
            raise UsageError(f"This model cannot copy a voice. Leave the prompt out{way_out}.")
        if listed and not voice["speaker"] and not of_corpus:
            raise UsageError(f"Name a speaker: {listed}.")
        return voice

    def arguments(self, request: Request) -> dict[str, Any]:
        offered = request.settings.model_dump(exclude={"vocoder", "max_characters"}) | request.prepared[1]
        return {name: value for name, value in offered.items() if name in self.accepted}

    def synthesize(self, model: M, requests: Sequence[Request]) -> Sequence[Any]:
        """Return for each its mel (T, n_mels), or an object with that as `mel` and with `durations`."""
        raise NotImplementedError

    def mels(self, model: M, requests: Sequence[Request]) -> list[Tensor]:
        with fast_products(model):
            results = self.synthesize(model, requests)
        return [each if isinstance(each, Tensor) else each.mel for each in results]

    def mel(self, model: M, request: Request) -> Tensor:
        return self.mels(model, [request])[0]

    def vocode(self, mels: Sequence[Tensor]) -> list[Tensor]:
        vocoder = cast(Vocoder, self.vocoder)
        return list(map(levelled, vocoder.many([mel.to(self.device) for mel in mels])))

    def speak_many(self, model: M, requests: Sequence[Request]) -> list[Speech]:
        mels = self.mels(model, requests)
        return [
            Speech(samples.numpy(), self.sample_rate, mel.cpu().numpy(), request.text)
            for request, mel, samples in zip(requests, mels, self.vocode(mels), strict=True)
        ]

    def resynthesize_many(self, recordings: Sequence[Tensor]) -> list[Tensor]:
        return self.vocode(list(map(self.spectrogram, recordings)))

    def pictures(self, model: M, request: Request) -> dict[str, np.ndarray]:
        """Return the alignment that the model predicts, and the one that training finds in the recording."""
        from lockstep.tools.core.pictures import alignment_picture  # matplotlib is slow to import.

        (ids, voice), vocabulary, paths = request.prepared, self.data.vocabulary, {}
        if (
            supports(result := self.synthesize(model, [request])[0], _HasDurations)
            and result.durations is not None
        ):
            paths["predicted_alignment"] = (
                F.one_hot(torch.repeat_interleave(result.durations), len(ids)).T,
                ids,
            )
        if request.recording is not None and supports(model, _Aligns):
            ids = vocabulary.encode(request.text, request.language)
            mel = self.spectrogram(request.recording.samples(self.sample_rate))
            batch = {"text": ids, "text_lengths": len(ids), "mel": mel, "mel_lengths": len(mel)}
            batch |= {name if name == "embedding" else f"{name}_id": value for name, value in voice.items()}
            batch = {key: torch.as_tensor(value)[None] for key, value in batch.items()}
            paths["searched_alignment"] = model.align(batch, model.mel_mean.device)[0], ids
        return {
            name: alignment_picture(path, list(map(vocabulary.symbol, ids)), self.recipe.mel)
            for name, (path, ids) in paths.items()
        }

    def decoder_graph(self, model: M) -> tuple[nn.Module, dict[str, Tensor], list[str]]:
        """Return for ONNX the module, its inputs besides the encoder's outputs and `x`, and its outputs."""
        raise NotImplementedError

    def export_onnx(self, model: M, folder: Path) -> None:
        from .onnx_export import check_graphs, require_onnx, write_graphs

        require_onnx()
        write_graphs(folder, model, self)
        check_graphs(folder, model, self)
