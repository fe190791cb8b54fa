"""Add a route's deltas into the weights of a model that nothing else uses.

Tuning runs thousands of tokens on each route. Folded, they cost what the plain model's do,
whatever the deltas' encodings and however many experts there are.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mediator_hf.compression.calibration.sensitivity import as_matrix
from mediator_hf.devices import has_native_bfloat16
from mediator_hf.heap import release_memory
from mediator_hf.repository.model import MediatorForCausalLM
from mediator_hf.repository.storage.tensors import StoredWeights
from mediator_hf.runtime.deltas import Delta, Factors, Int4Factors, Whole
from mediator_hf.runtime.paging import PagedExperts
from mediator_hf.runtime.routed_modules import tensor_layers
from mediator_hf.runtime.routes import Route, vocabulary_experts

# These are one tensor's deltas, by expert.
Deltas = dict[int, Delta]

# A tensor is worked on in float32 in blocks of this many entries, since an embedding is large.
BLOCK_ENTRIES = 2**21


def working_dtype(
    asked: str | None, stored: torch.dtype | None, device: torch.device
) -> torch.dtype:
    """Return the dtype to tune in, which by default is bfloat16 only where that loses no time."""
    if asked:
        return getattr(torch, asked)
    is_quick = stored == torch.bfloat16 and has_native_bfloat16(device)
    return torch.bfloat16 if is_quick else torch.float32


def round_into(weight: Tensor, total: Tensor, noise: Tensor) -> None:
    """Overwrite a bfloat16 matrix with `total`, rounded up or down at random, and spoil `total`.

    A part of a small delta is less than half a step of bfloat16, so the nearest value would be the
    centre's. `noise` has 16 random bits in each entry, and windows of it serve all the rows.
    """
    bits = total.view(torch.int32)
    bits += noise[: sum(bits.shape) - 1].unfold(0, bits.shape[1], 1)
    weight.view(torch.int16).copy_(bits.bitwise_right_shift_(16))


def row_blocks(matrix: Tensor, deltas: Deltas) -> Iterator[tuple[slice, Deltas]]:
    """Yield each block of a matrix's rows, with the same rows of its deltas."""
    height, step = len(matrix), max(1, BLOCK_ENTRIES // matrix.shape[1])
    if height <= step:
        yield slice(0, height), deltas
        return
    for start in range(0, height, step):
        stop = min(start + step, height)
        yield slice(start, stop), {e: delta.rows(start, stop) for e, delta in deltas.items()}


def dense_matrix(delta: Delta, centre: Tensor) -> Tensor:
    return as_matrix(delta.dense(centre.view(delta.shape)))


class LowRank(NamedTuple):
    """One tensor's low-rank deltas side by side, so that one product serves them all.

    `left` is [rank, rows] and `right` is [rank, columns]. `owners` has each component's expert.
    """

    left: Tensor
    right: Tensor
    owners: list[int]


class FoldingModel:
    """This overwrites the weights of `model`, and reads them again from its `stored` files."""

    def __init__(self, model: MediatorForCausalLM, stored: StoredWeights) -> None:
        self.model, self.stored = model.requires_grad_(False), stored
        # Given a slice of the positions, torch would copy a frozen head once for each row.
        model.backbone.get_output_embeddings().register_forward_pre_hook(
            lambda head, inputs: (inputs[0].contiguous(), *inputs[1:])
        )
        for weight in model.backbone.parameters():
            # Folding writes through a view of the weight as a matrix.
            weight.data = weight.data.contiguous()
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

    def _changing(self, index: int, experts: Iterable[int]) -> list[int]:
        """Return those of the `experts` that have a delta for a tensor."""
        records = self.model.config.experts
        return [expert for expert in experts if records[expert].deltas[index]]

    def _delta(self, index: int, expert: int) -> Delta | None:
        if isinstance(self.model.experts, PagedExperts):
            # A gradient needs every expert, and the model would keep each one that it loaded.
            return self.stored.delta(self.model.config.experts[expert].name, self.names[index])
        return self.model.experts.delta(expert, str(index))

    def _deltas(self, index: int, experts: Iterable[int]) -> Deltas:
        found = {expert: self._delta(index, expert) for expert in experts}
        return {expert: delta for expert, delta in found.items() if delta is not None}

    def _split(self, deltas: Deltas) -> tuple[LowRank | None, Deltas]:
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
            experts = self._changing(index, (expert for expert, value in enumerate(row) if value))
            if (wanted := {expert: row[expert] for expert in experts}) == self.folded[index]:
                continue
            deltas = self._deltas(index, experts)
            weight = as_matrix(self.model.backbone.get_parameter(name))
            centre = as_matrix(self.stored.centre(name).to(weight.device))
            for rows, parts in row_blocks(weight, deltas):
                total = centre[rows].to(torch.float32, copy=True)
                joined, others = self._split(parts)
                if joined:
                    coefficients = total.new_tensor([row[expert] for expert in joined.owners])
                    total.addmm_(joined.left.T, joined.right * coefficients[:, None])
                for expert, delta in others.items():
                    total.add_(dense_matrix(delta, centre[rows]), alpha=row[expert])
                if weight.dtype == torch.bfloat16 and deltas:
                    round_into(weight[rows], total, self.noise[index + rows.start :])
                else:
                    weight[rows] = total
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
            gradient, weight.grad = as_matrix(weight.grad), None
            deltas = self._deltas(index, experts)
            # Any other encoding takes only the device from the centre.
            has_whole = any(isinstance(delta, Whole) for delta in deltas.values())
            centre = as_matrix(self.stored.centre(self.names[index])) if has_whole else gradient
            sums = total[self.layers[index]]
            for rows, parts in row_blocks(gradient, deltas):
                block = gradient[rows].float()
                joined, others = self._split(parts)
                if joined:
                    products = (joined.left @ block * joined.right).sum(1).cpu()
                    sums.index_add_(0, torch.tensor(joined.owners), products)
                for expert, delta in others.items():
                    dense = dense_matrix(delta, centre[rows].to(block.device))
                    sums[expert] += float(dense.flatten() @ block.flatten())

        changed = [index for index in range(len(self.names)) if self._changing(index, experts)]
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
        # Rows of another length could not reuse all that the activations have left behind.
        release_memory(sum(weight.nbytes for weight in weights))
        return total
