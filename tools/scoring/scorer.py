"""This module scores one checkpoint after another, and reuses the data, its features and the model."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from lockstep.conf.loader import RecipeError
from lockstep.executor import ExecutorError
from lockstep.executor.distributed.ranks import Ranks
from lockstep.frontend.cache import digest
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.loading.sharded import ShardedLoader

from ..core.cv_parts import members, read_parts, shared_ids
from ..core.errors import UsageError
from ..core.family import Family
from ..core.networks import build_model
from ..core.opening import family_for
from ..core.runs import Info, warn_of_overfit
from ..core.trained import Trained
from ..core.voices import prompt_encoder
from ..inference.speaker import require_speech
from .checkpoints import Checkpoint, common_start, signature_of
from .evaluation_config import EvaluationConfig, common_config, refuse_other_scales, scale_of
from .kept_clips import KeptClips
from .losses import Features, evaluate, full_precision
from .media import Media
from .metric_models import MetricModels
from .options import ScoreOptions
from .page import Audio
from .ranking import ranked, worst_of
from .scores import Score, corpus_means, means_of
from .speech import SpeechBench

log = logging.getLogger("lockstep.tools")

HEARD = 3  # The best checkpoints whose speech is played. So is the pretrained or the earliest one's.


@dataclass
class _Inputs:
    key: str
    data: Any
    features: Features
    #: The batches and the ids of each of several --cv_data, by its name.
    parts: dict[str, Features]
    members: dict[str, list[str]]
    benches: dict[str, SpeechBench] = field(default_factory=dict)


class Scorer:
    """A Scorer scores checkpoints. All ranks must call its methods, and they get the same result."""

    def __init__(self, options: ScoreOptions, ranks: Ranks) -> None:
        self.options, self._ranks, self._rank_by = options, ranks, options.rank_by
        self._opener = family_for(options.model)
        self.describe = self._opener.describe
        self._previous: Family | None = None
        self.config = EvaluationConfig()
        #: The YAML of each checkpoint that has been scored, by its path.
        self.infos: dict[str, Info] = {}
        self._inputs: _Inputs | None = None
        self._model: tuple[str, nn.Module] | None = None
        self._metric_models: MetricModels | None = None
        self._played: tuple[object, Audio] = None, {}
        #: The speech of the latest checkpoints, for the page, by their path and signature.
        self._spoken: dict[tuple[Path, str | None], KeptClips] = {}

    def read(self, path: Path) -> Checkpoint:
        """Read a checkpoint. Unless all ranks have read the same whole file, all raise an ExecutorError."""
        checkpoint, fault = None, None
        try:
            checkpoint = Checkpoint.read(path, self.describe)
        except (ExecutorError, UsageError) as error:
            fault = str(error)
        faults, signatures = zip(
            *self._ranks.all_gather((fault, checkpoint and checkpoint.signature)), strict=True
        )
        if checkpoint is None or any(faults) or len(set(signatures)) > 1:
            raise ExecutorError(
                next(filter(None, faults), f"{path} changed while the ranks were reading it.")
            )
        return checkpoint

    def baseline(self, infos: Mapping[Path, Info]) -> dict[Path, Info]:
        """Return the baseline of the checkpoints with these YAMLs, with its own, if it can be compared."""
        if (path := self._ranks.broadcast_object(self._baseline(infos))) is None:
            return {}
        try:
            found = {path: self.describe(path)}
            families = {each: self._family_of(each, info) for each, info in (dict(infos) | found).items()}
            self._refuse_other_scales(families)
        except (ExecutorError, UsageError, RecipeError) as error:
            if self.options.model.pretrained is not None:
                raise
            log.warning("The fine-tune is not compared with its source. %s", error)
            return {}
        return found

    def _baseline(self, infos: Mapping[Path, Info]) -> Path | None:
        """Return the baseline's path on rank 0, spelt as in `infos` if it is among them."""
        if self._ranks.rank > 0:
            return None
        if (path := self._opener.baseline(self.options.model) or common_start(infos.values())) is None:
            return None
        return next((each for each in infos if each.resolve() == path.resolve()), path)

    def choose_config(self, infos: Mapping[Path, Info]) -> None:
        """Find one set of utterances and one of synthesis settings for the checkpoints with these YAMLs."""
        speaking = bool(self.options.measures or self.options.samples)
        families = [self._family_of(path, info) for path, info in infos.items()]
        self._refuse_other_scales(dict(zip(infos, families, strict=True)))
        self.config = common_config(families, self.options.cv_data, speaking)
        if self.config.utts is not None and not self.config.utts:
            raise UsageError("These checkpoints keep no utterance in common. Set data.max_seconds for all.")

    def _refuse_other_scales(self, families: Mapping[Path, Family]) -> None:
        refuse_other_scales(families, self._rank_by, self.options.speaker_model)

    def score(self, checkpoint: Checkpoint) -> Score:
        options, info = self.options, checkpoint.info
        self.infos[str(checkpoint.path)] = info
        if self._ranks.rank == 0:
            warn_of_overfit(checkpoint.path, info)
        family, model = self._loaded(checkpoint)
        with full_precision():
            inputs = self._inputs_of(family)
            bench = self._bench_of(family, inputs) if options.measures else None
            losses, examples = evaluate(model, inputs.features, family.data, self._ranks)
            for name, features in inputs.parts.items():
                own = evaluate(model, features, family.data, self._ranks)[0]
                losses = losses | {f"{name}/{metric}": value for metric, value in own.items()}
            meaning = digest(scale_of(family, "loss"))
            score = Score(str(checkpoint.path), info.get("step"), info.get("epoch"), bool(info.get("ema")))
            score = replace(
                score, loss_dict=losses, examples=examples, loss_scale=meaning, parts=inputs.members
            )
            _add_texts(score, family.data.corpus_of(inputs.data))
            if bench is not None or (options.samples and family.speaks):
                score.synthesis = family.recipe.synthesis.model_dump()
            if bench is not None:
                spoken = bench.measure(model, score.checkpoint)
                self._keep(checkpoint, bench.clips)
                for utt, example in spoken.items():
                    score.examples.setdefault(utt, {}).update(example)
                score.measures, score.ceiling = means_of(spoken, options.measures), bench.ceiling
                score.measures |= corpus_means(spoken, inputs.members, options.measures)
        values = {"loss": losses["loss"], **score.measures}
        log.info("Scored %s: %s", checkpoint.path, ", ".join(f"{k} {v:.6g}" for k, v in values.items()))
        return score

    def audio(self, scores: Sequence[Score]) -> Audio:
        """Have a few checkpoints say what the best says worst, for the page. Rank 0's `scores` count."""
        plan = self._ranks.broadcast_object(self._to_play(scores) if self._ranks.rank == 0 else ({}, []))
        if plan == self._played[0]:
            return self._played[1]
        paths, utts = plan
        audio: Audio = {}
        self._played = plan, audio
        for path in paths:
            with full_precision():
                if own := self._audio_of(Path(path), utts, originals=not audio):
                    audio[path] = own
        return audio

    def _read_again(self, path: Path) -> Checkpoint | None:
        try:
            return self.read(path)
        except ExecutorError:  # A live run has deleted it meanwhile.
            return None

    def _audio_of(self, path: Path, utts: Sequence[str], originals: bool) -> dict[str, Media]:
        if (checkpoint := self._read_again(path)) is None:
            return {}
        family = self._family_of(path, checkpoint.info)
        bench = self._bench_of(family, self._inputs_of(family))
        return bench.audio(
            lambda: self._loaded(checkpoint)[1], str(path), utts, self._kept(checkpoint), originals
        )

    def _keep(self, checkpoint: Checkpoint, clips: KeptClips) -> None:
        """Keep a checkpoint's speech for the page. That of the earliest ones makes room for it."""
        if self.options.samples:
            self._spoken[checkpoint.path, checkpoint.signature] = clips
            while sum(each.share for each in self._spoken.values()) > 1:
                del self._spoken[next(iter(self._spoken))]

    def clips_of(self, score: Score) -> KeptClips:
        kept = (clips for (path, _), clips in self._spoken.items() if str(path) == score.checkpoint)
        return next(kept, KeptClips(self._ranks))

    def _kept(self, checkpoint: Checkpoint) -> KeptClips:
        return self._spoken.get((checkpoint.path, checkpoint.signature)) or KeptClips(self._ranks)

    def _to_play(self, scores: Sequence[Score]) -> tuple[dict[str, str | None], list[str]]:
        """Return the files to play, with their signatures, and the utterances."""
        order = ranked(scores, self._rank_by)
        order = [score for score in order if (score.synthesis or score.is_folder) and not score.deleted]
        if not (self.options.samples and order):
            return {}, []
        tuned = [score for score in order if not score.baseline] or order
        first = min(order, key=lambda score: (not score.baseline, score.step or 0))
        paths = {score.checkpoint: signature_of(Path(score.checkpoint)) for score in [*tuned[:HEARD], first]}
        return paths, worst_of(tuned[0], self._rank_by, self.options.samples)

    def _loaded(self, checkpoint: Checkpoint) -> tuple[Family, nn.Module]:
        trained = self._open(checkpoint.path, checkpoint.info)
        trained.family.recipe.share_threads(self._ranks.device)
        model = self._model_of(trained.family)
        trained.load_into(model, checkpoint.weights)
        return trained.family, model

    def data_identity(self, path: Path, info: Info) -> str:
        """Return a digest of the CV data as this checkpoint reads it. One rank may call this alone."""
        data = self._family_of(path, info).data
        return digest(data.identity(data.read(self.options.cv_data, train=False)))

    def _family_of(self, path: Path, info: Info) -> Family:
        return self._open(path, info).family

    def _open(self, path: Path, info: Info) -> Trained:
        # That cap saves time in training. Here it holds only if it is asked for again.
        shared = ["train_conf.max_cv_batches=null", *self.config.overrides]
        options = replace(self.options.model, overrides=[*shared, *self.options.model.overrides])
        trained = self._opener.open_file(options, path, info, self._ranks.device, self._previous)
        self._previous = trained.family
        return trained

    def _model_of(self, family: Family) -> nn.Module:
        settings, vocab_size = family.settings.model_dump(mode="json"), family.recipe.dataset.vocab_size
        key = digest(settings, vocab_size, family.identity(), family.data.sizes(), family.data.input_state())
        if self._model is None or self._model[0] != key:
            self._model = None  # Free the old one first.
            model = build_model(family)
            family.speed_up(model, lambda: self._sample_of(family))  # The loss must be that of training's CV.
            self._model = key, model.to(family.device).eval()
        return self._model[1]

    def _sample_of(self, family: Family) -> object:
        with closing(family.data.loader(self._inputs_of(family).data, train=False, workers=False)) as loader:
            return loader.largest_batch() if isinstance(loader, ShardedLoader) else None

    def _inputs_of(self, family: Family) -> _Inputs:
        recipe, state = family.recipe, family.data.state
        key = digest(
            recipe.model_dump(mode="json", include={"dataset", "data", "mel", "text", "speaker_encoder"}),
            (recipe.model.name, family.data.input_settings()),
            family.identity(),
            (recipe.train_conf.seed, recipe.train_conf.max_cv_batches),
            family.data.input_state(),
        )
        if self._inputs is None or self._inputs.key != key:
            self._inputs = None
            if "speaker_encoder" in state and not recipe.speaker_encoder.stored:
                prompt_encoder(family.data)
            data = family.data.read(self.options.cv_data, train=False)
            if self.options.held_out and (data := family.data.hold_out(data)[1]) is None:
                raise UsageError("--held_out needs a recipe with dataset.holdout. Leave the flag out.")
            if self.config.utts is not None and isinstance(data, Corpus):
                data = data.only(self.config.utts)
            family.data.report(data, "cv", None)
            features = Features(family.data, data, self._ranks)
            self._inputs = _Inputs(key, data, features, *self._parts_of(family, data))
        return self._inputs

    def _parts_of(self, family: Family, whole: Any) -> tuple[dict[str, Features], dict[str, list[str]]]:
        data, ranks = family.data, self._ranks
        parts = {} if self.options.held_out else read_parts(data, whole, self.options.cv_data, ranks)
        if self.config.utts is not None and isinstance(whole, Corpus):
            parts = {name: part.only(ids) for name, part in parts.items() if (ids := shared_ids(part, whole))}
        features = {name: Features(data, part, ranks, len(parts)) for name, part in parts.items()}
        return features, members(data, whole, parts)

    def _loaded_metric_models(self) -> MetricModels:
        options = self.options
        if self._metric_models is None:
            self._metric_models = MetricModels(
                options.measures, options.asr_model, options.asr_language, options.speaker_model
            )
            self._metric_models.to(self._ranks.device)
        return self._metric_models

    def _bench_of(self, family: Family, inputs: _Inputs) -> SpeechBench:
        options = self.options
        require_speech(family)
        models = self._loaded_metric_models()
        voices = options.by_name and [family.data.state.get(name) for name in ("voices", "prompts")]
        key = digest(
            family.recipe.synthesis.model_dump(), family.recipe.model.model_dump(mode="json"), voices
        )
        if key not in inputs.benches:
            if (corpus := family.data.corpus_of(inputs.data)) is None:
                raise UsageError("Metrics on speech need a speech corpus as --cv_data. Leave them out.")
            inputs.benches[key] = SpeechBench(
                family,
                corpus,
                options.max_utts,
                options.measures,
                models,
                self._ranks,
                options.by_name,
            )
        return inputs.benches[key]


def _add_texts(score: Score, data: Corpus | None) -> None:
    """Add each example's transcript, so that a high loss can be checked without looking it up."""
    if data is not None:
        for utt, text in zip(data.table["utt"].to_pylist(), data.table["text"].to_pylist(), strict=True):
            if utt in score.examples:
                score.examples[utt]["text"] = text
