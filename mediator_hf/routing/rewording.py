"""Put held-out prompts as applications and other people would, to measure a router with."""

import random
import re
from dataclasses import replace
from functools import cache

from mediator_hf.runtime.conversations import PLACEHOLDER, Conversation

from .public_text import synonyms, wrappers


@cache
def _alternatives() -> tuple[re.Pattern[str], dict[str, list[str]]]:
    """Return a pattern for the phrases that have synonyms, longest first, and those synonyms."""
    others = {
        phrase: [other for other in group if other != phrase]
        for group in synonyms()
        for phrase in group
    }
    phrases = "|".join(map(re.escape, sorted(others, key=len, reverse=True)))
    return re.compile(rf"\b(?:{phrases})\b", re.IGNORECASE | re.ASCII), others


def reworded(conversation: Conversation, seed: int) -> Conversation:
    """Return a conversation in which the user says a synonym wherever the package knows one."""
    (pattern, others), draw = _alternatives(), random.Random(seed)

    def swapped(text: str) -> str:
        return pattern.sub(lambda found: draw.choice(others[found[0].lower()]), text)

    turns = tuple((r, swapped(text) if r == "user" else text) for r, text in conversation.turns)
    return replace(conversation, turns=turns)


def wrapped(conversation: Conversation, seed: int) -> Conversation:
    """Put the user's first turn among passages, beside a note or a quotation, or in an email."""
    wrapper, turns = random.Random(seed).choice(wrappers()), list(conversation.turns)
    first = [role for role, _ in turns].index("user")
    turns[first] = "user", wrapper.replace(PLACEHOLDER, turns[first][1])
    return replace(conversation, turns=tuple(turns))
