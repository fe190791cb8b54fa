"""Draw a seeded sample of distinct examples from each source, in one pass."""

import hashlib
import heapq
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mediator_hf.notes import first_lines, one_line
from mediator_hf.runtime.errors import DataError
from mediator_hf.validation import validated

from .columns import is_blank, listed
from .example import Example, Usage, to_example
from .rows import as_columns, source_rows
from .source import PromptSource

MIN_PROMPTS = 4


@dataclass
class Tally:
    """This counts what was read from one source, and prints as a summary of that."""

    read: int = 0
    skipped: int = 0
    first_skipped: str = ""
    usage: Usage = field(default_factory=Usage)

    def __str__(self) -> str:
        text = f"{self.read:,} rows read, {self.skipped:,} skipped"
        if self.skipped:
            text += f" for having no prompt (the first is {self.first_skipped.rpartition(', ')[2]})"
        text += f"; columns used: {listed(self.usage.columns) or 'none'}"
        roles = listed(f"{name} as {role}" for name, role in self.usage.roles.items())
        return text + (f"; roles taken: {roles}" if roles else "")


class Examples(list[Example]):
    """This is one source's sample, with a line that says how the source was read."""

    summary = ""


def _examples(source: PromptSource, tally: Tally) -> Iterator[Example]:
    for place, row in source_rows(source):
        tally.read += 1
        example = row if isinstance(row, Example) else None
        if example is None and not is_blank(row):
            columns, layout = laid_out(place, row, source)
            try:
                example = to_example(columns, layout, tally.usage)
            except DataError as error:
                raise DataError(f"{place}: {error}") from error
        if example is None:
            tally.skipped, tally.first_skipped = tally.skipped + 1, tally.first_skipped or place
        else:
            yield example.at(place)


def laid_out(place: str, row: Any, source: PromptSource) -> tuple[Mapping[str, Any], PromptSource]:
    """Return a row's columns, and the layout to read them by.

    Bare text has no columns to choose from, whatever was chosen for the other sources.
    """
    columns = as_columns(place, row)
    if columns is row or (source.column is None and source.response_column is None):
        return columns, source
    return columns, source.model_copy(update={"column": None, "response_column": None})


def _hash(*content: object) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(content).encode(), digest_size=16).digest())


def sample(examples: Iterable[Example], limit: int | None, seed: int) -> list[Example]:
    """Return the distinct examples with the lowest seeded hashes: a sample in random order.

    It depends on the content alone, so the format and the order of the rows do not matter.
    System prompts and tools only break ties, or the choice among public rows would confirm a
    guess at them. Every exchange is taken once before any is taken with a second system prompt.
    """
    # The examples are kept by the hash of their exchange, and then by that of the whole.
    kept: dict[int, dict[int, Example]] = {}
    # The top of this heap names the exchange that loses an example when the sample is full.
    last_first: list[tuple[int, int]] = []
    for example in examples:
        spoken = example.messages and [
            turn for turn in example.messages if turn["role"] not in ("system", "developer")
        ]
        exchange = whole = _hash(seed, example.prompt, example.response, spoken)
        if example.messages:
            whole = _hash(seed, *example.content)
        if whole not in (alike := kept.setdefault(exchange, {})):
            alike[whole] = example
            heapq.heappush(last_first, (-len(alike), -exchange))
            if limit is not None and len(last_first) > limit:
                last = -heapq.heappop(last_first)[1]
                del kept[last][max(kept[last])]
                if not kept[last]:
                    del kept[last]
    ranked = (
        (rank, exchange, whole)
        for exchange, alike in kept.items()
        for rank, whole in enumerate(sorted(alike))
    )
    return [kept[exchange][whole] for _, exchange, whole in sorted(ranked)]


def read_examples(
    source: object, *, limit: int | None = None, seed: int = 0, **layout: Any
) -> list[Example]:
    """Return a shuffled sample of a file, a Hub data set or a list.

    `layout` takes the options of `PromptLayout`.
    """
    spec = validated(PromptSource, source)
    if layout:
        spec = spec.with_defaults(validated(PromptSource, {"rows": [], **layout}))
    return sample(_examples(spec, Tally()), limit, seed)


def _load(name: str, source: PromptSource, limit: int, seed: int) -> Examples:
    tally, origin = Tally(), one_line(source.source or "the list")
    examples = Examples(sample(_examples(source, tally), limit, seed))
    if len(examples) < MIN_PROMPTS:
        raise DataError(
            f"{origin} has {len(examples)} distinct prompts ({tally}); "
            f"at least {MIN_PROMPTS} are needed, and 20 or more route well"
        )
    examples.summary = (
        f"Prompts for {name}, from {origin}: {tally}; {len(examples):,} distinct prompts kept."
    )
    return examples


def load_prompts(
    sources: Mapping[str, PromptSource], limit: int, seed: int
) -> dict[str, list[Example]]:
    """Return every expert's examples. One error reports all the sources that cannot be used."""
    loaded: dict[str, list[Example]] = {}
    problems = []
    for name, source in sources.items():
        try:
            loaded[name] = _load(name, source, limit, seed)
        except DataError as error:
            problems.append(f"prompts for {name}: {error}")
    if problems:
        raise DataError("\n".join(first_lines(problems)))
    return loaded


def summaries(loaded: Mapping[str, list[Example]]) -> list[str]:
    """Return a line for each source that `load_prompts` read, on its rows and columns."""
    return first_lines([rows.summary for rows in loaded.values() if isinstance(rows, Examples)])
