"""What `lockstep finetune` does: prepare, train each stage, compare the old voices, export and measure."""

import gc
import json
import logging
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

import lockstep
from lockstep import migrations
from lockstep.executor import ExecutorConfig
from lockstep.executor.checkpoint import state_files
from lockstep.executor.checkpoint.weights_files import info_path, read_info
from lockstep.executor.distributed.ranks import Ranks
from lockstep.executor.metrics.file_loggers import TensorBoardLogger
from lockstep.frontend.cache import digest, file_hash
from lockstep.frontend.corpus.shard_files import use_cache_of
from lockstep.frontend.speaker.encoder import SpeakerEncoder
from lockstep.frontend.text.languages import label_among
from lockstep.loaded_models import keeping_models, move_models_to_cpu

from ..core.arguments import setting
from ..core.errors import UsageError
from ..core.export_target import export_target
from ..core.family import Stage
from ..core.metrics import ERROR_RATES
from ..core.opening import resolve_recipe
from ..core.options import ModelOptions, RunStart
from ..core.outputs import refuse_overlap
from ..core.run_state import run_state
from ..core.runs import resolved
from ..core.tags import known_tags
from ..inference.exporting import export
from ..inference.options import ExportOptions, SynthesizeOptions
from ..inference.requests import synthesize
from ..preparation.recordings.command import prepare, review_advice
from ..preparation.recordings.edits import refuse_unapplied
from ..scoring import error_rates
from ..scoring.command import score
from ..scoring.kept_clips import KeptClips
from ..scoring.losses import full_precision
from ..scoring.metric_cache import caching_metrics
from ..scoring.metric_models import MetricModels
from ..scoring.options import ScoreOptions
from ..scoring.scores import Score
from ..scoring.speech import one_thread
from ..training.command import train
from ..training.listening import show_speech
from ..training.options import TrainOptions
from . import summary
from .console import Console
from .corpora import Corpora, corpora, options_for_prepare, why_prepare
from .drift import Comparison, Drift
from .old_languages import OldLanguages
from .options import FinetuneOptions
from .source import SourceModel
from .stages import inputs_of, settings_of, under
from .work import Work, default_work_dir

log = logging.getLogger("lockstep.tools")

T = TypeVar("T")

#: The CV clips that are measured at the end, and those that the page plays.
MEASURED, PLAYED = 32, 3
#: In the work folder.
LOG, SAMPLE, SCORES, OLD_SCORES = "finetune.log", "sample.wav", "scores", "scores_old_languages"


def finetune(options: FinetuneOptions) -> None:
    """All ranks prepare, train and score. Rank 0 does the rest alone, and keeps the record."""
    ranks, console = Ranks(options.device, options.dist_backend), Console()
    with ExitStack() as stack:
        if ranks.rank == 0:
            stack.enter_context(console.quiet())
        job = Finetune(options, ranks, console)
        stack.enter_context(keeping_models())
        stack.enter_context(caching_metrics(job.source.data.cache_dir, ranks.device))
        job.on_rank_zero(lambda: job.begin(stack))
        _free_memory()
        gc.freeze()  # Each later collection would walk all that the checks have imported and loaded.
        data = job.make_corpora()
        _free_memory()
        for stage in job.source.stages:
            if not job.train_stage(stage, data):
                return job.say("The training has stopped. Run the same command to go on.")
        drifts = job.on_rank_zero(lambda: job.compare_old_voices(data))
        notes = job.on_rank_zero(lambda: job.export([name for name in drifts if drifts[name].has_drifted]))
        job.on_rank_zero(lambda: job.speak_sample(data))
        job.measure(data)
        if data.old:
            job.measure(data, data.old)
        job.on_rank_zero(lambda: job.sum_up(data, drifts, notes))


class Finetune:
    """The steps of a fine-tune. Each is skipped if the record shows that its result still holds."""

    def __init__(self, options: FinetuneOptions, ranks: Ranks, console: Console) -> None:
        self._options, self._ranks, self._console = options, ranks, console
        self.source = SourceModel(options)
        self._work = Work(options.work_dir or default_work_dir(options.out))
        self._target = export_target(options.out)
        #: It points to the page of `prepare`, if nobody has reviewed the transcripts.
        self._advice: Sequence[str] = ()
        #: The chosen file of each finished stage.
        self._weights: list[Path] = []
        #: On rank 0: a hash of each finished stage's inputs and files, and the source's named voices.
        self._trained: list[str] = []
        self._old_voices: Sequence[str] = ()
        #: On rank 0: the source's tags, and the labels of its languages.
        self._tags: Sequence[str] = ()
        self._languages: Sequence[str] = ()
        #: On rank 0: the recipe by which the source speaks.
        self._speaking_recipe: Mapping[str, object] = {}

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        with self._ranks.watchdog.watching(None):
            return self._ranks.on_rank_zero(work)

    def say(self, text: str, done: bool = False) -> None:
        if self._ranks.rank == 0:
            self._console.say(f"{text} (done before)" if done else text)

    def begin(self, stack: ExitStack) -> None:
        """Claim the work folder for as long as `stack` is open, and check all that needs no data."""
        options, work, target = self._options, self._work, self._target
        inputs = [str(self.source.pretrained.path), *options.data, *options.cv_data, *options.mix_data]
        refuse_overlap("--out", target.folder, inputs)
        refuse_overlap("--work_dir", work.folder, [*inputs, str(target.folder)])
        family = self.source.open()
        self._old_voices, self._speaking_recipe = family.speakers, family.recipe.model_dump(mode="json")
        self._tags = known_tags(family, family.data.state)
        self._languages = family.data.state.get("labels", {}).get("language", ())
        try:
            models = self._metric_models(options.measures)
        except UsageError as error:
            raise UsageError(f"{error}\nOr do without that measure, as in --measures similarity.") from None
        if models.needs_encoder or (self._old_voices and not options.keep_speakers):
            self._encoder()
        if earlier := migrations.earlier_work(options.out):
            work.move_here(earlier)
        found = target.contents(family.conflicts_with_export)
        if found.own and found.made_by != "finetune" and not (found.made_by is None and work.exists):
            raise UsageError(
                f"{target.name} holds an export, and `lockstep finetune` has not made it. Give a new or an "
                "empty --out."
            )
        stack.enter_context(work.claimed())
        self._console.open_log(work.folder / LOG)
        self.say(f"The work goes to {work.folder}, and the details to its {LOG}.")

    def make_corpora(self) -> Corpora:
        options, config = self._options, self.source.data
        use_cache_of(config)  # `prepare` has no such settings of its own.
        why, folder = self.on_rank_zero(lambda: (why_prepare(options, config), self._work.corpus))
        tags, languages = self.on_rank_zero(lambda: (self._tags, self._languages))
        if options.language:  # Another spelling would get an id of its own.
            options = replace(options, language=label_among(languages, options.language))
        if why:
            self.say(f"Preparing the recordings, since {why}")
            prepare(options_for_prepare(options, self.source, tags, folder))
            self._advice = self.on_rank_zero(lambda: review_advice(folder))
            if self._advice:
                self.say("This goes on meanwhile. Corrections start the training anew, so you may stop it.")
        else:
            self.on_rank_zero(lambda: refuse_unapplied(options.data, options.corrections))
        prepared, normalizer = folder if why else None, self.source.recipe.text.normalizer
        return self.on_rank_zero(lambda: corpora(options, config, normalizer, prepared, self._work))

    def train_stage(self, stage: Stage, data: Corpora) -> bool:
        """Train a stage unless it is done, and return whether it has come to its end."""
        options, work, model = self._options, self._work, self.source.training[stage.name]
        overrides = [*model.overrides, *data.reading, *_speaking_with(self._weights)]
        if (weights := resolve_recipe(model).recipe.data.weights) and len(data.train) > 1:
            overrides.append(setting("data.weights", weights[:1] * len(data.train) + weights[1:]))
        if language := self._asr_language(data):
            overrides.append(setting("listening.asr_language", language))
        model, inputs = replace(model, overrides=overrides), dict[str, object]()

        def find_run() -> tuple[Path, bool]:
            inputs.update(inputs_of(model, data.identity, self.source.content, self._weights))
            run = work.run_folder(stage.name, inputs)
            return run, work.weights_of(run) is not None

        def choose_weights() -> Path | None:
            if run_state(folder).name == "finished":
                if not done:
                    work.finish_run(folder, resolved(folder))
                # A recorded run is never resumed: any change, and any damage to its weights, starts another.
                for state in state_files.list_states(folder):
                    state_files.delete(state)
            if best := work.weights_of(folder):
                self._trained.append(digest(inputs, file_hash(best), file_hash(info_path(best))))
            return best

        folder, done = self.on_rank_zero(find_run)
        self.say(f"Training in {folder}", done)
        if not done:
            training = TrainOptions(
                model=model,
                start=RunStart(model_dir=folder),
                train_data=[*data.train, *options.mix_data],
                cv_data=[*data.cv, *(data.old.sources if data.old and data.old.is_held_out else ())],
                device=options.device,
                dist_backend=options.dist_backend,
            )
            train(training)
            _free_memory()
        if chosen := self.on_rank_zero(choose_weights):
            self._weights.append(chosen)
        return chosen is not None

    def compare_old_voices(self, data: Corpora) -> dict[str, Drift]:
        """Have the source's named voices speak before and after, and return how each has changed."""
        options, work, source, device = self._options, self._work, self.source, self._ranks.device
        names = [name for name in self._old_voices if name not in data.speakers]
        if options.keep_speakers or not names:
            return {}
        language = data.language or source.recipe.text.normalizer.named_language("")
        texts, language = (data.old.texts, data.old.codes[0]) if data.old else (data.texts, language)
        comparison = Comparison(names, texts, language, work.folder / "old_voices")
        measures = ["wer"] if ERROR_RATES & {*options.measures} else []
        inputs = self._trained, measures, self._asr()
        found = work.result("old voices", inputs)
        self.say("Hearing the source's voices before and after", done=found is not None)
        if found is None:
            with one_thread(device), full_precision():
                try:
                    self._speak_before(comparison)
                    comparison.speak(source.after(self._weights), comparison.after, options.device)
                except UsageError as error:  # Such as for texts in a script that the source has never seen.
                    log.warning("The source's voices cannot be compared. %s", error)
                    return {}
                finally:
                    _free_memory()
                # The tolerance for a voice's likeness is one for CAM++.
                listening = source.recipe.listening.model_copy(update={"speaker_model": None})
                metrics = "similarity", *measures
                models = {name: MetricModels.of_recipe([name], listening).to(device) for name in metrics}
                found = comparison.drifts(models, self._encoder().to(device))
            move_models_to_cpu()
            work.note("old voices", inputs, found)
        # Six texts now and then show a drift by chance, which must not cost a voice that was trained.
        return {
            name: Drift(drifted and name not in data.mixed_speakers, metrics)
            for name, (drifted, metrics) in found.items()
        }

    def _speak_before(self, comparison: Comparison) -> None:
        """Have the source speak, unless it has said the same for an earlier run."""
        source, step = self.source, "old voices before"
        speaker = source.content, settings_of(self._speaking_recipe), lockstep.__version__
        inputs = *speaker, self._ranks.device.type, comparison.requests
        if self._work.result(step, inputs) is None:
            written = comparison.speak(source.before, comparison.before, self._options.device)
            self._work.note(step, inputs, True, written)
            _free_memory()

    def export(self, dropped: Sequence[str]) -> Sequence[str]:
        """Export unless the target holds this very result, and return the family's notes on it."""
        found, base_model = self._target.contents(), self.source.pretrained.hub_id
        inputs = self._trained, dropped, base_model, found.card
        earlier = self._work.result("export", inputs)
        done = earlier is not None and earlier["files"] == found.own
        self.say(f"Exporting to {self._target.name}", done)
        if done:
            return earlier["notes"]
        model = self.source.after(self._weights)
        exporting = ExportOptions(
            model=model if self.source.recipe.family.stores_recipe else replace(model, overrides=()),
            out=self._options.out,
            drop_speakers=dropped,
            device=self._options.device,
            made_by="finetune",
            base_model=base_model,
        )
        notes = export(exporting)
        _free_memory()
        self._work.note("export", inputs, {"files": self._target.contents().own, "notes": notes})
        return notes

    def speak_sample(self, data: Corpora) -> None:
        """Have the export itself speak, as it will for the user."""
        options, path = self._options, self._work.folder / SAMPLE
        text = options.text or data.texts[0]
        done = self._work.result("sample", (self._trained, text)) is not None
        self.say("Speaking a sample", done)
        if not done:
            model = ModelOptions(pretrained=options.out, config=self.source.own_recipe)
            request = {"speaker": data.speakers[0], "language": None if options.text else data.language}
            synthesize(
                SynthesizeOptions(model=model, text=text, out=path, request=request, device=options.device)
            )
            _free_memory()
            self._work.note("sample", (self._trained, text), True, [path])

    def measure(self, data: Corpora, old: OldLanguages | None = None) -> None:
        """Score the last stage's weights beside the source, in the new voice or in the `old` languages."""
        name, what = (OLD_SCORES, summary.languages(old.codes)) if old else (SCORES, "the voice")
        measures = old.possible(self._options.measures) if old else self._options.measures
        options, source, (*earlier, last) = self._options, self.source, self._weights
        scores, page = self._work.folder / f"{name}.json", self._work.folder / f"{name}.html"

        def inputs() -> object:
            return self._trained, options.measures, self._asr()

        done = self.on_rank_zero(lambda: self._work.result(name, inputs()) is not None)
        self.say(f"Measuring {what} before and after", done)
        if done:
            return
        reading = [*data.reading, *under(source.overrides, "data.max_seconds", "data.shard_cache_gb")]
        overrides = [*source.before.overrides, *reading, *_speaking_with(earlier)]
        overrides += ["train_conf.max_cv_batches=25"] * bool(old)  # It may be all of --mix_data.
        scoring = ScoreOptions(
            model=replace(source.before, checkpoints=[last], overrides=overrides),
            cv_data=old.sources if old else data.cv,
            measures=measures,
            rank_by=measures[0],
            max_utts=MEASURED,
            by_name=True,
            asr_model=source.recipe.listening.asr_model,
            asr_language=self._asr_language(data),
            speaker_model=source.recipe.listening.speaker_model,
            out=scores,
            html=page,
            samples=PLAYED,
            device=options.device,
        )
        score(scoring, None if old else self._show)
        _free_memory()
        self.on_rank_zero(lambda: self._work.note(name, inputs(), True, [scores, page]))

    def _show(self, scored: Score, clips: KeptClips) -> None:
        """Add the speech before or after to the last run's TensorBoard, at the chosen step."""
        run, board, step = self._weights[-1].parent, None, 0
        if self._ranks.rank == 0 and (run / "tensorboard").is_dir():
            board = TensorBoardLogger(run, ExecutorConfig(model_dir=run), {})
            step = read_info(self._weights[-1])["step"]
        tag = "result/{}/before" if scored.baseline else "result/{}/after"
        show_speech(board, tag, clips, scored.examples, step)
        if board is not None:
            board.flush()

    def sum_up(self, data: Corpora, drifts: dict[str, Drift], notes: Sequence[str]) -> None:
        options, folder = self._options, self._work.folder
        chosen = zip(self.source.stages, self._weights, strict=True)
        speak = ["lockstep", "synthesize", "--pretrained", options.out, f"--speaker={data.speakers[0]}"]
        if self.source.own_recipe:
            speak += ["--config", self.source.own_recipe]
        rows, *old_rows = (
            json.loads((folder / f"{name}.json").read_bytes())
            for name in (SCORES, *[OLD_SCORES] * bool(data.old))
        )
        lines = [
            f"\n{options.out} is ready.",
            summary.measures(rows, options.measures, "that were not trained on"),
            *([summary.old_languages(old_rows[0], options.measures, data.old)] if data.old else ()),
            summary.RESYNTHESISED,
            *summary.choice(read_info(self._weights[-1])["monitor"], self.source.recipe.train_conf.monitor),
            *summary.untrained([stage.name for stage, path in chosen if read_info(path)["step"] == 0]),
            *summary.voices(self._old_voices, data.speakers, drifts),
            *notes,
            *self._advice,
            f"Listen to {folder / SAMPLE}, and compare before and after in {folder / SCORES}.html.",
            f"To speak:\n{shlex.join([*speak, '--text', 'Hello.', '--out', 'hello.wav'])}",
        ]
        self.say("\n".join(lines))

    def _asr(self) -> object:
        """Return what stands for the recogniser and any speaker model in a step's inputs."""
        listening = self.source.recipe.listening
        speaker = [listening.speaker_model] if listening.speaker_model else []
        return listening.asr_model, listening.asr_language, error_rates.VERSION, *speaker

    def _asr_language(self, data: Corpora) -> str | None:
        """Name English where `prepare` has heard nothing else. Guessing doubles the recogniser's work."""
        return self.source.recipe.listening.asr_language or (
            "en" if data.is_english and not data.old else None
        )

    def _metric_models(self, measures: Sequence[str]) -> MetricModels:
        return MetricModels.of_recipe(measures, self.source.recipe.listening)

    def _encoder(self) -> SpeakerEncoder:
        recipe = self.source.recipe
        return SpeakerEncoder.load(recipe.speaker_encoder.weights, cache_dir=recipe.data.cache_dir)


def _free_memory() -> None:
    """Let the next step have the device to itself."""
    gc.collect()
    move_models_to_cpu()
    torch.cuda.empty_cache()


def _speaking_with(earlier: Sequence[Path]) -> list[str]:
    """Return the override by which a stage speaks through the weights of the stages before it."""
    return [setting("listening.checkpoints", list(map(str, earlier)))] if earlier else []
