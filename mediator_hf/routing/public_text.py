"""Every default router is fitted against this text. A model wrote it for this package."""

import json
from importlib.resources import files
from typing import NamedTuple

from mediator_hf.job.everyday import everyday_prompts

# One everyday prompt in this many is kept out of the router, to measure it with.
HELD_OUT_EVERY = 6
FULL_DIMENSIONS = 512


class AnchorTexts(NamedTuple):
    """Each of the `groups` is several wordings of a request, or of an instruction about a text."""

    groups: list[list[str]]
    everyday: list[str]
    follow_ups: list[str]


def _lines(name: str) -> list[str]:
    return files(__package__).joinpath(name).read_text("utf-8").splitlines()


def public_prompts() -> tuple[list[str], list[str]]:
    """Return the everyday prompts to fit on, and those that are held out."""
    prompts = everyday_prompts()
    fitting = [text for index, text in enumerate(prompts) if index % HELD_OUT_EVERY]
    return fitting, prompts[::HELD_OUT_EVERY]


def _groups(name: str) -> list[list[str]]:
    return [line.split(" | ") for line in _lines(name)]


def paraphrases() -> list[list[str]]:
    """Return several wordings of each of many common requests."""
    return _groups("paraphrases.txt")


def instructions() -> list[list[str]]:
    """Return several wordings of each of many things to do with a pasted text."""
    return _groups("instructions.txt")


def anchor_texts(dimensions: int) -> AnchorTexts:
    """Return the texts for embeddings of this size. A narrow one tells less, and gets a sample."""
    step = max(1, round(FULL_DIMENSIONS / dimensions))
    groups = paraphrases()[::step] + instructions()[::step]
    return AnchorTexts(groups, public_prompts()[0][::step], follow_ups()[::step])


def follow_ups() -> list[str]:
    """Return user turns that have no subject of their own."""
    return _lines("follow_ups.txt")


def synonyms() -> list[list[str]]:
    """Return groups of words and phrases that mean the same in most requests."""
    return _groups("synonyms.txt")


def wrappers() -> list[str]:
    """Return turns with a place for a request. The router's networks were not trained on them."""
    return [json.loads(line) for line in _lines("wrappers.txt")]
