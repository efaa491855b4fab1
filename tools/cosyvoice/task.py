"""A part of CosyVoice as a task: its model, its data and its loader."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep.frontend import Corpus, MelConfig
from lockstep.models.lm.preference import TokenScoring

from ..errors import UsageError
from ..training.recipe import Recipe
from ..training.task import Task
from . import parts
from .config import CosyVoiceConfig
from .loader import CosyVoiceLoader
from .rows import Needs, Rows
from .stages import Pipeline

log = logging.getLogger("lockstep.tools")

#: The index drops rows with more characters than frames. With frames this short it leaves that to the YAML.
_INDEX_FRAMES = MelConfig(hop_length=24)


class CosyVoiceTask(Task):
    loads_leniently = True
    memory_advice = (
        "Lower data.max_frames, which is the YAML's max_frames_in_batch, and raise train_conf.accum_grad to "
        "keep the step's size; or set train_conf.lora.rank=16 or train_conf.parallel=fsdp."
    )

    def __init__(
        self,
        config: CosyVoiceConfig,
        recipe: Recipe,
        device: torch.device,
        learnt: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(recipe, device)
        self.config, self.pipeline = config, Pipeline.of(config)
        self.weight_unit = {"llm": "tokens", "flow": "frames"}.get(config.part, "examples")
        self._spec = parts.spec_of(config.model, config.part, recipe.model.run_all_stages)
        if recipe.train_conf.dpo and recipe.model.kind != "Qwen2LM":
            raise UsageError(
                f"DPO is for the llm of CosyVoice 2, and {config.path} builds a {recipe.model.kind} as its "
                f"{config.part}. Leave --dpo out, or give --model llm and cosyvoice2.yaml."
            )

    def construct(self) -> nn.Module:
        parts.prepare(self.config.model, self.config.part)
        return self.config.model

    def load_start(self, model: nn.Module, path: Path) -> list[str]:
        parts.load_leniently(model, path)
        return []

    def token_scoring(self) -> TokenScoring:
        return parts.TOKEN_SCORING

    def read(self, sources: Sequence[str], *, train: bool, resuming: Any = None) -> Rows:
        recipe = self.recipe
        corpus = Corpus.load(sources, recipe.data, _INDEX_FRAMES, resuming=resuming, train=train)
        pairs = train and recipe.train_conf.dpo is not None
        options = recipe.model.instruct, recipe.model.run_all_stages
        return Rows(corpus, Needs(self.config, self.pipeline, self._spec, *options, pairs, self.device))

    def without(self, train: Rows, cv: Rows) -> Rows:
        corpus = train.corpus.without(cv.corpus)
        return train if corpus is train.corpus else Rows(corpus, train.needs)

    def identity(self, data: Rows) -> dict[str, Any]:
        return data.corpus.extended_identity

    def loader(self, data: Rows, *, train: bool, rank: int = 0, world_size: int = 1) -> CosyVoiceLoader:
        options = {"rank": rank, "world_size": world_size, **self._loader_options()}
        return CosyVoiceLoader(
            data, train=train, feature_cache_gb=self.recipe.loader.feature_cache_gb, **options
        )

    def settings(self) -> dict[str, Any]:
        if "speech_feat" not in self._spec.reads:
            return {}
        mel = getattr(self.pipeline.settings("compute_fbank").get("feat_extractor"), "keywords", {})
        plain = {key: value for key, value in mel.items() if isinstance(value, int | float | str | None)}
        return {"features": {"sample_rate": self.pipeline.sample_rate, **plain}}

    def report(self, data: Rows, name: str, folder: Path | None) -> None:
        log.info("%s: %s", name, data.summary())
        if (data.corpus.skipped or data.dropped) and folder is not None:
            data.write_report(folder / f"skipped_{name}.tsv")
            log.info("The skipped rows are listed in %s.", folder / f"skipped_{name}.tsv")
