"""This module turns a transcript into ids of characters, phonemes, tokens or a `tokenizer.json`."""

import json
import logging
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lockstep import migrations

from ..errors import DataError
from .languages import pairs
from .markup import between, split_at
from .normalization import DEFAULT_LANGUAGE, PHONEMISERS, VERSION, TextNormalizer, Unreadable

logger = logging.getLogger("lockstep.frontend")

FORMAT_VERSION = 4
UNKNOWN = 1
_FIRST_ID = 2  # 0 is padding
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\u00ad\u200b\u2060\ufeff]")

Kind = Literal["characters", "phonemes", "tokens", "tokenizer"]
_BY_CHARACTER = ("characters", "phonemes")
# The members of a group stand for each other, the earlier ones first.
_GROUPS = ("'’‘ʼ`´′‚", '"“”„«»″', "-‐‑−")
_MARKS = {
    **{mark: tuple(group) for group in _GROUPS for mark in group},
    **dict.fromkeys("—–―", ("—", "–", ", ", " - ", " ")),
    **dict.fromkeys(";:", (",",)),
    **dict.fromkeys("!?", (".",)),
    **dict.fromkeys("()[]", (", ",)),
    "…": ("...", "."),
    "/": (" ",),
}
_MARKS |= {mark: (*_MARKS[mark], " ") for mark in _GROUPS[2]}  # Without a hyphen, keep the words apart.
_LETTERS = pairs("ß:ss æ:ae œ:oe ø:o ł:l đ:d ð:d þ:th ı:i ħ:h")
#: Sounds that a small corpus may lack, each with its nearest neighbours.
_SOUNDS = pairs(
    "r:ɹɾʁ ɹ:rɾ ʁ:rɹ ɾ:rd x:kh ç:ʃh ɣ:ɡ β:b ɬ:l ɲ:n ʎ:l ŋ:n ʒ:ʃz θ:ts ð:dz ʔ:t ɥ:w "
    "a:æɑ æ:aɛ ɑ:a ɒ:ɑɔ ɐ:əa ʌ:ɐə e:ɛ ɛ:e o:ɔ ɔ:o y:ui ʏ:ʊ ø:ɜe œ:ɜɛ ɜ:ə ɚ:ə ᵻ:ɪ ɪ:i ʊ:u"
)


class TextConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Kind = "characters"
    tokenizer: str | None = None
    # Spell out numbers and abbreviations. It is on for characters and phonemes, unless it is set.
    normalize: bool = True
    # Add a symbol at each end of a text, which takes the silence there. On for phonemes, unless it is set.
    edges: bool = False
    # For rows that name no language.
    language: str = Field(default=DEFAULT_LANGUAGE, min_length=1)
    # What the corpus's own names of languages mean, such as {EN: en-gb}.
    languages: dict[str, str] = {}

    @model_validator(mode="before")
    @classmethod
    def _default_by_kind(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        kind = values.get("kind", "characters")
        defaults = {"normalize": kind in _BY_CHARACTER, "edges": kind == "phonemes"}
        return {**values, **{key: value for key, value in defaults.items() if values.get(key) is None}}

    @model_validator(mode="after")
    def _check_together(self) -> "TextConfig":
        if (self.kind == "tokenizer") != bool(self.tokenizer):
            raise ValueError("kind: tokenizer and the path of a tokenizer.json in `tokenizer` go together")
        if (self.normalize or self.edges) and self.kind not in _BY_CHARACTER:
            raise ValueError("normalize and edges are for kind: characters and kind: phonemes")
        return self

    @property
    def normalizer(self) -> TextNormalizer:
        return TextNormalizer(
            phonemes=self.kind == "phonemes", **self.model_dump(exclude={"kind", "tokenizer"})
        )


def clean_text(text: str) -> str:
    """Compose accents, drop invisible characters, and turn each run of white space into one space."""
    if not text.isprintable():
        text = " ".join(_INVISIBLE.sub("", text).split())
    elif "  " in text:
        text = " ".join(text.split())
    return unicodedata.normalize("NFC", text.strip())


class Vocabulary:
    """A vocabulary maps text to ids. 0 is padding and 1 is any unknown symbol; `len` counts both.

    Its symbols are those of the normalised text, such as phonemes, which the `normalizer` gives. Each of that
    normaliser's tags is one symbol. A tokenizer has no symbols but the tags that were added to it.
    """

    def __init__(
        self,
        kind: Kind,
        symbols: Iterable[str] = (),
        tokenizer_json: str | None = None,
        normalizer: TextNormalizer | None = None,
    ) -> None:
        self.kind = kind
        self.symbols = tuple(symbols)
        self.normalizer = normalizer or TextNormalizer(phonemes=kind == "phonemes")
        self._json = tokenizer_json
        self._ids = {symbol: index for index, symbol in enumerate(self.symbols, _FIRST_ID)}

    @classmethod
    def empty(cls, config: TextConfig) -> "Vocabulary":
        """Return a vocabulary that splits text as `config` says, and has learnt no symbols yet."""
        if config.tokenizer is None:
            return cls(config.kind, normalizer=config.normalizer)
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
        """Compare two vocabularies. Where text is taken as it is written, the language does not count."""
        return (
            isinstance(other, Vocabulary)
            and (self.kind, self.symbols, self._json) == (other.kind, other.symbols, other._json)
            and self.normalizer.tags == other.normalizer.tags
            and (
                self.normalizer == other.normalizer
                or not (self.normalizer.rewrites or other.normalizer.rewrites)
            )
        )

    def normalized(self, text: str, language: str = "") -> str:
        """Return the normalised text, in the `language` of its row if it has one."""
        text = clean_text(text)
        return self.normalizer.normalized(text, language) if self.normalizer.rewrites else text

    def checked_normalized(self, text: str, language: str = "") -> str:
        """Return the normalised text, or raise `Unreadable` if a word or a sign would be lost or wrong."""
        spelt = self.normalizer.spelt(clean_text(text), language)
        if signs := self.normalizer.unspoken_signs(spelt, language):
            raise Unreadable(
                f"there are no words for {' '.join(signs[:20])}. Write what is said, or take it out."
            )
        return self.normalizer.phonemized(spelt, language)

    def encode(self, text: str, language: str = "") -> list[int]:
        return self.encode_normalized(self.normalized(text, language))

    def encode_normalized(self, normalized: str) -> list[int]:
        if self._json is None:
            return [self._ids.get(symbol, UNKNOWN) for symbol in self.symbols_of(normalized)]
        ids = self._tokenizer.encode(normalized, add_special_tokens=False).ids
        return [UNKNOWN if index == self._unknown_token else index + _FIRST_ID for index in ids]

    def adapted(self, normalized: str) -> str:
        """Replace the unknown symbols of a normalised text by known ones that can stand for them."""
        return between(self.normalizer.tags, normalized, self._adapted)

    def _adapted(self, normalized: str) -> str:
        unknown = {*normalized} - self._ids.keys() if self.kind in _BY_CHARACTER else set()
        found = {
            ord(each): _substitute(each, self._ids, phonemes=self.normalizer.phonemes) for each in unknown
        }
        if swaps := {code: swap for code, swap in found.items() if swap}:
            # A dash between spaces has become a comma, which belongs to the word before it.
            return " ".join(re.sub(r" +, ", ", ", normalized.translate(swaps)).split())
        return normalized

    def unknown(self, text: str, language: str = "") -> list[str]:
        """Return the symbols of `text` that have no id, each once, in order of appearance."""
        return self.unknown_in_normalized(self.normalized(text, language))

    def unknown_in_normalized(self, normalized: str) -> list[str]:
        if self._json is None:
            return [
                symbol for symbol in dict.fromkeys(self.symbols_of(normalized)) if symbol not in self._ids
            ]
        # A tokenizer without an unknown token drops what it does not know, so look at whole words.
        words = dict.fromkeys(normalized.split())
        return [word for word in words if UNKNOWN in (self.encode(word) or [UNKNOWN]) or self._drops(word)]

    def symbol(self, index: int) -> str:
        """Return what an id stands for, for showing it."""
        if index < _FIRST_ID:
            return "\ufffd"
        index -= _FIRST_ID
        return self.symbols[index] if self._json is None else self._tokenizer.id_to_token(index) or ""

    def lengths(self, texts: Sequence[str]) -> list[int]:
        """Return the number of ids of each normalised text."""
        if self._json is None:
            return [len(self._split(text)) for text in texts]
        return [len(self._tokenizer.encode(text, add_special_tokens=False).ids) for text in texts]

    def symbols_in(self, texts: Sequence[str]) -> set[str]:
        """Return the symbols to learn from normalised texts. A tokenizer learns only tags."""
        if self._json is not None:
            return {tag for tag in self.normalizer.tags if any(tag in text for text in texts)}
        if self.normalizer.tags:
            return set().union(*map(self._split, texts))
        return set(" ".join(texts).split() if self.kind == "tokens" else "".join(texts))

    def with_symbols(self, symbols: Iterable[str]) -> "Vocabulary":
        """Return a vocabulary that splits text as this one does, and knows `symbols`."""
        if (symbols := tuple(symbols)) == self.symbols:
            return self  # Its tokenizer is loaded already.
        return Vocabulary(self.kind, symbols, self._json, self.normalizer)

    def with_tags(self, tags: Iterable[str]) -> "Vocabulary":
        """Return a vocabulary that takes each of these tags for one symbol too."""
        if (tags := list(dict.fromkeys([*self.normalizer.tags, *tags]))) == self.normalizer.tags:
            return self
        normalizer = self.normalizer.model_copy(update={"tags": tags})
        return Vocabulary(self.kind, self.symbols, self._json, normalizer)

    def with_normalizer(self, normalizer: TextNormalizer) -> "Vocabulary":
        """Return it with other text settings, but with the phonemiser, rules and tags of its symbols."""
        learnt = self.normalizer.model_dump(
            include={"espeak_languages", "unnamed_languages", "rules", "tags"}
        )
        return Vocabulary(self.kind, self.symbols, self._json, normalizer.model_copy(update=learnt))

    def with_unnamed_languages(self) -> "Vocabulary":
        """Return a vocabulary that gives English words only to texts that are plainly English."""
        normalizer = self.normalizer.model_copy(update={"unnamed_languages": True})
        return Vocabulary(self.kind, self.symbols, self._json, normalizer)

    def extended(self, other: "Vocabulary") -> "Vocabulary":
        """Return these ids followed by the symbols that only `other` has, with the latter's normaliser."""
        if (self.kind, self._json) != (other.kind, other._json):
            change = "another tokenizer" if self.kind == other.kind else f"{other.kind} for {self.kind}"
            raise DataError(f"a vocabulary cannot grow by {change}; keep the checkpoint's `text` settings")
        added = [symbol for symbol in other.symbols if symbol not in self._ids]
        return Vocabulary(self.kind, [*self.symbols, *added], self._json, other.normalizer)

    def to_dict(self) -> dict[str, Any]:
        content = {"symbols": list(self.symbols)} | ({} if self._json is None else {"tokenizer": self._json})
        how = {"reader": self.normalizer.model_dump(), "versions": self.normalizer.versions()}
        return {"format_version": FORMAT_VERSION, "kind": self.kind, **how, **content}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Vocabulary":
        stored = migrations.vocabulary(dict(stored)) if isinstance(stored, Mapping) else {}
        if stored.get("format_version") != FORMAT_VERSION:
            raise DataError(
                f"the stored vocabulary is not in format {FORMAT_VERSION} or earlier; upgrade lockstep-tts"
            )
        kind, symbols = stored.get("kind"), stored.get("symbols")
        are_strings = isinstance(symbols, list) and all(isinstance(symbol, str) for symbol in symbols)
        if kind == "tokenizer" and isinstance(stored.get("tokenizer"), str):
            tags = stored["symbols"] if are_strings else []
            return cls("tokenizer", tags, stored["tokenizer"]).with_tags(tags)
        if kind in (*_BY_CHARACTER, "tokens") and are_strings:
            return cls(stored["kind"], stored["symbols"], normalizer=_stored_normalizer(stored))
        raise DataError("the stored vocabulary is damaged: it needs a kind, and symbols or a tokenizer")

    def symbols_of(self, normalized: str) -> Sequence[str]:
        return self._split(self.adapted(normalized) if self.normalizer.normalize else normalized)

    def _split(self, normalized: str) -> Sequence[str]:
        by_character = self.kind in _BY_CHARACTER
        if not self.normalizer.tags:
            return normalized if by_character else normalized.split()
        parts = enumerate(split_at(self.normalizer.tags, normalized))
        return [
            each
            for n, part in parts
            for each in ([part] if n % 2 else part if by_character else part.split())
        ]

    def _drops(self, word: str) -> bool:
        return self._unknown_token is None and not all(self.encode(character) for character in word)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._json or "", self.symbols)

    @cached_property
    def _tokenizer_size(self) -> int:
        return max(self._tokenizer.get_vocab().values(), default=0) + 1

    @cached_property
    def _unknown_token(self) -> int | None:
        model = json.loads(self._json or "")["model"]
        token = model.get("unk_token")
        return self._tokenizer.token_to_id(token) if token else model.get("unk_id")


def _stored_normalizer(stored: Mapping[str, Any]) -> TextNormalizer:
    try:
        normalizer, versions = TextNormalizer(**stored["reader"]), dict(stored["versions"])
    except (KeyError, TypeError, ValueError):
        raise DataError("the stored vocabulary is damaged: it does not say how its text is read") from None
    own = normalizer.versions()
    if versions.get("rules") not in range(VERSION + 1):
        raise DataError("the stored vocabulary reads text by newer rules than these; upgrade lockstep-tts")
    used = [each.PACKAGE for each in PHONEMISERS.values() if each.MARK in stored["symbols"]]
    for key, name in {"espeak": "espeak-ng", **{package: package for package in used}}.items():
        if key in versions and key in own and versions[key] != own[key]:
            _warn_once(
                f"The model learnt the phonemes of {name} {versions[key]}, but {own[key]} is installed. "
                "Some words may be read otherwise."
            )
    return normalizer


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def load_tokenizer(content: str, added: Sequence[str] = ()) -> Any:
    """Load the content of a tokenizer.json, without padding or truncation, and with `added` tokens."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise DataError("a tokenizer.json needs: pip install tokenizers") from None
    try:
        description: dict[str, Any] = {**json.loads(content), "padding": None, "truncation": None}
        if description["model"].get("dropout"):  # it would draw from a generator that we cannot seed
            description["model"]["dropout"] = None
        tokenizer = Tokenizer.from_str(json.dumps(description))
        if added:
            tokenizer.add_special_tokens(list(added))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from tokenizers 1.0 on
    except Exception as error:  # the library raises plain Exception
        raise DataError(f"the tokenizer does not load: {error}") from error


def _substitute(symbol: str, known: Container[str], *, phonemes: bool = False) -> str | None:
    """Return known symbols that can stand for `symbol`, or None if there are none."""
    candidates = (*_MARKS.get(symbol, ()), *_SOUNDS.get(symbol, "")) if phonemes else _spellings(symbol)
    return next((each for each in candidates if each and all(part in known for part in each)), None)


def _spellings(symbol: str) -> Iterator[str]:
    yield symbol.swapcase()
    yield from _MARKS.get(symbol, ())
    # Only Latin, Greek and Cyrillic accents come off. In other scripts a mark is a vowel.
    bare = "".join(part for part in unicodedata.normalize("NFKD", symbol) if not "\u0300" <= part <= "\u036f")
    for plain in (bare, _LETTERS.get(bare.lower(), "")):
        yield from (plain, plain.swapcase())
