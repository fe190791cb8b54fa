"""Turn the body of a request into a Generation, as generate() would. No engine is involved."""

import asyncio
import reprlib
from dataclasses import replace
from typing import Any

from mediator_hf.runtime.configuration_mediator import SAMPLING_DEFAULTS
from mediator_hf.runtime.conversations import Prompt
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.preparation import Arguments, Request, prepare_request
from mediator_hf.runtime.routes import TOPIC_PREFIX, Route, resolve_route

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
        self.topics = [TOPIC_PREFIX + topic for topic in self.config.mixes]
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

    @property
    def names(self) -> list[str]:
        """The values that a request's `model` may have."""
        forced = self.experts + self.topics
        return list(dict.fromkeys([self.name, *forced])) if self.router else forced

    async def prepare(self, body: Body) -> Generation:
        chosen = body.settings()
        self._check(body.model, chosen)
        prompt = await asyncio.to_thread(self._encode, body)
        route = await self._route(body.model, prompt, chosen.get("route"))
        arguments = Arguments(chosen, self.model.generation_config)
        request = await asyncio.to_thread(
            prepare_request, self.model, route, arguments, prompt, self.context
        )
        if isinstance(body, CompletionBody) and body.suffix and self.fill_marks:
            ends = [*request.end_tokens, *self.fill_marks.end_tokens]
            request = replace(request, end_tokens=list(dict.fromkeys(ends)))
        return self._generation(route, request, chosen)

    def _check(self, name: str | None, chosen: dict[str, Any]) -> None:
        if name not in (None, self.name, *self.experts, *self.topics):
            raise OptionError(f"Unknown model {reprlib.repr(name)}. {self._choices()}")
        for setting, token in token_ids(chosen):
            if token >= (size := self.text_config.vocab_size):
                raise OptionError(f"{setting}: token {token} is not among the model's {size}.")

    def _choices(self) -> str:
        return f"Set `model` to one of: {', '.join(self.names)}."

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

    async def _route(self, name: str | None, prompt: Prompt, requested: Any) -> Route:
        """Return the `requested` route, else the one called `name`, else the router's."""
        if name in self.topics:
            if requested not in (None, name):
                raise OptionError(f"route: `model` names {name}, and this does not.")
            requested = name
        names_expert = name in self.experts and not (name == self.name and self.router)
        if requested is not None or names_expert:
            route = resolve_route(str(name) if requested is None else requested, self.config, 1)
            if names_expert and route.weights[0, self.experts.index(str(name))] != 1:
                raise OptionError(f"route: `model` names the expert {name}, and this does not.")
            return route
        if not self.router:
            raise OptionError(f"{self.name} has no router to choose an expert. {self._choices()}")
        return await self.router.route(prompt)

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
