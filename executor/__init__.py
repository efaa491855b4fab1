"""The training loop: ranks, steps, cross-validation and checkpoints. It knows nothing of speech."""

from executor.config import ExecutorConfig
from executor.core import Executor
from executor.errors import ExecutorError
from executor.hooks import Hook

__all__ = ["Executor", "ExecutorConfig", "ExecutorError", "Hook"]
