"""`codec_lm` is a causal language model of transformers that speaks by writing a codec's codes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from lockstep.conf.loader import RecipeError
from lockstep.executor.differences import differences
from lockstep.frontend.codecs import without_bars
from lockstep.frontend.errors import BadClip
from lockstep.frontend.text.markup import without_markup
from lockstep.length_groups import equal_groups, map_groups
from lockstep.models.lm.codec_lm import TOKEN_SCORING, CodecLM, Line, batch_of
from lockstep.models.lm.preference import TokenScoring
from lockstep.models.lm.sampling import Draw, Sample, sample
from lockstep.products import fast_products
from lockstep.tools.core import exported
from lockstep.tools.core.data import State
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.family import Family
from lockstep.tools.core.pretrained import Pretrained
from lockstep.tools.core.recipe import Recipe
from lockstep.tools.core.speech import PROMPT_SECONDS, Request, Speech
from lockstep.tools.core.voices import speaker_of

from . import backbone
from .data import CodecLmPreprocessing
from .layouts import Turn
from .settings import CodecLmSettings, TrainingCodecSection


class CodecLm(CodecLmPreprocessing):
    """A prepared request holds its turns. The last of them has no codes yet."""

    Settings = CodecLmSettings
    sections = {"codec": (TrainingCodecSection, ...)}
    published_files = "a causal language model of transformers, with its config.json"
    loss_settings = ("loss_over",)
    # A language model learns a few clips by heart within some epochs.
    finetune_settings = {**Family.finetune_settings, "train_conf.max_epoch": 15}

    def __init__(self, recipe: Recipe, device: torch.device, state: State) -> None:
        if recipe.dataset_name != self.dataset or recipe.text.kind not in ("characters", "phonemes"):
            raise RecipeError(
                "codec_lm reads a speech corpus, and has its own tokenizer. Leave dataset.name out, and set "
                "text.kind to characters or phonemes."
            )
        super().__init__(recipe, device, state)
        if self.settings.layout == "orpheus" and recipe.text.normalizer.rewrites:
            raise RecipeError("Orpheus takes a text as it is written. Set 'text={normalize: false}'.")

    # The model

    @classmethod
    def owns(cls, folder: Path) -> bool:
        return backbone.is_causal_lm(folder)

    @classmethod
    def recipe_for(cls, pretrained: Pretrained) -> Mapping[str, object]:
        model = {"pretrained": pretrained.hub_id or str(pretrained.path.absolute())}
        if backbone.is_orpheus(pretrained.path):
            model |= {"layout": "orpheus"}
            text = {"normalize": False}
            return {"extends": "codec_lm_orpheus", "model": model, "codec": {"name": "snac"}, "text": text}
        return {"extends": "codec_lm", "model": model}

    def build(self) -> CodecLM:
        model, layout = backbone.build(self.settings, self.config, self.layout), self.layout
        if new := [tag for tag in layout.added_tags if tag in self.untrained_tags]:
            backbone.start_rows(model, layout.tokenizer.convert_tokens_to_ids(new))
        return model

    def why_whole_batches(self, model: CodecLM) -> str | None:
        return None if model.independent_rows else "the language model has dropout or experts"

    def load_pretrained(self, model: CodecLM) -> bool:
        source, layout = self.settings.pretrained, self.layout
        if source is None:
            return False
        if exported.is_export(Path(source)):
            theirs = exported.read_settings(Path(source))["identity"]
            if changed := differences(theirs.get("codec"), self.codec.identity, ".codec"):
                raise UsageError(f"{source} has learnt other codes ({'; '.join(changed)}). Keep its codec.")
        new = range(layout.tokens_before, len(layout.tokenizer))
        backbone.load(model, source, new, self.recipe.train_conf.seed)
        return True

    def load_export(self, model: CodecLM, folder: Path) -> None:
        backbone.load(model, str(folder))

    def token_scoring(self) -> TokenScoring:
        return TOKEN_SCORING

    def export(self, model: CodecLM, folder: Path) -> Mapping[str, object]:
        """Write what `save_pretrained` does, with the codec beside it."""
        with without_bars():
            model.lm.generation_config.pad_token_id = model.tokens.end
            model.lm.save_pretrained(folder)
            self.layout.tokenizer.save_pretrained(folder)
        return {"model.pretrained": self.settings.pretrained and Path(), **self._export_codec(folder)}

    # Speaking

    def prepare(self, request: Request) -> Sequence[Request]:
        if request.emotion and not request.recording:
            raise UsageError("This model takes no emotion. Leave it out.")
        prompt = self._prompt_of(request)
        speaker = "" if prompt else self._speaker_of(request)
        text = without_markup(request.text) if self.data.vocabulary.normalizer.normalize else request.text
        texts = [
            (piece, self._normalized(piece.text, request))
            for piece in replace(request, text=text).sentences()
        ]
        pieces = [replace(piece, prepared=[*prompt, Turn(speaker, said)]) for piece, said in texts if said]
        if not pieces:
            raise UsageError(f"There is nothing to say in {request.text!r:.200}.")
        for piece in pieces:
            self._draw(piece)  # It refuses what does not fit.
        return pieces

    def sample(self, model: CodecLM, requests: Sequence[Request], temperature: float) -> list[Sample]:
        """Sample for prepared requests in one batch. Each depends on its own seed and not on the others."""
        with fast_products(model):
            return sample(model, [self._draw(request) for request in requests], temperature)

    def log_probabilities(
        self, model: CodecLM, requests: Sequence[Request], samples: Sequence[Sample], temperature: float
    ) -> Sequence[Tensor]:
        lines = []
        for request, drawn in zip(requests, samples, strict=True):
            *prompt, last = request.prepared
            ids = self.layout.line([*prompt, last._replace(codes=drawn.codes, ended=drawn.ended)]).ids
            count = drawn.codes.numel() + drawn.ended
            lines.append(Line(ids, [False] * (len(ids) - count) + [True] * count))
        batch = batch_of(lines)
        scores = model.log_probabilities(batch, self.device, valid_only=True, temperature=temperature)[0]
        return scores.flatten()[batch["places"].to(scores.device)].split(batch["counts"].tolist())

    def decode_many(self, requests: Sequence[Request], samples: Sequence[Sample]) -> list[Speech]:
        return self.speeches_of(requests, [each.codes for each in samples], [each.ended for each in samples])

    def speak_many(self, model: CodecLM, requests: Sequence[Request]) -> list[Speech]:
        def draw(group: list[Request]) -> list[Sample]:
            return self.sample(model, group, group[0].settings.temperature)

        groups = equal_groups([request.settings.temperature for request in requests])
        return self.decode_many(requests, map_groups(draw, requests, groups))

    def generate(
        self, model: CodecLM, request: Request, max_tokens: int, *, temperature: float, top_k: int, seed: int
    ) -> str:
        """Return the codes of the whole text, frame by frame."""
        whole = request.settings.model_copy(update={"seed": seed})
        turns = [piece.prepared for piece in self.prepare(request)]
        last = turns[0][-1]._replace(text=" ".join(each[-1].text for each in turns))
        draw = self._draw(replace(request, settings=whole, prepared=[*turns[0][:-1], last]))
        draw = draw._replace(most_frames=min(draw.most_frames, max_tokens // self.codec.slots))
        return " ".join(map(str, sample(model, [draw], temperature, top_k)[0].codes.flatten().tolist()))

    def _draw(self, request: Request) -> Draw:
        try:
            prefix = self.layout.line(request.prepared).ids
        except BadClip as error:
            raise UsageError(f"{error}.") from None
        room = (self.context - len(prefix)) / self.codec.slots
        if room < 1:
            raise UsageError(
                f"The request has {len(prefix)} tokens, and the model takes {self.context} with its "
                "speech. Give a shorter prompt, or lower max_characters."
            )
        return Draw(
            prefix, request.settings.seed, int(min(room, self.most_frames(request.prepared[-1].text)))
        )

    def _normalized(self, text: str, request: Request) -> str:
        vocabulary = self.data.vocabulary
        return (vocabulary.normalized if request.recording else vocabulary.checked_normalized)(
            text, request.language
        )

    def _speaker_of(self, request: Request) -> str:
        if request.prompt is not None:  # An utterance of a corpus has the name that the CV loss gives it.
            return request.speaker or ""
        if not self.speakers and request.speaker:  # A published model does not list the names that it knows.
            return request.speaker
        return self.data.state["voices"][speaker_of(request, self.speakers)]

    def _prompt_of(self, request: Request) -> list[Turn]:
        prompt, has_prompts = request.prompt, self.backbone["prompts"]
        if prompt is None:
            if request.prompt_text:
                raise UsageError("prompt_text is what a prompt says. Give that prompt, or leave it out.")
            return []
        if prompt.place is not None:  # The recording itself would give the answer away.
            if not has_prompts or (request.recording and request.recording.name == prompt.name):
                return []
        elif not (has_prompts or self.layout.knows_prompts):
            way_out = f", and name a speaker: {', '.join(self.speakers[:20])}" if self.speakers else ""
            raise UsageError(f"This model was trained without prompts. Leave the prompt out{way_out}.")
        elif prompt.audio is not None and len(prompt.audio[0]) >= PROMPT_SECONDS * prompt.audio[1]:
            raise UsageError(f"{prompt.name} is too long. Give a prompt of under {PROMPT_SECONDS} seconds.")
        if prompt.place is not None and not request.prompt_text:  # It is read as its row is in training.
            corpus, row = prompt.place
            text = self.data.vocabulary.normalized(prompt.text or "", corpus.table["language"][row].as_py())
        else:
            text = self._normalized(request.prompt_text or "", request)
        if not text:
            raise UsageError(f"This model continues its prompt. Give what {prompt.name} says as prompt_text.")
        if self.codec not in prompt.cache:
            prompt.cache[self.codec] = self.codes_of(prompt.samples(self.sample_rate))
        return [Turn("", text, prompt.cache[self.codec])]
