"""Tiny repositories with their outputs: python tests/support/saved_models.py FOLDER

Between them they hold every delta encoding, every router, and the baselines with their own code.
"""

import sys
import tempfile
from pathlib import Path

import peft
import tiny
import torch
from oracles import PROMPTS, close
from routers import save_encoder
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import mediator_hf.baselines.registration

RECIPES = {
    "auto": {"budget": 0.5, "centre": "base"},
    "paper": {"routed_layers": [0]},
    "btx": {"steps": 1},
    "wemoe": {"steps": 1},
}
SIZES = {"num_hidden_layers": 1, "intermediate_size": 64}


def make_pool(folder):
    """One expert moved by low rank, one moved everywhere, and an adapter."""
    base = tiny.base_model(**SIZES).bfloat16()
    everywhere = tiny.base_model(**SIZES).bfloat16()
    torch.manual_seed(1)
    for parameter in everywhere.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    paths = {"base": tiny.save(base, folder / "base")}
    experts = {"math": tiny.fine_tuned(base.float(), "math"), "code": everywhere}
    experts = {k: tiny.save(v, folder / k, dtype=torch.bfloat16) for k, v in experts.items()}
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    peft.get_peft_model(base, lora).save_pretrained(folder / "qa")
    experts["qa"] = str(folder / "qa")
    prompts = {
        name: [{"prompt": text, "response": text[::-1]} for text in tiny.prompts(name, 20)]
        for name in experts
    }
    return paths | {"experts": experts, "prompts": prompts, "calibration_tokens": 256}


@torch.no_grad()
def outputs(folder, **options):
    """Return the last logits, and for a routed model its routes and each expert's logits."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    tokenizer = AutoTokenizer.from_pretrained(folder, **options)
    inputs = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=4, do_sample=False)
    found = {"logits": model(**inputs).logits[:, -1], "written": written}
    if hasattr(model, "route"):
        route = model.route(**inputs)
        found |= {"weights": route.weights, "probabilities": route.probabilities}
        for name in route.names:
            found[f"logits of {name}"] = model(**inputs, route=name).logits[:, -1]
    return {key: value.contiguous() for key, value in found.items()}


def assert_same_outputs(folder, expected_file, **options):
    close(outputs(folder, **options), load_file(expected_file), 1e-3)


def write(folder):
    with tempfile.TemporaryDirectory() as scratch:
        pool = make_pool(Path(scratch))
        for recipe, options in RECIPES.items():
            mediator_hf.merge(**pool, **options, recipe=recipe, out=folder / recipe)
            save_file(outputs(folder / recipe), folder / f"{recipe}.outputs.safetensors")
        sums = Path(scratch, "sums.txt")
        sums.write_text("\n".join(tiny.prompts("math", 20)))
        source = {"source": str(sums), "template": "Sum: {prompt} ="}
        pool["prompts"] = {"math": source, "base": tiny.prompts("chat", 8)}
        pool["describe"] = {"code": "f(x): [y]", "qa": "Answers questions"}
        encoder, out = save_encoder(Path(scratch, "encoder")), folder / "encoder"
        mediator_hf.merge(**pool, budget=1.5, router=encoder, out=out)
        save_file(outputs(out), folder / "encoder.outputs.safetensors")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
