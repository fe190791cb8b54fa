"""Carry a route from vLLM's API server to its workers, in the place of a LoRA adapter.

vLLM limits the adapters in a batch, tells the workers each token's adapter, and keys its prefix
cache by an adapter's name and path. So a route travels as an adapter whose path is its ticket.
"""

import json
from typing import NamedTuple, Self

# vLLM warms up with adapters of other names, which stand for no route.
NAME_PREFIX = "mediator-route-"
# An id that starts so goes on with a kind of module, to which workers give large random deltas.
PROBE_PREFIX = "probe of "


class Ticket(NamedTuple):
    """All that a worker needs to know of a route.

    Attributes:
        folder: Where the experts' files are.
        terms: By an expert's id, its coefficient in each layer, or one for them all.
    """

    folder: str
    terms: dict[str, list[float]]

    def text(self) -> str:
        return json.dumps(self, sort_keys=True)

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*json.loads(text))
