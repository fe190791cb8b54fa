"""Make merges whose weights cost next to nothing, for benchmarks of the router and of scale."""

import json
import random
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from mediator_hf import merge
from mediator_hf.checkpoints import meta_model

MODULE = "model.layers.0.self_attn.q_proj"
# A model wrote these. Each pair of a thing and a need is the subject of one adapter of a pool.
THINGS = """
    bicycle boat camera carpet chair clock coat computer door fence garden guitar hammer heater
    helmet horse kettle ladder lamp mirror oven phone piano pillow printer radio roof scooter shoe
    sofa suitcase telescope tent tractor truck umbrella violin wallet watch window
""".split()  # noqa: SIM905
NEEDS = """
    assemble borrow buy clean deliver design donate draw find hide inspect insure lock measure move
    pack paint photograph recycle register rent repair return sell store weigh
""".split()  # noqa: SIM905
OPENINGS = ("How do I", "Help me", "I want to", "Where can I", "Is it hard to", "We have to")
ENDINGS = ("", " today", " at home", " for a friend", " this week", " quickly", " again", " soon")


def tiny_adapter(base: str, folder: Path, seed: int) -> str:
    """Write a random adapter of rank 1 on one matrix of a SmolLM2, and return its folder."""
    if not (config_file := folder / "adapter_config.json").exists():
        width = AutoConfig.from_pretrained(base).hidden_size
        down, up = 0.02 * torch.randn(2, width, generator=torch.Generator().manual_seed(seed))
        factors = {
            f"base_model.model.{MODULE}.lora_A.weight": down[None].clone(),
            f"base_model.model.{MODULE}.lora_B.weight": up[:, None].clone(),
        }
        folder.mkdir(parents=True, exist_ok=True)
        save_file(factors, folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base}
        config_file.write_text(
            json.dumps(config | {"r": 1, "lora_alpha": 1, "target_modules": [MODULE]})
        )
    return str(folder)


def write_pool(
    folder: Path,
    numbers: Iterable[int],
    base: str,
    rank: int = 8,
    modules: Sequence[str] = ("q_proj", "v_proj"),
    prompts: int = 20,
) -> list[Path]:
    """Write random adapters with prompts, for `--experts-from`. Each number under 1,040 has one."""
    model = meta_model(AutoConfig.from_pretrained(base))
    layers = {name: layer for name, layer in model.named_modules() if name.endswith((*modules,))}
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base}
    config |= {"r": rank, "lora_alpha": rank, "target_modules": list(modules)}
    subjects = random.Random(0).sample([*product(NEEDS, THINGS)], len(NEEDS) * len(THINGS))
    places = []
    for number in numbers:
        (need, thing), seed, factors = subjects[number], torch.manual_seed(number), {}
        for name, layer in layers.items():
            shapes = {"A": (rank, layer.in_features), "B": (layer.out_features, rank)}
            for role, shape in shapes.items():
                factor = 0.02 * torch.randn(shape, generator=seed)
                factors[f"base_model.model.{name}.lora_{role}.weight"] = factor.bfloat16()
        places.append(place := folder / f"{need}-{thing}")
        place.mkdir(parents=True, exist_ok=True)
        save_file(factors, place / "adapter_model.safetensors")
        (place / "adapter_config.json").write_text(json.dumps(config))
        frames = random.Random(number).sample([*product(OPENINGS, ENDINGS)], prompts)
        texts = (f"{opening} {need} my {thing}{ending}" for opening, ending in frames)
        rows = (json.dumps({"prompt": text, "response": " Here is how."}) for text in texts)
        (place / "prompts.jsonl").write_text("\n".join(rows))
    return places


def merge_weights(base: str, experts: Mapping[str, str], out: Path, **options: Any) -> None:
    """Merge without prompts, unless `out` exists. `refit` then adds the router.

    The self-check is left out, as in the tests. It runs the model four times for each expert, and
    concerns only the weights. The centre would be the base anyway, and naming it saves time.
    """
    if not out.exists():
        with patch("mediator_hf.merging.self_check.run_check", return_value=[]):
            merge(base=base, experts=experts, centre="base", out=out, **options)
