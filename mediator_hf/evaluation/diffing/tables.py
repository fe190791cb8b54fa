"""Write a diff as text that fits a terminal, however many rows and experts it has."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from os.path import commonprefix

from tabulate import tabulate

from mediator_hf.evaluation.routed_rows import short_name
from mediator_hf.notes import one_line
from mediator_hf.repository.report.topic_report import mix_in_words
from mediator_hf.validation import escaped

from .changes import NOTABLE_WEIGHT, Diff, ModelChanges, Outcome, RowDiff
from .options import Kind

SHOWN_NAMES = 8
SHOWN_MOVES = 15
SHOWN_ROWS = 10
SHOWN_WEIGHTS = 3
# An answer is quoted at this length, from a little before the place where the two part.
QUOTE_LENGTH, LEAD_IN = 86, 24

TITLES: dict[Kind, str] = {
    "broken": "Broken",
    "fixed": "Fixed",
    "moved": "Other rows that moved",
    "reweighted": "Reweighted",
    "answer": "Another answer on the same route",
}


def sections(diff: Diff) -> list[str]:
    """Return the summary, the tables and the listings that the diff has something for."""
    heading = one_line(f"From {diff.old} to {diff.new}")
    parts = ["\n".join([heading, *_model_changes(diff.model)]), _counts(diff), _moves(diff)]
    for kind, title in TITLES.items():
        # A row is listed once, under the first of its changes.
        parts.append(_listing(title, [row for row in diff.changed() if row.changes[0] == kind]))
    return [part for part in parts if part]


def _names(names: Sequence[str]) -> str:
    more = f" and {len(names) - SHOWN_NAMES:,} more" if len(names) > SHOWN_NAMES else ""
    return ", ".join(map(short_name, names[:SHOWN_NAMES])) + more


def _model_changes(model: ModelChanges) -> list[str]:
    groups = {
        "Added": model.added,
        "Removed": model.removed,
        "Replaced": model.replaced,
        "Tuned differently": model.mixes,
    }
    lines = [f"{title}: {_names(names)}." for title, names in groups.items() if names]
    if model.router:
        lines.append("The router differs.")
    if model.centre:
        lines.append("The centre differs.")
    return lines or ["The experts, the router and the centre are the same."]


def _counts(diff: Diff) -> str:
    meanings: dict[Kind, str] = {
        "broken": "the route was right, and is now wrong",
        "fixed": "the route was wrong, and is now right",
        "moved": "the router chooses another expert or topic",
        "reweighted": f"the same choice has another lead, or a weight {NOTABLE_WEIGHT} away",
        "answer": f"the first {diff.max_new_tokens} tokens of the greedy answer differ",
    }
    cells = [
        (kind, f"{rows:,} of {total:,}", meanings[kind])
        for kind, (rows, total) in diff.counts.items()
    ]
    headers = ["change", "rows", "meaning"]
    lines = [tabulate(cells, headers, disable_numparse=True, colalign=["left", "right"])]
    old, new = diff.rates
    if old.total:
        lines.append(f"\nRight routes, with 95% intervals: {old} before, and {new} now.")
    return "\n".join(lines)


def _moves(diff: Diff) -> str:
    moves = Counter((row.old.topic, row.new.topic) for row in diff.changed("moved"))
    if not moves:
        return ""
    totals = Counter(row.old.topic for row in diff.rows)
    cells = [
        (f"{short_name(old)} -> {short_name(new)}", f"{count:,} of {totals[old]:,}")
        for (old, new), count in moves.most_common(SHOWN_MOVES)
    ]
    lines = ["Moves (old -> new):", tabulate(cells, tablefmt="plain", disable_numparse=True)]
    if more := len(moves) - len(cells):
        lines.append(f"and {more:,} more")
    return "\n".join(lines)


def _listing(title: str, rows: Sequence[RowDiff]) -> str:
    """List the first few rows. One that would read as an earlier one is left out."""
    shown: dict[tuple[str, ...], RowDiff] = {}
    for row in rows:
        shown.setdefault(_details(row), row)
        if len(shown) == SHOWN_ROWS:
            break
    lines = [f"{title}:"] if rows else []
    for details, row in shown.items():
        label = f", labelled {row.expert}" if row.expert else ""
        lines += [one_line(row.place.rpartition(", ")[2] + label), *details]
    if more := len(rows) - len(shown):
        lines.append(f"and {more:,} more, which --json lists")
    return "\n".join(lines)


def _details(row: RowDiff) -> tuple[str, ...]:
    start = max(0, len(commonprefix([row.old.answer or "", row.new.answer or ""])) - LEAD_IN)
    lines = [f"  read  {one_line(row.new.read, 92)}"]
    for title, outcome in (("old", row.old), ("new", row.new)):
        lines.append(f"  {title}   {_route(outcome)}")
        if "answer" in row.changes:
            lines.append(f"        {_quoted(outcome.answer or '', start)}")
    return tuple(lines)


def _route(outcome: Outcome) -> str:
    text = f"{short_name(outcome.topic)}, with confidence {outcome.confidence:.3f}"
    if outcome.weights == {outcome.topic: 1}:
        return text
    largest = dict(islice(outcome.weights.items(), SHOWN_WEIGHTS))
    more = " + ..." if len(outcome.weights) > SHOWN_WEIGHTS else ""
    lead = "" if outcome.lead == outcome.topic else f", led by {short_name(outcome.lead)}"
    return f"{text}: {mix_in_words(largest, short_name)}{more}{lead}"


def _quoted(answer: str, start: int) -> str:
    """Return a part of an answer in quotes, escaped so that a change of white space shows too."""
    part = escaped(answer[start : start + QUOTE_LENGTH + 1])
    before, after = "..." if start else "", "..." if len(part) > QUOTE_LENGTH else ""
    return f'{before}"{part[:QUOTE_LENGTH]}"{after}'
