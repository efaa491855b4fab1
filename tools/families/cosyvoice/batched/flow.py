"""This is the flow's inference for a batch, through the fast forward's layers, which padding cannot reach."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..fast import flow as fast_flow
from ..inference import NO_TOKENS, Row
from ..parts import Part
from .comparison import require_close

_STEPS = 10


def frames_of(flow: Any, row: Row) -> int:
    """Return the mel frames that the flow works on for a row, with those of its prompt."""
    prompt = row.inputs.get("flow_prompt_speech_token", NO_TOKENS)
    return flow.token_mel_ratio * (prompt.shape[1] + len(row.tokens))


@torch.inference_mode()
def mels(flow: Any, device: torch.device, rows: Sequence[Row]) -> list[Tensor]:
    """Return each row's mel (bins, T). All rows start from the flow's fixed noise, as they do alone."""
    if not (isinstance(flow, Part) and flow.uses_fast_forward):
        fast_flow.prepare(flow)
    tokens = [row.inputs.get("flow_prompt_speech_token", NO_TOKENS)[0].tolist() + row.tokens for row in rows]
    counts, whole = torch.tensor([len(each) for each in tokens]), torch.zeros(2 * len(rows), dtype=torch.bool)
    padded = pad_sequence([torch.tensor(each) for each in tokens], batch_first=True)
    encoded = fast_flow.encoded(flow, padded.to(device, non_blocking=True), counts, whole[: len(rows)])

    prompts = [row.inputs.get("prompt_speech_feat", torch.zeros(1, 0, encoded.shape[2]))[0] for row in rows]
    known = pad_sequence(prompts, batch_first=True).to(encoded, non_blocking=True)
    known = F.pad(known, (0, 0, 0, encoded.shape[1] - known.shape[1]))
    voices = torch.cat([row.inputs["flow_embedding"] for row in rows]).to(device, non_blocking=True)
    voices = flow.spk_embed_affine_layer(F.normalize(voices))
    # For classifier-free guidance, each row comes a second time, with no conditions.
    encoded, voices, known = (torch.cat([each, torch.zeros_like(each)]) for each in (encoded, voices, known))

    decoder, lengths, times = flow.decoder, flow.token_mel_ratio * counts.repeat(2), torch.arange(_STEPS + 1)
    times = 1 - (times * torch.pi / 2 / _STEPS).cos() if decoder.t_scheduler == "cosine" else times / _STEPS
    x = decoder.rand_noise[:, :, : encoded.shape[1]].to(device, non_blocking=True).expand(len(rows), -1, -1)
    for now, later in pairwise(times.tolist()):
        inputs = torch.cat([x, x]), encoded.mT, x.new_full((len(lengths),), now), voices, known.mT
        guided, free = fast_flow.estimated(flow, lengths, whole, *inputs).chunk(2)
        x = x.add(free.lerp(guided, 1 + decoder.inference_cfg_rate), alpha=later - now)
    return [x[n, :, len(prompts[n]) : frames_of(flow, row)] for n, row in enumerate(rows)]


def check(flow: Any, device: torch.device) -> None:
    """Compare the mel of a short row beside a longer one with what the checkout makes of it alone."""
    generator = torch.Generator().manual_seed(0)
    prompt, tokens = torch.tensor([[3, 1]]), torch.tensor([[4, 1, 5]])
    heard = torch.randn(1, 2 * flow.token_mel_ratio, flow.output_size, generator=generator)
    voice = torch.randn(1, flow.spk_embed_affine_layer.in_features, generator=generator)
    inputs = {"flow_prompt_speech_token": prompt, "prompt_speech_feat": heard, "flow_embedding": voice}
    rows = [Row(inputs, generator, tokens=tokens[0].tolist() * count) for count in (1, 2)]
    given = {"token": tokens, "prompt_token": prompt, "prompt_feat": heard}
    given |= {f"{key}_len": torch.tensor([value.shape[1]]) for key, value in given.items()}
    given = {key: value.to(device) for key, value in (given | {"embedding": voice}).items()}
    theirs = flow.inference(**given, streaming=False, finalize=True)[0][0]
    require_close(mels(flow, device, rows)[0], theirs)
