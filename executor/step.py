"""The life of one optimizer step."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch

from .batches import Scalar, Uploader, explaining_memory, read_result, utterances_in
from .config import ExecutorConfig
from .distributed.fsdp import local_part
from .distributed.strategy import Replicas
from .join import Group
from .metrics.accumulator import BatchRecord, StepRecord
from .optim.update import Updater
from .seeding import kept_random_state, seed_all

log = logging.getLogger("lockstep.executor")

Frontend = Callable[..., Any]


class Runner:
    """What every forward pass goes through, in training and in CV."""

    def __init__(self, replicas: Replicas, frontend: Frontend | None, config: ExecutorConfig) -> None:
        self.replicas, self.config = replicas, config
        self.device = replicas.ranks.device
        self._upload = Uploader(self.device)
        self._frontend = frontend
        self._frontend_takes_device = frontend is not None and _takes_device(frontend)

    def prepare(self, batch: Any) -> Any:
        if batch is None:
            return None
        batch = self._upload(batch)
        if self._frontend is None:
            return batch
        with torch.no_grad():
            result = (
                self._frontend(batch, self.device) if self._frontend_takes_device else self._frontend(batch)
            )
        return batch if result is None else result

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        precision = self.config.precision
        dtype = torch.float16 if precision == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=enabled and precision != "fp32")

    @contextmanager
    def tf32(self, enabled: bool) -> Iterator[None]:
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        before = None
        with suppress(RuntimeError):  # Raised if the program has set fp32_precision; then its choice stands.
            before = matmul.allow_tf32, cudnn.allow_tf32
        if self.device.type != "cuda" or before is None:
            yield
            return
        matmul.allow_tf32 = cudnn.allow_tf32 = enabled and self.config.tf32
        try:
            yield
        finally:
            matmul.allow_tf32, cudnn.allow_tf32 = before


def _takes_device(frontend: Frontend) -> bool:
    signature = inspect.signature(frontend.forward if isinstance(frontend, torch.nn.Module) else frontend)
    others = list(signature.parameters.values())[1:2]
    return any(p.name == "device" or (p.default is p.empty and p.kind < p.VAR_POSITIONAL) for p in others)


def train_step(
    runner: Runner,
    updater: Updater,
    group: Group,
    epoch: int,
    step: int,
    on_batch: Callable[[Any, Any], None],
) -> StepRecord:
    """Take step number `step` on the weighted mean loss of all ranks' batches. All ranks take part.

    Each batch adds the gradient of `loss * weight`. The sum is divided by the total weight afterwards,
    since that is known only when every rank has run its last forward.
    """
    replicas, config, scale = runner.replicas, runner.config, updater.scale
    ranks = replicas.ranks
    own_weight = torch.zeros((), dtype=torch.float64, device=ranks.device)
    records: list[BatchRecord] = []
    amounts = Counter({"data_wait": group.data_wait, "rank_wait": group.rank_wait})

    replicas.check_unfrozen()
    passes = replicas.passes(group.batches, group.counts)
    for number, (index, batch) in enumerate(passes):
        last = number == len(passes) - 1
        seed_all(ranks.device, config.seed, epoch, -1 if index is None else index)
        with explaining_memory(batch, config.memory_advice), replicas.reducing(last):
            batch = runner.prepare(batch)
            with runner.autocast():
                result = replicas.forward(batch, real=index is not None)
            weight, scalars = read_result(result, batch)
            weight = 0.0 if index is None else weight
            own_weight += weight
            if scale is not None and not scale.started:
                scale.start(max(ranks.all_gather(float(weight))) * sum(group.counts))
            loss = _weighted(result["loss"], weight if scale is None else weight * scale.value)
            if last:
                reduced = replicas.last_backward(loss, own_weight)
            else:
                replicas.backward(loss)
        ranks.watchdog.tick()
        if index is not None:
            records.append(BatchRecord(index, utterances_in(batch), weight, scalars))
            amounts.update(_work_in(batch, replicas.model, ranks.device))
            on_batch(batch, scalars)

    with explaining_memory(passes[-1].batch, config.memory_advice):
        outcome = updater.apply(reduced.weight)
    replicas.settle_buffers(outcome.finite, group.counts)
    return StepRecord(step, records, outcome, reduced.probes, reduced.waited, dict(amounts))


def _weighted(loss: torch.Tensor, factor: Scalar) -> torch.Tensor:
    return loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32)) * factor


def _work_in(batch: Any, model: Any, device: torch.device) -> dict[str, float]:
    # No CPU's peak is known, so a count would be of no use there.
    counts_flops = device.type == "cuda" and callable(getattr(model, "flops", None))
    work = {"flops": float(model.flops(batch))} if counts_flops else {}
    if isinstance(batch, Mapping) and isinstance(batch.get("audio_seconds"), float):
        work["audio_seconds"] = batch["audio_seconds"]
    return work


def probe_memory(runner: Runner, optimizer: torch.optim.Optimizer, batch: Any) -> None:
    """Try the largest batch now rather than hours into the run. It leaves no trace in the run."""
    if batch is None:
        return
    model = runner.replicas.model
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with kept_random_state(runner.device), explaining_memory(batch, runner.config.memory_advice):
        # Room for what does not exist yet: Adam's moments, and the gradients of earlier batches of a step.
        copies = 1 if optimizer.state else 3
        ballast = [torch.empty_like(local_part(p.detach())) for p in trained for _ in range(copies)]
        batch = runner.prepare(batch)
        with runner.autocast():
            loss = runner.replicas.call(batch)["loss"]
        loss.backward()
        del ballast
    model.zero_grad()
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            buffer.copy_(buffers[name])
