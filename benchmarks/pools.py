"""Define the benchmark pools, as options of `merge`."""

from pathlib import Path
from typing import Any

BASE = "HuggingFaceTB/SmolLM2-135M"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIGHT = ("math", "code", "qa")
LARGE_BASE, ADAPTERS = "HuggingFaceTB/SmolLM2-1.7B", ("math", "qa")
POOLS = {"light": LIGHT, "mixed": (*LIGHT, "chat")}


def sources(pool: str, experts: Path) -> dict[str, str]:
    return {name: CHAT if name == "chat" else str(experts / name) for name in POOLS[pool]}


def pool_options(pool: str, data: Path, experts: Path) -> dict[str, Any]:
    prompts = {name: str(data / f"{name}.train.jsonl") for name in POOLS[pool]}
    return {"base": BASE, "experts": sources(pool, experts), "prompts": prompts}
