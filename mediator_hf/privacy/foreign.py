"""Find the common words of the languages other than English that have spaces between words.

A word that is common in one language is often a name in another, so each line keeps only the
words of the language that it is written in.
"""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

import regex

from mediator_hf.runtime.fingerprints import WORD

from .languages import language, lower, never_common
from .words import is_common, is_common_alone, name_words

LATIN = ("de", "fr", "es", "it", "pt", "nl", "sv", "da", "pl", "tr", "id", "vi")
SCRIPTS = {
    regex.compile(rf"\p{{{script}}}"): codes
    for script, codes in {
        "Latin": LATIN,
        "Cyrillic": ("ru", "uk"),
        "Arabic": ("ar",),
        "Devanagari": ("hi",),
        "Hangul": ("ko",),
    }.items()
}
# A line is in a language if it has at most this many English words for each word of that language.
ENGLISH_PER_WORD = 2
# Each of these is matched where a word starts. After a colon, a word alone is likely to be a name.
_STARTS_SENTENCE = regex.compile(r"(?<=^\W*|[.!?¿¡…]\W*)|(?<=[:\p{Pi}\"„]\s?)\w+\W\p{Ll}")
_AFTER_TITLE = regex.compile(
    r"(?<=\b(Herrn?|Frau|Familie|Firma|(\p{Lu}|[DFHMS]r|Dhr|Dott|Mme|Mr?s|Prof|Sig|Sra|St)\.) )"
)
_IN_ADDRESS = regex.compile(r"(?<=[@_]|\w\.)|\w{1,40}([@_]|\.\w)")


@lru_cache(2**16)
def _languages_of(word: str) -> frozenset[str]:
    """Return the languages that know a word as it is typed."""
    codes = next((codes for script, codes in SCRIPTS.items() if script.match(word)), ())
    return frozenset(code for code in codes if language(code).knows(word))


def _readings(line: str) -> Iterator[tuple[regex.Match[str], frozenset[str], bool]]:
    """Yield each word, the languages in which it is common, and whether it is a sign of them.

    A German noun inside a sentence is no sign, since it looks like a name in any other language.
    """
    matches = list(WORD.finditer(line))
    words = [match[0] for match in matches]
    if line.isupper():
        # Elsewhere a word in capitals may be the short name of a party, a firm or a condition.
        words = [lower(word) for word in words]
    padded, end_of_name = ["", *map(lower, words), ""], None
    for place, (match, word) in enumerate(zip(matches, words, strict=True)):
        start, has_capital = match.start(), word[0].isupper()
        codes, is_sign = _languages_of(word), not has_capital
        pairs = " ".join(padded[place : place + 2]), " ".join(padded[place + 1 : place + 3])
        if (
            _IN_ADDRESS.match(line, start)
            or not never_common().isdisjoint(pairs)
            or (has_capital and (start - 1 == end_of_name or _AFTER_TITLE.match(line, start)))
        ):
            codes = frozenset()
        elif word.istitle() and word not in name_words() and _STARTS_SENTENCE.match(line, start):
            codes, is_sign = codes | _languages_of(lower(word)), True
        if has_capital and not (codes or is_common(word)):
            end_of_name = match.end()
        yield match, codes, is_sign and not (is_common(word) or is_common_alone(word))


def common_foreign_spans(line: str) -> list[tuple[int, int]]:
    """Return where a line has common words of the language that explains most of it."""
    readings = list(_readings(line))
    signs = Counter(code for _, codes, is_sign in readings if is_sign for code in codes)
    if not signs:
        return []
    # Words that English has too are no signs, but they help to tell close languages apart.
    known = Counter(code for _, codes, _ in readings for code in codes & signs.keys())
    most = max(known.values())
    best = {code for code, count in known.items() if count == most}
    english = sum(is_common(word[0]) and not codes & best for word, codes, _ in readings)
    best = {code for code in best if ENGLISH_PER_WORD * signs[code] >= english}
    return [word.span() for word, codes, _ in readings if codes & best]
