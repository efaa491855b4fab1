"""Report what a corpus holds, and which rows a recipe would skip. It fails if training would."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from frontend import Corpus, Vocabulary
from frontend.survey import describe, overlap
from tools import trained
from tools.arguments import Parser
from tools.cli import UsageError, run
from tools.recipe import load_recipe

FORMAT_VERSION = 1
_SHOWN = 20  # symbols in a line


def main(argv: Sequence[str]) -> None:
    parser = Parser("check_data", __doc__)
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help="one or more corpora, taken together")
    add("--config", required=True, metavar="FILE|NAME", help="a YAML recipe, or the name of a bundled one")
    parser.add_data("--cv_data", "a CV corpus to check, and to compare with DATA")
    add("--checkpoint", type=Path, help="take the vocabulary from this checkpoint instead of from DATA")
    add("--report", type=Path, metavar="FILE", help="write the skipped rows of DATA here")
    add("--quick", action="store_true", help="trust the stated durations of a large list, as training does")
    add("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse(argv)
    recipe = load_recipe(arguments.config, arguments.overrides)
    if recipe.dataset_name not in ("speech", "speech_tokens"):
        raise UsageError(
            f"{arguments.config} trains on {recipe.dataset_name}. This tool checks speech corpora."
        )
    vocabulary = None
    if arguments.checkpoint:
        stored = trained.describe(arguments.checkpoint).get("vocabulary")
        if stored is None:
            raise UsageError(f"{arguments.checkpoint} is not a speech model, so it has no vocabulary.")
        vocabulary = Vocabulary.from_dict(stored)

    data = recipe.data if arguments.quick else recipe.data.model_copy(update={"trust_durations_above": None})
    corpora = [
        Corpus.load(sources, data, recipe.mel, vocabulary or recipe.text, check=False)
        for sources in filter(None, (arguments.data, arguments.cv_data))
    ]
    vocabulary = vocabulary or corpora[0].vocabulary()
    figures = [{**describe(corpus, vocabulary), "report": str(corpus.report)} for corpus in corpora]
    result = {"format_version": FORMAT_VERSION, **figures[0]}
    if arguments.report:
        corpora[0].write_report(arguments.report)
        result["report"] = str(arguments.report)
    if arguments.cv_data:
        result |= {"cv": figures[1], "overlap": overlap(*corpora)}
    print(json.dumps(result, indent=2) if arguments.json else "\n".join(_text(result, corpora)))
    for corpus in corpora:
        corpus.check()


def _text(result: dict[str, Any], corpora: list[Corpus]) -> Iterator[str]:
    for corpus, figures in zip(corpora, (result, result.get("cv", {})), strict=False):
        yield f"{', '.join(corpus.sources)}\n  {corpus.summary()}"
        yield from (f"  {line}" for line in _details(figures))
    if shared := result.get("overlap"):
        yield "CV utterances that share with the training data: " + ", ".join(
            f"{count:,} their {name}" for name, count in shared.items()
        )
        if shared["ids"] or shared["audio"]:
            yield "Warning: the CV loss of trained utterances is too good. Remove them from one set."


def _details(figures: dict[str, Any]) -> Iterator[str]:
    for name in ("languages", "emotions", "with_speech_tokens"):
        if figures[name]:
            yield f"{name.replace('_', ' ')}: {figures[name]:,}"
    tallest = max((bar["count"] for bar in figures["histogram"]), default=1)
    for bar in figures["histogram"]:
        marks = "#" * round(40 * bar["count"] / tallest)
        yield f"{bar['from']:>4g} to {bar['to']:>4g} s {bar['count']:>9,} {marks}"
    if symbols := list(figures["symbols"].items()):
        yield f"{len(symbols)} symbols; the rarest, with their utterances: {_counts(symbols[::-1])}"
    if unknown := list(figures["unknown"].items()):
        yield f"{len(unknown)} outside the vocabulary, with their utterances: {_counts(unknown)}"
    for reason, count in figures["skipped"].items():
        yield f"skipped {count:,} {reason}, such as {figures['examples'][reason]}"
    if figures["skipped"]:
        yield f"all skipped rows: {figures['report']}"


def _counts(items: list[tuple[str, int]]) -> str:
    return ", ".join(f"{symbol!r} {count:,}" for symbol, count in items[:_SHOWN])


if __name__ == "__main__":
    run(main)
