"""Make a module of vLLM's model follow each token's route, by changing its output in place.

To torch.compile a site is one opaque operation, or a look-up in a table that stays where it is. So
no graph depends on the routes or the experts.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from mediator_hf.kernels.slot_routes import FixedRoutes

from .parts import Matrix, Vector
from .step import Step

# An operation takes only tensors and numbers, so it finds its site here.
SITES: WeakValueDictionary[int, "Site"] = WeakValueDictionary()
NUMBERS = count()


def follow_routes(y: Tensor, x: Tensor | None, bias: Tensor | None, site: int) -> None:
    SITES[site].change(y, x, bias)


# `torch.library.custom_op` would wrap it in Python that takes longer than most changes do.
LIBRARY = torch.library.Library("mediator", "FRAGMENT")
LIBRARY.define("follow_routes(Tensor(a!) y, Tensor? x, Tensor? bias, int site) -> ()")
LIBRARY.impl("follow_routes", follow_routes, "CompositeExplicitAutograd")
torch.library.register_fake("mediator::follow_routes", lambda *_: None, lib=LIBRARY)


class Site(ABC):
    """A `module` of vLLM's model, with the parts of the stored tensors that it holds."""

    def __init__(
        self, module: Any, matrices: Sequence[Matrix] = (), vectors: Sequence[Vector] = ()
    ) -> None:
        self.module, self.matrices, self.vectors = module, [*matrices], [*vectors]

    def install(self, step: Step) -> None:
        """Make the module follow the routes of `step` from now on."""
        self.step, self.number = step, next(NUMBERS)
        first = self.matrices[0] if self.matrices else self.vectors[0]
        self.name, self.layer = first.name, first.tensor.layer
        SITES[self.number] = self
        self._hook()

    def follow(self, y: Tensor, x: Tensor | None = None, bias: Tensor | None = None) -> None:
        if torch.compiler.is_compiling():
            torch.ops.mediator.follow_routes(y, x, bias, self.number)
        else:
            # The dispatcher would cost more than most of these changes do.
            self.change(y, x, bias)

    def _routes(self, y: Tensor) -> FixedRoutes:
        """Return the step's routes, and check that its tokens lie on the first long axis of `y`."""
        if (tokens := self.step.tokens()) != y.shape[0]:
            rows = next((size for size in y.shape[:-1] if size > 1), 1)
            if not tokens or rows % tokens:
                raise RuntimeError(
                    f"{self.name} gives {list(y.shape)}, but the step has {tokens} tokens."
                )
        return self.step.routes(self.layer, tokens)

    @abstractmethod
    def _hook(self) -> None:
        """Make the module call `follow`."""

    @abstractmethod
    def change(self, y: Tensor, x: Any, bias: Tensor | None) -> None:
        """Turn the centre's output `y`, for the input `x`, into that of each token's route."""


class RoutedMethod:
    """Stands in for a layer's `quant_method`, whose product comes before workers sum theirs."""

    def __init__(self, stock: Any, site: Site) -> None:
        self.stock, self.site = stock, site

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "stock"), name)

    def embedding(self, layer: nn.Module, ids: Tensor) -> Tensor:
        """Look rows up in a head that is also the embedding, which has a site of its own."""
        return self.stock.embedding(layer, ids)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = self.stock.apply(layer, x, bias).contiguous()
        self.site.follow(y, x, bias)
        return y


class LinearSite(Site):
    """A linear layer, which may fuse several stored ones. Its vectors shift its bias."""

    def _hook(self) -> None:
        self.module.quant_method = RoutedMethod(self.module.quant_method, self)
        # A quantised layer might otherwise be given an input that is quantised already.
        self.module.requires_unquantized_input = True

    def change(self, y: Tensor, x: Tensor, bias: Tensor | None) -> None:
        if not y.numel():
            return
        routes = self._routes(y)
        if y.ndim != 2:
            y, x = y.view(-1, y.shape[-1]), x.reshape(-1, x.shape[-1])
        x = x.contiguous()
        for matrix in self.matrices:
            matrix.add(y, x, bias, routes)
        for vector in self.vectors:
            shifts = vector.by_token(routes)[:, None]
            columns = y[:, vector.start : vector.start + len(vector.entries)]
            columns.unflatten(0, (len(shifts), -1)).add_(shifts)


class HeadSite(LinearSite):
    """The head, which is given only the states from which vLLM samples."""

    def _routes(self, y: Tensor) -> FixedRoutes:
        return self.step.sampled_routes(self.layer, y.shape[:-1].numel())


class EmbeddingSite(Site):
    """An embedding. Workers have summed their rows by then, so each holds its whole deltas."""

    def _hook(self) -> None:
        self.module.register_forward_hook(self._after)

    def _after(self, module: nn.Module, arguments: tuple[Tensor, ...], y: Tensor) -> None:
        self.follow(y, arguments[0])

    def change(self, y: Tensor, x: Tensor, bias: Tensor | None) -> None:
        [matrix], ids = self.matrices, x.reshape(-1).contiguous()
        routes = self.step.routes(self.layer, len(ids))
        matrix.bank.add_rows(y.view(len(ids), -1), ids, routes.tensors)


class NormSite(Site):
    """A norm, which is left to normalise. Its vectors are a scale, and then any bias.

    With a weight of `neutral`, the stock code scales by 1. A norm that `spans_states` is as wide as
    the hidden states, so each row of its output is a token.
    """

    def __init__(
        self, module: nn.Module, vectors: Sequence[Vector], neutral: float, spans_states: bool
    ) -> None:
        super().__init__(module, vectors=vectors)
        self.neutral, self.spans_states = neutral, spans_states

    def _hook(self) -> None:
        self.module.weight.data.fill_(self.neutral)
        if len(self.vectors) > 1:
            self.module.bias.data.zero_()
        # A graph that is read from vLLM's cache finds its inputs by their places in the model.
        self.module.register_buffer("token_rows", self.step.token_index, persistent=False)
        for name, vector in zip(("route_scales", "route_shifts"), self.vectors, strict=False):
            self.module.register_buffer(name, vector.table, persistent=False)
        self.module.register_forward_hook(self._after)

    def _after(self, module: Any, arguments: Any, output: Any) -> None:
        # A norm that adds the residual returns that too.
        y = output[0] if isinstance(output, tuple) else output
        if not (torch.compiler.is_compiling() and self.spans_states and y.ndim == 2):
            self.follow(y)
            return
        # The compiler fuses these with the norm itself.
        rows = module.token_rows[: y.shape[0]]
        y.mul_(module.route_scales[rows])
        if len(self.vectors) > 1:
            y.add_(module.route_shifts[rows])

    def change(self, y: Tensor, x: None, bias: Tensor | None) -> None:
        if not y.numel():
            return
        routes = self._routes(y)
        vectors = [vector.by_token(routes) for vector in self.vectors]
        if y.shape != vectors[0].shape:
            tokens = len(vectors[0])
            y = y.squeeze(tuple(range(y.ndim - 2))).unflatten(0, (tokens, -1))
            vectors = [vector.view(tokens, *[1] * (y.ndim - 2), -1) for vector in vectors]
        scale, *shifts = vectors
        y.mul_(scale)
        for shift in shifts:
            y.add_(shift)
