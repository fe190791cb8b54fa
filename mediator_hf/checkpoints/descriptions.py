"""The line in a model's card that says what it is for."""

import re
from contextlib import suppress

from ..notes import Note, one_line
from ..runtime.errors import CheckpointError
from .problems import reading
from .sources import Source

LONGEST, FEWEST_WORDS, READ_BYTES = 300, 4, 100_000
# Trainers write these into every card.
BOILERPLATE = re.compile(
    r"more information needed|automatically generated|model card (of|for)|quick summary"
    r"|is a fine-?tuned version of|has been trained using|achieves the following|trained 2x faster"
    r"|use the code below|should be made aware|carbon emissions|following hyperparameters"
    r"|cite trl|was trained (with|from scratch)|made by mediator-hf|exported by mediator-hf",
    re.IGNORECASE,
)
MARKUP = re.compile(
    r"\A---\n.*?\n---|```.*?(?:```|\Z)|<!--.*?(?:-->|\Z)|<[^<>\n]*>|!\[[^\[\]\n]*\]\S*", re.DOTALL
)


def card_description(source: Source) -> str | None:
    """The card's `description`, or else the first sentence of its own prose."""
    stated = source.card().get("description")
    paragraphs = [stated] if isinstance(stated, str) else []
    with suppress(CheckpointError), reading("README.md"):
        with (source.folder / "README.md").open(encoding="utf-8-sig") as card:
            text = MARKUP.sub("", card.read(READ_BYTES))
        prose = re.sub(r"(?m)^[ \t]*([#|>@]|[-*+] |\d+\. ).*$", "", text)
        paragraphs += re.split(r"\n\s*\n", prose)
    for paragraph in paragraphs:
        plain = one_line(re.sub(r"\]\([^()\s]*\)|[\[\]*`]", "", paragraph))
        sentence = re.split(r"(?<=[.!?]) ", plain)[0][:LONGEST]
        if len(sentence.split()) >= FEWEST_WORDS and not BOILERPLATE.search(plain):
            return sentence
    return None


def described_note(name: str, line: str) -> Note:
    text = f'{name} is described by its card: "{line}" --describe gives a better line.'
    return Note(text, "described", [name])
