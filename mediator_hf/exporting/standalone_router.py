"""Write the router with only as much of the centre as it reads."""

import copy
from pathlib import Path
from typing import Any

import torch

from mediator_hf.checkpoints import meta_model
from mediator_hf.checkpoints.model.architecture import set_tying
from mediator_hf.repository.code import save_config_and_code
from mediator_hf.repository.model import MediatorForCausalLM
from mediator_hf.repository.report.topic_report import mean_coefficients
from mediator_hf.repository.storage.shards import NO_DELTAS, finish_merge, write_shards


def write_standalone_router(model: MediatorForCausalLM, tokenizer: Any, folder: Path) -> None:
    """Write a repository without deltas or later layers, whose route() is the model's."""
    folder.mkdir()
    # A router may read none, but a model must have one.
    layers = model.router.layers if model.router else 0
    _write(model, folder, max(1, layers))
    tokenizer.save_pretrained(folder)
    if layers and not _reads_alike(model, MediatorForCausalLM.from_pretrained(folder)):
        # Some architectures scale a layer by the model's depth.
        for weights in folder.glob("*.safetensors*"):
            weights.unlink()
        _write(model, folder, model.config.text_config.get_text_config().num_hidden_layers)


def _write(model: MediatorForCausalLM, folder: Path, layers: int) -> None:
    config = copy.deepcopy(model.config)
    text = config.text_config.get_text_config()
    for key, value in list(vars(text).items()):
        if "layer" in key and isinstance(value, list) and len(value) == text.num_hidden_layers:
            setattr(text, key, value[:layers])
    config.num_hidden_layers = text.num_hidden_layers = layers
    # With fewer layers, a mix can only show its means. Its adapter has the rest.
    for mix in config.mixes.values():
        mix["coefficients"] = mean_coefficients(mix["coefficients"])
    # Routing never reaches the head, so it need not take any room.
    set_tying(config.text_config, True)
    short = meta_model(config.text_config)
    config.tensor_names = [name for name, _ in short.named_parameters()]
    for name in config.expert_names:
        config.change_expert(name, id=NO_DELTAS, deltas=[None] * len(config.tensor_names))
    needed = {f"backbone.{n}" for n in short.state_dict().keys() - short.all_tied_weights_keys}
    tensors = model.state_dict()
    kept = [key for key in tensors if key in needed or key.startswith("router.")]
    write_shards(folder, "all", ((key, tensors[key]) for key in kept))
    ids = finish_merge(folder, [])
    config.shard_ids = ids.centre + ids.router
    save_config_and_code(config, folder)
    model.generation_config.save_pretrained(folder)


def _reads_alike(first: MediatorForCausalLM, second: MediatorForCausalLM) -> bool:
    ids = torch.arange(8)[None]
    full, short = (model.required_router().states(model.backbone, ids) for model in (first, second))
    return torch.allclose(full, short, rtol=1e-3, atol=1e-5)
