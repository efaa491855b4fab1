"""How a run stands, judged from its folder alone. Monitors ask this often, so nothing here imports torch."""

import errno
import json
import os
import socket
import time
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

from .errors import UsageError

STATUS_VERSION = 1
ENDS = ("finished", "stopped", "failed")
#: A run whose lock tells nothing, as on another machine, is dead when its heartbeat has stopped this long.
HEARTBEAT_SILENCE = 180
#: The same for a run without one, which is heard from only after a step.
STATUS_SILENCE = 3600


@dataclass
class RunState:
    #: `awaited`, `running`, one of ENDS, or `dead` if the run ended without saying so.
    name: str
    #: The content of status.json, if the latest launch has written that.
    status: dict[str, Any] = field(default_factory=dict)

    def describe(self) -> str:
        status = self.status
        if not status:
            early = "it is starting" if self.name == "running" else "it ended before training; see its log"
            return f"{self.name}: {early}"
        parts = [f"step {status.get('step')}" + (f"/{n}" if (n := status.get("total_steps")) else "")]
        parts.append(f"epoch {status.get('epoch')}")
        if isinstance(loss := status.get("loss"), float):
            parts.append(f"loss {loss:.4g}")
        silence = timedelta(seconds=max(0, round(time.time() - status["updated"])))
        parts.append(f"updated {silence} ago on {status['host']}")
        reason = "it ended without a word; see its log" if self.name == "dead" else status.get("reason")
        return f"{self.name}: {', '.join(parts)}" + (f"\nreason: {reason}" if reason else "")


def run_state(folder: Path) -> RunState:
    locked = _is_locked(folder / ".lock")  # Before the status: a run says how it ended, and then lets go.
    status = _read_status(folder / "status.json")
    owner = _later_owner(folder, status) if locked is not None else None
    if locked:
        return RunState("running", {} if owner else status)
    if owner and status.get("state") != "finished":
        # A launch that fails on its data leaves no status, only its name in the lock.
        status, host, heard = {}, owner.rpartition(" on ")[2], (folder / ".lock").stat().st_mtime
    elif not status:
        return RunState("awaited")
    elif status["state"] in ENDS:
        return RunState(status["state"], status)
    else:
        host, heard = status["host"], status["updated"]
    lock_tells = locked is not None and host == socket.gethostname()
    return RunState("dead" if lock_tells or _has_fallen_silent(folder, heard) else "running", status)


def _has_fallen_silent(folder: Path, heard: float) -> bool:
    try:
        return time.time() - max(heard, (folder / ".heartbeat").stat().st_mtime) > HEARTBEAT_SILENCE
    except OSError:
        return time.time() - heard > STATUS_SILENCE


def _read_status(path: Path) -> dict[str, Any]:
    """Empty if there is none yet."""
    try:
        status = json.loads(path.read_bytes())
        newer = status.get("format_version", 1) > STATUS_VERSION
        usable = {"state", "host"} <= status.keys() and isinstance(status.get("updated"), int | float)
    except PermissionError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check its rights.") from None
    except (OSError, ValueError, AttributeError, TypeError):
        return {}
    if newer:
        raise UsageError(f"{path} was written by a newer Lockstep. Upgrade this one to read it.")
    return status if usable else {}


def _later_owner(folder: Path, status: dict[str, Any]) -> str | None:
    """The name in the lock, if that launch has come after the one that wrote `status`."""
    try:
        owner = (folder / ".lock").read_text(errors="replace")
        if status and (folder / ".lock").stat().st_mtime <= (folder / "status.json").stat().st_mtime:
            return None
    except OSError:
        return None
    return None if owner == f"process {status.get('pid')} on {status.get('host')}" else owner


def _is_locked(path: Path) -> bool | None:
    """Looks without taking the lock, which would turn a starting job away. None if there is no telling."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        os.lockf(descriptor, os.F_TEST, 0)
    except OSError as error:
        return True if error.errno in (errno.EACCES, errno.EAGAIN) else None
    finally:
        os.close(descriptor)
    return False
