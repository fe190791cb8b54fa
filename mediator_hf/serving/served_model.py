"""Load a merge beside one that is being served, and so that it outlives its files."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from mediator_hf.registration import MediatorForCausalLM

from .pausing import PAUSES


class ServedModel(MediatorForCausalLM):
    """A merge whose weights are in its own memory.

    Weights are usually mapped from their files. A newer version that was copied over those would
    then change this one's answers, or end the process.
    """

    @classmethod
    def get_init_context(cls, dtype: torch.dtype, *args: Any, **kwargs: Any) -> list[Any]:
        contexts = super().get_init_context(dtype, *args, **kwargs)
        return contexts if dtype == torch.get_default_dtype() else [PAUSES.pause(), *contexts]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        model = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        # One at a time, since disable_mmap would read the whole centre before it quantised any.
        for tensor in chain(model.backbone.parameters(), model.backbone.buffers()):
            if type(tensor) in (torch.nn.Parameter, Tensor) and tensor.is_cpu:
                tensor.data = tensor.data.clone()
        return model

    def _stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((key, tensor.clone()) for key, tensor in super()._stored_tensors())
