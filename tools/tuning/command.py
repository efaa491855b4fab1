"""What `lockstep finetune` does with its flags."""

import logging
import os
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from lockstep.executor.distributed.ranks import Ranks, choose_device
from lockstep.executor.files import write_atomically
from lockstep.frontend.cache import file_hash
from lockstep.frontend.speaker.encoder import SpeakerEncoder

from ..core.arguments import flag, setting
from ..core.errors import UsageError
from ..core.outputs import entries_of
from ..core.run_state import run_state
from ..core.runs import resolved
from ..core.table import tuning_class
from ..core.tuning import Tuning
from ..scoring.listeners import Listeners
from . import summary
from .corpora import READING, Corpora, corpora
from .drift import Trial
from .settings import Training, overrides_for, training_of, under
from .steps import Command, announce, free_memory
from .work import Work

log = logging.getLogger("lockstep.tools")

Steps = Generator[Command, None, Any]

#: The CV clips that are measured at the end, and those that the page plays.
MEASURED, PLAYED = 32, 3


def finetune(args: Any) -> None:
    """Rank 0 leads. It hands out each command that all ranks take part in, and does the rest alone."""
    ranks = Ranks(args.device)
    with closing(Finetune(args).steps()) as steps:
        while True:
            with ranks.watchdog.watching(None):
                command = ranks.on_rank_zero(lambda: next(steps, None))
            if command is None:
                return
            command.run()


class Finetune:
    work: Work
    tuning: Tuning
    trainings: dict[str, Training]
    data: Corpora

    def __init__(self, args: Any) -> None:
        self.args = args
        self.device = flag("device", None if args.device == "auto" else args.device)
        #: The user's overrides that bear on speaking, wherever that is done.
        self.speaking = under(args.overrides, "synthesis", "speaker_encoder", "data.cache_dir")
        #: Each part's chosen file, and the hash of each.
        self.weights: list[Path] = []
        self.hashes: list[str] = []

    def steps(self) -> Steps:
        args = self.args
        self.work = Work(args.out, [args.pretrained, *args.data, *args.cv_data, *args.mix_data])
        with self.work.claimed():
            with self.work.on_trial():
                self._check()
            self.data = yield from corpora(args, self.last.data, self.work.folder, self._prepare)
            if self.data.is_english and not self.last.listening.asr_language:  # Guessing doubles its work.
                self.last.words.append(setting("listening.asr_language", "en"))
                self.last.listening = self.last.listening.model_copy(update={"asr_language": "en"})
            for part in self.trainings:
                if not (yield from self._train(part)):
                    return print("\nThe training has stopped. Run the same command to go on.", flush=True)
            verdicts = self._try_old_voices()
            self._export([name for name, (drifted, _) in verdicts.items() if drifted])
            sample, speak = self._sample()
            scores, page = yield from self._measure()
            announce(f"{args.out} is ready")
            print(
                summary.measures(scores, args.measures),
                *summary.voices(self.tuning.speakers, self.data.speakers, verdicts),
                f"Listen to {sample}, and compare before and after in {page}.",
                f"To speak:\n{speak}",
                sep="\n",
                flush=True,
            )

    @property
    def last(self) -> Training:
        return list(self.trainings.values())[-1]

    def _check(self) -> None:
        """All that can fail without a look at the data."""
        args = self.args
        self.tuning = tuning = tuning_class(args.pretrained)(args, self.speaking)
        self.trainings = {
            name: training_of(part, overrides_for(name, tuning.parts, args.overrides), args)
            for name, part in tuning.parts.items()
        }
        tuning.check()
        try:
            self._listeners(args.measures)
        except UsageError as error:
            raise UsageError(f"{error}\nOr do without that measure, as in --measures similarity.") from None
        if "similarity" in args.measures or (tuning.speakers and not args.keep_speakers):
            self._encoder()
        free_memory()

    def _listeners(self, measures: list[str]) -> Listeners:
        return Listeners(measures, self.last.listening.asr_model, self.last.listening.asr_language)

    def _encoder(self) -> SpeakerEncoder:
        return SpeakerEncoder.load(self.last.speaker_encoder, cache_dir=self.last.data.cache_dir)

    def _prepare(self, why: str) -> Steps:
        """Returns the prepared corpus."""
        args, longest = self.args, self.last.data.max_seconds
        folder = self.work.run_folder("data", {"--data": sorted(map(os.path.abspath, args.data))}, {})
        words = [os.path.abspath(each) if each[0] == "-" or "=" in each else each for each in args.data]
        words += [*flag("out", folder), *flag("speaker", args.speaker), *flag("language", args.language)]
        words += [*flag("asr_model", args.asr_model), *flag("max_seconds", longest if longest < 20 else None)]
        words += [*self.device, *under(args.overrides, *(f"data.{key}" for key in (*READING, "cache_dir")))]
        command = Command("prepare", [*words, setting("speaker_encoder.weights", self.last.speaker_encoder)])
        announce(f"Preparing the recordings, since {why}", command)
        yield command
        return str(folder)

    def _for_data(self, words: list[str]) -> list[str]:
        unfit = [] if self.data.as_given else under(words, *(f"data.{key}" for key in READING))
        return [word for word in words if word not in unfit]

    def _train(self, part: str) -> Steps:
        """Returns whether the run has come to its end."""
        training, data, work = self.trainings[part], self.data, self.work
        basis = {
            "data": data.identity,
            "pretrained": self.tuning.identity(part),
            "earlier parts": self.hashes,
        }
        folder = work.run_folder(part, basis | training.settings, training.ends)
        words = [*flag("train_data", *data.train, *self.args.mix_data), *flag("cv_data", *data.cv)]
        words += [
            *flag("model_dir", folder),
            *self._for_data(training.words),
            *self.tuning.beside(self.weights),
        ]
        if (weights := training.data.weights) and len(data.train) > 1:
            words.append(setting("data.weights", weights[:1] * len(data.train) + weights[1:]))
        done = work.result(folder.name, training.ends) and run_state(folder).name == "finished"
        announce(f"Training in {folder}", command := Command("train", words), done=bool(done))
        if not done:
            yield command
            if run_state(folder).name != "finished":
                return False
            work.note(folder.name, True, training.ends)
        self.weights.append(resolved(folder))
        self.hashes.append(file_hash(self.weights[-1]))
        return True

    def _try_old_voices(self) -> dict[str, Any]:
        """By name: whether the voice has drifted, and its figures."""
        tuning, work = self.tuning, self.work
        old = [name for name in tuning.speakers if name not in self.data.speakers]
        if self.args.keep_speakers or not old:
            return {}
        trial = Trial(old, self.data.texts, work.folder / "old_voices")
        asked = [*flag("requests", trial.requests), *self.device, *self.speaking]
        commands = [
            Command("synthesize", [*tuning.speaking(weights), *flag("out_dir", folder), *asked])
            for weights, folder in (([], trial.before), (self.weights, trial.after))
        ]
        measures = ["wer"] * bool({"wer", "cer"} & {*self.args.measures})
        inputs = self.hashes, trial.request_lines(), self.speaking, measures, self.last.listening.asr_model
        verdicts = work.result("old voices", *inputs)
        announce("Hearing the source's voices before and after", *commands, done=verdicts is not None)
        if verdicts is None:
            write_atomically({trial.requests: trial.request_lines()})
            try:
                for command in commands:
                    command.run()
            except UsageError as error:  # Such as for texts in a script that the source has never seen.
                log.warning("The source's voices cannot be compared. %s", error)
                return {}
            device = choose_device(self.args.device)
            verdicts = trial.verdicts(
                self._encoder().to(device), self._listeners(measures).to(device).recognizer
            )
            work.note("old voices", verdicts, *inputs)
            free_memory()
        return verdicts

    def _export(self, dropped: list[str]) -> None:
        out, work, words = self.args.out, self.work, self.tuning.exporting(self.weights)
        more = [*flag("out", out), *flag("drop_speakers", *dropped)]
        commands = [] if words is None else [Command("export", [*words, *more])]

        def present() -> list[str]:
            return [path.name for path in entries_of(out)]

        files = work.result("export", self.hashes, dropped)
        done = files is not None and {*files} <= {*present()}
        announce("Exporting" if commands else f"Copying {self.weights[0]} to {out}", *commands, done=done)
        if not done:
            work.note("export", None)
            commands[0].run() if commands else self.tuning.copy(self.weights, dropped)
            work.note("export", present(), self.hashes, dropped)

    def _sample(self) -> tuple[Path, Command]:
        """The file, and a command that makes one like it."""
        text, path = self.args.text or self.data.texts[0], self.work.folder / "sample.wav"
        words = [
            *self.tuning.speaking_shipped(),
            *flag("speaker", self.data.speakers[0]),
            *flag("text", text),
        ]
        command = Command("synthesize", [*words, *flag("out", path), *self.device])
        done = bool(self.work.result("sample", self.hashes, text)) and path.is_file()
        announce("Speaking a sample", command, done=done)
        if not done:
            self.work.note("sample", None)
            command.run()
            self.work.note("sample", True, self.hashes, text)
        return path, Command("synthesize", [*words, "--out", "hello.wav"])

    def _measure(self) -> Steps:
        """Returns the scores' JSON file and their page."""
        args, work, listening = self.args, self.work, self.last.listening
        paths, (*earlier, weights) = (work.folder / "scores.json", work.folder / "scores.html"), self.weights
        terms = ["--by_name", "--measures", *args.measures, "--rank_by", args.measures[0]]
        if {"wer", "cer"} & {*args.measures}:
            terms += [*flag("asr_model", listening.asr_model), *flag("asr_language", listening.asr_language)]
        reading = under(args.overrides, *(f"data.{key}" for key in (*READING, "exclude", "max_seconds")))
        terms += [
            *flag("max_utts", MEASURED),
            *flag("samples", PLAYED),
            *self.speaking,
            *self._for_data(reading),
        ]
        words = [*self.tuning.speaking([weights]), *flag("cv_data", *self.data.cv), *flag("out", paths[0])]
        words += [*flag("html", paths[1]), *self.device, *terms, *self.tuning.beside(earlier)]
        inputs = self.hashes, self.data.identity, terms
        done = bool(work.result("scores", *inputs)) and all(path.is_file() for path in paths)
        announce("Measuring the voice before and after", command := Command("score", words), done=done)
        if not done:
            work.note("scores", None)
            yield command
            work.note("scores", True, *inputs)
        return paths
