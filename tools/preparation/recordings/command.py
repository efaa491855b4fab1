"""This module offers `prepare`, which is the whole work of the command as one call."""

from importlib.util import find_spec
from pathlib import Path

from ...core.errors import UsageError
from .options import PrepareOptions

_PACKAGES = ("anyascii", "distillmos", "praatio", "pysubs2", "rapidfuzz", "silero_vad", "transformers")


def prepare(options: PrepareOptions) -> Path:
    """Bring the corpus in `options.out` up to date with the recordings, and return its folder.

    Under torchrun, every rank has to call this. The corpus is complete when it returns.
    """
    if missing := [name.replace("_", "-") for name in _PACKAGES if find_spec(name) is None]:
        raise UsageError(f"prepare needs the extra `prepare`: pip install {' '.join(missing)}")
    from .pipeline import run

    run(options)
    return options.out


def review_advice(out: Path) -> list[str]:
    """Return a line that points to a prepared corpus's page, if nobody has reviewed some transcripts."""
    from .folder import Folder

    return Folder(out).review_advice
