"""Fit the router's constants on validation data: python benchmarks/router_rule.py DATA MODEL

MODEL is any merge whose router reads in the way that the constants are for. The script scores the
present constants, and prints better ones for `mediator_hf/routing/rules.py`.
"""

import argparse
import random
from collections import defaultdict
from dataclasses import asdict, fields, replace
from functools import cache, partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from validation_sets import Trial, trials

from mediator_hf.privacy import Published, redact
from mediator_hf.prompts import Example
from mediator_hf.routing.rules import CENTRE_RULE, ENCODER_RULE, FittingRule
from mediator_hf.routing.topics import TopicFitter, offset
from mediator_hf.runtime.conversations import Conversation
from mediator_hf.runtime.topic_tracking import Evidence, TopicTracker

# These shape the stored vectors, so no gradient reaches them.
FIXED = ("second_state", "whitening", "smoothing", "anchor_temperature", "general_kinship")
BATCH, RATE = 96, 0.01
# This caps a row's loss, since some labels are debatable.
LABEL_NOISE = 0.02


def redacted(conversations: list[Conversation]) -> list[Conversation]:
    """Return the conversations as a merge would hand them to the router."""
    chats = (({"role": role, "content": text} for role, text in row.turns) for row in conversations)
    examples = redact([Example(messages=tuple(chat)) for chat in chats], Published(), 0).examples
    turns = (((turn["role"], turn["content"]) for turn in row.messages or ()) for row in examples)
    return [Conversation(tuple(row)) for row in turns]


class CachingTracker(TopicTracker):
    """This is the shipped tracker, but it reads each text once, and its rule may have gradients."""

    def __init__(self, fitter: TopicFitter, trial: Trial) -> None:
        topics = [
            fitter.topic(name, redacted(rows), trial.descriptions.get(name))
            for name, rows in trial.train.items()
        ]
        plain = fitter.router.tracker(topics, fitter.embed, wrapped=())
        super().__init__(*(getattr(plain, field.name) for field in fields(plain)))
        self.breadths = [fitter.breadth(topic) for topic in topics]
        self.read = cache(self.read)
        self.seen: dict[str, Evidence] = {}

    def evidence(self, texts: list[str]) -> dict[str, Evidence]:
        self.seen |= super().evidence([text for text in texts if text not in self.seen])
        return self.seen

    def use(self, rule: FittingRule) -> None:
        offsets = (offset(rule, *pair) for pair in zip(self.topics, self.breadths, strict=True))
        self.rule, self.offsets = rule, torch.stack(list(map(torch.as_tensor, offsets)))

    def chances(self, conversation: Conversation, name: str) -> tuple[Tensor, bool]:
        """Return the probability of the right leader, and whether it leads."""
        names = ["base" if topic.general else topic.name for topic in self.topics] + ["base"]
        belief = self.follow([conversation])[0][0].exp()
        right = torch.tensor([leader == name for leader in names])
        return belief[right].sum(), bool(right[belief.argmax()])


Row = tuple[CachingTracker, Conversation, str]
Cells = dict[tuple[str, str, float], list[Row]]


def opened(folder: Path) -> tuple[TopicFitter, FittingRule]:
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    router, tokenizer = model.router, AutoTokenizer.from_pretrained(folder)
    if router.encoder:
        embed, rule = router.encoder, ENCODER_RULE
    else:
        embed = partial(router.centre_states, model.backbone, tokenizer, model.device)
        rule = CENTRE_RULE
    return TopicFitter(router, embed, lambda name: True), rule


@torch.no_grad()
def prepared(data: Path, fitter: TopicFitter, off_topic_weight: float) -> Cells:
    cells: Cells = defaultdict(list)
    for trial in trials(data):
        tracker = CachingTracker(fitter, trial)
        for kind, by_expert in trial.test.items():
            rows = [(tracker, row, name) for name, chats in by_expert.items() for row in chats]
            turns = (text for _, row, _ in rows for _, text in row.turns)
            tracker.evidence([excerpt.text for text in turns for excerpt in tracker.read(text)])
            weight = trial.weight * (off_topic_weight if [*by_expert] == ["base"] else 1)
            cells[trial.group, kind, weight] += rows
    return cells


@torch.no_grad()
def scored(cells: Cells, rule: FittingRule) -> list[float]:
    for tracker in {row[0] for rows in cells.values() for row in rows}:
        tracker.use(rule)
    return [100 * mean(t.chances(c, n)[1] for t, c, n in rows) for rows in cells.values()]


def fitted(cells: Cells, start: FittingRule, steps: int) -> FittingRule:
    """Return better constants. Each moves in proportion to its size; cells are drawn by weight."""
    values = {name: value for name, value in asdict(start).items() if name not in FIXED}
    first, draw = torch.tensor(list(values.values())), random.Random(0)
    moves = torch.zeros_like(first, requires_grad=True)
    optimiser = torch.optim.Adam([moves], RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, steps)
    for _ in range(steps):
        now = dict(zip(values, first + moves * first.abs().clamp(min=0.3), strict=True))
        keys = draw.choices(list(cells), [weight for *_, weight in cells], k=BATCH)
        rows = [draw.choice(cells[key]) for key in keys]
        for tracker in {row[0] for row in rows}:
            tracker.use(replace(start, **now))
        chances = torch.stack([tracker.chances(row, name)[0] for tracker, row, name in rows])
        optimiser.zero_grad()
        (chances + LABEL_NOISE).log().mean().neg().backward()
        optimiser.step()
        schedule.step()
    return replace(start, **{name: float(f"{value.item():.3g}") for name, value in now.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--off-topic-weight", type=float, default=0.7, help="against other kinds")
    arguments = parser.parse_args()
    fitter, start = opened(arguments.model)
    cells = prepared(arguments.data, fitter, arguments.off_topic_weight)
    rule = fitted(cells, start, arguments.steps)
    columns = zip(cells.items(), scored(cells, start), scored(cells, rule), strict=True)
    table = [(group, kind, len(rows), *rates) for ((group, kind, _), rows), *rates in columns]
    print(tabulate(table, ["set", "kind", "rows", "present", "fitted"], "github", ".1f"))
    print(rule)


if __name__ == "__main__":
    main()
