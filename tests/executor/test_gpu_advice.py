"""Faults of a GPU machine, in the words of NCCL 2.30 and of CUDA, each get their own way out."""

import pytest
import torch

from lockstep.executor import ExecutorError
from lockstep.executor.distributed.devices import choose_device
from lockstep.executor.distributed.startup import connecting
from lockstep.executor.distributed.watchdog import Watchdog

SYSTEM = "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error."
CUDA = "ncclUnhandledCudaError: Call to CUDA function failed."
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nFor debugging consider"


@pytest.mark.parametrize(
    "message, advice",
    [
        (
            f"{SYSTEM}\nLast error:\nError while creating shared memory segment /dev/shm/nccl-KWfVyt "
            "(size 5967872), error: No space left on device (28)",
            "--shm-size",
        ),
        (f"{CUDA}\nLast error:\nCuda failure 'named symbol not found'", "a torch that supports this GPU"),
        (NO_KERNEL, "a torch that supports this GPU"),
        (f"{CUDA}\nLast error:\nCuda failure 2 'out of memory'", "nvidia-smi"),
        ("Multiple Ranks are using the same GPU/Partition.", "its own GPU"),
        (f"{SYSTEM}\nLast error:\nsocketStartConnect: Connect to 10.0.0.2 failed", "NCCL_SOCKET_IFNAME"),
    ],
)
def test_only_a_fault_of_the_network_gets_advice_about_it(message, advice):
    with pytest.raises(ExecutorError, match=advice) as error, connecting(Watchdog(0, 1, None), None):
        raise RuntimeError(message)
    assert ("firewall" in str(error.value)) == (advice == "NCCL_SOCKET_IFNAME")


def test_a_gpu_that_torch_has_no_code_for_is_named_on_one_rank_too(monkeypatch):
    def kernel(*_, **__):
        raise RuntimeError(NO_KERNEL)

    answers = {"device_count": 1, "init": None, "get_device_capability": (7, 0), "get_arch_list": ["sm_75"]}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch, "ones", kernel)
    with pytest.raises(ExecutorError, match="That GPU is sm_70, and this torch was built for sm_75. Install"):
        choose_device("auto")
