"""This module takes Markdown, HTML and prosody marks out of a text, and leaves what only looks like them.

No pattern looks further than the next mark of its own kind, or a fixed distance, so the time is linear.
"""

import re
from collections.abc import Callable, Collection
from html import unescape
from html.entities import html5

HAN = "〇\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
#: These scripts put no spaces between words: Han, kana, Thai, Lao, Myanmar and Khmer.
UNSPACED = f"{HAN}\u3005\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
#: A text without any of these has no markup, but for the dash of a list.
MARKS = frozenset("*_`~#<>&[|+•\\")

#: A model's own tag or a transcriber's note, such as [laughter], <laugh> or <|zh|>. It is no word.
TAG = re.compile(r"\[[^\W\d][^\[\]\n]{0,40}\]|<[/|]?[^\W\d][\w|/-]{0,40}(?: [^\W\d][\w-]{1,20})?>")
#: `\w` lacks combining marks, such as the vowel signs of Hindi and Thai. These blocks hold the common ones.
_SIGNS = "\u0300-\u036f\u0591-\u065f\u0900-\u109f\u1780-\u17ff"
#: The tags that a model can be taught have one of these forms.
MODEL_TAG = re.compile(rf"\[[^\W\d][\w{_SIGNS} -]{{0,30}}\]|" r"</?[a-z][a-z_-]{1,30}>|<\|[^\W\d]\w{0,29}\|>")

_BREAK = "\n\n"  # It ends a sentence.
_BLOCKS = "p|div|h[1-6]|li|ul|ol|dl|dt|dd|tr|table|thead|tbody|blockquote|pre|hr|html|body|section|article"
_INLINE = "a|b|i|u|s|em|strong|span|font|small|big|sub|sup|code|kbd|mark|cite|abbr|q|del|ins|ruby|rb|img|wbr"
# An attribute needs its value, or "a<b and c>d" would hold a tag.
_ATTRIBUTES = r"""(?:\s+[\w:-]+=(?:"[^"<>]*"|'[^'<>]*'|[^\s"'<>]+))*\s*/?>"""
_ADDRESS = r"""(?=[^\s()\[\]]*[/.#:])(?:[^\s()\[\]]|\([^\s()\[\]]*\))+(?: "[^"\[\]]*")?"""
_JOINED = r"0-9A-Za-zÀ-ɏͰ-ԯ\\"  # Chinese has no spaces around its emphasis.

_LINES = [
    (r"^ {0,3}(?:```|~~~)[\w+-]*[ \t]*$", _BREAK),
    (r"^[ \t]*(?=[-*_=|:][-*_=|: ]{2})[-*_=|: ]+$", _BREAK),  # A rule, or the line under a table's head.
    (r"^ {0,3}(?:> ?)+(?=[^\d\s=>]|$)", ""),
    (r"^ {0,3}(?:#{2,6}|#(?! [a-z]))[ \t](.*?)(?: #{1,6})?$", rf"{_BREAK}\1{_BREAK}"),
    (r"^[ \t]*(?:[*•]|[-+](?! \d))[ \t]+(?:\[[ xX]\] )?(?=\S)", _BREAK),
    (r"^ {0,3}\[[^\[\]\n]+\]: +https?://\S+$", ""),
]
_SPANS = [
    (r"<!--(?:(?!<!--).)*?-->", ""),
    (rf"(?i)<(script|style|rt|rp){_ATTRIBUTES}[^<]*</\1>", ""),
    (r"(?i)<sup>(-?\d+)</sup>", r"^\1"),
    (rf"(?i)</?(?:{_BLOCKS}){_ATTRIBUTES}", _BREAK),
    (rf"(?i)</?(?:br|td|th){_ATTRIBUTES}", " "),
    (rf"(?i)</?(?:{_INLINE}){_ATTRIBUTES}", ""),
    (r"<(https?://[^\s<>]+)>", r"\1"),
    *[(rf"!?\[([^\[\]]*)\]\({_ADDRESS}\)", r"\1")] * 2,  # An image may be a link's text.
    (r"\[\^\w+\]:?", ""),
    (r"(?<![`\\])(`{1,3})([^`']+|[^`\s]+)\1(?!`)", r"\2"),
    (r"(?<!~)~~([^~\s][^~]*)(?<!\s)~~(?!~)", r"\1"),
    (r"(?<!\*)\*\*([^\W\d_]{2,})\*\*(?!\*)", r"\1"),
    *[  # The inner of two emphases goes first.
        (rf"(?<![{_JOINED}])(\*{{1,3}})([^*\s][^*]*)(?<![\s\\])\1(?![{_JOINED}])", r"\2"),
        (rf"(?<![{_JOINED}_])(_{{1,3}})([^_\s][^_]*)(?<![\s\\])\1(?![{_JOINED}_])", r"\2"),
    ]
    * 2,
    (r"\\([*_`#\[\]])", r"\1"),
]
_RULES = [
    *((re.compile(pattern, re.MULTILINE), new) for pattern, new in _LINES),
    *((re.compile(pattern, re.DOTALL), new) for pattern, new in _SPANS),
]
_TABLE_ROW = re.compile(r"^\|(.+)\|[ \t]*$", re.MULTILINE)
_ENTITY = re.compile(r"&(?:#\d{1,7};|#[xX][\da-fA-F]{1,6};|(\w{2,32};))")
_PROSODY = re.compile(r"#[1-4](?!\d)")
_PROSODY_IN_CHINESE = re.compile(rf"[{HAN}][”’）》]?#([1-4])(?!\d)")


def without_markup(text: str) -> str:
    """Return the words that a reader would see, with a blank line after a heading, item or paragraph."""
    if MARKS.isdisjoint(text) and "\n" not in text:
        return text
    text = without_prosody_marks(text).replace("\r\n", "\n")
    for pattern, new in _RULES:
        text = pattern.sub(new, text)
    text = _TABLE_ROW.sub(lambda row: ", ".join(map(str.strip, row[1].split("|"))) + _BREAK, text)
    return _ENTITY.sub(lambda found: html5.get(found[1], found[0]) if found[1] else unescape(found[0]), text)


def split_at(tags: Collection[str], text: str) -> list[str]:
    """Return the parts of a text, of which every second one is among `tags`."""
    return re.split(f"({'|'.join(map(re.escape, tags))})", text) if tags else [text]


def between(tags: Collection[str], text: str, rewrite: Callable[[str], str]) -> str:
    """Return the text with each stretch between `tags` rewritten. The tags stay, as do spaces beside them."""
    if len(parts := split_at(tags, text)) == 1:
        return rewrite(text)
    for at in range(0, len(parts), 2):
        if words := parts[at].strip():
            parts[at] = parts[at].replace(words, rewrite(words))
    return " ".join("".join(parts).split())


def without_prosody_marks(text: str) -> str:
    """Take out Baker's marks: #1 to #3 after each word, and #4 at the end. A single #1 is a number."""
    marks = _PROSODY_IN_CHINESE.findall(text) if "#" in text else []
    return _PROSODY.sub("", text) if len(marks) > 1 or "4" in marks else text
