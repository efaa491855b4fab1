from pathlib import Path

import torch
from hyperpyyaml import load_hyperpyyaml

from .frontend import CosyVoiceFrontEnd
from .model import CosyVoice2Model


class AutoModel:
    def __init__(self, model_dir):
        (path,) = Path(model_dir).glob("cosyvoice*.yaml")
        built, names = load_hyperpyyaml(path.read_text()), ("llm", "flow", "hift")
        for name in names:
            built[name].eval().load_state_dict(torch.load(path.with_name(f"{name}.pt")))
        version = path.stem.removeprefix("cosyvoice") or 1
        files = ("campplus.onnx", f"speech_tokenizer_v{version}.onnx", "spk2info.pt")
        self.frontend = CosyVoiceFrontEnd(
            built["get_tokenizer"], built["feat_extractor"], *(str(path.with_name(n)) for n in files), "all"
        )
        self.model, self.sample_rate = CosyVoice2Model(*map(built.get, names)), built["sample_rate"]
        for name in names:
            built[name].to(self.model.device)

    def add_zero_shot_spk(self, said, path, name):
        self.frontend.spk2info[name] = self.frontend.frontend_zero_shot("", said, path, self.sample_rate, "")

    def inference_sft(self, text, name, **options):
        return self._each(self.frontend.frontend_sft, text, name, **options)

    def inference_zero_shot(self, text, said, path, zero_shot_spk_id="", **options):
        arguments = self.frontend.text_normalize(said, split=False), path, self.sample_rate, zero_shot_spk_id
        return self._each(self.frontend.frontend_zero_shot, text, *arguments, **options)

    def inference_cross_lingual(self, text, path, **options):
        return self._each(self.frontend.frontend_cross_lingual, text, path, self.sample_rate, "", **options)

    def inference_instruct2(self, text, instruct, path):
        return self._each(self.frontend.frontend_instruct2, text, instruct, path, self.sample_rate, "")

    def _each(self, inputs_of, text, *arguments, speed=1.0, text_frontend=True):
        for piece in self.frontend.text_normalize(text) if text_frontend else [text]:
            yield from self.model.tts(**inputs_of(piece, *arguments), speed=speed)
