"""Runs CosyVoice's own train.py on CPUs beside today's torch, with no file of the checkout changed.

    torchrun ... -m benchmarks.cosyvoice_on_cpu theirs|ours CHECKOUT FLAGS...

With `ours`, the one line that imports the executor names Lockstep's.
"""

import os
import sys
from argparse import ArgumentParser
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import soundfile
import torch
import torch.distributed as dist
import torchaudio

_THEIR_IMPORT, _OUR_IMPORT = (
    f"from {name} import Executor" for name in ("cosyvoice.utils.executor", "lockstep.executor.compat")
)


def read_with_soundfile(file: Any, **_: Any) -> tuple[torch.Tensor, int]:
    """In place of `torchaudio.load`, which now needs torchcodec."""
    samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
    return torch.from_numpy(samples.T.copy()), rate


def _stand_in_for_deepspeed() -> None:
    def add_config_arguments(parser: ArgumentParser) -> ArgumentParser:
        parser.add_argument("--deepspeed_config")
        return parser

    name = "deepspeed.runtime.zero.stage_1_and_2"
    for depth in range(1, 5):
        package = ".".join(name.split(".")[:depth])
        sys.modules[package] = module_from_spec(ModuleSpec(package, None))  # transformers asks for the spec.
    vars(sys.modules["deepspeed"])["add_config_arguments"] = add_config_arguments
    vars(sys.modules[name])["estimate_zero2_model_states_mem_needs_all_live"] = None


def _without_a_gpu(helpers: Any) -> None:
    """Three of its helpers take a GPU for granted, and one reads a group's `options`, which are gone."""
    forward, new_group, timeouts = helpers.batch_forward, dist.new_group, []
    helpers.init_distributed = lambda args: dist.init_process_group("gloo")
    helpers.wrap_cuda_model = lambda args, model: torch.nn.parallel.DistributedDataParallel(
        model, find_unused_parameters=True
    )

    def on_cpu(model: Any) -> Any:
        return model and (lambda batch, device: model(batch, torch.device("cpu")))

    def batch_forward(model: Any, *arguments: Any, ref_model: Any = None, dpo_loss: Any = None) -> Any:
        return forward(on_cpu(model), *arguments, ref_model=on_cpu(ref_model), dpo_loss=dpo_loss)

    def noting_timeout(*arguments: Any, **options: Any) -> Any:
        timeouts.append(options.get("timeout"))
        return new_group(*arguments, **options)

    helpers.batch_forward, dist.new_group = batch_forward, noting_timeout
    dist.ProcessGroup.options = property(lambda _: SimpleNamespace(_timeout=timeouts[-1]))  # type: ignore[attr-defined]


def run_script(executor: str, checkout: Path, flags: list[str]) -> None:
    """For rows that have their embeddings and speech tokens."""
    _stand_in_for_deepspeed()
    torchaudio.load = read_with_soundfile
    os.environ.pop("onnx_path", None)
    import cosyvoice.utils.onnx  # noqa: F401  # Now, since with that variable set it would open a GPU.
    from cosyvoice.utils import train_utils

    _without_a_gpu(train_utils)
    script = checkout / "cosyvoice" / "bin" / "train.py"
    source = script.read_text()
    assert source.count(_THEIR_IMPORT) == 1
    source = source.replace(_THEIR_IMPORT, _OUR_IMPORT) if executor == "ours" else source
    sys.argv = [str(script), "--onnx_path", "unused", *flags]
    exec(compile(source, script, "exec"), {"__name__": "__main__"})


if __name__ == "__main__":
    run_script(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
