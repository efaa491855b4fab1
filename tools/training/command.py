"""What `lockstep train` does with its flags."""

import os
from typing import Any

import torch
import yaml

from lockstep.executor.distributed.ranks import Ranks
from lockstep.executor.metrics.text_log import keeping_text_log

from ..errors import UsageError
from .assembly import Launch, assemble, recipe_of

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
    recipe = recipe_of(launch)
    if args.use_amp and recipe.train_conf.precision == "fp32":
        launch.overrides = [*launch.overrides, "train_conf.precision=fp16"]
        recipe = recipe_of(launch)
    if args.print_config:
        return print(
            yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True), end=""
        )
    ranks = Ranks(args.device, args.dist_backend, recipe.train_conf.timeout)
    # In fp16, overflows are how the loss scale is found.
    anomalies = torch.autograd.set_detect_anomaly(args.debug, check_nan=recipe.train_conf.precision != "fp16")
    with ranks.watchdog.watching(None), anomalies, keeping_text_log(ranks.rank == 0):
        assemble(launch, recipe, ranks).fit()
