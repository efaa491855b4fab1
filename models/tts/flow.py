"""This model turns text into a mel by conditional flow matching, in the voice of a speaker embedding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.length_groups import equal_groups, map_groups
from lockstep.row_random import RowRandom

from ..config import FlowConfig
from ..errors import ModelError
from ..layers.basic import Linear
from .acoustic import AcousticModel, Batch, Device, Synthesis
from .aligner import Layout, squared_error

_TIME_FEATURES = 32
_RESIDUAL_STD = 0.5  # roughly how far a standardised mel lies from its token's mean


class FlowInputs(NamedTuple):
    """These are the arguments of one call of `synthesize`."""

    text: Tensor
    embedding: Tensor
    steps: int
    guidance: float
    temperature: float
    speed: float
    seed: int


class FlowMatchingTTS(AcousticModel):
    """This learns the velocity along straight lines from noise (time 0) to the standardised mel (time 1)."""

    def __init__(self, config: FlowConfig, *, vocab_size: int, n_mels: int, embedding_dim: int) -> None:
        super().__init__(
            config,
            vocab_size=vocab_size,
            n_mels=n_mels,
            decoder_inputs=2 * n_mels,
            embedding_dim=embedding_dim,
        )
        width = config.encoder.width
        self.config = config
        self.speaker = nn.Sequential(Linear(embedding_dim, width), nn.SiLU(), Linear(width, width))
        self.time = Linear(_TIME_FEATURES, width, gain=2.0)

    def forward(self, batch: Batch, device: Device) -> dict[str, Tensor]:
        """Return the losses per frame. With `batch["seeds"]` they are a fixed function of each utterance."""
        random = self._random(batch, device)
        voice = self._voice(batch, device, random if self.training else None)
        mel, layout, sums = self._align(batch, voice)
        examples = mel.shape[0]
        if batch.get("seeds") is not None and not self.training:
            draws = self.config.cv_draws
            seeded = _opaque_noise if torch.compiler.is_compiling() else _draw_noise
            noises = seeded(batch["seeds"], batch["mel_lengths"], draws, mel.shape[1], mel.shape[2])
            errors = [
                self._flow_error(mel, noise, mel.new_full((examples,), (draw + 0.5) / draws), layout, voice)
                for draw, noise in enumerate(noises.to(mel.device))
            ]
            flow = torch.stack(errors).mean(0)
        else:
            time = random.uniform("time").to(mel.device, non_blocking=True) ** self.config.time_power
            if self.training and self.config.condition_dropout:
                keep = random.uniform("condition") >= self.config.condition_dropout
                layout, voice = _keep_condition(layout, voice, keep.to(mel.device, non_blocking=True))
            flow = self._flow_error(mel, random.normal("noise", *mel.shape[1:]), time, layout, voice)
        return self._report({"flow_loss": flow, **sums}, layout)

    def synthesize(
        self,
        text: Tensor,
        embedding: Tensor,
        *,
        steps: int = 16,
        guidance: float = 1.0,
        temperature: float = 0.7,
        speed: float = 1.0,
        seed: int = 0,
    ) -> Synthesis:
        """Speak text (L,) in the voice of an embedding (D,), by Euler steps. Call it in eval mode.

        `guidance` is how far to go beyond the conditioned velocity, away from that with the condition
        dropped: 0 is none. `temperature` scales the starting noise. The global random state is left alone.
        """
        inputs = FlowInputs(text, embedding, steps, guidance, temperature, speed, seed)
        return self.synthesize_many([inputs])[0]

    @torch.no_grad()
    def synthesize_many(self, inputs: Sequence[FlowInputs]) -> list[Synthesis]:
        """Return what `synthesize` gives for each, to rounding."""
        for each in inputs:
            self._check(each)
        return map_groups(self._solve, inputs, equal_groups([(x.steps, x.guidance > 0) for x in inputs]))

    def _check(self, inputs: FlowInputs) -> None:
        if inputs.steps < 1:
            raise ModelError(f"steps must be at least 1, not {inputs.steps}")
        for name, value in (("guidance", inputs.guidance), ("temperature", inputs.temperature)):
            if not 0 <= value < math.inf:
                raise ModelError(f"{name} must be 0 or more, not {value}")
        if inputs.guidance and not self.config.condition_dropout:
            raise ModelError("a model trained with condition_dropout 0 cannot be guided; set guidance to 0")
        if inputs.embedding.ndim != 1:
            raise ModelError(f"the speaker embedding must be one vector, not {tuple(inputs.embedding.shape)}")

    def _solve(self, inputs: list[FlowInputs]) -> list[Synthesis]:
        """All `inputs` have the same steps, and all or none are guided."""
        device, steps = self.mel_mean.device, inputs[0].steps

        def decode(rows: list[int], frames: list[int], layout: Layout, voice: Tensor) -> Tensor:
            own, n_mels = [inputs[row] for row in rows], layout.prior.shape[2]
            noises = [
                each.temperature * torch.randn(count, n_mels, generator=_generator(each.seed))
                for each, count in zip(own, frames, strict=True)
            ]
            x = nn.utils.rnn.pad_sequence(noises, batch_first=True).to(device)
            guidance = x.new_tensor([each.guidance for each in own])[:, None, None]
            if own[0].guidance:
                layout, voice = self.with_blank(layout, voice)
            for step in range(steps):
                x = x + self.guided_velocity(x, step / steps, layout, voice, guidance) / steps
            return x

        embeddings = torch.stack([each.embedding.to(device) for each in inputs])
        voice = self.speaker(self._standard_embedding(embeddings))
        return self._synthesize([x.text for x in inputs], voice, [x.speed for x in inputs], decode)

    def with_blank(self, layout: Layout, voice: Tensor) -> tuple[Layout, Tensor]:
        """Double a batch: itself, and then itself with the condition dropped."""
        keep = torch.arange(2 * len(voice), device=voice.device) < len(voice)
        return _keep_condition(Layout(*(torch.cat([x, x]) for x in layout)), voice.repeat(2, 1), keep)

    def guided_velocity(
        self, x: Tensor, time: float | Tensor, layout: Layout, voice: Tensor, guidance: Tensor
    ) -> Tensor:
        """Return the velocity of (B, T, n_mels) at one time. Guidance needs what `with_blank` gives."""
        rows, times = len(x), x.new_zeros(len(voice)) + time
        velocity = self._velocity(x.repeat(len(voice) // rows, 1, 1), times, layout, voice)
        return velocity[:rows] + guidance * (velocity[:rows] - velocity[-rows:])

    def _voice(self, batch: Batch, device: Device, random: RowRandom | None = None) -> Tensor:
        embedding = self._standard_embedding(batch["embedding"].to(device, non_blocking=True))
        if random is not None and self.config.embedding_noise:
            # An utterance's own embedding also tells what was said; noise leaves mostly who said it.
            noise = random.normal("embedding", 1, embedding.shape[1])[:, 0]
            embedding = embedding + self.config.embedding_noise * noise
        return self.speaker(embedding)

    def _flow_error(self, mel: Tensor, noise: Tensor, time: Tensor, layout: Layout, voice: Tensor) -> Tensor:
        x = torch.lerp(noise, mel, time[:, None, None])
        return squared_error(self._velocity(x, time, layout, voice), mel - noise, layout.mask)

    def _velocity(self, x: Tensor, time: Tensor, layout: Layout, voice: Tensor) -> Tensor:
        """Return the velocity (B, T, n_mels) of x (B, T, n_mels) at times (B,), in fp32.

        If the mel were Gaussian about the prior, the velocity would have a closed form. The decoder adds
        only the correction to that, so it starts out close and need not carry the noise through its width.
        """
        t, prior = time[:, None, None], layout.prior.detach()
        spread = ((1 - t).square() + (t * _RESIDUAL_STD).square()).sqrt()
        surprise = (x - t * prior) / spread
        angles = time[:, None] * torch.logspace(0, 1.5, _TIME_FEATURES // 2, device=x.device)
        condition = F.silu(self.time(torch.cat([angles.cos(), angles.sin()], 1)) + voice)
        correction = self.decoder(torch.cat([surprise, prior], 2), layout, condition)
        return prior + ((t * _RESIDUAL_STD**2 + t - 1) * surprise + _RESIDUAL_STD * correction) / spread


def _keep_condition(layout: Layout, voice: Tensor, keep: Tensor) -> tuple[Layout, Tensor]:
    """Blank the encoder states and the voice of the examples where `keep` (B,) is false.

    The prior stays. Guidance then sharpens detail and voice, and does not multiply the coarse level of each
    token, which drives loud parts far out of range.
    """
    return layout._replace(hidden=layout.hidden * keep[:, None, None]), voice * keep[:, None]


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed % 2**64)


def _draw_noise(seeds: Tensor, lengths: Tensor, draws: int, frames: int, n_mels: int) -> Tensor:
    """Return (draws, B, frames, n_mels) on the CPU. An example's part goes by its seed and length alone."""
    noise = torch.zeros(draws, len(seeds), frames, n_mels)
    for row, (seed, length) in enumerate(zip(seeds.tolist(), lengths.tolist(), strict=True)):
        noise[:, row, :length] = torch.randn(draws, length, n_mels, generator=_generator(seed))
    return noise


# As one operator, so that torch.compile does not specialise on every seed and length.
_opaque_noise = torch.library.custom_op("lockstep::draw_noise", _draw_noise, mutates_args=())


@_opaque_noise.register_fake
def _noise_shape(seeds: Tensor, lengths: Tensor, draws: int, frames: int, n_mels: int) -> Tensor:
    return torch.empty(draws, seeds.shape[0], frames, n_mels)
