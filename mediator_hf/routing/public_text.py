"""The text that every topic router is fitted against. A model wrote it for this package."""

import math
from importlib.resources import files
from typing import NamedTuple

from mediator_hf.job.everyday import everyday_prompts

# One everyday prompt in this many is kept out of the router, to measure it with.
HELD_OUT_EVERY = 6
FULL_DIMENSIONS = 512


class AnchorTexts(NamedTuple):
    """Several ways to ask for each of many `requests`, and for things to do with a pasted text."""

    requests: list[list[str]]
    instructions: list[list[str]]
    everyday: list[str]
    follow_ups: list[str]

    @property
    def groups(self) -> list[list[str]]:
        return [*self.requests, *self.instructions]


def _lines(name: str) -> list[str]:
    return files(__package__).joinpath(name).read_text("utf-8").splitlines()


def public_prompts() -> tuple[list[str], list[str]]:
    """The everyday prompts to fit on, and those that are held out."""
    prompts = everyday_prompts()
    fitting = [text for index, text in enumerate(prompts) if index % HELD_OUT_EVERY]
    return fitting, prompts[::HELD_OUT_EVERY]


def _groups(name: str, step: int) -> list[list[str]]:
    return [line.split(" | ") for line in _lines(name)[::step]]


def anchor_texts(dimensions: int) -> AnchorTexts:
    """A narrow state tells few things apart, and belongs to a small model, so it gets a sample."""
    step = math.ceil(FULL_DIMENSIONS / dimensions)
    requests, instructions = _groups("paraphrases.txt", step), _groups("instructions.txt", step)
    return AnchorTexts(requests, instructions, public_prompts()[0][::step], follow_ups()[::step])


def follow_ups() -> list[str]:
    """Turns with no subject of their own."""
    return _lines("follow_ups.txt")
