"""This module knows what each of CosyVoice's models reads of a batch, its denominator, and its weights."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.executor.checkpoint.weights_files import some_of
from lockstep.executor.memory.host import page_out
from lockstep.models.lm.preference import TokenScoring
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.networks import extend

from .fast import flow as fast_flow
from .fast import llm as fast_llm
from .llm_scores import denominator, score, with_targets

log = logging.getLogger("lockstep.tools")

Batch = Mapping[str, Any]
Result = dict[str, Any]


@dataclass(frozen=True)
class PartSpec:
    #: The version of its speech tokens, where the class tells.
    version: int | None
    #: Of `speech_token`, `embedding`, `speech_feat`, `instruct` and `whisper_feat`.
    reads: frozenset[str]

    @property
    def onnx_files(self) -> dict[str, str]:
        """The patterns of the files that compute what a corpus lacks."""
        return {"speech_token": f"speech_tokenizer_v{self.version or ''}*.onnx", "embedding": "campplus.onnx"}


QWEN_LLMS = ("Qwen2LM", "CosyVoice3LM")
CAUSAL_FLOWS = ("CausalMaskedDiffWithXvec", "CausalMaskedDiffWithDiT")
_FLOW = ("speech_token", "embedding", "speech_feat")
#: By class. Any other is taken to read all that the pipeline makes.
PARTS = {
    "TransformerLM": PartSpec(1, frozenset({"speech_token", "embedding"})),
    "Qwen2LM": PartSpec(2, frozenset({"speech_token"})),
    "CosyVoice3LM": PartSpec(3, frozenset({"speech_token", "instruct"})),
    "MaskedDiffWithXvec": PartSpec(1, frozenset(_FLOW)),
    "CausalMaskedDiffWithXvec": PartSpec(2, frozenset(_FLOW)),
    "CausalMaskedDiffWithDiT": PartSpec(3, frozenset(_FLOW)),
    "HiFiGan": PartSpec(None, frozenset({"speech_feat"})),
}
_OLD_WEIGHT_NORM = {
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}


def spec_of(model: nn.Module, part: str, run_all_stages: bool) -> PartSpec:
    known = PARTS.get(type(model).__name__) if type(model).__module__.startswith("cosyvoice.") else None
    if known is not None and not run_all_stages:
        return known
    everything = {"embedding", "speech_feat", "whisper_feat", *["speech_token"] * (part != "hifigan")}
    return PartSpec(known.version if known else None, (known.reads if known else frozenset()) | everything)


def version_of(kind: str) -> int | None:
    """Return the version of CosyVoice that has a class of this name."""
    return PARTS[kind].version if kind in PARTS else None


def text_table_size(llm: nn.Module) -> int | None:
    """Return the number of text tokens that an llm has rows for, or None if its table is not to be found."""
    tables = (
        module.num_embeddings
        for name, module in llm.named_modules()
        if isinstance(module, nn.Embedding) and name.partition(".")[0] in ("text_embedding", "llm")
    )
    return next(tables, None)


class Part(nn.Module):
    """This mixin has a model report its loss's denominator, and may replace its forward by a faster one."""

    uses_fast_forward = False

    def own_forward(self, batch: Batch, device: torch.device) -> Result:
        """Run the forward of CosyVoice's class."""
        return super().forward(batch, device)


class Flow(Part):
    def forward(self, batch: Batch, device: torch.device) -> Result:
        if self.uses_fast_forward:
            return fast_flow.forward(self, batch, device)
        return {"weight": float(batch["speech_feat_len"].sum()), **self.own_forward(batch, device)}


class Gan(Part):
    unshipped_keys: Sequence[str] = ("discriminator",)
    #: Each checkpoint has another discriminator, or none, so `score` compares vocoders by their mel loss.
    reports_mel_loss = False

    def forward(self, batch: Batch, device: torch.device) -> Result:
        result = {"weight": len(batch["utts"]), **self.own_forward(batch, device)}
        if not (self.reports_mel_loss and "loss_mel" in result):
            return result
        kept: Result = {key: result[key] for key in ("loss_mel", "loss_f0", "weight") if key in result}
        return {"loss": result["loss_mel"], **kept}


class Llm(Part):
    criterion_ce: Any

    def forward(self, batch: Batch, device: torch.device) -> Result:
        if self.training and not self.uses_fast_forward:
            return with_targets(self, batch, device, self.own_forward)[0]
        result, sums, counts = self.scored(batch, device)
        # With label smoothing, the loss is not made of these sums.
        if getattr(self.criterion_ce, "smoothing", False):
            return result
        weights = counts if self.criterion_ce.normalize_length else torch.ones_like(counts)
        return result | {"per_example": -sums / weights, "per_example_weight": weights}

    def scored(self, batch: Batch, device: torch.device) -> tuple[Result, Tensor, Tensor]:
        """Return the result, (B,) each row's summed log-probability of its targets, and (B,) their number."""
        if self.uses_fast_forward:
            return fast_llm.score(self, batch, device)
        return score(self, batch, device, self.own_forward)


def drop_text_head(model: Any) -> bool:
    """Keep a known llm from scoring its 152,000 text tokens at each position, since nothing reads them."""
    if is_known := type(model).__name__ in QWEN_LLMS:
        model.llm.model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :0])
    return is_known


def prepared(model: Any, part: str, scoring: bool) -> nn.Module:
    """Return the model with its mixin, ready to train. Its keys and its class's name stay as they are."""
    model.float().train()  # transformers gives its models in eval mode, and perhaps in bf16.
    if drop_text_head(model):
        model.llm.model.config.use_cache = False  # Or a training forward would fill a cache for decoding.
    if part == "hifigan":
        extend(model, Gan).reports_mel_loss = scoring
    elif part == "flow":
        extend(model, Flow)
    elif "criterion_ce" in dict(model.named_children()):  # An llm of another make reports its own weight.
        extend(model, Llm)
    return model


def _weight_of(model: Any, batch: Batch) -> float:
    """Return the loss's denominator, by having version 2 lay the batch out with zeros for embeddings."""
    if model.uses_fast_forward:
        return fast_llm.weight_of(model, batch)
    mark = torch.zeros(1, 1, model.llm_input_size)
    text, speech = (
        (batch[key], mark.expand(*batch[key].shape, -1), batch[f"{key}_len"])
        for key in ("text_token", "speech_token")
    )
    return float(denominator(model, model.prepare_lm_input_target(mark, *text, mark, *speech)[0]))


TOKEN_SCORING = TokenScoring(Llm.scored, _weight_of)


def with_present_names(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Vocoders that were saved with torch's earlier `weight_norm` name its two tensors differently."""
    return {
        next(
            (key.removesuffix(old) + new for old, new in _OLD_WEIGHT_NORM.items() if key.endswith(old)), key
        ): value
        for key, value in weights.items()
    }


def fitted(weights: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return stored weights under the keys of the state dict `own`. A vocoder is a GAN's generator."""
    if not any(key.startswith("generator.") for key in weights) and any(
        k.startswith("generator.") for k in own
    ):
        weights = {f"generator.{key}": value for key, value in weights.items()}
    renamed = with_present_names(weights)
    return {old if old in own else new: weights[old] for old, new in zip(weights, renamed, strict=True)}


def load_leniently(model: nn.Module, weights: Mapping[str, Tensor], path: Path) -> None:
    """Load what fits, name every key that is not loaded, and refuse a file of another model."""
    own = model.state_dict()
    shared = [key for key in own if key in weights]
    shapes = [
        f"{key} is {tuple(getattr(weights[key], 'shape', ()))} there and {tuple(own[key].shape)} here"
        for key in shared
        if getattr(weights[key], "shape", None) != own[key].shape
    ]
    # A GAN may start from its generator alone.
    sizes = {key: value.numel() for key, value in own.items() if not key.startswith("discriminator.")}
    filled = [size for key, size in sizes.items() if key in weights]
    share = sum(filled) / sum(sizes.values())
    if shapes or min(share, len(filled) / len(sizes)) <= 0.5:
        few = f"it has {len(filled)} of the model's {len(sizes)} keys, with {share:.0%} of its parameters"
        raise UsageError(
            f"{path} does not fit this model: {some_of(shapes) if shapes else few}. Give the file of the "
            "part that --model names, from a model of the version that --config builds."
        )
    for key in shared:
        own[key].copy_(weights[key])
        page_out(weights[key])  # Or the file and the model would both be in memory, whole.
    for keys, message in (
        ([key for key in own if key not in weights], "%s lacks %d keys, which stay as they were built: %s"),
        ([key for key in weights if key not in own], "%s has %d keys that the model lacks: %s"),
    ):
        if keys and log.isEnabledFor(logging.INFO):  # That is on rank 0.
            log.warning(message, path, len(keys), ", ".join(keys))
