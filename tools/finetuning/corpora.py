"""From --data to a training corpus and a CV corpus, whose voices have names."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lockstep.executor.files import write_atomically
from lockstep.frontend.audio import AUDIO_SUFFIXES, MAX_SECONDS
from lockstep.frontend.corpus.config import DataConfig
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.corpus.unnamed_languages import rows_by_language
from lockstep.frontend.errors import DataError
from lockstep.frontend.speaker.voices import UNNAMED
from lockstep.frontend.text.languages import base_of
from lockstep.frontend.text.normalization import TextNormalizer

from ..core.arguments import setting
from ..core.errors import UsageError
from ..core.flags import LABELS
from ..core.holdout import held_out
from ..preparation.recordings.options import MAX_SECONDS as LONGEST_CLIP
from ..preparation.recordings.options import PrepareOptions
from .old_languages import OldLanguages, other_rows, sample_in
from .options import FinetuneOptions
from .source import SourceModel
from .work import Work

log = logging.getLogger("lockstep.tools")

#: The keys of `data` that say how the user's own files are read, and do not hold for our lists.
READING = ("format", "columns", "encoding")
HELD_OUT_SHARE, FEWEST_HELD_OUT = 0.1, 2
#: The most clips of --mix_data that are held out for its languages.
MOST_OLD = 32
#: A corpus is taken as it is if clips that are a little too long hold no more than this share of its speech.
_TOLERATED = 0.1

_Row = dict[str, Any]


@dataclass
class Corpora:
    train: list[str]
    cv: list[str]
    #: The overrides that say how to read them, whatever a recipe or a checkpoint says.
    reading: list[str]
    #: The names of the voices, the one with most speech first.
    speakers: list[str]
    #: Texts of the CV data, which no run trains on. They are in one language.
    texts: list[str]
    #: That language, if the rows name it.
    language: str
    identity: dict[str, Any]
    #: Whether `prepare` has heard nothing but English, which it gives no label.
    is_english: bool
    old: OldLanguages | None
    mixed_speakers: list[str]


def corpora(
    options: FinetuneOptions,
    config: DataConfig,
    normalizer: TextNormalizer,
    prepared: Path | None,
    work: Work,
) -> Corpora:
    """Return the corpora to train and validate on. `prepared` is what `prepare` has made, if it ran."""
    sources, name, own_config = list(options.data), options.speaker, config
    cv = _load(options.cv_data, config, train=False) if options.cv_data else None
    mix = _load(options.mix_data, config) if options.mix_data else None
    mixed = {} if mix is None else identity_of(mix)
    if prepared:
        sources, config = [str(prepared)], config.model_copy(update=dict.fromkeys(READING))
    train = _load(sources, config)
    cv, cv_sources = (
        (cv, list(options.cv_data)) if cv is not None else (_own_cv(train, sources, config), sources)
    )
    if options.language:
        _warn_if_unused(options.language, train, normalizer)
    needs_more = not (options.cv_data or _will_do(cv))
    if name and len(names := train.labels()["speaker"]) > 1:
        if not prepared:
            raise UsageError(f"--speaker names one voice, and the corpus has {len(names)}. Leave it out.")
        name = None
    is_mixed_up = bool(prepared and options.cv_data and config != own_config)
    lacks_labels = cv is None or any(_lacks_labels(each, name, options.language) for each in (train, cv))
    if needs_more or is_mixed_up or lacks_labels:
        if _are_files(train) and (cv is None or _are_files(cv)):
            lists = _lists(train, cv, needs_more, name, options)
            sources, cv_sources = ([path] for path in _write_lists(lists, "lists", sources, work))
            config = config.model_copy(update=dict.fromkeys(READING))
            train, cv = _load(sources, config), _load(cv_sources, config, train=False)
        elif needs_more or name:
            raise UsageError(
                f"The clips of {', '.join(sources)} are no files of their own, so they cannot be held out or "
                "renamed as they are. Give --cv_data and no --speaker, or --prepare always."
            )
    if cv is None or not _has_a_pair(cv):
        raise UsageError(
            f"{', '.join(cv_sources)} needs two clips of one named speaker, to measure the voice."
        )
    seconds = train.table.group_by("speaker").aggregate([("seconds", "sum")]).to_pylist()
    speakers = [row["speaker"] or UNNAMED for row in sorted(seconds, key=lambda row: -row["seconds_sum"])]
    if not {*speakers} & {*cv.labels()["speaker"]}:
        raise UsageError(
            f"--cv_data has no clip of the voice {speakers[0]}. If it has under another name, give --speaker."
        )
    identity = {"train": identity_of(train), "cv": identity_of(cv), "mixed": mixed}
    language, *_ = languages = cv.table["language"].to_pylist()
    texts = [
        text for text, own in zip(cv.table["text"].to_pylist(), languages, strict=True) if own == language
    ]
    is_english = bool(prepared) and not (train.labels()["language"] or cv.labels()["language"])
    if mixed and config != own_config:
        _check_mixed(options.mix_data, mixed, config, own_config)
    reading = [setting(f"data.{key}", value) for key, value in config if key in (*READING, "exclude")]
    if options.language and _lacks_language(train):  # Clips in shards have got no list to say it.
        if mix is not None and _lacks_language(mix):
            raise UsageError(
                "--data is in shards, so --language would hold for the rows of --mix_data too. Give the rows "
                "of either their language, or add --prepare always."
            )
        reading.append(setting("text.language", options.language))
        language = language or options.language
        normalizer = normalizer.model_copy(update={"language": options.language})
    old = None
    if mix is not None and (new := {*rows_by_language(train.table, normalizer)} - {""}):
        old = _old_languages(mix, new, min(len(cv), MOST_OLD), config, normalizer, work)
    if old and old.is_held_out:
        identity["old"] = identity_of(_load(old.sources, config, train=False))
    others = [] if mix is None else list(mix.labels()["speaker"])
    return Corpora(sources, cv_sources, reading, speakers, texts, language, identity, is_english, old, others)


def _warn_if_unused(language: str, corpus: Corpus, normalizer: TextNormalizer) -> None:
    if not (_lacks_language(corpus) or base_of(language) in rows_by_language(corpus.table, normalizer)):
        named = ", ".join(corpus.labels()["language"][:10])
        log.warning("--language %s holds for no row, since each names its own: %s.", language, named)


def _old_languages(
    mix: Corpus, new: set[str], count: int, config: DataConfig, normalizer: TextNormalizer, work: Work
) -> OldLanguages | None:
    """Hold out up to `count` clips in other languages than the `new`, from the own CV split if any."""
    if not (groups := other_rows(mix, new, normalizer)):
        if "" in rows_by_language(mix.table, normalizer):
            log.warning(
                "The language of --mix_data is unclear. To have it measured, give its rows a language."
            )
        return None
    pool, own = mix, _own_cv(mix, mix.sources, config)
    if own is not None and _are_files(own) and (own_groups := other_rows(own, new, normalizer)):
        pool, groups = own, own_groups
    else:
        count = min(count, int(HELD_OUT_SHARE * sum(map(len, groups.values()))))
    codes, sample = list(groups), sample_in(pool, groups, max(count, FEWEST_HELD_OUT))
    texts = pool.table["text"].take(groups[codes[0]][:MOST_OLD]).to_pylist()
    if not (_are_files(pool) and len(sample) < len(mix)) or any(dict(config)[key] for key in READING):
        return OldLanguages(codes, mix.sources, False, texts, _has_a_pair(mix))
    listed = _write_lists(
        {"old_languages.jsonl": _rows(sample, None, "", None)}, "old list", mix.sources, work
    )
    return OldLanguages(codes, listed, True, texts, _has_a_pair(sample))


def _check_mixed(sources: Sequence[str], identity: object, config: DataConfig, own: DataConfig) -> None:
    """Refuse a corpus that is another with the `config` of our lists than with the user's `own`."""
    with suppress(DataError):
        if identity_of(_load(sources, config)) == identity:
            return
    keys = " and ".join(f"data.{key}" for key, value in own if key in READING and value)
    raise UsageError(
        f"{keys} cannot hold for --mix_data in training, since --data gets lists of its own there. Run "
        f"`lockstep pack_shards` on the corpus that needs {keys}, and give its result here without that."
    )


def options_for_prepare(
    options: FinetuneOptions, source: SourceModel, tags: Sequence[str], folder: Path
) -> PrepareOptions:
    """Return the options of `prepare`. It keeps the source's `tags` in the texts, beside the new ones."""
    config = source.data
    return PrepareOptions(
        sources=tuple(options.data),
        out=folder,
        language=options.language,
        speaker=options.speaker,
        asr_model=source.recipe.listening.asr_model,
        max_seconds=min(config.max_seconds, LONGEST_CLIP),
        track=options.track,
        corrections=tuple(options.corrections),
        device=options.device,
        speaker_weights=source.recipe.speaker_encoder.weights,
        tags=tuple(sorted({*tags, *source.recipe.new_tokens})),
        encoding=config.encoding,
        format=config.format,
        columns=tuple(config.columns) if config.columns else None,
        cache_dir=config.cache_dir,
    )


def identity_of(corpus: Corpus) -> dict[str, Any]:
    """It also changes with the samples. Of a clip that was not decoded, its file's time stands for those."""
    heard = corpus.column("fingerprint")
    audio = np.where(heard != 0, heard, corpus.column("key"))
    return corpus.extended_identity | {"audio": xxhash.xxh3_64_hexdigest(audio.tobytes())}


def _load(sources: Sequence[str], config: DataConfig, train: bool = True) -> Corpus:
    return Corpus.load(sources, config, train=train)


def why_prepare(options: FinetuneOptions, config: DataConfig) -> str | None:
    """Return the reason why --data has to go through `prepare`, or None if it is used as it is."""
    if options.prepare != "auto":
        return "you have asked for that" if options.prepare == "always" else None
    if any(source.lower().endswith(AUDIO_SUFFIXES) for source in options.data):
        return "they are no corpus yet"
    longer = config.model_copy(update={"max_seconds": min(2 * config.max_seconds, MAX_SECONDS)})
    try:
        corpus = Corpus.load(options.data, longer, check=False)
    except DataError:
        return "they are no corpus yet"  # If it is a faulty one, `prepare` names the fault.
    seconds = corpus.column("seconds")
    if "no_transcript" in corpus.skipped:
        return "some have no transcript"
    if (
        "too_long" in corpus.skipped
        or seconds[seconds > config.max_seconds].sum() > _TOLERATED * seconds.sum()
    ):
        return f"some last over {config.max_seconds:g} seconds"
    if not _are_files(corpus) and (
        options.speaker or not (options.cv_data or _will_do(_own_cv(corpus, options.data, longer)))
    ):
        return "clips in shards cannot be held out or renamed as they are"
    return None


def _own_cv(train: Corpus, sources: Sequence[str], config: DataConfig) -> Corpus | None:
    """The corpus's split for CV, if it has one."""
    with suppress(DataError):
        cv = _load(sources, config, train=False)
        if len(train.without(cv)) == len(train) and cv.identity != train.identity:
            return cv if _will_do(cv) or _are_files(cv) else None  # Only files can be listed with more.
    return None


def _will_do(cv: Corpus | None) -> bool:
    return cv is not None and len(cv) >= FEWEST_HELD_OUT and (_has_a_pair(cv) or not cv.labels()["speaker"])


def _has_a_pair(corpus: Corpus) -> bool:
    names = list(filter(None, corpus.table["speaker"].to_pylist()))
    return len(set(names)) < len(names)


def _are_files(corpus: Corpus) -> bool:
    return not (corpus.column("group") >= 0).any() and not corpus.has("channel").any()


def _lacks_labels(corpus: Corpus, speaker: str | None, language: str | None) -> bool:
    names = set(corpus.table["speaker"].unique().to_pylist())
    return (
        not all(names) or bool(speaker and names != {speaker}) or bool(language and _lacks_language(corpus))
    )


def _lacks_language(corpus: Corpus) -> bool:
    return not all(corpus.table["language"].unique().to_pylist())


def _lists(
    train: Corpus, cv: Corpus | None, needs_more: bool, name: str | None, options: FinetuneOptions
) -> dict[str, list[_Row]]:
    """Lists that point at the clips where they are. If `cv` `needs_more`, some of `train` are held out."""
    known, source = train.labels()["speaker"], Path(options.data[0]).resolve()
    unnamed = (
        known[0] if len(known) == 1 and cv is not None else source.name if source.is_dir() else source.stem
    )
    rows, cv_rows = (
        [] if each is None else _rows(each, name, unnamed, options.language) for each in (train, cv)
    )
    if needs_more:
        rows, cv_rows = _split(rows, cv_rows)
    log.info("There are %d clips to train on, and %d to choose and measure by.", len(rows), len(cv_rows))
    return {"train.jsonl": rows, "cv.jsonl": cv_rows}


def _write_lists(lists: Mapping[str, list[_Row]], step: str, origins: Sequence[str], work: Work) -> list[str]:
    """Write the lists into the work folder, and return their paths."""
    folder = work.folder / "lists"
    for path in work.changed_files(step):
        raise UsageError(
            f"{path} has been edited, but every launch writes it anew. Make your change in "
            f"{', '.join(origins)}, and then delete this file."
        )
    work.note(step, None, None)
    for file, part in lists.items():
        text = "".join(json.dumps(row) + "\n" for row in part)
        if not (folder / file).is_file() or (folder / file).read_text() != text:  # Else its index is lost.
            write_atomically({folder / file: text})
    work.note(step, None, None, [folder / file for file in lists])
    return [str(folder / file) for file in lists]


def _split(rows: list[_Row], cv_rows: list[_Row]) -> tuple[list[_Row], list[_Row]]:
    """Hold out some of the `rows` too. Each of the `cv_rows` takes the place of one of its speaker."""
    rows, held = cv_rows + rows, set(range(len(cv_rows)))
    groups: dict[str, list[int]] = {}
    for number, row in enumerate(rows):
        groups.setdefault(row["speaker"], []).append(number)
    large = [group for group in groups.values() if len(group) >= 2 * FEWEST_HELD_OUT]
    if not (chosen := set(held_out(large, max(FEWEST_HELD_OUT, int(HELD_OUT_SHARE * len(rows)))))):
        raise UsageError(
            f"A fine-tune needs at least {2 * FEWEST_HELD_OUT} clips of one voice, and there are at most "
            f"{max(map(len, groups.values()))}. Record more, or use a clip as `synthesize`'s --prompt."
        )
    for group in map(set, large):
        held.update(sorted(group & (held | chosen))[: len(group & chosen)])
    return [row for n, row in enumerate(rows) if n not in held], [rows[n] for n in sorted(held)]


def _rows(corpus: Corpus, name: str | None, unnamed: str, language: str | None) -> list[_Row]:
    rows = []
    for row in corpus.table.select(["utt", "path", "start", "end", "text", "instruct", *LABELS]).to_pylist():
        path, start, end = (row.pop(key) for key in ("path", "start", "end"))
        row |= {
            "audio": path,
            "speaker": name or row["speaker"] or unnamed,
            "language": row["language"] or language,
        }
        span = {"start": start, "end": end} if end > 0 else {"start": start} if start > 0 else {}
        rows.append({key: value for key, value in row.items() if value} | span)
    return rows
