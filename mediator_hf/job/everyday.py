"""Everyday prompts, written by a model for this package, that stand for "none of the experts"."""

import random
from importlib.resources import files

from mediator_hf.prompts import Example, Sample, encode

from .context import Job


def everyday_prompts() -> list[str]:
    lines = files(__package__).joinpath("everyday_prompts.txt").read_text("utf-8").splitlines()
    return [line.replace("\\n", "\n") for line in random.Random(0).sample(lines, len(lines))]


def everyday_samples(job: Job, member: str) -> list[Sample]:
    """What a fallback with no prompts of its own is calibrated on."""
    checkpoint = job.members[member]
    template = None if checkpoint is job.pool.base else checkpoint.chat_template
    examples = (
        Example(messages=({"role": "user", "content": text},)) if template else Example(text)
        for text in everyday_prompts()
    )
    return [encode(example, job.pool.tokenizer, template) for example in examples]
