"""Put held-out prompts as applications and other people would, to measure a router with."""

import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from mediator_hf.runtime.conversations import PLACEHOLDER, Conversation
from mediator_hf.runtime.request_finder import tokens

from .public_text import synonyms, wrappers

# A template is known by the words at its start or its end, if this many prompts share them.
LEAST_FILLINGS = 3
EDGES = (slice(2), slice(-2, None), slice(1), slice(-1, None))


def template_numbers(conversations: Sequence[Conversation]) -> list[int]:
    """Return a number for each conversation, which is the same for those that fill one template.

    A template that most of them fill is not counted, since nothing would be left to learn from.
    """
    turns = (dict(reversed(each.turns)).get("user", "") for each in conversations)
    worded = [[word for word in tokens(text) if word[0].isalnum()] for text in turns]
    edges = [[(at, *words[edge]) for at, edge in enumerate(EDGES)] for words in worded]
    sizes, numbers = Counter(edge for row in edges for edge in row), dict[object, int]()
    templates = (
        next((edge for edge in row if LEAST_FILLINGS <= sizes[edge] <= len(edges) / 2), place)
        for place, row in enumerate(edges)
    )
    return [numbers.setdefault(template, len(numbers)) for template in templates]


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
