"""Choose a request's route: the one that it asks for, or else the router's."""

import asyncio
import reprlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from mediator_hf.routing.reasons import reason_for
from mediator_hf.runtime.conversations import Prompt
from mediator_hf.runtime.routes import Route
from mediator_hf.runtime.scoring import ForwardCall, Stretch, Text
from mediator_hf.runtime.spans import known_marks, marked_prompts, spans_of
from mediator_hf.runtime.wording import LISTED_NAMES, some

from .allowed import Allowed
from .api.errors import RequestError, field_error
from .pausing import PAUSES
from .route_queue import RouteQueue

# The text is read again for each of these, so a short request could take hours to route.
MAX_SCORED_TURNS, MAX_SCORED_SENTENCES = 256, 2048


class RouteChooser:
    """Chooses routes in a merge, which is routed under its own `name` and forced under each
    expert's and each tuned topic's. Its `router` is None if the merge has none."""

    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        self.name, self.model, self.tokenizer = name, model, tokenizer
        self.config, self.experts = model.config, model.config.expert_names
        self.router = RouteQueue(self._route_prompts) if self.config.router else None
        # Texts to score are routed in turn, since each may have hundreds of sentences.
        self._scoring = asyncio.Lock()

    def names(self, key_experts: Collection[str] | None = None) -> list[str]:
        """Return the values that `model` may have, for a key that may use these experts or all."""
        forced = Allowed(self.config, key_experts).names
        return list(dict.fromkeys([self.name, *forced])) if self.router and forced else forced

    def forced(self, name: str | None, requested: Any, allowed: Allowed) -> Route | None:
        """Return the `requested` route, else the one called `name`, else None for the router's."""
        is_merge = name is None or (name == self.name and (self.router or name not in self.experts))
        if not allowed.experts or not (is_merge or name in allowed.names):
            raise self._unknown_model(name or self.name, allowed)
        if is_merge:
            if requested is None and not self.router:
                if len(allowed.experts) > 1 or not allowed.is_limited:
                    message = f"{self.name} has no router to choose an expert."
                    raise RequestError(f"{message} {self._choices(allowed)}", "model")
                [requested] = allowed.experts
            return None if requested is None else allowed.forced(requested)
        route = allowed.forced(name if requested is None else requested)
        if name not in self.experts and requested not in (None, name):
            raise field_error("route", f"`model` names {name}, and this does not.")
        if name in self.experts and route.weights[0, self.experts.index(name)] != 1:
            raise field_error("route", f"`model` names the expert {name}, and this does not.")
        return route

    async def routed(self, prompt: Prompt, allowed: Allowed) -> Route:
        """Return the router's choice among the experts that are allowed, with its reason."""
        assert self.router is not None
        route = await self.router.route(prompt)
        if route.probabilities is not None and not route.reasons:
            reason = reason_for(self.model, route, prompt.ids, self.tokenizer)
            route = replace(route, reasons=(reason,))
        return allowed.narrowed(route)

    async def for_scoring(self, ids: list[int], allowed: Allowed) -> list[tuple[Route, list[int]]]:
        """Return the routes under which forward() scores a text, each with its tokens' positions.

        The answer to a marked prompt takes that prompt's route. In bare text, a token's route
        depends only on the tokens before it.
        """
        async with self._scoring:
            stretches = await asyncio.to_thread(self._stretches, ids[:-1])
        return [
            (allowed.narrowed(route), sorted(column + 1 for column in columns))
            for _, route, columns in stretches
            if columns
        ]

    @contextmanager
    def _routing(self) -> Iterator[None]:
        # An offloaded model's lock comes first, as it does for every thread that takes both.
        with self.model.running(None), PAUSES.computing():
            yield

    def _route_prompts(self, prompts: list[Prompt]) -> Route:
        with self._routing():
            return self.model.route_prompts(prompts)

    def _stretches(self, ids: list[int]) -> list[Stretch]:
        with self._routing():
            reader = self.model.conversation_reader()
            marks = known_marks(reader, self.model.router.frames)
            turns = marked_prompts(reader, marks, reader.decode(ids))
            if any(islice(turns, MAX_SCORED_TURNS, None)):
                raise _too_many(f"{MAX_SCORED_TURNS} turns")
            spans = spans_of(reader, marks, ids, [], set())
            if sum(span.is_sentence for span in spans) > MAX_SCORED_SENTENCES:
                raise _too_many(f"{MAX_SCORED_SENTENCES} sentences")
            call = ForwardCall(self.model, {"input_ids": torch.tensor([ids])})
            return call.stretches(Text(0, [*range(len(ids))], ids, []), spans)

    def _unknown_model(self, name: str, allowed: Allowed) -> RequestError:
        if allowed.of_key is not None or name in Allowed(self.config).names:
            return allowed.refusal("model", name)
        message = f"Unknown model {reprlib.repr(name)}. {self._choices(allowed)}"
        return RequestError(message, "model", "model_not_found", 404)

    def _choices(self, allowed: Allowed) -> str:
        return f"Set `model` to one of: {some(self.names(allowed.experts), LISTED_NAMES)}."


def _too_many(limit: str) -> RequestError:
    message = f"A text that is scored under the router may have {limit}."
    return field_error("prompt", f"{message} Split it, or name an expert as the `model`.")
