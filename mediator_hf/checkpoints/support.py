"""Refuses a model that the runtime could not route, by watching it run with blank weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import Cache, PreTrainedConfig

from mediator_hf.checkpoints import meta_model
from mediator_hf.runtime.errors import CheckpointError
from mediator_hf.runtime.generation import CACHE_NAMES
from mediator_hf.runtime.routers import decoder_layers

from .streaming import parameter_names, streamed_model

# Different primes, so that a leading axis shows what it counts.
BATCH, TOKENS = 2, 3


class Unsupported(Exception):
    pass


class BorrowedWeights(TorchFunctionMode):
    """A parameter is a placeholder outside its own module, where no delta would reach it."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.names = names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in ("__get__", "is_floating_point", "size"):
            for value in (*args, *(kwargs or {}).values()):
                if id(value) in self.names:
                    raise Unsupported(f"{self.names[id(value)]} is used outside its own module")
        return func(*args, **(kwargs or {}))


class WatchedEmbedding(nn.Embedding):
    """Sits below a model's own subclass, where the runtime adds deltas, to see if it is reached."""

    reached = False

    def forward(self, input: Tensor) -> Tensor:
        self.reached = True
        return super().forward(input)


def _watch_lookups(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            stock = type(module)
            bases = (WatchedEmbedding,) if stock is nn.Embedding else (stock, WatchedEmbedding)
            module.__class__ = type(stock.__name__, bases, {})


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1 and len(value) in (BATCH, BATCH * TOKENS)


def _fault(module: nn.Module, inputs: list[Any], output: Any) -> str | None:
    if any(next(child.parameters(), None) is not None for child in module.children()):
        return "has parameters beside submodules that have their own"
    if isinstance(module, WatchedEmbedding):
        return None if module.reached else "looks up its rows in its own way"
    if any(isinstance(value, Cache) for value in inputs):
        return "keeps state in the cache"
    outputs = output if isinstance(output, tuple) else (output,)
    if not all(map(_has_rows, [*outputs, *(v for v in inputs if isinstance(v, Tensor))])):
        return "does not keep the rows of a batch apart"
    return None


def _probe(config: PreTrainedConfig) -> None:
    blank = meta_model(config)
    shapes = {name: tensor.shape for name, tensor in blank.state_dict().items()}
    model = streamed_model(config, lambda name: torch.zeros(shapes[name]), torch.device("cpu"))
    decoder_layers(model)
    _watch_lookups(model)
    unseen = {module: next(iter(own.values())) for module, own in parameter_names(model).items()}
    labels = dict(unseen)

    def inspect(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        unseen.pop(module, None)
        if fault := _fault(module, [*args, *kwargs.values()], output):
            raise Unsupported(f"the module of {labels[module]} {fault}")

    for module in labels:
        module.register_forward_hook(inspect, with_kwargs=True)
    placeholders = {id(parameter): name for name, parameter in model.named_parameters()}
    with torch.no_grad(), BorrowedWeights(placeholders):
        ids = torch.ones(BATCH, TOKENS, dtype=torch.long)
        output = model(input_ids=ids, use_cache=True)
        if unseen:
            raise Unsupported(f"{next(iter(unseen.values()))} is not used for every token")
        # Some models decode along another path than they read a prompt.
        cache = {name: value for name, value in output.items() if name in CACHE_NAMES}
        model(input_ids=ids[:, :1], use_cache=True, **cache)


def check_supported(config: PreTrainedConfig) -> None:
    try:
        if not type(config).__module__.startswith("transformers."):
            raise Unsupported("its code is not part of transformers")
        _probe(config)
    except (Unsupported, LookupError, RuntimeError) as error:
        raise CheckpointError(
            f"models of type {config.model_type!r} cannot be routed: {error}"
        ) from error
