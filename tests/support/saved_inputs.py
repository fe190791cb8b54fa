"""Save inputs as trainers do, and compare what a pool reads with the model that was saved."""

import copy
import json
from pathlib import Path

import peft
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from mediator_hf.checkpoints import open_pool, read_metadata

LORA_KEY = "base_model.model.model.layers.1.mlp.up_proj.lora_{}.weight"
IDS = torch.tensor([[3, 4, *range(20, 300, 23)]])


def shallow_model(family, layers, **changes):
    """Return a tiny base with fewer layers than usual, which is quicker to merge."""
    if layer_types := getattr(tiny.FAMILIES[family], "layer_types", None):
        changes["layer_types"] = layer_types[:layers]
    return tiny.base_model(family, num_hidden_layers=layers, **changes)


def pool_of(base, options=None, **experts):
    return open_pool(read_metadata(base and str(base), experts, **options or {}))


@torch.no_grad()
def assert_reads(pool, name, original, ids=IDS):
    """Assert that the stock class, filled from the pool, has the logits of `original`."""
    model = AutoModelForCausalLM.from_config(pool.config, dtype=torch.float32).eval()
    expert = pool.experts[name]
    model.load_state_dict({key: expert.read(key) for key in pool.shapes}, strict=False)
    expected = original.eval()(input_ids=ids, use_cache=False).logits
    torch.testing.assert_close(model(ids, use_cache=False).logits, expected, atol=2e-4, rtol=2e-4)
    for key in pool.shapes:
        if factors := expert.factors(key):
            rebuilt = pool.base.read(key) + factors[0] @ factors[1]
            torch.testing.assert_close(rebuilt, expert.read(key))
        if expert.inherits(key):
            assert torch.equal(expert.read(key), pool.base.read(key))


@torch.no_grad()
def save_adapter(model, folder, config=None, trained_on=None, **options):
    """Save a random adapter with PEFT, and return the adapted model."""
    torch.manual_seed(1)
    options = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | options
    adapted = peft.get_peft_model(copy.deepcopy(model), config or peft.LoraConfig(**options))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    trained_on = trained_on or model.name_or_path or None
    edit_json(Path(folder, "adapter_config.json"), base_model_name_or_path=trained_on)
    return adapted.eval()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite(folder, rename=str, tensors=None, extra=None):
    """Save a folder's one file of weights again, with other names or tensors."""
    [path] = Path(folder).glob("*.safetensors")
    tensors = (load_file(path) if tensors is None else tensors) | (extra or {})
    save_file({rename(key): value.clone() for key, value in tensors.items()}, path)


def notes_of(pool, kind):
    return [note for note in pool.notes if note.kind == kind]


def write_adapter(folder, tensors=None, **options):
    """Write an adapter's two files by hand, so that they may hold what PEFT would not save."""
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4} | options
    (folder / "adapter_config.json").write_text(json.dumps(config))
    plain = {LORA_KEY.format("A"): torch.ones(2, 64), LORA_KEY.format("B"): torch.ones(128, 2)}
    save_file(plain if tensors is None else tensors, folder / "adapter_model.safetensors")
    return folder
