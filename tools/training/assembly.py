"""This is the one place where a recipe becomes a run: data, model, optimizer and executor."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lockstep import migrations
from lockstep.conf import RecipeError
from lockstep.executor import Executor, ExecutorConfig, Hook
from lockstep.executor.checkpoint.manager import claim_model_dir
from lockstep.executor.checkpoint.resume import refuse_changed_identity
from lockstep.executor.checkpoint.start import StartPoint, find_start
from lockstep.executor.config import LoopSettings
from lockstep.executor.differences import differences
from lockstep.executor.distributed.consistency import require_same
from lockstep.executor.distributed.ranks import Ranks
from lockstep.executor.dry_run import DryRun
from lockstep.executor.errors import TooLittleMemory
from lockstep.executor.loaders import indices_of
from lockstep.executor.secrets import without_secrets
from lockstep.frontend.cache import file_hash
from lockstep.frontend.loading.loader import CorpusLoader

from ..core import plugins
from ..core.cv_parts import PartLoader, read_parts
from ..core.data import D, Data, DataLoader, state_in, stored_state
from ..core.errors import UsageError
from ..core.family import Family
from ..core.metrics import SPEECH_METRICS, base_metric
from ..core.pretrained_defaults import batches_for
from ..core.prompts import Entry
from ..core.recipe import Recipe
from ..core.runs import OVERFIT, STARTED_FROM, Info, stored_run
from ..core.stored_recipe import RECORD_KEY, ResolvedRecipe, affects_result
from ..core.tags import added_tags, refuse_unused
from ..core.trained import refuse_other_inputs, weights_file
from . import initial_weights, mixing
from .data_checks import compare_data, refuse_relearning, without_cv
from .debugging import scratch_options
from .grpo.data import GrpoData
from .grpo.objective import rate_by_size
from .grpo.rollouts import Rollouts
from .heap import KeepHeapIfRoomy, is_large_on_cpu
from .listening import listening_hooks
from .memory_advice import with_ways_out
from .networks import build_for_training
from .options import TrainOptions
from .overfit import keep_apart
from .phases import build_phases
from .sharing import share_rows
from .speech_evaluator import CannotEvaluate, SpeechEvaluator, UnfitRecognizer

log = logging.getLogger("lockstep.tools")

ESTIMATE_BATCHES = 20  # Of training data, where there is no CV data to take the count from.
_BATCHES_COUNTED = 5000  # For the length of a run whose epochs differ.


class _Loaders(NamedTuple):
    """These are the arguments of `Executor.fit`."""

    train: DataLoader
    cv: DataLoader | None
    train_sample: "_TrainingSample | None"


@dataclass
class Run:
    executor: Executor
    family: Family
    loaders: _Loaders
    cv_parts: dict[str, PartLoader]
    #: How long it took to read the data and to make its loaders.
    reading_seconds: float

    def fit(self) -> None:
        try:
            self.executor.fit(*self.loaders, cv_parts=self.cv_parts)
        except TooLittleMemory as error:
            raise with_ways_out(error, self.executor, self.family) from None
        finally:
            for loader in self.loaders:
                if loader is not None:
                    loader.close()


def recipe_in_force(options: TrainOptions, resolved: ResolvedRecipe) -> Recipe:
    """Return what the launch would train by. This changes nothing."""
    config = ExecutorConfig(**_settings(options, resolved, resolved.recipe))
    return _Start.at(find_start(config)).recipe(resolved)


@dataclass
class _Start:
    """This is what a launch starts from."""

    point: StartPoint
    #: If that is a training state: its description of the run, with its `progress`.
    state: Info | None
    #: The metadata and the identity of the run that it continues or takes its weights from.
    stored: Info
    #: The arguments of ExecutorConfig.
    settings: dict[str, Any]

    @classmethod
    def at(cls, point: StartPoint) -> "_Start":
        stored, state = stored_run(point)
        return cls(point, state, stored, {})

    def recipe(self, resolved: ResolvedRecipe) -> Recipe:
        if not self.continues:
            return resolved.recipe
        progress = self.state["progress"] if self.state else self.stored
        return resolved.resumed(self.stored, progress["step"], progress["position"]["epoch"])

    @property
    def continues(self) -> bool:
        return self.point.kind != "init" and "recipe" in self.stored


def assemble(
    options: TrainOptions, resolved: ResolvedRecipe, ranks: Ranks, scratch: Path | None = None
) -> Run:
    """Make the data, the model and the executor, on all ranks. A debug or dry run writes into `scratch`."""
    hooks = [_own_hook(plugin.name, plugin.args) for plugin in resolved.recipe.hooks]
    start, recipe = _find_start(options, resolved, ranks, scratch)
    recipe.share_threads(ranks.device)
    family = recipe.family(recipe, ranks.device, state_in(start.stored))
    if recipe.train_conf.dpo:
        family.token_scoring()  # It refuses other models, ahead of any slow work.

    reading_began = time.monotonic()
    data, rollouts = _data_of(options, family, start, ranks)
    train, cv, identity = _read_data(options, family, data, start, ranks)
    _store_prompts(family, start, ranks)
    loaders = _loaders(data, train, cv, ranks)
    mixing.check_and_report(data, train, loaders.train, options.train_data)
    parts = read_parts(data, cv, options.cv_data, ranks)
    reading_seconds = time.monotonic() - reading_began
    earlier_size = start.stored.get("step_size") if start.continues else None
    conf, step_size = recipe.train_conf, recipe.train_conf.kept_step_size(earlier_size, ranks.world_size)
    if resolved.step_by_corpus and earlier_size != conf.step_record(step_size):
        step_size = max(step_size, batches_for(_epoch_hours(recipe, loaders.train, identity)))
        conf = conf.with_step_size(step_size)
        start.settings |= conf.model_dump(include={"accum_grad", "batches_per_step"})
    run_steps = _run_steps(recipe, loaders.train, step_size)
    evaluator, by_loss = _speech_evaluator(family, cv, parts, resolved, start, ranks)
    if evaluator is not None:
        corpus, batches = family.data.corpus_of(train), loaders.train.total_batches
        mix = loaders.train.mix if recipe.data.is_weighted else None
        count = mix.example_weights.sum() if mix else len(corpus or ())
        evaluator.pace(count / math.ceil(batches / step_size) if count and batches else step_size, run_steps)
        hooks.append(evaluator)

    metadata = {
        RECORD_KEY: resolved.record(start.stored if start.continues else {}),
        "run_steps": run_steps,
        **_started_from(start, ranks),
        **stored_state(family.data.state),
    }
    adapt = None
    if initial_weights.is_adapted(family):
        sources = ranks.on_rank_zero(
            partial(initial_weights.find_sources, family, start.point, start.stored, resolved.start)
        )
        sources.trained = None if start.state is None else start.state["keys"]
        adapt = partial(
            initial_weights.adapt, family=family, sources=sources, loader=None if rollouts else loaders.train
        )
        metadata[initial_weights.FROZEN_KEY], start.point = sources.frozen, replace(start.point, loaded=True)
    model = build_for_training(family, ranks, adapt)
    pretrained = start.point.kind == "fresh" and adapt is None and family.load_pretrained(model)
    limits = share_rows(family, model, loaders.train, ranks)
    if isinstance(loaders.cv, CorpusLoader):
        loaders.cv.pass_limits = limits

    # Two defaults depend on the data and on the model. The run stores what they have come to.
    conf = conf.model_copy(update=by_loss | rate_by_size(conf, model))
    stored = recipe.model_copy(update={"train_conf": conf}).model_dump(mode="json")
    if conf.cv_at_start is None and (pretrained or conf.lora or conf.grpo):
        start.settings["cv_at_start"] = True
    config = ExecutorConfig(
        **start.settings | by_loss,
        memory_advice=data.memory_advice,
        weight_unit=data.weight_unit,
        metadata={"recipe": without_secrets(stored), **metadata},
        identity=identity,
    )
    hooks += [rollouts] if rollouts else listening_hooks(family, cv)
    if is_large_on_cpu(model, ranks) and config.memory_gib is None:
        hooks.append(KeepHeapIfRoomy())
    kind = DryRun if options.dry_run else Executor
    executor = kind(model, *build_phases(model, conf, run_steps), config, frontend=rollouts, hooks=hooks)
    if rollouts:
        rollouts.executor = executor
    executor.resume(start=start.point)
    if start.continues and ranks.rank == 0:
        _log_changes(start.stored, config.metadata)
    log.info("Training on %d x %s. Batches per step: %d.", ranks.world_size, ranks.device.type, step_size)
    cv_parts = {name: PartLoader(data, part, ranks, limits) for name, part in parts.items()}
    return Run(executor, family, loaders, cv_parts, reading_seconds)


def _settings(options: TrainOptions, resolved: ResolvedRecipe, recipe: Recipe) -> dict[str, Any]:
    """Return the arguments of `ExecutorConfig` that the recipe and the flags give."""
    return {
        **recipe.train_conf.model_dump(include=set(LoopSettings.model_fields)),
        **asdict(resolved.start),
        "tensorboard_dir": options.tensorboard_dir,
        "device": options.device,
        "dist_backend": options.dist_backend,
        "profile_steps": options.profile_steps,
        "yaml_for_epochs_only": recipe.family.yaml_for_epochs_only,
    }


def _find_start(
    options: TrainOptions, resolved: ResolvedRecipe, ranks: Ranks, scratch: Path | None
) -> tuple[_Start, Recipe]:
    config = ExecutorConfig(**_settings(options, resolved, resolved.recipe))
    if scratch is None:
        claim_model_dir(config, ranks)
    point = ranks.on_rank_zero(lambda: find_start(config))
    if point.kind == "init":
        point = replace(point, path=ranks.on_rank_zero(lambda: weights_file(point.path)))
    start = _Start.at(point)
    keep_apart(options.overfit, config.model_dir if scratch is None else None, point, start.stored)
    recipe = start.recipe(resolved)
    start.settings = _settings(options, resolved, recipe)
    if scratch is not None:
        start.point, changes = scratch_options(point, start.state, start.stored, options.debug_steps, scratch)
        start.settings |= changes
    return start, recipe


def _data_of(
    options: TrainOptions, family: Family, start: _Start, ranks: Ranks
) -> tuple[Data, Rollouts | None]:
    """Return what makes the batches, and for GRPO what completes them."""
    if not family.recipe.train_conf.grpo:
        if options.prompts:
            raise UsageError("--prompts lends its voices to GRPO. Add --grpo, or leave it out.")
        return family.data, None
    if not family.can_sample:
        raise UsageError(
            "GRPO is for a model that samples speech tokens and can speak, which may need its published "
            "folder as --pretrained. Leave --grpo out, or see docs/grpo.md."
        )
    if added_tags(family, start.stored):
        raise UsageError(
            "GRPO cannot teach a tag. Fine-tune with model.new_tokens first, and leave it out here."
        )
    data = GrpoData(family, options.prompts, options.train_data)
    if start.point.kind == "fresh":  # Else the weights keep the symbols and the voices that they have.
        family.data.learn(data.corpus)
    rollouts = Rollouts(data)
    if not start.continues:
        rollouts.rewards.check_recognizer(data.corpus, ranks)
    return data, rollouts


def _read_data(
    options: TrainOptions, family: Family, data: Data, start: _Start, ranks: Ranks
) -> tuple[object, object, Info]:
    """Return the training data, the CV data or None, and the run's identity."""
    identity = {
        "model": _model_identity(family.recipe),
        **family.identity(),
        **initial_weights.identity(family),
    }
    before, source = start.stored["identity"] if start.continues else {}, start.point.path
    refuse_changed_identity(before and {"grpo": False, **before}, identity, source)  # Ahead of any slow work.
    if start.point.kind == "init":
        refuse_other_inputs(start.stored, family, source)
    mixing.check_count(data, options.train_data)
    log.info("Reading %s.", ", ".join(map(str, options.train_data)))
    began = mixing.unweighted(before.get("train_data"))
    train = data.read(options.train_data, train=True, resuming=began)
    whole = None
    if options.overfit is not None:
        whole, train = train, (cv := data.subset(train, options.overfit))
        identity[OVERFIT] = options.overfit
    elif options.cv_data:
        cv = data.read(options.cv_data, train=False, resuming=before.get("cv_data"))
        train = without_cv(data, train, cv, before)
    else:
        train, cv = data.hold_out(train)
    both = {key: each for key, each in (("train_data", train), ("cv_data", cv)) if each is not None}
    for key, each in both.items():
        identity[key] = data.identity(each)
        if ranks.rank == 0:
            data.report(each, key.removesuffix("_data"), start.settings["model_dir"])
    identity["train_data"] = identity["train_data"] | mixing.weights_identity(data, train)
    require_same(ranks, identity)
    if before and (reread := migrations.reread_corpora(start.stored, identity)):
        log.warning(
            "An earlier release began this run, and may have read its %s in another way. If you have given "
            "or edited other data by mistake, stop the run now.",
            " and ".join(reread),
        )
        start.settings["allow_changed"] = [*start.settings["allow_changed"], *reread]
    compare_data(family, both, before, identity, source, start.settings["allow_changed"])
    if not start.continues:
        if (corpus := data.corpus_of(train if whole is None else whole)) is not None:
            refuse_unused(added_tags(family, start.stored), corpus)
        data.learn(train if whole is None else whole)  # So --overfit tries the real run's model.
    if start.point.kind in ("init", "checkpoint") and "recipe" not in start.stored:
        refuse_relearning(family, source)
    if isinstance(data, GrpoData):
        data.check_speakable(train)
    return train, cv, identity


def _store_prompts(family: Family, start: _Start, ranks: Ranks) -> None:
    """Have rank 0 put the stored prompts into the run's folder, and give them to all ranks."""
    prompts, folder = family.data.prompts, start.settings["model_dir"]

    def write() -> tuple[Mapping[str, Entry], dict[str, bytes]]:
        if start.point.kind != "fresh":  # A training state lies two folders below its run.
            prompts.find_in(start.point.path.parents[1] if start.state else start.point.path.parent)
        prompts.write_into(folder)
        return prompts.for_other_ranks(with_audio=family.stores_prompts)

    if prompts.entries:
        prompts.adopt(*ranks.on_rank_zero(write))


def _loaders(data: Data[D], train: D, cv: D | None, ranks: Ranks) -> _Loaders:
    loader = partial(data.loader, rank=ranks.rank, world_size=ranks.world_size)
    loaders = _Loaders(loader(train, train=True), None if cv is None else loader(cv, train=False), None)
    if not data.recipe.train_conf.estimate_train_loss:
        return loaders
    if loaders.cv is None:
        raise UsageError("train_conf.estimate_train_loss scores beside the CV. Give --cv_data.")
    count = loaders.cv.total_batches or ESTIMATE_BATCHES
    return loaders._replace(train_sample=_TrainingSample(loader(train, train=True), count, ranks))


def _speech_evaluator(
    family: Family, cv: Any, parts: dict[str, Any], resolved: ResolvedRecipe, start: _Start, ranks: Ranks
) -> tuple[SpeechEvaluator | None, dict[str, Any]]:
    """Return the hook that validates by speech, if the run needs one, and changes to its `train_conf`.

    Where a metric on speech is only the default of a new run and cannot be had, the run goes by its loss. So
    does any run whose recogniser fails on the real recordings.
    """
    conf, changes = family.recipe.train_conf, dict[str, Any]()
    if cv is None and not resolved.sets("train_conf", "early_stop_patience"):
        changes["early_stop_patience"] = None
    if conf.grpo:  # Its own CV speaks, and gives the rewards.
        if cv is None:
            log.warning("No texts are held out, so nothing shows if this run goes wrong. Give --cv_data.")
        return None, changes
    if base_metric(conf.monitor) not in SPEECH_METRICS:
        return None, {}
    if conf.monitor.rpartition("/")[0] not in ("", *parts):
        return None, {}  # The executor refuses it, unless the model has a metric of that name.
    chosen = start.continues or resolved.sets("train_conf", "monitor")
    try:
        if family.speaks:
            evaluator = SpeechEvaluator(family, cv, parts, ranks)
            if not (start.continues and start.stored["recipe"]["train_conf"]["monitor"] == conf.monitor):
                evaluator.check_recognizer()
            return evaluator, {}
        if chosen and cv is not None:
            return None, {}  # The model may have a metric of that name. The executor refuses it if not.
        raise CannotEvaluate(f"The model {family.settings.name} does not speak, or there is no CV data.")
    except CannotEvaluate as error:
        if chosen and not isinstance(error, UnfitRecognizer):
            raise UsageError(f"{error}\nOr set train_conf.monitor=loss instead of {conf.monitor}.") from None
        log.warning("This run chooses its best file by the loss, and not by %s. %s", conf.monitor, error)
    return None, changes | {"monitor": "loss", "monitor_mode": "min"}


def _started_from(start: _Start, ranks: Ranks) -> dict[str, object]:
    """Return the metadata by which `score` finds the row to beat."""
    if start.point.kind != "init":
        return {key: start.stored[key] for key in start.stored.keys() & {STARTED_FROM}}
    path = start.point.path
    return {STARTED_FROM: {"path": str(path.absolute()), "hash": ranks.on_rank_zero(lambda: file_hash(path))}}


def _own_hook(name: str, args: dict[str, object]) -> Hook:
    hook = plugins.create(name, args=args)
    if not isinstance(hook, Hook):
        raise RecipeError(f"{name} is listed under hooks, but does not derive from lockstep.Hook.")
    return hook


def _model_identity(recipe: Recipe) -> dict[str, object]:
    model = recipe.model.model_dump(mode="json")
    model = {key: value for key, value in model.items() if affects_result(("model", key), {"model": model})}
    model["name"] = plugins.class_name(model["name"]) if plugins.names_code(model["name"]) else model["name"]
    return model | {"embedding": recipe.speaker_encoder.model_dump(exclude={"weights"})}


def _epoch_hours(recipe: Recipe, loader: DataLoader, identity: Info) -> float:
    """Return the hours of speech in an epoch, which are 0 for any other data."""
    hours = identity["train_data"].get("hours", 0)
    mix = loader.mix if hours and recipe.data.is_weighted else None
    return float(mix.amounts @ mix.example_weights) / 3600 if mix else hours


def _run_steps(recipe: Recipe, loader: DataLoader, step_size: int) -> int | None:
    """Return where a cosine schedule ends. It goes by the first epochs, so a resumed run finds the same."""
    conf = recipe.train_conf.with_step_size(step_size)
    totals = [loader.total_batches]
    if recipe.data.is_weighted:  # Epochs differ by a batch or two, which adds up where they are short.
        while len(totals) < (conf.max_epoch or 0) and sum(filter(None, totals)) < _BATCHES_COUNTED:
            loader.set_epoch(len(totals))
            totals.append(loader.total_batches)
        loader.set_epoch(0)
    steps = sum(conf.epoch_steps(total, 1) or 0 for total in totals)
    ends = [conf.max_steps, steps * (conf.max_epoch or 0) // len(totals)]
    return min((end for end in ends if end), default=None)


def _log_changes(stored: Info, metadata: Info) -> None:
    """The executor has named the changes to its own settings and to the optimizer's."""
    named = tuple(f"train_conf.{key}:" for key in LoopSettings.model_fields) + ("train_conf.optim_conf.",)
    changes = [
        line for line in differences(stored["recipe"], metadata["recipe"]) if not line.startswith(named)
    ]
    conf = metadata["recipe"]["train_conf"]
    if conf["scheduler"] == "cosine" and conf["scheduler_conf"]["total_steps"] is None:
        changes += differences(stored["run_steps"], metadata["run_steps"], ".the end of the cosine schedule")
    for change in changes:
        log.warning("Applying a changed setting. %s", change)


class _TrainingSample:
    """This is the first `count` batches of the first epoch: a fixed, random sample of the training data."""

    def __init__(self, loader: DataLoader, count: int, ranks: Ranks) -> None:
        self._loader, self._count, self._ranks = loader, count, ranks

    def share(self, count: int | None) -> Iterable[int]:
        return indices_of(self._loader, min(self._count, count or self._count), self._ranks)

    def __iter__(self) -> Iterator[object]:
        return iter(self._loader)

    def close(self) -> None:
        self._loader.close()
