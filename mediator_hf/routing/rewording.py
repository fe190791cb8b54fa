"""Put held-out prompts as applications and other people would, to measure a router with."""

import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby

from mediator_hf.runtime.conversations import PLACEHOLDER, Conversation

from .public_text import synonyms, wrappers

# A word belongs to a template if this share of an expert's prompts has it.
TEMPLATE_SHARE = 0.1


def template_numbers(conversations: Sequence[Conversation]) -> list[int]:
    """Return a number for each conversation, which is the same for those that fill one template.

    A template that most of them fill is not counted, since nothing would be left to learn from.
    """
    turns = (dict(reversed(each.turns)).get("user", "") for each in conversations)
    worded = [re.findall(r"\w+", text.lower()) for text in turns]
    holders = Counter(word for words in worded for word in set(words))
    fixed = {word for word in holders if holders[word] >= max(3, TEMPLATE_SHARE * len(worded))}
    templates = [
        tuple(word for word, _ in groupby(word if word in fixed else "" for word in words))
        for words in worded
    ]
    sizes, numbers = Counter(templates), dict[object, int]()
    keys = (each if 2 * sizes[each] <= len(worded) else at for at, each in enumerate(templates))
    return [numbers.setdefault(key, len(numbers)) for key in keys]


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
