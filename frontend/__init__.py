"""From files to batches: corpora, audio, mel, text, batch planning and the frozen speaker encoder."""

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
