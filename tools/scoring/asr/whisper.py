"""This module transcribes with Whisper, in batches that mix languages and lengths.

It runs the layers of transformers' model itself. The tokens are those of a greedy `generate`, but each row
has its own limit and leaves the batch when it ends, and no layer keeps keys and values of the audio.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import mode
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.products import attention, linear

from ..pretrained import inferring, load_whole
from .base import AsrModel, Utterance, standard_code

WINDOW_SECONDS = 30  # What Whisper hears at a time.
MOST_TOKENS = 440  # What it can write at a time, besides its prompt.
# Limits that cut short the loops that Whisper falls into on noise. Both are well above any speech: English
# takes about 4 tokens a second, and scripts that its tokenizer spells byte by byte, such as Bengali, 25.
TOKENS_PER_SECOND, TOKENS_PER_SECOND_ANY_SCRIPT = 12, 50
#: The tokens that a batch may hold, with each window's audio as so many more. On a GPU that is 2.7 GB for
#: the largest model.
_CPU_TOKENS, _GPU_TOKENS, _AUDIO_TOKENS = 4096, 8192, 64
#: The numbers in the encoder's widest activation. glibc would map larger blocks anew for each layer.
_CPU_NUMBERS, _GPU_NUMBERS = 5e6, 128e6
_ENGLISH_VOCABULARY = 51864  # The multilingual models have more tokens.

#: Each decoder layer's keys and values so far, (2, B, heads, L, size).
_Cache = dict[int, Tensor]


class _Window(NamedTuple):
    utterance: int
    wav: Tensor
    #: Without a language, the windows with the same `topic` get the one that most of them seem to be in.
    language: str | None
    topic: str | int
    limit: int


class Whisper(AsrModel):
    def __init__(self, name: str) -> None:
        from transformers import AutoConfig, WhisperForConditionalGeneration, WhisperProcessor

        if (kind := AutoConfig.from_pretrained(name, trust_remote_code=False).model_type) != "whisper":
            raise ValueError(f"it is a {kind} model")
        processor: Any = WhisperProcessor.from_pretrained(name, trust_remote_code=False)
        self.model = load_whole(WhisperForConditionalGeneration, name)
        if (activation := self.model.config.activation_function) != "gelu":
            raise ValueError(f"its activation is {activation}, where Whisper has gelu")
        self.tokenizer, self._extractor = processor.tokenizer, processor.feature_extractor
        self.sample_rate = self._extractor.sampling_rate
        self._ids: dict[str, int] = self.tokenizer.get_added_vocab()
        languages = [token[2:-2] for token in self._ids if re.fullmatch(r"<\|[a-z]{2,3}\|>", token)]
        is_english = self.model.config.vocab_size == _ENGLISH_VOCABULARY or not languages
        self.codes = {"en": "en"} if is_english else {standard_code(code): code for code in languages}

    def transcribe(self, utterances: Sequence[Utterance]) -> list[str]:
        """Where the language has to be guessed, the utterances of one text get the same."""
        topics: dict[str | int, list[_Window]] = defaultdict(list)
        for number, utterance in enumerate(utterances):
            for window in self._windows(number, utterance):
                topics[window.topic].append(window)
        budget = _CPU_TOKENS if self.model.device.type == "cpu" else _GPU_TOKENS
        guesses: dict[str | int, str] = {}
        heard: list[list[str]] = [[] for _ in utterances]
        with inferring(self.model):
            for batch in _batches(topics.values(), budget):
                states = self.encode([window.wav for window in batch])
                if rows := [
                    n for n, each in enumerate(batch) if not (each.language or each.topic in guesses)
                ]:
                    votes = defaultdict(list)
                    for row, language in zip(rows, self.guess_languages(states[rows]), strict=True):
                        votes[batch[row].topic].append(language)
                    guesses |= {topic: mode(own) for topic, own in votes.items()}
                languages = [window.language or guesses[window.topic] for window in batch]
                written = self.write(states, languages, [window.limit for window in batch])
                for window, tokens in zip(batch, written, strict=True):
                    text = self.tokenizer.decode(tokens, skip_special_tokens=True)
                    heard[window.utterance].append(text.strip())
        return [" ".join(texts) for texts in heard]

    def _windows(self, number: int, utterance: Utterance) -> list[_Window]:
        """Cut a clip into windows, which have room for twice the tokens of the text that it should say."""
        wav, text, language = utterance
        code = "en" if len(self.codes) == 1 else self.code_of(language)
        seconds = len(wav) / self.sample_rate
        needed = len(self.tokenizer(text, add_special_tokens=False).input_ids)
        rate = TOKENS_PER_SECOND if text or code == "en" else TOKENS_PER_SECOND_ANY_SCRIPT
        # No window is shorter than a few seconds, however long a wrong transcript is.
        crowded = min(1.5 * needed / MOST_TOKENS, seconds / 5)
        count = max(1, math.ceil(seconds / WINDOW_SECONDS), math.ceil(crowded))
        limit = min(MOST_TOKENS, 6 + int(max(rate * seconds, 2 * needed) / count))
        topic = text if text and code is None else number
        return [_Window(number, part, code, topic, limit) for part in wav.tensor_split(count)]

    def encode(self, wavs: Sequence[Tensor]) -> Tensor:
        """Turn B windows of (N_i,) samples into the encoder's states (B, T, D)."""
        config, device = self.model.config, self.model.device
        numbers = _CPU_NUMBERS if device.type == "cpu" else _GPU_NUMBERS
        size = max(1, int(numbers / (config.max_source_positions * config.encoder_ffn_dim)))
        return torch.cat([self._encoded(wavs[first : first + size]) for first in range(0, len(wavs), size)])

    def _encoded(self, wavs: Sequence[Tensor]) -> Tensor:
        encoder, device = self.model.model.encoder, self.model.device
        mels = self._extractor(
            [wav.numpy() for wav in wavs],
            sampling_rate=self.sample_rate,
            return_tensors="pt",
            device=str(device),
        )
        x = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mels.input_features.to(device)))))
        x = x.mT.contiguous().add_(encoder.embed_positions.weight)
        for layer in encoder.layers:
            own = layer.self_attn
            weight = torch.cat([own.q_proj.weight, own.k_proj.weight, own.v_proj.weight])
            bias = torch.cat([own.q_proj.bias, torch.zeros_like(own.q_proj.bias), own.v_proj.bias])
            x += own.out_proj(attention(linear(layer.self_attn_layer_norm(x), weight, bias), own.num_heads))
            x += _feed_forward(layer, x)
        return encoder.layer_norm(x)

    def prompt(self, language: str) -> list[int]:
        task = [f"<|{language}|>", "<|transcribe|>"] if len(self.codes) > 1 else []
        return [self._ids[token] for token in ("<|startoftranscript|>", *task, "<|notimestamps|>")]

    def guess_languages(self, states: Tensor) -> list[str]:
        codes = list(self.codes.values())
        start = torch.full((len(states), 1), self._ids["<|startoftranscript|>"], device=states.device)
        logits = self._next_logits(start, states, {})[:, [self._ids[f"<|{code}|>"] for code in codes]]
        return [codes[best] for best in logits.argmax(1).tolist()]

    def write(self, states: Tensor, languages: Sequence[str], limits: Sequence[int]) -> list[list[int]]:
        """Return the greedy tokens of each row, without the prompt and the end. It overwrites `states`."""
        settings, device = self.model.generation_config, states.device
        ids = torch.arange(self.model.config.vocab_size, device=device)
        never, not_first = (
            torch.isin(ids, ids.new_tensor(each or []))
            for each in (settings.suppress_tokens, settings.begin_suppress_tokens)
        )
        banned = never | not_first
        tokens = torch.tensor([self.prompt(language) for language in languages], device=device)
        written: list[list[int]] = [[] for _ in languages]
        rows, cache, end = list(range(len(states))), _Cache(), self.tokenizer.eos_token_id
        while True:
            logits = self._next_logits(tokens, states, cache).masked_fill_(banned, -math.inf)
            tokens, banned, going = logits.argmax(1, keepdim=True), never, []
            for place, (row, (token,)) in enumerate(zip(rows, tokens.tolist(), strict=True)):
                if token != end:
                    written[row].append(token)
                    if len(written[row]) < limits[row]:
                        going.append(place)
            if not going:
                return written
            if len(going) < len(rows):
                for place in sorted({*range(len(going))} - {*going}):  # The last rows fill the gaps.
                    going.insert(place, going.pop())
                    states[place] = states[going[place]]
                kept, rows = torch.tensor(going, device=device), [rows[place] for place in going]
                tokens, states = tokens.index_select(0, kept), states[: len(going)]
                cache = {number: each.index_select(1, kept) for number, each in cache.items()}

    def _next_logits(self, tokens: Tensor, states: Tensor, cache: _Cache) -> Tensor:
        """Return the (B, V) logits after `tokens`: a prompt (B, L), or (B, 1) after those in the `cache`."""
        decoder, (rows, length) = self.model.model.decoder, tokens.shape
        start = cache[0].shape[3] if cache else 0
        x = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[start : start + length]
        states = states[:, None]
        for number, layer in enumerate(decoder.layers):
            own, normed = layer.self_attn, layer.self_attn_layer_norm(x)
            qkv = torch.stack([own.q_proj(normed), own.k_proj(normed), own.v_proj(normed)])
            q, kv = qkv.view(3, rows, length, own.num_heads, -1).transpose(2, 3).split([1, 2])
            cache[number] = torch.cat([cache[number], kv], 3) if start else kv
            k, v = cache[number]
            attended = F.scaled_dot_product_attention(q[0], k, v, is_causal=not start)
            x += own.out_proj(attended.transpose(1, 2).flatten(2))
            x += _cross_attention(layer.encoder_attn, layer.encoder_attn_layer_norm(x), states)
            x += _feed_forward(layer, x)
        return self.model.proj_out(decoder.layer_norm(x[:, -1]))


def _feed_forward(layer: Any, x: Tensor) -> Tensor:
    """The activation is in place: the page faults of a second large block would cost a CPU as much again."""
    return layer.fc2(torch.ops.aten.gelu_(layer.fc1(layer.final_layer_norm(x))))


def _cross_attention(module: Any, x: Tensor, states: Tensor) -> Tensor:
    """Let `x` (B, L, D) attend to the encoder's `states` (B, 1, T, D), without making keys or values.

    q . (K s) is (K' q) . s, and a weighted mean of V s is V times that of s. So both projections apply to
    the few queries and not to the 1,500 states, and all heads and layers read the same states.
    """
    (rows, length, width), heads = x.shape, module.num_heads
    keys, values = (each.weight.view(heads, -1, width) for each in (module.k_proj, module.v_proj))
    queries = module.q_proj(x).view(rows * length, heads, -1).transpose(0, 1).bmm(keys)
    queries = queries.transpose(0, 1).reshape(rows, 1, length * heads, width)
    means = F.scaled_dot_product_attention(queries, states, states, scale=module.head_dim**-0.5)
    attended = means.reshape(rows * length, heads, width).transpose(0, 1).bmm(values.mT)
    return module.out_proj(attended.transpose(0, 1).reshape(x.shape) + module.v_proj.bias)


def _batches(topics: Iterable[list[_Window]], budget: int) -> Iterator[list[_Window]]:
    """Yield batches within `budget`. A topic is split only if it is too large alone, and then by itself."""

    def cost(windows: list[_Window]) -> int:
        return sum(window.limit + _AUDIO_TOKENS for window in windows)

    batch: list[_Window] = []
    for windows in topics:
        if batch and cost(batch + windows) > budget:
            yield batch
            batch = []
        for window in windows:
            if batch and cost([*batch, window]) > budget:
                yield batch
                batch = []
            batch.append(window)
    if batch:
        yield batch
