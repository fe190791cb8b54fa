"""Every topic router is fitted against this text. A model wrote it for this package."""

import math
from importlib.resources import files
from typing import NamedTuple

from mediator_hf.job.everyday import everyday_prompts

# One everyday prompt in this many is kept out of the router, to measure it with.
HELD_OUT_EVERY = 6
FULL_DIMENSIONS = 512


class AnchorTexts(NamedTuple):
    """Each of the `requests`, and the `instructions` about a pasted text, has many wordings."""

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
    """Return the everyday prompts to fit on, and those that are held out."""
    prompts = everyday_prompts()
    fitting = [text for index, text in enumerate(prompts) if index % HELD_OUT_EVERY]
    return fitting, prompts[::HELD_OUT_EVERY]


def _groups(name: str, step: int) -> list[list[str]]:
    return [line.split(" | ") for line in _lines(name)[::step]]


def anchor_texts(dimensions: int) -> AnchorTexts:
    """Return the texts for embeddings of this size. A narrow one tells less, and gets a sample."""
    step = math.ceil(FULL_DIMENSIONS / dimensions)
    requests, instructions = _groups("paraphrases.txt", step), _groups("instructions.txt", step)
    return AnchorTexts(requests, instructions, public_prompts()[0][::step], follow_ups()[::step])


def follow_ups() -> list[str]:
    """Return user turns that have no subject of their own."""
    return _lines("follow_ups.txt")
