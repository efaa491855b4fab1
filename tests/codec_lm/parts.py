"""Tiny codecs and language models with random weights, which need no download."""

import json
import os
from importlib.metadata import version

import pytest
import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import nn

from tests.tools import runs

#: The check of a GPU may run beside CosyVoice, whose transformers is older.
NEW_TRANSFORMERS = pytest.mark.skipif(
    Version(version("transformers")) < Version("4.57.3"), reason="needs transformers>=4.57.3"
)
TOY = f"{__file__}:Toy"
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2}


class Toy(nn.Module):
    """A user's codec. A code is the loudness of a part of its frame. Each call is noted in $TOY_LOG."""

    sample_rate, frame_rate, codebook_size = 8000, 20, 8

    def __init__(self, codebooks, gain=40.0):
        super().__init__()
        self.codebooks, self.gain = codebooks, gain

    def encode(self, samples):
        if log := os.environ.get("TOY_LOG"):
            with open(log, "a") as file:
                file.write(f"{len(samples)} {float(samples.abs().sum())}\n")
        parts = F.pad(samples, (0, -len(samples) % 400)).view(-1, self.codebooks, 400 // self.codebooks)
        return (parts.abs().mean(2) * self.gain).long().clamp(max=7)

    def decode(self, codes):
        assert codes.shape[1] == self.codebooks and 0 <= codes.min() <= codes.max() < 8
        levels = (codes.flatten() + 0.5).repeat_interleave(400 // self.codebooks) / self.gain
        return levels * (-1) ** (torch.arange(len(levels), device=codes.device) // 10)


def tiny_lm(kind="llama", vocab_size=40, **more):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = AutoConfig.for_model(kind, vocab_size=vocab_size, **SIZES | ids | more)
    lm = AutoModelForCausalLM.from_config(config).eval()
    for parameter in lm.parameters():  # Large enough for each input to matter.
        parameter.data += 0.3 * torch.randn_like(parameter)
    return lm


def save_tokenizer(folder, size=0, start="<s>", at=None):
    """One token for each character. `size` fills it up, and `at` gives further tokens their ids."""
    from tokenizers import Tokenizer, decoders, models, processors
    from transformers import PreTrainedTokenizerFast

    names = [*map(chr, range(32, 127))]
    names += [f"<filler {n}>" for n in range(len(names), size or len(names) + 1)]
    at = at or {start: len(names) - 1}
    for name, number in at.items():
        names[number] = name
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    tokenizer.post_processor = processors.TemplateProcessing(f"{start} $A", None, [(start, at[start])])
    tokenizer.add_special_tokens(list(at))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=start).save_pretrained(folder)


def save_lm(folder, tied=True, **more):
    """As many published models, it has 16-bit weights, and some rows that no token has."""
    save_tokenizer(folder)
    tiny_lm(vocab_size=100, tie_word_embeddings=tied, **more).bfloat16().save_pretrained(folder)
    return folder


def save_snac(folder, **more):
    from snac import SNAC

    config = {"sampling_rate": 24000, "encoder_dim": 2, "encoder_rates": [2, 4, 8, 8], "decoder_dim": 16}
    config |= {"decoder_rates": [8, 8, 4, 2], "attn_window_size": None, "codebook_size": 4096}
    config |= {"vq_strides": [4, 2, 1], **more}
    folder.mkdir()
    torch.manual_seed(0)
    weights = SNAC(**config).state_dict()
    weights = {key: 0 * value if key.endswith("bias") else value for key, value in weights.items()}
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_mimi(folder, seed=0):
    from transformers import MimiConfig, MimiModel

    torch.manual_seed(seed)
    sizes = {"num_filters": 2, "codebook_size": 16, "codebook_dim": 8, "num_quantizers": 4}
    sizes |= {"vector_quantization_hidden_dimension": 8, "upsample_groups": 16, "head_dim": 8}
    model = MimiModel(MimiConfig(**SIZES | sizes))
    for name, buffer in model.named_buffers():
        if name.endswith("embed_sum"):
            buffer.copy_(F.normalize(torch.randn_like(buffer)))
    model.save_pretrained(folder)
    return folder


def arguments(root, pretrained):
    """For `runs.fit`: the recipe codec_lm on the corpora `train` and `cv` in `root`, with the toy codec."""
    words = ["--config", "codec_lm", "--device=cpu", "--train_data", root / "train", "--cv_data", root / "cv"]
    words += [
        f"model.pretrained={pretrained}",
        f"codec={{name: '{TOY}', codebooks: 2}}",
        "data.max_frames=400",
    ]
    words += ["listening.utterances=0", "speaker_encoder.weights=untrained"]
    settings = "precision=fp32 batches_per_step=3 max_steps=6 save_per_step=2 scheduler_conf.warmup_steps=1"
    return [*map(str, words), *(f"train_conf.{setting}" for setting in settings.split())]


def corpora(root):
    runs.kaldi_subset(root / "train", 9)
    runs.kaldi_subset(root / "cv", 36, 2)
    return root
