"""Turns a request into a Generation: its route, and the form, end tokens and settings that the
route brings, all as generate() would choose them. No engine is involved."""

import asyncio
import reprlib
from dataclasses import replace
from typing import Any

from mediator_hf.runtime.configuration_mediator import SAMPLING_DEFAULTS
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.generation import stopping_arguments, token_set
from mediator_hf.runtime.routes import Route, resolve_route, speakers
from mediator_hf.runtime.sampling import sampling_arguments, whole_batch_arguments

from .api.prompting import ChatPrompt, fill_marks
from .api.requests import Body, CompletionBody, ConversationBody
from .api.settings import GREEDY_BELOW, Settings, token_ids
from .engines.engine import Generation
from .route_queue import RouteQueue

# What a request that sets no limit may write, unless the model's own default is larger.
NEW_TOKENS = 1024
# For a model whose config states no limit, such as one with ALiBi.
DEFAULT_CONTEXT = 32768


def _keep_no_words(tokenizer: Any) -> None:
    """A BPE tokenizer caches words in each thread that uses it, up to about 10 MB a thread. With
    our pool of threads, memory would rise with every new word for a long time."""
    model = getattr(getattr(tokenizer, "backend_tokenizer", tokenizer), "model", None)
    if resize := getattr(model, "_resize_cache", None):
        resize(0)


class Dispatcher:
    """Serves a stock model, under one name."""

    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        self.name, self.tokenizer, self.defaults = name, tokenizer, model.generation_config
        self.text_config = model.config.get_text_config()
        self.context = getattr(self.text_config, "max_position_embeddings", None) or DEFAULT_CONTEXT
        self.experts: list[str] = []
        self.expert_templates: list[str] = []
        self.fill_marks = fill_marks(tokenizer)
        # The first call may reset the tokenizer's padding, which threads cannot do at once.
        tokenizer("")
        _keep_no_words(tokenizer)

    @property
    def names(self) -> list[str]:
        """What `model` may be."""
        return [self.name]

    async def dispatch(self, body: Body) -> Generation:
        chosen = body.settings()
        self._check(body.model, chosen)
        prompt = await asyncio.to_thread(self._encode, body)
        generation = await self._assign(body.model, prompt, chosen)
        if isinstance(body, CompletionBody) and body.suffix and self.fill_marks:
            ends = [*generation.end_tokens, *self.fill_marks.end_tokens]
            return replace(generation, end_tokens=list(dict.fromkeys(ends)))
        return generation

    async def _assign(
        self, name: str | None, prompt: list[int], chosen: dict[str, Any]
    ) -> Generation:
        return self._generation(prompt, _as_asked(chosen, self.defaults.top_k), {}, self.name)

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
            prompt = self._encode_completion(body)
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
        text = ChatPrompt(self.tokenizer, body, self.expert_templates).text()
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _encode_completion(self, body: CompletionBody) -> list[int]:
        text = body.prompt
        if body.suffix:
            if not self.fill_marks:
                raise OptionError(f"suffix: {self.name} has no tokens for filling in the middle.")
            text = self.fill_marks.prompt(text, body.suffix)
        return self.tokenizer(text, verbose=False)["input_ids"]

    def _generation(
        self, prompt: list[int], chosen: dict[str, Any], route: dict[str, float], expert: str
    ) -> Generation:
        saved = {name: getattr(self.defaults, name, None) for name in Settings.model_fields}
        saved["max_new_tokens"] = max(NEW_TOKENS, saved["max_new_tokens"] or 0)
        if "max_length" in chosen and "max_new_tokens" not in chosen:
            saved["max_new_tokens"] = chosen["max_length"] - len(prompt)
            if chosen["max_length"] <= len(prompt):
                raise OptionError(f"max_length: the prompt alone has {len(prompt)} tokens.")
        given = {name: value for name, value in (saved | chosen).items() if value not in (None, [])}
        settings = SAMPLING_DEFAULTS | given
        # An expert that is greedy may have saved a temperature of 0, which cannot be sampled at.
        if settings["temperature"] < GREEDY_BELOW:
            settings |= {"temperature": 1.0, "do_sample": chosen.get("do_sample", False)}
        settings.pop("max_length", None)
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
            frequency_penalty=settings.pop("frequency_penalty", 0.0),
            presence_penalty=settings.pop("presence_penalty", 0.0),
            settings=settings,
        )


def _as_asked(chosen: dict[str, Any], saved_top_k: int | None) -> dict[str, Any]:
    """A request that asks for sampling gets no top_k but its own or the expert's. Where neither
    sets one, generate() would use 50."""
    return {"top_k": saved_top_k or 0} | chosen if chosen.get("do_sample") else chosen


class MergeDispatcher(Dispatcher):
    """Serves a merge under its own name, routed, and under each expert's."""

    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        super().__init__(name, model, tokenizer)
        self.config, self.reader = model.config, model.reader
        self.experts = list(self.config.expert_names)
        forms = filter(None, self.config.prompt_forms)
        self.expert_templates = [form["chat_template"] for form in forms if form["chat_template"]]
        self.router = RouteQueue(model.route) if self.config.router else None
        if self.reader is not None:
            _keep_no_words(self.reader.tokenizer)
        if (encoder := getattr(model.router, "encoder", None)) is not None:
            _keep_no_words(encoder.tokenizer)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name] * bool(self.router) + self.experts))

    async def _assign(
        self, name: str | None, prompt: list[int], chosen: dict[str, Any]
    ) -> Generation:
        forced = name in self.experts and not (name == self.name and self.router)
        if (request := chosen.get("route", name if forced else None)) is not None:
            route = resolve_route(request, self.experts, 1)
            if forced and route.weights[0, self.experts.index(str(name))] != 1:
                raise OptionError(f"route: `model` names the expert {name}, and this does not.")
        elif self.router:
            route = await self.router.route(prompt)
        else:
            raise OptionError(f"{self.name} has no router to choose an expert. {self._choices()}")
        return await asyncio.to_thread(self._follow, route, prompt, chosen)

    def _saved_top_k(self, expert: int) -> int | None:
        """Where experts differ, the merge's generation config holds a stand-in for theirs."""
        shared = self.config.shared_sampling
        if "top_k" in shared and self.defaults.top_k in (None, shared["top_k"]):
            return self.config.expert_sampling[expert].get("top_k")
        return self.defaults.top_k

    def _follow(self, route: Route, prompt: list[int], chosen: dict[str, Any]) -> Generation:
        config = self.config
        rows = speakers(route, config.fallback, config.fallback_blend)
        leader = rows[0][0]
        if config.reformat_prompts and (form := config.prompt_forms[leader]):
            reformatted = self.reader.reformatted(prompt, form)
            prompt = reformatted if len(reformatted) < self.context else prompt
        chosen = _as_asked(chosen, self._saved_top_k(leader))
        chosen = chosen | whole_batch_arguments(config, [leader], chosen, self.defaults)
        chosen = chosen | stopping_arguments(config.end_tokens, rows, chosen, self.defaults)
        chosen |= sampling_arguments(config, [leader], chosen, self.defaults)
        shares = sorted(
            zip(route.names, route.weights[0].tolist(), strict=True), key=lambda s: -s[1]
        )
        weights = {name: weight for name, weight in shares if weight}
        return self._generation(prompt, chosen, weights, self.experts[leader])
