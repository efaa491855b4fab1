"""The flags that `synthesize`, `score` and `export` share. Importing this does not import torch."""

import json
from pathlib import Path
from typing import Any

from .arguments import Parser

LABELS = ("speaker", "language", "emotion")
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
