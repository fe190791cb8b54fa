"""Build the config for from_pretrained() of each quantisation method that `serve` offers."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from transformers import BitsAndBytesConfig, TorchAoConfig

from mediator_hf.runtime.errors import OptionError

# torchao leaves a matrix whole unless its width is a multiple of this, so the smallest is safest.
GROUP_SIZE = 32


def _bnb_8bit(device: torch.device, dtype: torch.dtype) -> Any:
    return BitsAndBytesConfig(load_in_8bit=True)


def _bnb_4bit(device: torch.device, dtype: torch.dtype) -> Any:
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def _torchao_8bit(device: torch.device, dtype: torch.dtype) -> Any:
    from torchao.quantization import Int8WeightOnlyConfig

    return TorchAoConfig(Int8WeightOnlyConfig())


def _torchao_4bit(device: torch.device, dtype: torch.dtype) -> Any:
    """Return the int4 config with the packing that this kind of device runs."""
    if device.type == "cpu":
        from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

        return TorchAoConfig(PrototypeInt4WeightOnlyConfig(group_size=GROUP_SIZE))
    from torchao.quantization import Int4WeightOnlyConfig

    # The default packing needs a further library; these need only torch.
    packing = "plain_int32" if device.type == "xpu" else "tile_packed_to_4d"
    return TorchAoConfig(Int4WeightOnlyConfig(group_size=GROUP_SIZE, int4_packing_format=packing))


# For each name, the library that it needs and what builds its config.
METHODS: dict[str, tuple[str, Callable[[torch.device, torch.dtype], Any]]] = {
    "bnb-8bit": ("bitsandbytes", _bnb_8bit),
    "bnb-4bit": ("bitsandbytes", _bnb_4bit),
    "torchao-8bit": ("torchao", _torchao_8bit),
    "torchao-4bit": ("torchao", _torchao_4bit),
}


def quantization_config(
    name: str, device: str | torch.device = "cpu", dtype: torch.dtype = torch.bfloat16
) -> Any:
    """Return the config of one of METHODS, for a model that will run on `device` in `dtype`."""
    if name not in METHODS:
        raise OptionError(f"quantization is one of {', '.join(METHODS)}; got {name!r}")
    library, build = METHODS[name]
    if importlib.util.find_spec(library) is None:
        raise OptionError(f"quantization {name} needs {library}: pip install {library}")
    try:
        return build(torch.device(device), dtype)
    except ImportError as error:
        raise OptionError(f"quantization {name} needs a newer {library}: {error}") from error
