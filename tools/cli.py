"""The `lockstep` command, and how every tool starts and ends.

A tool's own file only parses its flags. It imports the code that does the work afterwards, so that `--help`
and a mistyped flag do not wait for torch.
"""

import importlib
import logging
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import lockstep
from lockstep.tools.errors import UsageError

TOOLS = {
    "demo": "train a tiny model on the bundled corpus, and make it speak",
    "train": "train a recipe, alone or under torchrun",
    "score": "score checkpoints on CV data",
    "synthesize": "turn text into speech with a checkpoint",
    "export": "write a checkpoint as one folder that speaks anywhere",
    "generate": "continue a text with a language model",
    "average": "average the weights of several checkpoints",
    "check_data": "report what a corpus holds and what is skipped",
    "pack_shards": "pack a corpus into Parquet shards",
    "cache": "show or prune the cache of features, embeddings and indexes",
    "benchmark": "measure speed against other loops",
}

#: How long other ranks hold back an error, so that rank 0 reports it and the user reads it once.
HOLD_BACK_SECONDS = 8


def run(tool: Callable[[Sequence[str]], None], argv: Sequence[str] | None = None) -> None:
    """Run a tool's `main`. A user's mistake ends it with one message and a non-zero exit."""
    _put_own_folder_last()
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("lockstep").setLevel(logging.INFO if rank == 0 else logging.WARNING)
    try:
        tool(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        _exit(130, world_size)
    except Exception as error:
        if not isinstance(error, UsageError) and not _is_for_the_user(error):
            traceback.print_exc()
        else:
            if int(os.environ.get("LOCAL_RANK", 0)) > 0:
                time.sleep(HOLD_BACK_SECONDS)  # The launcher usually ends this process meanwhile.
            print(f"error: {error}", file=sys.stderr)
        _exit(1, world_size)
    if "lockstep.executor.distributed.ranks" in sys.modules:
        sys.modules["lockstep.executor.distributed.ranks"].leave_job()


def _put_own_folder_last() -> None:
    """A script has put Lockstep's folder first on the path, where it would hide a user's own `models`."""
    if sys.path[0] == str(Path(__file__).resolve().parent.parent):
        sys.path.append(sys.path.pop(0))


def _is_for_the_user(error: Exception) -> bool:
    from lockstep.conf import RecipeError
    from lockstep.executor import ExecutorError
    from lockstep.frontend import DataError
    from lockstep.models import ModelError

    return isinstance(error, RecipeError | ExecutorError | DataError | ModelError)


def _exit(code: int, world_size: int) -> None:
    if world_size == 1:
        sys.exit(code)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # Closing a process group can hang while other ranks are inside a collective.


def main() -> None:
    name = sys.argv[1].replace("-", "_") if len(sys.argv) > 1 else ""
    if name in TOOLS:
        return run(lambda argv: importlib.import_module(f"lockstep.tools.{name}").main(argv), sys.argv[2:])
    if name == "__version":
        return print(f"lockstep {lockstep.__version__}")
    listing = "".join(f"\n  {tool:<12} {purpose}" for tool, purpose in TOOLS.items())
    usage = f"usage: lockstep TOOL [--help] | lockstep --version\n{listing}"
    if name not in ("_h", "__help", "help"):
        sys.exit(f"error: there is no tool '{sys.argv[1]}'.\n{usage}" if name else usage)
    print(usage)
