"""Add a route's deltas into the weights of a model that nothing else uses.

Tuning runs thousands of tokens on each route. Folded, they cost what the plain model's do,
whatever the deltas' encodings and however many experts there are.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mediator_hf.checkpoints.model.streaming import Reader
from mediator_hf.compression.calibration.sensitivity import as_matrix
from mediator_hf.devices import has_native_bfloat16
from mediator_hf.repository.model import MediatorForCausalLM
from mediator_hf.runtime.deltas import Delta, Factors, Int4Factors, Whole
from mediator_hf.runtime.routed_modules import tensor_layers
from mediator_hf.runtime.routes import Route, vocabulary_experts


def working_dtype(
    asked: str | None, stored: torch.dtype | None, device: torch.device
) -> torch.dtype:
    """Return the dtype to tune in, which by default is bfloat16 only where that loses no time."""
    if asked:
        return getattr(torch, asked)
    is_quick = stored == torch.bfloat16 and has_native_bfloat16(device)
    return torch.bfloat16 if is_quick else torch.float32


def round_into(weight: Tensor, total: Tensor, noise: Tensor) -> None:
    """Overwrite a bfloat16 `weight` with `total`, rounded up or down at random, and spoil `total`.

    A part of a small delta is less than half a step of bfloat16, so the nearest value would be the
    centre's. `noise` has 16 random bits in each entry, and windows of it serve all the rows.
    """
    bits = as_matrix(total).view(torch.int32)
    bits += noise[: sum(bits.shape) - 1].unfold(0, bits.shape[1], 1)
    weight.view(torch.int16).copy_(bits.bitwise_right_shift_(16).view(weight.shape))


class LowRank(NamedTuple):
    """One tensor's low-rank deltas side by side, so that one product serves them all.

    `left` is [rank, rows] and `right` is [rank, columns]. `owners` has each component's expert.
    """

    left: Tensor
    right: Tensor
    owners: list[int]


class FoldingModel:
    """Overwrites the weights of `model`. `read_centre` reads them again as they are stored."""

    def __init__(self, model: MediatorForCausalLM, read_centre: Reader) -> None:
        self.model, self.read_centre = model.requires_grad_(False), read_centre
        # Given a slice of the positions, torch would copy a frozen head once for each row.
        model.backbone.get_output_embeddings().register_forward_pre_hook(
            lambda head, inputs: (inputs[0].contiguous(), *inputs[1:])
        )
        self.names: list[str] = model.config.tensor_names
        self.layers = tensor_layers(model.backbone, self.names)
        # For each tensor, this has the coefficients that are in it now, by expert.
        self.folded: list[dict[int, float]] = [{} for _ in self.names]
        longest = max(sum(as_matrix(weight).shape) for weight in model.backbone.parameters())
        shape, generator = (longest + len(self.names),), torch.Generator().manual_seed(0)
        self.noise = torch.randint(2**16, shape, generator=generator).to(model.device, torch.int32)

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

    def _split(self, deltas: dict[int, Delta]) -> tuple[LowRank | None, dict[int, Delta]]:
        """Return the low-rank deltas joined, and the others."""
        pairs = {e: d.factors() for e, d in deltas.items() if isinstance(d, Factors | Int4Factors)}
        others = {expert: delta for expert, delta in deltas.items() if expert not in pairs}
        if not pairs:
            return None, others
        left = torch.cat([left.T for left, _ in pairs.values()]).to(self.model.device)
        right = torch.cat([right for _, right in pairs.values()]).to(self.model.device)
        return LowRank(left, right, [e for e in pairs for _ in range(deltas[e].size)]), others

    @torch.no_grad()
    def _fold(self, by_layer: list[list[float]]) -> None:
        for index, (name, layer) in enumerate(zip(self.names, self.layers, strict=True)):
            row = by_layer[layer % len(by_layer)]
            deltas = self._deltas(index, [expert for expert, value in enumerate(row) if value])
            if (wanted := {expert: row[expert] for expert in deltas}) == self.folded[index]:
                continue
            weight = self.model.backbone.get_parameter(name)
            centre = self.read_centre(name).to(weight.device)
            is_wide = weight.dtype == torch.float32
            total = weight.copy_(centre) if is_wide else centre.to(torch.float32, copy=True)
            joined, others = self._split(deltas)
            if joined:
                coefficients = total.new_tensor([row[expert] for expert in joined.owners])
                as_matrix(total).addmm_(joined.left.T, joined.right * coefficients[:, None])
            for expert, delta in others.items():
                total.add_(delta.dense(centre), alpha=row[expert])
            if weight.dtype == torch.bfloat16 and deltas:
                round_into(weight, total, self.noise[index:])
            else:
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
            joined, others = self._split(self._deltas(index, experts))
            if joined:
                products = (joined.left @ as_matrix(gradient) * joined.right).sum(1).cpu()
                total[self.layers[index]].index_add_(0, torch.tensor(joined.owners), products)
            for expert, delta in others.items():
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
        # Any other encoding takes only the device from the centre.
        centre = self.read_centre(self.names[index]) if isinstance(delta, Whole) else gradient
        return float(delta.dense(centre).to(gradient.device).flatten() @ gradient.flatten())
