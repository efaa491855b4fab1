"""These are the parts that are not trained: the codec, the speaker encoder and the text tokenizer."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from xxhash import xxh3_128

from lockstep.executor.checkpoint.weights_files import load_weights
from lockstep.executor.forward import tf32
from lockstep.executor.seeding import kept_random_state, seed_all
from lockstep.frontend.codecs import Mimi, PublishedCodec, without_bars
from lockstep.frontend.features import Feature
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.networks import CPU
from lockstep.tools.core.tags import add_tags

from ..codec_lm import backbone
from ..codec_lm.codec import Codec
from . import folder as files
from .package import modeling
from .settings import SPEECH_TOKENIZER
from .voices import SPREAD

#: The speaker encoder's rate and mel, as the package's `extract_speaker_embedding` has them.
RATE = 24000
_MEL = {"n_fft": 1024, "num_mels": 128, "hop_size": 256, "win_size": 1024, "fmin": 0, "fmax": 12000}
#: The package cuts a tokenised turn by fixed counts, so each of these must be one token.
_MARKS = ("<|im_start|>", "<|im_end|>", "<tts_pad>", "<tts_bos>", "<tts_eos>")
_ROLE = "assistant"


class SpeechTokenizer(PublishedCodec):
    """This is the package's codec of 12.5 frames a second."""

    default, weights_file = "Qwen/Qwen3-TTS-Tokenizer-12Hz", "model.safetensors"

    def __init__(self, source: str | None, codebooks: int, device: torch.device) -> None:
        super().__init__(source, device)
        config = self.config
        if config.get("model_type") != "qwen3_tts_tokenizer_12hz":
            raise self._unusable("its config.json is that of another model")
        if codebooks != (needed := config["encoder_valid_num_quantizers"]):
            raise self._unusable(f"it needs codec.codebooks={needed}")
        self.sample_rate, self.slots = config["input_sample_rate"], codebooks
        self.frame_rate = self.sample_rate / config["encode_downsample_rate"]
        self.codebook_size = config["decoder_config"]["codebook_size"]

    def encode(self, samples: Tensor) -> Tensor:
        return self.network.encode(samples[None], torch.ones(1, len(samples), dtype=torch.long))[0][0]

    def decode(self, codes: Tensor) -> Tensor:
        return self.network.decode(codes[None])[0][0]

    def _load(self) -> Any:
        modeling()
        from qwen_tts.core import Qwen3TTSTokenizerV2Model

        with without_bars():
            network, found = Qwen3TTSTokenizerV2Model.from_pretrained(
                self.files[0].parent,
                dtype=torch.float32,
                attn_implementation="sdpa",
                output_loading_info=True,
            )
        if found["missing_keys"]:
            raise ValueError(f"its weights lack {min(found['missing_keys'])}")
        return network


class Qwen3Codec(Codec):
    published = {SPEECH_TOKENIZER: SpeechTokenizer, "mimi": Mimi}

    def release(self) -> None:
        """Free the network's memory. Its next use loads it again."""
        vars(self._codec).pop("network", None)

    def export(self, folder: Path) -> None:
        """Write a folder that the package's `Qwen3TTSTokenizer` opens."""
        from transformers import EncodecFeatureExtractor

        EncodecFeatureExtractor(sampling_rate=self.sample_rate).save_pretrained(folder)
        for path in self.files:
            shutil.copyfile(path, folder / path.name)


class SpeakerEncoder:
    """This is the package's speaker encoder. A new model, which has no `source`, gets seeded weights.

    Those give all clips nearly one vector. So their last layer is standardised by `statistics` (2, D), which
    are the mean and the spread of some clips' vectors.
    """

    def __init__(
        self,
        source: Path | None,
        config: files.Config,
        device: torch.device,
        statistics: Sequence[list[float]],
    ) -> None:
        self._source, self._config, self._device, self._statistics = source, config, device, statistics

    @cached_property
    def network(self) -> nn.Module:
        package = modeling()
        with kept_random_state(CPU):
            seed_all(CPU, "speaker encoder")
            network = package.Qwen3TTSSpeakerEncoder(package.Qwen3TTSSpeakerEncoderConfig(**self._config))
        if self._source:
            weights = files.read_weights(self._source, files.ENCODER_PREFIX)
            load_weights(nn.ModuleDict({"speaker_encoder": network}), weights, self._source)
        elif self._statistics:
            mean, spread = torch.tensor(self._statistics)
            gain = SPREAD / spread.clamp(min=1e-4)
            network.fc.weight.data.mul_(gain[:, None, None])
            network.fc.bias.data.sub_(mean).mul_(gain)
        return network.to(self._device).eval().requires_grad_(False)

    @cached_property
    def feature(self) -> Feature:
        hasher = xxh3_128()
        for tensor in self.network.state_dict().values():
            hasher.update(tensor.cpu().numpy().tobytes())
        identity = hasher.hexdigest(), self._config
        return Feature(lambda row: self.embed(row.samples(RATE)), identity, columns=["audio"], version=1)

    @torch.no_grad()
    def embed(self, samples: Tensor) -> Tensor:
        """Turn samples (N,) at `RATE` into a vector (D,) of the talker's width, on the CPU."""
        lacking = max(
            0, RATE // 10 - len(samples)
        )  # The network pads by reflection, which needs some length.
        samples = F.pad(samples.clamp(-1, 1), (0, lacking))
        mel = modeling().mel_spectrogram(samples[None], sampling_rate=RATE, **_MEL)
        return self.network(mel.mT.to(self._device))[0].cpu()

    def embed_prompt(self, samples: Tensor) -> Tensor:
        with tf32(self._device, False), torch.autocast(self._device.type, enabled=False):
            return self.embed(samples)


def read_tokenizer(folder: Path) -> Any:
    """Load a tokenizer as the package does, whose flag changes how it cuts texts into words."""
    modeling()
    from transformers import Qwen2TokenizerFast  # type: ignore[attr-defined]

    try:
        return Qwen2TokenizerFast.from_pretrained(folder, fix_mistral_regex=True)
    except Exception as error:  # Missing and damaged files fail in many ways.
        raise UsageError(f"Cannot read the tokenizer in {folder} ({error!s:.200}). Copy it again.") from None


def learn_tokenizer(texts: Iterable[str], size: int) -> str:
    """Return the vocabulary and the merges of a byte-level BPE, as JSON."""
    model = json.loads(backbone.learn_tokenizer(texts, size))["model"]
    return json.dumps([model["vocab"], model["merges"]], separators=(",", ":"))


@lru_cache(maxsize=2)
def learnt_tokenizer(content: str, tags: Sequence[str] = ()) -> Any:
    """Return the tokenizer for `learn_tokenizer`'s result. It goes through files, as its export will."""
    vocabulary, merges = json.loads(content)
    with tempfile.TemporaryDirectory() as name:
        files.write_json(Path(name, files.CONFIG), {})
        files.write_json(Path(name, "tokenizer_config.json"), {"tokenizer_class": "Qwen2Tokenizer"})
        files.write_json(Path(name, "vocab.json"), vocabulary)
        lines = "".join(f"{left} {right}\n" for left, right in merges)
        Path(name, "merges.txt").write_text(f"#version: 0.2\n{lines}", "utf-8")
        tokenizer = read_tokenizer(Path(name))
    tokenizer.add_tokens([*_MARKS, _ROLE])
    add_tags(tokenizer, tags)
    return tokenizer
