"""What `lockstep train` does with its flags."""

import json
import logging
import os
from typing import Any

import torch
import yaml

from lockstep.executor.distributed.ranks import Ranks
from lockstep.executor.metrics.text_log import keeping_text_log
from lockstep.executor.secrets import without_secrets

from ..families.cosyvoice.recipe import SECTIONS
from ..families.cosyvoice.training import prepare_launch
from ..core.errors import UsageError
from .assembly import Launch, ask, assemble, recipe_in_force

log = logging.getLogger("lockstep.tools")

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


def launch_of(args: Any) -> Launch:
    overrides = [
        f"{key}={getattr(args, flag)}"
        for flag, key in FLAGS_FOR_KEYS.items()
        if getattr(args, flag) is not None
    ]
    if args.dpo:
        reference = {"reference": str(args.ref_model)} if args.ref_model else {}
        overrides += [f"train_conf.dpo={json.dumps(reference, ensure_ascii=False)}"]
    if args.train_engine == "deepspeed":
        log.info(
            "--train_engine deepspeed means FSDP here. All settings come from train_conf, none from its JSON."
        )
        overrides += ["train_conf.parallel=fsdp"]
    overrides += args.overrides
    if args.debug:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UsageError("--debug runs in one process. Start it with python instead of torchrun.")
        overrides += ["loader.num_workers=0", "train_conf.compile=false"]
    options = {name: getattr(args, name) for name in OPTIONS}
    steps = args.debug_steps if args.debug else None
    return Launch(args.config, args.train_data, args.cv_data, overrides, steps, options)


def train(args: Any) -> None:
    launch = launch_of(args)
    asked = prepare_launch(args, launch) if args.model else ask(launch)
    if args.use_amp and not args.model and asked.recipe.train_conf.precision == "fp32":
        launch.overrides = [*launch.overrides, "train_conf.precision=fp16"]
        asked = ask(launch)
    recipe = asked.recipe
    if args.print_config:
        sections = set(SECTIONS) if args.model else None
        shown = without_secrets(recipe_in_force(launch, asked).model_dump(mode="json", include=sections))
        return print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True), end="")
    ranks = Ranks(args.device, args.dist_backend, recipe.train_conf.timeout)
    # In fp16, overflows are how the loss scale is found.
    anomalies = torch.autograd.set_detect_anomaly(args.debug, check_nan=recipe.train_conf.precision != "fp16")
    with ranks.watchdog.watching(None), anomalies, keeping_text_log(ranks.rank == 0):
        assemble(launch, asked, ranks).fit()
