"""The flags that several commands share. Importing this does not import torch."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from .arguments import Parser
from .options import ModelOptions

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


def language(label: str) -> str:
    """This is the type of a flag that names a language."""
    import langcodes

    from lockstep.frontend.text.languages import base_of

    if not langcodes.tag_is_valid(base_of(label)):
        raise argparse.ArgumentTypeError(f"{label!r} is no language; give a code such as es, or a name")
    return label


def add_corrections(parser: Parser) -> None:
    parser.add_argument(
        "--corrections",
        action="append",
        type=lambda path: Path(path).expanduser(),
        default=[],
        metavar="FILE",
        help="a file that the page report.html has saved; it is applied, and kept for later runs",
    )


def add_settings(parser: Parser) -> None:
    add_stored_embeddings(parser)
    for name, (kind, purpose) in SETTINGS.items():
        parser.add_argument(f"--{name}", type=kind, help=f"{purpose} (synthesis.{name})")


def add_pretrained(parser: Parser, required: bool = False) -> None:
    purpose = (
        "a published model's folder, hf://ORG/NAME, a ModelScope id, or a run or an export of Lockstep's; "
        "code that the model's own files name may be run"
    )
    parser.add_argument("--pretrained", required=required, metavar="DIR|ID", help=purpose)


def add_voice(parser: Parser) -> None:
    """Add the flags that say which model speaks, in which voice, and how."""
    add = parser.add_argument
    purpose = (
        "a weights file, a run's folder or an exported one; with --pretrained, one for each trained part"
    )
    add("--checkpoint", action="extend", nargs="+", default=[], type=Path, metavar="FILE|DIR", help=purpose)
    add_pretrained(parser)
    add("--prompt", type=Path, metavar="WAV", help="a recording of the voice to speak in")
    add("--prompt_text", metavar="TEXT", help="what is said in the prompt, for a model that continues it")
    add("--instruct", metavar="TEXT", help="how to say the text, for a model that takes instructions")
    add("--speaker", metavar="NAME", help="a speaker of the training data, in place of a prompt")
    add("--language", metavar="NAME", help="of the text; by default the speaker's")
    add("--emotion", metavar="NAME", help="for a model that was trained on labels")
    add_settings(parser)
    add("--config", help="a recipe to lay over the stored one; a model of your own needs it")
    parser.add_device()


def voice_options(parser: Parser, args: argparse.Namespace) -> tuple[ModelOptions, dict[str, str | None]]:
    """Return the model that the flags of `add_voice` name, and the words and labels of a request."""
    if not args.checkpoint and args.pretrained is None:
        parser.error("the following arguments are required: --checkpoint or --pretrained")
    return model_options(args, args.checkpoint), {name: vars(args)[name] for name in (*WORDS, *LABELS)}


def model_options(args: argparse.Namespace, checkpoints: Sequence[Path] = ()) -> ModelOptions:
    """Collect those of the flags on the model that a command has. Synthesis settings become overrides."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    settings = [f"synthesis.{name}={json.dumps(given[name])}" for name in SETTINGS if name in given]
    return ModelOptions(
        config=given.get("config"),
        overrides=[*args.overrides, *settings],
        pretrained=given.get("pretrained"),
        checkpoints=checkpoints,
        stored_embeddings=given.get("stored_embeddings"),
        use_amp=given.get("use_amp", False),
        family_flags=args.family_flags,
    )
