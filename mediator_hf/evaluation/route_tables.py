"""Write a router's results on a file as text that fits a terminal, however many experts it has."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from tabulate import tabulate

from mediator_hf.notes import one_line

from .routed_rows import (
    Pairs,
    RoutedPrompt,
    calibration,
    close_calls,
    confusions,
    least_sure_first,
    outcomes,
    rate_of,
    short_name,
)

WIDTH = 100
BAR_WIDTH = 20
MATRIX_ROWS = 20
SHOWN_PAIRS = 15
SHOWN_ROWS = 40
SHOWN_RIGHT_ROWS = 5


def sections(rows: Sequence[RoutedPrompt]) -> list[str]:
    """Return the tables, drawings and listings that the rows have something for."""
    labelled = [row for row in rows if row.expert is not None]
    unlabelled = [row for row in rows if row.expert is None]
    parts = [_rates(labelled), _calibration(labelled), _matrix(labelled)] if labelled else []
    parts += [
        _bars(
            "Most confused (labelled -> chosen)",
            confusions(labelled),
            Counter(str(row.expert) for row in labelled),
        ),
        _bars(
            "Close calls among rows with no label (leader -> runner-up)",
            close_calls(unlabelled),
            Counter(row.reason.leader for row in unlabelled),
        ),
        _listing("Wrong or unlabelled", [row for row in rows if not row.right], SHOWN_ROWS),
        _listing("Right", [row for row in rows if row.right], SHOWN_RIGHT_ROWS),
    ]
    return [part for part in parts if part]


def _rates(rows: Sequence[RoutedPrompt]) -> str:
    by_kind: dict[str, list[RoutedPrompt]] = defaultdict(list)
    for row in rows:
        if row.kind:
            by_kind[row.kind].append(row)
    groups = [("all", rows), *by_kind.items()]
    cells = [(one_line(kind, 40), str(rate_of(group))) for kind, group in groups]
    return tabulate(cells, ["kind", "right leader (95% interval)"], disable_numparse=True)


def _calibration(rows: Sequence[RoutedPrompt]) -> str:
    cells = []
    for low, high, mean, rate in calibration(rows):
        least, most = rate.interval
        right = f"{rate.share:.0%} ({100 * least:.0f} to {100 * most:.0f})"
        cells.append((f"{low:.2f} to {high:.2f}", f"{rate.total:,}", f"{mean:.2f}", right))
    headers = ["confidence", "rows", "mean", "right (95% interval)"]
    return tabulate(cells, headers, disable_numparse=True, colalign=["left", "right", "right"])


def _matrix(rows: Sequence[RoutedPrompt]) -> str:
    """Return the count for every label and leader, or nothing if that would not fit."""
    counts = outcomes(rows)
    labels, leaders = (sorted(set(names)) for names in zip(*counts, strict=True))
    if max(len(labels), len(leaders)) > MATRIX_ROWS:
        return ""
    cells = [[short_name(label), *(counts[label, to] for to in leaders)] for label in labels]
    headers = ["labelled", *(f"to {short_name(leader)}" for leader in leaders)]
    table = tabulate(cells, headers, disable_numparse=[0])
    return table if max(map(len, table.splitlines())) <= WIDTH else ""


def _bars(title: str, pairs: Pairs, totals: Counter[str]) -> str:
    """Draw a bar for each of the commonest pairs. `totals` counts the rows of each first name."""
    if not (shown := pairs.most_common(SHOWN_PAIRS)):
        return ""
    cells = []
    for (first, second), count in shown:
        bar = "#" * math.ceil(BAR_WIDTH * count / shown[0][1])
        share = f"{count:,} of {totals[first]:,}"
        cells.append((f"{short_name(first)} -> {short_name(second)}", bar, share))
    lines = [f"{title}:", tabulate(cells, tablefmt="plain", disable_numparse=True)]
    if more := len(pairs) - len(shown):
        rest = pairs.total() - sum(count for _, count in shown)
        lines.append(f"and {more:,} more, with {rest:,} of the {pairs.total():,} rows")
    return "\n".join(lines)


def _listing(title: str, rows: Sequence[RoutedPrompt], most: int) -> str:
    """List the `most` rows of which the router is least sure, each with its reason."""
    if not rows:
        return ""
    lines = [f"{title}, the least sure first:"]
    for row in least_sure_first(rows)[:most]:
        lines += [
            _headline(row),
            f"  read  {one_line(row.reason.read, 150)}",
            f"  why   {one_line(row.reason.why)}",
        ]
    if len(rows) > most:
        lines.append(f"and {len(rows) - most:,} more, which --json lists")
    return "\n".join(lines)


def _headline(row: RoutedPrompt) -> str:
    verb = "fell back to" if row.reason.fell_back else "went to"
    label = f", not {row.expert}" if row.right is False else ""
    rival = f"; {row.runner_up} has {row.runner_up_probability:.3f}" if row.is_close_call else ""
    outcome = f"{row.place.rpartition(', ')[2]} {verb} {row.reason.leader}{label}"
    return one_line(f"{outcome} (confidence {row.confidence:.3f}{rival})")
