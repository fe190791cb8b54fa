"""Pick the conversations that a topic is fitted on, and the lines that are skipped in them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from mediator_hf.job.context import Job
from mediator_hf.privacy import fingerprint, is_mostly_shown
from mediator_hf.prompts import Example
from mediator_hf.runtime.conversation_routing import MAX_TURNS
from mediator_hf.runtime.conversations import Conversation, ConversationReader
from mediator_hf.runtime.fingerprints import STOCK_SYSTEM, without_lines
from mediator_hf.runtime.trained_router import TrainedRouter

from .forms import WRAPPED_SHARE, is_generic

MOST_PROMPTS = 500
# Reading long prompts takes most of the time, and each one shows more, so fewer of them are read.
ENOUGH_PROMPTS, ENOUGH_CHARACTERS = 200, 50_000


class TrainingPrompt(NamedTuple):
    """A topic is fitted on the `redacted` conversation, and measured on the `typed` one."""

    redacted: Conversation
    typed: Conversation


def chat_template(reader: ConversationReader) -> str | None:
    """Return a chat template that is not just an expert's wrapper, if there is one."""
    return next((known for known in reader.templates if known not in reader.written_by), None)


def conversation_of(example: Example, reader: ConversationReader) -> Conversation:
    """Return an example as the model reads it: up to the last user turn, and without wrappers."""
    if example.messages is None:
        return reader.content(reader.parse(example.prompt or ""))
    turns = [(turn["role"], turn["content"]) for turn in example.messages]
    found = Conversation.of(turns, chat_template(reader))
    if found.system and reader.default:
        told, untold = [("system", found.system), ("user", "a")], [("user", "a")]
        # The template's default cannot be told from no system prompt at all.
        if reader.render(told, reader.default) == reader.render(untold, reader.default):
            found = replace(found, system="")
    return reader.content(found)


def telling_system(conversation: Conversation) -> str:
    """Return a prompt's system prompt, or else its wrapper, unless that is a stock one."""
    wrapper = conversation.wrapper
    text = conversation.system or (wrapper if wrapper and not is_generic(wrapper) else "")
    return "" if STOCK_SYSTEM.fullmatch(text) else text


def first_prompts(job: Job, name: str, reader: ConversationReader) -> list[TrainingPrompt]:
    """Return as many of an expert's prompts as are worth reading."""
    pairs = zip(job.examples.get(name, []), job.private_examples.get(name, []), strict=True)
    taken: list[TrainingPrompt] = []
    characters = 0
    for pair in list(pairs)[:MOST_PROMPTS]:
        if len(taken) >= ENOUGH_PROMPTS and characters >= ENOUGH_CHARACTERS:
            break
        taken.append(TrainingPrompt(*(conversation_of(example, reader) for example in pair)))
        characters += sum(len(text) for role, text in taken[-1].redacted.turns if role == "user")
    return taken


def user_turns(router: TrainedRouter, conversation: Conversation) -> list[str]:
    """Return the texts of the user's first turns, without the lines that the router skips."""
    skipped = router.settings["boilerplate"]
    texts = (without_lines(text, skipped) for role, text in conversation.turns if role == "user")
    return [text for text in texts if text][:MAX_TURNS]


def distinct(prompts: Sequence[TrainingPrompt], router: TrainedRouter) -> list[TrainingPrompt]:
    """Drop the repeats, which would vouch for each other when held out, and stand out in a mean.

    Case and punctuation make no difference, and the start of a longer dialogue is a repeat.
    """
    by_words: dict[tuple[str, ...], TrainingPrompt] = {}
    for prompt in prompts:
        read = (text.casefold() for text in user_turns(router, prompt.typed))
        words = tuple(" ".join(re.findall(r"\w+", text)) or text for text in read)
        by_words.setdefault(words, prompt)
    starts = {words[:length] for words in by_words for length in range(len(words))}
    return [prompt for words, prompt in by_words.items() if words not in starts]


def boilerplate(by_expert: Iterable[Sequence[TrainingPrompt]]) -> list[str]:
    """Return the fingerprints of the lines that most experts have in nearly every prompt.

    A line that only one expert repeats is part of its subject.
    """
    experts, holders = 0, Counter[str]()
    for prompts in by_expert:
        counts = Counter[str]()
        for prompt in prompts:
            lines = {line for line in prompt.redacted.turns[-1][1].split("\n") if line.strip()}
            if len(lines) > 1:
                # A line that is mostly hidden would match requests of the same shape too.
                counts.update({fingerprint(line) for line in lines if is_mostly_shown(line)})
        holders.update(line for line in counts if counts[line] >= WRAPPED_SHARE * len(prompts))
        experts += 1
    return sorted(line for line, count in holders.items() if count > max(1, experts / 2))
