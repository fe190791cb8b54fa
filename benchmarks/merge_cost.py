"""Measure the time and peak memory of merges, each in a fresh process.

python benchmarks/merge_cost.py DATA EXPERTS WORK PART [PART ...] [--earlier CHECKOUT]
"""

import argparse
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from peft import LoraConfig, get_peft_model
from pools import BASE, LARGE_BASE, LIGHT, pool_options, sources
from safetensors.torch import save_file
from tabulate import tabulate
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from mediator_hf import dry_run, inspect
from mediator_hf.checkpoints import meta_model
from mediator_hf.devices import best_device

# The shapes of SmolLM2-1.7B and of Llama 3.1 8B.
SHAPE_KEYS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_key_value_heads"
SHAPES = {
    "1.7B": dict(zip(SHAPE_KEYS, (2048, 8192, 24, 32), strict=True), head_dim=64),
    "8B": dict(zip(SHAPE_KEYS, (4096, 14336, 32, 8), strict=True), head_dim=128)
    | {"vocab_size": 128_256, "tie_word_embeddings": False},
}
# A child's peak starts at its parent's, so a small process stands between.
WATCH = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measured(name: str, command: list[Any], folder: Path | None = None) -> dict[str, Any]:
    start = time.perf_counter()
    watched = [sys.executable, "-c", WATCH, *command]
    kibibytes = subprocess.check_output(watched, text=True, cwd=folder).splitlines()[-1]
    seconds, peak = round(time.perf_counter() - start, 1), round(int(kibibytes) * 1024 / 1e9, 2)
    print(name, seconds, peak, file=sys.stderr, flush=True)
    return {"merge": name, "seconds": seconds, "peak GB": peak}


def merged(name: str, out: Path, checkout: Path | None = None, **options: Any) -> dict[str, Any]:
    """Time a merge through the command, with the code of another `checkout` if one is given."""
    (recipe := out.with_name(f"{out.name}.yaml")).write_text(
        yaml.safe_dump(options, sort_keys=False)
    )
    command = [sys.executable, "-m", "mediator_hf", "merge", recipe, "--out", out, "--overwrite"]
    row, expected = measured(name, command, checkout), dry_run(recipe)
    fidelities = [expert.fidelity for expert in inspect(out).experts if expert.fidelity]
    return row | {
        "expected seconds": f"{expected.least_seconds:.0f} to {expected.seconds:.0f}",
        "expected GB": round(expected.memory_bytes / 1e9, 1),
        "fidelity": fidelities,
    }


def random_adapters(folder: Path) -> dict[str, str]:
    """Save adapters of rank 8 on every linear layer. What they learn has no bearing on cost."""
    config = LoraConfig(r=8, target_modules="all-linear")
    for seed, name in enumerate(LIGHT):
        if not (folder / name).exists():
            torch.manual_seed(seed)
            model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), config)
            for key, weight in model.named_parameters():
                if "lora_B" in key:
                    weight.data.normal_(0, 0.02)
            model.save_pretrained(folder / name)
    return {name: str(folder / name) for name in LIGHT}


def random_pool(folder: Path, experts: int, drift: float = 0, **changes: Any) -> dict[str, Any]:
    """Save a random Llama, and experts that differ by rank 8 and by noise of size `drift`."""
    names = ["base", *(f"expert{number}" for number in range(experts))]
    config = AutoConfig.from_pretrained(BASE, **changes)
    shapes = {name: weight.shape for name, weight in meta_model(config).named_parameters()}
    torch.manual_seed(0)
    noise = partial(torch.randn, device=best_device())
    base: dict[str, torch.Tensor] = {}
    for name in names:
        if (folder / name / "model.safetensors").exists():
            continue
        base = base or {
            key: noise(shape).mul_(0.02).add_(len(shape) == 1).bfloat16()
            for key, shape in shapes.items()
        }
        tensors = dict(base)
        for key, shape in shapes.items():
            if name != "base" and len(shape) == 2:
                change = 3e-4 * noise(shape[0], 8) @ noise(8, shape[1]) + drift * noise(shape)
                tensors[key] = change.add_(base[key]).bfloat16()
        config.save_pretrained(folder / name)
        AutoTokenizer.from_pretrained(BASE).save_pretrained(folder / name)
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    return {"base": str(folder / "base"), "experts": {n: str(folder / n) for n in names[1:]}}


def peers(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Time our recipes beside mergekit's TIES, on the light pool."""
    work, options = arguments.work, pool_options("light", arguments.data, arguments.experts)
    models = [
        {"model": path, "parameters": {"weight": 1.0, "density": 0.2}}
        for path in sources("light", arguments.experts.resolve()).values()
    ]
    ties = {"merge_method": "ties", "base_model": BASE, "models": models, "dtype": "bfloat16"}
    (work / "ties.yaml").write_text(yaml.safe_dump(ties))
    mergekit = [arguments.mergekit / "mergekit-yaml", work / "ties.yaml", work / "light-mergekit"]
    weights_only = options | {"recipe": "paper", "prompts": {}}
    adapters = {"experts": random_adapters(work / "adapters")}
    return [
        measured("mergekit TIES", [*mergekit, "--no-write-model-card"]),
        merged("paper, weights", work / "timed-paper", **weights_only),
        merged("auto at 0.05", work / "timed-small", budget=0.05, **options),
        merged("auto", work / "timed-auto", **options),
        merged("auto, three adapters", work / "timed-adapters", **options | adapters),
        measured("mergekit TIES, again", [*mergekit, "--no-write-model-card"]),
    ]


def growth(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Time merges of 2, 8 and 32 experts."""
    pool = random_pool(arguments.work / "many", 32, num_hidden_layers=4)
    rows = []
    for count in (2, 8, 32):
        some = pool | {"experts": dict(list(pool["experts"].items())[:count])}
        options = some | {"recipe": "paper", "routed_layers": [0]}
        rows.append(merged(f"paper, {count} experts", arguments.work / "many-out", **options))
    return rows


def instruct(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Time the merge of SmolLM2-1.7B with its Instruct version."""
    options = {"base": LARGE_BASE, "experts": {"chat": f"{LARGE_BASE}-Instruct"}}
    options |= {"prompts": {"chat": str(arguments.data / "chat.train.jsonl")}}
    checkouts = {"now": None} | ({"earlier": arguments.earlier} if arguments.earlier else {})
    return [
        merged(
            name, arguments.work / f"1.7B-{name}", checkout, **options, centre="base", budget=0.1
        )
        for name, checkout in checkouts.items()
    ]


def devices(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Time the options of `instruct` on random weights with the drift of a long fine-tune."""
    work, shape = arguments.work, arguments.shape
    options = random_pool(work / shape, 1, 1e-3, num_attention_heads=32, **SHAPES[shape])
    options |= {"prompts": {"expert0": str(arguments.data / "math.train.jsonl")}}
    options |= {"centre": "base", "budget": 0.1, "router": "centre"}
    return [
        merged(f"{shape} on {device}", work / f"{shape}-{device}", **options, device=device)
        for device in arguments.devices
    ]


def main() -> None:
    parts = {part.__name__: part for part in (peers, growth, instruct, devices)}
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "experts", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--mergekit", type=Path, default=Path(sys.executable).parent)
    parser.add_argument("--earlier", type=Path, help="a checkout to compare `instruct` with")
    parser.add_argument("--devices", nargs="+", default=["cuda", "cpu"])
    parser.add_argument("--shape", choices=SHAPES, default="1.7B", help="of the model in `devices`")
    arguments = parser.parse_args()
    for name in ("data", "experts", "work"):
        setattr(arguments, name, getattr(arguments, name).resolve())
    arguments.work.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        print(f"\n{part}\n\n{tabulate(parts[part](arguments), 'keys', 'github')}", flush=True)


if __name__ == "__main__":
    main()
