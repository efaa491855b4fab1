"""What `lockstep train --model` makes of the flags of CosyVoice's train.py."""

import logging
from functools import partial
from typing import Any

from lockstep.tools.training.assembly import Launch
from lockstep.tools.core.stored_recipe import Asked
from .config import CosyVoiceConfig
from .recipe import asked_of
from .task import CosyVoiceTask

log = logging.getLogger("lockstep.tools")


def prepare_launch(args: Any, launch: Launch) -> Asked:
    """Build the YAML's model, and point `launch` at it."""
    options = launch.options
    for key in ("checkpoint", "init_from"):
        path = options[key]
        if path and path.name == "hifigan.pt" and not path.exists() and path.with_name("hift.pt").is_file():
            options[key] = path.with_name("hift.pt")
            log.info("There is no %s, so the generator starts from the hift.pt beside it.", path)
    config = CosyVoiceConfig.load(args, options["checkpoint"] or options["init_from"])
    # `precision` goes first, so that an override of it wins.
    launch.overrides = [*["train_conf.precision=bf16"] * args.use_amp, *launch.overrides]
    options["yaml_for_epochs_only"] = True
    launch.make_task = partial(CosyVoiceTask, config)
    return asked_of(config, launch.overrides)
