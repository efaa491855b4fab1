"""This is the package's talker with its code predictor, and the loss that the package lacks."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.conf.loader import RecipeError
from lockstep.executor.memory.blocks import recompute
from lockstep.row_random import RowRandom

from .folder import CONTROL_ROWS, Config
from .package import modeling
from .settings import Qwen3Settings

Batch = Mapping[str, Any]

#: `generate` lets no speech end before it has so many frames.
FEWEST_FRAMES = 2
OFFSETS = "text_offsets.weight"


class Network(nn.Module):
    """The text table, a third of the 0.6B, stays in its file. Its `text_rows` train through an offset each.

    So the other rows take no memory, on a device, in an optimizer or in a checkpoint.
    """

    def __init__(
        self, config: Config, settings: Qwen3Settings, table: Tensor, text_rows: Sequence[int]
    ) -> None:
        super().__init__()
        self._rows_of = lambda ids: table[ids].float()  # A deep copy of the model shares a function.
        self.talker = _talker(config, is_new=settings.pretrained is None)
        self.share, self.predictor_weight = settings.predictor_share, settings.predictor_weight
        talker = self.talker.config
        self.size, self.end = talker.vocab_size - CONTROL_ROWS, talker.codec_eos_token_id
        self.text_offsets = nn.Embedding.from_pretrained(
            torch.zeros(len(text_rows), talker.text_hidden_size), freeze=False
        )
        #: On the host, for each id the number of its offset, or -1.
        self.offset_of = torch.full((len(table),), -1)
        self.offset_of[list(text_rows)] = torch.arange(len(text_rows))
        #: LoRA trains these in full.
        self.untrained_keys: list[str] = []
        self.independent_rows = not (
            talker.attention_dropout or talker.code_predictor_config.attention_dropout
        )
        for layer in (*self.talker.model.layers, *self.talker.code_predictor.model.layers):
            recompute(layer, settings.activation_checkpointing)

    def forward(self, batch: Batch, device: torch.device) -> dict[str, Tensor]:
        """Return the talker's loss per first code and end mark, plus the weighted loss of the predictor.

        A clip's chosen frames stand for all of it, so each row's loss depends on that row alone.
        """
        moved = partial(Tensor.to, device=device, non_blocking=True)
        frames, rows = batch["frames"], torch.arange(len(batch["frames"]))
        counts = (frames * self.share).ceil().long() if self.training else frames
        chosen = _spread(frames, counts, RowRandom(batch, device).uniform("frames"))
        first, first_targets, rest = self.logits(batch, device, chosen)
        losses = F.cross_entropy(first, first_targets, reduction="none")
        targets = moved(batch["targets"])[moved(chosen), 1:]
        later = F.cross_entropy(rest.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)

        def row_sums(values: Tensor, owners: Tensor) -> Tensor:
            return values.new_zeros(len(rows)).index_add(0, moved(owners), values)

        weights = moved(frames + 1.0)
        talker = row_sums(losses, torch.cat([rows.repeat_interleave(frames), rows]))
        predictor = row_sums(later.mean(1), rows.repeat_interleave(counts)) * weights / moved(counts)
        sums, weight = talker + self.predictor_weight * predictor, weights.sum()
        return {
            "loss": sums.sum() / weight,
            "talker_loss": talker.detach().sum() / weight,
            "predictor_loss": predictor.detach().sum() / weight,
            "accuracy": (first.argmax(1) == first_targets).sum() / weight,
            "weight": weight,
            "per_example": sums.detach() / weights,
            "per_example_weight": weights,
        }

    def log_probabilities(self, batch: Batch, device: torch.device, temperature: float) -> list[Tensor]:
        """Return each row's log-probabilities as `sample` draws: its codes past `given`, then any end."""
        moved = partial(Tensor.to, device=device, non_blocking=True)
        frames, ended = batch["frames"], batch["ends"] >= 0
        numbers = torch.cat([torch.arange(count) for count in frames.tolist()])
        numbers -= batch["given"].repeat_interleave(frames)
        chosen, counts = (numbers >= 0).nonzero()[:, 0], frames - batch["given"]
        first, targets, rest = self.logits(batch, device, chosen)
        first = self.valid(first, moved(torch.cat([numbers, counts[ended]]) >= FEWEST_FRAMES))
        first = -F.cross_entropy(first / temperature, targets.clamp(max=self.size), reduction="none")
        later = moved(batch["targets"])[moved(chosen), 1:]
        later = (rest / temperature).log_softmax(2).gather(2, later[..., None])[..., 0]
        codes = torch.cat([first[moved(chosen), None], later], 1).split(counts.tolist())
        ends = first[len(numbers) :].split(ended.long().tolist())
        return [torch.cat([own.flatten(), end]) for own, end in zip(codes, ends, strict=True)]

    def logits(self, batch: Batch, device: torch.device, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the talker's logits and its targets, for all frames and then the ends, and the predictor's.

        Those are (M, codebooks - 1, size), for the frames `chosen` (M,).
        """
        moved = partial(Tensor.to, device=device, non_blocking=True)
        inputs, codes = self.embed(batch, device)
        states = _through(self.talker.model, inputs, position_axes=(3, 1)).flatten(0, 1)
        rows = (batch["ends"] >= 0).nonzero()[:, 0]
        # This is the one shift. The state before a frame predicts all its codes, in both networks.
        before = torch.cat([batch["places"] - 1, rows * inputs.shape[1] + batch["ends"][rows]])
        states, chosen = states.index_select(0, moved(before)), moved(chosen)
        targets = F.pad(moved(batch["targets"])[:, 0], (0, len(rows)), value=self.end)

        predictor = self.talker.code_predictor
        inputs = torch.cat([states[:, None], F.pad(codes[:, :-1], (0, 0, 0, 0, 0, len(rows)))], 1)
        inputs = predictor.small_to_mtp_projection(inputs.index_select(0, chosen))
        inner = _through(predictor.model, inputs, position_axes=(1,)).unbind(1)[1:]
        rest = torch.stack([head(each) for head, each in zip(predictor.lm_head, inner, strict=True)], 1)
        return self.talker.codec_head(states).float(), targets, rest.float()

    def embed(self, batch: Batch, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the talker's input (B, T, D), and the embeddings (N, codebooks, D) of the frames' codes."""
        moved = partial(Tensor.to, device=device, non_blocking=True)
        controls, codes = moved(batch["controls"]), moved(batch["codes"])
        codes = torch.stack([table(each) for table, each in zip(self.tables, codes.T, strict=True)], 1)
        side = (self.tables[0](controls.clamp(min=0)) * (controls >= 0)[..., None]).flatten(0, 1)
        side = side.index_copy(0, moved(batch["places"]), codes.sum(1).to(side.dtype))
        if "voices" in batch:
            side = side.index_copy(0, moved(batch["voice_places"]), moved(batch["voices"]).to(side.dtype))
        text = F.embedding(moved(batch["text"]), self.embed_text(batch["text_ids"], device))
        return side.view(text.shape) + text, codes

    def embed_text(self, ids: Tensor, device: torch.device) -> Tensor:
        """Return the text side (U, D) for ids (U,) on the host."""
        moved = partial(Tensor.to, device=device, non_blocking=True)
        offsets = self.offset_of[ids]
        own = (offsets >= 0).nonzero()[:, 0]
        rows = moved(self._rows_of(ids))
        return self.talker.text_projection(
            rows.index_add(0, moved(own), self.text_offsets(moved(offsets[own])))
        )

    @property
    def tables(self) -> list[nn.Module]:
        """The embedding table of each codebook."""
        return [self.talker.model.codec_embedding, *self.talker.code_predictor.model.codec_embedding]

    def valid(self, logits: Tensor, may_end: Tensor) -> Tensor:
        """Narrow the talker's logits to (N, size + 1): the codes, and where `may_end` (N,) the end mark."""
        return torch.cat([logits[:, : self.size], logits[:, self.end].where(may_end, -math.inf)[:, None]], 1)


def _talker(config: Config, is_new: bool) -> Any:
    """Build the talker. Pretrained weights are left unset, since filling them takes time and memory."""
    package = modeling()
    from transformers.modeling_utils import no_init_weights  # type: ignore[attr-defined]

    try:
        settings = package.Qwen3TTSTalkerConfig(**config["talker_config"])
        if settings.sliding_window or settings.code_predictor_config.sliding_window:
            raise ValueError("it has a sliding window, which no published model has")
        settings._attn_implementation = "sdpa"
        # Its sequences have 16 positions, for which the fused kernel takes four times as long on a CPU.
        settings.code_predictor_config._attn_implementation = "eager"
        with nullcontext() if is_new else no_init_weights():
            talker = package.Qwen3TTSTalkerForConditionalGeneration(settings)
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError, ArithmeticError) as error:
        raise RecipeError(f"Cannot build Qwen3-TTS's talker: {error!r:.300}. Check model.config.") from None
    del talker.model.text_embedding
    return talker


def _through(stack: Any, inputs: Tensor, position_axes: tuple[int, ...]) -> Tensor:
    """Run a stack of layers over (B, T, D). Its own forward would give the fused attention a slow mask."""
    positions = torch.arange(length := inputs.shape[1], device=inputs.device).expand(*position_axes, -1)
    rotation = stack.rotary_emb(inputs, positions)
    mask = None
    if stack.config._attn_implementation == "eager":
        mask = inputs.new_full((1, 1, length, length), -math.inf).triu(1)
    for layer in stack.layers:
        inputs = layer(inputs, attention_mask=mask, position_embeddings=rotation)[0]
    return stack.norm(inputs)


def _spread(frames: Tensor, counts: Tensor, starts: Tensor) -> Tensor:
    """Return the flat numbers of `counts` of each row's `frames`, at even steps from a start below 1."""
    rows = torch.arange(len(frames)).repeat_interleave(counts)
    steps = torch.arange(len(rows)) - (counts.cumsum(0) - counts)[rows]
    shifts = (starts.double() * frames).long()
    return (frames.cumsum(0) - frames)[rows] + (steps * frames[rows] + shifts[rows]) // counts[rows]
