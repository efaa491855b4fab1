"""The report on a corpus that `lockstep check_data` prints."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lockstep.frontend import Corpus, SpeakerEmbeddings, SpeechLoader, Vocabulary
from lockstep.frontend.corpus.formats.rows import LABELS
from lockstep.frontend.corpus.survey import describe, overlap, rows_of

from ..errors import UsageError
from ..inference import trained
from ..training.recipe import Recipe, load_recipe
from ..training.tasks import SpeechTask

FORMAT_VERSION = 1
_SHOWN = 20  # symbols in a line
_FLAGGED = 5  # utterances that are named for each kind of doubt


def check_data(args: Any) -> None:
    recipe = load_recipe(args.config, args.overrides)
    if recipe.dataset_name not in ("speech", "speech_tokens"):
        raise UsageError(f"{args.config} trains on {recipe.dataset_name}. This tool checks speech corpora.")
    inputs = [*args.data, *(args.cv_data or ()), *filter(None, [recipe.data.exclude])]
    _refuse_to_overwrite(args.rows, r'\{"utt": .*"audio": .*"seconds": ', inputs)
    _refuse_to_overwrite(args.report, "file\tline\t", inputs)
    vocabulary = None
    if args.checkpoint:
        stored = trained.describe(args.checkpoint).get("vocabulary")
        if stored is None:
            raise UsageError(f"{args.checkpoint} is not a speech model, so it has no vocabulary.")
        vocabulary = Vocabulary.from_dict(stored)

    data = recipe.data if args.quick else recipe.data.model_copy(update={"trust_durations_above": None})
    corpora = [
        Corpus.load(sources, data, recipe.mel, vocabulary or recipe.text, check=False, train=train)
        for sources, train in ((args.data, True), (args.cv_data, False))
        if sources
    ]
    vocabulary = vocabulary or corpora[0].vocabulary()
    figures = [{**describe(corpus, vocabulary), "report": str(corpus.report)} for corpus in corpora]
    result = {"format_version": FORMAT_VERSION, **figures[0]}
    if args.rows:
        _write_rows(corpora[0], args.rows)
    if args.report:
        corpora[0].write_report(args.report)
        result["report"] = str(args.report)
    if args.cv_data:
        result |= {"cv": figures[1], "overlap": overlap(*corpora)}
    print(json.dumps(result, indent=2) if args.json else "\n".join(_text(result, corpora)))
    for corpus in corpora:
        _check_as_training_does(corpus, recipe, vocabulary)


def _refuse_to_overwrite(path: Path | None, first_line: str, inputs: list[str]) -> None:
    """A slip such as `--rows list.jsonl` must not destroy a list. An earlier output may be replaced."""
    if path is None or not path.is_file():
        return
    with suppress(OSError), path.open("rb") as file:
        start = file.readline(10_000)
        is_input = any(os.path.exists(each) and path.samefile(each) for each in inputs)
        if (
            is_input
            or start
            and not re.match(first_line, start.decode(errors="replace"))
            and _lies_in(path, inputs)
        ):
            raise UsageError(f"{path} is part of the data, and would be overwritten. Name another file.")


def _lies_in(path: Path, inputs: list[str]) -> bool:
    return any(path.resolve().is_relative_to(Path(each).resolve()) for each in inputs)


def _write_rows(corpus: Corpus, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows_of(corpus.table))
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror or error}.") from error


def _check_as_training_does(corpus: Corpus, recipe: Recipe, vocabulary: Vocabulary) -> None:
    """The loader and the stored embeddings refuse, as they are set up, a corpus that lacks what they need."""
    corpus.check()
    task = SpeechTask(recipe, torch.device("cpu"))
    task.check_speech_tokens(corpus)
    if recipe.dataset_name == "speech_tokens":
        SpeechLoader(corpus, vocabulary, train=False, speech_tokens=True)
    if recipe.speaker_encoder.stored and task.uses_embeddings:
        SpeakerEmbeddings(corpus, None, recipe.speaker_encoder)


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
    if figures["first_rows"]:
        yield "the first rows, as they were understood:"
    for row in figures["first_rows"]:
        labels = "".join(f", {name} {row[name]!r}" for name in LABELS if row[name])
        yield f"  {row['utt']}: {row['audio'] or 'in a shard'}, {row['seconds']:.2f} s{labels}"
        yield f"    text {row['text']!r:.200}"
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
    if rates := figures["odd_rates"]:
        yield f"{len(rates):,} with a speaking rate far from their speaker's; is the transcript right?"
        for each in rates[:_FLAGGED]:
            yield f"  {each['utt']}: {each['rate']:g} symbols a second, where {each['usual']:g} is usual"
    if notes := figures["notes"]:
        yield f"{len(notes):,} with a note in brackets; is it spoken?"
        yield from (f"  {each['utt']}: {each['note']:.80}" for each in notes[:_FLAGGED])
    if rates or notes:
        yield "--json lists them all. To leave some out, put their ids in a file, and set data.exclude=FILE."
    for reason, count in figures["skipped"].items():
        yield f"skipped {count:,} {reason}, such as {figures['examples'][reason]}"
    if figures["skipped"]:
        yield f"all skipped rows: {figures['report']}"


def _counts(items: list[tuple[str, int]]) -> str:
    return ", ".join(f"{symbol!r} {count:,}" for symbol, count in items[:_SHOWN])
