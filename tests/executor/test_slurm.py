"""Starting under srun. The variables are those that Slurm 22.05 sets."""

import os
import pty
import subprocess
import sys

import pytest
import torch

from lockstep.executor import ExecutorError
from lockstep.executor.distributed import slurm
from lockstep.executor.distributed.devices import choose_device
from tests.executor import toy
from tests.launch import launch

LAUNCHER = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
#: Task 3 of 5, on the second of three nodes.
STEP = {
    "SLURM_JOB_ID": "7001",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "5",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_NODELIST": "gpu[009-010],big1",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_PROCID": "3",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "1",
    "SLURM_CPUS_ON_NODE": "8",
}


@pytest.fixture
def task(monkeypatch):
    """The environment of that task. Nothing connects to the hosts that it names."""
    monkeypatch.setattr(os, "environ", {**STEP, "OMP_NUM_THREADS": "1"})
    return os.environ


def adopted():
    slurm.adopt_step()
    return [os.environ.get(name) for name in LAUNCHER]


def test_a_task_gets_the_variables_that_torchrun_would_set(task):
    assert adopted() == ["3", "5", "1", "2", "gpu009", "27001"]


def test_an_address_and_a_world_size_from_the_job_script_are_kept(task):
    task.update(MASTER_ADDR="gpu009-ib", MASTER_PORT="1234", WORLD_SIZE="5")
    assert adopted() == ["3", "5", "1", "2", "gpu009-ib", "1234"]


@pytest.mark.parametrize(
    "change",
    [
        {"WORLD_SIZE": "1"},
        {"RANK": "9", "WORLD_SIZE": "16", "TORCHELASTIC_RUN_ID": "x"},
        {"SLURM_STEP_NUM_TASKS": "1"},
    ],
    ids=["told to run alone", "srun torchrun", "one task"],
)
def test_other_launches_are_left_alone(task, change):
    task.update(change)
    assert adopted() == [change.get(name) for name in LAUNCHER] and not slurm.tasks_are_ranks()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_job_script_is_no_step_even_if_it_was_submitted_from_one(task, tmp_path):
    (tmp_path / "slurm_script").write_text("echo; read line")
    with subprocess.Popen(["/bin/sh", tmp_path / "slurm_script"], stdin=-1, stdout=-1) as script:
        script.stdout.readline()
        task["SLURM_TASK_PID"] = str(script.pid)
        assert adopted() == [None] * 6
    del task["SLURM_TASK_PID"], task["SLURM_STEP_NUM_TASKS"]
    assert adopted() == [None] * 6


def ranks_under_pty():
    """Without a terminal, with one, and as the task itself."""
    os.setsid()
    found = []
    for has_terminal, task_pid in ((False, os.getppid()), (True, os.getppid()), (True, os.getpid())):
        os.environ.clear()
        os.environ.update(STEP, SLURM_PTY_PORT="42325", SLURM_TASK_PID=str(task_pid))
        if has_terminal:
            os.open(os.ttyname(pty.openpty()[1]), os.O_RDWR)
        found.append(adopted()[0])
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="takes a terminal in Linux's way")
def test_the_shell_of_srun_pty_is_no_step_but_an_srun_typed_into_it_is():
    assert launch(ranks_under_pty, 1).results == [["3", None, "3"]]


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a-1,b", "a-1"), ("n[07,09-12].eu,m", "n07.eu"), ("r[1-2]n[003-004]", "r1n003")],
)
def test_the_first_host_of_a_list(nodes, first):
    assert slurm.first_host(nodes) == first


def test_a_task_takes_its_own_gpu_whether_it_sees_one_or_all(task, monkeypatch):
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(1))  # The GPU's first kernel.
    for visible, index in ((1, 0), (2, 1)):
        monkeypatch.setattr(torch.cuda, "device_count", lambda visible=visible: visible)
        assert choose_device("auto") == torch.device("cuda", index)
    task["LOCAL_WORLD_SIZE"] = "3"
    with pytest.raises(ExecutorError, match="--ntasks-per-node=2"):
        choose_device("auto")


def train_as_a_task(folder):
    rank, port = os.environ["RANK"], os.environ["MASTER_PORT"]
    for name in (*LAUNCHER, "OMP_NUM_THREADS"):
        os.environ.pop(name, None)
    os.environ.update(STEP, SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", MASTER_PORT=port)
    os.environ.update(SLURM_STEP_NUM_TASKS="2", SLURM_STEP_TASKS_PER_NODE="2", SLURM_CPUS_ON_NODE="2")
    os.environ.update(SLURM_STEP_NODELIST="localhost")
    torch.set_num_threads(8)
    return toy.train(folder, batches_per_step=2), torch.get_num_threads()


def test_the_tasks_of_a_step_train_as_one_job(tmp_path):
    expected = toy.train(batches_per_step=2)
    for found, threads in launch(train_as_a_task, 2, tmp_path).results:
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        assert threads == 1
    assert toy.status(tmp_path)["world_size"] == 2
