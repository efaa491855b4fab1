"""A layout says how speakers, texts and codes become one sequence of tokens."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lockstep.conf.loader import RecipeError
from lockstep.frontend.cache import digest
from lockstep.frontend.errors import BadClip
from lockstep.models.lm.codec_lm import CodeTokens, Line
from lockstep.tools.core.tags import add_tags

_SAMPLE = " Ann: It's 9 o'clock,\n  Élan 你好."


class Turn(NamedTuple):
    """A Turn is one utterance. A prompt is a turn that goes before."""

    speaker: str  # Empty for none.
    text: str
    codes: Tensor | None = None  # (frames, slots); None where they are to be drawn.
    ended: bool = True


class Layout(ABC):
    tokens: CodeTokens
    #: What follows an end mark, if another turn does.
    between: Sequence[int] = ()
    #: Whether the published models take prompts, even if a run has trained on none.
    knows_prompts = False

    def __init__(self, tokenizer: Any, slots: int, size: int, tags: Sequence[str] = ()) -> None:
        """Add to the tokenizer what it lacks. The `tags` come last, so that they move no other id."""
        self.tokenizer, self.tokens_before = tokenizer, len(tokenizer)
        self.tokens, self._marks = self._install(slots, size)
        self._identities: dict[frozenset[str], str] = {}
        #: Those of the tags that were no tokens before.
        self.added_tags = add_tags(tokenizer, tags)

    def identity(self, without: Collection[str]) -> str:
        """Return a hash of the tokens, but for some tags."""
        if (tags := frozenset(without)) not in self._identities:
            tokens = sorted(each for each in self.tokenizer.get_vocab().items() if each[0] not in tags)
            self._identities[tags] = digest(tokens, self.line([Turn("a", _SAMPLE)]).ids)
        return self._identities[tags]

    def line(self, turns: Sequence[Turn]) -> Line:
        """Return the turns' tokens, of which the codes and end marks are predicted. This raises `BadClip`."""
        line = Line([], [])
        for number, turn in enumerate(turns):
            given = [*(self.between if number else ()), *self._opening(turn, first=not number)]
            spoken = [] if turn.codes is None else self.tokens.of(turn.codes) + [self.tokens.end] * turn.ended
            line.ids.extend(given + spoken)
            line.predicted.extend([False] * len(given) + [True] * len(spoken))
        return line

    def _encoded(self, text: str, marks: int, special: bool) -> list[int]:
        """Return a text's ids. `marks` counts those that the layout has put into the text."""
        ids, tokens = self.tokenizer.encode(text, add_special_tokens=special, verbose=False), self.tokens
        codes = range(tokens.first, tokens.first + tokens.slots * tokens.size)
        if sum(each in codes or each in self._marks for each in ids) != marks:
            raise BadClip(
                "malformed_row", f"{text!r:.200} spells one of the layout's own tokens; take it out"
            )
        return ids

    @abstractmethod
    def _install(self, slots: int, size: int) -> tuple[CodeTokens, set[int]]:
        """Return where the codes lie, and the ids of the marks."""

    @abstractmethod
    def _opening(self, turn: Turn, first: bool) -> list[int]:
        """Return all of a turn that goes before its codes."""


class OwnLayout(Layout):
    """A turn is `<|speaker|>ann<|text|>Hello.<|speech|>`, the codes frame by frame, `<|end_of_speech|>`."""

    MARKS = ("<|speaker|>", "<|text|>", "<|speech|>", "<|end_of_speech|>")

    def _install(self, slots: int, size: int) -> tuple[CodeTokens, set[int]]:
        tokenizer = self.tokenizer
        names = [f"<|code_{slot}_{code}|>" for slot in range(slots) for code in range(size)]
        tokenizer.add_tokens([*self.MARKS, *names], special_tokens=True)
        marks, ids = (tokenizer.convert_tokens_to_ids(list(each)) for each in (self.MARKS, names))
        if ids != list(range(ids[0], ids[0] + len(ids))):
            raise RecipeError("model.pretrained has the tokens of another codec. Set `codec` to that one.")
        start = tokenizer.encode("a")[:1]
        self._start = start if start == [tokenizer.bos_token_id] else []
        return CodeTokens(ids[0], slots, size, marks[-1]), set(marks)

    def _opening(self, turn: Turn, first: bool) -> list[int]:
        text = f"<|speaker|>{turn.speaker}" * bool(turn.speaker) + f"<|text|>{turn.text}<|speech|>"
        return self._start * first + self._encoded(text, 2 + bool(turn.speaker), special=False)


class OrpheusLayout(Layout):
    """Orpheus's inference has these ids as numbers. `<custom_token_N>` follows Llama 3's 128,256 tokens."""

    _CUSTOM, _END_OF_TEXT = 128256, 128009
    _SPEECH, _END_OF_SPEECH, _HUMAN, _END_OF_HUMAN, _AI, _END_OF_AI = range(128257, 128263)
    between = (_END_OF_AI,)
    knows_prompts = True

    def _install(self, slots: int, size: int) -> tuple[CodeTokens, set[int]]:
        if (slots, size) != (7, 4096):
            raise RecipeError("model.layout: orpheus is for SNAC at 24 kHz. Set codec.name=snac.")
        names = [f"<custom_token_{number}>" for number in range(10 + slots * size + 1)]
        known = self.tokenizer.get_vocab()
        self.tokenizer.add_tokens([name for name in names if name not in known])
        if self.tokenizer.convert_tokens_to_ids(names) != list(
            range(self._CUSTOM, self._CUSTOM + len(names))
        ):
            raise RecipeError(
                "model.layout: orpheus needs the tokenizer of Orpheus or of Llama 3. Set model.pretrained to "
                "such a model, or model.layout=lockstep."
            )
        marks = {self._END_OF_TEXT, *range(self._CUSTOM, self._CUSTOM + 10)}
        return CodeTokens(self._CUSTOM + 10, slots, size, self._END_OF_SPEECH), marks

    def _opening(self, turn: Turn, first: bool) -> list[int]:
        text = self._encoded(f"{turn.speaker}: {turn.text}" if turn.speaker else turn.text, 0, special=True)
        return [self._HUMAN, *text, self._END_OF_TEXT, self._END_OF_HUMAN, self._AI, self._SPEECH]


LAYOUTS: dict[str, type[Layout]] = {"lockstep": OwnLayout, "orpheus": OrpheusLayout}
