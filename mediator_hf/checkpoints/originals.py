"""Load an input as its user would: with transformers and PEFT, and none of our readers."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from mediator_hf.notes import one_line

from .checkpoint import Origin


class NotLoadableError(Exception):
    """transformers or PEFT cannot load the input. Our readers take some files that they do not."""


def original_logits(origin: Origin, dtype: torch.dtype, ids: Tensor) -> Tensor:
    """Return the input's logits, [batch, tokens, vocabulary], for `ids` shaped [batch, tokens].

    A checkpoint with a tower has two classes, and an adapter may have been trained on either.
    """
    causes = []
    for auto_class in (AutoModelForCausalLM, AutoModelForImageTextToText):
        try:
            return _load(origin, auto_class, dtype).eval()(input_ids=ids, return_dict=True).logits
        except Exception as error:  # Both libraries raise every kind.
            causes.append(error)
    raise NotLoadableError(one_line(str(causes[0]).partition("\n")[0], 160)) from causes[0]


def _load(origin: Origin, auto_class: Any, dtype: torch.dtype) -> Any:
    if origin.parent is not None:
        parent = _load(origin.parent, auto_class, dtype)
        return _adapted(parent.merge_and_unload() if origin.parent.is_adapter else parent, origin)
    if not origin.loads_as_saved:
        raise NotLoadableError("transformers would not read its weights as they are saved")
    model, info = auto_class.from_pretrained(
        origin.folder, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(info["missing_keys"]):
        raise NotLoadableError(f"transformers finds no {missing[0]} in it")
    return model


def _adapted(parent: Any, origin: Origin) -> Any:
    """Apply an adapter with PEFT, after resizing the embedding as its trainer did."""
    from peft import PeftConfig, PeftModel, load_peft_weights

    rows, width = parent.get_input_embeddings().weight.shape
    saved = load_peft_weights(str(origin.folder), device="cpu")
    # A whole embedding in the adapter shows to what size the trainer resized it.
    sizes = [
        len(tensor)
        for tensor in saved.values()
        if tensor.shape[1:] == (width,) and len(tensor) >= rows
    ]
    if (tokens := max(sizes, default=len(origin.load_tokenizer()))) > rows:
        parent.resize_token_embeddings(tokens, mean_resizing=False)
    model = PeftModel(parent, PeftConfig.from_pretrained(str(origin.folder)))
    result = model.load_adapter(str(origin.folder), "default", torch_device="cpu")
    if result.missing_keys:
        raise NotLoadableError(f"PEFT finds no {result.missing_keys[0]} in it")
    return model
