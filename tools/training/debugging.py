"""`--debug`: a few steps in one process and a scratch folder, which can replay a run of many ranks."""

import logging
import tempfile
from pathlib import Path
from typing import Any

from lockstep.executor.checkpoint.parts import stored_step_size
from lockstep.executor.checkpoint.start import StartPoint
from lockstep.executor.checkpoint.weights_files import read_weights

log = logging.getLogger("lockstep.tools")

CV_BATCHES = 4


def debug_options(
    point: StartPoint, state: dict[str, Any] | None, info: dict[str, Any], steps: int
) -> tuple[StartPoint, dict[str, Any]]:
    """Where to start, and what to change in the executor's configuration. `model_dir` is only read."""
    scratch = Path(tempfile.mkdtemp(prefix="lockstep-debug-"))
    log.info("Debugging %d steps in %s.", steps, scratch)
    changes: dict[str, Any] = {
        "model_dir": scratch,
        "tensorboard_dir": None,
        "timeout": None,
        "loggers": ["jsonl", "tensorboard"],  # A tracker would get a run of three steps.
        "log_interval": 1,
    }
    changes |= {
        "max_cv_batches": CV_BATCHES,
        "max_epoch": None,
        "max_hours": None,
        "early_stop_patience": None,
    }
    start = 0
    if state is not None:
        point, start = StartPoint("state", point.path), state["progress"]["step"]
        changes |= {"accum_grad": None, "batches_per_step": stored_step_size(state)}
    elif point.kind == "checkpoint":
        start = info.get("step") or read_weights(point.path)[1].get("step", 0)
    return point, changes | {"max_steps": start + steps}
