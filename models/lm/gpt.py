"""This is a causal transformer that predicts the next token."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import GPTConfig
from ..errors import ModelError
from ..layers.basic import Linear, weight_flops
from ..layers.transformer import Transformer

IGNORED = -100
TokenBatch = Mapping[str, Any] | Sequence[Tensor]


class GPT(nn.Module):
    """A GPT takes `(x, y)`, where y[t] follows x[t], or a dict of `input_ids` and optional `labels`.

    In a dict the labels line up with the inputs and are shifted here, as in Hugging Face's models.
    Targets of -100 are ignored, and so are those where an optional `attention_mask` is 0; pad on the right.
    """

    growing_keys = ("head.weight",)

    def __init__(self, config: GPTConfig, *, vocab_size: int) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(vocab_size, config.width)
        self.transformer = Transformer(config, causal=True, checkpointing=config.activation_checkpointing)
        self.head = Linear(config.width, vocab_size, gain=0.25, bias=False)

    def forward(self, batch: TokenBatch, device: torch.device | str) -> dict[str, Tensor]:
        """Return the loss and the accuracy per target token."""
        inputs = _inputs(batch).to(device, non_blocking=True)
        if inputs.shape[1] > self.config.context:
            raise ModelError(
                f"a batch has {inputs.shape[1]} input tokens a row, but the model's context is "
                f"{self.config.context}; shorten the rows or raise the context"
            )
        targets = _targets(batch, device)
        if targets.shape != inputs.shape:
            raise ModelError(
                f"inputs {tuple(inputs.shape)} and targets {tuple(targets.shape)} differ in shape"
            )
        return token_report(self.logits(inputs), targets.long(), per_example=not self.training)

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return perplexity_of(means)

    def logits(self, tokens: Tensor) -> Tensor:
        """Turn tokens (B, T) into scores (B, T, vocab_size) for the token after each."""
        return self.head(self.transformer(self.embedding(tokens.long())))

    @torch.no_grad()
    def generate(
        self, prompt: Tensor, max_new_tokens: int, *, temperature: float = 1.0, top_k: int = 0, seed: int = 0
    ) -> Tensor:
        """Continue a prompt (P,) and return the new tokens (max_new_tokens,). Call it in eval mode."""
        if prompt.ndim != 1 or len(prompt) == 0:
            raise ModelError(f"the prompt must be one row of at least one token, not {tuple(prompt.shape)}")
        check_ids("prompt token", prompt, self.embedding.num_embeddings)
        sampler = Sampler(max_new_tokens, temperature, top_k, seed)
        tokens = prompt.to(self.head.weight.device).long()
        for _ in range(max_new_tokens):
            hidden = self.transformer(self.embedding(tokens[None, -self.config.context :]))
            tokens = F.pad(tokens, (0, 1), value=sampler.draw(self.head(hidden[0, -1])))
        return tokens[len(prompt) :]

    def flops(self, batch: TokenBatch) -> float:
        """Return the operations in the products of one training forward and backward."""
        examples, length = _inputs(batch).shape
        return self.transformer.flops(examples, length) + weight_flops(examples * length, self.head)


class Sampler:
    """A Sampler draws from a generator of its own.

    Temperature 0 takes the likeliest; `top_k` 0 allows all.
    """

    def __init__(self, max_new_tokens: int, temperature: float, top_k: int, seed: int) -> None:
        for name, value in (
            ("max_new_tokens", max_new_tokens),
            ("temperature", temperature),
            ("top_k", top_k),
        ):
            if not 0 <= value < math.inf:
                raise ModelError(f"{name} must be 0 or more, not {value}")
        self.max_new_tokens = max_new_tokens
        self.temperature = temperature
        self.top_k = top_k
        self.generator = torch.Generator().manual_seed(seed % 2**64)

    def draw(self, logits: Tensor) -> int:
        """Draw one token from scores (V,)."""
        logits = logits.cpu().double()
        if not logits.isfinite().all():
            raise ModelError("the model's scores are not finite; check the weights")
        if self.temperature == 0:
            return int(logits.argmax())
        values, tokens = logits.topk(min(self.top_k or len(logits), len(logits)))
        chances = ((values - values[0]) / self.temperature).softmax(0)
        return int(tokens[torch.multinomial(chances, 1, generator=self.generator)])


def check_ids(what: str, ids: Tensor, count: int) -> None:
    """Refuse ids outside 0..count - 1. It reads the values, so it waits for a GPU."""
    if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < count:
        raise ModelError(
            f"{what} ids run from {int(ids.min())} to {int(ids.max())}, but the model knows 0..{count - 1}; "
            "use the tokenizer that the model was set up for"
        )


def perplexity_of(means: Mapping[str, float]) -> dict[str, float]:
    return {"perplexity": math.exp(min(means["loss"], 700.0))}


def token_report(logits: Tensor, targets: Tensor, *, per_example: bool) -> dict[str, Tensor]:
    """Return means over the targets (B, T) that are not ignored, from logits (B, T, V), or zeros for none."""
    losses = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none")
    sums = losses.view_as(targets).sum(1)
    counts = (targets != IGNORED).sum(1).float()
    weight = counts.sum()
    result = {
        "loss": sums.sum() / weight.clamp(min=1),
        "accuracy": (logits.argmax(2) == targets).sum() / weight.clamp(min=1),
        "weight": weight,
    }
    if per_example:
        result |= {"per_example": sums.detach() / counts.clamp(min=1), "per_example_weight": counts}
    return result


def _inputs(batch: TokenBatch) -> Tensor:
    if isinstance(batch, Mapping) and "input_ids" in batch:
        return batch["input_ids"][:, :-1]
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return batch[0]
    raise ModelError("a GPT batch is a pair (inputs, targets) or a dict with 'input_ids'")


def _targets(batch: TokenBatch, device: torch.device | str) -> Tensor:
    if not isinstance(batch, Mapping):
        return batch[1].to(device, non_blocking=True)
    labels = batch["input_ids"] if batch.get("labels") is None else batch["labels"]
    targets = labels.to(device, non_blocking=True)[:, 1:].long()
    if batch.get("attention_mask") is not None:
        targets = targets.masked_fill(
            batch["attention_mask"].to(device, non_blocking=True)[:, 1:] == 0, IGNORED
        )
    return targets
