"""Turn the body of a request into a Generation, as generate() would. No engine is involved."""

import asyncio
import reprlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from mediator_hf.runtime.configuration_mediator import SAMPLING_DEFAULTS
from mediator_hf.runtime.conversations import Prompt
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.preparation import Arguments, Request, prepare_request
from mediator_hf.runtime.routes import Reason, Route

from .allowed import Allowed
from .api.errors import RequestError, field_error
from .api.prompting import ChatPrompt, fill_marks
from .api.requests import Body, CompletionBody, ConversationBody
from .api.settings import GREEDY_BELOW, Settings, token_ids
from .engines.engine import Generation
from .route_queue import RouteQueue

# A request that sets no limit may write this much, unless the model's own default is larger.
NEW_TOKENS = 1024
# This is the context of a model whose config states no limit, such as one with ALiBi.
DEFAULT_CONTEXT = 32768


def _keep_no_words(tokenizer: Any) -> None:
    """A BPE tokenizer caches words in each thread that uses it, up to about 10 MB a thread. With
    our pool of threads, memory would rise with every new word for a long time."""
    model = getattr(getattr(tokenizer, "backend_tokenizer", tokenizer), "model", None)
    if resize := getattr(model, "_resize_cache", None):
        resize(0)


class Preparer:
    """Prepares requests for a merge, which is routed under its own `name` and forced under each
    expert's and each tuned topic's."""

    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        self.name, self.model, self.tokenizer = name, model, tokenizer
        self.config, self.text_config = model.config, model.config.get_text_config()
        self.context = getattr(self.text_config, "max_position_embeddings", None) or DEFAULT_CONTEXT
        self.experts = self.config.expert_names
        forms = [expert.prompt_form for expert in self.config.experts if expert.prompt_form]
        self.expert_templates = [form["chat_template"] for form in forms if form["chat_template"]]
        self.fill_marks = fill_marks(tokenizer)
        self.router = RouteQueue(model.route_prompts) if self.config.router else None
        # The first call may reset the tokenizer's padding, which threads cannot do at once.
        tokenizer("")
        _keep_no_words(tokenizer)
        for reader in (model.reader, getattr(model.router, "encoder", None)):
            if reader is not None:
                _keep_no_words(reader.tokenizer)

    def names(self, key_experts: Collection[str] | None = None) -> list[str]:
        """Return the values that `model` may have, for a key that may use these experts or all."""
        forced = Allowed(self.config, key_experts).names
        return list(dict.fromkeys([self.name, *forced])) if self.router and forced else forced

    async def prepare(self, body: Body, key_experts: Collection[str] | None = None) -> Generation:
        """Route a request among the experts that it and its key allow, and complete it."""
        chosen, allowed = body.settings(), Allowed(self.config, key_experts, body.experts)
        self._check_tokens(chosen)
        route = self._forced_route(body.model, chosen.get("route"), allowed)
        prompt = await asyncio.to_thread(self._encode, body)
        if route is None:
            route = await self._routers_choice(prompt, allowed)
        arguments = Arguments(chosen, self.model.generation_config)
        request = await asyncio.to_thread(
            prepare_request, self.model, route, arguments, prompt, self.context
        )
        if isinstance(body, CompletionBody) and body.suffix and self.fill_marks:
            ends = [*request.end_tokens, *self.fill_marks.end_tokens]
            request = replace(request, end_tokens=list(dict.fromkeys(ends)))
        return self._generation(route, request, chosen)

    def _check_tokens(self, chosen: dict[str, Any]) -> None:
        for setting, token in token_ids(chosen):
            if token >= (size := self.text_config.vocab_size):
                raise OptionError(f"{setting}: token {token} is not among the model's {size}.")

    def _encode(self, body: Body) -> Prompt:
        if isinstance(body, ConversationBody):
            prompt = self._encode_conversation(body)
        else:
            assert isinstance(body, CompletionBody)
            prompt = self._encode_completion(body)
        if not prompt.ids:
            raise OptionError("The prompt is empty.")
        if len(prompt.ids) >= self.context:
            raise OptionError(
                f"The prompt has {len(prompt.ids)} tokens, but the model's context holds "
                f"{self.context}, the answer included."
            )
        if max(prompt.ids) >= self.text_config.vocab_size:
            raise OptionError(f"The prompt has token {max(prompt.ids)}, which the model lacks.")
        return prompt

    def _encode_conversation(self, body: ConversationBody) -> Prompt:
        if not self.tokenizer.chat_template:
            raise OptionError(f"{self.name} has no chat template. Use /v1/completions.")
        chat = ChatPrompt(self.tokenizer, body, self.expert_templates).render()
        ids = self.tokenizer(chat.text, add_special_tokens=False, verbose=False)["input_ids"]
        return Prompt(ids, chat.messages)

    def _encode_completion(self, body: CompletionBody) -> Prompt:
        text = body.prompt
        if body.suffix:
            if not self.fill_marks:
                raise OptionError(f"suffix: {self.name} has no tokens for filling in the middle.")
            text = self.fill_marks.prompt(text, body.suffix)
        return Prompt(self.tokenizer(text, verbose=False)["input_ids"])

    def _forced_route(self, name: str | None, requested: Any, allowed: Allowed) -> Route | None:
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

    def _unknown_model(self, name: str, allowed: Allowed) -> RequestError:
        if allowed.of_key is not None or name in Allowed(self.config).names:
            return allowed.refusal("model", name)
        message = f"Unknown model {reprlib.repr(name)}. {self._choices(allowed)}"
        return RequestError(message, "model", "model_not_found", 404)

    def _choices(self, allowed: Allowed) -> str:
        return f"Set `model` to one of: {', '.join(self.names(allowed.experts))}."

    async def _routers_choice(self, prompt: Prompt, allowed: Allowed) -> Route:
        assert self.router is not None
        route = await self.router.route(prompt)
        if route.probabilities is not None and not route.reasons:
            route = replace(route, reasons=(self._token_routers_reason(route, prompt),))
        return allowed.narrowed(route)

    def _token_routers_reason(self, route: Route, prompt: Prompt) -> Reason:
        """Return a reason for the route of a router that reads tokens, and so gives none."""
        router, [topic] = self.model.router, route.topics
        read = self.tokenizer.decode(router.tokens(prompt.ids), skip_special_tokens=True).strip()
        fell_back = topic not in router.experts
        why = "no expert is close" if fell_back else f"it is like the prompts of {topic}"
        return Reason(topic, read, -1, fell_back, why)

    def _generation(self, route: Route, request: Request, chosen: dict[str, Any]) -> Generation:
        """Fill in all that neither the request nor its expert has set."""
        prompt, defaults = request.prompt or [], self.model.generation_config
        saved = {name: getattr(defaults, name, None) for name in Settings.model_fields}
        saved["max_new_tokens"] = max(NEW_TOKENS, saved["max_new_tokens"] or 0)
        if "max_length" in chosen and "max_new_tokens" not in chosen:
            saved["max_new_tokens"] = chosen["max_length"] - len(prompt)
            if chosen["max_length"] <= len(prompt):
                raise OptionError(f"max_length: the prompt alone has {len(prompt)} tokens.")
        merged = saved | request.settings | chosen
        given = {name: value for name, value in merged.items() if value not in (None, [])}
        if chosen.get("do_sample"):
            # A client that asks for sampling does not expect generate()'s top_k of 50.
            given.setdefault("top_k", 0)
        settings = SAMPLING_DEFAULTS | given
        # An expert that is greedy may have saved a temperature of 0, which cannot be sampled at.
        if settings["temperature"] < GREEDY_BELOW:
            settings |= {"temperature": 1.0, "do_sample": chosen.get("do_sample", False)}
        for name in ("max_length", "route", "eos_token_id"):
            settings.pop(name, None)
        stop = settings.pop("stop_strings", [])
        return Generation(
            prompt=prompt,
            route=route,
            max_new_tokens=min(settings.pop("max_new_tokens"), self.context - len(prompt)),
            end_tokens=[t for t in request.end_tokens if 0 <= t < self.text_config.vocab_size],
            stop=[text for text in ([stop] if isinstance(stop, str) else stop) if text],
            seed=settings.pop("seed", None),
            frequency_penalty=settings.pop("frequency_penalty", 0.0),
            presence_penalty=settings.pop("presence_penalty", 0.0),
            settings=settings,
            tuned_topic=next(filter(self.config.is_tuned, route.topics), None),
        )
