"""A command that runs other commands loads their frozen models once, and shares them through this module."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar, cast

from torch import nn

T = TypeVar("T")

_KEPT = ContextVar[dict[Hashable, object] | None]("kept models", default=None)


@contextmanager
def keeping_models() -> Iterator[None]:
    """Within this block, `loaded_once` keeps what it has loaded."""
    token = _KEPT.set({})
    try:
        yield
    finally:
        _KEPT.reset(token)


def loaded_once(key: Callable[[], Hashable], load: Callable[[], T]) -> T:
    """Return what `load` gives. Within `keeping_models`, all calls with an equal `key()` get one object.

    So its users may move it to their device, and must change nothing else.
    """
    if (kept := _KEPT.get()) is None:
        return load()
    if (name := key()) not in kept:
        kept[name] = load()
    return cast(T, kept[name])


def move_models_to_cpu() -> None:
    for model in (_KEPT.get() or {}).values():
        if isinstance(model, nn.Module):
            model.cpu()
