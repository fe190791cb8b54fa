"""Find the tensors that cannot be routed row by row, by watching a model run on blank weights.

The runtime applies a delta where its module is called, to the rows that have that expert. A tensor
is irregular if its module does not see separate rows, or if other code computes with it.
"""

import re
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import Cache, GenerationConfig, PreTrainedConfig, PreTrainedModel

from mediator_hf.checkpoints import meta_model
from mediator_hf.runtime.errors import CheckpointError
from mediator_hf.runtime.routers import decoder_layers

from .streaming import hook_outside_reads, parameter_names, streamed_model

# Different primes, so that a leading axis shows what it counts.
BATCH, TOKENS = 2, 3

_found: dict[str, list[str]] = {}


class OutsideUses(TorchFunctionMode):
    """This notes the parameters that are computed with outside their module's forward."""

    def __init__(self) -> None:
        super().__init__()
        self.watched: dict[int, tuple[str, Tensor]] = {}
        self.used: set[str] = set()

    def watch(self, name: str, tensor: Tensor) -> Tensor:
        # The tensor is kept, so that no other gets its id.
        self.watched[id(tensor)] = name, tensor
        return tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, bool | int | torch.Size | torch.dtype | torch.device):
            values = tree_leaves((args, kwargs))
            self.used |= {
                self.watched[id(value)][0] for value in values if id(value) in self.watched
            }
        return result


class WatchedEmbedding(nn.Embedding):
    """This sits below a model's subclass, where deltas are added, to see if it is reached."""

    reached = False

    def forward(self, input: Tensor) -> Tensor:
        # One row of positions is repeated for the batch, which a subclass may not expect.
        subclassed = type(self).forward is not WatchedEmbedding.forward
        self.reached = input.ndim > 1 and (len(input) == BATCH or not subclassed)
        return super().forward(input)


def _watch_lookups(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            stock = type(module)
            bases = (WatchedEmbedding,) if stock is nn.Embedding else (stock, WatchedEmbedding)
            module.__class__ = type(stock.__name__, bases, {})


def _has_rows(value: Any) -> bool:
    """Return whether a value has a leading axis that counts the batch's rows or their tokens."""
    return isinstance(value, Tensor) and value.ndim > 1 and len(value) in (BATCH, BATCH * TOKENS)


def _is_regular(module: nn.Module, inputs: list[Any], output: Any) -> bool:
    """Return whether this call could have been made for some rows alone."""
    if any(next(child.parameters(), None) is not None for child in module.children()):
        return False
    if isinstance(module, WatchedEmbedding):
        return module.reached
    if any(isinstance(value, Cache) for value in inputs):
        return False
    outputs = output if isinstance(output, tuple) else (output,)
    return all(
        map(_has_rows, [*outputs, *(value for value in inputs if isinstance(value, Tensor))])
    )


def _probe(config: PreTrainedConfig) -> list[str]:
    shapes = {name: tensor.shape for name, tensor in meta_model(config).state_dict().items()}
    model = streamed_model(config, lambda name: torch.zeros(shapes[name]), torch.device("cpu"))
    decoder_layers(model)
    _watch_lookups(model)
    names, outside = parameter_names(model), OutsideUses()
    regular: dict[nn.Module, bool] = {}

    def inspect(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        is_regular = _is_regular(module, [*args, *kwargs.values()], output)
        regular[module] = regular.get(module, True) and is_regular

    for module in names:
        module.register_forward_hook(inspect, with_kwargs=True)
    hook_outside_reads(model, outside.watch)
    with torch.no_grad(), outside:
        _read_and_decode(model)
    found = set(outside.used)
    for module in names:
        if not regular.get(module):
            found.update(names[module].values())
    # Blank weights send every token to the same few of a layer's experts, which then look regular.
    kinds = {_without_numbers(name) for name in found}
    return [name for name, _ in model.named_parameters() if _without_numbers(name) in kinds]


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


def _read_and_decode(model: PreTrainedModel) -> None:
    """Generate two tokens, since some models decode along another path than they read a prompt."""
    ids = torch.full((BATCH, TOKENS), 2)
    with warnings.catch_warnings(action="ignore"):
        model.generation_config = GenerationConfig(max_new_tokens=2, pad_token_id=0)
        model.generate(ids, attention_mask=torch.ones_like(ids))


def irregular_tensors(config: PreTrainedConfig) -> list[str]:
    """Return the parameters whose deltas need a pass for each route.

    A model that cannot be routed at all is refused.
    """
    if (key := config.to_json_string()) not in _found:
        try:
            if not type(config).__module__.startswith("transformers."):
                raise TypeError("its code is not part of transformers")
            _found[key] = _probe(config)
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"models of type {config.model_type!r} cannot be routed: {error}"
            ) from error
    return _found[key]
