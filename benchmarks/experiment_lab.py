"""Build the models and read the rows that experiments.py works with."""

import argparse
import subprocess
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from mediator_hf.checkpoints.sources import locate
from mediator_hf.evaluation.evaluator import Evaluator
from mediator_hf.evaluation.models import fingerprint
from mediator_hf.evaluation.result_cache import ResultCache
from mediator_hf.evaluation.settings import load_settings
from mediator_hf.prompts import read_examples, read_rows
from mediator_hf.recipe_table import READ_BY, RECIPES
from mediator_hf.repository.storage.staging import staged
from mediator_hf.scoring.scores import mean
from mediator_hf.scoring.tasks import digest

LIGHT = ("math", "code", "qa")
MIXED = (*LIGHT, "chat")
UNSEEN = ("winogrande", "mmlu", "humaneval", "gsmplus")
VARIED: dict[str, dict[str, Any]] = {
    # About the size of `auto` at a budget of 0.05.
    "lora-rank-4": {"recipe": "lora", "rank": 4},
    "adamerging-stopped": {"recipe": "adamerging", "steps": None},
    "wemoe-stopped": {"recipe": "wemoe", "steps": None},
}


@dataclass(frozen=True)
class Size:
    """How much work a run does.

    `rows` of each task are scored by likelihood, and `written_rows` by what the model writes.
    """

    rows: dict[str, int]
    response_tokens: int
    written_rows: int
    max_new_tokens: int
    max_prompts: int
    calibration_tokens: int
    steps: int
    gate_prompts: int
    random_plans: int
    # Density and scale.
    ties_grid: tuple[tuple[float, float], ...]
    # Top-K, and the temperature as a multiple of the model's path.
    blends: tuple[tuple[int, float], ...]


SIZES = {
    # Shows that everything runs, and no more.
    "check": Size(
        rows=dict.fromkeys(MIXED + UNSEEN, 2),
        response_tokens=8,
        written_rows=2,
        max_new_tokens=4,
        max_prompts=8,
        calibration_tokens=64,
        steps=1,
        gate_prompts=2,
        random_plans=1,
        ties_grid=((0.2, 0.5),),
        blends=((1, 1), (3, 4)),
    ),
    "small": Size(
        rows={"math": 24, "code": 24, "qa": 64, "chat": 20}
        | {"winogrande": 64, "mmlu": 40, "humaneval": 10, "gsmplus": 10},
        response_tokens=64,
        written_rows=48,
        max_new_tokens=200,
        max_prompts=48,
        calibration_tokens=1024,
        steps=50,
        gate_prompts=48,
        random_plans=4,
        ties_grid=tuple(product((0.2, 0.7), (0.4, 0.7, 1.0))),
        blends=((1, 1), (2, 1), (2, 4), (3, 4)),
    ),
    "large": Size(
        rows={"math": 48, "code": 48, "qa": 200, "chat": 32}
        | {"winogrande": 200, "mmlu": 100, "humaneval": 32, "gsmplus": 32},
        response_tokens=160,
        written_rows=96,
        max_new_tokens=256,
        max_prompts=200,
        calibration_tokens=3072,
        steps=200,
        gate_prompts=200,
        random_plans=5,
        ties_grid=tuple(product((0.1, 0.2, 0.5, 1.0), (0.3, 0.5, 0.7, 1.0))),
        blends=((1, 1), (2, 0.5), (2, 1), (2, 2), (2, 4), (3, 1), (3, 2), (3, 4)),
    ),
}


class Lab:
    """The models and the data of one run, with a cache of merges and scores in its work folder."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.size = arguments, SIZES[arguments.size]
        self.bench = ResultCache(arguments.work, arguments.base)
        self.ready = dict(pair.split("=", 1) for pair in arguments.use)

    def expert(self, name: str) -> str:
        return self.arguments.chat if name == "chat" else str(self.arguments.experts / name)

    def rows(self, task: str, split: str) -> Path:
        return self.arguments.data / f"{task}.{split}.jsonl"

    def answerable(self, task: str) -> list[Any]:
        """Return a task's test rows, less the eighth of GSM-Plus whose answer is "None"."""
        return [row for row in read_rows(self.rows(task, "test")) if row.get("answer") != "None"]

    def evaluator(self, tasks: tuple[str, ...], *metrics: str) -> Evaluator:
        size, writes = self.size, bool({"exact_match", "pass@1"} & set(metrics))
        settings = load_settings(
            tasks={task: self.answerable(task) for task in tasks},
            experts={t: self.expert(t) for t in tasks} if "fidelity" in metrics else None,
            base=self.arguments.base,
            metrics=metrics,
            run_code="pass@1" in metrics,
            limit=size.written_rows if writes else {task: size.rows[task] for task in tasks},
            response_tokens=size.response_tokens,
            max_new_tokens=size.max_new_tokens,
            batch_size=16,
        )
        return Evaluator(settings, self.arguments.work / "references")

    def model(self, name: str, pool: tuple[str, ...] = LIGHT) -> str:
        """Return the location of the model for the row `name`, and build it if need be."""
        if ready := self.ready.get(f"mixed-{name}" if pool == MIXED else name):
            return ready
        if name in RECIPES:
            return str(self.merged(name, pool))
        if name in VARIED:
            return str(self.merged(pool=pool, **VARIED[name]))
        if name == "ties-tuned":
            return str(self.tuned_ties(pool))
        if name.startswith("mergekit"):
            return str(self.by_mergekit(name))
        return self.arguments.base if name == "base" else self.expert(name)

    def merged(self, recipe: str, pool: tuple[str, ...] = LIGHT, **options: Any) -> Path:
        size = self.size
        # These four use the tokens only for the fidelity in their path report.
        reports_only = recipe in ("paper", "lossless", "twin", "lora")
        special = {
            "calibration_tokens": 64 if reports_only else size.calibration_tokens,
            "steps": size.steps,
            "budget": self.arguments.budget,
        }
        return self.bench.build(
            recipe=recipe,
            experts={name: self.expert(name) for name in pool},
            prompts={name: self.rows(name, "train") for name in pool},
            max_prompts=size.max_prompts,
            **{key: value for key, value in special.items() if recipe in READ_BY[key]} | options,
        )

    def tuned_ties(self, pool: tuple[str, ...]) -> Path:
        """Return the TIES merge in the grid with the lowest response loss on training rows."""
        settings = load_settings(
            tasks={task: str(self.rows(task, "train")) for task in pool},
            metrics=["loss"],
            limit={task: self.size.rows[task] // 2 for task in pool},
            response_tokens=self.size.response_tokens,
        )
        evaluator = Evaluator(settings, self.arguments.work / "references")

        def train_loss(folder: Path) -> float:
            evaluation = self.bench.measure(evaluator, folder, timed=False).evaluation
            return mean(list(evaluation.scores("loss").values())).value

        grid = [self.merged("ties", pool, density=d, scale=s) for d, s in self.size.ties_grid]
        return min(grid, key=train_loss)

    def by_mergekit(self, name: str) -> Path:
        """Return the merge that mergekit makes for the row `name`, and build it if need be."""
        base = locate(self.arguments.base)
        base.fetch_weights()
        experts = {task: str(Path(self.expert(task)).resolve()) for task in LIGHT}
        config: dict[str, Any] = {"base_model": str(base.folder)}
        if name == "mergekit-ties":
            program, each = "mergekit-yaml", {"density": 0.2, "weight": 1.0}
            config |= {"merge_method": "ties", "dtype": "float32", "out_dtype": "bfloat16"}
            config["models"] = [
                {"model": path, "parameters": dict(each)} for path in experts.values()
            ]
        else:
            program = "mergekit-moe"
            config |= {"gate_mode": "hidden", "experts_per_token": 2, "dtype": "bfloat16"}
            config["experts"] = [
                {"source_model": path, "positive_prompts": self.gate_prompts(task)}
                for task, path in experts.items()
            ]
        key = digest(config, list(map(fingerprint, experts.values())))
        out = self.arguments.work / "models" / f"{name}-{key[:12]}"
        if not out.exists():
            with staged(out) as folder:
                recipe = folder / "input.yaml"
                recipe.write_text(yaml.safe_dump(config), encoding="utf-8")
                command = [self.arguments.mergekit / program, recipe, folder, "--device", "cpu"]
                run = subprocess.run(command, capture_output=True, text=True)
                if run.returncode:
                    raise RuntimeError(f"{program} failed:\n{run.stderr[-2000:]}")
        return out

    def gate_prompts(self, task: str) -> list[str | None]:
        examples = read_examples(self.rows(task, "train"), limit=self.size.gate_prompts)
        return [example.prompt for example in examples]
