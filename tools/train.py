"""Train a recipe, in one process or under torchrun. Run the same command again to resume."""

import argparse
import json
import logging
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import import_torch, run
from lockstep.tools.core.arguments import Parser, positive
from lockstep.tools.core.flags import add_pretrained, model_options
from lockstep.tools.core.options import RunStart
from lockstep.tools.training.options import TrainOptions

log = logging.getLogger("lockstep.tools")

_KEYS_OF_FLAGS = {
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


def parse(argv: Sequence[str]) -> TrainOptions:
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
    add("--dry_run", action="store_true", help="time a few steps, and print the run's hours, memory and disk")
    add("--overfit", type=positive, metavar="N", help="train and validate on N fixed utterances")
    add("--debug", action="store_true", help="a few steps, a CV and a save, in a scratch folder")
    add("--debug_steps", type=positive, default=3, metavar="N", help="the steps of --debug (default 3)")
    add(
        "--profile_steps", type=_step_range, metavar="A-B", help="write a torch.profiler trace of these steps"
    )
    add("--tensorboard_dir", type=Path, help="by default tensorboard/ in the run's folder")
    add("--num_workers", type=int, help="loader processes per rank")
    add("--prefetch", type=int, help="batches that each of them reads ahead")
    add("--pin_memory", action="store_true", default=None, help="pin batches for the GPU, as is the default")
    add("--use_amp", action="store_true", help="train in mixed precision if the recipe says fp32")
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
    add("--train_engine", choices=["torch_ddp", "deepspeed"], help="deepspeed means FSDP here")
    for flag in ("--deepspeed_config", "--deepscale_config", "--deepspeed.save_states"):
        add(flag, help=argparse.SUPPRESS)
    for flag in ("--deepspeed", "--deepscale"):
        add(flag, action="store_true", help=argparse.SUPPRESS)
    add_pretrained(parser)
    parser.add_family_flags()
    args = parser.parse(argv)
    if args.config is None and args.pretrained is None:
        if not args.grpo or args.family_flags:
            parser.error("the following arguments are required: --config or --pretrained")
        args.config = "grpo"
    if args.ref_model and not args.dpo:
        parser.error("--ref_model is DPO's reference; add --dpo, or leave it out")
    if args.dry_run and (args.debug or args.overfit):
        parser.error("--dry_run measures the real run; leave out --debug and --overfit")
    missing = [f"--{name}" for name in ("train_data", "model_dir") if not vars(args)[name]]
    if missing and not args.print_config:
        parser.error(f"the following arguments are required: {', '.join(missing)}")
    return TrainOptions(
        model=replace(model_options(args), overrides=_overrides(args)),
        start=RunStart(args.model_dir, args.checkpoint, args.init_from),
        train_data=args.train_data or (),
        cv_data=args.cv_data or (),
        prompts=args.prompts or (),
        device=args.device,
        dist_backend=args.dist_backend,
        tensorboard_dir=args.tensorboard_dir,
        profile_steps=args.profile_steps,
        debug_steps=args.debug_steps if args.debug else None,
        dry_run=args.dry_run,
        overfit=args.overfit,
        print_config=args.print_config,
    )


def _overrides(args: argparse.Namespace) -> list[str]:
    """Return the overrides that flags stand for, and then the user's own."""
    given = vars(args)
    overrides = [f"{key}={given[flag]}" for flag, key in _KEYS_OF_FLAGS.items() if given[flag] is not None]
    if args.dpo:
        reference = {"reference": str(args.ref_model)} if args.ref_model else {}
        overrides.append(f"train_conf.dpo={json.dumps(reference, ensure_ascii=False)}")
    if args.grpo:
        overrides.append("train_conf.grpo={}")
    if args.train_engine == "deepspeed":
        log.info(
            "--train_engine deepspeed means FSDP here. All settings come from train_conf, none from its JSON."
        )
        overrides.append("train_conf.parallel=fsdp")
    return [*overrides, *args.overrides]


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    if not options.print_config:
        log.info("Loading PyTorch and the recipe.")
    import_torch()
    from lockstep.tools.training.command import train

    train(options)


if __name__ == "__main__":
    run(main)
