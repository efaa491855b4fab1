"""A neural codec turns samples into frames of codes, and back."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lockstep.device_errors import is_device_error
from lockstep.length_groups import length_groups, map_groups
from lockstep.products import fast_products

from .errors import DataError

#: The padded seconds that are decoded at once. Each takes about 30 MB, so on a CPU two clips are slower
#: together than apart.
_CPU_SECONDS, _GPU_SECONDS = 2, 80


class PublishedCodec(ABC):
    """A published codec's files are a configuration and weights. Its network is built at its first use."""

    default: str
    weights_file: str
    sample_rate: int
    #: Frames in a second, codes in a frame, and the values of a code.
    frame_rate: float
    slots: int
    codebook_size: int

    def __init__(self, source: str | None, device: torch.device) -> None:
        """`source` is a folder or a Hugging Face id."""
        self.source, self.device = source or self.default, device
        self.files = [_located(self.source, name) for name in ("config.json", self.weights_file)]
        try:
            self.config = json.loads(self.files[0].read_bytes())
        except (OSError, ValueError) as error:
            raise self._unusable(error) from None

    @cached_property
    def network(self) -> Any:
        try:
            return self._load().to(self.device).eval().requires_grad_(False)
        except Exception as error:  # Damaged weights fail in many ways.
            if is_device_error(error):
                raise
            raise self._unusable(error) from None

    @abstractmethod
    def encode(self, samples: Tensor) -> Tensor:
        """Turn samples (N,) into codes (frames, slots), on the device."""

    @abstractmethod
    def decode(self, codes: Tensor) -> Tensor:
        """Turn codes (frames, slots) into samples (N,)."""

    @abstractmethod
    def _load(self) -> Any: ...

    def _unusable(self, why: object) -> DataError:
        cause = str(why).strip().partition("\n")[0]
        return DataError(
            f"{self.source} cannot be used as {type(self).__name__}: {cause}. Check codec.weights."
        )


class Mimi(PublishedCodec):
    """A frame has one code of each of the first `codebooks`."""

    default, weights_file = "kyutai/mimi", "model.safetensors"

    def __init__(self, source: str | None, codebooks: int, device: torch.device) -> None:
        try:
            from transformers import MimiConfig
        except ImportError:
            raise DataError("codec.name: mimi needs: pip install transformers") from None
        super().__init__(source, device)
        if self.config.get("model_type") != "mimi":
            raise self._unusable("its config.json is that of another model")
        config: Any = MimiConfig.from_pretrained(self.files[0].parent)
        if codebooks > config.num_quantizers:
            raise DataError(f"{self.source} has {config.num_quantizers} codebooks. Lower codec.codebooks.")
        self.sample_rate, self.frame_rate = config.sampling_rate, config.frame_rate
        self.slots, self.codebook_size = codebooks, config.codebook_size

    def encode(self, samples: Tensor) -> Tensor:
        return self.network.encode(samples[None, None], num_quantizers=self.slots).audio_codes[0].T

    def decode(self, codes: Tensor) -> Tensor:
        return self.decode_many([codes])[0]

    def decode_many(self, clips: Sequence[Tensor]) -> list[Tensor]:
        """Decode in batches. A causal decoder never sees the padding after a clip's end."""

        def run(group: list[Tensor]) -> list[Tensor]:
            padded = torch.nn.utils.rnn.pad_sequence(group, batch_first=True)
            samples = self.network.decode(padded.mT).audio_values[:, 0]
            hop = samples.shape[1] // padded.shape[1]
            return [row[: len(codes) * hop] for row, codes in zip(samples, group, strict=True)]

        seconds = _CPU_SECONDS if self.device.type == "cpu" else _GPU_SECONDS
        budget = seconds * self.frame_rate * self.network.config.use_causal_conv
        with fast_products(self.network):
            return map_groups(run, clips, length_groups(list(map(len, clips)), budget))

    def _load(self) -> Any:
        from transformers import MimiModel

        folder = self.files[0].parent
        with without_bars():
            loaded: Any = MimiModel.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        network, found = loaded
        if found["missing_keys"]:
            raise ValueError(f"its weights lack {min(found['missing_keys'])}")
        return network


class Snac(PublishedCodec):
    """Finer codebooks have more codes. A frame is a coarsest code, with all finer ones in its time.

    They go by their start, the coarser first: for three codebooks that is 0 1 2 2 1 2 2, as in Orpheus.
    """

    default, weights_file = "hubertsiuzdak/snac_24khz", "pytorch_model.bin"

    def __init__(self, source: str | None, codebooks: int, device: torch.device) -> None:
        try:
            import snac  # noqa: F401
        except ImportError:
            raise DataError("codec.name: snac needs: pip install snac") from None
        super().__init__(source, device)
        if lacking := {"vq_strides", "sampling_rate", "encoder_rates", "codebook_size"} - {*self.config}:
            raise self._unusable(f"its config.json has no {min(lacking)}")
        strides = self.config["vq_strides"]
        if codebooks != len(strides):
            raise DataError(f"{self.source} needs all its codebooks. Set codec.codebooks={len(strides)}.")
        starts = [(at, book) for book, stride in enumerate(strides) for at in range(0, strides[0], stride)]
        #: For each codebook, its slots in a frame.
        self._slots = [
            [n for n, each in enumerate(sorted(starts)) if each[1] == book] for book in range(codebooks)
        ]
        self._order = [starts.index(each) for each in sorted(starts)]
        self._hop = strides[0] * math.prod(self.config["encoder_rates"])
        self.sample_rate, self.codebook_size = self.config["sampling_rate"], self.config["codebook_size"]
        self.slots, self.frame_rate = len(starts), self.sample_rate / self._hop

    def encode(self, samples: Tensor) -> Tensor:
        books = self.network.encode(samples[None, None])
        codes = torch.cat([book.view(books[0].shape[1], -1) for book in books], 1)[:, self._order]
        return codes[: -(-len(samples) // self._hop)]  # It pads to whole windows of its attention.

    def decode(self, codes: Tensor) -> Tensor:
        frames, stride = len(codes), self.config["vq_strides"][0]
        window = math.lcm(stride, self.network.attn_window_size or 1) // stride
        codes = torch.cat([codes, codes[-1:].expand(-frames % window, -1)])
        samples = self.network.decode([codes[:, slots].reshape(1, -1) for slots in self._slots])
        return samples[0, 0, : frames * self._hop]

    def _load(self) -> Any:
        from snac import SNAC

        network = SNAC(**self.config)
        network.load_state_dict(torch.load(self.files[1], map_location="cpu", weights_only=True))
        return network


CODECS: dict[str, type[Mimi | Snac]] = {"mimi": Mimi, "snac": Snac}


@contextmanager
def without_bars() -> Iterator[None]:
    """Hide the progress bar that transformers draws for each model, even into a log file.

    Downloads keep their bars, since they can take minutes.
    """
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils import logging

    shown, downloads_shown = logging.is_progress_bar_enabled(), not are_progress_bars_disabled()
    logging.disable_progress_bar()
    if downloads_shown:
        enable_progress_bars()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _located(source: str, name: str) -> Path:
    if not Path(source).is_absolute():
        return _downloaded(source, name)
    if not (path := Path(source) / name).is_file():
        raise DataError(f"There is no {path}. Set codec.weights to the codec's folder or Hugging Face id.")
    return path


@cache
def _downloaded(source: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, name))
    except Exception as error:  # The hub fails in many ways.
        cause = str(error).strip().partition("\n")[0]
        raise DataError(
            f"{source} is no folder, and its {name} cannot be downloaded: {cause}\n"
            "Set codec.weights to the codec's folder or Hugging Face id."
        ) from None
