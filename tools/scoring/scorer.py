"""Scoring one checkpoint after another, while the data, its features and the model are reused."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from lockstep.executor import ExecutorError
from lockstep.executor.distributed.ranks import Ranks
from lockstep.frontend.cache import digest
from lockstep.frontend.corpus.corpus import Corpus

from ..core.errors import UsageError
from ..core.family import Family
from ..core.networks import build_model
from ..core.source import Source
from ..core.voices import prompt_encoder
from ..inference.speaker import require_speech
from .checkpoints import Checkpoint
from .losses import Features, evaluate, full_precision
from .options import Options
from .ranking import Score, ranked, worst_of
from .terms import Terms, common_terms, refuse_other_scales, scale_of

if TYPE_CHECKING:
    from .recognition import Recognizer
    from .speech import SpeechBench

log = logging.getLogger("lockstep.tools")


@dataclass
class _Inputs:
    key: str
    data: Any
    features: Features
    benches: "dict[str, SpeechBench]" = field(default_factory=dict)


class Scorer:
    """All ranks take part in every method, and get the same result."""

    def __init__(self, source: Source, options: Options, ranks: Ranks, rank_by: str = "loss") -> None:
        self.options, self._source, self._ranks, self._rank_by = options, source, ranks, rank_by
        self.describe = source.describe
        self.terms = Terms()
        self._best: Score | None = None
        self._inputs: _Inputs | None = None
        self._model: tuple[str, nn.Module] | None = None
        self._recognizer: Recognizer | None = None

    def read(self, path: Path) -> Checkpoint:
        """Raises ExecutorError on all ranks unless all have read the same whole file."""
        checkpoint, fault = None, None
        try:
            checkpoint = Checkpoint.read(path, self.describe)
        except (ExecutorError, UsageError) as error:
            fault = str(error)
        faults, stamps = zip(*self._ranks.all_gather((fault, checkpoint and checkpoint.stamp)), strict=True)
        if checkpoint is None or any(faults) or len(set(stamps)) > 1:
            raise ExecutorError(
                next(filter(None, faults), f"{path} changed while the ranks were reading it.")
            )
        return checkpoint

    def agree_on_terms(self, infos: Mapping[Path, dict[str, Any]]) -> None:
        """Find one set of utterances and one of synthesis settings for the checkpoints with these YAMLs."""
        speaking = bool(self.options.measures or self.options.samples)
        families = [self._family_of(path, info) for path, info in infos.items()]
        refuse_other_scales(dict(zip(infos, families, strict=True)), self._rank_by)
        self.terms = common_terms(families, self.options.cv_data, speaking)
        if self.terms.utts is not None and not self.terms.utts:
            raise UsageError("These checkpoints keep no utterance in common. Set data.max_seconds for all.")

    def score(self, checkpoint: Checkpoint) -> Score:
        options, info = self.options, checkpoint.info
        family = self._family_of(checkpoint.path, info)
        family.recipe.share_threads(self._ranks.device)
        model = self._model_of(family)
        family.load(model, checkpoint.weights, checkpoint.path)
        with full_precision():
            inputs = self._inputs_of(family)
            bench = self._bench_of(family, inputs) if options.measures or options.samples else None
            losses, examples = evaluate(model, inputs.features, family.data, self._ranks)
            meaning = digest(scale_of(family, "loss"))
            score = Score(str(checkpoint.path), info.get("step"), info.get("epoch"), bool(info.get("ema")))
            score = replace(score, loss_dict=losses, examples=examples, loss_scale=meaning)
            _add_texts(score, family.data.corpus_of(inputs.data))
            if bench is not None:
                score.synthesis = family.recipe.synthesis.model_dump()
                bench.add_to(score, model)
                self._best = ranked([self._best or score, score], self._rank_by)[0]
                if options.samples and self._best is score:  # The page shows the worst of the best alone.
                    bench.add_worst(score, model, worst_of(score, self._rank_by))
        values = {"loss": losses["loss"], **score.measures}
        log.info("Scored %s: %s", checkpoint.path, ", ".join(f"{k} {v:.6g}" for k, v in values.items()))
        return score

    def data_identity(self, path: Path, info: dict[str, Any]) -> str:
        """Changes when the CV data does, as this checkpoint reads it. One rank may ask alone."""
        data = self._family_of(path, info).data
        return digest(data.identity(data.read(self.options.cv_data, train=False)))

    def _family_of(self, path: Path, info: dict[str, Any]) -> Family:
        # That cap saves time in training. Here it holds only if it is asked for again.
        terms = ["train_conf.max_cv_batches=null", *self.terms.overrides]
        return self._source.open_file(path, info, self._ranks.device, terms).family

    def _model_of(self, family: Family) -> nn.Module:
        key = digest(
            family.recipe.model.model_dump(mode="json"), family.data.sizes(), family.recipe.dataset.vocab_size
        )
        if self._model is None or self._model[0] != key:
            self._model = None  # Free the old one first.
            self._model = key, build_model(family).to(family.device).eval()
        return self._model[1]

    def _inputs_of(self, family: Family) -> _Inputs:
        recipe, learnt = family.recipe, family.data.learnt
        key = digest(
            recipe.model_dump(mode="json", include={"dataset", "data", "mel", "text", "speaker_encoder"}),
            (recipe.model.name, getattr(recipe.model, "context", None)),
            (recipe.train_conf.seed, recipe.train_conf.max_cv_batches),
            [learnt.get(name) for name in ("vocabulary", "codec", "labels")],
            learnt.get("speaker_encoder", {}).get("identity"),
        )
        if self._inputs is None or self._inputs.key != key:
            self._inputs = None
            if "speaker_encoder" in learnt and not recipe.speaker_encoder.stored:
                prompt_encoder(family.data)
            data = family.data.read(self.options.cv_data, train=False)
            if self.options.held_out and (data := family.data.hold_out(data)[1]) is None:
                raise UsageError("--held_out needs a recipe with dataset.holdout. Leave the flag out.")
            if self.terms.utts is not None and isinstance(data, Corpus):
                data = data.only(self.terms.utts)
            family.data.report(data, "cv", None)
            self._inputs = _Inputs(key, data, Features(family.data, data, self._ranks))
        return self._inputs

    def _bench_of(self, family: Family, inputs: _Inputs) -> "SpeechBench | None":
        from .recognition import Recognizer
        from .speech import SpeechBench

        options = self.options
        if not options.measures and not family.speaks:
            return None  # Its page has no audio.
        require_speech(family)
        if self._recognizer is None and {"wer", "cer"} & set(options.measures):
            log.info("Loading %s.", options.asr_model)
            self._recognizer = Recognizer(options.asr_model, options.asr_language, family.device)
        key = digest(family.recipe.synthesis.model_dump(), family.recipe.model.model_dump(mode="json"))
        if key not in inputs.benches:
            inputs.benches[key] = SpeechBench(
                family, family.data.corpus_of(inputs.data), options, self._recognizer, self._ranks
            )
        return inputs.benches[key]


def _add_texts(score: Score, data: Corpus | None) -> None:
    """With its transcript beside it, a high loss can be checked without looking the utterance up."""
    if data is not None:
        for utt, text in zip(data.table["utt"].to_pylist(), data.table["text"].to_pylist(), strict=True):
            if utt in score.examples:
                score.examples[utt]["text"] = text
