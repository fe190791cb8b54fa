"""Measure the mixed pool on vLLM: python benchmarks/vllm_deltas.py DATA EXPERTS WORK PART...

`fidelity` scores the same rows under transformers and under vLLM. `memory` counts the tensors that
the server holds beyond those of stock vLLM, once every expert is loaded. `speed` compares a batch
of four routes with stock vLLM on the centre. Run this in the environment that `make test-engines`
installs. WORK is as in fidelity.py.
"""

import asyncio
import gc
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from fidelity import RESPONSE_TOKENS, ROWS, Bench, run_parts
from pools import BASE, POOLS, sources
from serving import ENVIRONMENT, read_prompts
from torch import Tensor

from mediator_hf import evaluate, export
from mediator_hf.evaluation.results import Evaluation
from mediator_hf.exporting.vllm_manifest import VllmManifest, vllm_options
from mediator_hf.repository.storage.shards import weight_bytes
from mediator_hf.runtime.routes import Route
from mediator_hf.scoring.likelihood import LOWEST_LOG_PROBABILITY
from mediator_hf.scoring.scores import difference, mean
from mediator_hf.serving.api.requests import CompletionBody
from mediator_hf.serving.engines.vllm.expert_store import ExpertStore
from mediator_hf.serving.export_preparation import ExportPreparer

EXPERTS = POOLS["mixed"]
CONTEXT, CACHE_BYTES, NEW_TOKENS, ROUNDS = 2048, 2**27, 64, 5
VARIANTS: dict[str, dict[str, bool]] = {
    "four routes": {"is_routed": True},
    "stock": {"is_routed": False},
    "stock, eager": {"is_routed": False, "enforce_eager": True},
}


class InProcess:
    """vLLM in this process, on an export. Unless it `is_routed`, it has none of our code."""

    def __init__(self, folder: Path, is_routed: bool = True, **options: Any) -> None:
        os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
        # It would outrank the option for the size of the cache.
        del os.environ["VLLM_CPU_KVCACHE_SPACE"]
        from vllm import LLM

        usual: dict[str, Any] = {"max_model_len": CONTEXT, "max_num_batched_tokens": CONTEXT}
        usual.update(max_num_seqs=8, kv_cache_memory_bytes=CACHE_BYTES, enable_prefix_caching=False)
        if is_routed:
            usual |= {name.replace("-", "_"): value for name, value in vllm_options().items()}
        self.llm = LLM(str(folder), **usual | options)
        manifest = VllmManifest.read(folder, "vllm")
        self.store = ExpertStore(folder, manifest, manifest.capacity)

    def run(
        self, prompts: list[list[int]], routes: list[Mapping[str, float]], **params: Any
    ) -> Any:
        from vllm import SamplingParams

        from mediator_hf.serving.engines.vllm.engine import lora_request

        tickets = [asyncio.run(self.store.ticket(route)) for route in routes]
        return self.llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **params),
            lora_request=[ticket and lora_request(ticket.text(), 0, 1) for ticket in tickets],
            use_tqdm=False,
        )

    def predictions(
        self, model: Any, prompt: list[int], continuations: list[list[int]], route: Route
    ) -> list[Tensor]:
        """Do what `scoring.likelihood.predictions` does, for one continuation."""
        [continuation], calls = continuations, []
        [hook] = self.llm.apply_model(
            lambda inner: inner.logits_processor.register_forward_hook(
                lambda _, inputs, logits: calls.append(logits.clone())
            )
        )
        weights = dict(zip(route.names, route.weights[0].tolist(), strict=True))
        used = {name: weight for name, weight in weights.items() if weight}
        self.run([prompt + continuation], [used], max_tokens=1, prompt_logprobs=0)
        hook.remove()
        # vLLM scores the position that it samples from, and then those before it.
        last, earlier = calls
        logits = torch.cat([earlier, last])[len(prompt) - 1 :].float()
        return [logits.log_softmax(-1).clamp_(min=LOWEST_LOG_PROBABILITY)]


def apart(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a function in a new process, since vLLM keeps its state in globals."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def fidelity_on_vllm(merge: Path, folder: Path, **options: Any) -> Evaluation:
    """Score a merge in float32, with vLLM making the predictions along each prompt's route."""
    engine = InProcess(folder, dtype="float32", enforce_eager=True)
    with mock.patch("mediator_hf.evaluation.evaluator.predictions", engine.predictions):
        return evaluate(merge, **options)


def tensor_bytes() -> int:
    """Return the bytes of all the tensors that this process holds."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if issubclass(type(each), Tensor))
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cpu)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def worker_bytes(folder: Path, is_routed: bool) -> int:
    """Return the bytes of a worker's tensors, after a step on every expert if it `is_routed`."""
    engine = InProcess(folder, is_routed, enforce_eager=True)
    routes = [{name: 1.0} if is_routed else {} for name in engine.store.manifest.experts]
    engine.run([[1, 2]] * len(routes), routes, max_tokens=1)
    return tensor_bytes()


def router_bytes(folder: Path, prompts: list[str]) -> int:
    """Return the bytes of the tensors that the API server holds once it has routed some prompts."""
    before, preparer = tensor_bytes(), ExportPreparer(["merged"], folder, "vLLM", CONTEXT)
    for prompt in prompts:
        asyncio.run(preparer.prepare(CompletionBody(prompt=prompt)))
    return tensor_bytes() - before


def rates(folder: Path, prompts: list[str]) -> dict[str, list[float]]:
    """Return the tokens a second of each variant in each round, prompts included.

    The variants take turns. On a CPU the seconds are those of one thread's CPU time, which other
    work on the machine changes far less than it does the clock's.
    """
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    engines = {name: InProcess(folder, **options) for name, options in VARIANTS.items()}
    clock = time.perf_counter if torch.cuda.is_available() else time.process_time
    found: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(1 + ROUNDS):
        for name, engine in engines.items():
            ids = [engine.llm.get_tokenizer().encode(prompt) for prompt in prompts]
            routes = [{expert: 1.0} if VARIANTS[name]["is_routed"] else {} for expert in EXPERTS]
            start = clock()
            engine.run(ids, routes, max_tokens=NEW_TOKENS)
            found[name].append(len(ids) * NEW_TOKENS / (clock() - start))
    return {name: by_round[1:] for name, by_round in found.items()}


class VllmBench(Bench):
    def exported(self) -> Path:
        if not (folder := self.work / "mixed-for-vllm").exists():
            export(self.headline("mixed"), out=folder, format="vllm")
        return folder

    def prompts(self) -> list[str]:
        """Return the first test prompt of each expert."""
        files = [self.data / f"{name}.test.jsonl" for name in EXPERTS]
        rows = islice(read_prompts(files), len(files))
        return [row.get("prompt") or row["messages"][-1]["content"] for row in rows]

    def fidelity(self) -> list[dict[str, Any]]:
        merge = self.headline("mixed")
        on_transformers = self.scores(merge, "mixed", forced=None)
        on_vllm = apart(
            fidelity_on_vllm,
            merge,
            self.exported(),
            tasks={name: str(self.data / f"{name}.test.jsonl") for name in EXPERTS},
            experts=sources("mixed", self.experts),
            base=BASE,
            limit=ROWS,
            metrics=["fidelity"],
            response_tokens=RESPONSE_TOKENS,
            cache=str(self.work / "references"),
        ).scores("fidelity")
        return [
            {"engine": name, "mean": round(mean([*scores.values()]).value, 3)}
            | {task: round(score.value, 3) for task, score in scores.items()}
            | {"change": f"{difference([*scores.values()], [*on_transformers.values()]):+.3f}"}
            for name, scores in {"transformers": on_transformers, "vLLM": on_vllm}.items()
        ]

    def memory(self) -> list[dict[str, Any]]:
        folder = self.exported()
        sizes = {
            "centre": weight_bytes(folder),
            "deltas": apart(worker_bytes, folder, True) - apart(worker_bytes, folder, False),
            "router": router_bytes(folder, self.prompts()),
        }
        row = {f"{name}, MB": round(size / 1e6, 1) for name, size in sizes.items()}
        return [row | {"over one model": round(sum(sizes.values()) / sizes["centre"], 3)}]

    def speed(self) -> list[dict[str, Any]]:
        found = apart(rates, self.exported(), self.prompts())
        routed, rows = found["four routes"], []
        for name, by_round in found.items():
            ratios = sorted(ours / rate for ours, rate in zip(routed, by_round, strict=True))
            row = {"model": name, "tokens a second": round(statistics.median(by_round), 1)}
            row["four routes, over this"] = round(statistics.median(ratios), 2)
            rows.append(row | {"range": f"{ratios[0]:.2f} to {ratios[-1]:.2f}"})
        return rows


if __name__ == "__main__":
    run_parts(VllmBench, ["fidelity", "memory", "speed"], __doc__)
