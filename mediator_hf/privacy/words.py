"""Decide which words of an expert's prompts a repository may depend on."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache

import regex

from mediator_hf.runtime.fingerprints import HIDDEN, WORD, masked_digest

from .languages import language, read_text
from .places import KINDS, with_random_places

# An uncommon word is kept if this many prompts use it, each among other neighbours.
LEAST_PROMPTS = 3
# A word with a capital may be a name, so this share of the prompts must use it too.
NAME_SHARE = 0.05
# However much is hidden, a text of this many words is known by their number and its punctuation.
TELLING_WORDS = 5
# With this share of its words hidden, a text no longer reads like the one that was typed.
GARBLED_SHARE = 0.25
DIGIT = regex.compile(r"\p{N}")
NUMBER_WORD = regex.compile(
    r"(?i)zero|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|hundred|thousand"
    r"|million|(thir|four|fif|six|seven|eigh|nine)teen|(twen|thir|for|fif|six|seven|eigh|nine)ty"
)
# `WORD` cuts a script without spaces into pairs of characters. Where only one of a pair is hidden,
# this takes its place. It is a Han character, so the text is still cut as the typed one is.
HIDDEN_HALF = "\u303b"
_HIDDEN_AND_SPACE = regex.compile(f" ?{HIDDEN}|{HIDDEN_HALF}")


def common_words() -> frozenset[str]:
    """Return the English words that identify nobody. Those with a capital are common anywhere."""
    return language("en").words


@cache
def name_words() -> frozenset[str]:
    """Return the common words that are people's names when they have a capital, such as "Bill"."""
    return frozenset(read_text("name_words.txt").split())


@lru_cache(2**16)
def is_common(word: str) -> bool:
    """Return whether a word is a common English one, an inflection of one, or one in capitals."""
    if word.islower():
        return language("en").knows(word)
    # Capitals throughout are no sign of a name.
    return word in common_words() or (word.isupper() and word.lower() in common_words())


def is_common_alone(word: str) -> bool:
    """Return whether a word with a capital is common, given that its neighbours have none."""
    return word not in name_words() and word.lower() in common_words()


def is_number(word: str) -> bool:
    return bool(DIGIT.search(word) or NUMBER_WORD.fullmatch(word))


def _as_neighbour(word: str) -> str:
    """Return what a word counts as beside another. All numbers are alike, and so are all names."""
    if is_number(word):
        return "0"
    return "A" if word.istitle() and not is_common(word) else word.casefold()


def shared_words(texts_by_prompt: Sequence[Iterable[str]]) -> set[str]:
    """Return the words that are part of an expert's subject, and not of any one prompt.

    Repeating a word does not make it shared. A line counts for one prompt alone, so a system
    prompt, a pasted document and a dialogue's earlier turns count once. A word also needs
    different neighbours on both sides, which a full name and a fixed instruction do not have.
    """
    by_prompt = [
        {line for text in texts for line in text.splitlines()} for texts in texts_by_prompt
    ]
    prompts, fresh_uses = Counter[str](), Counter[str]()
    before, after = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    counted: set[str] = set()
    seen: set[tuple[str, str, str]] = set()
    # The longest go first, so that a dialogue claims its lines before its own beginning does.
    for lines in sorted(by_prompt, key=lambda lines: (-len(lines), sorted(lines))):
        uses = set()
        for line in lines - counted:
            words = WORD.findall(line)
            neighbours = ["", *map(_as_neighbour, words), ""]
            for place, word in enumerate(words):
                before[word].add(left := neighbours[place])
                after[word].add(right := neighbours[place + 2])
                uses.add((left, word, right))
        prompts.update({word for _, word, _ in uses})
        # A passage that recurs inside different lines brings no new use either.
        fresh_uses.update({word for _, word, _ in uses - seen})
        counted |= lines
        seen |= uses
    return {
        word
        for word, count in prompts.items()
        if min(fresh_uses[word], len(before[word]), len(after[word])) >= LEAST_PROMPTS
        and (word == word.lower() or count >= NAME_SHARE * len(by_prompt))
    }


def _hidden_words(redacted: str) -> list[bool]:
    """Return which words are hidden. A number only stands in for the one that was typed."""
    words = WORD.findall(redacted)
    return [word == HIDDEN or HIDDEN_HALF in word or bool(DIGIT.search(word)) for word in words]


@lru_cache(1024)
def fingerprint(redacted: str) -> str:
    """Return "DIGEST-MASK" for a redacted text, or just its digest if nothing in it is hidden.

    The mask says which words are hidden, so the text as it was typed has the same fingerprint.
    """
    flags = "".join("1" if hidden else "0" for hidden in _hidden_words(redacted))
    bits = int(flags[::-1] or "0", 2)
    return masked_digest(redacted, f"{bits:x}" if bits else "")


def is_mostly_shown(redacted: str) -> bool:
    """Return whether at least half of a text's words are left."""
    hidden = _hidden_words(redacted)
    return 2 * sum(hidden) <= len(hidden)


@lru_cache(1024)
def is_recognisable(redacted: str) -> bool:
    """Return whether enough is left of a text to tell it from most others."""
    return is_mostly_shown(redacted) or len(WORD.findall(redacted)) >= TELLING_WORDS


def is_garbled(redacted: str) -> bool:
    """Return whether so much is hidden that a text no longer reads like the one that was typed."""
    words = WORD.findall(redacted)
    hidden = sum(word == HIDDEN or HIDDEN_HALF in word or word in KINDS for word in words)
    return hidden > GARBLED_SHARE * len(words)


def without_hidden(redacted: str) -> str:
    """Return a redacted text with random places, and nothing where other hidden words stood."""
    return _HIDDEN_AND_SPACE.sub("", with_random_places(redacted))
