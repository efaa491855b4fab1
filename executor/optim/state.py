"""Storing an optimizer and its scheduler so that a resumed run keeps their state but takes new settings."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ..distributed.fsdp import cut_like
from ..errors import ExecutorError

NOT_SETTINGS = ("params", "param_names")


class OptimState:
    """Build it before training: what the optimizer and scheduler hold then counts as their settings."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, scheduler: Any) -> None:
        self._optimizer, self._scheduler = optimizer, scheduler
        names = {parameter: name for name, parameter in model.named_parameters()}
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if any(parameter not in names for parameter in parameters):
            raise ExecutorError(
                "The optimizer holds a parameter that is not the model's, so its gradient would not be "
                "reduced. Make it a part of the model, and build the optimizer after any sharding."
            )
        self._parameters = {names[parameter]: parameter for parameter in parameters}
        self._declared = self._current()

    def tensors(self) -> dict[str, Any]:
        if len(self._optimizer.param_groups) != len(self._declared["groups"]):
            raise ExecutorError(
                "The optimizer has gained a group, which could not be resumed. Add it at the start."
            )
        return {
            f"optimizer/{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._optimizer.state.get(parameter, {}).items()
        }

    def meta(self) -> dict[str, Any]:
        return {"declared": self._declared, "current": self._current()}

    def load(self, tensors: Mapping[str, Any], meta: Mapping[str, Any]) -> list[str]:
        """Restore the state, and return a line for each setting that differs from the stored one."""
        before, now, stored = meta["declared"], self._declared, meta["current"]
        for part in ("optimizer_type", "scheduler_type"):
            if before[part] != now[part]:
                raise _refusal(f"the {part.replace('_', ' ')} was {before[part]} and is now {now[part]}")
        if len(before["groups"]) != len(now["groups"]):
            raise _refusal(f"the optimizer had {len(before['groups'])} groups and has {len(now['groups'])}")

        changes: list[str] = []
        fresh = self._optimizer.state_dict()
        for group, old, new, moved in zip(
            fresh["param_groups"], before["groups"], now["groups"], stored["groups"], strict=True
        ):
            group.update(_merge_group(old, new, moved, changes))
        self._optimizer.load_state_dict({**fresh, "state": self._moments(tensors)})
        if self._scheduler is not None:
            self._load_scheduler(before["scheduler"], now["scheduler"], stored["scheduler"], changes)
        return list(dict.fromkeys(changes))

    def skip_to(self, step: int) -> None:
        """Move a fresh scheduler on to `step`."""
        if isinstance(self._scheduler, LambdaLR):
            self._scheduler.last_epoch += step - 1
            self._scheduler.step()
        elif hasattr(self._scheduler, "set_step"):  # CosyVoice's
            self._scheduler.set_step(step - 1)
            self._scheduler.step()
        elif self._scheduler is not None:
            for _ in range(step):
                self._scheduler.step()

    def _current(self) -> dict[str, Any]:
        groups = [
            {key: value for key, value in group.items() if key not in NOT_SETTINGS}
            for group in self._optimizer.param_groups
        ]
        return {
            "optimizer_type": type(self._optimizer).__name__,
            "scheduler_type": type(self._scheduler).__name__,
            "groups": _plain(groups),
            "scheduler": {} if self._scheduler is None else _plain(self._scheduler.state_dict()),
        }

    def _moments(self, tensors: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
        numbers = {name: number for number, name in enumerate(self._parameters)}
        moments: dict[int, dict[str, Any]] = {}
        for path in tensors:
            name, _, key = path.rpartition("/")
            if name in numbers:
                value, parameter = tensors[path], self._parameters[name]
                if isinstance(value, torch.Tensor):
                    # Cloned, since the stored tensor is mapped from a file that will be deleted.
                    value = (cut_like(value, parameter) if value.shape == parameter.shape else value).clone()
                moments.setdefault(numbers[name], {})[key] = value
        return moments

    def _load_scheduler(self, before: dict, now: dict, stored: dict, changes: list[str]) -> None:
        changed = [key for key in now if key != "_last_lr" and not _same(before.get(key), now[key])]
        changes += [
            f"scheduler {key}: {before.get(key)} -> {now[key]}" for key in changed if key != "base_lrs"
        ]
        if not changed and not isinstance(self._scheduler, LambdaLR):
            self._scheduler.load_state_dict(stored)
            return
        # Many schedulers work each rate out from the last, so a new schedule has to be run from its start.
        if "last_epoch" not in stored:
            raise _refusal(f"the scheduler's {', '.join(changed)} has changed")
        for group, declared in zip(self._optimizer.param_groups, self._declared["groups"], strict=True):
            group.update(deepcopy(declared))
        self.skip_to(stored["last_epoch"] - now["last_epoch"])


def _merge_group(before: dict, now: dict, stored: dict, changes: list[str]) -> dict[str, Any]:
    """The stored values, which a scheduler may have moved, except where the setting itself was changed."""
    if before.get("amsgrad") != now.get("amsgrad"):
        raise _refusal("the optimizer's amsgrad has changed")
    merged = {key: stored.get(key, value) for key, value in now.items()}
    base = "initial_lr" if "initial_lr" in before and "initial_lr" in now else "lr"
    for key, value in now.items():
        if not _same(before.get(key), value) and (key != "lr" or base == "lr"):
            merged[key] = value
            changes.append(f"optimizer {key.removeprefix('initial_')}: {before.get(key)} -> {value}")
    if not _same(before[base], now[base]) and before[base]:
        merged["lr"] = stored["lr"] * now[base] / before[base]
    return merged


def _same(first: Any, second: Any) -> bool:
    return repr(first) == repr(second)  # Unlike ==, this also copes with tensors and NaN.


def _plain(value: Any) -> Any:
    """A copy without NumPy scalars, which schedulers often hold and the safe loader refuses."""
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else deepcopy(value)


def _refusal(what: str) -> ExecutorError:
    return ExecutorError(f"Cannot resume: {what}. Undo that, or start a new model_dir with --init_from.")
