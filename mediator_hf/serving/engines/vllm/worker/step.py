"""Hold the routes of a worker's current step, in tensors that stay where they are.

A CUDA graph holds their addresses, so it follows whatever is written into them later.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mediator_hf.exporting.vllm_manifest import Capacity
from mediator_hf.kernels.slot_routes import FixedRoutes, SlotRoutes

# A token on the centre has this in place of a route's row.
CENTRE = -1


class Step:
    """A table with a row for each route, and the row of each token.

    Attributes:
        slots: Each term's slot in the banks, as [rows, terms].
        coefficients: Each term's coefficient, as [layers, rows, terms].
        token_index: Each token's row, followed by CENTRE for the rest of the longest step.
        padded_tokens: It returns the tokens that the model is running on, if it knows.
    """

    def __init__(
        self,
        rows: int,
        tokens: int,
        capacity: Capacity,
        device: torch.device,
        padded_tokens: Callable[[], int | None],
    ) -> None:
        shape = rows, capacity.max_route_experts
        self.slots = torch.zeros(shape, dtype=torch.long, device=device)
        self.coefficients = torch.zeros(capacity.layers, *shape, dtype=torch.float32, device=device)
        self.padded_tokens = padded_tokens
        self.token_index = torch.full([tokens], CENTRE, device=device)
        self._sampled_index = self.token_index.clone()
        self._token_rows: Sequence[int] = ()
        self._sampled_rows: Sequence[int] = ()
        self._routes: dict[tuple[bool, int, int], FixedRoutes] = {}

    def write(self, row: int, slots: Sequence[int], coefficients: Tensor) -> None:
        """Give a row the route of these `slots` and `coefficients` [layers, len(slots)]."""
        spare = self.slots.shape[1] - len(slots)
        self.slots[row].copy_(torch.tensor([*slots, *[0] * spare]), non_blocking=True)
        padded = torch.nn.functional.pad(coefficients, (0, spare))
        self.coefficients[:, row].copy_(padded, non_blocking=True)
        self._routes.clear()

    def begin(self, token_rows: Sequence[int], sampled_rows: Sequence[int]) -> None:
        """Start a step, given the row of each token, and of each one that will be sampled from."""
        if (token_rows, sampled_rows) == (self._token_rows, self._sampled_rows):
            return
        for index, rows in ((self.token_index, token_rows), (self._sampled_index, sampled_rows)):
            index[: len(rows)].copy_(torch.tensor(rows, dtype=torch.long), non_blocking=True)
            index[len(rows) :] = CENTRE
        self._token_rows, self._sampled_rows = token_rows, sampled_rows
        self._routes.clear()

    def tokens(self) -> int:
        """Return how many tokens each layer is given."""
        return self.padded_tokens() or len(self._token_rows)

    def routes(self, layer: int, tokens: int) -> FixedRoutes:
        """Return the routes of the first `tokens`. It is the same object until those change."""
        return self._fixed(False, layer, tokens)

    def sampled_routes(self, layer: int, count: int) -> FixedRoutes:
        """Return the routes of the `count` states that the head is given."""
        if len(set(self._sampled_rows)) <= 1:
            # One route serves any states, such as those of a prompt that is being scored.
            return self._fixed(True, layer, 1)
        if count != len(self._sampled_rows):
            raise RuntimeError("The head was given states whose routes are unknown.")
        return self._fixed(True, layer, count)

    def _fixed(self, sampled: bool, layer: int, count: int) -> FixedRoutes:
        if (routes := self._routes.get(key := (sampled, layer, count))) is None:
            index = (self._sampled_index if sampled else self.token_index)[:count]
            routes = FixedRoutes(SlotRoutes(index, self.slots, self.coefficients[layer]))
            self._routes[key] = routes
        return routes
