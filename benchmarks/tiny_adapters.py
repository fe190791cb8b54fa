"""Make merges whose weights cost next to nothing, for the benchmarks of the router."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from mediator_hf import merge

MODULE = "model.layers.0.self_attn.q_proj"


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


def merge_weights(base: str, experts: Mapping[str, str], out: Path, **options: Any) -> None:
    """Merge without prompts, unless `out` exists. `refit` then adds the router.

    The self-check is left out, as in the tests. It runs the model four times for each expert, and
    concerns only the weights. The centre would be the base anyway, and naming it saves time.
    """
    if not out.exists():
        with patch("mediator_hf.merging.self_check.run_check", return_value=[]):
            merge(base=base, experts=experts, centre="base", out=out, **options)
