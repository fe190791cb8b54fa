"""Hold every expert's packed deltas under the hash of their content."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from .configuration_mediator import ExpertRecord, MediatorConfig
from .deltas import Delta
from .errors import RepositoryError


def blank_deltas(expert: ExpertRecord, tensor_names: list[str], backbone: nn.Module) -> nn.Module:
    """Return the deltas that a record describes, with tensors that are yet to be loaded."""
    deltas = nn.ModuleDict()
    for index, (name, spec) in enumerate(zip(tensor_names, expert.deltas, strict=True)):
        try:
            if spec is not None:
                deltas[str(index)] = Delta.from_spec(spec, backbone.get_parameter(name).shape)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise RepositoryError(
                f"config.json describes a delta that cannot exist: {spec!r} for {name}."
            ) from error
    return deltas


class Experts(nn.Module):
    """Holds each expert's deltas under its id, and within that by the index of their tensor.

    Experts with equal deltas have one id, and so share them. Callers name an expert by its index
    in the config's `experts`, which is also its column in a route.
    """

    def __init__(self, config: MediatorConfig, backbone: nn.Module) -> None:
        super().__init__()
        self.on_host = config.deltas_on_host
        self.ids = [expert.id for expert in config.experts]
        for expert in config.experts:
            self.add_module(expert.id, blank_deltas(expert, config.tensor_names, backbone))

    def __len__(self) -> int:
        return len(self.ids)

    def delta(self, expert: int, tensor: str) -> Delta | None:
        """Return an expert's delta, if any. `tensor` is an index into tensor_names, as text."""
        deltas: Any = self._modules[self.ids[expert]]
        return deltas._modules.get(tensor)

    def damage(self) -> dict[str, str]:
        """Return what is wrong with any loaded delta, by its key in the model."""
        deltas = (
            pair for pair in self.named_modules(prefix="experts") if isinstance(pair[1], Delta)
        )
        return {key: f"is damaged: {fault}" for key, delta in deltas if (fault := delta.damage())}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def stay_on_host(tensor: Tensor) -> Tensor:
            return tensor.to("cpu", fn(tensor.new_empty(0)).dtype)

        return super()._apply(stay_on_host if self.on_host else fn, recurse)
