"""Find the routes and answers that differ between two versions of a merge."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mediator_hf.devices import usable_device
from mediator_hf.prompts.labelled import LabelledExample, LabelledSource, read_labelled
from mediator_hf.runtime.errors import DataError
from mediator_hf.scoring.tasks import digest
from mediator_hf.validation import validated

from .changes import Diff, Outcome, RowDiff
from .options import DiffOptions
from .version import Version, model_changes


def diff(
    old: str | Path,
    new: str | Path,
    file: LabelledSource,
    *,
    chat: bool = False,
    routes_only: bool = False,
    fail_on: Mapping[str, int | str] | None = None,
    limit: int | None = None,
    max_new_tokens: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Diff:
    """Route and answer every row of `file` with two merges, each a folder or a Hub id.

    `file` may also be a list of rows. A row's `expert` is its label, and may name an expert that
    only one version has. `fail_on` maps a kind of change to the number of rows that may have it, or
    to a share such as "2%". Exceeding a limit raises nothing, but is named in the result's
    `failures`. Every row is checked first, and only one model is in memory at a time.
    """
    given: dict[str, Any] = {"chat": chat, "routes_only": routes_only, "fail_on": fail_on}
    given |= {"limit": limit, "max_new_tokens": max_new_tokens, "batch_size": batch_size}
    given |= {"device": device, "dtype": dtype}
    options = validated(DiffOptions, {k: value for k, value in given.items() if value is not None})
    place = usable_device(options.device)
    before, after = Version(old, options, place), Version(new, options, place)
    rows = _rows(file, [*before.config.topic_names, *after.config.topic_names], options)

    # A log repeats many prompts, and each is computed once.
    keys = [digest(row.example.prompt, row.messages, row.example.tools) for row in rows]
    distinct: dict[str, LabelledExample] = {}
    for key, row in zip(keys, rows, strict=True):
        if distinct.setdefault(key, row) is row:
            before.prompt(row)
            after.prompt(row)
    before.fetch()
    after.fetch()

    # The new version goes first, since it is the likelier to be damaged.
    with after.loaded():
        decided = dict(zip(distinct, after.decisions([*distinct.values()]), strict=True))
    with before.loaded():
        earlier = dict(zip(distinct, before.decisions([*distinct.values()]), strict=True))
        model = model_changes(before, after)
        # The other rows would take the same computation twice, and could differ only by rounding.
        open_rows = {
            key: row
            for key, row in distinct.items()
            if not routes_only and (model.centre or earlier[key].digest != decided[key].digest)
        }
        old_answers = dict(zip(open_rows, before.answers([*open_rows.values()]), strict=True))
    new_answers: dict[str, str] = {}
    if open_rows:
        with after.loaded():
            new_answers |= zip(open_rows, after.answers([*open_rows.values()]), strict=True)

    results = [
        RowDiff(
            row.place,
            row.expert,
            row.kind,
            _marked(before, row, earlier[key].outcome, old_answers.get(key)),
            _marked(after, row, decided[key].outcome, new_answers.get(key)),
        )
        for key, row in zip(keys, rows, strict=True)
    ]
    length = None if routes_only else options.max_new_tokens
    return Diff(str(old), str(new), model, results, length, options.fail_on)


def _rows(
    file: LabelledSource, names: Sequence[str], options: DiffOptions
) -> list[LabelledExample]:
    """Read the rows, or the same sample of them in every run."""
    rows = read_labelled(file, names, options.chat)
    if options.limit is not None and options.limit < len(rows):
        rows = [rows[at] for at in sorted(random.Random(0).sample(range(len(rows)), options.limit))]
    if "broken" in options.fail_on and all(row.expert is None for row in rows):
        raise DataError(
            "--fail-on broken needs labels, and none of the rows to compare has one. The right "
            "expert is read from a field or column named `expert` or `label`"
        )
    return rows


def _marked(version: Version, row: LabelledExample, routed: Outcome, answer: str | None) -> Outcome:
    return replace(routed, right=version.is_right(row.expert, routed.topic), answer=answer)
