"""Score a 1.7B pool and its merges on GSM8K and ARC-Easy, through lm-evaluation-harness.

python benchmarks/task_scores.py DATA EXPERTS WORK [MODEL ...]

EXPERTS holds the adapters of train_adapters.py. Merges and each row's result are kept in WORK, so a
run continues where it stopped, and a later one can add rows.
"""

import argparse
import json
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import lm_eval
import openai
import torch
from lm_eval.api.model import LM
from peft import PeftModel
from pools import ADAPTERS, LARGE_BASE
from serving import MEDIATOR, first_model, merge_without_deltas, server
from tabulate import tabulate
from transformers import AutoModelForCausalLM, AutoTokenizer

from mediator_hf import evaluate, inspect, merge
from mediator_hf.evaluation.harness import MediatorLM
from mediator_hf.evaluation.likelihood import log_likelihood, predictions
from mediator_hf.evaluation.results import Evaluation
from mediator_hf.evaluation.scores import Score, difference
from mediator_hf.prompts import encode, read_examples
from mediator_hf.repository.storage.staging import staged

ROUTED = ("paper", "bitdelta", "auto")
MERGES = ("average", "ties", *ROUTED)
MODELS = ("base", *ADAPTERS, "chat", *MERGES)
CHAT_TOKENS = 96
DENSITIES, SCALES = (0.05, 0.1, 0.2, 0.5, 1.0), (0.3, 0.5, 0.7, 1.0, 1.3, 1.6, 2.0)
TUNING_ROWS, TUNING_TOKENS = {"math": 8, "qa": 24, "chat": 8}, 64
CLIENTS = 48
# Results are saved after this many rows.
ROWS_AT_ONCE = 200

# By data file: the harness's settings for the task, with no examples in the prompt.
TASKS: dict[str, dict[str, Any]] = {
    "math": {
        "task": "GSM8K",
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["Question:"], "do_sample": False, "max_gen_toks": 256},
        # The last number counts, so that no model is marked down for the form of its answer.
        "filter_list": [
            {
                "name": "last-number",
                "filter": [
                    {
                        "function": "regex",
                        "group_select": -1,
                        "regex_pattern": r"(-?[0-9][0-9.,]*)",
                    },
                    {"function": "take_first"},
                ],
            }
        ],
        "metric_list": [
            {"metric": "exact_match", "regexes_to_ignore": [",", r"\.0*$", r"\.00\.$"]}
        ],
    },
    "qa": {
        "task": "ARC-Easy",
        "output_type": "multiple_choice",
        "doc_to_choice": lambda row: [choice.strip() for choice in row["choices"]],
        "doc_to_target": lambda row: row["choices"].index(row["response"]),
        "metric_list": [{"metric": "acc_norm"}],
    },
}


class Served(LM):
    """A harness model that generates on our server, where finished answers leave the batch."""

    def __init__(self, client: openai.OpenAI) -> None:
        super().__init__()
        self.client = client.with_options(timeout=None)
        self.model = first_model(client)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        def complete(request: Any) -> str:
            prompt, settings = request.args
            limits = {"stop": settings["until"], "max_tokens": settings["max_gen_toks"]}
            reply = self.client.completions.create(
                model=self.model, prompt=prompt, temperature=0, **limits
            )
            return reply.choices[0].text

        with ThreadPoolExecutor(CLIENTS) as clients:
            return list(clients.map(complete, requests))

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        raise NotImplementedError("the server gives no likelihoods")

    loglikelihood_rolling = loglikelihood


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.base, self.work = arguments, arguments.base, arguments.work
        self.experts = {name: str(arguments.experts / name) for name in ADAPTERS}
        self.experts["chat"] = f"{self.base}-Instruct"
        self.prompts = {name: arguments.data / f"{name}.train.jsonl" for name in self.experts}

    def merged(self, name: str, **options: Any) -> str:
        if not (out := self.work / name).exists():
            merge(base=self.base, experts=self.experts, out=out, **options)
        return str(out)

    def model(self, name: str) -> str:
        if name in ADAPTERS:
            return self.with_adapter(name)
        if name == "ties":
            return self.merged(name, recipe=name, **self.tuned_ties())
        if name in ROUTED:
            # `paper` reads each prompt with nine layers, and these few already fit its router.
            return self.merged(
                name,
                recipe=name,
                prompts=self.prompts,
                **({"max_prompts": 200} if name == "paper" else {}),
            )
        return (
            self.merged(name, recipe=name)
            if name == "average"
            else self.experts.get(name, self.base)
        )

    def with_adapter(self, name: str) -> str:
        if not (out := self.work / name).exists():
            base = AutoModelForCausalLM.from_pretrained(self.base, dtype=torch.float32)
            with staged(out) as folder:
                model = PeftModel.from_pretrained(base, self.experts[name]).merge_and_unload()
                model.bfloat16().save_pretrained(folder)
                AutoTokenizer.from_pretrained(self.base).save_pretrained(folder)
        return str(out)

    def cached(self, name: str, work: Callable[[], Any]) -> Any:
        if not (path := self.work / f"{name}.json").exists():
            path.write_text(json.dumps(work()))
        return json.loads(path.read_text())

    def tuned_ties(self) -> dict[str, float]:
        """Return the density and scale with the lowest response loss on training rows."""
        _, density, scale = min(
            (loss, density, scale)
            for density in DENSITIES
            for scale, loss in self.cached(f"ties-{density}", partial(self.ties_losses, density))
        )
        return {"density": density, "scale": scale}

    @torch.no_grad()
    def ties_losses(self, density: float) -> list[tuple[float, float]]:
        """Return each scale with its loss, until that rises."""
        load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.bfloat16)
        tokenizer, base = AutoTokenizer.from_pretrained(self.experts["chat"]), load(self.base)
        examples = (read_examples(self.prompts[task], limit=n) for task, n in TUNING_ROWS.items())
        tasks = [[encode(example, tokenizer) for example in task] for task in examples]
        model, losses = load(self.base), []

        def loss(samples: list[Any]) -> float:
            pairs = [(sample.prompt, sample.response[:TUNING_TOKENS]) for sample in samples]
            total = sum(log_likelihood(predictions(model, p, [r[:-1]])[0], r) for p, r in pairs)
            return -total / sum(len(response) for _, response in pairs)

        whole = load(self.merged(f"ties-{density}", recipe="ties", density=density))
        triples = list(zip(model.parameters(), base.parameters(), whole.parameters(), strict=True))
        for scale in SCALES:
            for parameter, start, end in triples:
                parameter.data = start.lerp(end, scale)
            losses.append((scale, fmean(map(loss, tasks))))
            if len(losses) > 1 and losses[-1][1] > losses[-2][1]:
                break
        return losses

    @contextmanager
    def language_model(self, name: str, task: str) -> Iterator[LM]:
        location = self.model(name)
        if TASKS[task]["output_type"] != "generate_until":
            yield MediatorLM(location, dtype="bfloat16", device=self.arguments.device)
            return
        with TemporaryDirectory(dir=self.work) as scratch:
            if name not in ROUTED:
                location = str(merge_without_deltas(location, Path(scratch, name)))
            with server([*MEDIATOR, "serve", location, "--dtype", "bfloat16"]) as client:
                yield Served(client)

    def score(self, name: str, task: str) -> Score:
        """Score the first rows of one seeded order, so that more rows extend the sample."""
        file, path = self.arguments.data / f"{task}.test.jsonl", self.work / f"{name}.{task}.json"
        count = len(file.read_bytes().splitlines())
        wanted = random.Random(0).sample(range(count), count)[
            : getattr(self.arguments, f"{task}_rows")
        ]
        results = json.loads(path.read_text()) if path.exists() else {}
        if missing := [row for row in wanted if str(row) not in results]:
            with self.language_model(name, task) as model:
                for start in range(0, len(missing), ROWS_AT_ONCE):
                    results |= harness(model, task, file, missing[start : start + ROWS_AT_ONCE])
                    path.write_text(json.dumps(results))
        rows = {str(row): (100 * results[str(row)]["right"], 1) for row in wanted}
        return Score(rows=rows, is_share=True)

    def chat_fidelity(self, name: str) -> Score:
        """Measure what is left of the Instruct model, since the tasks only use the adapters."""
        rows = self.arguments.chat_rows

        def measure() -> dict[str, Any]:
            evaluation = evaluate(
                self.model(name),
                tasks={"chat": str(self.arguments.data / "chat.test.jsonl")},
                experts={"chat": self.experts["chat"]},
                base=self.base,
                metrics=["fidelity"],
                limit=rows,
                response_tokens=CHAT_TOKENS,
                cache=str(self.work / "references"),
                device=self.arguments.device,
                dtype="bfloat16",
            )
            return evaluation.model_dump(mode="json")

        found = Evaluation.model_validate(self.cached(f"{name}-fidelity-{rows}", measure))
        return found.scores("fidelity")["chat"]

    def row(self, name: str, everyone: dict[str, dict[str, Score]]) -> dict[str, str]:
        row = {
            "model": name,
            "size": f"{inspect(self.model(name)).size:.2f}" if name in ROUTED else "1.00",
        }
        for task, score in everyone[name].items():
            column = TASKS[task]["task"] if task in TASKS else "chat fidelity"
            row[column] = f"{score.interval:.1f}"
            for rival in ("base", task, "auto"):
                if task in everyone.get(rival, ()):
                    gap = difference([score], [everyone[rival][task]])
                    row[f"{task}, less {rival}"] = "" if rival == name else f"{gap:+.1f}"
        return row


def harness(model: LM, task: str, file: Path, rows: list[int]) -> dict[str, Any]:
    """Return, by row of the file, whether the harness marks it right and what the model gave."""
    config = TASKS[task] | {"doc_to_text": "prompt", "test_split": "test", "dataset_path": "json"}
    config["dataset_kwargs"] = {"data_files": {"test": str(file)}}
    name, [metric] = config["task"], config["metric_list"]
    found = lm_eval.simple_evaluate(
        model, tasks=[config], samples={name: sorted(rows)}, bootstrap_iters=0
    )
    return {
        str(sample["doc_id"]): {"right": float(sample[metric["metric"]]), "given": sample["resps"]}
        for sample in found["samples"][name]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "experts", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("models", nargs="*", default=MODELS, help=", ".join(MODELS))
    parser.add_argument("--base", default=LARGE_BASE)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--math-rows", type=int, default=160)
    parser.add_argument("--qa-rows", type=int, default=400)
    parser.add_argument("--chat-rows", type=int, default=50)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(arguments)
    scores = {name: {task: bench.score(name, task) for task in TASKS} for name in arguments.models}
    for name in scores.keys() & MERGES:
        scores[name]["chat"] = bench.chat_fidelity(name)
    print(
        tabulate(
            [bench.row(name, scores) for name in scores], "keys", "github", disable_numparse=True
        )
    )


if __name__ == "__main__":
    main()
