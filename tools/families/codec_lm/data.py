"""These are the members of `codec_lm` that lead from a speech corpus to token sequences."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.features import Feature
from lockstep.frontend.loading.batching import Batching
from lockstep.frontend.loading.speech import rows_with
from lockstep.models.lm.codec_lm import CodecLM
from lockstep.tools.core.data import State
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.family_batches import cached
from lockstep.tools.core.rows import Rows

from . import backbone
from .batches import TokenBatches
from .codes import codes_feature
from .layouts import Layout
from .prompts import Prompts
from .settings import CodecLmSettings, TrainingCodecSection
from .speaking import CodecFamily

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_TEXTS = 50_000  # A new tokenizer is learnt from so many.


class CodecLmPreprocessing(CodecFamily[CodecLM]):
    """The data state's `backbone` has the pretrained `config` or the new `tokenizer`, and the flag `prompts`.

    The vocabulary only says how a text is normalised. The tokenizer makes the ids.
    """

    settings: CodecLmSettings
    weight_unit = "tokens"

    @property
    def backbone(self) -> State:
        """What a run has stored of the language model, or else what the published one says."""
        if "backbone" in self.data.state or self.settings.pretrained is None:
            return self.data.state["backbone"]
        return {"config": backbone.published_config(self.settings.pretrained), "prompts": False}

    @cached_property
    def layout(self) -> Layout:
        settings, shape = self.settings, (self.codec.slots, self.codec.size)
        if settings.pretrained:
            return backbone.published_layout(settings.pretrained, settings.layout, *shape, self.tags)
        return backbone.learnt_layout(self.backbone["tokenizer"], settings.layout, *shape, self.tags)

    @cached_property
    def _identity_of_tokenizer(self) -> str:
        """It stays the same when tags are added."""
        return self.layout.identity(without=[*self.state.get("tags", ()), *self.layout.added_tags])

    def tokenize(self, text: str, language: str) -> list[int] | None:
        if self.settings.pretrained is None and "backbone" not in self.data.state:
            return None
        text = self.data.vocabulary.normalized(text, language)
        return self.layout.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    @cached_property
    def config(self) -> "PreTrainedConfig":
        return backbone.configuration(self.settings, self.backbone.get("config", {}), self.layout)

    @cached_property
    def context(self) -> float:
        return backbone.context_of(self.config)

    def identity(self) -> dict[str, Any]:
        return {
            "codec": self.codec.identity,
            "layout": self.settings.layout,
            "tokenizer": self._identity_of_tokenizer if self.settings.pretrained else "learnt",
            "text": super().identity()["text"],
        }

    def loss_scale(self) -> dict[str, object]:
        return super().loss_scale() | {"speech tokens": self.codec.identity}

    def learn(self, rows: Rows) -> None:
        corpus, state, settings = rows.corpus, self.data.state, self.settings
        if "backbone" not in state and settings.pretrained:
            state["backbone"] = {"config": backbone.published_config(settings.pretrained)}
        elif "backbone" not in state:
            sample = np.random.default_rng(0).permutation(len(corpus))[:_TEXTS]
            texts = corpus.table["normalized" if "normalized" in corpus.table.column_names else "text"].take(
                sample
            )
            state["backbone"] = {
                "tokenizer": backbone.learn_tokenizer(texts.to_pylist(), settings.text_tokens)
            }
        if self.tags:
            self.state["tags"] = list(dict.fromkeys([*self.state.get("tags", ()), *self.layout.added_tags]))
        prompts = not self.recipe.train_conf.dpo and bool(Prompts(corpus, settings.prompt_share).given.any())
        state["backbone"] = state["backbone"] | {
            "prompts": prompts or state["backbone"].get("prompts", False)
        }

    def check_data(self, rows: Rows, train: bool) -> None:
        self.data.learn(rows)
        self._check_length(rows.corpus)
        if self.recipe.train_conf.dpo and train:
            self._paired_rows(rows.corpus)

    def features(self, train: bool) -> Mapping[str, Feature]:
        section = self.recipe.section("codec")
        assert isinstance(section, TrainingCodecSection)
        return {
            "codes": codes_feature(
                self.codec, section.variants if self._varies(train) else 1, section.stretch
            )
        }

    def batching(self, rows: Rows, train: bool) -> Batching:
        corpus, settings, varies = rows.corpus, self.settings, self._varies(train)
        self._check_length(corpus)
        codes = cached(self, corpus, "codes", self.features(train)["codes"])
        prompts = Prompts(corpus, settings.prompt_share if varies else 0)
        noise = settings.code_noise if varies else 0
        batches = TokenBatches(corpus, codes, prompts, self.layout, self.data.vocabulary, self.context, noise)
        if not (train and self.recipe.train_conf.dpo):
            codes.fill(np.arange(len(corpus)))
            return Batching(
                collate=batches.collate, frames=prompts.frames, shards_on_demand=True, in_workers=False
            )
        paired, columns = self._paired_rows(corpus), ["speech_token", "reject_speech_token"]
        codes.fill(paired[~corpus.has("speech_token")[paired]])
        return Batching(
            collate=batches.collate_pairs,
            rows=paired,
            frames=prompts.frames,
            columns=columns,
            in_workers=False,
        )

    def _varies(self, train: bool) -> bool:
        """CV and DPO take clips as they are."""
        return train and not self.recipe.train_conf.dpo

    def _paired_rows(self, corpus: Corpus) -> np.ndarray:
        corpus.check_speech_tokens(self.codec.size, "the size of the codec's codebooks")
        return rows_with(corpus, ["reject_speech_token"], "Add the codes that `lockstep generate` prints.")

    def _check_length(self, corpus: Corpus) -> None:
        rate, longest = self.codec.frame_rate * self.codec.slots, float(corpus.column("seconds").max())
        if longest * rate >= self.context:
            raise UsageError(
                f"The model takes {self.context} tokens, and a clip of {longest:.1f} s in "
                f"{', '.join(corpus.sources)} has {longest * rate:.0f} codes alone. Lower codec.codebooks, "
                f"or set data.max_seconds={0.8 * self.context / rate:.3g}."
            )
