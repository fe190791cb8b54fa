"""Finds text that reaches an expert in the merge as other tokens than it would get alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mediator_hf.job.everyday import everyday_prompts
from mediator_hf.notes import one_line
from mediator_hf.prompts import Example, encode
from mediator_hf.runtime.conversations import ConversationReader, PromptForm
from mediator_hf.runtime.errors import DataError

MOST_TEXTS, MOST_CHATS = 100, 12
# Tokens on each side of the first difference.
SHOWN = 4
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
TOOL = {
    "type": "function",
    "function": {"name": "clock", "description": "The time", "parameters": PARAMETERS},
}


def sample_texts(examples: Sequence[Example], tokenizer: Any) -> list[str]:
    """The expert's own, everyday ones, and its added tokens between words."""
    own = [example.prompt for example in examples if example.prompt]
    own += [turn["content"] for example in examples for turn in example.messages or ()]
    own += [example.reply for example in examples if example.reply]
    added = list(tokenizer.get_added_vocab())
    marked = [
        form.format(token) for token in added[:4] + added[-20:] for form in ("a{}b", "a {} b")
    ]
    step = max(1, len(own) // MOST_TEXTS)
    return [
        text[:2000] for text in [*own[::step], *everyday_prompts()[:MOST_TEXTS], *marked] if text
    ]


def sample_chats(examples: Sequence[Example], with_tools: bool) -> list[Example]:
    question, answer, follow_up = "What is the time?", "It is noon.", "And in Oslo?"
    turns = [("user", question), ("assistant", answer), ("user", follow_up)]
    chats = (turns[:1], turns, [("system", "Be brief."), *turns[:1]])
    usual = [
        Example(messages=tuple({"role": role, "content": text} for role, text in chat))
        for chat in chats
    ]
    usual += [replace(usual[0], tools=(TOOL,))] if with_tools else []
    return [own for own in examples if own.messages][:MOST_CHATS] + usual


def _readings(
    own: Any, merged: Any, rows: int, form: PromptForm | None, examples: Sequence[Example]
) -> Iterator[tuple[str, list[int], list[int]]]:
    """Each text, with its ids for the original and in the merge."""
    texts = sample_texts(examples, own)
    ours, theirs = (each(texts, verbose=False)["input_ids"] for each in (merged, own))
    # A token that has no row is never given to the original either.
    yield from (
        pair for pair in zip(texts, theirs, ours, strict=True) if max(pair[1], default=0) < rows
    )
    # A plain form or a wrapper changes a conversation on purpose.
    if not own.chat_template or not merged.chat_template or (form and not form["chat"]):
        return
    form = form and {**form, "wrapper": None}
    reader = ConversationReader(merged, [form])
    for chat in sample_chats(examples, "tools" in str(own.chat_template)):
        try:
            alone, given = (encode(chat, each).prompt for each in (own, merged))
        except DataError:
            continue
        yield chat.exchange()[0][-1]["content"], alone, reader.reformatted(given, form)


def different_reading(
    own: Any, merged: Any, rows: int, form: PromptForm | None, examples: Sequence[Example]
) -> str | None:
    """An example in words, if there is one. A report is published, so the user's prompts come last,
    and show only the tokens that differ."""
    for known in [(), examples] if examples else [()]:
        for text, theirs, ours in _readings(own, merged, rows, form, known):
            alone, found = own.convert_ids_to_tokens(theirs), merged.convert_ids_to_tokens(ours)
            if alone == found:
                continue
            pairs = enumerate(zip([*alone, None], [*found, None], strict=False))
            first = next(index for index, (a, b) in pairs if a != b)
            near = slice(first, first + 2) if known else slice(max(0, first - SHOWN), first + SHOWN)
            alone, found = (
                one_line(" ".join(each[near]), 120) or "nothing" for each in (alone, found)
            )
            where = "one of its prompts" if known else repr(one_line(text, 60))
            return f"In {where} it would get {alone}, and now gets {found}."
    return None
