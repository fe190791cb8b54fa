"""A merge of a dozen small adapters that has no router, and the stock model of each adapter."""

import functools
import gc
import json
from unittest import mock

import published
import torch
from oracles import QUICK, load
from safetensors.torch import save_file
from sharing import shared_folder

import mediator_hf

NAMES = [f"desk-{number}" for number in range(12)]
MODULES = ("self_attn.q_proj", "self_attn.v_proj", "mlp.down_proj")
RANK = 4


def factors(name):
    """Return an adapter's (down, up) by the name of each layer that it changes."""
    generator, base = torch.Generator().manual_seed(NAMES.index(name)), stock("base")
    return {
        path: (
            0.2 * torch.randn(RANK, layer.in_features, generator=generator),
            0.2 * torch.randn(layer.out_features, RANK, generator=generator),
        )
        for path, layer in base.named_modules()
        if path.endswith(MODULES)
    }


@functools.cache
def stock(name):
    model = load(published.pool().base)
    for path, (down, up) in ({} if name == "base" else factors(name)).items():
        model.get_submodule(path).weight.data += up @ down
    return model


def save_adapter(name, folder):
    folder.mkdir()
    tensors = {
        f"base_model.model.{path}.lora_{letter}.weight": factor
        for path, pair in factors(name).items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": RANK}
    config |= {"base_model_name_or_path": published.pool().base, "target_modules": MODULES}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def merged():
    def build(place):
        experts = {name: save_adapter(name, place / name) for name in NAMES}
        options = QUICK | {"recipe": "lossless", "out": place / "merged"}
        with mock.patch("mediator_hf.merging.self_check.run_check", return_value=[]):
            mediator_hf.merge(base=published.pool().base, experts=experts, **options)

    return shared_folder("a dozen desks", build) / "merged"


@functools.cache
def expert_bytes():
    """Return what one of the experts counts for."""
    return max(page.nbytes for page in load(merged(), expert_memory="1GB").experts.pages.values())


def loaded(model):
    names = model.config.expert_names
    return {name for name in NAMES if name in names and model.experts.is_loaded(names.index(name))}


def tensor_memory():
    """Return the bytes of all the tensors that were made since the last gc.freeze(), and live."""
    tensors = [found for found in gc.get_objects() if type(found) is torch.Tensor]
    for sparse in [tensor for tensor in tensors if tensor.is_sparse_csr]:
        tensors += [sparse.crow_indices(), sparse.col_indices(), sparse.values()]
    storages = (t.untyped_storage() for t in tensors if t.is_cpu and not t.is_sparse_csr)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
