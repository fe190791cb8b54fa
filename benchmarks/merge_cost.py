"""Time and peak memory of merging, each in a fresh process.

python benchmarks/merge_cost.py DATA EXPERTS WORK PART [PART ...] [--mergekit BIN_FOLDER]
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from pools import BASE, LIGHT, pool_options, sources
from safetensors.torch import save_file
from tabulate import tabulate
from transformers import AutoConfig, AutoTokenizer

from mediator_hf.checkpoints import meta_model

MERGE = """
import json, sys, mediator_hf
report = mediator_hf.merge(**json.loads(sys.argv[1]), overwrite=True)
print(json.dumps({stage: round(seconds, 1) for stage, seconds in report.seconds.items()}))
"""
# A child's peak starts at its parent's, so a small process stands between.
WATCH = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
LARGE = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24}
LARGE |= {"num_attention_heads": 32, "num_key_value_heads": 32}


def measured(name: str, command: list[Any]) -> dict[str, Any]:
    start = time.perf_counter()
    watched = [sys.executable, "-c", WATCH, *command]
    *printed, kibibytes = subprocess.check_output(watched, text=True).splitlines()
    stages = printed[-1] if printed and printed[-1].startswith("{") else ""
    seconds, peak = round(time.perf_counter() - start, 1), round(int(kibibytes) * 1024 / 1e9, 2)
    print(name, seconds, peak, stages, file=sys.stderr, flush=True)
    return {"merge": name, "seconds": seconds, "peak GB": peak, "stages": stages}


def merged(name: str, out: Path, **options: Any) -> dict[str, Any]:
    return measured(name, [sys.executable, "-c", MERGE, json.dumps(options | {"out": str(out)})])


def random_pool(folder: Path, experts: int, **changes: Any) -> dict[str, Any]:
    """A random base in the shape of SmolLM2, and experts that differ from it by rank 8."""
    names = ["base", *(f"expert{number}" for number in range(experts))]
    config = AutoConfig.from_pretrained(BASE, **changes)
    shapes = {name: weight.shape for name, weight in meta_model(config).named_parameters()}
    torch.manual_seed(0)
    base: dict[str, torch.Tensor] = {}
    for name in names:
        if (folder / name / "model.safetensors").exists():
            continue
        base = base or {
            key: torch.empty(shape, dtype=torch.bfloat16).normal_(float(len(shape) == 1), 0.02)
            for key, shape in shapes.items()
        }
        tensors = dict(base)
        for key, shape in shapes.items():
            if name != "base" and len(shape) == 2:
                change = torch.randn(shape[0], 8) @ torch.randn(8, shape[1])
                tensors[key] = change.mul_(3e-4).add_(base[key]).bfloat16()
        config.save_pretrained(folder / name)
        AutoTokenizer.from_pretrained(BASE).save_pretrained(folder / name)
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    return {"base": str(folder / "base"), "experts": {n: str(folder / n) for n in names[1:]}}


def peers(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    work, options = arguments.work, pool_options("light", arguments.data, arguments.experts)
    models = [
        {"model": path, "parameters": {"weight": 1.0, "density": 0.2}}
        for path in sources("light", arguments.experts.resolve()).values()
    ]
    ties = {"merge_method": "ties", "base_model": BASE, "models": models, "dtype": "bfloat16"}
    (work / "ties.yaml").write_text(yaml.safe_dump(ties))
    mergekit = [arguments.mergekit / "mergekit-yaml", work / "ties.yaml", work / "light-mergekit"]
    weights_only = options | {"recipe": "paper", "prompts": {}}
    return [
        measured("mergekit TIES", [*mergekit, "--no-write-model-card"]),
        merged("paper, weights", work / "timed-paper", **weights_only),
        merged("auto at 0.05, whole", work / "timed-auto", budget=0.05, **options),
        measured("mergekit TIES, again", [*mergekit, "--no-write-model-card"]),
    ]


def growth(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    pool = random_pool(arguments.work / "many", 32, num_hidden_layers=4)
    rows = []
    for count in (2, 8, 32):
        some = pool | {"experts": dict(list(pool["experts"].items())[:count])}
        options = some | {"recipe": "paper", "routed_layers": [0]}
        rows.append(merged(f"paper, {count} experts", arguments.work / "many-out", **options))
    return rows


def large_paper(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """A quarter of the layers are routed, as the rule does on the light pool."""
    work, rows = arguments.work, []
    for name, folder, shape, routed in (("135M", "small", {}, 7), ("1.4B", "large", LARGE, 6)):
        options = {"recipe": "paper", "routed_layers": list(range(routed))}
        pool = random_pool(work / folder, 3, **shape)
        rows.append(merged(f"paper, {name}", work / f"{folder}-out", **options, **pool))
    return rows


def large_auto(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    pool = random_pool(arguments.work / "large", 3, **LARGE)
    data = [str(arguments.data / f"{task}.train.jsonl") for task in LIGHT]
    little = {"calibration_tokens": 64, "max_prompts": 8}
    little["prompts"] = dict(zip(pool["experts"], data, strict=True))
    out = arguments.work / "large-out"
    return [merged("auto, 1.4B", out, **pool, **little)]


def main() -> None:
    parts = {part.__name__: part for part in (peers, growth, large_paper, large_auto)}
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "experts", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--mergekit", type=Path, default=Path(sys.executable).parent)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        print(f"\n{part}\n\n{tabulate(parts[part](arguments), 'keys', 'github')}", flush=True)


if __name__ == "__main__":
    main()
