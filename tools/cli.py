"""This module is the `lockstep` command. It also starts and ends every tool.

A tool's own file only parses its flags. It imports the code that does the work afterwards, so that `--help`
and a mistyped flag do not wait for torch.
"""

import atexit
import gc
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
    "serve": "serve a voice through OpenAI's speech API",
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
    atexit.register(_collect_once)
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
        _report(error)
        _exit(1)
    if "lockstep.executor.distributed.ranks" in sys.modules:
        from lockstep.executor.distributed.ranks import leave_job

        leave_job()


def import_torch() -> None:
    """Import torch for a tool that has parsed its flags, and keep the garbage collector off its objects.

    They last as long as the process. Yet each full collection would visit them all: several times during the
    imports, between the steps of a fine-tune, and at the exit.
    """
    if "torch" in sys.modules:  # Then there may be models too, and what is frozen is never collected.
        return
    gc.disable()
    try:
        import torch  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 10 * old)  # More imports follow, such as dynamo and transformers.


def _collect_once() -> None:
    """Close what a user's hook or model has left open, and spare Python's last collections the imports."""
    gc.collect()
    gc.freeze()


def _report(error: Exception) -> None:
    """Print one message for a user's mistake or a lack of memory, and a traceback for any other error."""
    message = _lack_of_memory(error)  # It is this rank's own, so no other rank would report it.
    if message is None:
        message = str(error) if _is_for_the_user(error) else misfit_of_torchaudio(error)
        if message is not None and int(os.environ.get("LOCAL_RANK", 0)) > 0:
            time.sleep(HOLD_BACK_SECONDS)  # The launcher usually ends this process meanwhile.
    text = traceback.format_exc() if message is None else f"error: {message}\n"
    print(_safe(text), end="", file=sys.stderr)


def _lack_of_memory(error: BaseException) -> str | None:
    """Return the message for an allocation that has failed, unless the executor has explained it already."""
    if "torch" not in sys.modules or "ExecutorError" in _kinds_of(error):
        return None
    from lockstep.device_errors import is_out_of_memory

    if not is_out_of_memory(error):
        return None
    while error.__cause__ is not None and is_out_of_memory(error.__cause__):
        error = error.__cause__
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return (
        "Out of memory. End the other jobs on this GPU or machine (nvidia-smi lists a GPU's), start fewer "
        f"ranks on it, or choose another device, as with --device cuda:1 or --device cpu.\n{cause}"
    )


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _safe(super().format(record))


def _safe(message: str) -> str:
    """Hide secrets, and show addresses in place of their copies. Only loaded modules can have any."""
    if "lockstep.frontend.copies" in sys.modules:
        from lockstep.frontend.copies import with_addresses

        message = with_addresses(message)
    if "lockstep.executor.secrets" in sys.modules:  # Importing it here would bring torch.
        from lockstep.executor.secrets import safe_message

        message = safe_message(message)
    return message


def _take_own_folder_off_the_path() -> None:
    """Remove Lockstep's folder, which a script has put first, where it would hide a user's own `models`."""
    own = Path(__file__).resolve().parent.parent
    if sys.path[0] == str(own) and own != Path.cwd():
        del sys.path[0]


def _is_for_the_user(error: BaseException) -> bool:
    return not USER_ERRORS.isdisjoint(_kinds_of(error))


def _kinds_of(error: BaseException) -> set[str]:
    """Return the names of Lockstep's own classes that `error` is an instance of."""
    return {kind.__name__ for kind in type(error).__mro__ if kind.__module__.startswith("lockstep.")}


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
