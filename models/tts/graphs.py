"""These modules synthesise with no loop and no shape that depends on a value, so they can be exported.

The caller runs `EncoderGraph`, draws noise for as many frames as the durations add up to, and then calls the
decoder: once for a regression, and once per Euler step for a flow.
"""

from torch import Tensor, nn

from .aligner import lay_out
from .flow import FlowMatchingTTS
from .regression import LABELS, MelRegression


class EncoderGraph(nn.Module):
    def __init__(self, model: FlowMatchingTTS | MelRegression) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, voice: Tensor, speed: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Turn ids (L,) and an embedding (D,) or label ids (3,) into durations (L,), hidden, means, style."""
        if isinstance(self.model, FlowMatchingTTS):
            batch = {"embedding": voice[None]}
        else:
            batch = {f"{name}_id": voice[number, None] for number, name in enumerate(LABELS)}
        style = self.model._voice(batch, ids.device)
        hidden, means, ends = self.model.aligner.predict_ends(ids[None], ids[None] >= 0, style, speed)
        ends = ends[0].long()
        return ends - nn.functional.pad(ends, (1, 0))[:-1], hidden[0], means[0], style[0]


class FlowStepGraph(nn.Module):
    def __init__(self, model: FlowMatchingTTS) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        x: Tensor,
        durations: Tensor,
        hidden: Tensor,
        means: Tensor,
        style: Tensor,
        step: Tensor,
        steps: Tensor,
        guidance: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Take x (T, n_mels) through step `step` of `steps`, and return it also as a log-mel."""
        model = self.model
        layout, voice = lay_out(hidden[None], means[None], durations[None], x.shape[0]), style[None]
        if model.config.condition_dropout:
            layout, voice = model.with_blank(layout, voice)
        x = x + model.guided_velocity(x[None], step / steps, layout, voice, guidance)[0] / steps
        return x, model._raw_mel(x)


class RegressionGraph(nn.Module):
    def __init__(self, model: MelRegression) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, durations: Tensor, hidden: Tensor, means: Tensor, style: Tensor) -> Tensor:
        """Return the log-mel. Of x (T, n_mels), only the shape counts."""
        layout = lay_out(hidden[None], means[None], durations[None], x.shape[0])
        return self.model._raw_mel(self.model._decode(layout, style[None])[0])
