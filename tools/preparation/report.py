"""This is the report on a corpus that `lockstep check_data` prints."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.executor.files import write_atomically
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.corpus.formats.rows import LABELS
from lockstep.frontend.corpus.stats import describe, overlap
from lockstep.frontend.levels import FLAWS
from lockstep.frontend.text.vocabulary import Vocabulary

from ..core import trained
from ..core.arguments import setting
from ..core.data import state_in
from ..core.errors import UsageError
from ..core.family import Family
from ..core.networks import CPU
from ..core.opening import resolve_recipe
from ..core.outputs import begins, check_target
from ..core.rows import Rows
from ..core.runs import Info, resolved
from ..core.tags import added_tags, refuse_unused
from .options import CheckOptions
from .text_report import language_facts, language_lines, tag_facts, tag_lines

#: These are the facts on a corpus, as `--json` prints them.
Facts = dict[str, Any]

FORMAT_VERSION = 1
_SHOWN = 20  # symbols in a line
_FLAGGED = 5  # utterances that are named for each kind of doubt


def check_data(options: CheckOptions) -> None:
    family, source, vocabulary = _open(options)
    recipe, added = family.recipe, added_tags(family, source)
    inputs = [*options.data, *options.cv_data, *filter(None, [recipe.data.exclude])]
    check_target(options.rows, "--rows", begins(r'\{"utt": .*"audio": .*"seconds": '), inputs)
    check_target(options.report, "--report", begins("file\tline\t"), inputs)
    if options.rows is not None and options.rows == options.report:
        raise UsageError("--rows and --report need a file each.")

    corpora = [
        family.data.index(sources, train, vocabulary)
        for sources, train in ((options.data, True), (options.cv_data, False))
        if sources
    ]
    shared = overlap(*corpora) if options.cv_data else None
    if options.cv_data:
        corpora[0] = corpora[0].without(corpora[1])
    vocabulary = vocabulary or corpora[0].vocabulary()
    filtered = [_filtered(family, corpus) for corpus in corpora]
    facts = [_facts(each, vocabulary, family, added) for each in filtered]
    by_language = language_facts(family, filtered[0].kept_corpus, _hears(options))
    result = {"format_version": FORMAT_VERSION, **facts[0], "by_language": by_language}
    if options.rows:
        rows = filtered[0].as_read(vocabulary)
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        write_atomically({options.rows: lines})
    if options.report:
        filtered[0].write_report(options.report)
        result["report"] = str(options.report)
    if options.cv_data:
        result |= {"cv": facts[1], "overlap": shared}
    print(
        json.dumps(result, indent=2)
        if options.json
        else "\n".join(_text(result, [each.kept_corpus for each in filtered], family))
    )
    for each in filtered:
        family.data.check(each, vocabulary, train=each is filtered[0])
    refuse_unused(added, filtered[0].kept_corpus)


def _open(options: CheckOptions) -> tuple[Family, Info, Vocabulary | None]:
    """Return the family, the YAML of any checkpoint that it starts from, and that one's symbols."""
    flags = {"text.language": options.language, "listening.asr_model": options.asr_model}
    overrides = [*(setting(*each) for each in flags.items() if each[1]), *options.model.overrides]
    overrides += ["data.trust_durations_above=null"] * (not options.quick)
    plan = resolve_recipe(replace(options.model, overrides=overrides))
    recipe, source = plan.recipe, read_info(plan.start.init_from) if plan.start.init_from else {}
    if options.checkpoint is None:
        family = recipe.family(recipe, CPU, state_in(source))
        reads_symbols = "vocabulary" in source and not family.makes_batches
        return family, source, family.data.vocabulary if reads_symbols else None
    source = trained.describe(resolved(options.checkpoint))
    if "vocabulary" not in source:
        raise UsageError(f"{options.checkpoint} is not a speech model, so it has no vocabulary.")
    vocabulary = Vocabulary.from_dict(source["vocabulary"]).with_tags(recipe.new_tokens)
    state = {"vocabulary": source["vocabulary"]} if vocabulary.kind == recipe.text.kind else {}
    return recipe.family(recipe, CPU, state), source, vocabulary


def _hears(options: CheckOptions) -> bool | None:
    """Return whether to try the recogniser. None leaves it to the corpus, for a model that is fine-tuned."""
    if options.asr_model:
        return True
    return None if (options.language or options.model.pretrained) and not options.quick else False


def _filtered(family: Family, corpus: Corpus) -> Rows:
    selected = family.select(corpus, train=False, dry=True) if len(corpus) else corpus
    return selected if isinstance(selected, Rows) else Rows(selected)


def _facts(rows: Rows, vocabulary: Vocabulary, family: Family, added: list[str]) -> Facts:
    tags, dropped = tag_facts(family, rows.kept_corpus, vocabulary.symbols, added), rows.dropped
    tokens = [tag for tag, each in tags.items() if each["state"] != "unknown"]
    facts = describe(rows.kept_corpus, vocabulary, tokens) | {"tags": tags}
    facts["skipped"] = dict(Counter(facts["skipped"]) + Counter(reason for _, reason, _ in dropped))
    examples = {reason: f"{rows.corpus.utterance(row).utt}: {cause}" for row, reason, cause in dropped[::-1]}
    facts["examples"] = examples | facts["examples"]
    # The index's own list lacks what the model drops.
    facts["report"] = None if dropped else str(rows.corpus.report)
    return facts | ({"inputs": inputs} if (inputs := rows.inputs()) else {})


def _text(result: Facts, corpora: list[Corpus], family: Family) -> Iterator[str]:
    for corpus, facts in zip(corpora, (result, result.get("cv", {})), strict=False):
        yield f"{', '.join(corpus.sources)}\n  {corpus.summary()}"
        texts = *tag_lines(facts["tags"], family), *language_lines(facts.get("by_language", {}), family)
        yield from (f"  {line}" for line in (*_details(facts), *texts, *corpus.advice()))
    if shared := result.get("overlap"):
        yield "CV utterances that share with the training data: " + ", ".join(
            f"{count:,} their {name}" for name, count in shared.items()
        )


def _details(facts: Facts) -> Iterator[str]:
    if facts["first_rows"]:
        yield "the first rows, as they were understood:"
    for row in facts["first_rows"]:
        labels = "".join(f", {name} {row[name]!r}" for name in LABELS if row[name])
        yield f"  {row['utt']}: {row['audio'] or 'in a shard'}, {row['seconds']:.2f} s{labels}"
        yield f"    text {row['text']!r:.200}"
    for name in ("languages", "emotions", "with_speech_tokens"):
        if facts[name]:
            yield f"{name.replace('_', ' ')}: {facts[name]:,}"
    yield from (f"{name}: {remark}" for name, remark in facts.get("inputs", {}).items())
    tallest = max((bar["count"] for bar in facts["histogram"]), default=1)
    for bar in facts["histogram"]:
        marks = "#" * round(40 * bar["count"] / tallest)
        yield f"{bar['from']:>4g} to {bar['to']:>4g} s {bar['count']:>9,} {marks}"
    if symbols := list(facts["symbols"].items()):
        yield f"{len(symbols)} symbols; the rarest, with their utterances: {_counts(symbols[::-1])}"
    if unknown := list(facts["unknown"].items()):
        yield f"{len(unknown)} outside the vocabulary, with their utterances: {_counts(unknown)}"
    if rates := facts["odd_rates"]:
        yield f"{len(rates):,} with a speaking rate far from their speaker's; is the transcript right?"
        for each in rates[:_FLAGGED]:
            yield f"  {each['utt']}: {each['rate']:g} symbols a second, where {each['usual']:g} is usual"
    if notes := facts["notes"]:
        yield f"{len(notes):,} with a note in brackets; is it spoken?"
        yield from (f"  {each['utt']}: {each['note']:.80}" for each in notes[:_FLAGGED])
    if rates or notes or any(facts[name] for name in FLAWS):
        yield "--json lists them all. To leave some out, put their ids in a file, and set data.exclude=FILE."
    for reason, count in facts["skipped"].items():
        yield f"skipped {count:,} {reason}, such as {facts['examples'][reason]}"
    if facts["skipped"]:
        yield f"all skipped rows: {facts['report'] or 'give --report FILE'}"


def _counts(items: list[tuple[str, int]]) -> str:
    return ", ".join(f"{symbol!r} {count:,}" for symbol, count in items[:_SHOWN])
