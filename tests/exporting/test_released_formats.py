"""A merge that a release wrote is exported with the logits and routes that it gave then."""

import pytest
import torch
from oracles import close, load
from paths import FORMATS
from peft import PeftModel
from safetensors.torch import load_file
from saved_models import PROMPTS
from transformers import AutoTokenizer

from mediator_hf import export


@torch.no_grad()
@pytest.mark.parametrize("saved", sorted(FORMATS.iterdir()), ids=lambda path: path.name)
def test_a_released_merge_is_exported_whole_and_as_adapters(saved, tmp_path):
    merged, expected = saved / "auto", load_file(saved / "auto.outputs.safetensors")
    export(merged, expert="code", out=tmp_path / "code")
    export(merged, format="peft", out=tmp_path / "peft")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "code")
    inputs = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")

    def in_float32(folder):
        return load(tmp_path / folder, dtype=torch.float32)

    # The checkpoint is rounded to the merge's bfloat16.
    close(in_float32("code")(**inputs).logits[:, -1], expected["logits of code"], 0.03)
    adapted = PeftModel.from_pretrained(in_float32("peft/base"), tmp_path / "peft/adapters/qa")
    close(adapted(**inputs).logits[:, -1], expected["logits of qa"], 1e-3)
    close(in_float32("peft/router").route(**inputs).weights, expected["weights"], 1e-3)
