"""The executor for CosyVoice-style scripts. This module gives the same class under both package names."""

from lockstep.executor.cosyvoice import Executor

__all__ = ["Executor"]
