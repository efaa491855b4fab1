"""This module transcribes with any CTC model of transformers, such as wav2vec2, MMS or Parakeet."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from lockstep.length_groups import map_groups

from ..pretrained import Batcher, inferring, load_whole, loading, pieces_of
from .base import AsrModel, Utterance, standard_code


class Ctc(AsrModel):
    def __init__(self, name: str) -> None:
        from transformers import AutoModelForCTC, AutoTokenizer, Wav2Vec2CTCTokenizer

        self._name, self.model = name, load_whole(AutoModelForCTC, name)
        self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self._batcher = Batcher(name, self.model)
        self.sample_rate, self.codes = self._batcher.sample_rate, {}
        # MMS has an adapter and a vocabulary for each language, under a code such as cmn-script_simplified.
        self._usual = self.tokenizer.target_lang if isinstance(self.tokenizer, Wav2Vec2CTCTokenizer) else None
        if self._usual and self.model.config.to_dict().get("adapter_attn_dim"):
            for code in sorted(self.tokenizer.vocab, reverse=True):
                self.codes[standard_code(code.partition("-")[0])] = code

    def is_foreign(self, language: str) -> bool:
        if self.codes or standard_code(language) == "en":
            return super().is_foreign(language)
        return "".join(filter(str.isalpha, "".join(self.tokenizer.get_vocab()))).isascii()

    def can_write(self, text: str) -> bool:
        return bool(self.codes) or super().can_write(text)

    def transcribe(self, utterances: Sequence[Utterance]) -> list[str]:
        by_code: dict[str | None, list[tuple[int, Tensor]]] = defaultdict(list)
        for number, (wav, _, language) in enumerate(utterances):
            code = self.code_of(language) or self._usual
            by_code[code] += [(number, piece) for piece in pieces_of(wav, self.sample_rate)]
        heard: list[list[str]] = [[] for _ in utterances]
        for code, pieces in by_code.items():
            if self.codes and code != self.tokenizer.target_lang:
                self._load_adapter(code)
            numbers, wavs = zip(*pieces, strict=True)
            texts = map_groups(self._texts, wavs, self._batcher.groups(wavs))
            for number, text in zip(numbers, texts, strict=True):
                heard[number] += text.split()
        return [" ".join(words) for words in heard]

    def logits(self, wavs: Sequence[Tensor]) -> list[Tensor]:
        """Return (T_i, V) for each clip of (N_i,) samples, on the model's device."""
        return map_groups(self._logits, wavs, self._batcher.groups(wavs))

    def _logits(self, wavs: Sequence[Tensor]) -> list[Tensor]:
        with inferring(self.model):
            output, paddings = self._batcher.forward(wavs)
        return [row[: len(row) - padding] for row, padding in zip(output.logits, paddings, strict=True)]

    def _texts(self, wavs: Sequence[Tensor]) -> list[str]:
        # `skip_special_tokens` would drop the blanks first, and so merge doubled letters.
        texts = [self.tokenizer.decode(each.argmax(1).tolist()) for each in self._logits(wavs)]
        for token in self.tokenizer.all_special_tokens:
            texts = [text.replace(token, "") for text in texts]
        return texts

    def _load_adapter(self, code: str | None) -> None:
        from transformers import AutoTokenizer

        device = self.model.device
        with loading(f"the adapter {code} of {self._name}", "Give --asr_model a model with all its files."):
            self.model.load_adapter(code)
            self.tokenizer = AutoTokenizer.from_pretrained(
                self._name, trust_remote_code=False, target_lang=code
            )
        self.model.to(device)
