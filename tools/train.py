"""Train a recipe, in one process or under torchrun. Run the same command again to resume."""

import argparse
import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import run
from lockstep.tools.core.arguments import Parser, positive
from lockstep.tools.core.flags import add_engine_flags, add_model_flags, check_recipe_flags


def _step_range(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)(?:[-:](\d+))?", text)
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise argparse.ArgumentTypeError(f"'{text}' is not a step or a range of steps such as 10-12")
    return int(found[1]), int(found[2] or found[1])


def parse(argv: Sequence[str]) -> Any:
    parser = Parser("train", __doc__)
    add = parser.add_argument
    add("--config", metavar="FILE|NAME", help="a YAML recipe, or the name of a bundled one")
    parser.add_data("--train_data", "the training corpus")
    parser.add_data("--cv_data", "the corpus for cross-validation")
    add("--model_dir", type=Path, help="the run's folder; a state in it is resumed")
    add("--checkpoint", type=Path, help="continue from this weights file, state or run folder")
    add("--init_from", type=Path, help="start a new run from these weights")
    parser.add_device()
    add(
        "--print_config",
        action="store_true",
        help="print the recipe with all defaults and overrides, and end",
    )
    add("--debug", action="store_true", help="a few steps, a CV and a save, in a scratch folder")
    add("--debug_steps", type=positive, default=3, metavar="N", help="the steps of --debug (default 3)")
    add(
        "--profile_steps", type=_step_range, metavar="A-B", help="write a torch.profiler trace of these steps"
    )
    add("--tensorboard_dir", type=Path, help="by default tensorboard/ in the run's folder")
    add("--num_workers", type=int, help="loader processes per rank")
    add("--prefetch", type=int, help="batches that each of them reads ahead")
    add("--pin_memory", action="store_true", default=None, help="pin batches for the GPU, as is the default")
    add("--use_amp", action="store_true", help="fp16 if the recipe says fp32; with --model, bf16")
    add("--dpo", action="store_true", help="train an llm on pairs of chosen and rejected speech tokens")
    add("--grpo", action="store_true", help="teach an llm by rewards for its own speech of the texts")
    parser.add_data("--prompts", "for GRPO, the corpus that lends the voices")
    add("--ref_model", type=Path, metavar="FILE", help="DPO's reference; by default the starting weights")
    add(
        "--ddp.dist_backend",
        dest="dist_backend",
        choices=["nccl", "gloo"],
        help="by default the device's own",
    )
    add("--timeout", type=float, metavar="SECONDS", help="end the job after this long without progress")
    add_engine_flags(add_model_flags(parser))
    args = parser.parse(argv)
    if args.grpo and args.pretrained is not None:
        args.model = args.model or "llm"
    elif args.grpo and args.model is None:
        args.config = args.config or "grpo"
    check_recipe_flags(parser, args)
    if args.ref_model and not args.dpo:
        parser.error("--ref_model is DPO's reference; add --dpo, or leave it out")
    if missing := [
        f"--{name}" for name in ("train_data", "model_dir") if not (args.print_config or getattr(args, name))
    ]:
        parser.error(f"the following arguments are required: {', '.join(missing)}")
    return args


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    if not args.print_config:
        logging.getLogger("lockstep.tools").info("Loading PyTorch and the recipe.")
    from lockstep.tools.training.command import train

    train(args)


if __name__ == "__main__":
    run(main)
