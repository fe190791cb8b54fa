"""Measure the mixed pool on vLLM: python benchmarks/vllm_deltas.py DATA EXPERTS WORK PART...

`fidelity` scores the same rows under transformers and under vLLM. `memory` counts the tensors that
a worker holds once every expert is loaded. `speed` compares a batch of four routes with stock vLLM
on the centre. Run this in the environment that `make test-engines` installs. WORK is as in
fidelity.py.
"""

import asyncio
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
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
from mediator_hf.exporting.vllm_manifest import VllmManifest, vllm_options
from mediator_hf.repository.storage.shards import weight_bytes
from mediator_hf.runtime.routes import Route
from mediator_hf.scoring.likelihood import LOWEST_LOG_PROBABILITY
from mediator_hf.scoring.scores import difference, mean
from mediator_hf.serving.engines.vllm.expert_store import ExpertStore

EXPERTS = POOLS["mixed"]
CONTEXT, NEW_TOKENS, REPEATS = 2048, 64, 5


class InProcess:
    """vLLM in this process, on an export. Unless it `is_routed`, it has none of our code."""

    def __init__(self, folder: Path, is_routed: bool = True, **options: Any) -> None:
        os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
        from vllm import LLM

        if is_routed:
            options |= {name.replace("-", "_"): value for name, value in vllm_options().items()}
        sizes = {"max_model_len": CONTEXT, "max_num_batched_tokens": CONTEXT, "max_num_seqs": 8}
        self.llm = LLM(str(folder), enable_prefix_caching=False, **sizes, **options)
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


def fidelities(merge: Path, folder: Path, **options: Any) -> list[dict[str, Any]]:
    """Score a merge in float32, and then again with vLLM making the predictions."""
    on_transformers = evaluate(merge, **options).scores("fidelity")
    engine = InProcess(folder, dtype="float32", enforce_eager=True)
    with mock.patch("mediator_hf.evaluation.evaluator.predictions", engine.predictions):
        on_vllm = evaluate(merge, **options).scores("fidelity")
    return [
        {"engine": name, "mean": round(mean([*scores.values()]).value, 2)}
        | {task: round(score.value, 2) for task, score in scores.items()}
        | {"change": f"{difference([*scores.values()], [*on_transformers.values()]):+.2f}"}
        for name, scores in {"transformers": on_transformers, "vLLM": on_vllm}.items()
    ]


def held_bytes(folder: Path) -> int:
    """Return the bytes that a worker holds beside the centre, after a step on every expert."""
    engine = InProcess(folder, enforce_eager=True)
    names = [*engine.store.manifest.experts]
    engine.run([[1, 2]] * len(names), [{name: 1.0} for name in names], max_tokens=1)
    [manager] = engine.llm.collective_rpc(lambda worker: worker.model_runner.lora_manager)
    storages = [tensor.untyped_storage() for tensor in _held_tensors(manager)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _held_tensors(manager: Any) -> Iterator[Tensor]:
    yield from (manager.vectors.table, manager.vectors.layers, manager.step.coefficients)
    yield from (expert.vectors for expert in manager.experts.held.values())
    for bank in (matrix.bank for matrix in manager.experts.matrices):
        for delta in filter(None, bank.deltas):
            yield from delta.buffers()
        for struct in bank.structs.values():
            yield from struct.tensors.values()
        for product in bank.products.values():
            yield from product.factors or ()


def tokens_a_second(folder: Path, prompts: list[str], is_routed: bool, **options: Any) -> float:
    """Return the median rate of a batch with a prompt for each expert, prompts included."""
    engine = InProcess(folder, is_routed, **options)
    ids = [engine.llm.get_tokenizer().encode(prompt) for prompt in prompts]
    routes = [{name: 1.0} if is_routed else {} for name in EXPERTS]
    seconds = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        engine.run(ids, routes, max_tokens=NEW_TOKENS)
        seconds.append(time.perf_counter() - start)
    return len(ids) * NEW_TOKENS / statistics.median(seconds[1:])


class VllmBench(Bench):
    def exported(self) -> Path:
        if not (folder := self.work / "mixed-for-vllm").exists():
            export(self.headline("mixed"), out=folder, format="vllm")
        return folder

    def fidelity(self) -> list[dict[str, Any]]:
        return apart(
            fidelities,
            self.headline("mixed"),
            self.exported(),
            tasks={name: str(self.data / f"{name}.test.jsonl") for name in EXPERTS},
            experts=sources("mixed", self.experts),
            base=BASE,
            limit=ROWS,
            metrics=["fidelity"],
            response_tokens=RESPONSE_TOKENS,
            cache=str(self.work / "references"),
        )

    def memory(self) -> list[dict[str, Any]]:
        folder = self.exported()
        centre, deltas = weight_bytes(folder), apart(held_bytes, folder)
        sizes = {"centre": centre, "deltas": deltas, "router": weight_bytes(folder / "router")}
        row = {f"{name}, MB": round(size / 1e6, 1) for name, size in sizes.items()}
        return [row | {"a worker's weights, over one model": round(1 + deltas / centre, 3)}]

    def speed(self) -> list[dict[str, Any]]:
        """On a CPU, vLLM compiles the plain model by default, but never one with routes."""
        rows = islice(read_prompts([self.data / f"{name}.test.jsonl" for name in EXPERTS]), 4)
        prompts = [row.get("prompt") or row["messages"][-1]["content"] for row in rows]
        variants = {
            "four routes": {"is_routed": True},
            "stock, eager": {"is_routed": False, "enforce_eager": True},
            "stock": {"is_routed": False},
        }
        rates = {
            n: apart(tokens_a_second, self.exported(), prompts, **v) for n, v in variants.items()
        }
        return [
            {"model": name, "tokens a second": round(rate, 1)}
            | {"four routes, over this": round(rates["four routes"] / rate, 2)}
            for name, rate in rates.items()
        ]


if __name__ == "__main__":
    run_parts(VllmBench, ["fidelity", "memory", "speed"], __doc__)
