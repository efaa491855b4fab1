"""This module scores checkpoints and folders of WAVs on a list of requests. Neither gets a loss."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from lockstep.conf.loader import Settings, leaves, parse_overrides
from lockstep.conf.validation import validate
from lockstep.executor.distributed.ranks import Ranks
from lockstep.frontend.speaker.encoder import SpeakerEncoder, SpeakerEncoderConfig

from ..core.errors import UsageError
from ..core.family import Family
from ..core.options import ModelOptions
from ..core.runs import warn_of_overfit
from ..inference.request_lists import SpeechRequest, read_requests
from ..inference.speaker import ScriptWriter
from .checkpoints import Checkpoint
from .kept_clips import KeptClips
from .losses import full_precision
from .media import Media
from .options import RequestScoreOptions
from .request_bench import RequestBench, System, folder_system, model_system
from .scorer import Scorer
from .scores import Score, means_of

log = logging.getLogger("lockstep.tools")


class RequestScorer(Scorer):
    """A RequestScorer has each checkpoint say the requests. Score the checkpoints before the folders."""

    def __init__(self, options: RequestScoreOptions, ranks: Ranks) -> None:
        """Read the list, and find any fault in it or in the folders before the long work."""
        default = SpeechRequest("", None, {}, Path())
        requests = read_requests(options.requests, Path(), default, by_name=False)[: options.max_utts]
        measures = options.measures or _default_metrics(requests)
        super().__init__(replace(options, measures=measures, rank_by=options.rank_by or measures[0]), ranks)
        self._folders = options.wavs
        #: One speaker encoder measures all systems: the first model's, or without any the one that is set.
        self._encoder_from: Family | SpeakerEncoderConfig | None = _encoder_without_model(options.model)
        self._bench = RequestBench(options.requests, requests, measures, ranks)
        for folder in options.wavs:
            self._bench.check_folder(folder)

    def score(self, checkpoint: Checkpoint) -> Score:
        name, info, kept = str(checkpoint.path), checkpoint.info, KeptClips(self._ranks)
        self.infos[name] = info
        if self._ranks.rank == 0:
            warn_of_overfit(checkpoint.path, info)
        writer = ScriptWriter(*self._loaded(checkpoint))
        self._encoder_from = self._encoder_from or writer.family
        with full_precision():
            self._bench.check_model(writer, name)
        score = Score(name, info.get("step"), info.get("epoch"), bool(info.get("ema")))
        score.synthesis = writer.family.recipe.synthesis.model_dump()
        self._measure(score, model_system(writer, name), kept if self.options.samples else None)
        self._keep(checkpoint, kept)
        return score

    def score_folder(self, folder: Path) -> Score:
        score = Score(str(folder), None, None, False)
        self.infos[score.checkpoint] = {}
        self._measure(score, folder_system(folder), None)
        return score

    def _measure(self, score: Score, system: System, kept: KeptClips | None) -> None:
        with full_precision():
            models = self._loaded_metric_models()
            score.examples = self._bench.measure(system, models, lambda: self._encoder, kept)
        score.measures = means_of(score.examples, self.options.measures)
        values = ", ".join(f"{name} {value:.6g}" for name, value in score.measures.items())
        log.info("Scored %s: %s", score.checkpoint, values)

    @cached_property
    def _encoder(self) -> SpeakerEncoder:
        assert self._encoder_from is not None
        if isinstance(self._encoder_from, Family):
            return self._encoder_from.data.encoder
        return SpeakerEncoder.load(self._encoder_from.weights).to(self._ranks.device)

    def _audio_of(self, path: Path, utts: Sequence[str], originals: bool) -> dict[str, Media]:
        if path in self._folders:
            return self._bench.audio(lambda: folder_system(path), utts, KeptClips(self._ranks), originals)
        if (checkpoint := self._read_again(path)) is None:
            return {}

        def load() -> System:
            return model_system(ScriptWriter(*self._loaded(checkpoint)), str(path))

        return self._bench.audio(load, utts, self._kept(checkpoint), originals)

    def _refuse_other_scales(self, families: Mapping[Path, Family]) -> None:
        """One mel and one speaker encoder measure all systems, whatever they were trained with."""

    def _sample_of(self, family: Family) -> None:
        """There is no batch, and no loss that would need one."""


def _default_metrics(requests: Sequence[SpeechRequest]) -> list[str]:
    metrics = ["wer"]
    if requests[0].is_seed_tts:
        metrics.append("seed_wer")
    if any(request.prompt for request in requests):
        metrics.append("similarity")
    return metrics


def _encoder_without_model(model: ModelOptions) -> SpeakerEncoderConfig | None:
    """Return the speaker encoder's settings if there are only folders, and refuse those of a model."""
    if model.checkpoints or model.pretrained is not None:
        return None
    given = parse_overrides(model.overrides).values
    unused = [".".join(key) for key in leaves(given) if key != ("speaker_encoder", "weights")]
    if model.config is not None:
        unused.append("--config")
    if unused:
        raise UsageError(f"{unused[0]} is for a model, and changes nothing in --wavs. Leave it out.")
    return validate(Settings(given.get("speaker_encoder", {}), {(): "speaker_encoder"}), SpeakerEncoderConfig)
