"""Simulate the rule by which `tune` keeps a mix: python benchmarks/tuning_rule.py

Each trial draws the held-out rows of one task, for a mix whose true gains are known. No model runs.
The rows are like GSM8K's: a third are right, and a mix changes the marks of a quarter.
"""

import argparse
from statistics import fmean

import numpy as np
from tabulate import tabulate

from mediator_hf.merging.tuning.verdict import Results, Verdict, verdict
from mediator_hf.scoring.scores import Score

RIGHT, CHANGED = 0.34, 0.25
# A mix lowers the loss by FALL or by nothing. Its effect varies by SPREAD from row to row.
LOSS, FALL, SPREAD, TOKENS = 0.5, 0.011, 0.02, 100
# Of rows as long as these, so many have their loss measured.
LOSS_ROWS = 32
GAINS = (-7, 0, 7, 15)


def trial(generator: np.random.Generator, rows: int, gain: float, fall: float) -> Verdict:
    won, lost = (CHANGED + gain / 100) / 2, (CHANGED - gain / 100) / 2
    chances = [won, lost, RIGHT - lost, 1 - RIGHT - won]
    marks = np.array([(0, 1), (1, 0), (1, 1), (0, 0)])[generator.choice(4, rows, p=chances)]
    changes = generator.normal(-fall, SPREAD, min(rows, LOSS_ROWS))
    before, after = (
        Results(
            Score(rows={str(n): (TOKENS * loss, TOKENS) for n, loss in enumerate(losses)}),
            Score(rows={str(n): (100.0 * mark, 1) for n, mark in enumerate(column)}, is_share=True),
        )
        for losses, column in zip((LOSS + 0 * changes, LOSS + changes), marks.T, strict=True)
    )
    return verdict(before, after, "exact_match", finalists=1)


def table_row(rows: int, gain: float, fall: float, trials: int) -> dict[str, object]:
    generator = np.random.default_rng(0)
    verdicts = [trial(generator, rows, gain, fall) for _ in range(trials)]
    shown = [each.score.gain for each in verdicts if each.is_win]
    return {
        "held-out rows": rows,
        "true gain": f"{gain:+}",
        "loss truly falls": "yes" if fall else "no",
        "kept": f"{len(shown) / trials:.0%}",
        "kept by the score alone": f"{fmean(v.score.gain.low > 0 for v in verdicts):.0%}",
        "mean gain shown": f"{fmean(g.value for g in shown):+.1f}" if shown else "-",
        "interval holds the truth": f"{fmean(g.low <= gain <= g.high for g in shown):.0%}"
        if shown
        else "-",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[50, 300])
    parser.add_argument("--trials", type=int, default=500)
    arguments = parser.parse_args()
    cases = [(0, 0.0), *((gain, FALL) for gain in GAINS)]
    table = [table_row(rows, *case, arguments.trials) for rows in arguments.rows for case in cases]
    print(tabulate(table, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
