"""Find text that reaches an expert in the merge as other tokens than it would get alone."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from os.path import commonprefix
from typing import Any

from mediator_hf.checkpoints.tokenizers.shared import ORDINARY_TEXT
from mediator_hf.checkpoints.tokenizers.splitting import (
    PROBE,
    filler_tokens,
    prompt_tokens,
    respell,
    split,
)
from mediator_hf.job.context import Job
from mediator_hf.job.everyday import everyday_prompts
from mediator_hf.notes import Note, one_line
from mediator_hf.prompts import Example, encode
from mediator_hf.repository.chat_templates import default_template
from mediator_hf.runtime.conversations import ConversationReader, PromptForm
from mediator_hf.runtime.errors import DataError

from .losses import LOSSES, refuse_losses

MOST_TEXTS, MOST_CHATS = 100, 12
# A message shows this many tokens on each side of the first difference.
SHOWN = 4
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
TOOL = {
    "type": "function",
    "function": {"name": "clock", "description": "The time", "parameters": PARAMETERS},
}


# A reading is a text, and its tokens for the expert alone and in the merge.
Reading = tuple[str, list[str], list[str]]


def public_texts(original: Any, merged: Any, skipped: Collection[str] = ()) -> list[str]:
    """Return everyday texts, and between words the added tokens that a prompt may hold."""
    unused = {*skipped, *filler_tokens(original), *filler_tokens(merged)}
    added = [token for token in original.get_added_vocab() if token not in unused]
    words = [token for token in merged.get_added_vocab() if ORDINARY_TEXT.fullmatch(token)]
    tokens = added[:4] + added[-20:] + words[-20:]
    marked = [form.format(token) for token in tokens for form in ("a{}b", "a {} b")]
    return [*everyday_prompts()[:MOST_TEXTS], PROBE, *marked]


def private_texts(examples: Sequence[Example]) -> list[str]:
    """Return an even sample of the texts in a user's examples."""
    texts = [example.prompt for example in examples if example.prompt]
    texts += [turn["content"] for example in examples for turn in example.messages or ()]
    texts += [example.reply for example in examples if example.reply]
    return [text[:2000] for text in texts[:: max(1, len(texts) // MOST_TEXTS)] if text]


def public_chats(with_tools: bool) -> list[Example]:
    """Return conversations of each usual shape: one turn, several, and with a system prompt."""
    question, answer, follow_up = "What is the time?", "It is noon.", "And in Oslo?"
    turns = [("user", question), ("assistant", answer), ("user", follow_up)]
    chats = (turns[:1], turns, [("system", "Be brief."), *turns[:1]])
    usual = [
        Example(messages=tuple({"role": role, "content": text} for role, text in chat))
        for chat in chats
    ]
    # Tools come with a system prompt, so that templates that differ only in their default agree.
    return [*usual, replace(usual[-1], tools=(TOOL,))] if with_tools else usual


def _plain_readings(original: Any, merged: Any, rows: int, texts: list[str]) -> Iterator[Reading]:
    if not texts:
        return
    alone, found = prompt_tokens(original, merged, texts), split(merged, texts)
    for reading in zip(texts, alone, found, strict=True):
        # A token that has no row is never given to the original either.
        if max(original.convert_tokens_to_ids(reading[1]), default=0) < rows:
            yield reading


def _drops_system_prompt(tokenizer: Any, chat: Example, ids: list[int]) -> bool:
    turns = chat.messages or ()
    if chat.tools or turns[0]["role"] != "system":
        return False
    reworded = replace(chat, messages=(turns[0] | {"content": PROBE}, *turns[1:]))
    return encode(reworded, tokenizer).prompt == ids


def _chat_readings(
    original: Any, reader: ConversationReader, form: PromptForm | None, chats: list[Example]
) -> Iterator[Reading]:
    merged = reader.tokenizer
    # A plain form changes a conversation on purpose.
    if not original.chat_template or not merged.chat_template or (form and not form["chat"]):
        return
    for chat in chats:
        try:
            alone, given = (encode(chat, tokenizer).prompt for tokenizer in (original, merged))
        except DataError:
            continue
        if _drops_system_prompt(original, chat, alone):
            # The merge puts it into the first turn on purpose, which loses nothing.
            continue
        found = merged.convert_ids_to_tokens(reader.reformatted(given, form))
        yield chat.exchange()[0][-1]["content"], original.convert_ids_to_tokens(alone), found


def _public_difference(readings: Iterator[Reading], respelt: Mapping[str, str]) -> str | None:
    """Describe the first reading that differs."""
    for text, alone, found in readings:
        alone, found = respell(alone, respelt), respell(found, respelt)
        if alone != found:
            first = len(commonprefix([alone, found]))
            near = slice(max(0, first - SHOWN), first + SHOWN)
            before, now = (
                one_line(" ".join(row[near]), 120) or "nothing" for row in (alone, found)
            )
            return f"In {one_line(text, 60)!r} it gets {before} alone, and {now} in the merge."
    return None


def _private_difference(readings: Iterator[Reading], respelt: Mapping[str, str]) -> str | None:
    """Say whether any reading differs. A report is published, so this quotes no prompt."""
    if any(respell(alone, respelt) != respell(found, respelt) for _, alone, found in readings):
        return "Some of its own prompts get other tokens in the merge."
    return None


def check_reading(job: Job, merged: Any, forms: Mapping[str, PromptForm | None]) -> list[Note]:
    """Refuse each expert that `merged` gives other tokens, and return the accepted losses."""
    notes, rows = [], job.embedding_rows
    lossy = (note for note in job.pool.notes if LOSSES.get(note.kind) == "tokenizer")
    known = {name for note in lossy for name in note.experts}

    # Adapters usually share their tokenizer.
    @lru_cache(4)
    def tried(load: Callable[[], Any], *respelt: tuple[str, str]) -> tuple[Any, str | None]:
        original = load()
        texts = public_texts(original, merged, dict(respelt).values())
        readings = _plain_readings(original, merged, rows, texts)
        return original, _public_difference(readings, dict(respelt))

    # A reader tries out its templates first, which takes longer than reading does.
    @lru_cache(4)
    def reader_for(saved_form: str) -> ConversationReader:
        return ConversationReader(merged, [json.loads(saved_form)])

    for name, expert in job.pool.experts.items():
        if expert.origin is None or name in known:
            continue
        prompts, respelt = job.private_examples.get(name, []), expert.respelt_tokens
        original, difference = tried(expert.origin.load_tokenizer, *respelt.items())
        private = _plain_readings(original, merged, rows, private_texts(prompts))
        if difference := difference or _private_difference(private, respelt):
            text = f"{name} does not read text as it does alone. {difference}"
            notes.append(Note(text, "tokenizer", [name]))
            continue
        chats = (
            public_chats("tools" in str(original.chat_template)),
            [example for example in prompts if example.messages][:MOST_CHATS],
        )
        # A wrapper changes a conversation on purpose.
        form = (stored := forms[name]) and {**stored, "wrapper": None}
        reader = reader_for(json.dumps(form))
        public, private = (_chat_readings(original, reader, form, group) for group in chats)
        difference = _public_difference(public, respelt) or _private_difference(private, respelt)
        if not difference:
            continue
        if expert.chat_template == default_template(merged):
            text = f"{name} does not read conversations as it does alone. {difference}"
            notes.append(Note(text, "tokenizer", [name]))
        else:
            text = (
                f"{name} does not get every conversation in its own chat template. {difference} "
                f"A merge with --chat-template-from {name} keeps that template."
            )
            notes.append(Note(text, "lost_template", [name]))
    refuse_losses(notes, job.options.accept_loss)
    return notes
