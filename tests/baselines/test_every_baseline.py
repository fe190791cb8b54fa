"""Every baseline loads whole, keeps its dtype, and answers a row as it would alone."""

import pytest
import tiny
import torch
from oracles import load
from task_vectors import IDS
from transformers import (
    AutoTokenizer,
)

import mediator_hf
from mediator_hf import OptionError

BASELINES = ("average", "ties", "pcb", "adamerging", "twin", "lora", "btx", "wemoe")


@pytest.mark.parametrize("recipe", BASELINES)
@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.float32), ("gpt2", torch.bfloat16)])
def test_a_batch_generates_as_its_rows_do_alone(merged, recipe, family, dtype):
    folder = merged(recipe, family, dtype)
    assert load(folder).dtype == dtype
    model, info = load(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values())
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")

    def written(prompts, **options):
        inputs = tokenizer(prompts, return_tensors="pt", padding=True)
        return model.generate(**inputs, max_new_tokens=4, min_new_tokens=4, **options)[:, -4:]

    prompts = ["12+34 56*78 90-1", "(;)"]
    for options in ({}, {"num_beams": 2}):
        solo = torch.cat([written([prompt], **options) for prompt in prompts])
        assert written(prompts, **options).equal(solo)


@pytest.mark.parametrize("recipe", ["pcb", "adamerging", "btx", "wemoe"])
def test_a_baseline_that_learns_asks_for_prompts_but_needs_no_responses(pool, tmp_path, recipe):
    options = {"recipe": recipe, "base": pool().base, "experts": pool().experts}
    options |= {"out": tmp_path / "out", "calibration_tokens": 40}
    with pytest.raises(OptionError, match="--prompts"):
        mediator_hf.merge(**options)
    prompts = {name: tiny.prompts(name, 4) for name in pool().experts}
    mediator_hf.merge(prompts=prompts, steps=None if recipe == "pcb" else 1, **options)
    assert load(tmp_path / "out")(IDS).logits.isfinite().all()
