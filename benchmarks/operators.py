"""The operators in a step of 16 batches of CosyVoice 2 at its published size, on one GPU of 80 GB.

On a GPU each operator costs a launch. No GPU is needed to count them: our passes run on tensors without
values. CosyVoice's forward needs values, so it gets its batches with every row cut short. That can only
lower its count.
"""

from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from lockstep.executor.memory.blocks import counting_activations
from lockstep.executor.memory.sizes import bytes_of
from lockstep.tools import train
from lockstep.tools.core.opening import resolve_recipe
from lockstep.tools.training.sharing import PASS_OVERHEAD

from . import full_size
from .cosyvoice_shards import write_shards
from .counting import Counting
from .team import compare

BATCHES, STEPS, CARD_BYTES = 16, 2, 80e9
#: A pass needs so many times what it keeps for its backward, with the memory plan's margin.
_PEAK = 1.4
_SHORT_TOKENS = 4
CPU, META = torch.device("cpu"), torch.device("meta")


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, bias: Any = None, p: float = 0, **more: Any) -> Tensor:
    """On the meta device torch would spell attention out. The peer's is one operator, as on a GPU."""
    causal = more.get("is_causal", False)
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, p, causal, attn_mask=bias)[0]


def _cut_short(batch: dict[str, Any]) -> dict[str, Any]:
    for key, most in (("speech_token", _SHORT_TOKENS), ("speech_feat", 2 * _SHORT_TOKENS), ("text_token", 1)):
        if key in batch:
            batch = batch | {key: batch[key][:, :most], f"{key}_len": batch[f"{key}_len"].clamp(max=most)}
    return batch


def _counted(model: Any, batches: list[Any], device: torch.device) -> int:
    model.zero_grad()
    with Counting() as counting:
        for batch in batches:
            model(batch, device)["loss"].backward()
    return counting.counts["operators"]


def measure(folder: Path, data: Path, part: str) -> dict[str, Any]:
    """`folder` holds what `full_size.write` writes, and `data` gives the clips' lengths."""
    shards = write_shards(data / "train", 3600, folder / f"{part}_shards", 2)
    recipe = resolve_recipe(train.parse([*full_size.flags(folder, part), "--model_dir=unused"]).model).recipe
    family = recipe.family(recipe, CPU, {})
    loader: Any = family.data.loader(family.data.read([str(shards)], train=True), train=True, workers=False)
    batches = [_cut_short(batch) for _, batch in zip(range(BATCHES * STEPS), loader, strict=False)]
    peer = full_size.built_parts(folder / "pretrained")[part].float().train()
    theirs = [_counted(peer, batches[n * BATCHES :][:BATCHES], CPU) for n in range(STEPS)]
    del peer

    family.speed_up(model := family.build(), loader.largest_batch)
    model.to(META)
    limits = loader.share_rows(None, PASS_OVERHEAD["cuda"])
    with (
        patch("torch.nn.functional.scaled_dot_product_attention", _fused_attention),
        patch("torch.autocast", lambda **_: nullcontext()),  # The meta device has none.
    ):
        with counting_activations(()) as kept:
            model(loader.largest_batch(), META)
        limits.frames *= (CARD_BYTES - 4 * bytes_of(model.parameters())) / (_PEAK * kept[None])
        steps = [passes for _, (_, passes, _) in zip(range(STEPS), loader.steps(BATCHES), strict=False)]
        ours = [_counted(model, passes, META) for passes in steps]
    loader.close()
    figures = {
        "ours": ours,
        "peer": theirs,
        "passes": [*map(len, steps)],
        "frames_per_pass": round(limits.frames),
    }
    return {"ratio": compare(ours, theirs)["ratio"], **figures}
