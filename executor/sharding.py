"""FSDP2: each rank holds a slice, along the first dimension, of every parameter and of its moments."""

import sys
from typing import Any

import torch
from torch import nn

from executor.errors import ExecutorError
from executor.ranks import Ranks
from executor.replicas import Pass, Replicas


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


def shard(model: nn.Module, ranks: Ranks) -> None:
    """Shard the model's blocks, then the rest. Build the optimizer afterwards."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(ranks.device.type, (ranks.world_size,))
    for block in blocks_of(model):
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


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

    def passes(self, batches: list[tuple[int, Any]], counts: list[int]) -> list[Pass]:
        # The stand-in comes from this very step: an older batch with a NaN would spoil this one too.
        stand_in = batches[0][1] if batches else None
        if max(counts) and not min(counts):
            lent = self.ranks.share(_on_cpu(stand_in), counts.index(max(counts)))
            stand_in = stand_in if batches else lent
        real = [Pass(*each) for each in batches]
        return real + [Pass(None, stand_in)] * (max(counts) - len(real)) or [Pass(None, None)]

    def forward(self, batch: Any) -> Any:
        if batch is None:  # No rank has a batch.
            return {"loss": torch.zeros((), device=self.ranks.device, requires_grad=True), "weight": 0}
        return self.model(batch, self.ranks.device)

    def after_evaluation(self) -> None:
        from torch.distributed.fsdp import FSDPModule

        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _wrap(self) -> None:
        """FSDP reduces the gradients itself."""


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
