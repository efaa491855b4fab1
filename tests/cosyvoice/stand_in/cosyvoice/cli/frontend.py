import os
import re

import numpy as np
import onnxruntime
import torch
import torchaudio
from num2words import num2words

from ..stages import band_energies


def load_wav(path, rate):
    """Like the real one, it needs torchcodec."""
    wav, own = torchaudio.load(path)
    return torchaudio.functional.resample(wav, own, rate)


class CosyVoiceFrontEnd:
    def __init__(self, get_tokenizer, feat_extractor, campplus, speech_tokenizer, spk2info, allowed_special):
        self.encode, self.mel = get_tokenizer(), feat_extractor
        on_gpu = torch.cuda.is_available()  # Like the real one, it takes the first GPU unasked.
        self.device = torch.device("cuda" if on_gpu else "cpu")
        self.voice = onnxruntime.InferenceSession(campplus, providers=["CPUExecutionProvider"])
        self.speech = onnxruntime.InferenceSession(
            speech_tokenizer, providers=["CUDAExecutionProvider" if on_gpu else "CPUExecutionProvider"]
        )
        self.spk2info = torch.load(spk2info) if os.path.exists(spk2info) else {}

    def ids(self, text):
        return torch.tensor([self.encode(text)], dtype=torch.int32).to(self.device)

    def text_normalize(self, text, split=True):
        """Unless the text has a special token, it spells figures in English, and cuts only a long text."""
        if "<|" in text:
            return [text] if split else text
        text = re.sub(r"\d+", lambda found: num2words(found[0]), text)
        return re.findall(r"(?s).{300,}?[.!?]|.+", text) if split else text

    def _extract_text_token(self, text):
        return self.ids(text), torch.tensor([self.ids(text).shape[1]])

    def _extract_spk_embedding(self, path):
        bands = band_energies(load_wav(path, 16000), 160, 80).transpose(1, 2).numpy()
        return torch.from_numpy(self.voice.run(None, {"fbank": bands})[0])

    def _extract_speech_token(self, path):
        bands = band_energies(load_wav(path, 16000), 160, 128).numpy()
        return torch.from_numpy(self.speech.run(None, {"mel": bands, "lengths": np.zeros(1, np.int32)})[0]), 0

    def heard(self, path, rate):
        """Like the real one, it makes the mel of 24 kHz, whatever the model's `rate`."""
        embedding, tokens = self._extract_spk_embedding(path), self._extract_speech_token(path)[0]
        return {
            **dict.fromkeys(("llm_embedding", "flow_embedding"), embedding),
            **dict.fromkeys(("llm_prompt_speech_token", "flow_prompt_speech_token"), tokens),
            "prompt_speech_feat": self.mel(load_wav(path, 24000)).transpose(1, 2),
        }

    def frontend_sft(self, text, name):
        return {"text": self.ids(text), "flow_embedding": self.spk2info[name]["embedding"]}

    def frontend_zero_shot(self, text, said, path, rate, name):
        prompt = self.spk2info[name] if name else self.heard(path, rate) | {"prompt_text": self.ids(said)}
        return prompt | {"text": self.ids(text)}

    def frontend_instruct2(self, *arguments):
        return _without(self.frontend_zero_shot(*arguments), "llm_prompt_speech_token")

    def frontend_cross_lingual(self, text, *arguments):
        return _without(self.frontend_instruct2(text, "", *arguments), "prompt_text")


def _without(inputs, key):
    return {each: value for each, value in inputs.items() if each != key}
