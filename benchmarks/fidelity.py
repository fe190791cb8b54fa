"""Fidelity against size, the ablation, and the router.

python benchmarks/fidelity.py DATA EXPERTS WORK PART [PART ...]

Merges and scores are kept in WORK, so a run continues where it stopped. Empty it when the code or
the experts change.
"""

import argparse
import json
import random
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from pools import BASE, LIGHT, POOLS, pool_options, sources
from tabulate import tabulate
from transformers import AutoTokenizer
from variants import Caching, EvenSplit, NoCorrection, NoGrid, merge_variant

from mediator_hf import MediatorForCausalLM, evaluate, merge
from mediator_hf.evaluation.result_cache import write_json
from mediator_hf.evaluation.results import Evaluation
from mediator_hf.evaluation.scores import Score, difference, mean
from mediator_hf.prompts import read_rows

Rows = dict[str, int]

# Short rows are cheap, and a router that misses one prompt in a hundred needs many to show it.
ROWS = {"math": 40, "code": 40, "qa": 300, "chat": 115}
FEW_ROWS = {"math": 6, "code": 6, "qa": 40, "chat": 8}
ABLATION_ROWS = {"math": 20, "code": 20, "qa": 100, "chat": 115}
RESPONSE_TOKENS = 96
BUDGETS = {"light": (0.05, 0.015), "mixed": (0.15, 0.06)}
LARGER = "HuggingFaceTB/SmolLM2-360M"
ROUTER_ROWS = 400
# A first sieve for technical prompts in chat.test.
TECHNICAL = re.compile(
    r"code|python|function|program|\d|equation|scien|algorithm|sql|java|math", re.I
)
# The rows on science, medicine, computing or mathematics that it lets through. Model-labelled,
# without seeing where any one of them was routed.
ALSO_TECHNICAL = {6, 10, 17, 25, 34, 36, 37, 43, 47, 65, 69, 73, 88, 95, 105}
FOREIGN = [
    "Combien coûte un billet de train pour Marseille ?",
    "Pourquoi mon chat dort-il toute la journée ?",
    "Welche Bücher sollte man einmal im Leben gelesen haben?",
    "Kannst du mir beim Umzug helfen?",
    "¿Qué me recomiendas para cenar con mis suegros?",
    "Necesito ideas para decorar mi balcón.",
    "Quanto dura il viaggio da Roma a Napoli?",
    "Onde fica a melhor praia do Algarve?",
    "Waarom is het in de winter zo vroeg donker?",
    "Czy możesz opowiedzieć mi dowcip?",
    "Hur bakar man kanelbullar?",
    "Yarın hava nasıl olacak?",  # noqa: RUF001
    "Как выбрать хороший чемодан?",
    "我想学做饺子。",
    "京都で紅葉がきれいな場所はどこですか。",
    "생일 선물로 뭐가 좋을까요?",
    "أين يمكنني شراء تذاكر المباراة؟",
    "दिल्ली में घूमने की सबसे अच्छी जगह कौन सी है?",
    "Di mana saya bisa menyewa sepeda?",
    "Mikor nyit a múzeum vasárnap?",
]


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

    def scores(
        self, folder: Path, pool: str, forced: Rows | None, base: str = BASE, experts: Any = None
    ) -> dict[str, Score]:
        """Forced to the right expert on that many rows, or else with the router."""
        kind = f"forced-{sum(forced.values())}" if forced else "routed"
        path = folder.with_name(f"{folder.name}.{kind}.json")
        if not path.exists():
            names = POOLS[pool]
            evaluation = evaluate(
                folder,
                tasks={name: str(self.data / f"{name}.test.jsonl") for name in names},
                experts=experts or sources(pool, self.experts),
                base=base,
                limit={name: (forced or ROWS)[name] for name in names},
                metrics=["fidelity"],
                response_tokens=RESPONSE_TOKENS,
                cache=str(self.work / "references"),
                route={name: name for name in names} if forced else None,
            )
            write_json(path, evaluation)
        return Evaluation.model_validate_json(path.read_bytes()).scores("fidelity")

    def scored(
        self, folder: Path, pool: str, forced: Rows | None, base: str = BASE, experts: Any = None
    ) -> dict[str, Any]:
        scores = self.scores(folder, pool, forced, base, experts)
        overall = mean(list(scores.values()))
        one_model = Path(hf_hub_download(base, "model.safetensors")).stat().st_size
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors*")) / one_model
        row = {"model": folder.name, "size": round(size, 3), "mean": round(overall.value, 1)}
        row["95% interval"] = f"{overall.low:.1f} to {overall.high:.1f}"
        return row | {name: round(score.value, 1) for name, score in scores.items()}

    def against_first(
        self, folders: list[Path], pool: str, rows: Rows = FEW_ROWS
    ) -> list[dict[str, Any]]:
        first, *_ = every = [list(self.scores(f, pool, rows).values()) for f in folders]
        return [
            self.scored(folder, pool, rows) | {"change": f"{difference(own, first):+.1f}"}
            for folder, own in zip(folders, every, strict=True)
        ]

    def light(self) -> list[dict[str, Any]]:
        return [self.scored(self.headline("light"), "light", forced=None)]

    def mixed(self) -> list[dict[str, Any]]:
        return [self.scored(self.headline("mixed"), "mixed", forced=None)]

    def paper(self) -> list[dict[str, Any]]:
        folder = self.merged("paper", "light", recipe="paper", max_prompts=300)
        layers = json.loads((folder / "report.json").read_text())["layers"]
        routed = [index for index, layer in enumerate(layers) if layer["bytes"]]
        return [self.scored(folder, "light", forced=None) | {"routed layers": routed}]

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
            for recipe, own in folders.items():
                points = [self.scored(folder, pool, forced=FEW_ROWS) for folder in own]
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
        """Each part of auto left out in turn, in the mixed pool at the default budget."""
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

    def larger(self) -> list[dict[str, Any]]:
        """SmolLM2-360M. Around the base, since a lone expert would become the centre itself."""
        base, expert = LARGER, {"chat": f"{LARGER}-Instruct"}
        options = {"base": base, "experts": expert, "centre": "base", "calibration_tokens": 1024}
        folder = self.merged("360M", "chat", max_prompts=100, **options)
        return [self.scored(folder, "chat", forced=FEW_ROWS, base=base, experts=expert)]

    def router(self) -> list[dict[str, Any]]:
        folder = self.headline("light")
        model = MediatorForCausalLM.from_pretrained(folder, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(folder)

        def rows(name: str) -> list[Any]:
            every = list(read_rows(self.data / f"{name}.test.jsonl"))
            return random.Random(0).sample(every, min(ROUTER_ROWS, len(every)))

        sets = {
            name: [r["prompt"] for r in rows(name)] for name in (*LIGHT, "gsmplus", "humaneval")
        }
        chats = (row["messages"][0]["content"] for row in read_rows(self.data / "chat.test.jsonl"))
        sieved = {row: text for row, text in enumerate(chats) if not TECHNICAL.search(text)}
        off_topic = {
            "non-technical chat": [sieved[row] for row in sieved if row not in ALSO_TECHNICAL],
            "chat past the sieve alone": list(sieved.values()),
        }
        for name, texts in (off_topic | {"other languages": FOREIGN}).items():
            sets[name] = texts
            sets[f"{name}, wrapped"] = [f"Question: {text}\nAnswer:" for text in texts]
        table = []
        for name, texts in sets.items():
            routes = [model.route(tokenizer.encode(text, return_tensors="pt")) for text in texts]
            counts = Counter(route.leaders[0] for route in routes)
            table.append(
                {"prompts": name, "count": len(texts)} | {n: counts[n] for n in routes[0].names}
            )
        return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "experts", "work"):
        parser.add_argument(name, type=Path)
    parts = ["light", "mixed", "paper", "router", "sweep", "ablation", "centres", "larger"]
    parser.add_argument("parts", nargs="+", choices=parts)
    arguments = parser.parse_args()
    bench = Bench(arguments.data, arguments.experts, arguments.work)
    for part in arguments.parts:
        print(f"\n{part}\n\n{tabulate(getattr(bench, part)(), 'keys', 'github')}", flush=True)


if __name__ == "__main__":
    main()
