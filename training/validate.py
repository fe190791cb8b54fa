"""Score the packaged networks: python training/validate.py DATA WORK READER [SET ...]

READER is the Hub id of an encoder, or of the model whose first layers read. The sets are the train
files in DATA and the model-written ones in benchmarks/validation. No test file is read, so changes
to the router are chosen by these figures.
"""

import argparse
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import yaml
from decisions import chat
from train_networks import teacher_of

from mediator_hf.privacy import Published, redact
from mediator_hf.prompts import Example, read_rows
from mediator_hf.routing.assessment import Assessor
from mediator_hf.routing.corrections import Correction, corrected
from mediator_hf.routing.encoder_choice import MULTILINGUAL
from mediator_hf.routing.regression import Course
from mediator_hf.routing.teaching import Teacher
from mediator_hf.routing.training_prompts import TrainingPrompt
from mediator_hf.runtime.conversations import Conversation

FOLDER = Path(__file__).parent.parent / "benchmarks" / "validation"
# Chats with these words may well be for the experts of `tasks`.
TECHNICAL = re.compile(
    r"(?i)code|python|function|program|\d|equation|scien|algorithm|sql|java|math"
)

# A prompt is a text, or the texts of a dialogue that ends with the user's.
ByExpert = dict[str, list[Any]]


@dataclass
class Trial:
    """A trial is one router, and what it is asked by kind. Those of one `name` are pooled."""

    name: str
    train: ByExpert
    asked: dict[str, ByExpert]
    corrections: ByExpert | None = None


def written(name: str) -> Any:
    return yaml.safe_load((FOLDER / f"{name}.yaml").read_bytes())


def conversation(row: str | list[str]) -> Conversation:
    return chat(row) if isinstance(row, str) else chat(*row)


def train_file(data: Path, name: str) -> ByExpert:
    rows = defaultdict(list)
    for row in read_rows(data / f"{name}.train.jsonl"):
        if "messages" in row:
            turns = [turn["content"] for turn in row["messages"]]
            rows[row.get("expert")].append(turns[: len(turns) - 1 + len(turns) % 2])
        else:
            bare = row["prompt"].removeprefix("Question: ").removesuffix("\nAnswer:")
            rows[row.get("expert")].append(bare)
    return rows


def folds(name: str, train: ByExpert, count: int) -> Iterator[Trial]:
    for fold in range(count):
        rest = {n: [r for at, r in enumerate(rows) if at % 10 != fold] for n, rows in train.items()}
        yield Trial(name, rest, {"folds": {n: rows[fold::10] for n, rows in train.items()}})


def trials(data: Path) -> Iterator[Trial]:
    draw, intents = random.Random(0), train_file(data, "routing/intents")
    asked = written("intents")["test"]
    yield Trial("intents", intents, asked | {"other off topic": {"base": written("off_topic")}})
    yield from folds("intents", intents, 10)
    for name in intents:
        others = {other: rows for other, rows in intents.items() if other != name}
        yield Trial("intents", others, {"a domain left out": {"base": intents[name]}})
    wrappers = written("wrappers")
    notes, bare = wrappers.pop("notes alone"), {n: v[:12] for n, v in asked["in scope"].items()}
    kinds = {
        kind: {n: [draw.choice(texts).replace("{prompt}", t) for t in bare[n]] for n in bare}
        for kind, texts in wrappers.items()
    }
    kinds["note"] = {n: [[t, "One moment.", draw.choice(notes)] for t in bare[n]] for n in bare}
    yield Trial("wrapped", intents, {"bare": bare} | kinds)
    yield from folds("many", train_file(data, "routing/many"), 10)
    dialogues = train_file(data, "routing/dialogues")
    yield Trial("dialogues", dialogues, written("dialogues")["test"])
    yield from folds("dialogues", dialogues, 10)
    for name in ("telecom", "clinic", "software", "insurer"):
        yield Trial("desks", written(name)["train"], written(name)["test"])
    yield Trial("languages", written("languages")["train"], written("languages")["test"])
    for pool in written("kinds").values():
        yield Trial("kinds", pool["train"], pool["test"])
        asked = {"tests": _pooled(pool["test"]), "stick": pool["corrections"]}
        yield Trial(
            "corrected", pool["train"], asked | {"reworded": pool["reworded"]}, asked["stick"]
        )
    tasks = {n: draw.sample(train_file(data, n)[None], 470) for n in ("math", "code", "qa")}
    asked = written("tasks")["test"] | {"own": {n: rows[250:] for n, rows in tasks.items()}}
    chats = [turns[0] for turns in train_file(data, "chat")[None] if not TECHNICAL.search(turns[0])]
    asked["chats"] = {"base": chats[:200]}
    yield Trial("tasks", {n: rows[:250] for n, rows in tasks.items()}, asked)
    reworded = {
        name: [frame.format(filler) for frame in skill["frames"] for filler in skill["fillers"]]
        for name, skill in written("skills").items()
    }
    yield Trial("skills", train_file(data, "skills"), {"reworded": reworded})


def _pooled(by_kind: dict[str, ByExpert]) -> ByExpert:
    pooled = defaultdict(list)
    for name, rows in (pair for kind in by_kind.values() for pair in kind.items()):
        pooled[name] += rows
    return pooled


def redacted(name: str, rows: list[Any]) -> list[TrainingPrompt]:
    turns = (conversation(row).turns for row in rows)
    examples = [
        Example(messages=tuple({"role": r, "content": t} for r, t in each)) for each in turns
    ]
    return [
        TrainingPrompt(*(chat(*(turn["content"] for turn in each.messages or ())) for each in pair))
        for pair in zip(*redact(examples, Published([name]), 0), strict=True)
    ]


def results(teacher: Teacher, trial: Trial) -> Iterator[tuple[str, bool, float]]:
    """Yield the kind of each asked prompt, whether its leader is right, and the confidence."""
    topics, lessons = [], {}
    for name, rows in trial.train.items():
        prompts = [prompt.redacted for prompt in redacted(name, rows)]
        topic, lessons[name] = teacher.prompted(teacher.blank_topic(name), prompts)
        topics.append(replace(topic, general=False))
    assessor = Assessor(teacher, [*trial.train, "base"], "base", None, [])
    topics = Course(topics, lessons).taught()
    if given := trial.corrections:
        rows = [Correction("", p, name) for name in given for p in redacted(name, given[name])]
        topics = corrected(assessor, topics, rows)
    tracker = assessor.tracker(topics)
    for kind, asked in trial.asked.items():
        wanted = [name for name, rows in asked.items() for _ in rows]
        chances = assessor.chances(
            [conversation(r) for rows in asked.values() for r in rows], tracker
        )
        for leader, name, row in zip(assessor.leaders(chances), wanted, chances, strict=True):
            yield kind, leader == name, float(row.max())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("reader")
    parser.add_argument("sets", nargs="*")
    arguments = parser.parse_args()
    found = defaultdict[str, list[tuple[str, bool, float]]](list)
    with teacher_of(arguments.reader, arguments.work, arguments.reader in MULTILINGUAL) as teacher:
        for trial in trials(arguments.data):
            if trial.name in arguments.sets or not arguments.sets:
                found[trial.name] += results(teacher, trial)
    for name, rows in found.items():
        kinds = dict.fromkeys(kind for kind, _, _ in rows)
        rates = (f"{k} {100 * fmean(hit for kind, hit, _ in rows if kind == k):.1f}" for k in kinds)
        right, sure = (100 * fmean(row[column] for row in rows) for column in (1, 2))
        print(f"{name}: all {right:.1f} at a mean confidence of {sure:.1f}; {', '.join(rates)}")


if __name__ == "__main__":
    main()
