"""The parts of a turn that the topic router reads, with slips of spelling repaired."""

import hashlib
import re
from collections.abc import Collection, Mapping
from string import ascii_lowercase

# Characters read at each end of a turn.
WINDOW = 200
SENTENCE_END = re.compile(r"(?<=[.?!:])\s+|\n|(?<=[。？！])(?=.)")  # noqa: RUF001
WORD = re.compile(r"(?<![\w'’])[A-Za-z]{3,20}(?![\w'’])")  # noqa: RUF001


def digest(text: str) -> str:
    """Enough to recognise a text, and far too little to recover it."""
    plain = " ".join(text.casefold().split()).encode(errors="replace")
    return hashlib.blake2b(plain, digest_size=4).hexdigest()


def without_lines(text: str, digests: Collection[str]) -> str:
    if not digests:
        return text
    return "\n".join(line for line in text.split("\n") if digest(line) not in digests).strip()


def known_words(*vocabularies: Mapping[str, int]) -> dict[str, int]:
    """The tokenizers' whole words, ranked by token id, which runs roughly by frequency."""
    found: list[str] = []
    for vocabulary in vocabularies:
        space = next((mark for mark in "Ġ▁" if mark + "the" in vocabulary), "")
        word = re.compile(space + "[a-z]+")
        tokens = sorted(filter(word.fullmatch, vocabulary), key=vocabulary.__getitem__)
        found += [token.removeprefix(space) for token in tokens]
    return {word: rank for rank, word in enumerate(dict.fromkeys(found))}


def respelt(text: str, words: Mapping[str, int]) -> str:
    """Each unknown word is replaced by the commonest known one that is a single slip away."""

    def repair(match: re.Match[str]) -> str:
        word = match[0].lower()
        if word in words or word.removesuffix("s") in words:
            return match[0]
        # A first letter is seldom wrong.
        cuts = [(word[:at], word[at:]) for at in range(1, len(word) + 1)]
        likely = [a + b[1] + b[0] + b[2:] for a, b in cuts if len(b) > 1]
        likely += [a + b[1:] for a, b in cuts if b[:1] == a[-1]]
        likely += [a + letter + b for a, b in cuts for letter in ascii_lowercase]
        others = [a + letter + b[1:] for a, b in cuts for letter in ("", *ascii_lowercase)]
        known = [own for own in likely if own in words] or [own for own in others if own in words]
        return min(known, key=words.__getitem__, default=match[0])

    return WORD.sub(repair, text) if words else text


def excerpts(text: str, words: Mapping[str, int]) -> list[str]:
    """Both ends together. A long turn adds its first and last sentences, where instructions go."""
    found = [text if len(text) <= 2 * WINDOW else f"{text[:WINDOW]} {text[-WINDOW:]}"]
    if len(text) > WINDOW or "\n" in text:
        found += [SENTENCE_END.split(text[:WINDOW])[0], SENTENCE_END.split(text[-WINDOW:])[-1]]
    return [respelt(" ".join(own.split()), words) for own in found]


def stand_apart(text: str) -> list[bool]:
    """For each of the `excerpts`, whether it is from a short line at one end of a longer text."""
    reach = min(WINDOW, len(text) // 2)
    return [False, "\n" in text[:reach], "\n" in text[len(text) - reach :]]
