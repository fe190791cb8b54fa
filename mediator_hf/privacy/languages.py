"""Read the lists of common words in `common/`, and the rules by which those words inflect.

A file has a header, an empty line, and its words. A line of the header is "KEY = VALUES", and a
repeated key adds values. Each value is a regular expression, apart from those of `shortest`,
`alike` and `anywhere`, and the endings of a language without spaces.

    shortest   Only a word of this many characters inflects or stands in a compound.
    -END       A word with this end may have one of these in its place. "()" is no ending.
    nouns      A word with a capital may have one of these after it, and no other ending.
    prefix     A word may have one of these before it.
    joint      Two words make a compound with one of these between them.
    unjoined   No compound contains these, since it could be a surname, a place or a condition.
    alike      "áa" reads "á" as "a", and a character alone is ignored.
    anywhere   Without spaces, these words stay beside a hidden one, although they are too short.
"""

import re
import unicodedata
from collections import defaultdict
from functools import cache
from importlib.resources import files

# With a shorter part, many names would pass for compounds.
SHORTEST_PART = 4
# No longer word is looked up, since the work grows with the square of its length.
LONGEST_WORD = 40


def read_text(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


@cache
def never_common() -> frozenset[str]:
    """Return the words and pairs of words that no list or rule makes common, in lower case."""
    lines = (line for line in read_text("never_common.txt").splitlines() if line[:1] != "#")
    return frozenset(word.replace("_", " ") for line in lines for word in line.split())


def lower(word: str) -> str:
    """Return a word in lower case, without the loose dot that Python leaves of a Turkish "İ"."""
    return unicodedata.normalize("NFC", word.replace("İ", "i").lower())


class Language:
    """This holds one language's common words. A word listed with a capital is known both ways."""

    def __init__(self, text: str) -> None:
        header, _, listed = unicodedata.normalize("NFC", text).partition("\n\n")
        self.rules = defaultdict[str, list[str]](list)
        for line in header.splitlines():
            if not line.startswith("#"):
                key, _, values = line.partition(" = ")
                self.rules[key] += values.split()
        self.alike = {ord(pair[0]): pair[1:] for pair in self.rules["alike"]}
        self.shortest = int(self.rules.get("shortest", ["0"])[0])
        self.prefix, self.joint, self.unjoined = map(self._pattern, ("prefix", "joint", "unjoined"))
        words = listed.translate(self.alike).split()
        self.words = frozenset(words + lower(listed).translate(self.alike).split())
        # This has the patterns of the endings that may follow each stem.
        self.stems: dict[str, list[re.Pattern[str]]] = {}
        for key in [key for key in self.rules if key[0] == "-" or key == "nouns"]:
            end = "" if key == "nouns" else key[1:].translate(self.alike)
            endings = self._pattern(key)
            for word in words:
                is_noun = word[0].isupper()
                if (
                    word.endswith(end)
                    and len(word) >= self.shortest
                    and is_noun == (key == "nouns")
                ):
                    for stem in {word.removesuffix(end), word.removesuffix(end).lower()}:
                        self.stems.setdefault(stem, []).append(endings)

    def _pattern(self, key: str) -> re.Pattern[str]:
        """Return a pattern for any of a key's values. It matches nothing if there are none."""
        return re.compile("|".join(self.rules[key]).translate(self.alike) or "(?!)")

    def knows(self, word: str) -> bool:
        """Return whether a word is listed, or is made of listed ones by the language's rules."""
        if len(word) > LONGEST_WORD or lower(word) in never_common():
            return False
        word = unicodedata.normalize("NFC", word).translate(self.alike)
        return self._is_form(word) or self._has_prefix(word) or self._is_compound(word)

    def _is_form(self, word: str) -> bool:
        return word in self.words or any(
            endings.fullmatch(word, cut)
            for cut in range(1, len(word) + 1)
            for endings in self.stems.get(word[:cut], ())
        )

    def _has_prefix(self, word: str) -> bool:
        return bool(self.prefix.match(word)) and any(
            self.prefix.fullmatch(word, 0, cut) and self._is_form(word[cut:])
            for cut in range(1, len(word) - self.shortest + 1)
        )

    def _is_compound(self, word: str) -> bool:
        """Return whether a word has two common parts. With a capital, the last is a noun."""
        plain = word.lower()
        if not self.rules["joint"] or self.unjoined.search(plain):
            return False
        cuts = range(SHORTEST_PART, len(word) - SHORTEST_PART + 1)
        return any(
            self._is_form(word[start:].capitalize() if word.istitle() else word[start:])
            for end in cuts
            if self._is_form(plain[:end])
            for start in range(end, cuts.stop)
            if self.joint.fullmatch(plain, end, start)
        )


@cache
def language(code: str) -> Language:
    return Language(read_text(f"common/{code}.txt"))
