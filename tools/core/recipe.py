"""This module says what a recipe may hold. Each section's schema belongs to the package that uses it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Protocol

import torch
from pydantic import (
    Field,
    FieldSerializationInfo,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    create_model,
    field_serializer,
    field_validator,
    model_validator,
)

from lockstep import migrations
from lockstep.conf.loader import Key, Settings, leaves, nested, parse_overrides, read_recipe
from lockstep.conf.validation import Section, validate
from lockstep.executor.config import LoopSettings
from lockstep.executor.optim.build import OptimSettings
from lockstep.frontend.corpus.config import DataConfig
from lockstep.frontend.mel import MelConfig
from lockstep.frontend.speaker.encoder import SpeakerEncoderConfig
from lockstep.frontend.text.vocabulary import TextConfig
from lockstep.frontend.workers import cores_per_rank, default_workers
from lockstep.models.lm.preference import DpoConfig

from . import registry
from .grpo import GrpoSection
from .metrics import SPEECH_METRICS, base_metric
from .plugins import code_names, names_code
from .settings import ListeningSection, SynthesisSection
from .tags import NewTokens

if TYPE_CHECKING:
    from .family import Family

DATASETS = ("crops", "speech", "speech_tokens", "text")


class NamedSettings(Protocol):
    """This is what shared code knows of a recipe's `model` section. The rest is its family's business."""

    @property
    def name(self) -> str: ...

    def model_dump(self, *, mode: Literal["json", "python"] = "python") -> dict[str, Any]: ...


class ModelSettings(Section):
    """A family's `Settings` may derive from this class, so that mypy can check `self.settings`."""

    name: str


class Plugin(Section):
    """This names a class, as `path/file.py:Class`, `package.module:Class` or `package.module.Class`."""

    name: str
    args: dict[str, object] = {}


class DatasetSection(Section):
    """This names the kind of data. Speech is configured under `data`, `mel` and `speaker_encoder`."""

    name: str | None = None
    args: dict[str, object] = {}
    batch_size: PositiveInt = 16
    #: For text: tokens in a row (by default the model's context), and the tail that serves as CV data.
    block_size: PositiveInt | None = None
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    #: For a vocoder: the frames that a batch takes of each clip.
    crop_frames: Annotated[int, Field(ge=8)] = 32
    #: For token files.
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] = "uint16"
    vocab_size: PositiveInt | None = None
    #: For an iterable class: whether each rank gets a share of its own from it. By default that is tried out.
    splits_by_rank: bool | None = None

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str | None) -> str | None:
        if name is not None and name not in DATASETS and not names_code(name):
            raise ValueError(f"{name!r} is none of {', '.join(DATASETS)} or file.py:Class")
        return name


class LoaderSection(Section):
    #: By default from the cores for a speech corpus, and 0 for other data.
    num_workers: NonNegativeInt | None = None
    prefetch: PositiveInt = 2
    pin_memory: bool = True
    #: The most frames, with padding, in one forward and backward. By default as many as fit into a GPU.
    frames_per_pass: PositiveInt | None = None
    #: The size of the feature cache, over all corpora. 0 turns it off.
    feature_cache_gb: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 32.0
    #: Compute mels in batches on the training device, uncached. By default on a GPU, if they do not fit.
    mel_on_device: bool | None = None


class PhaseSection(OptimSettings):
    """What a phase leaves out comes from `train_conf`."""

    parameters: Annotated[list[str], Field(min_length=1)]
    grad_clip: Annotated[float, Field(ge=0)] | None = None


class LoraSection(Section):
    rank: PositiveInt = 16
    #: An adapter's output is scaled by alpha / rank. By default twice the rank.
    alpha: PositiveFloat | None = None
    #: Names of layers, their endings or the parts that hold them. By default the blocks' linear layers.
    targets: list[str] = []


class TrainConf(LoopSettings, OptimSettings):
    #: In the order in which a step takes them.
    phases: dict[str, PhaseSection] = {}
    allow_changed: list[Literal["train_data", "cv_data", "hooks"]] = []  # type: ignore[assignment]
    parallel: Literal["ddp", "fsdp"] = "ddp"
    #: What FSDP gathers the parameters of blocks in.
    fsdp_gather: Literal["fp32", "bf16"] = "fp32"
    compile: bool = False
    threads: PositiveInt | None = None
    freeze: list[str] = []
    #: With --init_from, `optim_conf.lr` is this share of the source run's, unless the user sets it.
    source_lr_share: PositiveFloat | None = None
    lora: LoraSection | None = None
    dpo: DpoConfig | None = None
    grpo: GrpoSection | None = None
    #: Score as many training batches as there are CV batches, beside each CV.
    estimate_train_loss: bool = False

    @model_validator(mode="before")
    @classmethod
    def _gathering_needs_autocast(cls, values: object) -> object:
        if isinstance(values, dict) and values.get("fsdp_gather") == "bf16":
            return {"cv_autocast": True, **values}
        return values

    @model_validator(mode="before")
    @classmethod
    def _a_measure_knows_its_direction(cls, values: Any) -> Any:
        mode = (
            SPEECH_METRICS.get(base_metric(str(values.get("monitor")))) if isinstance(values, dict) else None
        )
        return {"monitor_mode": mode, **values} if mode else values

    @model_validator(mode="after")
    def _check_together(self) -> "TrainConf":
        if self.fsdp_gather == "bf16" and not (self.precision == "bf16" and self.cv_autocast):
            raise ValueError("fsdp_gather: bf16 needs precision: bf16, and cv_autocast: true")
        if self.grpo and (self.dpo or self.phases or self.loss_weight != "auto"):
            raise ValueError("grpo cannot go with dpo, phases or a loss_weight; leave those out")
        if self.max_epoch is None and self.max_steps is None:
            raise ValueError("the run has no end; set max_epoch or max_steps")
        for settings in map(self.optim_settings, self.phases) if self.phases else [self]:
            if settings.scheduler != "constantlr" and settings.scheduler_conf.min_lr > settings.optim_conf.lr:
                raise ValueError("scheduler_conf.min_lr is above optim_conf.lr; lower it")
        return self

    @field_serializer("phases", "optim_conf")
    def _leave_out_what_is_inherited(self, value: Any, info: FieldSerializationInfo) -> object:
        """Written out, a default would win over `train_conf` in a phase, or over a class's own default."""
        options: dict[str, Any] = {"mode": info.mode, "exclude_unset": True}
        if info.field_name == "phases":
            return {name: phase.model_dump(**options) for name, phase in value.items()}
        by_path = any(names_code(each.optim) for each in (self, *self.phases.values()))
        return value.model_dump(**options | {"exclude_unset": by_path or info.exclude_unset})

    @property
    def cv_turn(self) -> str:
        """The phase whose losses CV reports."""
        return next(reversed(self.phases), "")

    def optim_settings(self, phase: str) -> OptimSettings:
        keys = set(OptimSettings.model_fields)
        shared = self.model_dump(include=keys - {"param_groups"}, exclude_unset=True)
        own = self.phases[phase].model_dump(include=keys, exclude_unset=True)
        confs = {key: shared.get(key, {}) | own.get(key, {}) for key in ("optim_conf", "scheduler_conf")}
        return OptimSettings(**shared | own | confs)


class Recipe(Section):
    """`schema_for` gives the class that knows a family and the keys of its `model` section."""

    family: ClassVar[type["Family"]]
    if TYPE_CHECKING:
        model: NamedSettings
    else:
        model: object
    dataset: DatasetSection = DatasetSection()
    data: DataConfig = DataConfig()
    mel: MelConfig = MelConfig()
    text: TextConfig = TextConfig()
    speaker_encoder: SpeakerEncoderConfig = SpeakerEncoderConfig()
    loader: LoaderSection = LoaderSection()
    synthesis: SynthesisSection = SynthesisSection()
    listening: ListeningSection = ListeningSection()
    hooks: list[Plugin] = []
    train_conf: TrainConf

    @field_validator("hooks", mode="before")
    @classmethod
    def _allow_bare_names(cls, hooks: object) -> object:
        return [{"name": h} if isinstance(h, str) else h for h in hooks] if isinstance(hooks, list) else hooks

    @model_validator(mode="before")
    @classmethod
    def _take_running_text_as_written(cls, values: Any) -> Any:
        dataset, text = (values.get(key, {}) for key in ("dataset", "text"))
        if (
            not (isinstance(dataset, dict) and isinstance(text, dict))
            or (dataset.get("name") or cls.family.dataset) != "text"
        ):
            return values
        if text.get("normalize"):
            raise ValueError("text.normalize is for speech; a language model takes its text as it is written")
        return values | {"text": text | {"normalize": False}}

    @model_validator(mode="after")
    def _check_dataset(self) -> "Recipe":
        needed = self.dataset_name if names_code(self.model.name) else self.family.dataset
        if self.dataset_name != needed and not names_code(self.dataset_name):
            raise ValueError(f"the model {self.model.name} needs dataset.name: {needed}")
        if self.new_tokens and self.dataset_name not in ("speech", "speech_tokens"):
            raise ValueError("model.new_tokens is for the texts of a speech corpus; leave it out")
        if self.dataset.holdout and self.dataset_name != "text":
            raise ValueError("dataset.holdout is for text; give other data a --cv_data")
        return self

    def num_workers(self, device: torch.device) -> int:
        """A user's dataset need not survive a fork, and cutting up text is no work."""
        if self.loader.num_workers is not None:
            return self.loader.num_workers
        return 0 if self.dataset_name == "text" or names_code(self.dataset_name) else default_workers(device)

    def share_threads(self, device: torch.device) -> None:
        """torchrun gives each rank one thread, which leaves most of a large machine idle."""
        threads = self.train_conf.threads
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if threads is None and local_ranks > 1 and os.environ.get("OMP_NUM_THREADS") == "1":
            threads = max(1, cores_per_rank() - self.num_workers(device))
            threads = min(threads, 4) if device.type == "cuda" else threads
        # Even the same number changes how MKL splits its work, and measuring speech sets it in mid-run.
        torch.set_num_threads(threads or torch.get_num_threads())

    def section(self, name: str) -> object:
        """Return one of the family's own `sections`."""
        return dict(self)[name]

    @property
    def new_tokens(self) -> list[str]:
        return self.model.new_tokens if isinstance(self.model, NewTokens) else []

    @property
    def dataset_name(self) -> str:
        return self.dataset.name or self.family.dataset


def schema_for(family: type["Family"]) -> type[Recipe]:
    """Return the class of a family's recipes. The family keeps it, so that both are freed together."""
    if "schema" not in vars(family):
        settings: Any = family.Settings
        if "name" not in settings.model_fields:  # They get the name, and refuse unknown keys.
            settings = create_model(settings.__name__, __base__=(settings, Section), name=(str, ...))
        sections: dict[str, Any] = {"model": (settings, ...), **family.sections}
        family.schema = create_model("Recipe", __base__=Recipe, **sections)
        family.schema.family = family
    return family.schema


def checked(settings: Settings) -> Recipe:
    """This imports the code that `model.name` names, so that name must come from the user."""
    model = settings.values.get("model")
    if isinstance(model, dict) and "name" not in model:
        model = {"name": registry.DEFAULT, **model}
        settings = replace(settings, values=settings.values | {"model": model})
    name = model["name"] if isinstance(model, dict) else registry.DEFAULT
    family = registry.family_named(name, settings.place_of(("model", "name")))
    defaults = {tuple(key.split(".")): value for key, value in family.recipe_defaults.items()}
    beneath = Settings(nested(defaults), dict.fromkeys(defaults, f"{family.__name__}.recipe_defaults"))
    return validate(beneath.overlaid(settings), schema_for(family))


def load_recipe(config: str | Path, overrides: Sequence[str] = (), base: Settings | None = None) -> Recipe:
    """Return the recipe of a file or a bundled name, over `base` and under `section.key=value` overrides."""
    return checked(layered(config, overrides, base))


def layered(config: str | Path | None, overrides: Sequence[str], base: Settings | None) -> Settings:
    files, given = Settings() if config is None else read_recipe(config), parse_overrides(overrides)
    keys = [*files.own, *leaves(given.values)]
    if config and (instead := migrations.bundled_recipe(files.bundled, keys, base.values if base else {})):
        files = read_recipe(config, instead)
    _anchor_code_paths(files)  # Or the same class would seem to be another than that of `base`.
    settings = (base or Settings()).overlaid(files).overlaid(given)
    migrated = migrations.recipe(settings.values, base.values if base else {})
    if migrated != settings.values:  # The user has not chosen these values, so a resumed run keeps its own.
        written, settings.values = leaves(settings.values), migrated
        settings.own = {
            key: value for key, value in settings.own.items() if leaves(migrated).get(key) == written.get(key)
        }
    _anchor_code_paths(settings)
    return settings


def _anchor_code_paths(settings: Settings) -> None:
    """A relative `file.py` is looked for beside the recipe that names it, then in the working directory."""

    def anchored(entry: object, key: Key) -> object:
        if isinstance(entry, dict) and "name" in entry:
            return entry | {"name": anchored(entry["name"], (*key, "name"))}
        file, _, attribute = str(entry).rpartition(":")
        if file.endswith(".py") and key in settings.folders and (settings.folders[key] / file).is_file():
            return f"{(settings.folders[key] / file).resolve()}:{attribute}"
        return entry

    def within(entry: object, key: Key) -> object:
        """Anchor the optimizers, schedules and rewards, at any depth of `train_conf`."""
        if isinstance(entry, dict) and key[-1] == "rewards":
            return {anchored(name, (*key, name)): weight for name, weight in entry.items()}
        if isinstance(entry, dict) and key[-1] != "args":
            return {name: within(value, (*key, name)) for name, value in entry.items()}
        if isinstance(entry, list):
            return [within(value, (*key, str(number))) for number, value in enumerate(entry)]
        return anchored(entry, key) if key[-1] in ("optim", "scheduler") else entry

    values = settings.values
    if "train_conf" in values:
        values["train_conf"] = within(values["train_conf"], ("train_conf",))
    values |= {section: anchored(values[section], (section,)) for section in code_names(values)}
    if isinstance(values.get("hooks"), list):
        values["hooks"] = [anchored(hook, ("hooks", str(n))) for n, hook in enumerate(values["hooks"])]
