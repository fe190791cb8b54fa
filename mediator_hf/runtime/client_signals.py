"""Weigh what a client says of the expert that it wants, by its system prompt and its form."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import pad

from .conversations import Conversation
from .fingerprints import looseness, matches

# This many characters are read at each end of a long text.
WINDOW = 200
SIGNATURE_BITS, SYSTEM_PARAGRAPHS = 128, 12
# A system prompt adds these logits when it rules an expert in or out, when only one expert has
# any, and between otherwise equal experts.
DECISIVE, SUGGESTIVE, TIE_BREAK = 20.0, 8.0, 2.0
# Two system prompts are alike if at most this share of their signatures' bits differ.
ALIKE, LOGITS_PER_DISTANCE = 0.25, 40.0
# A general expert gains these logits when a prompt is in its form, and loses them in another's.
FORM_LOGITS = 6.0


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A profile is what a router knows of an expert besides the subjects of its prompts.

    It was fitted on that many `prompts`, and nearly all of them beat the fallback by `usual_margin`
    logits when held out. A `general` expert takes the prompts that are in doubt. `system_digests`
    are the fingerprints of its system prompts, and the `system_signature` is their SimHash.
    """

    name: str
    prompts: int = 0
    usual_margin: float = 0.0
    general: bool = False
    description: str | None = None
    system_digests: list[str] = field(default_factory=list)
    system_signature: str | None = None


def both_ends(text: str) -> str:
    """Return a text on one line, without its middle if it is long."""
    ends = text if len(text) <= 2 * WINDOW else f"{text[:WINDOW]} {text[-WINDOW:]}"
    return " ".join(ends.split())


def signature(vector: Tensor) -> int:
    """Return a SimHash. Similar texts share most of its bits, which are too few to reveal one."""
    sums = pad(vector, (0, -len(vector) % SIGNATURE_BITS)).view(-1, SIGNATURE_BITS).sum(0)
    return sum(1 << bit for bit, positive in enumerate((sums > 0).tolist()) if positive)


def system_logits(text: str, bits: int, topics: Sequence[Profile]) -> Tensor:
    """Return what a system prompt with the signature `bits` says for each topic, as [topics].

    It says nothing if all the experts were trained with it.
    """
    has_system = torch.tensor([topic.system_signature is not None for topic in topics])
    tie_break = 0.0 if has_system.all() else TIE_BREAK
    # A system prompt that is known word for word outranks one that it fits with words hidden.
    hidden = torch.tensor([float(looseness(text, topic.system_digests)) for topic in topics])
    known = hidden.isfinite() & (hidden == hidden.min())
    differing = [(bits ^ int(topic.system_signature or "0", 16)).bit_count() for topic in topics]
    distances = (torch.tensor(differing) / SIGNATURE_BITS).masked_fill(~has_system, 1.0)
    if known.any():
        behind = DECISIVE * ~known
        bonus = DECISIVE if (has_system & ~known).any() else SUGGESTIVE
    elif text and distances.min() <= ALIKE:
        behind = (LOGITS_PER_DISTANCE * (distances - distances.min())).clamp(max=SUGGESTIVE)
        behind, bonus = behind * (behind > TIE_BREAK), SUGGESTIVE
    else:
        return -tie_break * has_system
    ahead = has_system & (behind == 0)
    singled_out = ahead.sum() == 1 and len(topics) > 1
    return -behind * has_system + ahead * (bonus if singled_out else tie_break)


def form_logits(
    conversation: Conversation, topics: Sequence[Profile], wrapped: Collection[str]
) -> Tensor:
    """Return what being a chat message, or being in a wrapper, says, as [topics + 1].

    A general expert's subjects overlap everyone's, so its form is what sets its prompts apart.
    """
    general = torch.tensor([*(t.general and t.name not in wrapped for t in topics), False])
    if general.any() and any(topic.name in wrapped for topic in topics):
        if conversation.wrapper:
            return -FORM_LOGITS * general
        if conversation.template is not None:
            # The others lose the logits, so that a follow-up is no likelier to leave its topic.
            return -FORM_LOGITS * ~general
    return torch.zeros(len(general))


def with_system_apart(conversation: Conversation, topics: Sequence[Profile]) -> Conversation:
    """Find a known system prompt that a template has put at the head of a user turn."""
    known = {digest for topic in topics for digest in topic.system_digests}
    if conversation.system or not known:
        return conversation
    turns = list(conversation.turns)
    for position, (role, text) in enumerate(turns):
        if role != "user":
            continue
        for gap in islice(re.finditer("\n\n", text), SYSTEM_PARAGRAPHS):
            if matches(system := text[: gap.start()], known):
                turns[position] = role, text[gap.end() :]
                return replace(conversation, system=system, turns=tuple(turns))
    return conversation
