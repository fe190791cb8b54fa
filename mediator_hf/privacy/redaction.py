"""Rewrites an expert's examples so that they no longer depend on their private words."""

import hashlib
import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import regex

from mediator_hf.privacy.places import place_marks, with_random_places
from mediator_hf.privacy.words import (
    common_words,
    is_common,
    is_common_alone,
    is_number,
    shared_words,
)
from mediator_hf.prompts import Example
from mediator_hf.runtime.fingerprints import HIDDEN, WORD

# Chat templates act on the values of these keys, which no user wrote.
STRUCTURAL_KEYS = frozenset({"role", "type", "id", "tool_call_id"})
# Marks a number until the examples are in order. It is no part of any word.
_NUMBER = "\ufffb"
# A word with a capital, and none beside it. Several in a row are likely to be a name.
_LONE_CAPITAL = r"(?<!\p{Lu}\p{L}*\.? )\p{Lu}\p{Ll}+(?![\p{L}\p{M}\p{N}]| \p{Lu})"
_PLACE = r"(?i:\L<places>)(?![\p{L}\p{M}\p{N}])"


@dataclass(frozen=True)
class Published:
    """What the repository holds as text in any case, so that hiding it would gain nothing.

    The words of the `texts` are kept wherever they stand, apart from numbers. The `markers`, such
    as special tokens and the halves of a wrapper, are kept where they stand whole.
    """

    texts: Sequence[str] = ()
    markers: Sequence[str] = ()


class Redacted(NamedTuple):
    """The same `examples` in the same order, redacted and as they were `typed`."""

    examples: list[Example]
    typed: list[Example]


def _rewritten_value(value: Any, rewrite: Callable[[str], str], is_data: bool = False) -> Any:
    """In a call's arguments everything `is_data`, the keys and the numbers too."""
    if isinstance(value, str):
        return rewrite(value)
    if isinstance(value, list | tuple):
        return type(value)(_rewritten_value(item, rewrite, is_data) for item in value)
    if not isinstance(value, dict):
        return 1 if type(value) in (int, float) else value
    if is_data:
        return {rewrite(key): _rewritten_value(item, rewrite, True) for key, item in value.items()}
    return {
        key: item
        if key in STRUCTURAL_KEYS and isinstance(item, str)
        else _rewritten_value(item, rewrite, key == "arguments")
        for key, item in value.items()
    }


def _rewritten(example: Example, rewrite: Callable[[str], str]) -> Example:
    fields = example.prompt, example.response, example.messages, example.tools
    return Example(*_rewritten_value(fields, rewrite)).at(example.place)


def _texts(example: Example) -> list[str]:
    texts: list[str] = []

    def collect(text: str) -> str:
        texts.append(text)
        return text

    _rewritten(example, collect)
    return texts


def _masking(examples: Sequence[Example], published: Published) -> Callable[[str], str]:
    """Return a function that puts a mark in place of each private word and each number."""
    texts = [_texts(example) for example in examples]
    kept = shared_words(texts) | {word for text in published.texts for word in WORD.findall(text)}
    markers = [marker.strip() for marker in published.markers if not marker.strip().isalnum()]
    pieces = regex.compile(
        rf"(?P<marker>\L<markers>)|(?P<place>{_PLACE})|(?P<lone>{_LONE_CAPITAL})"
        rf"|{_NUMBER}|{WORD.pattern}",
        places=list(place_marks()),
        markers=[marker for marker in markers if marker] or [HIDDEN],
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
        return piece["marker"] or shown(piece[0], bool(piece["lone"]))

    return cache(lambda text: pieces.sub(masked, text))


def _with_replaced(example: Example, mark: str, stand_in: Callable[[], str]) -> Example:
    return _rewritten(example, lambda text: regex.sub(mark, lambda _: stand_in(), text))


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
