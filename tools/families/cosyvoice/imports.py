"""This module shortens CosyVoice's imports, by putting off those that neither training nor speech uses."""

import importlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lockstep.garbage import no_garbage_collection

#: By module, the functions that are imported from it.
_UNUSED = {
    "inflect": ["engine"],
    # The package `matcha.utils` imports Matcha's own trainer, and so Lightning, Hydra and matplotlib.
    "matcha.utils.instantiators": ["instantiate_callbacks", "instantiate_loggers"],
    "matcha.utils.logging_utils": ["log_hyperparameters"],
    "matcha.utils.rich_utils": ["enforce_tags", "print_config_tree"],
    "matcha.utils.utils": ["extras", "get_metric_value", "task_wrapper"],
    "matcha.utils.pylogger": [],
}
#: Matcha calls this as it is imported, and would have Lightning silence that logger on all ranks but one.
_REPLACED = {"matcha.utils.pylogger": {"get_pylogger": logging.getLogger}}


class Deferred:
    """A Deferred stands for what `make` returns, and has it made when it is first used."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    @cached_property
    def _made(self) -> Any:
        return self._make()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `inspect` and `copy` look for such names on everything.
            raise AttributeError(name)
        return getattr(self._made, name)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._made(*args, **kwargs)


class _Placeholder(ModuleType):
    """A _Placeholder has some members of a module. For any other, and for a call, it imports that module."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__spec__, self._stands_for = ModuleSpec(name, None), name
        vars(self).update({member: Deferred(partial(self.__getattr__, member)) for member in _UNUSED[name]})
        vars(self).update(_REPLACED.get(name, {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(self._stands_for) is self:
            del sys.modules[self._stands_for]
        return getattr(importlib.import_module(self._stands_for), name)


@contextmanager
def in_place_of(modules: Mapping[str, ModuleType | None]) -> Iterator[None]:
    """Let these stand for the modules of their names that are not yet imported. None makes an import fail."""
    added: dict[str, Any] = {name: module for name, module in modules.items() if name not in sys.modules}
    sys.modules.update(added)
    try:
        yield
    finally:
        for name, module in added.items():
            if sys.modules.get(name) is module:
                sys.modules.pop(name, None)


@contextmanager
def lean_imports() -> Iterator[None]:
    """Import CosyVoice within this."""
    with in_place_of({name: _Placeholder(name) for name in _UNUSED}), no_garbage_collection():
        yield
