"""The router's constants are fitted on train files and model-written sets, never a test file."""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_lowercase, digits, printable

import yaml
from routing_sets import TECHNICAL, labelled, user_turns

from mediator_hf.prompts import read_rows
from mediator_hf.runtime.conversations import Conversation

FOLDER = Path(__file__).with_name("validation")
DESKS = ("telecom", "clinic", "software", "insurer")
FOLDS = 10
TASK_PROMPTS, TASK_ROWS = 400, 70

ByExpert = dict[str, list[Conversation]]


@dataclass
class Trial:
    """A trial is one router, and the rows to ask it by kind. Each `group` is scored together."""

    group: str
    weight: float
    train: ByExpert
    test: dict[str, ByExpert]
    descriptions: dict[str, str] = field(default_factory=dict)


def conversation(row: str | list[str]) -> Conversation:
    texts = [row] if isinstance(row, str) else row
    return Conversation(tuple((("user", "assistant")[n % 2], t) for n, t in enumerate(texts)))


def conversations(rows: dict[str, list]) -> ByExpert:
    return {name: list(map(conversation, texts)) for name, texts in rows.items()}


def written(name: str) -> tuple[ByExpert, dict[str, ByExpert], dict[str, str]]:
    found = yaml.safe_load((FOLDER / f"{name}.yaml").read_bytes())
    test = {kind: conversations(rows) for kind, rows in found["test"].items()}
    return conversations(found.get("train", {})), test, found["descriptions"]


def train_file(data: Path, name: str) -> ByExpert:
    rows = defaultdict(list)
    for row in read_rows(data / "routing" / f"{name}.train.jsonl"):
        turns = [turn["content"] for turn in row["messages"]]
        rows[row["expert"]].append(turns[: len(turns) - 1 + len(turns) % 2])
    return conversations(rows)


def sizes(
    group: str, weight: float, train: ByExpert, test: dict[str, ByExpert], lines: dict[str, str]
) -> Iterator[Trial]:
    """Yield trials with all the prompts, with five, and with a description alone."""
    yield Trial(group, weight, train, test)
    five = {name: random.Random(0).sample(chats, 5) for name, chats in train.items()}
    yield Trial(f"{group}, 5 prompts", weight / 6, five, test)
    yield Trial(f"{group}, described", weight / 6, {name: [] for name in train}, test, lines)


def folds(group: str, weight: float, train: ByExpert) -> Iterator[Trial]:
    for fold in range(FOLDS):
        rest = {
            n: [c for i, c in enumerate(chats) if i % FOLDS != fold] for n, chats in train.items()
        }
        yield Trial(
            group, weight, rest, {"folds": {n: chats[fold::FOLDS] for n, chats in train.items()}}
        )


def left_out(train: ByExpert) -> Iterator[Trial]:
    """Make each expert's prompts off topic in turn. People wrote them, unlike the public texts."""
    for name, chats in train.items():
        rest = {other: train[other] for other in train if other != name}
        yield Trial("intents", 1.0, rest, {"expert left out": {"base": chats}})


def fewer(train: ByExpert, test: dict[str, ByExpert], count: int) -> Trial:
    """Return a trial with one or two experts, which have few rivals or none."""
    kept = list(train)[:count]
    rows = {
        kind: {name: chats for name, chats in test[kind].items() if name in (*kept, "base")}
        for kind in ("reworded", "off topic")
    }
    return Trial(f"desks, {count} of 3", 0.15, {name: train[name] for name in kept}, rows)


def unlike_any_desk(data: Path, seed: str) -> dict[str, ByExpert]:
    """Return prompts that people wrote, and nonsense. Both lie far from the public texts."""
    draw, rows = random.Random(seed), read_rows(data / "chat.train.jsonl")
    asked = [text for row in rows if "\n" not in (text := user_turns(row)[0])]
    letters = [
        draw.choice([printable, ascii_lowercase + " " * 5, digits, "?!.~"]) for _ in range(20)
    ]
    nonsense = [
        "".join(draw.choices(alphabet, k=draw.randint(3, 60))).strip() for alphabet in letters
    ]
    return {"unlike": conversations({"base": [*draw.sample(asked, 60), *nonsense]})}


def tasks(data: Path) -> Iterator[Trial]:
    def prompts(name: str) -> list[str]:
        rows = list(read_rows(data / f"{name}.train.jsonl"))
        if name != "chat":
            rows = labelled(name, "", [row["prompt"] for row in rows])
        return [
            user_turns(row)[0] for row in random.Random(0).sample(rows, TASK_PROMPTS + TASK_ROWS)
        ]

    every = {name: prompts(name) for name in ("math", "code", "qa", "chat")}
    train = conversations({name: texts[:TASK_PROMPTS] for name, texts in every.items()})
    held_out = {name: texts[TASK_PROMPTS:] for name, texts in every.items()}
    plain = [text for text in held_out.pop("chat") if not TECHNICAL.search(text)]
    _, test, lines = written("tasks")
    test["held out"] = conversations(held_out)
    test["off topic"]["base"] += map(conversation, plain)
    light = {name: train[name] for name in held_out}
    yield from sizes("light", 1.0, light, test, lines)
    yield Trial("light, 30 prompts", 0.2, {name: chats[:30] for name, chats in light.items()}, test)
    yield Trial("mixed", 0.7, train, test)


def trials(data: Path) -> Iterator[Trial]:
    for name in DESKS:
        train, test, lines = written(name)
        yield from sizes("desks", 1.0, train, test | unlike_any_desk(data, name), lines)
        yield from (fewer(train, test, count) for count in (1, 2))
    for name in ("intents", "dialogues"):
        train = train_file(data, name)
        yield from sizes(name, 1.0, train, *written(name)[1:])
        yield from folds(name, 1.0, train)
    yield from left_out(train_file(data, "intents"))
    yield from tasks(data)
