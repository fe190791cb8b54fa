"""Score a 1.7B pool and its merges on GSM8K and ARC-Easy, through lm-evaluation-harness.

python benchmarks/task_scores.py DATA EXPERTS WORK [MODEL ...]

EXPERTS holds the adapters of train_adapters.py. Merges and each row's result are kept in WORK, so a
run continues where it stopped, and a later one can add rows, models or --tasks.

`tuned` is `auto` after `mediator tune`. Its two controls, such as `math-rescaled` and
`math-trained`, are an expert at its best scale, and after more training on the same rows.
A MODEL such as `math:math` is scored on that one task.
"""

import argparse
import json
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lm_eval
import numpy as np
import openai
import torch
from kept_results import kept
from lm_eval.api.model import LM
from peft import PeftModel
from peft.helpers import rescale_adapter_scale
from pools import ADAPTERS, LARGE_BASE
from serving import MEDIATOR, first_model, merge_without_deltas, server
from shared_starts import response_fits
from tabulate import tabulate
from train_adapters import TOKENS_PER_STEP, quick_dtype, train, unseen_rows
from transformers import AutoModelForCausalLM, AutoTokenizer
from tuned_ties import TiesSearch, mean_loss
from tuning_cost import tuning_cost

from mediator_hf import evaluate, inspect, merge
from mediator_hf.devices import quick_float32
from mediator_hf.evaluation.harness import MediatorLM
from mediator_hf.evaluation.results import Evaluation
from mediator_hf.heap import allow_tuning
from mediator_hf.prompts import Example, Sample, encode
from mediator_hf.repository.storage.staging import staged
from mediator_hf.scoring.scores import Score, difference

ROUTED = ("paper", "bitdelta", "auto", "tuned")
MERGES = ("average", "ties", "ties-denser", *ROUTED)
CONTROLS = tuple(f"{name}-{control}" for name in ADAPTERS for control in ("rescaled", "trained"))
MODELS = ("base", *ADAPTERS, "chat", *MERGES, *CONTROLS)
CHAT_TOKENS = 96
DENSITIES, EXPERT_SCALES = (0.05, 0.1, 0.3, 1.0), (0.6, 1.0, 1.4)
# A search on train rows chose this setting, which is scored beside that of the valid rows.
DENSER_TIES = {"density": 0.1, "scale": 1.6}
# TIES and the rescaled experts choose on this many tokens of a task. `tune` learns from fewer.
LOSS_TOKENS = 5000
CLIENTS = 48
# Results are saved after this many rows.
ROWS_AT_ONCE = 250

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


class Stock(MediatorLM):
    """A harness model with no router, which can score many questions' choices in one pass."""

    def _loglikelihood_tokens(self, requests: list[Any], *_: Any, **__: Any) -> list[Any]:
        fits = response_fits(self.model, [Sample(*request[1:]) for request in requests])
        return [(-fit.nats, fit.is_exact) for fit in fits]


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.base, self.work = arguments, arguments.base, arguments.work
        self.experts = {name: str(arguments.experts / name) for name in ADAPTERS}
        self.experts["chat"] = f"{self.base}-Instruct"
        self.prompts = {name: arguments.data / f"{name}.train.jsonl" for name in self.experts}
        # `tune`, TIES and both controls get these same rows, which no expert was trained on.
        self.valid = {
            name: unseen_rows(arguments.data, name, getattr(arguments, f"{name}_valid_rows"))
            for name in ADAPTERS
        }
        self.tokenizer = AutoTokenizer.from_pretrained(self.base)

    def merged(self, name: str, **options: Any) -> str:
        if not (out := self.work / name).exists():
            merge(base=self.base, experts=self.experts, out=out, **options)
        return str(out)

    def model(self, name: str) -> str:
        """Return the location of a model, after building it if need be."""
        if (out := self.work / name).exists():
            return str(out)
        expert, _, control = name.partition("-")
        if control == "trained":
            return self.with_adapter(out, self.trained_further(expert))
        if expert in ADAPTERS:
            return self.with_adapter(out, self.experts[expert], self.scale(name))
        if name == "tuned":
            files = {task: self.work / f"{task}.valid.jsonl" for task in ADAPTERS}
            for task, file in files.items():
                file.write_text("".join(json.dumps(row) + "\n" for row in self.valid[task]))
            print(
                tuning_cost(self.model("auto"), files, out, self.arguments.device),
                inspect(out),
                sep="\n",
            )
            return str(out)
        if name == "ties":
            return self.merged(name, recipe=name, **self.ties_options())
        if name == "ties-denser":
            return self.merged(name, recipe="ties", **DENSER_TIES)
        if name in ROUTED:
            # `paper` reads each prompt with nine layers, and these few already fit its router.
            sizes = {"max_prompts": 200} if name == "paper" else {}
            return self.merged(name, recipe=name, prompts=self.prompts, **sizes)
        if name == "average":
            return self.merged(name, recipe=name)
        return self.experts.get(name, self.base)

    def samples(self, task: str) -> list[Sample]:
        examples = (Example(row["prompt"], row["response"]) for row in self.valid[task])
        end = self.tokenizer.eos_token_id
        return [encode(example, self.tokenizer, end_token=end) for example in examples]

    def loss_samples(self, task: str) -> list[Sample]:
        samples = self.samples(task)
        totals = accumulate(len(sample.prompt) + len(sample.response) for sample in samples)
        return samples[: 1 + sum(total < LOSS_TOKENS for total in totals)]

    def ties_options(self) -> dict[str, float]:
        pool, dtype = (
            {"base": self.base, "experts": self.experts},
            getattr(torch, self.arguments.dtype),
        )
        search = TiesSearch(self.work, pool, self.arguments.device, dtype)
        density, scale = search.best([self.loss_samples(task) for task in ADAPTERS], DENSITIES)
        search.delete_merges()
        print(f"TIES is tuned to density {density} and scale {scale}.")
        return {"density": density, "scale": scale}

    def adapted(self, adapter: str, dtype: Any = torch.float32) -> Any:
        base = AutoModelForCausalLM.from_pretrained(self.base, dtype=dtype)
        return PeftModel.from_pretrained(base, adapter)

    def with_adapter(self, out: Path, adapter: str, scale: float = 1.0) -> str:
        with staged(out) as folder:
            model = self.adapted(adapter)
            with rescale_adapter_scale(model, scale):
                merged = model.merge_and_unload()
            merged.bfloat16().save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)
        return str(out)

    def scale(self, name: str) -> float:
        """Return 1, or for a rescaled expert the scale with the lowest loss on its valid rows.

        It is the vertex of a parabola through three scales, within their range.
        """
        expert, _, control = name.partition("-")
        if control != "rescaled":
            return 1.0
        dtype, device = self.arguments.dtype, self.arguments.device
        model = cache(lambda: self.adapted(self.experts[expert], dtype).to(device))

        def loss(scale: float) -> float:
            with rescale_adapter_scale(model(), scale):
                return mean_loss(model().get_base_model(), [self.loss_samples(expert)])

        losses = [kept(self.work / f"{name}-{s}.json", partial(loss, s)) for s in EXPERT_SCALES]
        tried = np.linspace(EXPERT_SCALES[0], EXPERT_SCALES[-1], 81)
        best = float(tried[np.polyval(np.polyfit(EXPERT_SCALES, losses, 2), tried).argmin()])
        print(f"{expert} is rescaled by {best:.2f}.")
        return best

    def trained_further(self, expert: str) -> str:
        """Return the folder of the expert's adapter after one more epoch, on its valid rows."""
        if not (out := self.work / f"{expert}-trained-adapter").exists():
            tokens = sum(len(s.prompt) + len(s.response) for s in self.samples(expert))
            pairs = [(row["prompt"], row["response"]) for row in self.valid[expert]]
            train(self.base, pairs, out, -(-tokens // TOKENS_PER_STEP), self.experts[expert])
        return str(out)

    @contextmanager
    def language_model(self, name: str, task: str) -> Iterator[LM]:
        location, dtype = self.model(name), self.arguments.dtype
        if TASKS[task]["output_type"] != "generate_until":
            kind = MediatorLM if name in ROUTED else Stock
            yield kind(location, dtype=dtype, device=self.arguments.device)
            return
        with TemporaryDirectory(dir=self.work) as scratch:
            if name not in ROUTED:
                location = str(merge_without_deltas(location, Path(scratch, name)))
            with server([*MEDIATOR, "serve", location, "--dtype", dtype]) as client:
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
                dtype=self.arguments.dtype,
            )
            return evaluation.model_dump(mode="json")

        found = Evaluation.model_validate(kept(self.work / f"{name}-fidelity-{rows}.json", measure))
        return found.scores("fidelity")["chat"]

    def row(self, name: str, everyone: dict[str, dict[str, Score]]) -> dict[str, str]:
        row = {
            "model": name,
            "size": f"{inspect(self.model(name)).size:.2f}" if name in ROUTED else "1.00",
        }
        for task, score in everyone[name].items():
            column = TASKS[task]["task"] if task in TASKS else "chat fidelity"
            row[column] = f"{score.interval:.1f}"
            for rival in ("base", task, "ties", "ties-denser", "auto", "tuned"):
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
    parser.add_argument("--math-rows", type=int, default=500)
    parser.add_argument("--qa-rows", type=int, default=400)
    parser.add_argument("--chat-rows", type=int, default=50)
    parser.add_argument("--math-valid-rows", type=int, default=400, help="for tuning")
    parser.add_argument("--qa-valid-rows", type=int, default=100, help="for tuning")
    parser.add_argument("--dtype", default=str(quick_dtype()).removeprefix("torch."))
    parser.add_argument(
        "--tasks",
        nargs="*",
        choices=(*TASKS, "chat"),
        default=(*TASKS, "chat"),
        help="what to score; with none, the models are only built",
    )
    arguments = parser.parse_args()
    wanted = [model.partition(":")[::2] for model in arguments.models]
    if unknown := {name for name, _ in wanted} - set(MODELS):
        parser.error(f"there is no model {min(unknown)}")
    arguments.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(arguments)
    scores: dict[str, dict[str, Score]] = {}
    for name, only in wanted:
        if not arguments.tasks:
            bench.model(name)
        # A control is only for its own expert's task.
        only = name.partition("-")[0] if name in CONTROLS else only
        tasks = [task for task in arguments.tasks if only in ("", task)]
        scores[name] = {task: bench.score(name, task) for task in TASKS if task in tasks}
        if name in MERGES and "chat" in tasks:
            scores[name]["chat"] = bench.chat_fidelity(name)
    print(
        tabulate(
            [bench.row(name, scores) for name in scores], "keys", "github", disable_numparse=True
        )
    )


if __name__ == "__main__":
    allow_tuning()
    with quick_float32():
        main()
