"""This module leads from the voice that a caller names to a script. Only the server's flags name a file."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from lockstep.executor.checkpoint.weights_files import some_of
from lockstep.frontend.text.normalization import Unreadable

from ..core.errors import UsageError
from ..core.voices import check_name
from ..inference.speaker import Script, ScriptWriter

DEFAULT = "default"
#: Apps offer these voices of OpenAI's, and often no others.
STOCK = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)


class Voices:
    """These are the model's speakers, and the default voice if the flags or the model leave no choice."""

    def __init__(self, writer: ScriptWriter, prompt: Path | None, request: Mapping[str, str | None]) -> None:
        self.family, speaker, speakers = writer.family, request.get("speaker"), writer.family.speakers
        write: Callable[..., Script] = writer.write
        write = partial(write, **request)
        self._writers = {name: partial(write, speaker=name, prompt_text=None) for name in speakers}
        self._default: Callable[..., Script] | None = None
        if prompt or speaker or request.get("prompt_text") or len(speakers) <= 1:
            self._default = partial(write, prompt=prompt and prompt.expanduser().absolute())
            if speaker or prompt or not speakers:
                self._writers[speaker or DEFAULT] = self._default
        self.names = list(self._writers)

    def named(self, name: str) -> Callable[..., Script]:
        """Return `ScriptWriter.write` for a voice."""
        if name in self._writers or name not in (DEFAULT, *STOCK):
            check_name("voice", name, self.names)
            return self._writers[name]
        if self._default is None:
            raise UsageError(
                f"This model has several voices, and none is {name}. Name one ({some_of(self.names)}), "
                f"or start the server with --speaker NAME, which {name} then stands for."
            )
        return self._default

    def trial(self) -> Script:
        """Return a short script to warm up with, or raise what is wrong with the server's flags."""
        write = self._default or self._writers[self.names[0]]
        for text in ("Hello", "1"):  # The model may know no Latin letter, and no figure either.
            with suppress(UsageError, Unreadable):
                return write(text)
        return write(" ".join(self.family.data.vocabulary.symbols[-8:]) or "Hello")
