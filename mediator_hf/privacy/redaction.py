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
from mediator_hf.runtime.excerpts import HIDDEN, WORD

from .places import place_marks, with_random_places
from .words import (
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

    @cache
    def shown(word: str, is_lone: bool) -> str:
        if is_number(word):
            return _NUMBER
        is_safe = word in kept or is_common(word) or (is_lone and is_common_alone(word))
        return word if is_safe else HIDDEN

    def masked(piece: regex.Match[str]) -> str:
        if place := piece["place"]:
            words = place.split(" ")
            if all(word in kept or is_common(word) for word in words):
                return place
            return " ".join([place_marks().get(place.lower(), HIDDEN)] * len(words))
        if piece["spelt"]:
            return WORD.sub(HIDDEN, piece[0])
        return piece["marker"] or shown(piece[0], bool(piece["lone"]))

    return cache(lambda text: pieces.sub(masked, text))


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


def with_stand_ins(redacted: Sequence[Example], seed: int) -> list[Example]:
    """Put a random common word in place of each hidden one, for a language model to read."""
    words = sorted(word for word in common_words() if word.isascii() and word.islower())
    draw = random.Random(seed)
    placed = (_rewritten(example, with_random_places) for example in redacted)
    return [_with_replaced(example, HIDDEN, lambda: draw.choice(words)) for example in placed]
