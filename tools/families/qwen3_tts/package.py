"""This module imports the package `qwen-tts`. That takes seconds, so it waits until it is needed."""

import io
import logging
from contextlib import redirect_stdout
from functools import cache
from types import ModuleType

from lockstep.tools.core.errors import SetupError


@cache
def modeling() -> ModuleType:
    """Return the module of the package's model classes. The package's other modules can then be imported."""
    logging.getLogger("sox").disabled = True  # SoX and flash-attn serve a codec that is not used.
    try:
        with redirect_stdout(io.StringIO()):
            from qwen_tts.core.models import modeling_qwen3_tts
    except Exception as error:  # Under another version of transformers it fails in many ways.
        raise SetupError(
            f"qwen3_tts needs the package qwen-tts, with the transformers that it pins ({error}). "
            'In Lockstep\'s checkout, run: pip install ".[qwen3]"'
        ) from None
    return modeling_qwen3_tts
