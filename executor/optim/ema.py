"""An exponential moving average of the trained parameters."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..distributed.fsdp import local_part


class Ema:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model, self._decay = model, decay
        self._live = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.averages = {name: parameter.detach().clone() for name, parameter in self._live.items()}
        self._update = torch.optim.swa_utils.get_ema_multi_avg_fn

    @torch.no_grad()
    def update(self, step: int) -> None:
        # A young average forgets faster, so that it does not cling to the initial weights.
        average = self._update(min(self._decay, (1 + step) / (10 + step)))
        average([*map(local_part, self.averages.values())], [*map(local_part, self._live.values())], None)

    def weights(self) -> dict[str, torch.Tensor]:
        """The model's state dict with the averages in place of the trained parameters."""
        by_identity = {id(parameter): self.averages[name] for name, parameter in self._live.items()}
        state = self._model.state_dict(keep_vars=True)
        return {name: by_identity.get(id(value), value) for name, value in state.items()}

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, parameter in self._live.items():
            live, average = local_part(parameter), local_part(self.averages[name])
            held = live.clone()
            live.copy_(average)
            average.copy_(held)
