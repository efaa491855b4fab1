"""The report on a corpus that `lockstep check_data` prints."""

import json
from collections.abc import Iterator
from typing import Any

from lockstep.frontend import Corpus, Vocabulary
from lockstep.frontend.corpus.survey import describe, overlap

from ..errors import UsageError
from ..inference import trained
from ..training.recipe import load_recipe

FORMAT_VERSION = 1
_SHOWN = 20  # symbols in a line


def check_data(args: Any) -> None:
    recipe = load_recipe(args.config, args.overrides)
    if recipe.dataset_name not in ("speech", "speech_tokens"):
        raise UsageError(f"{args.config} trains on {recipe.dataset_name}. This tool checks speech corpora.")
    vocabulary = None
    if args.checkpoint:
        stored = trained.describe(args.checkpoint).get("vocabulary")
        if stored is None:
            raise UsageError(f"{args.checkpoint} is not a speech model, so it has no vocabulary.")
        vocabulary = Vocabulary.from_dict(stored)

    data = recipe.data if args.quick else recipe.data.model_copy(update={"trust_durations_above": None})
    corpora = [
        Corpus.load(sources, data, recipe.mel, vocabulary or recipe.text, check=False)
        for sources in filter(None, (args.data, args.cv_data))
    ]
    vocabulary = vocabulary or corpora[0].vocabulary()
    figures = [{**describe(corpus, vocabulary), "report": str(corpus.report)} for corpus in corpora]
    result = {"format_version": FORMAT_VERSION, **figures[0]}
    if args.report:
        corpora[0].write_report(args.report)
        result["report"] = str(args.report)
    if args.cv_data:
        result |= {"cv": figures[1], "overlap": overlap(*corpora)}
    print(json.dumps(result, indent=2) if args.json else "\n".join(_text(result, corpora)))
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
