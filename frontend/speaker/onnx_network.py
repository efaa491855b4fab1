"""This module runs a speaker network from an ONNX file, such as CosyVoice's campplus.onnx."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep.device_errors import is_device_error
from lockstep.loaded_models import loaded_once

from ..cache import file_hash
from ..errors import DataError

logger = logging.getLogger("lockstep.frontend")

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
#: A model of one Identity node.
_PROBE = bytes.fromhex(
    "08083a330a100a017812017922084964656e74697479120167"
    "5a0d0a017812080a06080112020a00620d0a017912080a06080112020a004202100d"
)


def runtime_of(path: Path, device: torch.device | None = None) -> tuple[str, str]:
    """Return the version of ONNX Runtime and the provider that `OnnxModel` would use, for a cache's key."""
    onnxruntime = _library(path)
    on_gpu = device is not None and device.type == "cuda" and _loads_on_gpu(onnxruntime, device.index or 0)
    return onnxruntime.__version__, CUDA if on_gpu else CPU


def _providers(index: int) -> list[Any]:
    """By default cuDNN tries all its algorithms for each new shape, and every clip has another."""
    return [(CUDA, {"device_id": index, "cudnn_conv_algo_search": "HEURISTIC", "use_tf32": 0}), CPU]


@cache
def _loads_on_gpu(onnxruntime: Any, index: int) -> bool:
    """A provider that is listed may still lack its libraries, and a session then takes the CPU unasked."""
    advice = "With onnxruntime-gpu in place of onnxruntime they would use the GPU."
    if CUDA in onnxruntime.get_available_providers():
        with suppress(Exception):  # Its errors share no base class.
            getattr(onnxruntime, "preload_dlls", lambda: None)()  # Finds those that came with torch.
            if CUDA in onnxruntime.InferenceSession(_PROBE, providers=_providers(index)).get_providers():
                return True
        advice = f"Its CUDA provider does not load; install onnxruntime-gpu for CUDA {torch.version.cuda}."
    logger.warning("ONNX Runtime runs its files on the CPU. %s", advice)
    return False


def _library(path: Path) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise DataError(f"{path} needs ONNX Runtime: pip install onnxruntime") from None
    return onnxruntime


def open_session(path: Path, device: torch.device | None = None) -> Any:
    """Open an `InferenceSession` on `device` if ONNX Runtime can use it, and otherwise on the CPU.

    A call uses one thread, so its result does not depend on the machine's load. Threads may call at once.
    """
    if (provider := runtime_of(path, device)[1]) == CPU and path.is_file():  # One on a GPU cannot leave it.
        return loaded_once(lambda: ("onnx", file_hash(path)), lambda: _new_session(path, provider, None))
    return _new_session(path, provider, device)


def _new_session(path: Path, provider: str, device: torch.device | None) -> Any:
    onnxruntime = _library(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    providers = _providers(device.index or 0) if device is not None and provider == CUDA else [CPU]
    try:
        # In some versions, that fusion has CAM++ divide a clip's last segment by a whole one's length.
        session = onnxruntime.InferenceSession(
            str(path), options, providers=providers, disabled_optimizers=["Pad_Fusion"]
        )
    except Exception as error:  # its errors share no base class
        if is_device_error(error):
            raise
        raise DataError(f"{path} is damaged or no ONNX model ({error}). Download it again.") from None
    if provider not in session.get_providers():
        logger.warning("%s runs on the CPU, since ONNX Runtime could not put it on the GPU.", path.name)
    return session


class OnnxModel:
    """An OnnxModel takes the file's inputs in their order, and gives its first output."""

    def __init__(self, path: Path, device: torch.device | None = None) -> None:
        self.path, self._session = path, open_session(path, device)
        self._names = [each.name for each in self._session.get_inputs()]

    def __call__(self, *inputs: np.ndarray) -> np.ndarray:
        try:
            return self._session.run(None, dict(zip(self._names, inputs, strict=True)))[0]
        except Exception as error:
            if is_device_error(error):
                raise
            shapes = " and ".join(str(each.shape) for each in inputs)
            raise DataError(
                f"{self.path} fails on inputs shaped {shapes} ({error}). Check that it is the right file."
            ) from None


class OnnxNetwork(nn.Module):
    """An OnnxNetwork runs on the CPU, one clip at a time, since the file takes no lengths."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self._model = path, OnnxModel(path)
        self.dim = self._model(np.zeros((1, 200, 80), np.float32)).size

    def forward(self, clips: Sequence[Tensor]) -> Tensor:
        """Turn B clips of (T_i, 80) into (B, dim)."""
        vectors = [self._model(clip.cpu().numpy()[None]).ravel() for clip in clips]
        return torch.from_numpy(np.stack(vectors)).to(clips[0].device)
