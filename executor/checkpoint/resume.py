"""Where a launch starts from, and whether the stored run is still the same run."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..config import ExecutorConfig
from ..errors import DamagedFile, ExecutorError
from . import state_files as states
from .weights_files import read_info

log = logging.getLogger("lockstep.executor")


@dataclass(frozen=True)
class Origin:
    """`own_state` is in `model_dir`; `state` and `checkpoint` continue a run; `init` is weights alone."""

    kind: Literal["fresh", "own_state", "state", "checkpoint", "init"]
    path: Path = Path()


def find_origin(config: ExecutorConfig) -> Origin:
    """Reads and verifies, but changes nothing."""
    if config.checkpoint and config.init_from:
        raise ExecutorError(
            "Give --checkpoint to continue a run or --init_from to start a new one, not both."
        )
    own = states.newest_whole(config.model_dir) if config.model_dir and config.keep_states else None
    if own is not None:
        for flag, path in (("checkpoint", config.checkpoint), ("init_from", config.init_from)):
            if path is not None:
                log.warning(
                    "The state %s wins over --%s. To start from that, use a new model_dir.", own, flag
                )
        return Origin("own_state", own)
    if config.model_dir and not config.keep_states and states.list_states(config.model_dir):
        raise ExecutorError(
            f"keep_states is 0, but {config.model_dir} has a state. Raise it to resume from there."
        )
    given = config.checkpoint or config.init_from
    if given is None:
        return Origin("fresh")
    if not given.exists():
        raise ExecutorError(f"There is no checkpoint {given}. Check the path.")
    if config.init_from:
        return Origin("init", given)
    state = _state_in(given) if given.is_dir() else _state_saved_with(given)
    return Origin("checkpoint", given) if state is None else Origin("state", state)


def _state_in(folder: Path) -> Path:
    run = folder.parent if folder.name == "state" else folder
    state = folder if states.verify(folder) else states.newest_whole(run)
    if state is None:
        raise ExecutorError(f"{folder} holds no whole state. Give a state, a run's folder or a weights file.")
    return state


def _state_saved_with(weights: Path) -> Path | None:
    info = read_info(weights)
    for state in states.list_states(weights.parent) if info and not info.get("ema") else []:
        try:
            if (
                state.name.endswith(f"_step_{info['step']}")
                and states.verify(state)
                and states.StoredState(state).meta["progress"]["run_id"] == info.get("run_id")
            ):
                return state
        except DamagedFile as error:
            log.warning("Passing over a damaged state: %s.", error)
    return None


def differences(before: Any, now: Any, name: str = "") -> list[str]:
    """A line for each value that differs. Keys that only one side has are left out, except in `args`."""
    if isinstance(before, Mapping) and isinstance(now, Mapping) and not name.endswith(".args"):
        shared = [key for key in now if key in before]
        return [line for key in shared for line in differences(before[key], now[key], f"{name}.{key}")]
    return [] if before == now else [f"{name[1:]}: {_short(before)} -> {_short(now)}"]


def _short(value: Any) -> str:
    text = str(value)
    return text if len(text) <= 80 else text[:77] + "..."


def refuse_changed_identity(before: Mapping[str, Any], now: Mapping[str, Any], source: Path) -> None:
    if changed := differences(before, now):
        raise ExecutorError(
            f"Cannot resume from {source}, because this is another run: {'; '.join(changed)}. "
            "Undo that, or start a new model_dir with --init_from."
        )
