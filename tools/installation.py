"""Explaining a torchaudio that does not fit torch, wherever it happens to be imported first."""

import traceback


def misfit_of_torchaudio(error: BaseException) -> str | None:
    """The message, if `error` came up while torchaudio was being imported."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if not any(frame.f_locals.get("__name__") == "torchaudio" for frame in frames):
        return None
    from importlib.metadata import version

    import torch

    cause = error.__cause__ or error  # torch's "Could not load this library" hides what was missing.
    cuda = torch.version.cuda
    build = f"cu{cuda.replace('.', '')}" if cuda else "cpu"
    return (
        f"torchaudio {version('torchaudio')} does not load beside torch {torch.__version__}: "
        f"{str(cause).rstrip('. ')}. It was probably built for another CUDA or another torch. "
        "Install both from one index: "
        f"pip install --force-reinstall torch torchaudio --index-url https://download.pytorch.org/whl/{build}"
    )
