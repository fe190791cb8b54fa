"""Provide everyday prompts that stand for "none of the experts".

A model wrote them for this package.
"""

import random
from collections.abc import Iterable, Iterator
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
    """Return all of the prompts, in a fixed random order."""
    lines = files(__package__).joinpath("everyday_prompts.txt").read_text("utf-8").splitlines()
    return [line.replace("\\n", "\n") for line in random.Random(0).sample(lines, len(lines))]


def _encoded(job: Job, examples: Iterable[Example | None], template: str | None) -> list[Sample]:
    tokenizer = job.pool.tokenizer
    return [encode(example, tokenizer, template) for example in examples if example is not None]


def off_topic_samples(job: Job, count: int) -> list[Sample]:
    """Return `count` everyday prompts, in the form in which the experts' prompts were given."""
    chat = any(first.messages for examples in job.examples.values() for first in examples[:1])
    layout = PromptLayout(template=job.options.template, chat=chat)
    examples = (to_example({"prompt": text}, layout) for text in everyday_prompts()[:count])
    templates = (expert.chat_template for expert in job.pool.experts.values())
    template = None if job.pool.tokenizer.chat_template else next(filter(None, templates), None)
    return _encoded(job, examples, template)


def everyday_samples(job: Job, expert: str) -> list[Sample]:
    """Return the samples on which an expert without prompts is calibrated."""
    checkpoint, texts, layout = job.experts[expert], everyday_prompts(), PromptLayout()
    template = None if checkpoint is job.pool.base else checkpoint.chat_template
    if expert in job.stand_ins:
        # Every other one is near its description, which may have missed part of what it does.
        texts = list(dict.fromkeys(chain(*zip(job.stand_ins[expert], texts, strict=False))))
        layout = PromptLayout(template=job.options.template, chat=job.options.chat)
    if layout.chat is None:
        layout = layout.model_copy(update={"chat": bool(template) and not layout.template})
    examples = (to_example({"prompt": text}, layout) for text in texts[:MOST_SAMPLES])
    return _encoded(job, examples, template)


def public_prompt_ids(job: Job, expert: str) -> Iterator[list[int]]:
    """Yield everyday prompts as token ids, in the expert's chat template if it is asked in one."""
    tokenizer, template = job.pool.tokenizer, job.experts[expert].chat_template
    examples = job.examples.get(expert)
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
