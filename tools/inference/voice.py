"""`lockstep.Voice` leads from a checkpoint or an exported folder to speech."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lockstep.executor.distributed.ranks import choose_device
from lockstep.storage import is_address

from ..core.addresses import fetch_weights
from ..core.errors import UsageError
from ..core.opening import open_model
from ..core.options import ModelOptions
from ..core.speech import AnyPath, Speech
from ..core.trained import Trained
from .speaker import GENERATORS, Outcome, Script, ScriptWriter, naming, speak_scripts

log = logging.getLogger("lockstep.tools")


class Voice:
    """A Voice is a trained model with its text handling, its speakers and its vocoder.

    `speak`, `stream` and `mel` take the same keywords: a `prompt` or a `speaker`, the text's `language`, an
    `emotion`, and the settings `speed`, `seed`, `steps`, `guidance`, `temperature` and `max_characters`.
    CosyVoice takes `prompt_text` and `instruct` too, but not `steps`, `guidance` or `temperature`.

    Threads may share a voice. All voices of a process take turns, one batch at a time.
    """

    def __init__(self, trained: Trained) -> None:
        with GENERATORS:
            self._writer = ScriptWriter(trained.family, trained.model())

    @classmethod
    def load(
        cls,
        path: AnyPath | Sequence[AnyPath] = (),
        *,
        pretrained: AnyPath | None = None,
        device: str | torch.device = "auto",
        vocoder: AnyPath | None = None,
        config: AnyPath | None = None,
        overrides: Sequence[str] = (),
        stored_embeddings: AnyPath | None = None,
    ) -> "Voice":
        """Open a run's folder, a weights file or an exported folder.

        `pretrained` is a published model, as the flag takes it. `path` then lists its trained parts, if any.
        `overrides` are `section.key=value`, as on the command line. A model of your own needs its `config`.
        `stored_embeddings` is a training shard, to try the speaker encoder on if training used none.
        """
        paths = [
            Path(_local(each)).expanduser()
            for each in ([path] if isinstance(path, str | os.PathLike) else path)
        ]
        if vocoder is not None:
            quoted = os.fspath(_local(vocoder)).replace("'", "''")
            overrides = [*overrides, f"synthesis.vocoder='{quoted}'"]
        options = ModelOptions(
            config=None if config is None else os.fspath(config),
            overrides=overrides,
            pretrained=None if pretrained is None else os.fspath(pretrained),
            checkpoints=paths,
            stored_embeddings=None
            if stored_embeddings is None
            else Path(_local(stored_embeddings)).expanduser(),
        )
        with GENERATORS:
            return cls(open_model(options, choose_device(str(device))))

    @property
    def speakers(self) -> list[str]:
        """The names that `speaker` takes."""
        return self._writer.family.speakers

    @property
    def sample_rate(self) -> int:
        with GENERATORS:  # A family may build its models to find out.
            return self._writer.family.sample_rate

    def speak(
        self, text: str, *, prompt: AnyPath | None = None, speaker: str | None = None, **options: Any
    ) -> Speech:
        """Say `text` in the voice of a recording or of a named speaker. With one speaker, give neither."""
        script = self._writer.write(text, prompt=prompt, speaker=speaker, **options)
        return script.speech(checked_sentences(script))

    def speak_many(self, requests: Iterable[Mapping[str, Any]]) -> list[Speech]:
        """Say many texts in batches. A request has `text` and any keywords of `speak`, and perhaps an `utt`.

        Each gets what `speak` gives it, to rounding.
        """
        scripts = []
        for number, request in enumerate(requests):
            with naming(f"requests[{number}]: "):
                if not isinstance(request, Mapping) or not isinstance(request.get("text"), str):
                    raise UsageError('a request is a dict such as {"text": "Hello.", "speaker": "ann"}.')
                scripts.append(self._writer.write(**{key: request[key] for key in request if key != "utt"}))
        speeches = []
        for number, (script, outcomes) in enumerate(zip(scripts, speak_scripts(scripts), strict=True)):
            with naming(f"requests[{number}]: "):
                speeches.append(script.speech(checked_sentences(script, outcomes)))
        return speeches

    def stream(self, text: str, **options: Any) -> Iterator[Speech]:
        """Yield each sentence as soon as it is made. Joined, their samples are those of `speak`."""
        return checked_sentences(self._writer.write(text, **options))

    def mel(self, text: str, **options: Any) -> np.ndarray:
        """Return the (T, n_mels) log-mel of `speak`, without running the vocoder."""
        return self._writer.write(text, **options).mel()


def checked_sentences(script: Script, outcomes: Iterable[Outcome] | None = None) -> Iterator[Speech]:
    """Yield a script's sentences, and warn of any that the model leaves out, which a long text would hide."""
    for sentence in script.sentences(outcomes):
        if not sentence.samples.any():
            log.warning("The model ended at once, and left out %.200r. Try another seed.", sentence.text)
        yield sentence


def _local(path: AnyPath) -> AnyPath:
    return fetch_weights(str(path)) if is_address(path) else path
