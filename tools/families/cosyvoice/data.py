"""These are the members of CosyVoice's family that lead from a corpus to the batches of one of its parts."""

import sys
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lockstep.frontend.cache import file_hash
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.corpus.formats.shards import ALL_COLUMNS
from lockstep.frontend.corpus.unnamed_languages import count_unnamed_languages, is_not_english
from lockstep.frontend.errors import DataError
from lockstep.frontend.loading.batching import Batching
from lockstep.frontend.text.normalization import TextNormalizer
from lockstep.tools.core.data import State
from lockstep.tools.core.recipe import Recipe
from lockstep.tools.core.rows import Rows
from lockstep.tools.core.tags import tags_of

from . import parts, voices
from .collate import Collator
from .config import CosyVoiceConfig
from .descriptions import described
from .extraction import find_onnx
from .rows import Needs, PartRows
from .speaking import Speaking
from .stages import Pipeline
from .tags import added_tokens, with_tags
from .texts import UNDETERMINED, TextRules


class PartPreprocessing(Speaking):
    """Lockstep plans the batches, and the YAML's stages make them."""

    own_frontend = True
    memory_advice = (
        "Lower data.max_frames, which is the YAML's max_frames_in_batch, and raise "
        "train_conf.batches_per_step to keep the step's size; or set train_conf.lora.rank=16 or "
        "train_conf.parallel=fsdp."
    )
    config: CosyVoiceConfig

    def __init__(self, recipe: Recipe, device: torch.device, state: State) -> None:
        self.weight_unit = {"llm": "tokens", "flow": "frames"}.get(self.config.part)
        super().__init__(recipe, device, state)
        #: The llm's added tags, in the order of their ids, and those that its weights lack.
        self.tags, self.untrained_tags = tags_of(recipe, state) if self.config.part == "llm" else ((), [])
        #: Tags move no id, so a run's identity goes by the tokenizer without them.
        self._plain_config = self.config
        if self.tags:
            yaml = with_tags(self.config.yaml, self.tags)
            self.config = replace(self.config, yaml=yaml, values=yaml.run(), _model_is_taken=False)
        config, settings = self.config, self.settings
        self.pipeline = Pipeline.of(config, settings.use_spk_embedding)
        self._spec = parts.spec_of(config.model, config.part, settings.run_all_stages)
        self._text_rules = TextRules(recipe.text.normalizer, parts.version_of(settings.kind))
        self._language_is_settled = config.part != "llm"
        self._table_size = parts.text_table_size(config.model) if config.part == "llm" else None

    @property
    def sample_rate(self) -> int:
        return self.pipeline.sample_rate

    @property
    def normalizer(self) -> TextNormalizer:
        return self._text_rules.normalizer

    @property
    def text_table_size(self) -> int | None:
        return self._table_size if self.config.part == "llm" else super().text_table_size

    def indexed(self, corpus: Corpus) -> None:
        """The first corpus, which is that of training, shows whether rows without a label are English."""
        if self._language_is_settled:
            return
        self._language_is_settled, normalizer = True, self.normalizer
        if is_not_english(count_unnamed_languages(corpus.table, normalizer), normalizer, corpus.sources):
            undetermined = normalizer.model_copy(update={"language": UNDETERMINED})
            self._text_rules = replace(self._text_rules, normalizer=undetermined)

    def select(self, corpus: Corpus, *, train: bool, dry: bool = False) -> PartRows:
        needs = Needs(
            config=self.config,
            pipeline=self.pipeline,
            spec=self._spec,
            instruct=self.settings.instruct,
            run_all_stages=self.settings.run_all_stages,
            pairs=train and self.recipe.train_conf.dpo is not None,
            device=self.device,
            rules=self._text_rules,
            text_table_size=self._table_size,
        )
        return PartRows(corpus, needs, extract=not dry)

    def check_data(self, rows: Rows, train: bool) -> None:
        self._own(rows).check()

    def hold_out(self, rows: Rows) -> tuple[Rows, Rows] | None:
        return self._own(rows).split(self.settings.holdout)

    def learn(self, rows: Rows) -> None:
        if self.config.part != "hifigan":
            voices.learn(self._own(rows), self.data)
        if self.tags:
            self.state["tags"] = list(self.tags)

    def tokenize(self, text: str, language: str) -> list[int] | None:
        if (stage := self.pipeline.find("tokenize")) is None:
            return None
        return next(iter(stage([{"text": self._text_rules.spelt(text, language)}], mode="train")))[
            "text_token"
        ]

    def published_tokens(self) -> list[str]:
        return added_tokens(self._plain_config.values.get("get_tokenizer", object)())

    def batching(self, rows: Rows, train: bool) -> Batching:
        own = self._own(rows)
        collator = Collator(own, train, self.recipe.loader.feature_cache_gb)
        return Batching(
            collate=collator.collate,
            compute=collator.compute,
            cache=collator.cache,
            look_up=collator.look_up,
            columns=[
                *["audio_data"] * collator.needs_audio,
                *collator.columns,
                *[ALL_COLUMNS] * collator.raw,
            ],
            in_workers=sys.platform == "linux",  # Workers are threads elsewhere, and would share generators.
            rows=np.flatnonzero(own.kept),
            frames=own.frames,
            packed=self.config.part == "llm",
            text_lengths=np.zeros_like(own.frames) if own.text is None else own.text.lengths,
        )

    def identity(self) -> dict[str, Any]:
        return self._identity

    def loss_scale(self) -> dict[str, object]:
        return super().loss_scale() | {"kind of model": (self.settings.name, self.settings.part)}

    @cached_property
    def _identity(self) -> dict[str, object]:
        pipeline, reads, onnx = self.pipeline, self._spec.reads, {}
        for key, pattern in self._spec.onnx_files.items():
            with suppress(DataError):  # A corpus with tokens and embeddings needs none.
                if key in reads:
                    onnx[key] = file_hash(find_onnx(self.config.pretrained, pattern, ""))
        tokenize = (Pipeline.of(self._plain_config) if self.tags else pipeline).find("tokenize")
        settings = {"text_tokenizer": described(tokenize), "onnx_file_for": onnx}
        if "speech_feat" in reads:
            extractor = described(pipeline.settings("compute_fbank").get("feat_extractor")) or {}
            settings["features"] = {"sample_rate": pipeline.sample_rate, **extractor}
        return settings

    def _own(self, rows: Rows) -> PartRows:
        """Rows that have not come through `select`, such as GRPO's prompts, do so now."""
        return rows if isinstance(rows, PartRows) else self.select(rows.corpus, train=False, dry=True)
