"""Compute the change that one pair of LoRA matrices makes to one weight."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from mediator_hf.checkpoints.weights.tensor_files import TensorFiles


@dataclass
class Lora:
    """This is the LoRA of one weight. It reads its tensors from `files` when it needs them.

    `transposed` is true for a weight that is stored as [inputs, outputs].
    """

    files: TensorFiles
    rank: int
    scaling: float
    transposed: bool = False
    keys: dict[str, str] = field(default_factory=dict)  # by role: A, B and magnitude_vector

    def shapes(self) -> dict[str, list[int]]:
        """Return the shape of each saved tensor, by its role."""
        return {role: list(self.files.headers[key].shape) for role, key in self.keys.items()}

    def expected_shapes(self, weight: torch.Size, dora: bool) -> dict[str, list[int]]:
        """Return the shapes that the saved tensors must have for this weight, by role.

        For a stack of matrices, PEFT puts all of their factors side by side.
        """
        outputs, inputs = weight[-2:]
        if self.transposed:
            outputs, inputs = inputs, outputs
        width = self.rank * weight[:-2].numel()
        magnitude = {"magnitude_vector": [outputs]} if dora else {}
        return {"A": [width, inputs], "B": [outputs, width]} | magnitude

    def factors(self) -> tuple[Tensor, Tensor]:
        """Return fp32 factors, [rows, rank] and [rank, columns], whose product is the change."""
        down, up = (self.files.read(self.keys[role]).float() for role in "AB")
        up = up * self.scaling
        return (down.T.contiguous(), up.T.contiguous()) if self.transposed else (up, down)

    def applied_to(self, weight: Tensor) -> Tensor:
        """Return an adapted copy of a matrix, or of a stack of matrices, in fp32."""
        if weight.ndim == 3:
            return torch.baddbmm(weight.float(), *self._stacked_factors(len(weight)))
        weight = torch.addmm(weight.float(), *self.factors())
        if key := self.keys.get("magnitude_vector"):
            inputs = 0 if self.transposed else 1
            magnitude = self.files.read(key).float().unsqueeze(inputs)
            weight *= magnitude / weight.norm(dim=inputs, keepdim=True)
        return weight

    def _stacked_factors(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the factors of a stack, [count, rows, rank] and [count, rank, columns]."""
        down, up = (self.files.read(self.keys[role]).float() for role in "AB")
        # A is ordered by matrix and then by rank, and B the other way round.
        down = down.unflatten(0, (count, self.rank))
        up = up.unflatten(1, (self.rank, count)).permute(2, 0, 1) * self.scaling
        return (down.mT, up.mT) if self.transposed else (up, down)
