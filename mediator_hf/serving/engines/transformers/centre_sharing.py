"""Load a new version of a merge around the centre of the one in memory."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from mediator_hf.registration import MediatorConfig
from mediator_hf.runtime.files import GENERATION_CONFIG, read_json
from mediator_hf.runtime.loading import Load, refuse_faults
from mediator_hf.runtime.wrappers import is_routed
from mediator_hf.serving.served_model import ServedModel


class CannotShareError(Exception):
    """A model that is built around this centre does not compute what the centre does."""


def with_same_centre(
    served: Any, folder: Path, centre_files: list[Path], expert_memory: Any
) -> ServedModel:
    """Return the merge in `folder`, with only its experts and its router read from there.

    It has modules of its own, since they know which experts change them. Their tensors are those
    of the `served` model, which must be on one device.
    """
    config = MediatorConfig.from_pretrained(folder)
    config.name_or_path = str(folder)
    with Load({}, {}, expert_memory) as load, torch.device("meta"):
        model = ServedModel(config)
        load.keep_device_map({"": served.device})
    model.source_folder, model.centre_files = folder, centre_files
    model.config.dtype, model.backbone.config.dtype = served.dtype, served.dtype
    # A whole tensor of an expert's takes the model's dtype, and any other delta keeps its own.
    model.experts.to(served.dtype)
    try:
        _share_tensors(served.backbone, model.backbone)
        model._install_routing()
        torch.testing.assert_close(_centre_logits(model.eval()), _centre_logits(served))
    except Exception as error:
        raise CannotShareError(str(error)) from error

    read_json(folder / GENERATION_CONFIG)
    model.generation_config = GenerationConfig.from_pretrained(folder)
    model._open_files(load, None)
    refuse_faults(load.fill(model), config)
    router = model.router
    refuse_faults(model.experts.damage() | ({} if router is None else router.damage()), config)
    if router is not None:
        router.prepare(config)
    if model._reads_text:
        model.set_tokenizer(model._load_tokenizer())
    return model.eval()


def _share_tensors(loaded: nn.Module, blank: nn.Module) -> None:
    for name, module in loaded.named_modules():
        target = blank.get_submodule(name)
        # A routed class has the name of its stock class, so this layer is a quantiser's.
        if type(module).__name__ != type(target).__name__:
            target = copy.copy(module)
            if is_routed(module):
                target.__class__ = type(module).__bases__[0]
                del target.site
            blank.set_submodule(name, target)
        else:
            target._parameters.update(module._parameters)
            target._buffers.update(module._buffers)


@torch.no_grad()
def _centre_logits(model: Any) -> torch.Tensor:
    with model.running(None):
        ids = torch.arange(4, device=model.device)[None]
        return model.backbone(input_ids=ids, use_cache=False).logits
