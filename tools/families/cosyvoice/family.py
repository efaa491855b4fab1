"""This family is one part of CosyVoice, built by the YAML that the command line names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from lockstep.executor.seeding import seed_of
from lockstep.frontend.loading.batching import Batch
from lockstep.length_groups import equal_groups, map_groups
from lockstep.models.lm.preference import TokenScoring
from lockstep.models.lm.sampling import Sample
from lockstep.products import fast_products
from lockstep.tools.core.data import OWN_STATE, State
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.family import Family, Stage
from lockstep.tools.core.options import ModelOptions, RunStart
from lockstep.tools.core.recipe import Recipe
from lockstep.tools.core.runs import Info
from lockstep.tools.core.speech import PROMPT_SECONDS, Request, Speech
from lockstep.tools.core.stored_recipe import ResolvedRecipe
from lockstep.tools.core.tags import stored_tags
from lockstep.tools.core.trained import Trained

from . import loading, parts, sampling
from .batched.synthesis import LEAST_SECONDS
from .checkpoints import by_part
from .config import CosyVoiceConfig
from .data import PartPreprocessing
from .engine import Engine
from .export import WholeModel
from .fast.choice import choose_forward, has_fast_forward
from .fast.llm import has_attention_dropout
from .flags import FLAGS
from .folder import Folder
from .recipe import resolved_recipe
from .tags import start_rows
from .voices import Speaker, speakers_in
from .yaml_code import refuse_other_code


class CosyVoice(PartPreprocessing):
    """A part speaks with the other two of the pretrained folder, or with `listening.checkpoints`."""

    flags = FLAGS
    published_files = "cosyvoice*.yaml, llm.pt, flow.pt and hift.pt"
    #: The flow learns the voice. The llm comes last, so that it is chosen by the speech that will be shipped.
    stages = (Stage("flow", {"model": "flow"}, by_speech=False), Stage("llm", {"model": "llm"}))
    finetune_settings = {}
    yaml_for_epochs_only = True
    #: `of` sets this and `config`.
    scoring: bool | None = None

    @classmethod
    def of(cls, config: CosyVoiceConfig, scoring: bool = False) -> type["CosyVoice"]:
        """Return the family of one YAML's part."""
        return type(cls.__name__, (cls,), {"config": config, "scoring": scoring})

    @classmethod
    def owns(cls, folder: Path) -> bool:
        return Folder.at(folder) is not None

    @classmethod
    def refuse_code(cls, folder: Path) -> None:
        refuse_other_code(Folder.whole(folder).yaml)

    @classmethod
    def resolve_recipe(cls, options: ModelOptions, start: RunStart) -> ResolvedRecipe:
        folder, part = loading.folder_of(options), loading.part_to_train(options)
        start = loading.start_of(start, folder, part)
        weights = start.checkpoint or start.init_from
        config = CosyVoiceConfig.load(options, part, folder, weights)
        precision = ["train_conf.precision=bf16"] if options.use_amp else []  # An override of it wins.
        return resolved_recipe(config, [*precision, *options.overrides], cls.of(config), start)

    @classmethod
    def describe(cls, path: Path) -> Info:
        return loading.describe(path)

    @classmethod
    def read_foreign_info(cls, path: Path) -> Info:
        return loading.read_their_info(path)

    @classmethod
    def baseline(cls, options: ModelOptions) -> Path | None:
        if (folder := loading.folder_of(options)) is None:
            return None
        parts = (loading.part_of(path, info, options, folder) for path, info in loading.given_files(options))
        part = options.family_flags.get("model") or (next(parts, None) if options.checkpoints else "llm")
        return folder.file(part) if part else None

    @classmethod
    def open(cls, options: ModelOptions, device: torch.device) -> Trained:
        if (folder := loading.folder_of(options)) is None:
            raise UsageError("To speak, CosyVoice's parts need their model's folder as --pretrained.")
        return WholeModel.of(folder, options, device)

    @classmethod
    def open_file(
        cls,
        options: ModelOptions,
        path: Path,
        info: Info | None,
        device: torch.device,
        previous: Family | None = None,
    ) -> Trained:
        """All checkpoints of a part get the same batches and noise: those of the first one's CV."""
        info, folder = info or cls.describe(path), loading.folder_of(options)
        part = loading.part_of(path, info, options, folder)
        opened = previous._opened if isinstance(previous, CosyVoice) and previous.config.part == part else {}
        if (family := opened.get(tags := stored_tags(info))) is None:
            config = CosyVoiceConfig.load(options, part, folder, next(iter(options.checkpoints), None))
            infos = [*(each for _, each in loading.given_files(options)), info]
            overrides = [*loading.cv_settings(part, infos), *options.overrides]
            kind = cls.of(config, scoring=True)
            recipe = resolved_recipe(config, [*overrides, "model.new_tokens=[]"], kind).recipe
            family = opened[tags] = kind(recipe, device, {OWN_STATE: {"tags": list(tags)}})
            family._opened = opened
        family.stand_for(info, pretrained=bool(folder and path.resolve() == folder.file(part).resolve()))
        return Trained(path, info, family)

    def __init__(self, recipe: Recipe, device: torch.device, state: State) -> None:
        if self.scoring is None:
            raise UsageError(
                "CosyVoice takes no recipe of Lockstep's. Give --pretrained and --model instead."
            )
        super().__init__(recipe, device, state)
        self._folder, self._with_others = Folder.at(self.config.pretrained), True
        #: The data state of the weights that speak. Training adds to it later.
        self._speaking_state: State = self.data.state
        self._engines: dict[bool, Engine] = {}
        #: In scoring, this part's family for each list of tags that a checkpoint has.
        self._opened: dict[tuple[str, ...], CosyVoice] = {}

    def stand_for(self, info: Info, pretrained: bool) -> None:
        """In scoring, speak with the voices of this checkpoint. The pretrained one gets no trained parts."""
        self._speaking_state, self._with_others = info, not pretrained

    @property
    def trained_speakers(self) -> Mapping[str, Speaker]:  # type: ignore[override]
        return speakers_in(self._speaking_state)

    @property
    def engine(self) -> Engine:  # type: ignore[override]
        paths = [Path(each) for each in self.recipe.listening.checkpoints if self._with_others]
        if (key := bool(paths)) not in self._engines:
            assert self._folder is not None
            others = by_part(paths, self._folder)
            self._engines[key] = Engine(self._folder, self.config.yaml, others, self.config.part)
        return self._engines[key]

    def build(self) -> nn.Module:
        if self.speaks:
            _ = self.engine  # A wrong path among the other parts must fail now, and not count as silence.
        return parts.prepared(self.config.new_model(), self.config.part, bool(self.scoring))

    def load(self, model: nn.Module, weights: Mapping[str, Tensor], path: Path, start: bool = False) -> None:
        weights = parts.fitted(weights, model.state_dict())
        (parts.load_leniently if start else super().load)(model, weights, path)
        if start and self.untrained_tags:
            start_rows(
                model, self._plain_config, self.config, self.untrained_tags, self.recipe.train_conf.seed
            )

    def speed_up(self, model: nn.Module, sample: Callable[[], Batch | None]) -> None:
        if self.settings.fast_forward and has_fast_forward(model) and (batch := sample()):
            choose_forward(model, batch)

    def why_whole_batches(self, model: nn.Module) -> str | None:
        if not has_fast_forward(model):
            return f"a row's loss in CosyVoice's {self.settings.kind} depends on its batch"
        if not model.uses_fast_forward:
            return "the checkout's own forward draws its random numbers for a whole batch"
        if self.pipeline.has_own_stages:
            return "the YAML's pipeline has stages of your own"
        if isinstance(model, parts.Llm) and has_attention_dropout(model):
            return "the llm has attention_dropout"
        return None

    def leave_device(self) -> None:
        for engine in self._engines.values():
            engine.leave_device()

    @property
    def speaks(self) -> bool:
        return self._folder is not None

    def resynthesize_many(self, recordings: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.config.part == "hifigan":
            return recordings

        def has_tokens(samples: Tensor) -> bool:
            seconds = len(samples) / self.sample_rate
            return self.config.part == "llm" and LEAST_SECONDS <= seconds < PROMPT_SECONDS

        def run(group: list[Tensor]) -> list[Tensor]:
            through = self.engine.from_tokens if has_tokens(group[0]) else self.engine.from_mels
            return through(group, seed_of(0), self.device)

        return map_groups(run, recordings, equal_groups([has_tokens(each) for each in recordings]))

    @property
    def can_sample(self) -> bool:
        return self.speaks and self.settings.kind in parts.QWEN_LLMS

    def sample(self, model: nn.Module, requests: Sequence[Request], temperature: float) -> list[Sample]:
        seeds = [request.settings.seed for request in requests]
        with fast_products(model):
            return sampling.sample(model, [request.prepared for request in requests], seeds, temperature)

    def log_probabilities(
        self, model: nn.Module, requests: Sequence[Request], samples: Sequence[Sample], temperature: float
    ) -> Sequence[Tensor]:
        return sampling.log_probabilities(model, [each.prepared for each in requests], samples, temperature)

    def decode_many(self, requests: Sequence[Request], samples: Sequence[Sample]) -> list[Speech]:
        rows = [
            replace(self._row(request, self.device), tokens=sample.codes[:, 0].tolist(), ended=sample.ended)
            for request, sample in zip(requests, samples, strict=True)
        ]
        return self._speeches(requests, rows, self.engine.say(rows, self.device))

    def token_scoring(self) -> TokenScoring:
        if self.settings.kind != "Qwen2LM":
            raise UsageError(
                f"DPO is for the llm of CosyVoice 2, and {self.config.path} builds a {self.settings.kind} as "
                f"its {self.config.part}. Leave --dpo out, or give --model llm and cosyvoice2.yaml."
            )
        return parts.TOKEN_SCORING
