"""Draws a seeded sample of distinct examples from each source, in one pass."""

import hashlib
import heapq
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mediator_hf.prompts.example import Example, to_example
from mediator_hf.prompts.rows import Rows, as_columns, placed_rows
from mediator_hf.prompts.source import PromptSource
from mediator_hf.runtime.errors import DataError
from mediator_hf.validation import validated

MIN_PROMPTS = 4


def _examples(source: PromptSource) -> Iterator[Example]:
    rows: Rows
    if source.source is None:
        rows = ((f"item {number}", row) for number, row in enumerate(source.rows or [], 1))
    else:
        rows = placed_rows(source.source, source.split)
    for place, row in rows:
        if isinstance(row, Example):
            yield row
        elif row is not None:
            columns, layout = laid_out(place, row, source)
            try:
                example = to_example(columns, layout)
            except DataError as error:
                raise DataError(f"{place}: {error}") from error
            if example is not None:
                yield example


def laid_out(place: str, row: Any, source: PromptSource) -> tuple[Mapping[str, Any], PromptSource]:
    """Bare text has no columns to choose from, whatever was chosen for the other sources."""
    columns = as_columns(place, row)
    if columns is row or (source.column is None and source.response_column is None):
        return columns, source
    return columns, source.model_copy(update={"column": None, "response_column": None})


def sample(examples: Iterable[Example], limit: int | None, seed: int) -> list[Example]:
    """The distinct examples with the lowest seeded hashes: a uniform sample in random order.

    It depends on the content alone, so the format and the order of the rows do not matter.
    """
    kept: dict[int, Example] = {}
    largest_first: list[int] = []
    for example in examples:
        content = json.dumps([seed, example.prompt, example.response, example.messages])
        key = int.from_bytes(hashlib.blake2b(content.encode(), digest_size=16).digest())
        if key not in kept:
            kept[key] = example
            heapq.heappush(largest_first, -key)
            if limit is not None and len(kept) > limit:
                del kept[-heapq.heappop(largest_first)]
    return [kept[key] for key in sorted(kept)]


def read_examples(
    source: object, *, limit: int | None = None, seed: int = 0, **layout: Any
) -> list[Example]:
    """A shuffled sample of a file, Hub data set or list; `layout` as in `PromptLayout`."""
    spec = validated(PromptSource, source)
    if layout:
        spec = spec.with_defaults(validated(PromptSource, {"rows": [], **layout}))
    return sample(_examples(spec), limit, seed)


def load_prompts(
    sources: Mapping[str, PromptSource], limit: int, seed: int
) -> dict[str, list[Example]]:
    """Every expert's examples. One error reports all the sources that cannot be used."""
    loaded, problems = {}, []
    for name, source in sources.items():
        try:
            loaded[name] = sample(_examples(source), limit, seed)
            if len(loaded[name]) < MIN_PROMPTS:
                raise DataError(
                    f"{source.source or 'the list'} has {len(loaded[name])} distinct prompts; "
                    f"at least {MIN_PROMPTS} are needed, and 20 or more route well"
                )
        except DataError as error:
            problems.append(f"prompts for {name}: {error}")
    if problems:
        raise DataError("\n".join(problems))
    return loaded
