"""The flags that several commands share. Importing this does not import torch."""

import argparse
import json
from pathlib import Path
from typing import Any

from .arguments import Parser

PARTS = ("llm", "flow", "hifigan")
_NEED_MODEL = ("qwen_pretrain_path", "onnx_path")
LABELS = ("speaker", "language", "emotion")
#: What a request may say in words, besides its text.
WORDS = ("prompt_text", "instruct")
SETTINGS = {
    "steps": (int, "Euler steps"),
    "guidance": (float, "0 is none; more gives a clearer and less varied voice"),
    "temperature": (float, "the scale of the starting noise"),
    "speed": (float, "1.25 is a quarter faster"),
    "seed": (int, "the same seed gives the same speech"),
    "max_characters": (int, "cut longer sentences"),
    "vocoder": (str, "griffin_lim, a vocoder's checkpoint or run folder, vocos, or another Vocos model"),
}


def add_stored_embeddings(parser: Parser) -> None:
    purpose = "a training shard to try the speaker encoder on, for a model that learnt from stored embeddings"
    parser.add_argument("--stored_embeddings", type=Path, metavar="SHARD", help=purpose)


def add_settings(parser: Parser) -> None:
    add_stored_embeddings(parser)
    for name, (kind, purpose) in SETTINGS.items():
        parser.add_argument(f"--{name}", type=kind, help=f"{purpose} (synthesis.{name})")


def overrides_of(args: Any) -> list[str]:
    given = {name: getattr(args, name) for name in SETTINGS if getattr(args, name) is not None}
    return [*args.overrides, *(f"synthesis.{name}={json.dumps(value)}" for name, value in given.items())]


def add_pretrained(group: Any) -> None:
    purpose = "a CosyVoice model's folder or its ModelScope id; its YAML is run as code"
    group.add_argument("--pretrained", metavar="DIR|ID", help=purpose)


def add_model_flags(parser: Parser) -> Any:
    """Returns their group in the help."""
    group = parser.add_argument_group("CosyVoice's models")
    add = group.add_argument
    add_pretrained(group)
    add("--model", choices=PARTS, help="the part of --pretrained, or of --config if that is a CosyVoice YAML")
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


def check_recipe_flags(parser: Parser, args: Any) -> None:
    """For the commands that have no checkpoint to take a recipe or a part from."""
    if args.pretrained is not None and args.model is None:
        parser.error(f"--pretrained needs --model {'|'.join(PARTS)}")
    check_model_flags(parser, args)
    if args.pretrained is None and args.config is None:
        parser.error("the following arguments are required: --config, or --pretrained with --model")


def check_model_flags(parser: Parser, args: Any) -> None:
    if args.pretrained is not None:
        return
    if args.model is not None and args.config is None:
        parser.error("--model needs --pretrained, or the CosyVoice YAML as --config")
    for name in _NEED_MODEL:
        if args.model is None and getattr(args, name) is not None:
            parser.error(f"--{name} is for CosyVoice's models; add --model {'|'.join(PARTS)}")
