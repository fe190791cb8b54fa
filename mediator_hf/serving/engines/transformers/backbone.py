"""The stock model inside a merge, and the way to run it on some routes. A stock model is its own
backbone, and has no routes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM
from mediator_hf.runtime.routes import Route


class Backbone:
    def __init__(self, model: Any) -> None:
        self.merge = model if isinstance(model, MediatorForCausalLM) else None
        self.model = model if self.merge is None else model.backbone
        places = set(getattr(model, "hf_device_map", {}).values())
        self.on_one_device = len(places) <= 1 and "disk" not in places
        self.device = torch.device("cpu") if model.device.type == "meta" else model.device

    def context(self, routes: list[Route]) -> Any:
        return self.merge and self.merge.route_context(Route.joined(routes), generating=True)

    @contextmanager
    def running(self, context: Any) -> Iterator[None]:
        with self.merge.running(context) if self.merge else nullcontext(), torch.no_grad():
            yield

    def warm_up(self) -> None:
        """Some quantisers repack their weights on first use, which threads must not do at once."""
        with self.running(None):
            self.model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=self.device))
