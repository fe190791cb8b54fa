"""Choose the text that the topic router reads of a turn.

It skips the lines that it knows by their fingerprints, takes a few excerpts of the rest, and
repairs slips. A fingerprint recognises a line or a system prompt without its private words.
"""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import lru_cache
from string import ascii_lowercase
from typing import NamedTuple

import regex

# This many characters are read at each end of a turn, and this many sentences there are read alone.
WINDOW, SENTENCES = 200, 2
SENTENCE_END = re.compile(r"(?<=[.?!:])\s+|\n|(?<=[。？！])(?=.)")  # noqa: RUF001

# Only these words are repaired. Capitals mark a name or an acronym, except at the very start.
REPAIRABLE = re.compile(r"(?:\A[A-Z]|(?<![\w'’])[a-z])[a-z]{2,19}(?![\w'’])")  # noqa: RUF001
LONGEST_SHORTHAND = 10

# This takes the place of each word that a merge has redacted.
HIDDEN = "\ufffc"
# These scripts have no spaces, so two characters, or a run of kana, count as a word.
_UNSPACED = r"\p{Han}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD = regex.compile(
    rf"{HIDDEN}|(?:[{_UNSPACED}]\p{{M}}*){{1,2}}|\p{{Hiragana}}+|[\p{{Katakana}}ー]+"
    rf"|(?V1)[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}\p{{Hiragana}}\p{{Katakana}}ー]]+"
)
# Clients send these system prompts whatever they want, so they tell nothing.
STOCK_SYSTEM = regex.compile(r"(?i)\s*you\s+are\s+(a\s+helpful|an)(\s+AI)?\s+assistant\.?\s*")


def digest(text: str) -> str:
    """Return a short hash that ignores case and spacing. It can confirm a guess at the text."""
    plain = " ".join(text.casefold().split()).encode(errors="replace")
    return hashlib.blake2b(plain, digest_size=4).hexdigest()


# Most requests of an application have the same system prompt.
@lru_cache(16)
def masked_digest(text: str, mask: str) -> str:
    """Return the fingerprint of a text without the words whose bits are set in the hex `mask`."""
    if not mask:
        return digest(text)
    bits = reversed(f"{int(mask, 16):b}")
    shown = WORD.sub(lambda word: HIDDEN if next(bits, "0") == "1" else word[0], text)
    return f"{digest(shown)}-{mask}"


def looseness(text: str, fingerprints: Collection[str]) -> float:
    """Return how few words must be hidden for a text to have one of the fingerprints, or inf."""
    masks = {stored.partition("-")[2] for stored in fingerprints}
    if STOCK_SYSTEM.fullmatch(text):
        # It would pass for "You are a ... assistant."
        masks &= {""}
    fitting = (mask for mask in masks if masked_digest(text, mask) in fingerprints)
    return min((int(mask or "0", 16).bit_count() for mask in fitting), default=math.inf)


def matches(text: str, fingerprints: Collection[str]) -> bool:
    """Return whether a text has one of the fingerprints, whatever stands in its hidden places."""
    return looseness(text, fingerprints) < math.inf


def without_lines(text: str, fingerprints: Collection[str]) -> str:
    """Return a text without the lines that have one of the fingerprints."""
    if not fingerprints:
        return text
    return "\n".join(line for line in text.split("\n") if not matches(line, fingerprints)).strip()


class Excerpt(NamedTuple):
    """An excerpt stands for the `whole` turn, or is a sentence that may be on a line `apart`."""

    text: str
    whole: bool = False
    apart: bool = False


def both_ends(text: str) -> str:
    """Return a text on one line, without its middle if it is long."""
    ends = text if len(text) <= 2 * WINDOW else f"{text[:WINDOW]} {text[-WINDOW:]}"
    return " ".join(ends.split())


def excerpts(text: str) -> list[Excerpt]:
    """Return both ends together, and then the first and last sentences, where requests stand."""
    whole, reach = both_ends(text), min(WINDOW, len(text) // 2)
    found = {whole: Excerpt(whole, whole=True)}
    head, tail = text[:WINDOW], text[-WINDOW:]
    first_line = head.split("\n")[0] if "\n" in head[:reach] else ""
    last_line = tail.split("\n")[-1] if "\n" in tail[len(tail) - reach :] else ""
    for end, step, line in ((head, 1, first_line), (tail, -1, last_line)):
        sentences = [sentence for sentence in SENTENCE_END.split(end) if sentence.strip()]
        for sentence in sentences[::step][:SENTENCES]:
            excerpt = Excerpt(both_ends(sentence), apart=sentence in line)
            found.setdefault(excerpt.text, excerpt)
    return list(found.values())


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


def with_repairs(typed: list[Excerpt], words: Mapping[str, int]) -> list[Excerpt]:
    """Add a repaired copy of each excerpt with an unknown word, which may also be a rare one."""
    if not words:
        return typed
    repair = lru_cache(None)(lambda word: repaired(word, words))
    copies = []
    for excerpt in typed:
        text = excerpt.text.lower() if excerpt.text.isupper() else excerpt.text
        if (text := REPAIRABLE.sub(lambda word: repair(word[0]), text)) != excerpt.text:
            copies.append(excerpt._replace(text=text))
    return typed + copies
