"""`qwen3_tts` is Qwen3-TTS, trained on the very sequences that its package's `generate` builds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from lockstep.conf.loader import RecipeError
from lockstep.length_groups import equal_groups, map_groups
from lockstep.models.lm.sampling import Draw, Sample
from lockstep.products import fast_products
from lockstep.tools.core import exported
from lockstep.tools.core.data import State
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.family import Family
from lockstep.tools.core.pretrained import Pretrained
from lockstep.tools.core.recipe import Recipe
from lockstep.tools.core.speech import PROMPT_SECONDS, Recording, Request, Speech
from lockstep.tools.core.tags import new_rows
from lockstep.tools.core.voices import speaker_of

from . import folder as files
from .batches import as_read
from .data import Qwen3Preprocessing
from .encoders import RATE
from .layout import Line
from .network import OFFSETS, Network
from .sampling import sample
from .settings import SPEECH_TOKENIZER, Qwen3CodecSection, Qwen3Settings

#: The package's call for each type of folder.
_CALLS = {
    "custom_voice": "by name, through `generate_custom_voice`",
    "base": "from a prompt, through `generate_voice_clone`",
    "voice_design": "from an instruction, through `generate_voice_design`",
}


class Qwen3Tts(Qwen3Preprocessing):
    """A prepared request holds its `Line`, whose codes are those of its prompt."""

    Settings = Qwen3Settings
    sections = {"codec": (Qwen3CodecSection, Qwen3CodecSection())}
    recipe_defaults = {"text.normalize": False, "synthesis.temperature": 0.9}
    published_files = f"the config.json and model.safetensors of Qwen3-TTS, and its {SPEECH_TOKENIZER}/"
    finetune_recipe = "qwen3_tts"
    # A language model learns a few clips by heart within some epochs.
    finetune_settings = {**Family.finetune_settings, "train_conf.max_epoch": 15}
    loss_settings = ("streaming_share", "predictor_weight")
    request_keys = (*Qwen3Preprocessing.request_keys, "instruct")

    def __init__(self, recipe: Recipe, device: torch.device, state: State) -> None:
        if recipe.dataset_name != self.dataset or recipe.text.kind != "characters":
            raise RecipeError("qwen3_tts has its own tokenizer. Leave dataset.name and text.kind out.")
        super().__init__(recipe, device, state)
        if self.source is None and not self.settings.config:
            raise RecipeError(
                "Give a model of Qwen3-TTS as --pretrained, such as hf://Qwen/Qwen3-TTS-12Hz-0.6B-Base, "
                "or the sizes of a new one as model.config."
            )

    # The model

    @classmethod
    def owns(cls, folder: Path) -> bool:
        return files.is_model(folder)

    @classmethod
    def recipe_for(cls, pretrained: Pretrained) -> Mapping[str, object]:
        folder = pretrained.path.absolute()
        is_mimi = files.read_json(folder / SPEECH_TOKENIZER / files.CONFIG).get("model_type") == "mimi"
        codebooks = files.read_config(folder, {})["talker_config"]["num_code_groups"]
        codec = {"name": "mimi" if is_mimi else SPEECH_TOKENIZER, "codebooks": codebooks, "weights": None}
        return {"model": {"pretrained": str(folder)}, "codec": codec}

    def build(self) -> Network:
        model = Network(self.config, self.settings, self.text_table, self.state.get("text_rows", ()))
        model.text_offsets.weight.data.copy_(self._first_offsets())
        model.untrained_keys = [OFFSETS] * bool(self.untrained_tags)
        model.untrained_keys += [files.CODE_TABLE] * bool(self.new_languages)
        return model

    def _first_offsets(self) -> Tensor:
        """Return zeros, except for new tags. Their rows in the table are spare ones, and may all be alike."""
        table, rows = self.text_table, self.state.get("text_rows", [])
        offsets = torch.zeros(len(rows), table.shape[1])
        ids = self.tokenizer.convert_tokens_to_ids(self.untrained_tags)
        if ids := [each for each in ids if each in rows]:
            first = new_rows(table[: min(ids)], len(ids), self.recipe.train_conf.seed)
            offsets[list(map(rows.index, ids))] = first - table[ids]
        return offsets

    def load(self, model: Network, weights: Mapping[str, Tensor], path: Path, start: bool = False) -> None:
        """A new language starts as the mean of the others."""
        new = list(self.new_languages.values())
        if new and (old := sorted({*self.config["talker_config"]["codec_language_id"].values()} - {*new})):
            table = weights[files.CODE_TABLE].to(torch.float32, copy=True)
            table[new] = table[old].mean(0)
            weights = {**weights, files.CODE_TABLE: table}
        super().load(model, weights, path)

    def load_pretrained(self, model: Network) -> bool:
        if self.source:
            self.load_export(model, self.source)
        return self.source is not None

    def load_export(self, model: Network, folder: Path) -> None:
        """The folder's text table has the offsets in it."""
        weights = files.read_weights(folder, "talker.")
        weights.pop(files.TEXT_TABLE, None)
        self.load(model, weights | {OFFSETS: self._first_offsets()}, folder)

    # The export

    def export(self, model: Network, folder: Path) -> Mapping[str, object]:
        """Write a folder in the package's layout, of the type `model.tts_model_type`."""
        self.check_type()
        kind, weights, voices = self.settings.tts_model_type, self._package_weights(model), self.voices
        names = self.speakers if kind == "custom_voice" else []
        config = files.with_voices({**self.config, "tts_model_type": kind}, names)
        table, rows = weights[files.CODE_TABLE], config["talker_config"]["spk_id"]
        table[list(self.config["talker_config"]["spk_id"].values())] = 0  # No dropped voice may stay behind.
        for name in names:
            table[rows[name.lower()]] = voices.vector_of(name)
        encoder = self.encoder.network.state_dict(prefix=files.ENCODER_PREFIX) if self.encoder else {}
        files.write_weights(folder / exported.MODEL, weights | encoder if kind == "base" else weights)
        if encoder and kind != "base":
            files.write_weights(folder / files.SPEAKER_ENCODER, encoder)
        files.write_json(folder / files.CONFIG, config)

        temperature = self.recipe.synthesis.temperature
        sampling = {"do_sample": temperature > 0, "subtalker_dosample": temperature > 0}
        heat = dict.fromkeys(("temperature", "subtalker_temperature"), temperature or 1.0)
        files.write_json(folder / files.GENERATION, {**self._generation, **sampling, **heat})
        self.state["fingerprint"] = self.fingerprint(weights[files.TEXT_TABLE])
        self.tokenizer.save_pretrained(folder)
        self.codec.export(folder / SPEECH_TOKENIZER)
        return {"model.pretrained": Path(), "codec.weights": Path(SPEECH_TOKENIZER)}

    def _package_weights(self, model: Network) -> dict[str, Tensor]:
        weights = {key: value.to("cpu", copy=True) for key, value in model.state_dict().items()}
        table = self.text_table.to(torch.float32, copy=True)
        table[self.state.get("text_rows", [])] += weights.pop(OFFSETS)
        return weights | {files.TEXT_TABLE: table}

    def export_notes(self) -> Sequence[str]:
        notes = [f"The package qwen-tts speaks with this folder {_CALLS[self.settings.tts_model_type]}."]
        if self.codec_section.name == "mimi":
            notes = ["The package qwen-tts draws codes with this folder's `generate`, and Mimi decodes them."]
        if self.recipe.text.normalizer.rewrites:
            notes.append("It has learnt from normalised texts, and the package does not normalise.")
        return notes

    # Speaking

    @property
    def speakers(self) -> list[str]:
        return [] if self.settings.tts_model_type == "voice_design" else list(self.packed_voices)

    def drop_speakers(self, names: Collection[str]) -> None:
        super().drop_speakers(names)
        self.state["voices"] = {name: each for name, each in self.packed_voices.items() if name not in names}

    def check_speaking(self) -> None:
        super().check_speaking()
        _ = self.layout, self._generation

    def with_voice(self, request: Request) -> Request:
        return replace(request, speaker=self.voices.known_as(request.speaker or "") or request.speaker)

    def prepare(self, request: Request) -> Sequence[Request]:
        if request.emotion and not request.recording:
            raise UsageError("This model takes no emotion. Leave it out, or describe it as instruct.")
        if request.prompt is None and request.prompt_text:
            raise UsageError("prompt_text is what a prompt says. Give that prompt, or leave it out.")
        name, voice, said, codes = self._voice_of(request)
        language = self.recipe.text.normalizer.named_language(request.language or "")
        pieces = []
        for piece in request.sentences():
            if not (text := self._ids_of(piece.text, request)):
                continue
            line = self.layout.line(
                [*said, *text],
                codes,
                voice,
                streaming=self.settings.streaming_share == 1 or (voice is not None and not name),
                language=self.layout.language_id(language, name),
                instruct=request.instruct or "",
            )
            pieces.append(replace(piece, prepared=line._replace(given=len(codes))))
        if not pieces:
            raise UsageError(f"There is nothing to say in {request.text!r:.200}.")
        return pieces

    def speak_many(self, model: Network, requests: Sequence[Request]) -> list[Speech]:
        """Speak with the `top_k` and the `repetition_penalty` of the model's generation_config.json."""
        top_k, penalty = self._generation["top_k"], self._generation["repetition_penalty"]

        def draw(group: list[Request]) -> list[Sample]:
            return self._sample(model, group, group[0].settings.temperature, top_k, penalty)

        groups = equal_groups([request.settings.temperature for request in requests])
        return self.decode_many(requests, map_groups(draw, requests, groups))

    def sample(self, model: Network, requests: Sequence[Request], temperature: float) -> list[Sample]:
        return self._sample(model, requests, temperature, 0, 1.0)

    def log_probabilities(
        self, model: Network, requests: Sequence[Request], samples: Sequence[Sample], temperature: float
    ) -> Sequence[Tensor]:
        lines = list(map(_continued, requests, samples))
        return model.log_probabilities(self.layout.batch(lines), self.device, temperature)

    def decode_many(self, requests: Sequence[Request], samples: Sequence[Sample]) -> list[Speech]:
        """As in the package, the codec decodes a prompt too, so that the speech goes on from its sound."""
        lines = list(map(_continued, requests, samples))
        wholes = self.speeches_of(requests, [line.codes for line in lines], [line.ended for line in lines])
        return list(map(_without_prompt, wholes, lines))

    @cached_property
    def _generation(self) -> files.Config:
        """The package's defaults for sampling. A new model does without the penalty."""
        if self.source is None:
            return {"top_k": 50, "repetition_penalty": 1.0}
        return {"top_k": 50, "repetition_penalty": 1.05} | files.read_json(self.source / files.GENERATION)

    def _sample(
        self, model: Network, requests: Sequence[Request], temperature: float, top_k: int, penalty: float
    ) -> list[Sample]:
        lines = [request.prepared for request in requests]
        draws = [Draw((), request.settings.seed, self.most_frames(request.text)) for request in requests]
        with fast_products(model):
            return sample(model, self.layout, lines, draws, temperature, top_k, penalty)

    def _ids_of(self, text: str, request: Request) -> list[int]:
        return self.layout.text_ids(as_read(self.data.vocabulary, text, request.language or ""))

    def _voice_of(self, request: Request) -> tuple[str, Tensor | None, list[int], Tensor]:
        """Return the voice's name if it goes by one, its vector, and the text and the codes to continue."""
        prompt, nothing = request.prompt, torch.zeros(0, self.codec.slots, dtype=torch.long)
        designs = "voice_design" in (self.settings.tts_model_type, self.config["tts_model_type"])
        if designs and not self.speakers:
            if (prompt and prompt.place is None) or (request.speaker and not prompt):
                raise UsageError("This model takes no prompt and no speaker. Describe the voice as instruct.")
            return "", None, [], nothing
        if prompt and self.encoder:
            if self.encoder not in prompt.cache:
                prompt.cache[self.encoder] = self.encoder.embed_prompt(prompt.samples(RATE))
            # The recording itself would give the answer away.
            is_answer = request.recording and request.recording.name == prompt.name
            said = [] if is_answer else self._ids_of(request.prompt_text or prompt.text or "", request)
            return "", prompt.cache[self.encoder], said, self._codes_of_prompt(prompt) if said else nothing
        if prompt and (prompt.place is None or request.speaker not in self.speakers):
            raise UsageError(
                "This model has no speaker encoder, so it takes no prompt. Name one of its speakers: "
                f"{', '.join(self.speakers[:20])}."
            )
        name = speaker_of(request, self.speakers)
        return name, self.voices.vector_of(name), [], nothing

    def _codes_of_prompt(self, prompt: Recording) -> Tensor:
        if prompt.audio is not None and len(prompt.audio[0]) >= PROMPT_SECONDS * prompt.audio[1]:
            raise UsageError(
                f"{prompt.name} is too long. Keep it under {PROMPT_SECONDS} seconds, or give no prompt_text."
            )
        if self.codec not in prompt.cache:
            prompt.cache[self.codec] = self.codes_of(prompt.samples(self.sample_rate))
        return prompt.cache[self.codec]


def _without_prompt(whole: Speech, line: Line) -> Speech:
    samples, mel = (each[len(each) * line.given // len(line.codes) :] for each in (whole.samples, whole.mel))
    return replace(whole, samples=samples, mel=mel)


def _continued(request: Request, drawn: Sample) -> Line:
    line: Line = request.prepared
    return line._replace(codes=torch.cat([line.codes, drawn.codes]), ended=drawn.ended)
