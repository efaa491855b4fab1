"""The little that the executor knows about a batch, and about what a model returns for it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch

from .errors import ExecutorError

Scalar = torch.Tensor | float

NOT_METRICS = ("weight", "per_example", "per_example_weight")


def tensors_in(batch: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(batch, torch.Tensor):
        yield name, batch
    elif isinstance(batch, Mapping | list | tuple):
        for key, value in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from tensors_in(value, f"{name}.{key}" if name else str(key))


def utterances_in(batch: Any) -> list[str]:
    return list(batch["utts"]) if isinstance(batch, Mapping) and "utts" in batch else []


def count_examples(batch: Any) -> int:
    if isinstance(batch, Mapping) and "utts" in batch:
        return len(batch["utts"])
    for _, tensor in tensors_in(batch):
        if tensor.ndim:
            return len(tensor)
    raise ExecutorError(
        "Cannot count a batch that has no `utts` and no tensor. Return `weight` beside `loss`."
    )


def read_result(result: Any, batch: Any) -> tuple[Scalar, dict[str, Scalar]]:
    """The weight and the detached scalars in a model's result. Nothing here waits for the device."""
    loss = result.get("loss") if isinstance(result, Mapping) else None
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise ExecutorError(
            "The model's forward(batch, device) must return a dict with a scalar tensor `loss`."
        )
    scalars: dict[str, Scalar] = {}
    for name, value in result.items():
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            scalars[name] = value.detach().reshape(())
        elif isinstance(value, Real):
            scalars[name] = float(value)
    if result.get("weight") is not None and "weight" not in scalars:
        raise ExecutorError("The model's `weight` must be one number: the count that `loss` is a mean over.")
    weight = scalars["weight"] if "weight" in scalars else float(count_examples(batch))
    return weight, {name: value for name, value in scalars.items() if name not in NOT_METRICS}


def to_floats(values: list[Scalar]) -> list[float]:
    """Read many scalars with one wait for the device."""
    on_gpu = [value for value in values if isinstance(value, torch.Tensor) and value.is_cuda]
    read = iter(torch.stack([value.double() for value in on_gpu]).tolist() if on_gpu else [])
    return [next(read) if isinstance(v, torch.Tensor) and v.is_cuda else float(v) for v in values]


def name_utterances(utts: list[str], most: int = 100) -> str:
    more = f" and {len(utts) - most} more" if len(utts) > most else ""
    return ", ".join(map(str, utts[:most])) + more


@contextmanager
def explaining_memory(batch: Any, advice: str) -> Iterator[None]:
    """Turn running out of memory on `batch` into a message that says what to change."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        tensors = sorted(tensors_in(batch), key=lambda item: -item[1].numel())[:3]
        shapes = ", ".join(f"{name} {tuple(tensor.shape)}".strip() for name, tensor in tensors)
        size = f"of {count_examples(batch)} examples ({shapes})" if tensors else "without tensors"
        raise ExecutorError(f"Out of memory on a batch {size}. {advice}\n{error}") from error


class Uploader:
    """Copies the pinned matrices of a batch to the GPU on a side stream, while earlier work still runs.

    Vectors such as lengths stay on the CPU, where a model can read them without waiting.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: Any) -> Any:
        if self._stream is None:
            return batch
        compute = torch.cuda.current_stream(self._device)

        def upload(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.ndim > 1 and value.is_pinned():
                value = value.to(self._device, non_blocking=True)
                value.record_stream(compute)
            elif type(value) is dict:
                value = {key: upload(item) for key, item in value.items()}
            elif type(value) in (list, tuple):
                value = type(value)(upload(item) for item in value)
            return value

        with torch.cuda.stream(self._stream):
            batch = upload(batch)
        compute.wait_stream(self._stream)
        return batch
