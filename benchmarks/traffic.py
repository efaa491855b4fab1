"""Kernels and element-wise memory traffic of a flow recipe's forward and backward, counted without a GPU.

Eager mode is counted operator by operator, on tensors without data. A compiled block is counted in
Inductor's schedule for Triton, after fusion. That uses internals of torch, so only this benchmark does it.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.executor.distributed.fsdp import blocks_of
from lockstep.models import FlowMatchingTTS
from lockstep.models.tts import search
from lockstep.tools.core.recipe import load_recipe

CLIP_FRAMES, FRAMES_PER_TOKEN, EMBEDDING, SYMBOLS = 640, 6, 192, 64
_PRODUCTS = ("mm", "bmm", "addmm", "_scaled_dot_product")
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_fresh")

Counts = Counter[str]  # kernels, products (the kernels that multiply matrices), bytes (of all the others)


def _bytes(tensor: torch.Tensor) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return torch.Size(sizes).numel() * tensor.element_size()


class _Counting(TorchDispatchMode):
    """An operator is one kernel, which reads its arguments and writes its results once."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counts = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), function.__name__
        if function.namespace == "aten" and not function.is_view and not name.startswith(_NO_KERNEL):
            tensors = [each for each in tree_leaves((args, result)) if isinstance(each, torch.Tensor)]
            own = {"products": 1} if name.startswith(_PRODUCTS) else {"bytes": sum(map(_bytes, tensors))}
            self.counts.update(own, kernels=1)
        return result


@contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    """Dropout and the alignment search are one kernel each there."""

    def dropout(x: torch.Tensor, p: float, training: bool) -> torch.Tensor:
        return torch.native_dropout(x, p, training)[0] if p else x

    with (
        patch("torch.nn.functional.dropout", dropout),
        patch.object(search, "_search", search.durations_on_device),
        patch.object(search, "best_starts", lambda gains, *_: gains.argmax(2)),
        torch.autocast("cpu", torch.bfloat16),
    ):
        yield


def _backward(result: torch.Tensor) -> None:
    with torch.autocast("cpu", enabled=False):
        result.backward(torch.empty_like(result))


def _eager(forward: Callable[[], torch.Tensor]) -> Counts:
    with _as_on_a_gpu(), _Counting() as counting:
        _backward(forward())
    return counting.counts


class _Scheduled(Exception):
    """Ends a compilation ahead of the code generation."""


def _compiled(block: torch.nn.Module, inputs: Any) -> Counts:
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.scheduler import NopKernelSchedulerNode

    counts: Counts = Counter()

    def count(nodes: Sequence[Any]) -> None:
        for node in nodes:
            if isinstance(node, NopKernelSchedulerNode) or type(node.node).__name__ == "MultiOutput":
                continue
            counts.update(
                {"products": 1} if node.is_extern() else {"bytes": node.get_read_write_buffers_sizes()}
            )
            counts.update(kernels=1)
        raise _Scheduled

    def schedule(graph: Any, example_inputs: Any, **options: Any) -> Any:
        outputs = [node and node.meta["val"] for node in graph.graph.output_node().args[0]]
        before = counts["kernels"]
        try:
            compile_fx_inner(graph, example_inputs, **options)
        except Exception:
            if counts["kernels"] == before:
                raise

        def run(_: list[Any]) -> Any:
            return tree_map_only(torch.Tensor, _like, outputs)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    settings = {"cpu_backend": "triton", "_post_fusion_custom_pass": count, "force_disable_caches": True}
    torch.compiler.reset()
    with config.patch(settings), torch.autocast("cpu", torch.bfloat16):
        compiled = torch.compile(block, backend=partial(compile_fx, inner_compile=schedule), fullgraph=True)
        _backward(compiled(*inputs))
    return counts


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


def _fresh(inputs: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: _like(x).requires_grad_(x.requires_grad), inputs)


def measure(name: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """One full batch of clips of CLIP_FRAMES, in bf16. The optimizer is left out."""
    recipe = load_recipe(name, overrides)
    count, tokens = max(recipe.data.max_frames // CLIP_FRAMES, 1), CLIP_FRAMES // FRAMES_PER_TOKEN
    calls: dict[Any, list[Any]] = {}  # By a stack's settings: a block and its inputs, once for each block.
    with FakeTensorMode():
        sizes = {"vocab_size": SYMBOLS, "n_mels": recipe.mel.n_mels, "embedding_dim": EMBEDDING}
        model = FlowMatchingTTS(recipe.model, **sizes)
        batch = {
            "text": torch.zeros(count, tokens, dtype=torch.long),
            "text_lengths": torch.zeros(count, dtype=torch.long),
            "mel": torch.zeros(count, CLIP_FRAMES, recipe.mel.n_mels),
            "mel_lengths": torch.zeros(count, dtype=torch.long),
            "embedding": torch.zeros(count, EMBEDDING),
        }
        hooks = [
            block.register_forward_pre_hook(
                lambda *call: calls.setdefault(id(call[0].config), []).append(call)
            )
            for block in blocks_of(model)
        ]
        eager = _eager(lambda: model(batch, "cpu")["loss"])
        for hook in hooks:
            hook.remove()
        model.zero_grad()
        compiled = eager.copy()
        for (block, inputs), *others in calls.values():
            own = _eager(partial(block, *_fresh(inputs)))
            compiled.subtract({key: value * (1 + len(others)) for key, value in own.items()})
    for (block, inputs), *others in calls.values():
        own = _compiled(type(block)(block.config, causal=False), _fresh(inputs))
        compiled.update({key: value * (1 + len(others)) for key, value in own.items()})
    return {"flops": model.flops(batch), "eager": dict(eager), "compiled": dict(compiled)}
