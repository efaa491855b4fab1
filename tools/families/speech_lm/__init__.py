"""`speech_lm` turns text and a speaker embedding into the speech tokens that a corpus holds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.text.markup import without_markup
from lockstep.models.config import SpeechLMConfig
from lockstep.models.lm.gpt import Sampler
from lockstep.models.lm.preference import TokenScoring
from lockstep.models.lm.speech_lm import TOKEN_SCORING, SpeechTokenLM
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.family import Family
from lockstep.tools.core.networks import on_meta
from lockstep.tools.core.recipe import ModelSettings
from lockstep.tools.core.rows import Rows
from lockstep.tools.core.speech import Request, Speech
from lockstep.tools.core.tags import NewTokens

from ..codec_lm.codec import Codec
from ..codec_lm.settings import CodecSection
from ..codec_lm.speaking import CodecFamily


class SpeechLmSettings(SpeechLMConfig, NewTokens, ModelSettings):
    """These are the keys of the recipe's `model` section."""


class SpeechLm(CodecFamily[SpeechTokenLM]):
    """This family speaks if the recipe names the `codec` that made its tokens."""

    Settings = SpeechLmSettings
    settings: SpeechLmSettings
    sections = {"codec": (CodecSection | None, None)}
    dataset = "speech_tokens"
    independent_rows = True

    def build(self) -> SpeechTokenLM:
        return on_meta(SpeechTokenLM, self)

    def token_scoring(self) -> TokenScoring:
        return TOKEN_SCORING

    def select(self, corpus: Corpus, *, train: bool, dry: bool = False) -> Corpus:
        if not dry:
            self.check_data(Rows(corpus), train)
        return corpus

    def check_data(self, rows: Rows, train: bool) -> None:
        rows.corpus.check_speech_tokens(self.settings.speech_vocab_size, "model.speech_vocab_size")

    def loss_scale(self) -> dict[str, object]:
        return super().loss_scale() | {"speech tokens": self.settings.speech_vocab_size}

    def generate(
        self,
        model: SpeechTokenLM,
        request: Request,
        max_tokens: int,
        *,
        temperature: float,
        top_k: int,
        seed: int,
    ) -> str:
        inputs = inputs_of(self, request)
        tokens = model.generate(*inputs, max_tokens, temperature=temperature, top_k=top_k, seed=seed)
        return " ".join(map(str, tokens.tolist()))

    @property
    def speaks(self) -> bool:
        return self.recipe.section("codec") is not None and self.recipe.dataset_name == self.dataset

    @cached_property
    def codec(self) -> Codec:
        codec, size = super().codec, self.settings.speech_vocab_size
        if codec.size != size:
            raise UsageError(
                f"model.speech_vocab_size is {size}, but a codebook of {codec.settings.name} has "
                f"{codec.size} codes. Set `codec` to the one that made the corpus's speech tokens."
            )
        return codec

    def prepare(self, request: Request) -> Sequence[Request]:
        if self.data.vocabulary.normalizer.normalize and not request.recording:
            request = replace(request, text=without_markup(request.text))  # An emphasis may span sentences.
        return [replace(piece, prepared=inputs_of(self, piece)) for piece in request.sentences()]

    def speak_many(self, model: SpeechTokenLM, requests: Sequence[Request]) -> list[Speech]:
        slots = self.codec.slots
        samplers = [
            Sampler(self.most_frames(each.text) * slots, each.settings.temperature, 0, each.settings.seed)
            for each in requests
        ]
        drawn = model.generate_many([each.prepared for each in requests], samplers, slots)
        ended = [len(tokens) < each.max_new_tokens for tokens, each in zip(drawn, samplers, strict=True)]
        return self.speeches_of(requests, [tokens.view(-1, slots) for tokens in drawn], ended)


def inputs_of(family: Family, request: Request) -> tuple[Tensor, Tensor]:
    """Return the text's ids (L,), and the speaker embedding (D,)."""
    if request.prompt is None:
        raise UsageError("A speech-token model needs a voice. Give a recording as --prompt.")
    vocabulary = family.data.vocabulary
    read = vocabulary.normalized if request.recording else vocabulary.checked_normalized
    ids = vocabulary.encode_normalized(read(request.text, request.language))
    return torch.tensor(ids, dtype=torch.long), family.data.embedding_of(request)
