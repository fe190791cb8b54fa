"""Run one call of forward(), so that no answer helps to choose the experts that score it.

The main pass runs on each sequence's last route. Each earlier route then reads the sequence again,
as far as it is needed, and its results replace those of the main pass at its own positions.
"""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .conversations import Prompt
from .errors import RouteError
from .inputs import Packing, check_inputs, find_packing, token_mask
from .kv_cache import CACHE_NAMES, Stamp, cache_in, empty, read_stamp, tokens_so_far, write_stamp
from .routed_modules import keep_tensors, kept_tensors
from .routes import TOLERANCE, Route, RouteRequest, checked_route, resolve_route
from .spans import Span, ends_in_prompt, known_marks, spans_of

IGNORED_LABEL = -100
KEEP = "logits_to_keep"
PER_TOKEN = ("input_ids", "attention_mask", "position_ids", "token_type_ids")
PER_LAYER = ("output_hidden_states", "output_attentions")
# Each distinct route costs a pass. Past this many, a sentence takes a similar earlier route.
MOST_ROUTES = 8
# Each span is routed on all the text before it, so only this many are held at a time.
SPANS_AT_ONCE = 64


class Text(NamedTuple):
    """A text is one sequence of a call, without its padding. Its tokens lie in the `columns` of a
    `row`. `scored` says which of them have a label, and is empty if the call has no labels."""

    row: int
    columns: list[int]
    ids: list[int]
    scored: list[bool]


class Stretch(NamedTuple):
    """A stretch is those `columns` of a text whose results come from one `route`."""

    text: Text
    route: Route
    columns: list[int]


class ForwardCall:
    """One call of a merged model's forward(), with the `arguments` that the backbone is to get."""

    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        # Not every backbone takes every argument.
        self.arguments = {name: value for name, value in arguments.items() if value is not None}
        self.model, self.cache = model, cache_in(arguments)
        self.inputs: Any = self.arguments.get("input_ids", arguments.get("inputs_embeds"))
        if self.inputs is None:
            raise RouteError("Pass input_ids, or inputs_embeds with route=.")
        check_inputs(self.inputs)
        self.mask, self.stamp = arguments.get("attention_mask"), read_stamp(self.cache)
        self.packing = self._packing()
        # These are all the tokens so far, if they are known. The cache holds the first `past`.
        self.ids: Any = tokens_so_far(self.cache, self.inputs)
        self.past = 0 if self.ids is None else self.ids.shape[1] - self.inputs.shape[1]

    def run(self, requested: RouteRequest | None) -> Any:
        earlier: list[Stretch] = []
        route = self._kept_route() if requested is None else self._resolved(requested)
        if route is None:
            route, earlier = self._routes_by_text()
            if self.stamp and self.stamp.has_other_route(route):
                self._refill_cache(route)
        output = self._main_pass(route)
        if earlier:
            self._splice_in(earlier, output)
        hides_tokens = any(expert.unknown_tokens for expert in self.model.config.experts)
        if "labels" in self.arguments and (earlier or hides_tokens):
            output.loss = self._loss(output)
        before = self.stamp or Stamp()
        forced = before.forced or requested is not None
        stamp = Stamp(route, forced, before.reformatted, None if forced else self.ids)
        write_stamp(cache_in(output), stamp)
        return output

    def _backbone_takes(self, name: str) -> bool:
        return name in inspect.signature(self.model.backbone.forward).parameters

    def _packing(self) -> Packing | None:
        """Rows count as packed only where the backbone's attention keeps the sequences apart."""
        positions = self.arguments.get("position_ids")
        # A caller's own 4-D mask goes with a cache, unless they say otherwise.
        use_cache = self.arguments.get("use_cache", getattr(self.mask, "ndim", 0) == 4)
        has_cache = use_cache or self.cache is not None
        if positions is None or has_cache or not self._backbone_takes("position_ids"):
            return None
        return find_packing(self.inputs, self.mask, positions)

    def _resolved(self, requested: Any) -> Route:
        """Packed rows take a route for each sequence, or one for each row."""
        config, rows = self.model.config, len(self.inputs)
        is_route = hasattr(requested, "lead_experts")
        if is_route and len(route := checked_route(requested, config)) == 1:
            # Rows that carry gradients are run apart, so one that serves a whole batch stays one.
            return route
        if not self.packing:
            return resolve_route(requested, config, rows)
        if (is_route or isinstance(requested, list | tuple)) and len(requested) == rows:
            return resolve_route(requested, config, rows).select(self.packing.rows)
        return resolve_route(requested, config, len(self.packing.lengths))

    def _kept_route(self) -> Route | None:
        """Return the cache's route if a caller chose it, or if nothing else is known of a step."""
        if self.stamp is None:
            if self.ids is None:
                raise RouteError("inputs_embeds cannot be routed. Pass route=.")
            return None
        has_plain_mask = self.mask is None or getattr(self.mask, "ndim", 0) == 2
        is_readable = self.ids is not None and has_plain_mask
        if self.stamp.forced or (self.inputs.shape[1] == 1 and not is_readable):
            return self.stamp.route_of(self.model.config.expert_names, len(self.inputs))
        if self.ids is None:
            raise RouteError(
                "These tokens cannot be routed, since those in the cache are not known. Pass the "
                "whole text with an empty cache, or pass route=."
            )
        return None

    def _texts(self) -> Iterator[Text]:
        ids, packing, scored = self.ids, self.packing, None
        mask = packing.mask if packing else token_mask(ids, self.mask)
        labels = self.arguments.get("labels")
        if (shifted := self.arguments.get("shift_labels")) is not None:
            labels = torch.cat([shifted[:, :1], shifted[:, :-1]], dim=1)
        if labels is not None:
            # The tokens that a cache holds count as the first new one does.
            cached = labels[:, :1].expand(-1, ids.shape[1] - labels.shape[1])
            scored = torch.cat([cached, labels], dim=1).cpu() != IGNORED_LABEL
        place, width = 0, ids.shape[1]
        for length in packing.lengths if packing else [width] * len(ids):
            row, start = divmod(place, width)
            place += length
            columns = (mask[row, start : start + length].nonzero()[:, 0] + start).tolist()
            flags = [] if scored is None else scored[row, columns].tolist()
            if packing and len(flags) > 1:
                # A packed sequence's first token is never scored, which does not make it a prompt.
                flags[0] = flags[1]
            yield Text(row, columns, ids[row, columns].tolist(), flags)

    def _routes_by_text(self) -> tuple[Route, list[Stretch]]:
        """Return the route at each sequence's end, and the stretches that have another."""
        model, names = self.model, self.model.config.expert_names
        frames, reader = model.required_router().frames, model.conversation_reader()
        marks = known_marks(reader, frames)
        # Scorers such as lm-eval pad on the right and pass no mask.
        pads = {0, reader.tokenizer.pad_token_id, model.generation_config.pad_token_id}
        padding = pads if self.mask is None else set()
        kept = self.stamp.route_of(names, len(self.ids)) if self.stamp else None
        finals, earlier = [], []
        for text in self._texts():
            # A single token continues an answer, which keeps its route, unless a mark says not.
            if kept and self.inputs.shape[1] == 1 and not ends_in_prompt(reader, marks, text.ids):
                finals.append(kept.select([text.row]))
                continue
            spans = spans_of(reader, marks, text.ids, text.scored, padding)
            *others, final = self.stretches(text, spans)
            finals.append(final.route)
            earlier += [stretch for stretch in others if stretch.columns]
        return Route.joined(finals), earlier

    def stretches(self, text: Text, spans: list[Span]) -> list[Stretch]:
        """Return a stretch for each distinct route whose results are wanted, the end's last."""
        every_column = range(self.past, self.ids.shape[1])
        wanted = set(every_column if self._layer_outputs() else self._columns_with_logits())
        stops = [*(span.start for span in spans[1:]), len(text.ids)]
        parts = [
            (span, [column for column in text.columns[span.start : stop] if column in wanted])
            for span, stop in zip(spans, stops, strict=True)
        ]
        needed = [(span, columns) for span, columns in parts[:-1] if columns] + parts[-1:]
        # Only a sentence's route depends on the routes before it.
        parts = parts if any(span.is_sentence for span, _ in needed) else needed
        routes = self._span_routes(text, [span for span, _ in parts])
        stretches: list[Stretch] = []
        for route, (span, columns) in zip(routes, parts, strict=True):
            gaps = [known.route.distance(route) for known in stretches]
            is_full = span.is_sentence and len(stretches) >= MOST_ROUTES
            # Routes with different leads are infinitely far apart.
            if gaps and (min(gaps) <= TOLERANCE or (is_full and min(gaps) < torch.inf)):
                nearest = stretches.pop(gaps.index(min(gaps)))
                route, columns = nearest.route, nearest.columns + columns
            stretches.append(Stretch(text, route, columns))
        return stretches

    def _span_routes(self, text: Text, spans: list[Span]) -> Iterator[Route]:
        for start in range(0, len(spans), SPANS_AT_ONCE):
            some = spans[start : start + SPANS_AT_ONCE]
            routes = self.model.route_prompts([Prompt(text.ids[: span.read]) for span in some])
            yield from (routes.select([row]) for row in range(len(some)))

    def _layer_outputs(self) -> dict[str, bool]:
        config = self.model.backbone.config
        return {n: True for n in PER_LAYER if self.arguments.get(n, getattr(config, n, False))}

    def _columns_with_logits(self) -> list[int]:
        keep = self.arguments.get(KEEP, 0) if self._backbone_takes(KEEP) else 0
        columns = torch.arange(self.past, self.ids.shape[1], device="cpu")
        return columns[keep.cpu() if isinstance(keep, Tensor) else slice(-keep, None)].tolist()

    def _last_logits(self, count: int) -> dict[str, Any]:
        return {KEEP: count} if self._backbone_takes(KEEP) else {}

    def _token_inputs(self) -> dict[str, Tensor]:
        """Return the inputs that have a value for each token, with those that the cache holds."""
        inputs = {name: self.arguments[name] for name in PER_TOKEN if name in self.arguments}
        inputs["input_ids"] = ids = self.ids.to(self.inputs.device)
        if self.packing:
            inputs.pop("attention_mask", None)
        elif self.past and "token_type_ids" in inputs:
            raise RouteError("A cache does not remember its token_type_ids. Pass route=.")
        elif self.past and (positions := inputs.get("position_ids")) is not None:
            counts = token_mask(ids, self.mask).cumsum(1)
            before = positions[..., :1] + counts[:, : self.past] - counts[:, self.past, None]
            positions = positions.expand(*before.shape[:-1], -1)
            inputs["position_ids"] = torch.cat([before.clamp(min=0), positions], dim=-1)
        return inputs

    def _pass(self, route: Route, lengths: list[int] | None = None, /, **arguments: Any) -> Any:
        with self.model.running(self.model.route_context(route, lengths=lengths)):
            return self.model.backbone(return_dict=True, **arguments)

    def _refill_cache(self, route: Route) -> None:
        """Read the cache's tokens again on the route that the new ones have led to."""
        inputs = {name: value[..., : self.past] for name, value in self._token_inputs().items()}
        cache = {name: self.arguments[name] for name in CACHE_NAMES if name in self.arguments}
        empty(self.cache)
        self._pass(route, use_cache=True, **inputs, **cache, **self._last_logits(1))

    def _main_pass(self, route: Route) -> Any:
        if self.packing is None:
            return self._pass(route, **self.arguments)
        arguments: dict[str, Any] = self.arguments | {"use_cache": False}
        if getattr(self.mask, "ndim", 0) == 2:
            # transformers keeps sequences apart only when there is no mask.
            arguments["position_ids"] = self.packing.positions_without_mask(
                arguments["position_ids"]
            )
            del arguments["attention_mask"]
        return self._pass(route, self.packing.lengths, **arguments)

    def _splice_in(self, stretches: list[Stretch], output: Any) -> None:
        """Run a pass for each stretch, and put its results into the main pass's `output`."""
        # Autograd may need the main pass's tensors as they are.
        output.logits = output.logits.clone() if output.logits.requires_grad else output.logits
        for name in {"hidden_states", "attentions"} & output.keys():
            output[name] = tuple(None if each is None else each.clone() for each in output[name])
        # A few models keep the main pass's recurrent state on their modules.
        states = kept_tensors(self.model.backbone)
        with_logits = self._columns_with_logits()
        for text, route, columns in stretches:
            row, first, stop = text.row, text.columns[0] if self.packing else 0, columns[-1] + 1
            inputs: dict[str, Any] = {
                name: value[..., min(row, value.shape[-2] - 1), None, first:stop]
                for name, value in self._token_inputs().items()
            }
            inputs |= self._last_logits(stop - columns[0]) | self._layer_outputs()
            part = self._pass(route, use_cache=False, **inputs)
            # The part is indexed from its end, since it need not have kept its earlier logits.
            wanted = set(columns)
            places = [place for place, column in enumerate(with_logits) if column in wanted]
            output.logits[row, places] = part.logits[0, [with_logits[p] - stop for p in places]]
            here = [column - self.past for column in columns]
            there = [column - stop for column in columns]
            for layer, states_of_part in enumerate(part.get("hidden_states", ())):
                whole = output.hidden_states[layer].movedim(-2, 1)
                whole[row, here] = states_of_part.movedim(-2, 1)[0, there]
            for layer, attention in enumerate(part.get("attentions", ())):
                if attention is not None:
                    whole = output.attentions[layer][row]
                    whole[:, here, first:stop] = attention[0][:, there]
        keep_tensors(self.model.backbone, states)

    def _loss(self, output: Any) -> Tensor:
        """Take the loss again, since the backbone's came from logits that have changed since."""
        backbone, names = self.model.backbone, ("num_items_in_batch", "shift_labels")
        extras = {name: self.arguments[name] for name in names if name in self.arguments}
        labels, vocabulary = self.arguments["labels"], output.logits.shape[-1]
        loss = backbone.loss_function(output.logits, labels, vocabulary, **extras)
        if (balance := output.get("aux_loss")) is None:
            return loss
        return loss + getattr(backbone, "router_aux_loss_coef", 0) * balance
