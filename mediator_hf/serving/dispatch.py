"""Turns a request into a Generation: its route, and the form, end tokens and settings that the
route brings, all as generate() would choose them. No engine is involved."""

import asyncio
import inspect
import reprlib
from typing import Any

from jinja2 import TemplateError

from mediator_hf.runtime.configuration_mediator import SAMPLING_DEFAULTS
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.generation import stopping_arguments, token_set
from mediator_hf.runtime.routes import Route, resolve_route, speakers
from mediator_hf.runtime.sampling import sampling_arguments, whole_batch_arguments

from .engine import Generation
from .requests import Body, CompletionBody, ConversationBody
from .route_queue import RouteQueue
from .settings import Settings, token_ids

# What a request that sets no limit may write, unless the model's own default is larger.
NEW_TOKENS = 1024
# For a model whose config states no limit, such as one with ALiBi.
DEFAULT_CONTEXT = 32768


class Dispatcher:
    """Serves a stock model, under one name."""

    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        self.name, self.tokenizer, self.defaults = name, tokenizer, model.generation_config
        self.text_config = model.config.get_text_config()
        self.context = getattr(self.text_config, "max_position_embeddings", None) or DEFAULT_CONTEXT
        self.experts: list[str] = []
        # The first call may reset the tokenizer's padding, which threads cannot do at once.
        tokenizer("")

    @property
    def names(self) -> list[str]:
        """What `model` may be."""
        return [self.name]

    async def dispatch(self, body: Body) -> Generation:
        chosen = body.settings()
        self._check(body.model, chosen)
        prompt = await asyncio.to_thread(self._encode, body)
        return await self._assign(body.model, prompt, chosen)

    async def _assign(
        self, name: str | None, prompt: list[int], chosen: dict[str, Any]
    ) -> Generation:
        return self._generation(prompt, chosen, {}, self.name)

    def _check(self, name: str | None, chosen: dict[str, Any]) -> None:
        if name not in (None, self.name, *self.experts):
            raise OptionError(f"Unknown model {reprlib.repr(name)}. {self._choices()}")
        for setting, token in token_ids(chosen):
            if token >= (size := self.text_config.vocab_size):
                raise OptionError(f"{setting}: token {token} is not among the model's {size}.")

    def _choices(self) -> str:
        return f"Set `model` to one of: {', '.join(self.names)}."

    def _encode(self, body: Body) -> list[int]:
        if isinstance(body, ConversationBody):
            prompt = self._encode_conversation(body)
        else:
            assert isinstance(body, CompletionBody)
            prompt = self.tokenizer(body.prompt, verbose=False)["input_ids"]
        if not prompt:
            raise OptionError("The prompt is empty.")
        if len(prompt) >= self.context:
            raise OptionError(
                f"The prompt has {len(prompt)} tokens, but the model's context holds "
                f"{self.context}, the answer included."
            )
        if max(prompt) >= self.text_config.vocab_size:
            raise OptionError(f"The prompt has token {max(prompt)}, which the model lacks.")
        return prompt

    def _encode_conversation(self, body: ConversationBody) -> list[int]:
        if not self.tokenizer.chat_template:
            raise OptionError(f"{self.name} has no chat template. Use /v1/completions.")
        variables, render = body.chat_template_kwargs or {}, self.tokenizer.apply_chat_template
        # Among them is chat_template, and a client's template could loop for ever.
        if own := variables.keys() & (inspect.signature(render).parameters.keys() - {"documents"}):
            raise OptionError(f"chat_template_kwargs cannot set {', '.join(sorted(own))}.")
        try:
            return render(
                [message.model_dump(exclude_none=True) for message in body.conversation()],
                tools=body.tools,
                add_generation_prompt=True,
                return_dict=True,
                tokenizer_kwargs={"verbose": False},
                **variables,
            )["input_ids"]
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise OptionError(f"The chat template refuses these messages: {error}") from error

    def _generation(
        self, prompt: list[int], chosen: dict[str, Any], route: dict[str, float], expert: str
    ) -> Generation:
        saved = {name: getattr(self.defaults, name, None) for name in Settings.model_fields}
        saved["max_new_tokens"] = max(NEW_TOKENS, saved["max_new_tokens"] or 0)
        given = {name: value for name, value in (saved | chosen).items() if value is not None}
        settings = SAMPLING_DEFAULTS | given
        settings.pop("route", None)
        stop = settings.pop("stop_strings", [])
        ends = settings.pop("eos_token_id", [])
        ends = ends if isinstance(ends, list) else sorted(token_set(ends))
        return Generation(
            prompt=prompt,
            route=route,
            expert=expert,
            max_new_tokens=min(settings.pop("max_new_tokens"), self.context - len(prompt)),
            end_tokens=[token for token in ends if 0 <= token < self.text_config.vocab_size],
            stop=[text for text in ([stop] if isinstance(stop, str) else stop) if text],
            seed=settings.pop("seed", None),
            settings=settings,
        )


class MergeDispatcher(Dispatcher):
    """Serves a merge under its own name, routed, and under each expert's."""

    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        super().__init__(name, model, tokenizer)
        self.config, self.reader = model.config, model.reader
        self.experts = list(self.config.expert_names)
        self.router = RouteQueue(model.route) if self.config.router else None

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name] * bool(self.router) + self.experts))

    async def _assign(
        self, name: str | None, prompt: list[int], chosen: dict[str, Any]
    ) -> Generation:
        forced = name in self.experts and not (name == self.name and self.router)
        if (request := name if forced else chosen.get("route")) is not None:
            route = resolve_route(request, self.experts, 1)
        elif self.router:
            route = await self.router.route(prompt)
        else:
            raise OptionError(f"{self.name} has no router to choose an expert. {self._choices()}")
        return await asyncio.to_thread(self._follow, route, prompt, chosen)

    def _follow(self, route: Route, prompt: list[int], chosen: dict[str, Any]) -> Generation:
        config = self.config
        rows = speakers(route, config.fallback, config.fallback_blend)
        leader = rows[0][0]
        if config.reformat_prompts and (form := config.prompt_forms[leader]):
            reformatted = self.reader.reformatted(prompt, form)
            prompt = reformatted if len(reformatted) < self.context else prompt
        chosen = chosen | whole_batch_arguments(config, [leader], chosen, self.defaults)
        chosen = chosen | stopping_arguments(config.end_tokens, rows, chosen, self.defaults)
        chosen |= sampling_arguments(config, [leader], chosen, self.defaults)
        shares = sorted(
            zip(route.names, route.weights[0].tolist(), strict=True), key=lambda s: -s[1]
        )
        weights = {name: weight for name, weight in shares if weight}
        return self._generation(prompt, chosen, weights, self.experts[leader])
