"""Run the paper's experiments at a small scale, print Markdown, and resume when run again.

python benchmarks/experiments.py DATA EXPERTS WORK MERGEKIT_BIN [--parts main layers ...]
"""

import argparse
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from experiment_lab import LIGHT, MIXED, SIZES, UNSEEN, VARIED, Lab
from tabulate import tabulate

from mediator_hf import MediatorConfig, Report
from mediator_hf.evaluation.evaluator import Evaluator
from mediator_hf.evaluation.result_cache import write_json
from mediator_hf.evaluation.settings import Metric
from mediator_hf.evaluation.tables import Column, Comparison

# The cheapest and most telling first, so that a run that is cut short still says something.
MAIN_ROWS = (
    "base", "auto", "average", *LIGHT, "ties", "paper", "lora", "lossless", "all", "twin",
    "mergekit-ties", "ties-tuned", "pcb", "adamerging", "btx", "mergekit-moe", "wemoe", *VARIED,
)  # fmt: skip
MIXED_ROWS = ("base", "auto", "average", "ties", "ties-tuned", "paper", "chat")
PUBLISHED_LAYERS = (
    "The paper's saved layers, for other models: Qwen-4B 0-4 and 39; Qwen-7B 0-5, 9 and 27; "
    "Llama-3.1-8B 0-6; Llama-3.2-3B 0-2, 5 and a last one."
)


@dataclass
class Row:
    """One row of a table. `model` builds its model, and `config` is set on that once loaded."""

    name: str
    model: Callable[[], str | Path]
    config: dict[str, Any] = field(default_factory=dict)


def named(lab: Lab, names: Sequence[str], pool: tuple[str, ...] = LIGHT) -> list[Row]:
    return [Row(name, partial(lab.model, name, pool)) for name in names]


def random_layers(lab: Lab) -> Iterator[Row]:
    """Yield the paper's choice of routed layers, and random choices of as many."""
    folder = Path(lab.model("paper"))
    layers = Report.model_validate_json((folder / "report.json").read_bytes()).layers
    chosen = [index for index, layer in enumerate(layers) if layer.routed]
    yield Row(f"published rule: {', '.join(map(str, chosen)) or 'none'}", lambda: folder)
    for seed in range(lab.size.random_plans):
        drawn = sorted(random.Random(seed).sample(range(len(layers)), len(chosen)))
        name = f"random {seed + 1}: {', '.join(map(str, drawn)) or 'none'}"
        yield Row(name, partial(lab.merged, "paper", routed_layers=drawn))
    yield Row("average", partial(lab.model, "average"))


def blends(recipe: str, lab: Lab) -> Iterator[Row]:
    """Yield one merge under each top-K and temperature of the run's size."""
    saved = MediatorConfig.from_pretrained(lab.model(recipe))
    for top_k, multiple in lab.size.blends:
        config = {"top_k": top_k, "temperature": saved.temperature * multiple}
        name = f"top {top_k}"
        if top_k > 1:
            name += f", temperature {config['temperature']:.3g}"
        # With nothing changed, the scores of the unseen table are reused.
        changed = {key: value for key, value in config.items() if getattr(saved, key) != value}
        yield Row(name, partial(lab.model, recipe), changed)


@dataclass
class Part:
    """One table. Differences are taken from the row `leader`, or else from the first."""

    title: str
    rows: Callable[[Lab], Sequence[Row] | Iterator[Row]]
    tasks: tuple[str, ...]
    metrics: tuple[Metric, ...]
    leader: str | None = None
    note: str = ""


LIKELIHOOD: tuple[Metric, ...] = ("loss", "accuracy")
PARTS = {
    "main": Part(
        "The light pool on its own tasks",
        partial(named, names=MAIN_ROWS),
        LIGHT,
        ("fidelity", *LIKELIHOOD),
        "auto",
        "`all` is one fine-tune on all three train sets, for the experts' steps together.",
    ),
    "layers": Part(
        "Routed layers: the published rule against chance",
        random_layers,
        LIGHT,
        ("fidelity", "loss"),
        note=PUBLISHED_LAYERS,
    ),
    "mixed": Part(
        "The mixed pool",
        partial(named, names=MIXED_ROWS, pool=MIXED),
        MIXED,
        ("fidelity", "loss"),
        "auto",
    ),
    "reasoning": Part(
        "Generated answers, and a math expert trained with reasoning or without",
        partial(named, names=("math", "math-bare", "base", "auto")),
        ("math", "gsmplus"),
        ("exact_match",),
        note="The code data has no reasoning, so that half of the ablation is not run.",
    ),
    "blend-paper": Part("Blending in paper", partial(blends, "paper"), UNSEEN, LIKELIHOOD),
    "blend-auto": Part("Blending in auto", partial(blends, "auto"), UNSEEN, LIKELIHOOD),
    "blend-cost": Part(
        "Blending in auto, on its own tasks", partial(blends, "auto"), LIGHT, ("fidelity", "loss")
    ),
    "unseen": Part(
        "The light pool on unseen tasks",
        partial(named, names=MAIN_ROWS),
        UNSEEN,
        LIKELIHOOD,
        "auto",
    ),
    "programs": Part(
        "Generated programs",
        partial(named, names=("code", "base", "auto")),
        ("code", "humaneval"),
        ("pass@1",),
    ),
    # Apart, so that only this part needs an idle machine.
    "speed": Part("Speed", partial(named, names=MAIN_ROWS), ("qa",), ("loss",)),
}


def run_part(lab: Lab, name: str, path: Path) -> list[str]:
    """Score the rows, saving after each. Go on past a row that fails, and return their names."""
    part, results, failed = PARTS[name], Comparison(models={}, leader=""), []
    evaluator: Evaluator = lab.evaluator(part.tasks, *part.metrics)
    for row in part.rows(lab):
        if row.name in lab.arguments.skip:
            continue
        start = time.perf_counter()
        try:
            entry = lab.bench.measure(evaluator, row.model(), name == "speed", **row.config)
        except Exception:
            traceback.print_exc()
            failed.append(f"{name}: {row.name}")
            continue
        results.models[row.name] = entry
        results.leader = row.name if row.name == part.leader else results.leader or row.name
        write_json(path, results)
        print(f"{name}: {row.name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return failed


def markdown(part: Part, results: Comparison) -> str:
    leader, means, each = results.models[results.leader].evaluation, [], []
    for metric in part.metrics:
        tasks = list(leader.scores(metric))
        means.append(Column(f"{metric} ({', '.join(tasks)})", metric, tasks))
        means.append(Column(f"{metric}, difference", metric, tasks, results.leader))
        each += [Column(f"{task} {metric}", metric, [task]) for task in tasks if len(tasks) > 1]
    routes = [
        [name, *(task.routing for task in entry.evaluation.tasks.values())]
        for name, entry in results.models.items()
        if any(task.routes for task in entry.evaluation.tasks.values())
    ]
    counts = ", ".join(f"{name} {task.rows}" for name, task in leader.tasks.items())
    untimed = results.model_copy(deep=True)
    for entry in untimed.models.values():
        entry.tokens_per_second = None
    blocks = [
        f"## {part.title}",
        f"Rows: {counts}. Brackets hold 95% intervals. Differences are from `{results.leader}`, "
        f"paired by row; * marks one whose interval leaves out zero. {part.note}".strip(),
        results.table(means, "github"),
        untimed.table(each, "github"),
        tabulate(routes, ["routed to", *leader.tasks], "github") if routes else "",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds TASK.train.jsonl and TASK.test.jsonl")
    parser.add_argument("experts", type=Path, help="the output of train_pools.py")
    parser.add_argument("work", type=Path, help="keeps models, scores and results")
    parser.add_argument("mergekit", type=Path, help="the folder of mergekit-yaml and mergekit-moe")
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--skip", nargs="+", default=[], metavar="ROW", help="rows to leave out")
    parser.add_argument(
        "--use", nargs="+", default=[], metavar="ROW=DIR", help="merges made already: [mixed-]auto="
    )
    parser.add_argument("--run-code", action="store_true", help="allow the part `programs`")
    parser.add_argument("--tables", action="store_true", help="only print the stored results")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--chat", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", type=float, help="of auto")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    lab, failed = Lab(arguments), []
    for name in arguments.parts:
        path = arguments.work / "results" / f"{arguments.size}-{name}.json"
        if name == "programs" and not (arguments.run_code or arguments.tables):
            print("programs: left out, since it needs --run-code", file=sys.stderr)
        elif not arguments.tables:
            failed += run_part(lab, name, path)
        if path.exists():
            results = Comparison.model_validate_json(path.read_bytes())
            print(markdown(PARTS[name], results), flush=True)
    if failed:
        print(f"Failed, and missing from the tables: {'; '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
