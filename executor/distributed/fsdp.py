"""FSDP2: each rank holds a slice, along the first dimension, of every parameter and of its moments."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ..errors import ExecutorError
from .ranks import Ranks
from .strategy import Pass, Reduced, Replicas


def is_sharded(value: Any) -> bool:
    # The module takes a second to import, and no DTensor can exist before someone else has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_part(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def cut_like(whole: torch.Tensor, like: Any) -> torch.Tensor:
    """`whole`, sliced as `like` is. It needs no communication."""
    if not is_sharded(like):
        return whole
    mesh = like.device_mesh
    rows = -(-len(whole) // mesh.size())
    part = whole[mesh.get_local_rank() * rows :][:rows].to(like.device, copy=True)
    return type(like).from_local(part, mesh, like.placements, shape=like.shape, stride=like.stride())


def shard(model: nn.Module, ranks: Ranks, before: Callable[[nn.Module], None] = lambda part: None) -> None:
    """Shard the model's blocks, then the rest. Build the optimizer afterwards.

    `before` gets each part just ahead of its turn, to give it memory and values.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(ranks.device.type, (ranks.world_size,))
    for part in (*blocks_of(model), model):
        before(part)
        fully_shard(part, mesh=mesh)


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The repeated layers of a model: the members of its outermost ModuleLists."""
    blocks = []
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            blocks += [child] if any(True for _ in child.parameters()) else []
        else:
            blocks += blocks_of(child)
    return blocks


class ShardedReplicas(Replicas):
    """Every forward gathers parameters and every backward reduces, so all ranks run equally many."""

    sharded = True

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        super().__init__(model, ranks)
        self.gradient_factor = ranks.world_size
        for name, parameter in model.named_parameters():
            placements: Any = getattr(parameter, "placements", ())
            if len(placements) != 1 or not placements[0].is_shard(0):
                raise ExecutorError(
                    f"Parameter {name} is not sharded along its first dimension over all ranks. "
                    "Call fully_shard on the whole model, with a one-dimensional mesh."
                )
        self._numbers = {name: number for number, (name, _) in enumerate(model.named_parameters())}
        self._watched: set[str] = set()
        self._real_uses, self._all_uses = [0] * len(self._numbers), [0] * len(self._numbers)
        self._is_real = False
        self._first_calls: dict[nn.Module, Any] = {}

    def passes(self, batches: list[tuple[int, Any]], counts: list[int]) -> list[Pass]:
        # The stand-in comes from this very step: an older batch with a NaN would spoil this one too.
        stand_in = batches[0][1] if batches else None
        if max(counts) and not min(counts):
            lent = self.ranks.broadcast_object(_on_cpu(stand_in), counts.index(max(counts)))
            stand_in = stand_in if batches else lent
        real = [Pass(*each) for each in batches]
        return real + [Pass(None, stand_in)] * (max(counts) - len(real)) or [Pass(None, None)]

    def forward(self, batch: Any, real: bool = True) -> Any:
        self._is_real = real
        if batch is None:  # No rank has a batch.
            return {"loss": torch.zeros((), device=self.ranks.device, requires_grad=True), "weight": 0}
        return self.call(batch)

    def call(self, batch: Any) -> Any:
        # FSDP would move each tensor that it finds in the batch to the device, and wait for every copy.
        with self.model.register_forward_pre_hook(lambda _, inputs: (batch, *inputs[1:])):
            return self.model(None, self.ranks.device)

    def last_backward(self, loss: torch.Tensor, weight: torch.Tensor) -> Reduced:
        reduced = super().last_backward(loss, weight)
        self._drop_unused_gradients()
        return reduced

    def _drop_unused_gradients(self) -> None:
        """Drop the zero gradients of parameters that no real batch has used, as DDP does."""
        count, world_size = len(self._numbers), self.ranks.world_size
        uses = self.ranks.all_sum(self._real_uses + self._all_uses)
        if not self._pads_gradients and uses[count:] != [each * world_size for each in self._all_uses]:
            raise ExecutorError(
                "The ranks have used different parameters, which FSDP in this torch cannot reduce. "
                "Upgrade torch, or use every parameter in every forward."
            )
        for parameter, used in zip(self.model.parameters(), uses[:count], strict=True):
            if not used:
                parameter.grad = None
        self._real_uses, self._all_uses = [0] * count, [0] * count

    def after_evaluation(self) -> None:
        for unit in self._units():
            unit.reshard()

    def _units(self) -> list[Any]:
        from torch.distributed.fsdp import FSDPModule

        return [module for module in self.model.modules() if isinstance(module, FSDPModule)]

    @property
    def _pads_gradients(self) -> bool:
        return hasattr(self.model, "set_reduce_scatter_unused_params")

    def _wrap(self) -> None:
        for unit in self._units():
            if self._pads_gradients:
                unit.set_reduce_scatter_unused_params(True, recurse=False)
            self._first_calls[unit] = unit.register_forward_pre_hook(self._watch_gathered)

    def _watch_gathered(self, unit: nn.Module, inputs: Any) -> None:
        """Autograd works on the gathered parameters, which can be reached only during a forward."""
        self._first_calls.pop(unit).remove()
        for name, parameter in self.model.named_parameters():
            if name not in self._watched and parameter.requires_grad and not is_sharded(parameter):
                self._watched.add(name)
                parameter.register_post_accumulate_grad_hook(partial(self._note_use, self._numbers[name]))

    def _note_use(self, number: int, parameter: torch.Tensor) -> None:
        self._real_uses[number] += self._is_real
        self._all_uses[number] += 1


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.cpu()
    if type(value) is dict:
        return {key: _on_cpu(item) for key, item in value.items()}
    return type(value)(map(_on_cpu, value)) if type(value) in (list, tuple) else value


def replicas_of(model: nn.Module, ranks: Ranks) -> Replicas:
    if any(map(is_sharded, model.parameters())):
        return ShardedReplicas(model, ranks)
    return Replicas(model.to(ranks.device), ranks)
