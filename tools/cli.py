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
from lockstep.tools.installation import misfit_of_torchaudio

TOOLS = {
    "demo": "train a tiny model on the bundled corpus, and make it speak",
    "finetune": "make a voice that speaks from recordings and a pretrained model",
    "prepare": "cut long recordings into a corpus of clips with their texts",
    "train": "train a recipe, alone or under torchrun",
    "status": "say whether a run is running, finished, stopped, failed or dead",
    "score": "score checkpoints on CV data",
    "synthesize": "turn text into speech with a checkpoint",
    "export": "write a checkpoint as one folder that speaks anywhere",
    "generate": "continue a text with a language model",
    "average": "average the weights of several checkpoints",
    "check_data": "report what a corpus holds and what is skipped",
    "pack_shards": "pack a corpus into Parquet shards",
    "cache": "show or prune the cache of features, embeddings and indexes",
}

#: Errors whose message is all that a user needs. Known by name, since importing a package may be what failed.
USER_ERRORS = {"UsageError", "RecipeError", "ExecutorError", "DataError", "ModelError", "StorageError"}

#: How long other ranks hold back an error, so that rank 0 reports it and the user reads it once.
HOLD_BACK_SECONDS = 8


def run(tool: Callable[[Sequence[str]], None], argv: Sequence[str] | None = None) -> None:
    """Run a tool's `main`. A user's mistake ends it with one message and a non-zero exit."""
    _take_own_folder_off_the_path()
    console = logging.StreamHandler()
    console.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[console])
    try:
        if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # Asked first, since the import brings torch.
            from lockstep.executor.distributed.slurm import adopt_step

            adopt_step()
        is_first = int(os.environ.get("RANK", 0)) == 0
        logging.getLogger("lockstep").setLevel(logging.INFO if is_first else logging.WARNING)
        tool(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        _exit(130)
    except Exception as error:
        message = str(error) if _is_for_the_user(error) else misfit_of_torchaudio(error)
        if message is None:
            print(_safe(traceback.format_exc()), end="", file=sys.stderr)
        else:
            if int(os.environ.get("LOCAL_RANK", 0)) > 0:
                time.sleep(HOLD_BACK_SECONDS)  # The launcher usually ends this process meanwhile.
            print(f"error: {_safe(message)}", file=sys.stderr)
        _exit(1)
    if "lockstep.executor.distributed.ranks" in sys.modules:
        sys.modules["lockstep.executor.distributed.ranks"].leave_job()


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _safe(super().format(record))


def _safe(message: str) -> str:
    """Only a tool that has loaded the executor has read a recipe. For the others, torch stays unloaded."""
    secrets, copies = map(sys.modules.get, ("lockstep.executor.secrets", "lockstep.frontend.copies"))
    message = copies.with_addresses(message) if copies else message
    return secrets.safe_message(message) if secrets else message


def _take_own_folder_off_the_path() -> None:
    """A script has put Lockstep's folder first, where it would hide a user's own `models`."""
    own = Path(__file__).resolve().parent.parent
    if sys.path[0] == str(own) and own != Path.cwd():
        del sys.path[0]


def _is_for_the_user(error: Exception) -> bool:
    ours = (kind for kind in type(error).__mro__ if kind.__module__.startswith("lockstep."))
    return any(kind.__name__ in USER_ERRORS for kind in ours)


def _exit(code: int) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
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
