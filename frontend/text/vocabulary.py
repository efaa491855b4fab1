"""From a transcript to ids: characters, space-separated tokens, or a `tokenizer.json`."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

from ..errors import DataError

FORMAT_VERSION = 1
UNKNOWN = 1
_FIRST_ID = 2  # 0 is padding
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\u00ad\u200b\u2060\ufeff]")

Kind = Literal["characters", "tokens", "tokenizer"]


class TextConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Kind = "characters"
    tokenizer: str | None = None

    @model_validator(mode="after")
    def _check_tokenizer(self) -> "TextConfig":
        if (self.kind == "tokenizer") != bool(self.tokenizer):
            raise ValueError("kind: tokenizer and the path of a tokenizer.json in `tokenizer` go together")
        return self


def normalize(text: str) -> str:
    """Compose accents, drop invisible characters, and turn each run of white space into one space."""
    if not text.isprintable():
        text = " ".join(_INVISIBLE.sub("", text).split())
    elif "  " in text:
        text = " ".join(text.split())
    return unicodedata.normalize("NFC", text.strip())


class Vocabulary:
    """Maps text to ids. 0 is padding and 1 stands for any unknown symbol; `len` counts both."""

    def __init__(self, kind: Kind, symbols: Iterable[str] = (), tokenizer_json: str | None = None) -> None:
        self.kind = kind
        self.symbols = tuple(symbols)
        self._json = tokenizer_json
        self._ids = {symbol: index for index, symbol in enumerate(self.symbols, _FIRST_ID)}

    @classmethod
    def empty(cls, config: TextConfig) -> "Vocabulary":
        """A vocabulary that splits text as `config` says, and has learnt no symbols yet."""
        if config.tokenizer is None:
            return cls(config.kind)
        path = Path(config.tokenizer).expanduser()
        try:
            content = (path / "tokenizer.json" if path.is_dir() else path).read_bytes()
            vocabulary = cls("tokenizer", (), json.dumps(json.loads(content), separators=(",", ":")))
            len(vocabulary)
        except (OSError, ValueError, DataError) as error:
            raise DataError(f"text.tokenizer: cannot use {path} as a tokenizer.json: {error}") from error
        return vocabulary

    def __len__(self) -> int:
        return _FIRST_ID + (len(self.symbols) if self._json is None else self._tokenizer_size)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.to_dict() == other.to_dict()

    def encode(self, text: str) -> list[int]:
        text = normalize(text)
        if self._json is None:
            return [self._ids.get(symbol, UNKNOWN) for symbol in self.split(text)]
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [UNKNOWN if index == self._unknown_token else index + _FIRST_ID for index in ids]

    def unknown(self, text: str, language: str = "") -> list[str]:
        """The symbols of `text` that have no id, each once, in order of appearance."""
        text = normalize(text)
        if self._json is None:
            return [symbol for symbol in dict.fromkeys(self.split(text)) if symbol not in self._ids]
        # A tokenizer without an unknown token drops what it does not know, so look at whole words.
        words = dict.fromkeys(text.split())
        return [word for word in words if UNKNOWN in (self.encode(word) or [UNKNOWN]) or self._drops(word)]

    def lengths(self, texts: Sequence[str], languages: Sequence[str] = ()) -> list[int]:
        """The number of ids of each normalised text."""
        if self._json is None:
            return list(map(len, texts if self.kind == "characters" else map(str.split, texts)))
        return [len(self._tokenizer.encode(text, add_special_tokens=False).ids) for text in texts]

    def symbols_in(self, texts: Sequence[str], languages: Sequence[str] = ()) -> set[str]:
        """What there is to learn from normalised texts: nothing, for a tokenizer."""
        if self._json is not None:
            return set()
        if self.kind == "tokens":
            return set(" ".join(texts).split())
        joined = "".join(texts)
        if joined.isascii():
            return {character for character in map(chr, range(32, 127)) if character in joined}
        codes = np.frombuffer(joined.encode("utf-32-le"), "<u4")
        return set(map(chr, np.flatnonzero(np.bincount(codes)).tolist()))

    def with_symbols(self, symbols: Iterable[str]) -> "Vocabulary":
        """A vocabulary that splits text as this one does, and knows `symbols`."""
        return self if self.kind == "tokenizer" else Vocabulary(self.kind, symbols)

    def extended(self, other: "Vocabulary") -> "Vocabulary":
        """This vocabulary with its ids unchanged, followed by the symbols that only `other` has."""
        if (self.kind, self._json) != (other.kind, other._json):
            change = "another tokenizer" if self.kind == other.kind else f"{other.kind} for {self.kind}"
            raise DataError(f"a vocabulary cannot grow by {change}; keep the checkpoint's `text` settings")
        added = [symbol for symbol in other.symbols if symbol not in self._ids]
        return Vocabulary(self.kind, [*self.symbols, *added], self._json)

    def to_dict(self) -> dict[str, Any]:
        content = {"symbols": list(self.symbols)} if self._json is None else {"tokenizer": self._json}
        return {"format_version": FORMAT_VERSION, "kind": self.kind, **content}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Vocabulary":
        if not isinstance(stored, Mapping) or stored.get("format_version") != FORMAT_VERSION:
            raise DataError(f"the stored vocabulary is not in format {FORMAT_VERSION}; upgrade lockstep-tts")
        kind, symbols = stored.get("kind"), stored.get("symbols")
        if kind == "tokenizer" and isinstance(stored.get("tokenizer"), str):
            return cls("tokenizer", (), stored["tokenizer"])
        are_strings = isinstance(symbols, list) and all(isinstance(symbol, str) for symbol in symbols)
        if kind in ("characters", "tokens") and are_strings:
            return cls(stored["kind"], stored["symbols"])
        raise DataError("the stored vocabulary is damaged: it needs a kind, and symbols or a tokenizer")

    def split(self, text: str, language: str = "") -> Sequence[str]:
        """The symbols of a normalised text. Not for a tokenizer."""
        return text if self.kind == "characters" else text.split()

    def _drops(self, word: str) -> bool:
        return self._unknown_token is None and not all(self.encode(character) for character in word)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._json or "")

    @cached_property
    def _tokenizer_size(self) -> int:
        return max(self._tokenizer.get_vocab().values(), default=0) + 1

    @cached_property
    def _unknown_token(self) -> int | None:
        model = json.loads(self._json or "")["model"]
        token = model.get("unk_token")
        return self._tokenizer.token_to_id(token) if token else model.get("unk_id")


def load_tokenizer(content: str) -> Any:
    """What encodes and decodes by the content of a tokenizer.json, without padding or truncation."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise DataError("a tokenizer.json needs: pip install tokenizers") from None
    try:
        description: dict[str, Any] = {**json.loads(content), "padding": None, "truncation": None}
        if description["model"].get("dropout"):  # it would draw from a generator that we cannot seed
            description["model"]["dropout"] = None
        tokenizer = Tokenizer.from_str(json.dumps(description))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from tokenizers 1.0 on
    except Exception as error:  # the library raises plain Exception
        raise DataError(f"the tokenizer does not load: {error}") from error
