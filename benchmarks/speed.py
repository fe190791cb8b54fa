"""Time generation against the plain model: python benchmarks/speed.py [MERGE]

MERGE is a merged model, such as the one that `make demo` writes. Without it, a random model of the
same kind is timed. Each way of running the model has a process of its own, and they take turns,
with the plain model before and after them. A figure is the median of the rounds' ratios.
Routes are fixed, but the router runs and is timed too.
"""

import argparse
import json
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
import transformers
from tabulate import tabulate
from transformers import AutoConfig, AutoModelForCausalLM

PROMPT_TOKENS, NEW_TOKENS, LONG_PROMPT_TOKENS = 32, 24, 512
ADAPTERS = ["one", "two", "three", "four"]
# The second variable is for a checkout whose shipped code still compiles its own kernel.
WITHOUT_PACKAGE = {"MEDIATOR_KERNELS": "0", "CC": "false"}


@dataclass(frozen=True)
class Case:
    """One call of `generate`, with a route for each row of the batch.

    The experts that are `mixed` make up the mix of the first one's topic.
    """

    title: str
    routes: list[Any]
    prompt_tokens: int = PROMPT_TOKENS
    new_tokens: int = NEW_TOKENS
    mixed: tuple[str, ...] = ()


@dataclass(frozen=True)
class Setup:
    """One way of running a model. `kind` is "plain", "peft", "installed" or "remote"."""

    title: str
    kind: str
    folder: Path
    environment: dict[str, str] = field(default_factory=dict)
    checkout: Path | None = None
    leaves_centre_to_torch: bool = False
    folds: bool = False
    cpu_time: bool = False


class Runner:
    """The model of a worker process. No worker imports mediator_hf unless its setup says so."""

    current: "Runner"

    def __init__(self, setup: Setup, dtype: str, device: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.kind = setup.kind
        self.clock = time.process_time if setup.cpu_time else time.perf_counter
        if setup.checkout:
            sys.path.insert(0, str(setup.checkout))
        if setup.kind == "installed":
            import mediator_hf.registration  # noqa: F401
        if setup.leaves_centre_to_torch:
            from mediator_hf.kernels import cpu

            cpu.most_tokens_for_centre = lambda dtype: 0
        self.model = AutoModelForCausalLM.from_pretrained(
            setup.folder, dtype=dtype, device_map=device, trust_remote_code=setup.kind == "remote"
        )
        if setup.folds:
            self.model.config.fold_cache = 1
        if setup.kind == "peft":
            self.model = with_adapters(self.model)

    def seconds(self, case: Case) -> float:
        shape, generator = (len(case.routes), case.prompt_tokens), torch.Generator().manual_seed(0)
        ids = torch.randint(100, 20_000, shape, generator=generator).to(self.model.device)
        options: dict[str, Any] = dict.fromkeys(
            ("min_new_tokens", "max_new_tokens"), case.new_tokens
        )
        if self.kind == "peft" and len(ids) > 1:
            options["adapter_names"] = ADAPTERS * (len(ids) // len(ADAPTERS))
        if case.mixed and self.kind in ("installed", "remote"):
            self.model.config.mixes[case.mixed[0]] = tuned_mix(case.mixed, self.model.config)
            if self.model.config.fold_cache:
                # Folding is paid for once, and not by every answer.
                self.model(ids[:, :1], route=case.routes)
        start = self.clock()
        if self.kind in ("installed", "remote"):
            options["route"] = case.routes
            if self.model.router is not None:
                self.model.route(ids)
        mask = torch.ones_like(ids)
        # Reading the tokens waits for a GPU to finish.
        self.model.generate(input_ids=ids, attention_mask=mask, do_sample=False, **options).tolist()
        return self.clock() - start


def tuned_mix(experts: tuple[str, ...], config: Any) -> dict[str, Any]:
    """Return a mix like those of `mediator tune`, whose coefficients differ by layer."""
    offsets = torch.linspace(-0.1, 0.1, config.num_hidden_layers + 1)
    pairs = zip(experts, (1.0, 0.3, -0.2), strict=True)
    return {"lead": experts[0], "coefficients": {n: (c + offsets).tolist() for n, c in pairs}}


def with_adapters(model: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=32, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(model, config, ADAPTERS[0])
    for name in ADAPTERS[1:]:
        model.add_adapter(name, config)
    return model.eval()


def load_in_worker(setup: Setup, dtype: str, device: str, experts: list[str]) -> int:
    """Load the model and use every expert. Return the bytes that the process then holds."""
    Runner.current = Runner(setup, dtype, device)
    for name in experts:
        Runner.current.seconds(Case("", [name], prompt_tokens=8, new_tokens=2))
    if torch.device(device).type == "cuda":
        return torch.cuda.memory_allocated()
    return psutil.Process().memory_info().rss


def time_in_worker(case: Case) -> float:
    return Runner.current.seconds(case)


def tuned_cases(experts: list[str]) -> list[Case]:
    """Return a case for a mix of the first three experts, and for one that has the last."""
    tuned = [name for name in experts if name != "base"]
    trios = dict.fromkeys([(*tuned[:3],), (*tuned[:2], tuned[-1])] if len(tuned) > 2 else [])
    return [
        Case(f"one prompt, a tuned mix of `{'`, `'.join(trio)}`", [f"topic:{trio[0]}"], mixed=trio)
        for trio in trios
    ]


def cases_of(experts: list[str], with_mixes: bool) -> list[list[Case]]:
    """Return the cases, in groups that cost the plain model the same."""
    first, last = experts[0], experts[-1]
    second, last_but_one = experts[1 % len(experts)], experts[-2 % len(experts)]
    routes = [first, last, {first: 0.6, second: 0.4}, {last_but_one: 0.7, last: 0.3}]
    return [
        [Case(f"one prompt, `{name}`", [name]) for name in (first, last)]
        + (tuned_cases(experts) if with_mixes else []),
        [Case("a batch of 8 with four routes", 2 * routes)],
        [
            Case(f"first token after {LONG_PROMPT_TOKENS}, `{name}`", [name], LONG_PROMPT_TOKENS, 1)
            for name in (first, last)
        ],
    ]


def time_group(
    timers: list[Callable[[Case], float]], cases: list[Case], rounds: int
) -> list[list[str]]:
    """Return a row of the table for each case. The first of the timers is the plain model's."""
    plain, *contenders = timers
    ratios: list[list[list[float]]] = [[[] for _ in contenders] for _ in cases]
    plain_seconds = [plain(cases[0])]
    for _ in range(rounds):
        seconds = [[contender(case) for contender in contenders] for case in cases]
        # A shared machine drifts, so the plain model runs on both sides of each round.
        plain_seconds.append(plain(cases[0]))
        reference = statistics.mean(plain_seconds[-2:])
        for case_ratios, case_seconds in zip(ratios, seconds, strict=True):
            for contender_ratios, taken in zip(case_ratios, case_seconds, strict=True):
                contender_ratios.append(taken / reference)
    milliseconds = f"{1000 * statistics.median(plain_seconds):.0f} ms"
    return [
        [case.title, milliseconds, *map(median_and_range, case_ratios)]
        for case, case_ratios in zip(cases, ratios, strict=True)
    ]


def median_and_range(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def table(setups: list[Setup], experts: list[str], dtype: str, arguments: Any) -> str:
    """Time every case in every setup, of which the first is the plain model."""
    with ExitStack() as stack:
        workers, loads = [], []
        for setup in setups:
            worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            workers.append(stack.enter_context(worker))
            modules = {"HF_MODULES_CACHE": stack.enter_context(tempfile.TemporaryDirectory())}
            # The process starts with its first task, and takes the environment of that moment.
            with patch.dict(os.environ, modules | setup.environment):
                loads.append(worker.submit(load_in_worker, setup, dtype, arguments.device, experts))
        plain_bytes, *held = [load.result() for load in loads]
        timers = [
            lambda case, worker=worker: worker.submit(time_in_worker, case).result()
            for worker in workers
        ]
        rows = []
        groups = cases_of(experts, with_mixes=not arguments.before)
        for cases in [tuned_cases(experts)] if arguments.only_mixes else groups:
            # A GPU compiles and picks kernels for each new shape, which is not to be timed.
            for timer in timers if arguments.device != "cpu" else ():
                for case in cases:
                    timer(case)
            rows += time_group(timers, cases, arguments.rounds)
    shares = [f"{nbytes / plain_bytes:.2f}" for nbytes in held]
    rows.append(["memory", f"{plain_bytes / 1e6:.0f} MB", *shares])
    headers = [dtype, *(setup.title for setup in setups)]
    return tabulate(rows, headers, "github", disable_numparse=True)


def describe_machine(device: str) -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if line.startswith("model name")).split(": ")[1]
    instructions = torch.backends.cpu.get_cpu_capability()
    if getattr(torch.cpu, "_is_avx512_bf16_supported", bool)():
        instructions += " with bfloat16"
    parts = [f"{processor} ({instructions}), {torch.get_num_threads()} threads"]
    if torch.device(device).type == "cuda":
        parts.insert(0, torch.cuda.get_device_name(device))
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return "; ".join([*parts, versions])


def save_plain_model(merge: Path, folder: Path) -> list[str]:
    """Save a stock model of the merge's architecture, and return the merge's experts.

    Its weights are random, which takes no download and no more or less time to run.
    """
    import mediator_hf.registration  # noqa: F401

    config = AutoConfig.from_pretrained(merge)
    dtype = json.loads((merge / "config.json").read_text()).get("dtype")
    AutoModelForCausalLM.from_config(config.text_config, dtype=dtype).save_pretrained(folder)
    return list(config.expert_names)


def setups_of(arguments: argparse.Namespace, merge: Path, plain: Path) -> list[Setup]:
    setups = [
        Setup("plain model", "plain", plain),
        Setup("installed", "installed", merge),
        Setup("installed, `trust_remote_code`", "remote", merge),
        Setup("shipped code alone", "remote", merge, WITHOUT_PACKAGE),
    ]
    if arguments.centre_in_torch:
        title = "installed, centre left to torch"
        setups.append(Setup(title, "installed", merge, leaves_centre_to_torch=True))
    if arguments.fold:
        setups.append(Setup("installed, `fold_cache=1`", "installed", merge, folds=True))
    if arguments.peft:
        setups.append(Setup("PEFT", "peft", plain))
    if arguments.before:
        checkout, old_merge = arguments.before
        setups.append(Setup("before: installed", "installed", old_merge, checkout=checkout))
        setups.append(Setup("before: no compiler", "remote", old_merge, WITHOUT_PACKAGE))
    return [replace(setup, cpu_time=arguments.cpu_time) for setup in setups]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("merge", type=Path, nargs="?")
    parser.add_argument("--size", default="135M", help="of the random model: 135M or 1.7B")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only-mixes", action="store_true", help="time only tuned topics")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    parser.add_argument("--fold", action="store_true", help="also time a model that folds a route")
    parser.add_argument("--peft", action="store_true", help="also time adapters of rank 32")
    parser.add_argument(
        "--centre-in-torch",
        action="store_true",
        help="also time the CPU kernel on the deltas alone, which shows what they cost",
    )
    parser.add_argument(
        "--before",
        nargs=2,
        type=Path,
        metavar=("CHECKOUT", "MERGE"),
        help="also time another checkout of the package, on a merge that it wrote",
    )
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(describe_machine(arguments.device), end="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        merge, plain = arguments.merge, Path(scratch, "plain")
        if merge is None:
            from synthetic import DEMO_LIKE_EXPERTS, random_model

            merge = Path(scratch, "merge")
            model = random_model(size=arguments.size, experts=DEMO_LIKE_EXPERTS)
            model.bfloat16().save_pretrained(merge)
            del model
        experts = save_plain_model(merge, plain)
        for dtype in arguments.dtypes:
            setups = setups_of(arguments, merge, plain)
            print(table(setups, experts, dtype, arguments), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
