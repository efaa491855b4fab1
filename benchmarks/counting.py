"""This module counts torch's operators. As a script, it does so for a command of any version."""

import runpy
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

_HOST_READS = ("_local_scalar_dense", "nonzero", "masked_select", "is_nonzero")


class Counting(TorchDispatchMode):
    """Views are no work for a device, and do not count."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts["operators"] += not func.is_view
        self.counts["host_reads"] += func.overloadpacket.__name__ in _HOST_READS
        return func(*args, **kwargs or {})


if __name__ == "__main__":
    sys.path.pop(0)
    result = Path(sys.argv.pop(1))
    with Counting() as counting:
        module = runpy.run_module(f"lockstep.tools.{sys.argv[1]}")
        module["main"](sys.argv[2:])
    result.write_text(str(counting.counts["operators"]))
