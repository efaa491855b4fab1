"""These members of `qwen3_tts` say what the model's inputs are, and lead from a speech corpus to batches."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.conf.loader import RecipeError
from lockstep.frontend.cache import digest
from lockstep.frontend.features import Feature
from lockstep.frontend.loading.batching import Batching
from lockstep.frontend.speaker.voices import pack_voices, unpack_voice
from lockstep.frontend.text.languages import is_language, name_of
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.family_batches import cached
from lockstep.tools.core.rows import Rows
from lockstep.tools.core.tags import add_tags

from ..codec_lm.codes import codes_feature
from ..codec_lm.prompts import Prompts
from ..codec_lm.speaking import CodecFamily
from . import encoders
from . import folder as files
from .batches import LineBatches, as_read
from .layout import Layout
from .network import Network
from .settings import SPEECH_TOKENIZER, Qwen3CodecSection, Qwen3Settings
from .voices import Voices, some_vectors

log = logging.getLogger("lockstep.tools")

_TEXTS = 50_000  # A new tokenizer is learnt from so many.


class Qwen3Preprocessing(CodecFamily[Network]):
    """The state has the `voices`, the `text_rows` that train, and their `fingerprint` in the text table.

    It may have added `tags` and `languages`. For a new model it also has the `tokenizer`, and the speaker
    encoder's `statistics`.
    """

    settings: Qwen3Settings
    weight_unit = "frames"
    #: The row of each language that this run adds.
    new_languages: Mapping[str, int] = {}

    @property
    def source(self) -> Path | None:
        return Path(self.settings.pretrained) if self.settings.pretrained else None

    @property
    def codec_section(self) -> Qwen3CodecSection:
        section = self.recipe.section("codec")
        assert isinstance(section, Qwen3CodecSection)
        return section

    @cached_property
    def codec(self) -> encoders.Qwen3Codec:
        section = self.codec_section
        if self.source and section.weights is None:
            section = section.model_copy(update={"weights": str(self.source / SPEECH_TOKENIZER)})
        return encoders.Qwen3Codec(section, self.device)

    @cached_property
    def tokenizer(self) -> Any:
        if self.source is None:
            return encoders.learnt_tokenizer(self.state["tokenizer"], self.tags)
        tokenizer = encoders.read_tokenizer(self.source)
        added = add_tags(tokenizer, self.tags)
        self.untrained_tags = [tag for tag in self.untrained_tags if tag in added]
        return tokenizer

    def tokenize(self, text: str, language: str) -> list[int] | None:
        if self.source is None and "tokenizer" not in self.state:
            return None
        return self.layout.text_ids(as_read(self.data.vocabulary, text, language))

    @cached_property
    def config(self) -> files.Config:
        """The content of the model's config.json."""
        config = self._source_config()
        talker, added = config["talker_config"], self.state.get("languages", {})
        changes = {"codec_language_id": talker["codec_language_id"] | added}
        if self.tags:
            changes["text_vocab_size"] = max(talker["text_vocab_size"], len(self.tokenizer))
        return config | {"talker_config": talker | changes}

    def _source_config(self) -> files.Config:
        codec, changes = self.codec, self.settings.config
        if not self.source:
            return files.new_config(changes, codec.slots, codec.size, self.tokenizer.get_vocab())
        talker = (config := files.read_config(self.source, changes))["talker_config"]
        needed = talker["num_code_groups"], talker["vocab_size"] - files.CONTROL_ROWS
        if needed != (codec.slots, codec.size):
            raise RecipeError(
                f"{self.source} writes {needed[0]} codebooks of {needed[1]}, and the codec has {codec.slots} "
                f"of {codec.size}. Leave the section `codec` out, and give the folder as --pretrained."
            )
        return config

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.config, self.tokenizer)

    @cached_property
    def text_table(self) -> Tensor:
        """The frozen (V, D) table, which no checkpoint holds. A new model's is seeded."""
        talker = self.config["talker_config"]
        shape = talker["text_vocab_size"], talker["text_hidden_size"]
        if self.source:
            table = files.read_weights(self.source, files.TEXT_TABLE).get(files.TEXT_TABLE)
        else:  # At the usual spread of 0.02, the text would leave its projection far weaker than the codes.
            table = torch.from_numpy(np.random.default_rng(0).standard_normal(shape, np.float32))
        if table is not None and 0 < (lacking := shape[0] - len(table)) <= len(self.tags):
            table = torch.nn.functional.pad(table, (0, 0, 0, lacking))  # The published ones have spare rows.
        if table is None or table.shape != shape:
            raise UsageError(
                f"{self.source} has no text table of {shape}. Check model.config, or copy it again."
            )
        if self.state.get("fingerprint") not in (None, self.fingerprint(table)):
            raise UsageError(
                f"These weights were trained on another text table than {self.source or 'a new model'} has. "
                "Set model.pretrained to the folder that their run started from, as it was then."
            )
        return table

    def fingerprint(self, table: Tensor) -> str:
        return digest(table[self.state.get("text_rows", [])[:64]].tolist())

    @cached_property
    def encoder(self) -> encoders.SpeakerEncoder | None:
        """The speaker encoder. Of the published folders, only those of the type `base` have one."""
        source = self.source
        if (
            source
            and self.config["tts_model_type"] != "base"
            and not (source / files.SPEAKER_ENCODER).is_file()
        ):
            return None
        config = self.config.get("speaker_encoder_config") or {}
        return encoders.SpeakerEncoder(source, config, self.device, self.state.get("statistics", ()))

    @property
    def voices(self) -> Voices:
        vectors = {name: unpack_voice(each) for name, each in self.packed_voices.items()}
        return Voices(vectors, self.config["talker_config"]["hidden_size"])

    @property
    def packed_voices(self) -> dict[str, str]:
        return self.state.get("voices", self._published_voices)

    @cached_property
    def _published_voices(self) -> dict[str, str]:
        return pack_voices(files.read_voices(self.source, self.config)) if self.source else {}

    @property
    def collates(self) -> bool:
        """It does so in `batching`. A run's identity must cover the rows' instructions."""
        return True

    def identity(self) -> dict[str, Any]:
        is_learnt = self.source is None or "tokenizer" in self.state
        words = (
            "learnt"
            if is_learnt
            else digest(sorted(self.tokenizer.backend_tokenizer.get_vocab(False).items()))
        )
        return {"codec": self.codec.identity, "tokenizer": words, "text": super().identity()["text"]}

    def loss_scale(self) -> dict[str, object]:
        return super().loss_scale() | {"speech tokens": self.codec.identity}

    def learn(self, rows: Rows) -> None:
        state, vocabulary, corpus = self.state, self.data.vocabulary, rows.corpus
        labelled = {(row.text, row.language): None for row in rows}
        texts = [as_read(vocabulary, *each) for each in labelled]
        if is_new := self.source is None and "tokenizer" not in state:
            self._learn_encoders(rows, texts)
        self.check_type()

        layout, table, known = self.layout, self.text_table, state.get("text_rows", [])
        ids = {each for text in texts for each in layout.text_ids(text)}
        ids |= {each for text in {row.instruct for row in rows} for each in layout.instruct_ids(text)}
        state["text_rows"] = [*known, *sorted(ids - {*known})]  # A checkpoint's offsets keep their places.
        state["fingerprint"] = self.fingerprint(table)
        state |= {"tags": list(self.tags)} if self.tags else {}

        if is_new or self.config["talker_config"]["codec_language_id"]:
            self._learn_languages({vocabulary.normalizer.named_language(each) for _, each in labelled})
        clips = cached(self, corpus, "voice", self.encoder.feature) if self.encoder else None
        if clips:
            clips.fill(np.flatnonzero(rows.kept))
        if self.settings.tts_model_type != "voice_design":
            state["voices"] = pack_voices(self.voices.with_speakers(rows, clips))

    def _learn_languages(self, labels: set[str]) -> None:
        """Give each language without an id a free row of the talker's table, and its name in English."""
        labels = {label for label in labels - {""} if self.layout.language_id(label) is None}
        names = sorted({name_of(label).lower() for label in labels if is_language(label)})
        self.new_languages = dict(zip(names, files.free_rows(self.config), strict=False))
        if self.new_languages:
            log.info("The model gets a new language id for %s.", ", ".join(self.new_languages))
            self.state["languages"] = self.state.get("languages", {}) | self.new_languages
            del self.config, self.layout
        if others := sorted(label for label in labels if self.layout.language_id(label) is None):
            log.warning("There is no language id for %.200s, so those rows train as Auto.", ", ".join(others))

    def _learn_encoders(self, rows: Rows, texts: list[str]) -> None:
        """Give a new model its tokenizer, and the statistics of its speaker encoder."""
        sample = texts[:: 1 + len(texts) // _TEXTS]
        self.state["tokenizer"] = encoders.learn_tokenizer(sample, self.settings.text_tokens)
        raw = encoders.SpeakerEncoder(None, self.config["speaker_encoder_config"], self.device, ())
        if vectors := some_vectors(
            cached(self, rows.corpus, "voice", raw.feature), np.flatnonzero(rows.kept)
        ):
            self.state["statistics"] = [np.mean(vectors, 0).tolist(), np.std(vectors, 0).tolist()]

    def check_type(self) -> None:
        if self.settings.tts_model_type == "base" and self.encoder is None:
            raise UsageError(
                f"{self.source} has no speaker encoder, so it cannot clone. Start from a Base model, or "
                "leave model.tts_model_type out."
            )

    def features(self, train: bool) -> Mapping[str, Feature]:
        section = self.codec_section
        codes = codes_feature(self.codec, section.variants if train else 1, section.stretch)
        return {"codes": codes} | ({"voice": self.encoder.feature} if self.encoder else {})

    def batching(self, rows: Rows, train: bool) -> Batching:
        corpus, settings, numbers = rows.corpus, self.settings, np.flatnonzero(rows.kept)
        features = {name: cached(self, corpus, name, each) for name, each in self.features(train).items()}
        for each in features.values():
            each.fill(numbers)
        self.leave_device()
        clones = self.encoder and settings.tts_model_type != "voice_design"
        prompts = Prompts(corpus, settings.prompt_share if train and clones and rows.kept.all() else 0)
        batches = LineBatches(
            corpus,
            features,
            prompts,
            self.layout,
            self.data.vocabulary,
            self.voices,
            settings,
            self.codec.size,
            train,
        )
        return Batching(
            collate=batches.collate,
            rows=numbers,
            frames=prompts.frames,
            shards_on_demand=True,
            in_workers=False,
        )

    def leave_device(self) -> None:
        self.codec.release()
