"""Within a fine-tune, no metric model is given the same speech twice: the cache has what it returned.

A key is a hash of a whole batch's samples, of the model and of where it runs. So a result from the cache
is the very one that would be computed, whoever has made the speech and on however many ranks.
"""

import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
import xxhash
from torch import Tensor

import lockstep
from lockstep.frontend.cache import cache_folder, digest
from lockstep.frontend.errors import DataError
from lockstep.loaded_models import loaded_once

from ..core.runs import content_of

T = TypeVar("T")

#: Another version of any of these may round in another way.
_LIBRARIES = ("torch", "transformers", "distillmos", "onnxruntime", "onnxruntime-gpu")


class _Cache(NamedTuple):
    folder: Path
    #: The kind of processor that computes the results.
    hardware: str


_CACHE = ContextVar[_Cache | None]("metric cache", default=None)


@contextmanager
def _using(store: _Cache | None) -> Iterator[None]:
    token = _CACHE.set(store)
    try:
        yield
    finally:
        _CACHE.reset(token)


def caching_metrics(cache_dir: str | None, device: torch.device) -> AbstractContextManager[None]:
    """Return a context within which `cached` keeps the results of models on `device`."""
    on_gpu = device.type == "cuda"
    hardware = torch.cuda.get_device_name(device) if on_gpu else torch.backends.cpu.get_cpu_capability()
    try:
        return _using(_Cache(cache_folder("metrics", cache_dir), hardware))
    except DataError:  # A cache that is read-only may still hold all else that the run needs.
        return _using(None)


def uncached() -> AbstractContextManager[None]:
    """Return a context within which the models do run, as they must to show the memory that they take."""
    return _using(None)


def cached(inputs: Callable[[], object], compute: Callable[[], list[T]]) -> list[T]:
    """Return the JSON values that `compute` gives. `inputs` returns all that bears on them, with tensors."""
    if (store := _CACHE.get()) is None:
        return compute()
    key = digest(json.dumps(inputs(), default=_hash_of), store.hardware, _versions())
    path, partial = store.folder / f"{key}.json", store.folder / f"{key}.json.{uuid.uuid4().hex}"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    results = compute()
    with suppress(OSError):  # A full disk must not end a round on this rank alone.
        partial.write_text(json.dumps(results))
        os.replace(partial, path)
    return results


def model_identity(name: str) -> str:
    """Return what stands for a model of transformers among the `inputs`. Call this once it is loaded."""
    return name if _CACHE.get() is None else loaded_once(lambda: ("identity", name), lambda: _content(name))


def _content(name: str) -> str:
    """Return a folder's hash, or the path of a download, which names its commit."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).exists():
        return content_of(Path(name))
    found = try_to_load_from_cache(name, "config.json")
    return found if isinstance(found, str) else uuid.uuid4().hex  # Without it, no later run can be sure.


def _hash_of(samples: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(samples.numpy().tobytes())


@cache
def _versions() -> list[str]:
    found = (each.version for name in _LIBRARIES for each in metadata.distributions(name=name))
    return [lockstep.__version__, *found]
