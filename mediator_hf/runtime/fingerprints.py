"""Recognise a line or a system prompt by a fingerprint that leaves out its private words."""

import hashlib
import math
from collections.abc import Collection
from functools import lru_cache

import regex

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
