"""Reads hidden states from a stock model's first layers, without running the rest."""

from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

EXIT_AFTER: ContextVar[nn.Module | None] = ContextVar("mediator_exit_after", default=None)


class Reached(Exception):
    """Carries the hidden states out of the forward pass."""


def decoder_layers(model: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    """The name and contents of the list of decoder layers."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return name, module
    raise LookupError(f"{type(model).__name__} has no list of decoder layers")


def exit_if_asked(layer: nn.Module, args: Any, output: Any) -> None:
    if EXIT_AFTER.get() is layer:
        raise Reached(output if isinstance(output, Tensor) else output[0])


def allow_exit(model: PreTrainedModel, layers: int) -> nn.Module:
    """Prepare to stop after the first `layers` layers, and return the last of them."""
    layer = decoder_layers(model)[1][layers - 1]
    layer.register_forward_hook(exit_if_asked)
    return layer


def states_after(model: PreTrainedModel, layer: nn.Module, input_ids: Tensor) -> Tensor:
    """[batch, tokens, hidden]. Padding on the right is harmless, since attention is causal."""
    token = EXIT_AFTER.set(layer)
    try:
        model(input_ids=input_ids, use_cache=False)
    except Reached as reached:
        return reached.args[0]
    finally:
        EXIT_AFTER.reset(token)
    raise LookupError(f"{type(model).__name__} never ran the router's layer")
