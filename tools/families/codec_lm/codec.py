"""This is the recipe's codec, whether it is published or the user's own."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from lockstep.conf.loader import RecipeError
from lockstep.executor.forward import tf32
from lockstep.executor.seeding import kept_random_state, seed_all
from lockstep.frontend.cache import digest, file_hash
from lockstep.frontend.codecs import CODECS, Mimi, PublishedCodec
from lockstep.frontend.corpus.signatures import file_signature
from lockstep.tools.core import plugins

from .settings import CodecSection

_NEEDED = ("sample_rate", "frame_rate", "codebook_size", "encode", "decode")


class Codec:
    """A Codec takes and gives CPU tensors, computes in fp32 on `device`, and keeps the random state."""

    def __init__(self, settings: CodecSection, device: torch.device) -> None:
        self.settings, self.device, self._own = settings, device, settings.name not in CODECS
        with self._seeded(0):
            self._codec = self._create()
        self.sample_rate, self.frame_rate = int(self._codec.sample_rate), float(self._codec.frame_rate)
        self.slots, self.size = getattr(self._codec, "slots", settings.codebooks), self._codec.codebook_size
        #: What an export copies.
        self.files: list[Path] = [] if self._own else self._codec.files

    @cached_property
    def identity(self) -> dict[str, object]:
        """It gives the codes their meaning, and is the same wherever the files lie."""
        settings = self.settings
        if not self._own:
            weights = _file_hash(self.files[1], file_signature(str(self.files[1])))
            return {"name": settings.name, "codebooks": settings.codebooks, "weights": weights}
        hasher = xxh3_128()
        for tensor in self._codec.state_dict().values() if isinstance(self._codec, nn.Module) else ():
            hasher.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        name, shape = plugins.class_name(settings.name), [self.sample_rate, self.frame_rate, self.size]
        found = {"weights": hasher.hexdigest(), "shape": shape, "args": settings.args}
        return {"name": name, "codebooks": settings.codebooks, **found}

    @property
    def cache_key(self) -> str:
        """Covers all that could change a code."""
        source = inspect.getsourcefile(plugins.find(self.settings.name)) if self._own else None
        arithmetic = (
            torch.backends.cpu.get_cpu_capability() if self.device.type == "cpu" else self.device.type
        )
        return digest(self.identity, source and file_hash(Path(source)), torch.__version__, arithmetic)

    @contextmanager
    def working(self, seed: int = 0) -> Iterator[None]:
        """Compute in fp32 within this, with random numbers that depend on `seed` alone."""
        if isinstance(self._codec, PublishedCodec):
            with self._seeded(0):
                _ = self._codec.network  # Building it draws random numbers.
        with self._seeded(seed), tf32(self.device, False):
            yield

    @torch.no_grad()
    def encode(self, samples: Tensor) -> Tensor:
        """Turn samples (N,) at `sample_rate` into codes (frames, slots)."""
        codes = torch.as_tensor(self._codec.encode(samples.to(self.device))).cpu()
        whole = codes.ndim == 2 and len(codes) and codes.shape[1] == self.slots
        if not whole or codes.is_floating_point() or not 0 <= codes.min() <= codes.max() < self.size:
            raise RecipeError(
                f"{self.settings.name}: `encode` must give (frames, {self.slots}) whole numbers from 0 to "
                f"{self.size - 1}, but gave {tuple(codes.shape)} of {codes.dtype}. Check codec.codebooks."
            )
        return codes.long()

    @torch.no_grad()
    def decode(self, codes: Tensor, seed: int = 0) -> Tensor:
        """Turn codes (frames, slots) into samples (N,). SNAC adds noise, which the seed decides."""
        with self.working(seed):
            return torch.as_tensor(self._codec.decode(codes.to(self.device))).float().cpu()

    @torch.no_grad()
    def decode_many(self, clips: Sequence[Tensor], seeds: Sequence[int]) -> list[Tensor]:
        """Return what `decode` gives for each. Only Mimi draws no noise and is blind to padding."""
        if not isinstance(self._codec, Mimi):
            return list(map(self.decode, clips, seeds))
        with self.working():
            return [each.cpu() for each in self._codec.decode_many([x.to(self.device) for x in clips])]

    def _create(self) -> Any:
        settings = self.settings
        if not self._own:
            return CODECS[settings.name](settings.weights, settings.codebooks, self.device)
        codec = plugins.create(settings.name, args=settings.args, offered={"codebooks": settings.codebooks})
        if lacking := [name for name in _NEEDED if not hasattr(codec, name)]:
            raise RecipeError(f"The codec {settings.name} has no {', '.join(lacking)}. See docs/codec-lm.md.")
        return codec.to(self.device).eval() if isinstance(codec, nn.Module) else codec

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        with kept_random_state(self.device):
            seed_all(self.device, "codec", seed)
            yield


@cache
def _file_hash(path: Path, _stamp: int) -> str:
    return file_hash(path)
