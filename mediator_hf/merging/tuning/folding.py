"""Add a route's deltas into the weights of a model that nothing else uses.

Tuning runs thousands of tokens on each route. Folded, they cost what the plain model's do,
whatever the deltas' encodings and however many experts there are.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from mediator_hf.checkpoints.model.streaming import Reader
from mediator_hf.repository.model import MediatorForCausalLM
from mediator_hf.runtime.deltas import Delta, Factors, Int4Factors, Whole
from mediator_hf.runtime.routed_modules import tensor_layers
from mediator_hf.runtime.routes import Route, vocabulary_experts


def _factors(delta: Delta, device: torch.device) -> tuple[Tensor, Tensor] | None:
    if not isinstance(delta, Factors | Int4Factors):
        return None
    left, right = delta.factors()
    return left.to(device), right.to(device)


class FoldingModel:
    """Overwrites the weights of `model`. `read_centre` reads them again as they are stored."""

    def __init__(self, model: MediatorForCausalLM, read_centre: Reader) -> None:
        self.model, self.read_centre = model.requires_grad_(False), read_centre
        self.names: list[str] = model.config.tensor_names
        self.layers = tensor_layers(model.backbone, self.names)
        # For each tensor, this has the coefficients that are in it now, by expert.
        self.folded: list[dict[int, float]] = [{} for _ in self.names]

    def follow(self, route: Route) -> Route:
        """Fold in a route that all rows share, and return the route that is left to run."""
        if len({route.key(row) for row in range(len(route))}) > 1:
            self.unfold()
            return route
        self._fold(route.coefficients[0].reshape(-1, len(route.names)).tolist())
        nothing = torch.zeros(len(route), len(route.names))
        # The lead still hides the tokens that it does not know.
        return Route(route.names, nothing, vocabulary_experts(route, self.model.config))

    def unfold(self) -> None:
        self._fold([[]])

    def _deltas(self, index: int, experts: Sequence[int]) -> dict[int, Delta]:
        found = {expert: self.model.experts.delta(expert, str(index)) for expert in experts}
        return {expert: delta for expert, delta in found.items() if delta is not None}

    @torch.no_grad()
    def _fold(self, by_layer: list[list[float]]) -> None:
        for index, (name, layer) in enumerate(zip(self.names, self.layers, strict=True)):
            row = by_layer[layer % len(by_layer)]
            deltas = self._deltas(index, [expert for expert, value in enumerate(row) if value])
            if (wanted := {expert: row[expert] for expert in deltas}) == self.folded[index]:
                continue
            weight = self.model.backbone.get_parameter(name)
            centre = self.read_centre(name).to(weight.device)
            total = weight.copy_(centre).float()
            for expert, delta in deltas.items():
                if factors := _factors(delta, weight.device):
                    total.view(delta.height, -1).addmm_(*factors, alpha=row[expert])
                else:
                    total.add_(delta.dense(centre), alpha=row[expert])
            weight.copy_(total)
            self.folded[index] = wanted

    def gradient(self, loss: Callable[[], Tensor], experts: Sequence[int]) -> Tensor:
        """Return the gradient of `loss` by the coefficients of `experts` in the folded route.

        It is shaped [layers + 1, all experts], and one backward pass serves any number of them.
        """
        config = self.model.config
        total = torch.zeros(getattr(config, "num_hidden_layers", 0) + 1, len(config.experts))

        def project(index: int, weight: Tensor) -> None:
            assert weight.grad is not None
            # Each gradient is dropped at once, since together they would be a second model.
            gradient, weight.grad = weight.grad.float(), None
            for expert, delta in self._deltas(index, experts).items():
                total[self.layers[index], expert] += self._along(gradient, delta, index)

        changed = [index for index in range(len(self.names)) if self._deltas(index, experts)]
        weights = [self.model.backbone.get_parameter(self.names[index]) for index in changed]
        hooks = [
            weight.requires_grad_().register_post_accumulate_grad_hook(partial(project, index))
            for index, weight in zip(changed, weights, strict=True)
        ]
        try:
            with torch.enable_grad():
                if (value := loss()).requires_grad:
                    value.backward()
        finally:
            for hook, weight in zip(hooks, weights, strict=True):
                hook.remove()
                weight.requires_grad_(False)
        return total

    def _along(self, gradient: Tensor, delta: Delta, index: int) -> float:
        """Return the inner product of a tensor's gradient with one of its deltas."""
        if factors := _factors(delta, gradient.device):
            left, right = factors
            return float((left.T @ gradient.reshape(delta.height, -1) * right).sum())
        # Any other encoding takes only the device from the centre.
        centre = self.read_centre(self.names[index]) if isinstance(delta, Whole) else gradient
        return float(delta.dense(centre).to(gradient.device).flatten() @ gradient.flatten())
