"""This module holds the two ASR models, which take a recording phrase by phrase.

wav2vec2 knows only English, but is quick and aligns letters by CTC. Whisper knows many languages and names.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate, pairwise
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor

from lockstep.frontend.recordings.tags import without_tags
from lockstep.frontend.recordings.words import Word, letters_of, tagged_gaps, text_of
from lockstep.frontend.speaker.encoder import RATE
from lockstep.frontend.text.markup import UNSPACED

from ...core.errors import UsageError
from ...scoring.asr.ctc import Ctc
from ...scoring.asr.whisper import MOST_TOKENS, Whisper
from ...scoring.pretrained import inferring, loading

_FRAME = 320  # samples, in both models
_NATS, _NATS_PER_LETTER, _NATS_BETWEEN = 5.0, 2.5, 6.0
_MOST_BYTES = 700
_NEW_WORD = re.compile(rf"\s|[{UNSPACED}]")


def windows(phrases: Sequence[Tensor], seconds: float, sizes: Sequence[int] = ()) -> Iterator[range]:
    """Yield the neighbouring phrases that go into one forward, since context helps to know a word.

    `sizes` are the bytes of their texts, which have to fit into Whisper too.
    """
    first = 0
    for at in range(1, len(phrases) + 1):
        longer = slice(first, at + 1)
        is_full = sum(map(len, phrases[longer])) > seconds * RATE or sum(sizes[longer]) > _MOST_BYTES
        if is_full or at == len(phrases):
            yield range(first, at)
            first = at


def _spaced(words: Sequence[Word]) -> list[str]:
    """Return the words as Whisper writes them: without tags, and with the space before each."""
    before = [" ", *(" " * word.text.endswith(" ") for word in words)]
    return [space + without_tags(word.text) for space, word in zip(before, words, strict=False)]


def _joined(phrases: Sequence[Tensor], groups: Iterable[range]) -> tuple[list[Tensor], list[list[int]]]:
    """Join each group of phrases at one level, and return the frames at which they meet too."""
    wavs, edges = [], []
    for group in groups:
        own = phrases[group.start : group.stop]
        wavs.append(torch.cat([0.7 * phrase / phrase.abs().max().clamp(min=1e-4) for phrase in own]))
        edges.append([0, *(samples // _FRAME for samples in accumulate(map(len, own)))])
    return wavs, edges


class CtcAligner:
    """This CTC model gives each frame's log-probabilities of a blank and of the letters a to z."""

    def __init__(self, name: str, device: torch.device) -> None:
        way_out = "Give --aligner the Hugging Face id or the folder of an English wav2vec2 model."
        with loading(f"the aligner {name}", way_out):
            self._ctc = Ctc(name)
            if (self._ctc.sample_rate, self._ctc.model.config.inputs_to_logits_ratio) != (RATE, _FRAME):
                raise ValueError("it does not give 50 frames a second for audio at 16 kHz")
            tokens = self._ctc.tokenizer.get_vocab()
            self._letters = [tokens.get(each) or tokens[each.lower()] for each in ascii_uppercase]
        self._ctc.model.to(device)

    def emissions(self, phrases: Sequence[Tensor]) -> list[Tensor]:
        """Return (T, 27) log-probabilities for each phrase of (N,) samples at 16 kHz."""
        wavs, all_edges = _joined(phrases, windows(phrases, 12))
        found = self._ctc.logits([F.pad(wav, (0, 2 * _FRAME)) for wav in wavs])
        emissions = []
        for logits, edges in zip(found, all_edges, strict=True):
            scores = logits.log_softmax(1).cpu()
            letters = scores[:, self._letters]
            scores[:, self._letters] = -torch.inf  # Spaces and apostrophes make no sound.
            scores = torch.cat([scores.logsumexp(1, keepdim=True), letters], 1).half()
            emissions += [scores[first:last].clone() for first, last in pairwise(edges)]
        return emissions


def greedy_letters(scores: Tensor) -> str:
    return "".join(chr(96 + each) for each in scores.argmax(1).unique_consecutive().tolist() if each)


def mismatch(scores: Tensor, words: Sequence[Word]) -> np.ndarray:
    """Return for each word how much worse the text fits the sound there than the greedy path does.

    1 is the most that a right word usually has. A long one is often misspelt, but between two words there
    is seldom a sound that the text lacks. Where a tag stands, there may be any.
    """
    owners = [at for at, word in enumerate(words) for letter in word.letters if letter.isalpha()]
    targets = [ord(letter) - 96 for word in words for letter in word.letters if letter.isalpha()]
    if not targets or len(scores) < len(targets) + sum(a == b for a, b in pairwise(targets)):
        return np.full(len(words), np.inf)
    scores = scores.float()
    path, fit = (
        each[0] for each in torchaudio.functional.forced_align(scores[None], torch.tensor([targets]))
    )
    spelt = ((path != F.pad(path, (1, -1))) & (path > 0)).cumsum(0).numpy()  # letters, up to each frame
    before, after = np.array([-1, *owners])[spelt], np.array([*owners, -1])[spelt]
    nats, own = (scores.amax(1) - fit).numpy(), before.clip(min=owners[0])
    is_between = (before != after) & (path.numpy() == 0)
    nats[is_between & np.array(tagged_gaps(words))[before + 1]] = 0
    between = np.bincount(own, nats * is_between, len(words))
    allowed = _NATS + _NATS_PER_LETTER * np.bincount(owners, minlength=len(words))
    return np.maximum(between / _NATS_BETWEEN, np.bincount(own, nats, len(words)) / allowed)


class Transcript(NamedTuple):
    text: str  # with the space before it
    log_probability: float  # the mean log-probability of its tokens


class Transcriber:
    """A transcriber runs Whisper. Its decoder's attention tells which phrase each word is in."""

    def __init__(self, name: str, device: torch.device) -> None:
        way_out = (
            "Give --asr_model the Hugging Face id or the folder of a Whisper model. Other recognisers can "
            "score speech, but do not tell the language and where each word lies. To fine-tune with one, run "
            "`lockstep prepare` first."
        )
        with loading(f"the Whisper model {name}", way_out):
            self._whisper = Whisper(name)
        self._name, self._model, self._tokenizer = (
            name,
            self._whisper.model.to(device),
            self._whisper.tokenizer,
        )

    def language_of(self, phrases: Sequence[Tensor]) -> str:
        if len(self._whisper.codes) == 1:
            return "en"
        wavs, _ = _joined(phrases, [next(windows(phrases, 29))])
        with inferring(self._model):
            return self._whisper.guess_languages(self._whisper.encode(wavs))[0]

    def transcribe(self, phrases: Sequence[Tensor], language: str) -> list[Transcript]:
        """Transcribe the phrases of one section, which make one batch."""
        code, (wavs, all_edges) = self._code_of(language), _joined(phrases, windows(phrases, 29))
        limits = [min(MOST_TOKENS, 8 + int(len(wav) / RATE * (9 if code == "en" else 40))) for wav in wavs]
        transcripts = []
        with inferring(self._model):
            encoded = self._whisper.encode(wavs)
            written = self._whisper.write(encoded.clone(), [code] * len(wavs), limits)
            for states, edges, tokens in zip(encoded.split(1), all_edges, written, strict=True):
                tokens = [token for token in tokens if token < self._tokenizer.eos_token_id]
                transcripts += self._by_phrase(states, edges, self._whisper.prompt(code), tokens)
        return transcripts

    def word_regrets(
        self, clips: Sequence[Tensor], texts: Sequence[Sequence[Word]], language: str
    ) -> list[list[float]]:
        """Return for each word by how many nats Whisper prefers other letters, under teacher forcing."""
        prompt, found = self._whisper.prompt(self._code_of(language)), []
        groups = list(windows(clips, 29, [len(text_of(each).encode()) for each in texts]))
        with inferring(self._model):
            encoded = self._whisper.encode(_joined(clips, groups)[0])
            for window, states in zip(groups, encoded.split(1), strict=True):
                found += self._word_regrets(states, prompt, texts[window.start : window.stop])
        return found

    def _word_regrets(
        self, states: Tensor, prompt: list[int], texts: Sequence[Sequence[Word]]
    ) -> list[list[float]]:
        written = [word for words in texts for word in _spaced(words)]
        text = "".join(written).lower() if "".join(written).isupper() else "".join(written)
        tokens = self._tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids
        tokens = tokens[:MOST_TOKENS]
        scores = self._scores(states, prompt + tokens)
        regrets = self._regrets([*tokens, self._tokenizer.eos_token_id], scores[len(prompt) - 1 :].cpu())
        ends = [len(self._text(tokens[: at + 1])) for at in range(len(regrets))]
        owners = np.searchsorted(np.cumsum(list(map(len, written))), ends).clip(max=len(written) - 1)
        of_words, first, found = np.bincount(owners, regrets, len(written)).tolist(), 0, []
        for words in texts:
            found.append(of_words[first : (first := first + len(words))])
            if first < len(written):
                found[-1][-1] += of_words[first]  # A missing last word shows in the next clip's first.
        return found

    def _regrets(self, tokens: list[int], scores: Tensor) -> list[float]:
        """Return by how many nats each token loses to other letters. Marks, case and cuts do not count."""
        regrets, ahead = [], ""
        for token, row in zip(reversed(tokens), scores.flip(0), strict=True):
            own = self._letters(token)
            ahead = (own + ahead)[:40]
            values, best = row.topk(12)
            fitting, rival = float(row[token]), -99.0
            for value, other in zip(values.tolist(), map(self._letters, best.tolist()), strict=True):
                if ahead.startswith(other) and (other or not own):
                    fitting = max(fitting, value)
                elif other:
                    rival = max(rival, value)
            regrets.append(max(rival - fitting, 0.0))
        return regrets[::-1]

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _letters(self, token: int) -> str:
        """Return a token's letters; a mark has none. A part of a character is like no other token."""
        return f"<{token}>" if "\ufffd" in (text := self._text([token])) else letters_of(text)

    def _code_of(self, language: str) -> str:
        if (code := self._whisper.code_of(language)) is None:
            raise UsageError(
                f"{self._name} does not know the language '{language}'. Give another --asr_model, or, with "
                "subtitles or short clips, --trust_text."
            )
        return code

    def _scores(self, states: Tensor, tokens: list[int]) -> Tensor:
        """Return the (L, V) log-probabilities of the token after each one."""
        ids = torch.tensor([tokens], device=states.device)
        hidden = self._model.model.decoder(ids, encoder_hidden_states=states, use_cache=False)[0]
        return self._model.proj_out(hidden[0]).log_softmax(1)

    def _by_phrase(
        self, states: Tensor, edges: list[int], prompt: list[int], tokens: list[int]
    ) -> list[Transcript]:
        layers, size = self._model.model.decoder.layers, self._model.config.decoder_attention_heads
        upper = [(layer, head) for layer in range(len(layers) // 2, len(layers)) for head in range(size)]
        heads = self._model.generation_config.to_dict().get("alignment_heads") or upper
        modules = {at: layers[at].encoder_attn for at, _ in heads}
        seen: dict[torch.nn.Module, Tensor] = {}
        with ExitStack() as hooks:  # Fused attention does not give its weights away.
            for proj in (each for module in modules.values() for each in (module.q_proj, module.k_proj)):
                hooks.enter_context(proj.register_forward_hook(lambda of, _, out: seen.update({of: out[0]})))
            scores = self._scores(states, prompt + tokens)[len(prompt) - 1 : -1]
        attention = torch.zeros(len(tokens), edges[-1], device=states.device)
        for at, head in heads:
            queries = seen[modules[at].q_proj].unflatten(1, (size, -1))[len(prompt) - 1 : -1, head]
            keys = seen[modules[at].k_proj].unflatten(1, (size, -1))[: edges[-1], head]
            attention += (queries @ keys.T / keys.shape[1] ** 0.5).softmax(1)
        in_phrases = torch.stack([attention[:, first:last].sum(1) for first, last in pairwise(edges)], 1)
        shares = in_phrases.cpu().numpy() / len(heads)
        chances = scores[range(len(tokens)), tokens].cpu().numpy()
        words, votes = self._words(tokens), np.log(shares + 1e-3)
        votes[[not self._letters(token) for token in tokens]] = 0
        owners = _in_order([votes[word].sum(0) for word in words])
        transcripts = []
        for phrase in range(len(edges) - 1):
            own = [at for word, owner in zip(words, owners, strict=True) if owner == phrase for at in word]
            text = self._text([tokens[at] for at in own])
            transcripts.append(Transcript(text, float(chances[own].mean()) if own else 0.0))
        return transcripts

    def _words(self, tokens: list[int]) -> list[list[int]]:
        """Return the positions of each word's tokens. A token may be a part of a character."""
        words: list[list[int]] = [[]]
        waiting: list[int] = []
        for at in range(len(tokens)):
            waiting.append(at)
            text = self._text([tokens[each] for each in waiting])
            if not text.endswith("\ufffd"):
                words += [[]] * bool(_NEW_WORD.match(text) and words[-1])
                words[-1] += waiting
                waiting = []
        return list(filter(None, words))


def _in_order(votes: list[np.ndarray]) -> list[int]:
    """Return the phrase of each word, with the most votes in all where no word goes back a phrase."""
    totals = list(accumulate(votes, lambda before, own: np.maximum.accumulate(before) + own))
    owners: list[int] = []
    for total in reversed(totals):
        owners.append(int(total[: owners[-1] + 1 if owners else None].argmax()))
    return owners[::-1]
