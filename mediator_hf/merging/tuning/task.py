"""Read and check a topic's rows, and split them into those to learn from and those held out."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mediator_hf.merging.preflight import announce
from mediator_hf.notes import one_line
from mediator_hf.prompts import Example, PromptSource, Sample, encode
from mediator_hf.runtime.errors import DataError
from mediator_hf.scoring import programs
from mediator_hf.scoring.answers import is_right
from mediator_hf.scoring.tasks import Item, digest, read_task

from .options import FEWEST_ROWS, TuneOptions

# A gradient step reads about this many tokens.
STEP_TOKENS = 256
USUAL_NEW_TOKENS = 256


@dataclass(frozen=True)
class Row:
    """A row of a task, with its token ids as a user would send them, and no end token.

    `metric` names the score that marks an answer to it, if one does. `longest_reply` counts the
    tokens of its response, or of a choice that is longer.
    """

    key: str
    item: Item
    sample: Sample
    metric: str | None
    longest_reply: int

    @property
    def tokens(self) -> int:
        return len(self.sample.prompt) + len(self.sample.response)


def tokens_in(rows: Iterable[Row]) -> int:
    return sum(row.tokens for row in rows)


def first_rows(rows: Sequence[Row], tokens: int, fewest: int) -> list[Row]:
    """Return the first rows that hold about so many `tokens`, but no fewer than `fewest`."""
    taken: list[Row] = []
    for row in rows:
        if tokens <= 0 and len(taken) >= fewest:
            break
        taken.append(row)
        tokens -= row.tokens
    return taken


@dataclass(frozen=True)
class Task:
    """The rows of one topic. Only the `learning` rows may shape a mix."""

    topic: str
    learning: list[Row]
    held_out: list[Row]
    max_new_tokens: int
    summary: str = ""

    @property
    def rows(self) -> list[Row]:
        return self.learning + self.held_out

    @property
    def marked(self) -> list[Row]:
        """The held-out rows that a score marks, unless they are too few to decide."""
        rows = [row for row in self.held_out if row.metric]
        return rows if 2 * len(rows) >= len(self.held_out) else []

    @property
    def metric(self) -> str:
        return " and ".join(sorted({str(row.metric) for row in self.marked})) or "loss"


def _metric(item: Item, run_code: bool) -> str | None:
    if item.choices:
        return "accuracy"
    if item.answers:
        return "exact_match"
    return "pass@1" if item.tests and run_code else None


def prompt_key(example: Example, seed: int) -> str:
    return digest(seed, example.exchange()[0] if example.messages else example.prompt)


def _check_answers(rows: Sequence[Row]) -> None:
    """Refuse answers by which the responses themselves would mostly be wrong."""
    marked = [row.item for row in rows if row.metric == "exact_match"]
    wrong = [item for item in marked if not is_right(item, item.response)]
    if 2 * len(wrong) > len(marked):
        raise DataError(
            f"{wrong[0].example.place}: the response does not give the row's answer, "
            f"{one_line(wrong[0].answers[0], 40)!r}, and {len(wrong)} of {len(marked)} rows are "
            'like that. End each response with "The answer is ...", or leave out `answer` to judge '
            "by loss"
        )


def _distinct_prompts(source: PromptSource, seed: int) -> dict[str, Item]:
    """Return one row for each prompt, in a seeded order, so that none is in both parts."""
    items: dict[str, Item] = {}
    for item in read_task(source, None, seed, split="validation").values():
        example = item.example
        if not item.response:
            raise DataError(f"{example.place}: tuning needs a response in every row")
        items.setdefault(prompt_key(example, seed), item)
    return dict(sorted(items.items()))


def _task(topic: str, options: TuneOptions, tokenizer: Any, config: Any) -> Task:
    source = options.tasks[topic].with_defaults(options)
    context = getattr(config, "max_position_embeddings", None) or float("inf")
    items, rows, too_long = _distinct_prompts(source, options.seed), list[Row](), 0
    for key, item in items.items():
        if len(rows) == options.limit:
            break
        sample = encode(item.example, tokenizer, rows=config.vocab_size)
        choices = (
            tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in item.choices
        )
        longest_reply = max(map(len, [sample.response, *choices]))
        if len(sample.prompt) + longest_reply < context:
            rows.append(Row(key, item, sample, _metric(item, options.run_code), longest_reply))
        else:
            too_long += 1
    origin = one_line(source.source or "the list")
    left_out = f", and {too_long:,} that overflow the model's context" if too_long else ""
    if len(rows) < FEWEST_ROWS:
        raise DataError(
            f"{origin} has {len(rows)} distinct prompts{left_out}. That is too few to tell a gain "
            f"from chance: at least {FEWEST_ROWS} are needed, and 100 or more work well"
        )
    _check_answers(rows)
    # Rows that no step would read are of more use for judging the mix.
    cut = min(len(rows) // 2, len(first_rows(rows, options.steps * STEP_TOKENS, FEWEST_ROWS)))
    longest = max(len(row.sample.response) for row in rows)
    most_tokens = options.max_new_tokens or max(USUAL_NEW_TOKENS, longest)
    task = Task(topic, rows[:cut], rows[cut:], most_tokens)
    line = (
        f"Rows for {topic}, from {origin}: {len(items) - too_long:,} distinct prompts{left_out}. "
        f"It learns from {cut:,}, and is judged by {task.metric} on {len(rows) - cut:,} others."
    )
    if not options.run_code and any(row.item.tests for row in rows):
        line += " Their tests are run only with --run-code."
    return replace(task, summary=line)


def read_tasks(options: TuneOptions, tokenizer: Any, config: Any) -> list[Task]:
    """Return every task for a model with this stock `config`. One error names all that fail."""
    tasks, problems = [], []
    for topic in options.tasks:
        try:
            tasks.append(_task(topic, options, tokenizer, config.get_text_config()))
        except DataError as error:
            problems.append(f"task {topic}: {error}")
    if problems:
        raise DataError("\n".join(problems))
    return tasks


def announce_tasks(tasks: Sequence[Task]) -> None:
    """Say how each task will be judged, and warn if that runs a model's code."""
    announce(task.summary for task in tasks)
    if any(row.metric == "pass@1" for task in tasks for row in task.marked):
        programs.check_can_run()
        logging.getLogger(__name__).warning("Warning: %s", programs.WARNING)
