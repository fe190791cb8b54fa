"""Rewrite an expert's examples so that they no longer depend on their private words."""

import hashlib
import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import regex

from mediator_hf.prompts import Example
from mediator_hf.prompts.turns import KEPT_KEYS
from mediator_hf.runtime.fingerprints import HIDDEN, WORD

from .foreign import common_foreign_spans
from .places import place_marks, with_random_places
from .unspaced import common_unspaced_spans
from .words import (
    HIDDEN_HALF,
    common_words,
    is_common,
    is_common_alone,
    is_number,
    shared_words,
)

ID_KEYS = ("id", "tool_call_id")
# These are the keys, roles and types of the chat format and JSON Schema. Any other may be private.
FORMAT_WORDS = frozenset(
    (
        *(*ID_KEYS, *KEPT_KEYS, "role", "content", "tool_calls", "function", "arguments"),
        *("system", "developer", "user", "assistant", "tool", "response", "return", "strict"),
        *("type", "description", "parameters", "properties", "additionalProperties", "required"),
        *("items", "enum", "const", "default", "nullable", "anyOf", "oneOf", "allOf", "$defs"),
        *("string", "number", "integer", "boolean", "array", "object", "null", "$ref"),
    )
)
# This marks a number until the examples are in order. It is no part of any word.
_NUMBER = "\ufffb"
# This is a word with a capital, and none beside it. Several in a row are likely to be a name.
_LONE_CAPITAL = r"(?<!\p{Lu}\p{L}*\.? )\p{Lu}\p{Ll}+(?![\p{L}\p{M}\p{N}]| \p{Lu})"
_PLACE = r"(?i:\L<places>)(?![\p{L}\p{M}\p{N}])"
# A name may be spelt out, as in "I-N-E-S". Each letter alone is a common word.
_SPELT = r"[A-Za-z](?:(?:-[A-Za-z]\b){3,}|(?:[. ][A-Za-z]\b){4,})"
# Where there are no spaces, a word would run on into the end of a wrapper.
_BEFORE_MARKER = r"(?:\p{Hiragana}+?|\p{Lo}\p{M}*)(?=\L<markers>)"
_PAIR = regex.compile(r"([\p{Han}\p{Thai}]\p{M}*){2}")


@dataclass(frozen=True)
class Published:
    """The repository holds this text in any case, so hiding it would gain nothing.

    The words of the `texts` are kept wherever they stand, apart from numbers. The `markers`, such
    as special tokens and the halves of a wrapper, are kept where they stand whole.
    """

    texts: Sequence[str] = ()
    markers: Sequence[str] = ()


class Redacted(NamedTuple):
    """These are the same `examples` in the same order, redacted and as they were `typed`."""

    examples: list[Example]
    typed: list[Example]


def _rewritten(example: Example, rewrite: Callable[[str], str]) -> Example:
    """Rewrite every text and key, number the ids afresh, and put 1 for each JSON number."""
    ids: dict[str, int] = {}

    def rewritten(value: Any, key: Any = None) -> Any:
        if isinstance(value, str) and key in ID_KEYS:
            # Mistral's templates insist on nine letters or digits.
            return f"call{ids.setdefault(value, len(ids)):05}"
        if isinstance(value, str):
            return value if value in FORMAT_WORDS else rewrite(value)
        if isinstance(value, list | tuple):
            return type(value)(map(rewritten, value))
        if isinstance(value, dict):
            return {rewritten(name): rewritten(item, name) for name, item in value.items()}
        return 1 if type(value) in (int, float) else value

    fields = example.prompt, example.response, example.messages, example.tools
    return Example(*rewritten(fields)).at(example.place)


def _texts(example: Example) -> list[str]:
    texts: list[str] = []

    def collect(text: str) -> str:
        texts.append(text)
        return text

    _rewritten(example, collect)
    return texts


def _occurring(markers: set[str], texts: Iterable[str]) -> set[str]:
    """Return the markers that occur. A pattern tries each in turn, and there may be thousands."""
    lengths = defaultdict[str, set[int]](set)
    for marker in markers:
        lengths[marker[0]].add(len(marker))
    starts = regex.compile(f"[{regex.escape(''.join(lengths))}]")
    return markers.intersection(
        text[start.start() : start.start() + length]
        for text in texts
        for start in starts.finditer(text)
        for length in lengths[start[0]]
    )


def _common_in_other_languages(text: str) -> set[int]:
    """Return the positions of the characters in a text's common words that are not English."""
    return {
        line.start() + position
        for line in regex.finditer(".+", text)
        for span in (*common_foreign_spans(line[0]), *common_unspaced_spans(line[0]))
        for position in range(*span)
    }


def _partly_hidden(piece: regex.Match[str], common: set[int]) -> str:
    """Hide a word, but keep the half of a pair of characters that belongs to a common word."""
    pair = _PAIR.fullmatch(piece.string, *piece.span())
    if not pair or common.isdisjoint(pair.starts(1)):
        return HIDDEN
    halves = zip(pair.starts(1), pair.captures(1), strict=True)
    return "".join(half if start in common else HIDDEN_HALF for start, half in halves)


def _masking(examples: Sequence[Example], published: Published) -> Callable[[str], str]:
    """Return a function that puts a mark in place of each private word and each number."""
    texts = [_texts(example) for example in examples]
    kept = shared_words(texts) | {word for text in published.texts for word in WORD.findall(text)}
    stripped = {HIDDEN, *filter(None, map(str.strip, published.markers))}
    # A plain word would also match the start of a longer one.
    markers = {marker for marker in stripped if not (marker.isascii() and marker.isalpha())}
    pieces = regex.compile(
        rf"(?P<marker>\L<markers>)|(?P<spelt>{_SPELT})|(?P<place>{_PLACE})"
        rf"|(?P<lone>{_LONE_CAPITAL})|{_NUMBER}|{_BEFORE_MARKER}|{WORD.pattern}",
        places=list(place_marks()),
        markers=[HIDDEN, *_occurring(markers, {text for row in texts for text in row})],
    )

    def masked(piece: regex.Match[str], common: set[int]) -> str:
        word, is_foreign = piece[0], common.issuperset(range(*piece.span()))
        if piece["marker"]:
            return word
        if piece["place"]:
            words = word.split(" ")
            if is_foreign or all(word in kept or is_common(word) for word in words):
                return word
            return " ".join([place_marks().get(word.lower(), HIDDEN)] * len(words))
        if piece["spelt"]:
            return WORD.sub(HIDDEN, word)
        if is_number(word):
            return _NUMBER
        if word in kept or is_common(word) or (piece["lone"] and is_common_alone(word)):
            return word
        return word if is_foreign else _partly_hidden(piece, common)

    @cache
    def mask(text: str) -> str:
        common = _common_in_other_languages(text)
        return pieces.sub(lambda piece: masked(piece, common), text)

    return mask


def _with_replaced(example: Example, mark: str, stand_in: Callable[[], str]) -> Example:
    """Replace each mark. Equal texts stay equal, since a template may look a tool up by name."""
    return _rewritten(example, cache(lambda text: regex.sub(mark, lambda _: stand_in(), text)))


def redact(examples: Sequence[Example], published: Published, seed: int) -> Redacted:
    """Put a mark in place of each private word, and a random number in place of each number.

    The result is shuffled by what is left, so that not even its order depends on what is gone.
    """
    mask, draw = _masking(examples, published), random.Random(seed)

    def order(pair: tuple[Example, Example]) -> bytes:
        return hashlib.blake2b(json.dumps([seed, *pair[0].content]).encode()).digest()

    def number() -> str:
        return str(draw.randrange(2, draw.choice((10, 10, 100, 100, 1000))))

    pairs = sorted(((_rewritten(example, mask), example) for example in examples), key=order)
    # Examples that differed only in their private words would otherwise stand together.
    draw.shuffle(pairs)
    redacted = [_with_replaced(masked, _NUMBER, number) for masked, _ in pairs]
    return Redacted(redacted, [typed for _, typed in pairs])


@cache
def _stand_in_words() -> list[str]:
    return sorted(word for word in common_words() if word.isascii() and word.islower())


def with_stand_ins(redacted: Sequence[Example], seed: int) -> list[Example]:
    """Put a random common word in place of each hidden one, for a language model to read."""
    words, draw = _stand_in_words(), random.Random(seed)
    placed = (_rewritten(example, with_random_places) for example in redacted)
    marks = f"[{HIDDEN}{HIDDEN_HALF}]"
    return [_with_replaced(example, marks, lambda: draw.choice(words)) for example in placed]
