"""The change that one pair of LoRA matrices makes to one weight."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from mediator_hf.checkpoints.weights.tensor_files import TensorFiles


@dataclass
class Lora:
    """`transposed` is for a weight that is stored as inputs by outputs."""

    files: TensorFiles
    rank: int
    scaling: float
    transposed: bool = False
    keys: dict[str, str] = field(default_factory=dict)  # by role: A, B and magnitude_vector

    def shapes(self) -> dict[str, list[int]]:
        return {role: list(self.files.headers[key].shape) for role, key in self.keys.items()}

    def expected_shapes(self, weight: torch.Size, dora: bool) -> dict[str, list[int]]:
        """For a stack of matrices, PEFT puts all of their factors side by side."""
        outputs, inputs = weight[-2:][:: -1 if self.transposed else 1]
        width = self.rank * weight[:-2].numel()
        magnitude = {"magnitude_vector": [outputs]} if dora else {}
        return {"A": [width, inputs], "B": [outputs, width]} | magnitude

    def factors(self) -> tuple[Tensor, Tensor]:
        down, up = (self.files.read(self.keys[role]).float() for role in "AB")
        up = up * self.scaling
        return (down.T.contiguous(), up.T.contiguous()) if self.transposed else (up, down)

    def applied_to(self, weight: Tensor) -> Tensor:
        if weight.ndim == 3:
            return torch.baddbmm(weight.float(), *self._stacked_factors(len(weight)))
        weight = torch.addmm(weight.float(), *self.factors())
        if key := self.keys.get("magnitude_vector"):
            inputs = 0 if self.transposed else 1
            magnitude = self.files.read(key).float().unsqueeze(inputs)
            weight *= magnitude / weight.norm(dim=inputs, keepdim=True)
        return weight

    def _stacked_factors(self, count: int) -> tuple[Tensor, Tensor]:
        down, up = (self.files.read(self.keys[role]).float() for role in "AB")
        # A is ordered by matrix and then by rank, and B the other way round.
        down = down.unflatten(0, (count, self.rank))
        up = up.unflatten(1, (self.rank, count)).permute(2, 0, 1) * self.scaling
        return (down.mT, up.mT) if self.transposed else (up, down)
