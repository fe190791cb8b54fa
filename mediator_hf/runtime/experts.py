"""Hold every expert's packed deltas under the hash of their content."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from torch import Tensor, nn

from .configuration_mediator import MediatorConfig
from .deltas import Delta
from .errors import RepositoryError


def blank_delta(spec: str, name: str, backbone: nn.Module) -> Delta:
    """Return the delta that `spec` describes for the parameter `name`, with no values yet."""
    try:
        return Delta.from_spec(spec, backbone.get_parameter(name).shape)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise RepositoryError(
            f"config.json describes a delta that cannot exist: {spec!r} for {name}."
        ) from error


class Experts(nn.Module):
    """Holds each expert's deltas under its id, and within that by the index of their tensor.

    Experts with equal deltas have one id, and so share them. Callers name an expert by its index
    in the config's `experts`, which is also its column in a route. paging.py has a subclass that
    holds only some experts at a time.
    """

    def __init__(self, config: MediatorConfig) -> None:
        super().__init__()
        self.on_host = config.deltas_on_host
        self.ids = [expert.id for expert in config.experts]

    @classmethod
    def blank(cls, config: MediatorConfig, backbone: nn.Module) -> Self:
        """Return all the deltas that the config describes, with tensors yet to be loaded."""
        experts = cls(config)
        for expert in config.experts:
            specs = enumerate(zip(expert.deltas, config.tensor_names, strict=True))
            deltas = {
                str(i): blank_delta(spec, name, backbone) for i, (spec, name) in specs if spec
            }
            experts.add_module(expert.id, nn.ModuleDict(deltas))
        return experts

    def __len__(self) -> int:
        return len(self.ids)

    def delta(self, expert: int, tensor: str) -> Delta | None:
        """Return an expert's delta, if any. `tensor` is an index into tensor_names, as text."""
        deltas: Any = self._modules[self.ids[expert]]
        return deltas._modules.get(tensor)

    def holding(self, context: Any) -> AbstractContextManager[None]:
        """Keep the experts of a RouteContext in memory during the block."""
        return nullcontext()

    def deltas_to_change(self, tensor: str) -> list[Delta]:
        """Return each delta of a tensor that is in memory, for a caller that changes them all."""
        found = (deltas._modules.get(tensor) for deltas in self.children())
        return [delta for delta in found if isinstance(delta, Delta)]

    def bytes_by_tensor(self) -> dict[int, int]:
        """Return the memory to set aside for each tensor's deltas, by its index."""
        totals = Counter[int]()
        for deltas in self.children():
            for index, delta in deltas.named_children():
                totals[int(index)] += sum(buffer.nbytes for buffer in delta.buffers())
        return totals

    def check_files(self) -> bool:
        """Check the files that a save will read, and return whether a cast changes their values."""
        return False

    def tensors_to_save(self, expert_id: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return what an expert's file is to hold, given the `state` of the whole model."""
        keys = self.get_submodule(expert_id).state_dict()
        return {key: state[f"experts.{expert_id}.{key}"] for key in keys}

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
