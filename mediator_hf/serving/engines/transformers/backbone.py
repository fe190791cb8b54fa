"""Run the stock model that is inside a merge, on routes that the server has already chosen."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM
from mediator_hf.runtime.route_context import RouteContext
from mediator_hf.runtime.routes import Route
from mediator_hf.serving.engines.engine import weights_key


def experts_of(route: Route) -> list[int]:
    """Return the experts to which a route gives any coefficient but 0."""
    return route.coefficients.flatten(0, -2).any(0).nonzero()[:, 0].tolist()


class Backbone:
    """A `merge`, and the stock `model` in it, which transformers' batching and generate() drive."""

    def __init__(self, merge: MediatorForCausalLM) -> None:
        self.merge, self.model = merge, merge.backbone
        self.text_config = self.model.config.get_text_config()
        places = set(getattr(merge, "hf_device_map", {}).values())
        self.on_one_device = len(places) <= 1 and "disk" not in places
        self.device = torch.device("cpu") if merge.device.type == "meta" else merge.device

    def context(self, route: Route, generating: bool = True) -> RouteContext:
        """Return a context for `route`, whose experts a request has claimed."""
        context = self.merge.route_context(route, generating)
        context.is_claimed = True
        return context

    @contextmanager
    def running(self, context: RouteContext | None) -> Iterator[None]:
        """Let `model` follow the context's route in this thread, or be the centre without one."""
        with self.merge.running(context), torch.no_grad():
            yield

    def cache_key(self, route: Route) -> bytes:
        """Return the digest under which what one row's `route` computes may be cached."""
        records, coefficients = self.merge.config.experts, route.coefficients[0]
        return weights_key((records[n].id, coefficients[..., n]) for n in experts_of(route))

    def warm_up(self) -> None:
        """Run one pass, since some quantisers repack on first use, which threads must not race."""
        with self.running(None):
            self.model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=self.device))
