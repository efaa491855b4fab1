"""The flags of CosyVoice's train.py that Lockstep's own recipes lack. This file imports no torch."""

import argparse
from pathlib import Path
from typing import Any

from lockstep.tools.core.arguments import Parser

PARTS = ("llm", "flow", "hifigan")
_NEED_MODEL = ("qwen_pretrain_path", "onnx_path")


def add_model_flags(parser: Parser) -> Any:
    """Returns their group in the help."""
    group = parser.add_argument_group("CosyVoice's models")
    add = group.add_argument
    add("--model", choices=PARTS, help="take this model from --config, a CosyVoice YAML, and run its code")
    add("--qwen_pretrain_path", type=Path, metavar="DIR", help="by default CosyVoice-BlankEN in --onnx_path")
    add(
        "--onnx_path",
        type=Path,
        metavar="DIR",
        help="the pretrained folder, for missing embeddings and tokens; by default that of --checkpoint",
    )
    return group


def add_engine_flags(group: Any) -> None:
    group.add_argument("--train_engine", choices=["torch_ddp", "deepspeed"], help="deepspeed means FSDP here")
    for flag in ("--deepspeed_config", "--deepscale_config", "--deepspeed.save_states"):
        group.add_argument(flag, help=argparse.SUPPRESS)
    for flag in ("--deepspeed", "--deepscale"):
        group.add_argument(flag, action="store_true", help=argparse.SUPPRESS)


def check_model_flags(parser: Parser, args: Any) -> None:
    if args.model is not None and args.config is None:
        parser.error("--model needs the CosyVoice YAML as --config")
    for name in _NEED_MODEL:
        if args.model is None and getattr(args, name) is not None:
            parser.error(f"--{name} is for CosyVoice's models; add --model {'|'.join(PARTS)}")
