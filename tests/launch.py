"""Real ranks for tests, always under a deadline.

`launch` forks them from a server that has imported torch once, so a launch costs a fraction of a second.
`Job` starts a command, torchrun above all, as a user would.
"""

import logging
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

_context = multiprocessing.get_context("forkserver")
_preloaded = ["pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.utils.tensorboard"]
_preloaded += ["lockstep.tools.training.command", "lockstep.tools.scoring.command"]
_context.set_forkserver_preload([*_preloaded, "tests.rank_server"])


def preload(*modules):
    """Have the server import these once for all ranks. Call it while tests are collected.

    It does nothing beside a GPU. Some imports, such as peft's, start CUDA, which no fork can then use.
    """
    if not torch.cuda.device_count():
        _preloaded.extend(modules)
        _context.set_forkserver_preload([*_preloaded, "tests.rank_server"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Launch:
    codes: list
    results: list
    logs: list

    @property
    def log(self):
        return "\n".join(self.logs)


def _rank_main(function, args, rank, environment, folder):
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    multiprocessing.set_start_method("fork", force=True)
    logging.basicConfig(level=logging.INFO, format="%(message)s", force=True)
    torch.set_num_threads(1)
    if sys.platform == "linux":
        # Under this policy a waking thread preempts none. On busy cores, gloo's threads then waste less.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    code = 1
    try:
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        code = 0
    except SystemExit as stop:
        code = stop.code
    except BaseException:
        traceback.print_exc()
    finally:
        for worker in multiprocessing.active_children():
            worker.kill()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code if isinstance(code, int) else 1)


def start_ranks(function, world_size, args, folder):
    """The running processes. Each leaves RANK.log and RANK.result in `folder`."""
    environment = {**os.environ, **LOOPBACK, "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(world_size)}
    processes = [
        _context.Process(target=_rank_main, args=(function, args, rank, environment, folder))
        for rank in range(world_size)
    ]
    for process in processes:
        process.start()
    return processes


def launch(function, world_size, *args, deadline=120, check=True, survivors=None):
    """Run `function(*args)` on each rank. Wait for all, or for the ranks in `survivors` and kill the rest."""
    with tempfile.TemporaryDirectory() as name:
        folder, ranks = Path(name), range(world_size)
        processes = start_ranks(function, world_size, args, folder)
        end = time.monotonic() + deadline
        awaited = [processes[rank] for rank in survivors or ranks]
        for process in awaited:
            process.join(max(0, end - time.monotonic()))
        hung = any(process.is_alive() for process in awaited)
        for process in processes:
            process.kill()
            process.join()
        files = [folder / f"{rank}.result" for rank in ranks]
        outcome = Launch(
            [process.exitcode for process in processes],
            [pickle.loads(file.read_bytes()) if file.exists() else None for file in files],
            [(folder / f"{rank}.log").read_text() for rank in ranks],
        )
    assert not hung, f"still running after {deadline} s:\n{outcome.log}"
    assert not check or outcome.codes == [0] * world_size, outcome.log
    return outcome


def torchrun(*arguments, ranks=2, port=None):
    """The start of a torchrun command on loopback."""
    address = ["--master_addr=127.0.0.1", f"--master_port={port or free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}", *address, *arguments]


def descendants(pid):
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, path.read_text().split()):
                found += [child, *descendants(child)]
    return found


class Job:
    """A command in the background. Leaving the `with` block kills whatever is left of it."""

    def __init__(self, command, deadline=180):
        self._output = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self._end = time.monotonic() + deadline
        environment = {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
        self.process = subprocess.Popen(
            list(map(str, command)), stdout=self._output, stderr=self._output, env=environment, cwd=ROOT
        )

    @property
    def log(self):
        return Path(self._output.name).read_text()

    def wait_until(self, condition):
        while not condition():
            assert time.monotonic() < self._end and self.process.poll() is None, self.log
            time.sleep(0.02)

    def wait(self):
        try:
            return self.process.wait(max(0, self._end - time.monotonic()))
        except subprocess.TimeoutExpired:
            raise AssertionError(f"past its deadline:\n{self.log}") from None

    def kill(self):
        if self.process.poll() is None:
            for pid in [*descendants(self.process.pid), self.process.pid]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
