"""Repair slips of typing, since a sentence encoder knows few misspelt words."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from string import ascii_lowercase

# Only these words are repaired. Capitals mark a name or an acronym, except at the very start.
REPAIRABLE = re.compile(r"(?:\A[A-Z]|(?<![\w'’])[a-z])[a-z]{2,19}(?![\w'’])")  # noqa: RUF001
LONGEST_SHORTHAND = 10


def known_words(*vocabularies: Mapping[str, int]) -> dict[str, int]:
    """Return the tokenizers' whole words, ranked by token id, which runs roughly by frequency.

    The words that all of them have come first, since the rest are often just the starts of words.
    """
    found: Counter[str] = Counter()
    for vocabulary in vocabularies:
        space = next((mark for mark in "Ġ▁" if mark + "the" in vocabulary), "")
        word = re.compile(space + "[a-z]+")
        tokens = sorted(filter(word.fullmatch, vocabulary), key=vocabulary.__getitem__)
        found.update(token.removeprefix(space) for token in tokens)
    return {word: rank for rank, (word, _) in enumerate(found.most_common())}


def _with_a_vowel(word: str) -> list[str]:
    return [word[:at] + vowel + word[at:] for at in range(1, len(word) + 1) for vowel in "aeiou"]


def repaired(typed: str, words: Mapping[str, int]) -> str:
    """Replace an unknown word by the commonest known one that is one slip or two vowels away."""
    word = typed.lower()
    if word in words or word.removesuffix("s") in words:
        return typed
    # A first letter is seldom wrong.
    cuts = [(word[:at], word[at:]) for at in range(1, len(word) + 1)]
    swapped = [a + b[1] + b[0] + b[2:] for a, b in cuts if len(b) > 1]
    undoubled = [a + b[1:] for a, b in cuts if b[:1] == a[-1]]
    inserted = [a + letter + b for a, b in cuts for letter in ascii_lowercase]
    known = words.keys() & (swapped + undoubled + inserted)
    if not known and len(word) <= LONGEST_SHORTHAND:
        known = words.keys() & [two for one in _with_a_vowel(word) for two in _with_a_vowel(one)]
    if not known:
        known = words.keys() & [a + new + b[1:] for a, b in cuts for new in ("", *ascii_lowercase)]
    return min(known, key=words.__getitem__, default=typed)


def with_repairs(text: str, words: Mapping[str, int]) -> str:
    """Return a text with each unknown word repaired, although it may only be a rare one."""
    if not words:
        return text
    repair = lru_cache(None)(lambda word: repaired(word, words))
    return REPAIRABLE.sub(lambda word: repair(word[0]), text.lower() if text.isupper() else text)
