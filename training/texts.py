"""Read the model-written text in training/text."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

FOLDER = Path(__file__).with_name("text")

# A turn is its text and, if it is the user's, the domain that should answer it.
Dialogue = list[tuple[str, str | None]]


@cache
def read(name: str) -> Any:
    return yaml.safe_load((FOLDER / f"{name}.yaml").read_bytes())


def dialogues(*names: str) -> list[Dialogue]:
    found = []
    for turns in (turns for name in names for turns in read(name)):
        dialogue: Dialogue = []
        for at, turn in enumerate(turns):
            domain, _, text = turn.partition(":")
            dialogue.append((turn, None) if at % 2 else (text.strip(), domain))
        found.append(dialogue)
    return found


def needs() -> list[str]:
    return [text for groups in read("needs").values() for group in groups for text in group]
