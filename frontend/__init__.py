"""From files to batches: corpora, audio, mel, text, batch planning and the frozen speaker encoder."""

from frontend.audio import read_audio, write_audio
from frontend.config import DataConfig
from frontend.corpus import Corpus
from frontend.embeddings import SpeakerEmbeddings
from frontend.errors import DataError
from frontend.loader import SpeechLoader
from frontend.mel import MelConfig, MelSpectrogram
from frontend.speaker_encoder import SpeakerEncoder, SpeakerEncoderConfig
from frontend.text import TextConfig, Vocabulary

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
