"""Measure fidelity against size, the ablation, and the router.

python benchmarks/fidelity.py DATA EXPERTS WORK PART [PART ...]

Merges and scores are kept in WORK, so a run continues where it stopped. Empty it when the code or
the experts change.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from pools import BASE, LIGHT, POOLS, pool_options, sources
from routing_sets import task_rows, user_turns
from tabulate import tabulate
from variants import Caching, EvenSplit, NoCorrection, NoGrid, merge_variant

from mediator_hf import evaluate, inspect, merge, score_routes
from mediator_hf.evaluation.result_cache import write_json
from mediator_hf.evaluation.results import Evaluation
from mediator_hf.scoring.scores import Score, difference, mean

Rows = dict[str, int]

# Short rows are cheap, and a router that misses one prompt in a hundred needs many to show it.
ROWS = {"math": 40, "code": 40, "qa": 300, "chat": 115}
FEW_ROWS = {"math": 6, "code": 6, "qa": 40, "chat": 8}
ABLATION_ROWS = {"math": 20, "code": 20, "qa": 100, "chat": 115}
RESPONSE_TOKENS = 96
BUDGETS = {"light": (0.15, 0.015), "mixed": (0.15, 0.06)}


class Bench:
    def __init__(self, data: Path, experts: Path, work: Path) -> None:
        self.data, self.experts, self.work = data, experts, work

    def merged(self, name: str, pool: str, run: Callable[..., Any] = merge, **options: Any) -> Path:
        folder = self.work / f"{pool}-{name}"
        if not folder.exists():
            run(out=folder, **pool_options(pool, self.data, self.experts) | options)
        return folder

    def variant(self, name: str, pool: str, kind: type = Caching, **options: Any) -> Path:
        run = partial(merge_variant, kind, self.work / "calibration")
        return self.merged(name, pool, run, **options)

    def headline(self, pool: str) -> Path:
        return self.variant("auto", pool, budget=BUDGETS[pool][0])

    def scores(self, folder: Path, pool: str, forced: Rows | None) -> dict[str, Score]:
        """Score a merge forced to the right expert on that many rows, or else with its router."""
        kind = f"forced-{sum(forced.values())}" if forced else "routed"
        path = folder.with_name(f"{folder.name}.{kind}.json")
        if not path.exists():
            names = POOLS[pool]
            evaluation = evaluate(
                folder,
                tasks={name: str(self.data / f"{name}.test.jsonl") for name in names},
                experts=sources(pool, self.experts),
                base=BASE,
                limit={name: (forced or ROWS)[name] for name in names},
                metrics=["fidelity"],
                response_tokens=RESPONSE_TOKENS,
                cache=str(self.work / "references"),
                route={name: name for name in names} if forced else None,
            )
            write_json(path, evaluation)
        return Evaluation.model_validate_json(path.read_bytes()).scores("fidelity")

    def scored(self, folder: Path, pool: str, forced: Rows | None) -> dict[str, Any]:
        scores = self.scores(folder, pool, forced)
        overall = mean(list(scores.values()))
        one_model = Path(hf_hub_download(BASE, "model.safetensors")).stat().st_size
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors*")) / one_model
        row = {"model": folder.name, "size": round(size, 3), "mean": round(overall.value, 1)}
        row["95% interval"] = f"{overall.low:.1f} to {overall.high:.1f}"
        return row | {name: round(score.value, 1) for name, score in scores.items()}

    def against_first(
        self, folders: list[Path], pool: str, rows: Rows = FEW_ROWS
    ) -> list[dict[str, Any]]:
        first, *_ = every = [list(self.scores(f, pool, rows).values()) for f in folders]
        return [
            self.scored(folder, pool, rows) | {"change": f"{difference(scores, first):+.1f}"}
            for folder, scores in zip(folders, every, strict=True)
        ]

    def light(self) -> list[dict[str, Any]]:
        return [self.scored(self.headline("light"), "light", forced=None)]

    def small(self) -> list[dict[str, Any]]:
        """Merge the light pool in a budget that has no room for an encoder."""
        folder = self.variant("budget-0.05", "light", budget=0.05)
        return [self.scored(folder, "light", forced=None)]

    def mixed(self) -> list[dict[str, Any]]:
        return [self.scored(self.headline("mixed"), "mixed", forced=None)]

    def long(self) -> list[dict[str, Any]]:
        """Merge with no encoder to pay for, so that `chat` gets about a tenth of one model."""
        folder = self.variant("centre-router", "mixed", router="centre")
        report = inspect(folder)
        share = {"chat's bytes": f"{report.experts[-1].bytes / report.model_bytes:.2%}"}
        forced = self.scores(folder, "mixed", ABLATION_ROWS)
        return [
            self.scored(folder, "mixed", ABLATION_ROWS)
            | share
            | {"chat": f"{forced['chat'].interval:.1f}"}
        ]

    def wanted(self) -> list[dict[str, Any]]:
        """Score what `fidelity=99` gives on the test files."""
        return [
            self.scored(self.variant("fidelity-99", "light", fidelity=99), "light", ABLATION_ROWS)
        ]

    def sweep(self) -> list[dict[str, Any]]:
        figure = Figure(figsize=(8, 3.4), layout="constrained")
        rows = []
        for axes, pool in zip(figure.subplots(1, 2, sharey=True), ("mixed", "light"), strict=True):
            published = {"recipe": "paper", "prompts": {}}
            folders = {
                "auto": [
                    self.headline(pool),
                    *(self.variant(f"budget-{b}", pool, budget=b) for b in BUDGETS[pool][1:]),
                ],
                "paper (its rule; all layers)": [
                    self.merged("paper-weights", pool, **published),
                    self.merged(
                        "paper-all-layers", pool, routed_layers=list(range(30)), **published
                    ),
                ],
            }
            for recipe, merges in folders.items():
                points = [self.scored(folder, pool, forced=FEW_ROWS) for folder in merges]
                axes.plot(
                    *zip(*((p["size"], p["mean"]) for p in points), strict=True), "o-", label=recipe
                )
                rows += points
            axes.set(title=f"{pool} pool", xlabel="size, in models", ylabel="mean fidelity")
            axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
        figure.savefig(self.work / "fidelity.png", dpi=110)
        return rows

    def ablation(self) -> list[dict[str, Any]]:
        """Leave out each part of auto in turn, in the mixed pool at the default budget."""
        mixed = partial(self.variant, pool="mixed")
        folders = [
            self.headline("mixed"),
            mixed("no-correction", kind=NoCorrection),
            mixed("no-grid", kind=NoGrid),
            mixed("even-split", kind=EvenSplit),
            mixed("uncalibrated", prompts={}),
        ]
        return self.against_first(folders, "mixed", ABLATION_ROWS)

    def centres(self) -> list[dict[str, Any]]:
        options = {"prompts": {}, "budget": 0.05}
        kinds = ("median", "mean")
        folders = [self.merged(f"centre-{kind}", "mixed", centre=kind, **options) for kind in kinds]
        return self.against_first(folders, "mixed")

    def router(self) -> list[dict[str, Any]]:
        """Count where the light pool's model sends prompts that are put in its experts' wrapper."""
        path = self.work / "router.jsonl"
        rows = (
            {"prompt": f"Question: {user_turns(row)[0]}\nAnswer:"}
            | {key: row[key] for key in ("expert", "kind")}
            for row in task_rows(self.data, LIGHT)[1]
        )
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        scores = score_routes(self.headline("light"), path)
        kinds = dict.fromkeys(row.kind for row in scores.rows)
        return [{"kind": kind, "right": str(scores.rate(kind))} for kind in kinds]


def run_parts(kind: type[Bench], parts: list[str], description: str | None) -> None:
    """Print the table of each part that the command line names."""
    parser = argparse.ArgumentParser(description=description)
    for name in ("data", "experts", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    arguments = parser.parse_args()
    bench = kind(arguments.data, arguments.experts, arguments.work)
    for part in arguments.parts:
        print(f"\n{part}\n\n{tabulate(getattr(bench, part)(), 'keys', 'github')}", flush=True)


if __name__ == "__main__":
    parts = ["light", "small", "mixed", "long", "wanted", "router", "sweep", "ablation", "centres"]
    run_parts(Bench, parts, __doc__)
