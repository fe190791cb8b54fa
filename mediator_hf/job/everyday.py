"""Everyday prompts, written by a model for this package, that stand for "none of the experts"."""

import random
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from itertools import chain

from mediator_hf.prompts import Example, Sample, encode
from mediator_hf.prompts.example import to_example
from mediator_hf.prompts.source import PromptLayout
from mediator_hf.runtime.errors import DataError

from .context import Job

MOST_SAMPLES = 280


def everyday_prompts() -> list[str]:
    lines = files(__package__).joinpath("everyday_prompts.txt").read_text("utf-8").splitlines()
    return [line.replace("\\n", "\n") for line in random.Random(0).sample(lines, len(lines))]


def off_topic_samples(job: Job, count: int) -> list[Sample]:
    """Everyday prompts, in the form in which the experts' own were given."""
    chat = any(own.messages for examples in job.examples.values() for own in examples[:1])
    layout = PromptLayout(template=job.options.template, chat=chat)
    examples = (to_example({"prompt": text}, layout) for text in everyday_prompts()[:count])
    templates = (expert.chat_template for expert in job.pool.experts.values())
    template = None if job.pool.tokenizer.chat_template else next(filter(None, templates), None)
    return [encode(own, job.pool.tokenizer, template) for own in examples if own is not None]


def everyday_samples(job: Job, member: str) -> list[Sample]:
    """What a member with no prompts of its own is calibrated on."""
    checkpoint, texts, layout = job.members[member], everyday_prompts(), PromptLayout()
    template = None if checkpoint is job.pool.base else checkpoint.chat_template
    if member in job.stand_ins:
        # Every other one is near its description, which may have missed part of what it does.
        texts = list(dict.fromkeys(chain(*zip(job.stand_ins[member], texts, strict=False))))
        layout = PromptLayout(template=job.options.template, chat=job.options.chat)
    if layout.chat is None:
        layout = layout.model_copy(update={"chat": bool(template) and not layout.template})
    examples = (to_example({"prompt": text}, layout) for text in texts[:MOST_SAMPLES])
    return [encode(own, job.pool.tokenizer, template) for own in examples if own is not None]


def public_prompt_ids(job: Job, member: str) -> Iterator[list[int]]:
    """Yield everyday prompts as token ids, in the member's chat template if it is asked in one."""
    tokenizer, template = job.pool.tokenizer, job.members[member].chat_template
    examples = job.examples.get(member)
    chat = any(example.messages for example in examples) if examples else bool(template)
    for text in everyday_prompts():
        ids = tokenizer.encode(text)
        if chat:
            # A template may insist on a system prompt or on tools, which only private rows have.
            with suppress(DataError):
                turns = ({"role": "user", "content": text},)
                ids = encode(Example(messages=turns), tokenizer, template).prompt
        if known := [token for token in ids if token < job.embedding_rows]:
            yield known
