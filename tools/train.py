"""Train a recipe, in one process or under torchrun. Run the same command again to resume."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import torch

from executor.ranks import Ranks
from tools.arguments import Parser, positive
from tools.assembly import Launch, assemble, recipe_of
from tools.cli import UsageError, run

OPTIONS = (
    "model_dir",
    "tensorboard_dir",
    "checkpoint",
    "init_from",
    "device",
    "dist_backend",
    "profile_steps",
)
FLAGS_FOR_KEYS = {
    "num_workers": "loader.num_workers",
    "prefetch": "loader.prefetch",
    "pin_memory": "loader.pin_memory",
    "timeout": "train_conf.timeout",
}


def _step_range(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)(?:[-:](\d+))?", text)
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise argparse.ArgumentTypeError(f"'{text}' is not a step or a range of steps such as 10-12")
    return int(found[1]), int(found[2] or found[1])


def parse(argv: Sequence[str]) -> Any:
    parser = Parser("train", __doc__)
    add = parser.add_argument
    add("--config", required=True, metavar="FILE|NAME", help="a YAML recipe, or the name of a bundled one")
    parser.add_data("--train_data", "the training corpus", required=True)
    parser.add_data("--cv_data", "the corpus for cross-validation")
    add("--model_dir", required=True, type=Path, help="the run's folder; a state in it is resumed")
    add("--checkpoint", type=Path, help="continue from this weights file, state or run folder")
    add("--init_from", type=Path, help="start a new run from these weights")
    parser.add_device()
    add("--debug", action="store_true", help="a few steps, a CV and a save, in a scratch folder")
    add("--debug_steps", type=positive, default=3, metavar="N", help="the steps of --debug (default 3)")
    add(
        "--profile_steps", type=_step_range, metavar="A-B", help="write a torch.profiler trace of these steps"
    )
    add("--tensorboard_dir", type=Path, help="by default tensorboard/ in the run's folder")
    add("--num_workers", type=int, help="loader processes per rank")
    add("--prefetch", type=int, help="batches that each of them reads ahead")
    add("--pin_memory", action="store_true", default=None, help="pin batches for the GPU, as is the default")
    add("--use_amp", action="store_true", help="train in fp16 if the recipe says fp32")
    add(
        "--ddp.dist_backend",
        dest="dist_backend",
        choices=["nccl", "gloo"],
        help="by default the device's own",
    )
    add("--timeout", type=float, metavar="SECONDS", help="end the job after this long without progress")
    return parser.parse(argv)


def launch_of(args: Any) -> Launch:
    overrides = [
        f"{key}={getattr(args, flag)}"
        for flag, key in FLAGS_FOR_KEYS.items()
        if getattr(args, flag) is not None
    ]
    overrides += args.overrides
    if args.debug:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UsageError("--debug runs in one process. Start it with python instead of torchrun.")
        overrides += ["loader.num_workers=0", "train_conf.compile=false"]
    options = {name: getattr(args, name) for name in OPTIONS}
    steps = args.debug_steps if args.debug else None
    return Launch(args.config, args.train_data, args.cv_data, overrides, steps, options)


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    launch = launch_of(args)
    recipe = recipe_of(launch)
    if args.use_amp and recipe.train_conf.precision == "fp32":
        launch.overrides = [*launch.overrides, "train_conf.precision=fp16"]
        recipe = recipe_of(launch)
    ranks = Ranks(args.device, args.dist_backend)
    # In fp16, overflows are how the loss scale is found.
    anomalies = torch.autograd.set_detect_anomaly(args.debug, check_nan=recipe.train_conf.precision != "fp16")
    with ranks.watchdog.watching(None), anomalies:
        assemble(launch, recipe, ranks).fit()


if __name__ == "__main__":
    run(main)
