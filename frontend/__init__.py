"""From files to batches: corpora, audio, mel, text, batch planning and the frozen speaker encoder."""

from frontend.audio import read_audio, write_audio
from frontend.errors import DataError
from frontend.mel import MelConfig, MelSpectrogram
from frontend.speaker_encoder import SpeakerEncoder, SpeakerEncoderConfig

__all__ = [
    "DataError",
    "MelConfig",
    "MelSpectrogram",
    "SpeakerEncoder",
    "SpeakerEncoderConfig",
    "read_audio",
    "write_audio",
]
