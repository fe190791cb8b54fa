"""Find the common words of Chinese, Japanese and Thai, which have no spaces between words."""

from collections.abc import Iterator
from functools import cache

import regex

from .languages import language, never_common

_RUN = regex.compile(r"(?P<thai>\p{Thai}+)|[\p{Han}\p{Hiragana}\p{Katakana}ー]+")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
# A word does not end before a mark or a following vowel, or after a leading vowel.
_CLUSTER = regex.compile(r"[เ-ไ]*.[\p{M}ะาำ]*")


@cache
def _forms(code: str) -> frozenset[str]:
    """Return a language's words with all their endings, and those that are never common."""
    listed = language(code)
    inflected = (
        stem + ending.strip("()")
        for stem, patterns in listed.stems.items()
        for endings in patterns
        for ending in endings.pattern.split("|")
    )
    return listed.words.union(inflected, listed.rules["anywhere"], never_common())


@cache
def _beginnings(code: str) -> frozenset[str]:
    return frozenset(form[:end] for form in _forms(code) for end in range(1, len(form) + 1))


def _cut(run: str, code: str) -> list[str]:
    """Cut a run so that the fewest characters are in no word, and then into the fewest pieces."""
    forms, beginnings = _forms(code), _beginnings(code)
    clusters = _CLUSTER.findall(run)
    # From each cluster on, this has the two costs of the best cut, and where its first piece ends.
    best = {len(clusters): (0, 0, 0)}
    for start in reversed(range(len(clusters))):
        unknown, pieces, _ = best[start + 1]
        choices, word = [(unknown + len(clusters[start]), pieces + 1, start + 1)], ""
        for end in range(start + 1, len(clusters) + 1):
            if (word := word + clusters[end - 1]) not in beginnings:
                break
            if word in forms:
                choices.append((best[end][0], best[end][1] + 1, end))
        best[start] = min(choices)
    cut, start = [], 0
    while start < len(clusters):
        cut.append("".join(clusters[start : (start := best[start][2])]))
    return cut


def common_unspaced_spans(line: str) -> Iterator[tuple[int, int]]:
    """Yield where a line has common words. A short one beside a hidden one may be in a name."""
    han = "ja" if _KANA.search(line) else "zh"
    for run in _RUN.finditer(line):
        code = "th" if run["thai"] else han
        listed, start = language(code), run.start()
        words = _cut(run[0].translate(listed.alike), code)
        common = [True, *(w in _forms(code) and w not in never_common() for w in words), True]
        for place, word in enumerate(words):
            is_safe = len(word) >= listed.shortest or word in listed.rules["anywhere"]
            if common[place + 1] and (is_safe or (common[place] and common[place + 2])):
                yield start, start + len(word)
            start += len(word)
