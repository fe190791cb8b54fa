"""Turn the body of a request into a Generation, as generate() would. No engine is involved."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from mediator_hf.runtime.configuration_mediator import SAMPLING_DEFAULTS
from mediator_hf.runtime.conversations import Prompt
from mediator_hf.runtime.preparation import Arguments, Request, prepare_request
from mediator_hf.runtime.routes import Route

from .allowed import Allowed
from .api.errors import RequestError, field_error
from .api.fields import Json
from .api.parsing import MessageParser, Parser, json_calls_template, response_template
from .api.prompting import ChatPrompt, fill_marks
from .api.requests import Body, CompletionBody, ConversationBody
from .api.settings import GREEDY_BELOW, NEUTRAL, Settings, token_ids
from .choosing import RouteChooser
from .engines.engine import Generation
from .structured.form import END_THINK, AnswerForm, Thinking
from .structured.grammar import compiled
from .structured.parsing import FormParser
from .vocabulary import Vocabulary

# A request that sets no limit may write this much, unless the model's own default is larger.
NEW_TOKENS = 1024
# This is the context of a model whose config states no limit, such as one with ALiBi.
DEFAULT_CONTEXT = 32768
# An expert may have saved these, and they could leave a grammar no token or no single answer.
YIELD_TO_GRAMMAR = ("no_repeat_ngram_size", "min_new_tokens", "min_length", "num_beams")
# So many tokens at the end of a prompt show how the assistant's turn was opened.
OPENING_TOKENS = 64


class Encoded(NamedTuple):
    """A request's `prompt` in the tokenizer's own form.

    Attributes:
        routed: What the router reads, which lacks any words that the server has added.
        asked: The prompt as the columns of a labelled file.
        has_json_calls: True if the prompt asks for calls as JSON between <tool_call> marks.
    """

    prompt: Prompt
    routed: Prompt
    asked: Json
    has_json_calls: bool = False


@dataclass(frozen=True)
class Prepared(Generation):
    """A generation, with what the server needs to reply to it.

    Attributes:
        sent: The prompt's tokens as they were sent, before any expert's form.
        asked: The prompt as the columns of a labelled file.
        scoring: If the `sent` tokens are to be scored, each route with its tokens' positions.
        new_parser: It makes a parser for one answer, unless all the text is content.
    """

    sent: list[int] = field(default_factory=list)
    asked: Json = field(default_factory=dict)
    scoring: list[tuple[Generation, list[int]]] = field(default_factory=list)
    new_parser: Callable[[], Parser] | None = None


def _keep_no_words(tokenizer: Any) -> None:
    """A BPE tokenizer caches words in each thread that uses it, up to about 10 MB a thread. With
    our pool of threads, memory would rise with every new word for a long time."""
    model = getattr(getattr(tokenizer, "backend_tokenizer", tokenizer), "model", None)
    if resize := getattr(model, "_resize_cache", None):
        resize(0)


class Preparer:
    """Prepares requests for a merge that is served under `name`."""

    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        self.name, self.model, self.tokenizer = name, model, tokenizer
        self.config, self.text_config = model.config, model.config.get_text_config()
        self.context = getattr(self.text_config, "max_position_embeddings", None) or DEFAULT_CONTEXT
        forms = [expert.prompt_form for expert in self.config.experts if expert.prompt_form]
        templates = (form["chat_template"] for form in forms if form["chat_template"])
        self.expert_templates = list(dict.fromkeys(templates))
        self.fill_marks = fill_marks(tokenizer)
        self.response_template = response_template(tokenizer, self.text_config)
        self.vocabulary = Vocabulary(tokenizer, self.text_config.vocab_size)
        self.chooser = RouteChooser(name, model, tokenizer)
        # The first call may reset the tokenizer's padding, which threads cannot do at once.
        tokenizer("")
        _keep_no_words(tokenizer)
        for reader in (model.reader, getattr(model.router, "encoder", None)):
            if reader is not None:
                _keep_no_words(reader.tokenizer)

    async def prepare(self, body: Body, key_experts: Collection[str] | None = None) -> Prepared:
        """Route a request of one prompt among the experts that it and its key allow."""
        chosen, allowed = body.settings(), Allowed(self.config, key_experts, body.experts)
        self._check_tokens(chosen)
        forced = self.chooser.forced(body.model, chosen.get("route"), allowed)
        encoded = await asyncio.to_thread(self._encode, body)
        route = await self.chooser.routed(encoded.routed, allowed) if forced is None else forced
        arguments = Arguments(chosen, self.model.generation_config)
        request = await asyncio.to_thread(
            prepare_request, self.model, route, arguments, encoded.prompt, self.context
        )
        if isinstance(body, CompletionBody) and body.suffix and self.fill_marks:
            ends = [*request.end_tokens, *self.fill_marks.end_tokens]
            request = replace(request, end_tokens=list(dict.fromkeys(ends)))
        form = self._form(body, encoded, request)
        prepared = replace(
            self._generation(route, request, chosen, form),
            sent=encoded.prompt.ids,
            asked=encoded.asked,
            new_parser=self._parser(body, encoded, request, form),
        )
        if form is not None:
            _check_one_token_a_step(form.param, prepared)
            _check_stops(form, prepared)
            grammar = await compiled(form, self.vocabulary, prepared.end_tokens)
            prepared = replace(prepared, grammar=grammar, end_tokens=grammar.end_tokens)
        if (count := body.logprob_count) is not None:
            _check_one_token_a_step("logprobs", prepared)
            # Its first use is slow, and would otherwise hold up the event loop.
            await asyncio.to_thread(self.vocabulary.for_grammars)
            prepared = replace(prepared, logprobs=count)
            if isinstance(body, CompletionBody) and body.echo:
                prepared = replace(prepared, scoring=await self._scoring(prepared, allowed))
        return prepared

    def _check_tokens(self, chosen: dict[str, Any]) -> None:
        for setting, token in token_ids(chosen):
            if token >= (size := self.text_config.vocab_size):
                message = f"{setting}: token {token} is not among the model's {size}."
                raise RequestError(message, setting.split()[0])

    def _encode(self, body: Body) -> Encoded:
        if isinstance(body, ConversationBody):
            encoded = self._encode_conversation(body)
        else:
            assert isinstance(body, CompletionBody)
            encoded = self._encode_completion(body)
        self._check_prompt(encoded.prompt.ids, body.prompt_field)
        return encoded

    def _check_prompt(self, ids: list[int], param: str) -> None:
        if not ids:
            raise RequestError("The prompt is empty.", param)
        if len(ids) >= self.context:
            raise RequestError(
                f"The prompt has {len(ids)} tokens, but the model's context holds {self.context}, "
                "the answer included.",
                param,
                "context_length_exceeded",
            )
        if max(ids) >= self.text_config.vocab_size:
            raise RequestError(f"The prompt has token {max(ids)}, which the model lacks.", param)

    def _encode_conversation(self, body: ConversationBody) -> Encoded:
        if not self.tokenizer.chat_template:
            raise RequestError(f"{self.name} has no chat template. Use /v1/completions.", "model")

        def prompt(text: str, messages: list[Json]) -> Prompt:
            ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            return Prompt(ids, messages)

        chat = ChatPrompt(self.tokenizer, body, self.expert_templates).render()
        written = prompt(chat.text, chat.messages)
        routed = written if chat.as_sent is None else prompt(*chat.as_sent)
        asked: Json = {"messages": routed.messages}
        if body.offered_tools:
            asked["tools"] = body.offered_tools
        return Encoded(written, routed, asked, chat.has_json_calls)

    def _encode_completion(self, body: CompletionBody) -> Encoded:
        [text] = body.prompt
        if isinstance(text, list):
            self._check_prompt(text, "prompt")
            prompt, text = Prompt(text), self.tokenizer.decode(text)
            return Encoded(prompt, prompt, {"prompt": text})
        if body.suffix:
            if not self.fill_marks:
                raise field_error("suffix", f"{self.name} has no tokens for filling in the middle.")
            text = self.fill_marks.prompt(text, body.suffix)
        prompt = Prompt(self.tokenizer(text, verbose=False)["input_ids"])
        return Encoded(prompt, prompt, {"prompt": text})

    def _opening(self, request: Request) -> str:
        return self.tokenizer.decode((request.prompt or [])[-OPENING_TOKENS:])

    def _form(self, body: Body, encoded: Encoded, request: Request) -> AnswerForm | None:
        """Return the form that the answer must have, if any, with room for reasoning before it."""
        form = body.answer_form()
        if form is None or not isinstance(body, ConversationBody):
            return form
        if form.leaves_choice and not encoded.has_json_calls:
            raise field_error(
                form.param,
                "This model writes calls in a form that cannot be held to a schema while it "
                'chooses whether to make one. Set `tool_choice` to "required", a tool or "none".',
            )
        can_think = END_THINK in str(self.tokenizer.chat_template)
        return replace(form, thinking=Thinking.after(self._opening(request), can_think))

    def _parser(
        self, body: Body, encoded: Encoded, request: Request, form: AnswerForm | None
    ) -> Callable[[], Parser] | None:
        """Return what makes a parser of the answer's reasoning and calls, if it can have any."""
        if form is not None:
            return partial(FormParser, form)
        if not isinstance(body, ConversationBody):
            return None
        template = self.response_template
        if encoded.has_json_calls and body.offered_tools:
            is_own_form = encoded.routed is encoded.prompt
            template = template if template and is_own_form else json_calls_template()
        if not template:
            return None
        opening = self._opening(request)
        if body.continue_final_message:
            opening = self.tokenizer.decode(request.prompt)
        return partial(MessageParser, template, opening, body.tools, body.tool_choice != "none")

    async def _scoring(
        self, prepared: Prepared, allowed: Allowed
    ) -> list[tuple[Generation, list[int]]]:
        """Return what an engine needs to score every token that was sent but the first."""
        ids = prepared.sent
        if len(ids) < 2:
            return []
        routes = [(prepared.route, [*range(1, len(ids))])]
        if prepared.route.probabilities is not None:
            routes = await self.chooser.for_scoring(ids, allowed)
        return [(self._on(route, replace(prepared, prompt=ids)), at) for route, at in routes]

    def _on(self, route: Route, prepared: Prepared) -> Prepared:
        """Return the generation on this route, as its engine will run it."""
        topic = next(filter(self.config.is_tuned, route.topics), None)
        return replace(prepared, route=route, tuned_topic=topic)

    def _generation(
        self, route: Route, request: Request, chosen: dict[str, Any], form: AnswerForm | None
    ) -> Prepared:
        """Fill in all that neither the request nor its expert has set."""
        prompt, defaults = request.prompt or [], self.model.generation_config
        saved = {name: getattr(defaults, name, None) for name in Settings.model_fields}
        saved["max_new_tokens"] = max(NEW_TOKENS, saved["max_new_tokens"] or 0)
        if "max_length" in chosen and "max_new_tokens" not in chosen:
            saved["max_new_tokens"] = chosen["max_length"] - len(prompt)
            if chosen["max_length"] <= len(prompt):
                raise field_error("max_length", f"the prompt alone has {len(prompt)} tokens.")
        saved |= request.settings
        if form is not None:
            saved |= {name: NEUTRAL[name] for name in YIELD_TO_GRAMMAR if saved[name]}
            saved["stop_strings"] = None
        given = {name: value for name, value in (saved | chosen).items() if value not in (None, [])}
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
        prepared = Prepared(
            prompt=prompt,
            route=route,
            max_new_tokens=min(settings.pop("max_new_tokens"), self.context - len(prompt)),
            end_tokens=[t for t in request.end_tokens if 0 <= t < self.text_config.vocab_size],
            stop=[text for text in ([stop] if isinstance(stop, str) else stop) if text],
            seed=settings.pop("seed", None),
            frequency_penalty=settings.pop("frequency_penalty", 0.0),
            presence_penalty=settings.pop("presence_penalty", 0.0),
            settings=settings,
        )
        return self._on(route, prepared)


def _check_stops(form: AnswerForm, generation: Generation) -> None:
    """Refuse a stop string under which a forced call could never be written."""
    if not form.leaves_choice and (stop := next(filter(form.breaks_calls, generation.stop), None)):
        message = f"{stop!r} is among the marks of a call, so it would end the forced call early."
        raise field_error("stop", message)


def _check_one_token_a_step(param: str, generation: Generation) -> None:
    """Refuse a field that follows one answer token by token, if the settings try several."""
    for name, most in (("num_beams", 1), ("prompt_lookup_num_tokens", 0)):
        if generation.settings.get(name, most) > most:
            raise field_error(param, f"It cannot be used with {name}. Set that to {most}.")
