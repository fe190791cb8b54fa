"""Plot exact answers against the number of experts, for skills.py's --counts.

The pools are nested, in one seeded order of the skills. The last four are scored apart in each pool
that lacks them: `tune` makes new topics of them, and a second TIES is tuned on their rows.
"""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from kept_results import kept
from matplotlib.figure import Figure
from tabulate import tabulate
from tqdm import tqdm
from train_adapters import quick_dtype
from transformers import AutoModelForCausalLM
from tuned_ties import TiesSearch, wrong_share

from mediator_hf import merge, tune
from mediator_hf.devices import best_device
from mediator_hf.scoring.scores import Score, difference, mean

MODELS = ("experts", "average", "ties", "paper", "auto", "tuned")
LABELS = {"experts": "the experts themselves", "ties": "tuned TIES", "tuned": "auto, tuned"}
HELD_OUT = 4
DENSITIES = (0.2, 0.5, 1.0)
# No answer is as long as this, and a model that runs on is wrong anyway.
ANSWER_TOKENS = 16
# By skill, this has whether each test row was answered exactly.
Marks = dict[str, list[bool]]


class Pool:
    """The first `count` skills of the seeded order, and the models that are made of them."""

    def __init__(self, skills: Any, count: int, work: Path) -> None:
        self.skills, self.work, order = skills, work / f"pool-{count}", skills.order
        self.members = list(order[:count])
        self.held_out = list(order[-HELD_OUT:]) if count <= len(order) - HELD_OUT else []
        self.scored = self.members + self.held_out
        experts = {name: str(skills.experts / name) for name in self.members}
        self.options = {"base": skills.base_name, "experts": experts}
        exact = self.options | {"dtype": "float32"}
        self.search = TiesSearch(self.work, exact, best_device(), quick_dtype())

    def routed(self, recipe: str) -> Path:
        if not (out := self.work / recipe).exists():
            if recipe == "tuned":
                tasks = {name: self.skills.valid[name] for name in self.scored}
                tune(self.routed("auto"), tasks=tasks, max_new_tokens=ANSWER_TOKENS, out=out)
                return out
            # `paper` reads each prompt with nine layers, and these few already fit its router.
            sizes = {"max_prompts": 100} if recipe == "paper" else {}
            prompts = {name: self.skills.prompts(name) for name in self.members}
            # These run the model several times for each expert, and change no weight.
            with (
                patch("mediator_hf.merging.self_check.run_check", return_value=[]),
                patch("mediator_hf.recipes.routed.held_out_fidelities", return_value={}),
            ):
                merge(**self.options, prompts=prompts, recipe=recipe, out=out, **sizes)
        return out

    def average(self) -> Any:
        with TemporaryDirectory(dir=self.work) as scratch:
            merge(**self.options, dtype="float32", recipe="average", out=Path(scratch, "average"))
            return load(Path(scratch, "average"))

    def ties(self, names: Sequence[str]) -> Any:
        """Return TIES as it answers these skills best."""
        tasks = [self.skills.samples(self.skills.valid[name]) for name in names]
        setting = self.search.best(tasks, DENSITIES, wrong_share)
        print(f"For {len(names)} skills, TIES of {len(self.members)} is tuned to {setting}.")
        return self.search.model(*setting, torch.float32)

    def marks(
        self, name: str, names: Sequence[str], test: dict[str, list[Any]], split: str
    ) -> Marks:
        """Return the marks of the model `name` on some skills. It is built only if need be."""
        skills = self.skills
        if name == "experts":
            return {s: skills.kept_peft_marks(s, split)[: len(test[s])] for s in names}
        self.work.mkdir(parents=True, exist_ok=True)
        static = {"average": self.average, "ties": partial(self.ties, names)}
        model = cache(static.get(name, lambda: load(self.routed(name))))

        def measured(rows: list[Any]) -> list[bool]:
            if name in static:
                return skills.exact(model(), rows)
            # A tuned merge has the weights of `auto`, so equal routes have equal marks.
            weights = self.work / ("auto" if name == "tuned" else name)
            return skills.kept_route_marks(weights, model(), rows, skills.routes(model(), rows))

        title = f"{len(self.members)} experts, {name}"
        return {
            s: kept(self.marks_file(name, s, test, split), partial(measured, test[s]))
            for s in tqdm(names, title)
        }

    def marks_file(self, name: str, skill: str, test: dict[str, list[Any]], split: str) -> Path:
        return self.work / "marks" / f"{name}.{skill}.{split}.{len(test[skill])}.json"


def load(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(best_device())


def scores(marks: Marks) -> list[Score]:
    return [
        Score(rows={str(n): (100.0 * mark, 1) for n, mark in enumerate(found)}, is_share=True)
        for found in marks.values()
    ]


def figure(panels: dict[str, dict[int, dict[str, list[Score]]]]) -> Figure:
    """Draw a panel for each title, from scores by the number of experts and by model."""
    drawn = Figure(figsize=(5 * len(panels), 3.8), layout="constrained")
    for place, (title, by_count) in enumerate(panels.items(), 1):
        axes = drawn.add_subplot(
            1, len(panels), place, xlabel="experts", ylim=(0, 100), title=title
        )
        for name in next(iter(by_count.values())):
            counts = [count for count, by_model in by_count.items() if name in by_model]
            found = [mean(by_count[count][name]) for count in counts]
            look = {"color": f"C{MODELS.index(name)}", "label": LABELS.get(name, name)}
            style = "--" if name == "experts" else "o-"
            axes.plot(counts, [each.value for each in found], style, **look)
            ends = ([each.low for each in found], [each.high for each in found])
            axes.fill_between(counts, *ends, color=look["color"], alpha=0.12, linewidth=0)
        axes.set_xscale("log")
        axes.set_xticks(list(by_count), list(map(str, by_count)))
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    drawn.axes[0].set_ylabel("exact answers, mean over skills (%)")
    drawn.legend(*drawn.axes[0].get_legend_handles_labels(), loc="outside right", frameon=False)
    return drawn


def table(by_count: dict[int, dict[str, list[Score]]]) -> str:
    rows = []
    for count, by_model in by_count.items():
        for name, found in by_model.items():
            row = {"experts": count, "model": name, "exact": f"{mean(found):.1f}"}
            if "tuned" in by_model and name != "tuned":
                row["tuned less this"] = f"{difference(by_model['tuned'], found):+.1f}"
            rows.append(row)
    return tabulate(rows, "keys", "github", disable_numparse=True)


def compare_counts(skills: Any, test: dict[str, list[Any]], arguments: Any) -> None:
    """Score the `models` at each of the `counts`, print the tables, and save the plot."""
    test = {name: rows[: arguments.rows] for name, rows in test.items()}
    own: dict[int, dict[str, list[Score]]] = {}
    new: dict[int, dict[str, list[Score]]] = {}
    for count in sorted(arguments.counts):
        pool = Pool(skills, count, arguments.work)
        for panel, names in ((own, pool.members), (new, pool.held_out)):
            for name in arguments.models if names else ():
                last = pool.marks_file(name, names[-1], test, arguments.split)
                if name == "experts" or last.exists() or not arguments.finished:
                    marks = pool.marks(name, names, test, arguments.split)
                    panel.setdefault(count, {})[name] = scores(marks)
        pool.search.delete_merges()
    panels = {"The experts' own skills": own, "Four skills that no expert has": new}
    panels = {title: by_count for title, by_count in panels.items() if by_count}
    for title, by_count in panels.items():
        print(f"{title}, with 95% intervals:\n\n{table(by_count)}\n")
    held_out = ", ".join(skills.order[-HELD_OUT:])
    print(f"Held out: {held_out}. For those, `experts` are their own adapters.")
    figure(panels).savefig(plot := arguments.work / "skills.png", dpi=120)
    print(f"The plot is {plot}.")
