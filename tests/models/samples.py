"""Tiny models and made-up batches for them."""

import torch
from torch.nn.utils.rnn import pad_sequence

from lockstep.models import GPT, FlowMatchingTTS, MelRegression, SpeechTokenLM
from lockstep.models.config import FlowConfig, GPTConfig, MelRegressionConfig, SpeechLMConfig

KINDS = ["flow", "flow_grouped", "regression", "gpt", "speech_lm"]
VOCAB, MELS, EMBEDDING, SPEECH = 12, 6, 5, 9
STACK = {"width": 16, "layers": 2, "heads": 2}


def build(kind, seed=0, **settings):
    torch.manual_seed(seed)
    acoustic = {"encoder": STACK, "decoder": STACK, **settings}
    if kind.startswith("flow"):
        grouped = {"frames_per_position": 3, "decoder": STACK | {"local_layers": 1}, **settings}
        config = FlowConfig(**acoustic | (grouped if kind == "flow_grouped" else {}))
        return FlowMatchingTTS(config, vocab_size=VOCAB, n_mels=MELS, embedding_dim=EMBEDDING)
    if kind == "regression":
        config = MelRegressionConfig(**acoustic)
        return MelRegression(config, vocab_size=VOCAB, n_mels=MELS, speakers=2, languages=2, emotions=2)
    if kind == "gpt":
        return GPT(GPTConfig(**STACK, **settings), vocab_size=VOCAB)
    config = SpeechLMConfig(speech_vocab_size=SPEECH, **STACK, **settings)
    return SpeechTokenLM(config, vocab_size=VOCAB, embedding_dim=EMBEDDING)


def examples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator)

    return [
        {
            "text": integers(2, VOCAB, int(integers(1, 7))),
            "mel": torch.randn(int(integers(6, 24)), MELS, generator=generator),
            "speech_token": integers(0, SPEECH, int(integers(1, 10))),
            "input_ids": integers(0, VOCAB, int(integers(2, 12))),
            "embedding": torch.randn(EMBEDDING, generator=generator),
            "seeds": integers(-(2**62), 2**62),
            **{key: integers(1, 3) for key in ("speaker_id", "language_id", "emotion_id")},
        }
        for _ in range(count)
    ]


def collate(rows, *, seeds=True, extra=0, fill=0):
    """One batch that suits every model, with `extra` more padding than it needs, filled with `fill`."""

    def padded(key, value):
        longer = rows[0][key].new_zeros(max(len(row[key]) for row in rows) + extra, *rows[0][key].shape[1:])
        return pad_sequence([row[key] for row in rows] + [longer], True, value)[:-1].clone()

    batch = {}
    for key in rows[0]:
        if key in ("text", "mel", "speech_token", "input_ids"):
            batch[key] = padded(key, fill)
            batch[f"{key}_lengths"] = torch.tensor([len(row[key]) for row in rows])
        elif seeds or key != "seeds":
            batch[key] = torch.stack([row[key] for row in rows])
    if "input_ids" in batch:
        batch["labels"] = padded("input_ids", -100)
    return batch


def fit(model, next_batch, steps, lr=1e-2):
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * min(1, 3 * (1 - step / steps))
        model(next_batch(), "cpu")["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()
