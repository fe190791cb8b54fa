"""One call of forward(): chooses its routes, runs its passes, and keeps its cache true to them."""

import inspect
from typing import Any

import torch
from torch import Tensor

from .causal import (
    Stretch,
    cut_inputs,
    kept_columns,
    length_before_padding,
    make_writable,
    scored_tokens,
    splice,
    stretches_of,
    texts_in,
)
from .errors import RouteError
from .generation import CACHE_NAMES, cache_in, check_inputs, token_mask
from .kv_cache import (
    History,
    attach_route,
    attached_route,
    cached_tokens,
    empty,
    has_other_route,
    history_of,
)
from .packing import Packing, find_packing
from .route_passes import keep_tensors, kept_tensors
from .routes import Route, RouteRequest, resolve_route
from .spans import ends_in_prompt, known_marks, spans_of

KEEP = "logits_to_keep"
PER_TOKEN = ("input_ids", "attention_mask", "position_ids", "token_type_ids")
PER_LAYER = ("output_hidden_states", "output_attentions")


class ForwardCall:
    """`arguments` are those that the backbone is to get. None of them is None."""

    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        self.model, self.arguments, self.cache = model, arguments, cache_in(arguments)
        self.inputs: Any = arguments.get("input_ids", arguments.get("inputs_embeds"))
        if self.inputs is None:
            raise RouteError("Pass input_ids, or inputs_embeds with route=.")
        check_inputs(self.inputs)
        self.names, self.history = list(model.config.expert_names), history_of(self.cache)
        self.packing = self._packing()
        # All the tokens so far, if they are known. The cache holds the first `past`.
        self.ids = cached_tokens(self.cache, self.inputs)
        self.past = 0 if self.ids is None else self.ids.shape[1] - self.inputs.shape[1]

    def run(self, request: RouteRequest | None) -> Any:
        earlier: list[Stretch] = []
        route = self._kept_route() if request is None else self._requested(request)
        if route is None:
            route, earlier = self._routes_by_text()
            if has_other_route(self.cache, route):
                self._refill(route)
        output = self._main_pass(route)
        if earlier:
            make_writable(output)
            # A few models keep the main pass's recurrent state on their modules.
            states = kept_tensors(self.model.backbone)
            for stretch in earlier:
                splice(output, self._pass_of(stretch), stretch, self._kept(), self.past)
            keep_tensors(self.model.backbone, states)
        if "labels" in self.arguments and (earlier or any(self.model.config.unknown_tokens)):
            output.loss = self._loss(output)
        history = self.history or History()
        history = History(history.forced or request is not None, history.reformatted)
        attach_route(cache_in(output), route, history, None if history.forced else self.ids)
        return output

    def _packing(self) -> Packing | None:
        """Rows count as packed only where the backbone's attention keeps the sequences apart."""
        mask, positions = self.arguments.get("attention_mask"), self.arguments.get("position_ids")
        # A caller's own 4-D mask goes with a cache, unless they say otherwise.
        use_cache = self.arguments.get("use_cache", getattr(mask, "ndim", 0) == 4)
        if positions is None or use_cache or self.cache is not None:
            return None
        return find_packing(self.inputs, mask, positions) if self._takes("position_ids") else None

    def _takes(self, name: str) -> bool:
        return name in inspect.signature(self.model.backbone.forward).parameters

    def _requested(self, request: Any) -> Route:
        """Packed rows take a route for each sequence, or one for each row."""
        rows = getattr(request, "weights", request)
        by_row = isinstance(rows, list | tuple | Tensor) and len(rows) == len(self.inputs)
        if self.packing and not by_row:
            return resolve_route(request, self.names, len(self.packing.lengths))
        route = resolve_route(request, self.names, len(self.inputs))
        weights = route.weights[self.packing.rows] if self.packing else route.weights
        return Route(self.names, weights, weights)

    def _kept_route(self) -> Route | None:
        """Return the cache's route if a caller chose it, or if nothing else is known of a step."""
        if self.history is None:
            if self.ids is None:
                raise RouteError("inputs_embeds cannot be routed. Pass route=.")
            return None
        mask = self.arguments.get("attention_mask")
        readable = self.ids is not None and (mask is None or getattr(mask, "ndim", 0) == 2)
        if self.history.forced or (self.inputs.shape[1] == 1 and not readable):
            return attached_route(self.cache, self.names, len(self.inputs))
        if self.ids is None:
            raise RouteError(
                "These tokens cannot be routed, since those in the cache are not known. Pass the "
                "whole text with an empty cache, or pass route=."
            )
        return None

    def _routes_by_text(self) -> tuple[Route, list[Stretch]]:
        """Return the route at each sequence's end, and the stretches that have another."""
        model, ids, arguments = self.model, self.ids, self.arguments
        assert ids is not None
        mask, frames = arguments.get("attention_mask"), model._router().settings.get("frames", ())
        real = self.packing.real if self.packing else token_mask(ids, mask)
        scored = scored_tokens(ids, arguments.get("labels"), arguments.get("shift_labels"))
        reader, device = model._reader(), model._input_device(self.inputs)
        marks = known_marks(reader, frames)
        pads = {0, reader.tokenizer.pad_token_id, model.generation_config.pad_token_id}
        wanted = set(range(self.past, ids.shape[1]) if self._per_layer() else self._kept())
        attached = attached_route(self.cache, self.names, len(ids))

        def route(prompts: list[list[int]]) -> Tensor:
            return model._route_prompts(prompts, device).weights

        finals, earlier = [], []
        for text in texts_in(ids, real, scored, self.packing):
            # A single token continues an answer, which keeps its route, unless a mark says not.
            if (
                attached
                and self.inputs.shape[1] == 1
                and not ends_in_prompt(reader, marks, text.ids)
            ):
                finals.append(attached.weights[text.row])
                continue
            end = length_before_padding(text, pads if mask is None else set())
            spans = spans_of(reader, marks, text.ids, text.scored, end)
            *others, final = stretches_of(text, spans, wanted, route)
            finals.append(final.weights)
            earlier += [stretch for stretch in others if stretch.columns]
        weights = torch.stack(finals)
        return Route(self.names, weights, weights), earlier

    def _per_layer(self) -> dict[str, bool]:
        config = self.model.backbone.config
        return {n: True for n in PER_LAYER if self.arguments.get(n, getattr(config, n, False))}

    def _kept(self) -> list[int]:
        kept = self.arguments.get(KEEP, 0) if self._takes(KEEP) else 0
        return kept_columns(self.past + self.inputs.shape[1], self.past, kept)

    def _token_inputs(self) -> dict[str, Tensor]:
        """Return the inputs that have a value for each token, with those that the cache holds."""
        inputs = {name: self.arguments[name] for name in PER_TOKEN if name in self.arguments}
        assert self.ids is not None
        inputs["input_ids"] = ids = self.ids.to(self.inputs.device)
        if self.packing:
            inputs.pop("attention_mask", None)
        elif self.past and "token_type_ids" in inputs:
            raise RouteError("A cache does not remember its token_type_ids. Pass route=.")
        elif self.past and (positions := inputs.get("position_ids")) is not None:
            counts = token_mask(ids, inputs.get("attention_mask")).cumsum(1)
            before = positions[..., :1] + counts[:, : self.past] - counts[:, self.past, None]
            positions = positions.expand(*before.shape[:-1], -1)
            inputs["position_ids"] = torch.cat([before.clamp(min=0), positions], dim=-1)
        return inputs

    def _backbone(
        self, weights: Tensor, lengths: list[int] | None = None, /, **arguments: Any
    ) -> Any:
        context = self.model.route_context(weights)
        context.set_routes(weights, lengths)
        with self.model._running(context):
            return self.model.backbone(return_dict=True, **arguments)

    def _refill(self, route: Route) -> None:
        """Read the cache's tokens again on the route that the new ones have led to."""
        inputs = {name: value[..., : self.past] for name, value in self._token_inputs().items()}
        cache = {name: self.arguments[name] for name in CACHE_NAMES if name in self.arguments}
        empty(self.cache)
        self._backbone(route.weights, use_cache=True, **inputs, **cache, **self._keeping(1))

    def _keeping(self, count: int) -> dict[str, Any]:
        return {KEEP: count} if self._takes(KEEP) else {}

    def _main_pass(self, route: Route) -> Any:
        arguments = dict(self.arguments)
        if self.packing is None:
            return self._backbone(route.weights, **arguments)
        if getattr(arguments.get("attention_mask"), "ndim", 0) == 2:
            # transformers keeps sequences apart only when there is no mask.
            arguments["position_ids"] = self.packing.without_mask(arguments["position_ids"])
            del arguments["attention_mask"]
        arguments["use_cache"] = False
        return self._backbone(route.weights, self.packing.lengths, **arguments)

    def _pass_of(self, stretch: Stretch) -> Any:
        count = stretch.columns[-1] + 1 - stretch.columns[0]
        arguments = cut_inputs(self._token_inputs(), stretch) | self._keeping(count)
        return self._backbone(
            stretch.weights[None], use_cache=False, **arguments, **self._per_layer()
        )

    def _loss(self, output: Any) -> Tensor:
        """The backbone's own loss was taken from logits that have changed since."""
        backbone, names = self.model.backbone, ("num_items_in_batch", "shift_labels")
        extras = {name: self.arguments[name] for name in names if name in self.arguments}
        labels, vocabulary = self.arguments["labels"], output.logits.shape[-1]
        loss = backbone.loss_function(output.logits, labels, vocabulary, **extras)
        if (balance := output.get("aux_loss")) is None:
            return loss
        return loss + getattr(backbone, "router_aux_loss_coef", 0) * balance
