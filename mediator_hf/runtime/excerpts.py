"""The parts of a turn that the topic router reads, with slips of spelling repaired."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from string import ascii_lowercase
from typing import NamedTuple

# Characters read at each end of a turn, and the sentences there that are also read alone.
WINDOW, SENTENCES = 200, 2
LONGEST_SHORTHAND = 10
SENTENCE_END = re.compile(r"(?<=[.?!:])\s+|\n|(?<=[。？！])(?=.)")  # noqa: RUF001
# Capitals mark a name or an acronym, except at the very start.
WORD = re.compile(r"(?:\A[A-Z]|(?<![\w'’])[a-z])[a-z]{2,19}(?![\w'’])")  # noqa: RUF001


class Excerpt(NamedTuple):
    """`apart` says that it is from a short line at one end of a longer text."""

    text: str
    whole: bool = False
    apart: bool = False


def digest(text: str) -> str:
    """Return a short hash that ignores case and spacing. It can confirm a guess at the text."""
    plain = " ".join(text.casefold().split()).encode(errors="replace")
    return hashlib.blake2b(plain, digest_size=4).hexdigest()


def known_words(*vocabularies: Mapping[str, int]) -> dict[str, int]:
    """The tokenizers' whole words, ranked by token id, which runs roughly by frequency.

    Those that all of them have come first, since the rest are often just the starts of words.
    """
    found: Counter[str] = Counter()
    for vocabulary in vocabularies:
        space = next((mark for mark in "Ġ▁" if mark + "the" in vocabulary), "")
        word = re.compile(space + "[a-z]+")
        tokens = sorted(filter(word.fullmatch, vocabulary), key=vocabulary.__getitem__)
        found.update(token.removeprefix(space) for token in tokens)
    return {word: rank for rank, (word, _) in enumerate(found.most_common())}


def with_a_vowel(word: str) -> list[str]:
    return [word[:at] + vowel + word[at:] for at in range(1, len(word) + 1) for vowel in "aeiou"]


def repaired(typed: str, words: Mapping[str, int]) -> str:
    """An unknown word becomes the commonest known one that is one slip or two vowels away."""
    word = typed.lower()
    if word in words or word.removesuffix("s") in words:
        return typed
    # A first letter is seldom wrong.
    cuts = [(word[:at], word[at:]) for at in range(1, len(word) + 1)]
    likely = [a + b[1] + b[0] + b[2:] for a, b in cuts if len(b) > 1]
    likely += [a + b[1:] for a, b in cuts if b[:1] == a[-1]]
    likely += [a + letter + b for a, b in cuts for letter in ascii_lowercase]
    others = (a + letter + b[1:] for a, b in cuts for letter in ("", *ascii_lowercase))
    known = [own for own in likely if own in words]
    if not known and len(word) <= LONGEST_SHORTHAND:
        known = [own for one in with_a_vowel(word) for own in with_a_vowel(one) if own in words]
    known = known or [own for own in others if own in words]
    return min(known, key=words.__getitem__, default=typed)


def respelt(text: str, words: Mapping[str, int], repairs: dict[str, str] | None = None) -> str:
    """`repairs` remembers them for other texts that have the same words."""
    known = {} if repairs is None else repairs

    def repair(match: re.Match[str]) -> str:
        if match[0] not in known:
            known[match[0]] = repaired(match[0], words)
        return known[match[0]]

    return WORD.sub(repair, text.lower() if text.isupper() else text) if words else text


def both_ends(text: str) -> str:
    ends = text if len(text) <= 2 * WINDOW else f"{text[:WINDOW]} {text[-WINDOW:]}"
    return " ".join(ends.split())


def excerpts(text: str) -> list[Excerpt]:
    """Both ends together, and then the first and last sentences, where requests usually stand."""
    whole, reach = both_ends(text), min(WINDOW, len(text) // 2)
    found = {whole: Excerpt(whole, whole=True)}
    head, tail = text[:WINDOW], text[-WINDOW:]
    first_line = head.split("\n")[0] if "\n" in head[:reach] else ""
    last_line = tail.split("\n")[-1] if "\n" in tail[len(tail) - reach :] else ""
    for end, step, line in ((head, 1, first_line), (tail, -1, last_line)):
        sentences = [own for own in SENTENCE_END.split(end) if own.strip()]
        for sentence in sentences[::step][:SENTENCES]:
            own = Excerpt(both_ends(sentence), apart=sentence in line)
            found.setdefault(own.text, own)
    return list(found.values())


def with_repairs(typed: list[Excerpt], words: Mapping[str, int]) -> list[Excerpt]:
    """An unknown word may be a slip or a rare word, so an excerpt with one is read both ways."""
    repairs: dict[str, str] = {}
    twins = ((own, respelt(own.text, words, repairs)) for own in typed)
    return typed + [own._replace(text=new) for own, new in twins if new != own.text]
