"""Lets gradient checkpointing run a layer again, in the backward pass, on the route that it had."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .route_context import ACTIVE, routed_by

CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"


class RoutedCheckpoint:
    """Stands in for the function with which transformers checkpoints a layer."""

    def __init__(self, checkpoint: Callable[..., Any]) -> None:
        self.checkpoint = checkpoint

    def __call__(self, layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        context = ACTIVE.get()

        def routed_layer(*inputs: Any, **options: Any) -> Any:
            # Each run plans afresh, since a plan may hold tensors of the other run's graph.
            with routed_by(context and context.without_plans()):
                return layer(*inputs, **options)

        return self.checkpoint(routed_layer, *args, **kwargs)


def route_checkpoints(backbone: nn.Module) -> None:
    """Safe to repeat, since checkpointing may be turned on at any time, and on any part."""
    for attributes in map(vars, backbone.modules()):
        checkpoint = attributes.get(CHECKPOINT_FUNCTION)
        if checkpoint is not None and not isinstance(checkpoint, RoutedCheckpoint):
            attributes[CHECKPOINT_FUNCTION] = RoutedCheckpoint(checkpoint)
