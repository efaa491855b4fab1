"""From files to batches: corpora, audio, mel, text, batch planning and the frozen speaker encoder.

Each name is imported when it is first used, so that the handling of text works without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lockstep.frontend.audio import read_audio, write_audio
    from lockstep.frontend.corpus.config import DataConfig
    from lockstep.frontend.corpus.corpus import Corpus
    from lockstep.frontend.errors import DataError
    from lockstep.frontend.loading.speech import SpeechLoader
    from lockstep.frontend.mel import MelConfig, MelSpectrogram
    from lockstep.frontend.speaker.embeddings import SpeakerEmbeddings
    from lockstep.frontend.speaker.encoder import SpeakerEncoder, SpeakerEncoderConfig
    from lockstep.frontend.text.vocabulary import TextConfig, Vocabulary

__all__ = [
    "Corpus",
    "DataConfig",
    "DataError",
    "MelConfig",
    "MelSpectrogram",
    "SpeakerEmbeddings",
    "SpeakerEncoder",
    "SpeakerEncoderConfig",
    "SpeechLoader",
    "TextConfig",
    "Vocabulary",
    "read_audio",
    "write_audio",
]
_HOMES = {
    "Corpus": "corpus.corpus",
    "DataConfig": "corpus.config",
    "DataError": "errors",
    "MelConfig": "mel",
    "MelSpectrogram": "mel",
    "SpeakerEmbeddings": "speaker.embeddings",
    "SpeakerEncoder": "speaker.encoder",
    "SpeakerEncoderConfig": "speaker.encoder",
    "SpeechLoader": "loading.speech",
    "TextConfig": "text.vocabulary",
    "Vocabulary": "text.vocabulary",
    "read_audio": "audio",
    "write_audio": "audio",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(f"lockstep.frontend.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
