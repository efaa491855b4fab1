"""This module writes a folder of Qwen3-TTS with random weights, by the package's own classes alone."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

#: The published 0.6B, and a tiny model whose three widths differ, as they do in the 1.7B.
_LAYERS = {"intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
FULL: dict[str, Any] = {
    "talker": _LAYERS | {"hidden_size": 1024, "num_hidden_layers": 28, "text_hidden_size": 2048},
    "predictor": _LAYERS | {"hidden_size": 1024, "num_hidden_layers": 5},
    "speaker_encoder": {},
    "text_rows": 151_936,
    "codebook_size": 2048,
}
_THIN = {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
TINY: dict[str, Any] = {
    "talker": _THIN | {"hidden_size": 48, "num_hidden_layers": 2, "text_hidden_size": 24},
    "predictor": _THIN | {"hidden_size": 32, "num_hidden_layers": 1},
    "speaker_encoder": {"enc_channels": [8, 8, 8, 8, 24], "enc_res2net_scale": 2},
    "text_rows": 2000,
    "codebook_size": 16,
}
_MARKS = ["<|im_start|>", "<|im_end|>", "<tts_pad>", "<tts_text_bos>", "<tts_text_eod>"]
_WORDS = ["assistant", "user", "good", "hello"]


def write(folder: Path, sizes: dict[str, Any], codebooks: int = 16, spread: float = 0.02) -> None:
    """Write a Base model in bf16. Its codec is tiny at any size, and its tokenizer has a few words."""
    from qwen_tts.core.models import Qwen3TTSConfig, Qwen3TTSForConditionalGeneration
    from transformers.modeling_utils import no_init_weights  # type: ignore[attr-defined]

    size, talker = sizes["codebook_size"], sizes["talker"]
    _write_codec(folder / "speech_tokenizer", size, codebooks)
    marks = zip(
        ("im_start", "im_end", "tts_pad", "tts_bos", "tts_eos"), _write_tokenizer(folder), strict=True
    )
    controls = {"pad": 100, "bos": 101, "eos_token": 102, "think": 106, "nothink": 107}
    controls |= {"think_bos": 108, "think_eos": 109}
    quarter = talker["head_dim"] // 8
    rope = {"rope_type": "default", "interleaved": True, "mrope_section": [2 * quarter, quarter, quarter]}
    config = {
        "model_type": "qwen3_tts",
        "transformers_version": "4.57.3",
        "tts_model_type": "base",
        "tts_model_size": "random",
        **{f"{name}_token_id": number for name, number in marks},
        "speaker_encoder_config": sizes["speaker_encoder"] | {"enc_dim": talker["hidden_size"]},
        "talker_config": {
            **talker,
            **{f"codec_{name}_id": size + number for name, number in controls.items()},
            "code_predictor_config": sizes["predictor"] | {"vocab_size": size, "num_code_groups": codebooks},
            "codec_language_id": {"english": size + 2, "chinese": size + 7, "sichuan_dialect": size + 14},
            "num_code_groups": codebooks,
            "rope_scaling": rope,
            "spk_id": {},
            "spk_is_dialect": {},
            "text_vocab_size": sizes["text_rows"],
            "vocab_size": size + 1024,
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 50, "repetition_penalty": 1.05}))
    with no_init_weights():
        shapes = Qwen3TTSForConditionalGeneration(Qwen3TTSConfig(**config)).state_dict()
    weights = {
        key: (spread * torch.randn(value.shape) + key.endswith("norm.weight")).bfloat16()
        if key.startswith("talker.")
        else (torch.randn(value.shape) / value[0].numel() ** 0.5 / 2).bfloat16()
        for key, value in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _write_tokenizer(folder: Path) -> list[int]:
    """Write a vocabulary and merges, as the published folders have them. Return the ids of the marks."""
    from tokenizers.pre_tokenizers import ByteLevel

    merges = dict.fromkeys((word[:end], word[end]) for word in _WORDS for end in range(1, len(word)))
    names = [*sorted(ByteLevel.alphabet()), *map("".join, merges), "<|endoftext|>"]
    added = {len(names) + number: {"content": mark, "special": True} for number, mark in enumerate(_MARKS)}
    (folder / "vocab.json").write_text(json.dumps({name: number for number, name in enumerate(names)}))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges))
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return list(added)


def _write_codec(folder: Path, size: int, codebooks: int) -> None:
    from qwen_tts.core import Qwen3TTSTokenizerV2Config, Qwen3TTSTokenizerV2Model
    from transformers import EncodecFeatureExtractor

    both = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    both |= {"num_attention_heads": 2, "num_key_value_heads": 2, "codebook_dim": 8}
    both |= {"codebook_size": size, "num_quantizers": codebooks}
    config = Qwen3TTSTokenizerV2Config(
        both | {"num_filters": 2, "vector_quantization_hidden_dimension": 8, "upsample_groups": 16},
        both | {"latent_dim": 16, "decoder_dim": 16},
        encoder_valid_num_quantizers=codebooks,
    )
    codec = Qwen3TTSTokenizerV2Model(config)
    for name, value in codec.state_dict().items():
        if name.endswith(("embed_sum", "embedding_sum")):  # A new codec's codebooks are all zeros.
            value.copy_(F.normalize(torch.randn_like(value)))
        elif value.ndim == 3:  # Or the signal would fade on its way through the convolutions.
            value.normal_(std=value[0].numel() ** -0.5)
    codec.save_pretrained(folder)
    EncodecFeatureExtractor(sampling_rate=24000).save_pretrained(folder)
