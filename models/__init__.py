"""Networks with their losses and samplers, and vocoders."""

from models.acoustic import Synthesis
from models.config import FlowConfig, GPTConfig, MelRegressionConfig, SpeechLMConfig, StackConfig
from models.errors import ModelError
from models.flow import FlowMatchingTTS
from models.gpt import GPT
from models.griffin_lim import GriffinLim
from models.regression import MelRegression
from models.speech_lm import SpeechTokenLM

__all__ = [
    "GPT",
    "FlowConfig",
    "FlowMatchingTTS",
    "GPTConfig",
    "GriffinLim",
    "MelRegression",
    "MelRegressionConfig",
    "ModelError",
    "SpeechLMConfig",
    "SpeechTokenLM",
    "StackConfig",
    "Synthesis",
]
