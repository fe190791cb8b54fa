"""Write a request as the model's prompt, and refuse whatever the prompt would leave out."""

import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from jinja2 import TemplateError

from mediator_hf.runtime.errors import OptionError

from .errors import RequestError, field_error
from .fields import Json
from .requests import ConversationBody
from .tool_text import JSON_CALLS, is_tool_turn, uses_tools, with_tools_as_text

PROBE = "mediatorprobe{}x"
DEVELOPER_ROLE = re.compile(r"""["']developer["']""")
# The tokens that go before the text, before its suffix, and before the missing middle.
FILL_MARKS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    tuple(f"<\uff5cfim\u2581{name}\uff5c>" for name in ("begin", "hole", "end")),
)
# A middle ends as a document does, even in a model whose answers end with another token.
FILL_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>")


class FillMarks(NamedTuple):
    """The tokens with which a model fills in the middle of a text, and the ids that end that
    middle."""

    prefix: str
    suffix: str
    middle: str
    end_tokens: list[int]

    def prompt(self, before: str, after: str) -> str:
        """Return the prompt that asks for the text between `before` and `after`."""
        return f"{self.prefix}{before}{self.suffix}{after}{self.middle}"


def fill_marks(tokenizer: Any) -> FillMarks | None:
    """Return the tokenizer's fill-in-the-middle tokens, or None if it has no known set of them."""
    added = tokenizer.get_added_vocab()
    for prefix, suffix, middle in FILL_MARKS:
        if {prefix, suffix, middle} <= added.keys():
            ends = [
                added[token] for token in (*FILL_ENDS, prefix, suffix, middle) if token in added
            ]
            return FillMarks(prefix, suffix, middle, ends)
    return None


class RenderedChat(NamedTuple):
    """A conversation as the text of a prompt, and as the messages that the chat template saw.

    These differ from the request's messages where the template has no `developer` role, has room
    for only one system prompt, or knows no tools.

    Attributes:
        has_json_calls: True if the prompt asks for calls as JSON between <tool_call> marks.
        as_sent: The text and the messages without the server's words on tools, if it wrote any.
    """

    text: str
    messages: list[Json]
    has_json_calls: bool
    as_sent: tuple[str, list[Json]] | None = None


class ChatPrompt:
    """One request's conversation, to be written in the tokenizer's chat template.

    A template skips in silence what it has no place for. So it is also given marks in the place of
    the request's texts, and each mark must come out. `expert_templates` are the chat templates into
    which the prompt may be rewritten later.
    """

    def __init__(
        self, tokenizer: Any, body: ConversationBody, expert_templates: Sequence[str]
    ) -> None:
        self.tokenizer, self.body, self.expert_templates = tokenizer, body, expert_templates
        self.tools, self.variables = body.offered_tools, body.chat_template_kwargs or {}
        self.template = tokenizer.get_chat_template(tools=self.tools)

    def render(self) -> RenderedChat:
        """Write the first form of the conversation of which the template loses nothing."""
        self._check_variables()
        forms, has_json_calls = self._forms(), bool(JSON_CALLS.search(self.template))
        for messages in forms:
            try:
                text = self._complete_text(messages, self.tools)
                return RenderedChat(text, messages, has_json_calls)
            except OptionError as error:
                refusal = error
        for messages, role in product(forms, ("system", "user")):
            if uses_tools(messages, self.tools):
                with suppress(OptionError):
                    turns = with_tools_as_text(messages, self.tools, role)
                    text = self._complete_text(turns, None)
                    return RenderedChat(text, turns, True, (self._as_sent(messages), messages))
        raise refusal

    def _as_sent(self, messages: list[Json]) -> str:
        """Return as much of a conversation as a template without tools will write."""
        with suppress(OptionError):
            return self._render(messages, None)
        with suppress(OptionError):
            return self._render([turn for turn in messages if not is_tool_turn(turn)], None)
        return self._render(with_tools_as_text(messages, None, "system"), None)

    def _forms(self) -> list[list[Json]]:
        """Return the ways to pass the messages to a template, the most faithful first."""
        given = [message.model_dump(exclude_none=True) for message in self.body.conversation()]
        as_system = [
            message | {"role": "system"} if message["role"] == "developer" else message
            for message in given
        ]
        forms = [as_system]
        # A template that writes any role's name has not thereby taught its model this one.
        if given != as_system and DEVELOPER_ROLE.search(self.template):
            forms.insert(0, given)
        if sum(message["role"] == "system" for message in as_system) > 1:
            forms.append(_with_one_system_prompt(as_system))
        return forms

    def _check_variables(self) -> None:
        """Refuse the chat_template_kwargs that the template never reads, or that are not for it."""
        # One of these arguments is chat_template, and a client's template could loop for ever.
        arguments = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys()
        if taken := self.variables.keys() & (arguments - {"documents"}):
            raise field_error("chat_template_kwargs", f"It cannot set {', '.join(sorted(taken))}.")
        words = set(re.findall(r"\w+", self.template)) if self.variables else set()
        for name in sorted(self.variables.keys() - words):
            value = self.variables[name]
            # A merge in which no template can think does what this asks for anyway.
            turns_thinking_off = (name, value) == ("enable_thinking", False)
            is_used = any(name in template for template in self.expert_templates)
            if value is not None and (is_used or not turns_thinking_off):
                raise field_error(
                    "chat_template_kwargs", f"the chat template has no variable `{name[:64]}`."
                )

    def _complete_text(self, messages: list[Json], tools: list[Json] | None) -> str:
        """Return the prompt's text. Raise OptionError if the template leaves out any part."""
        text = self._render(messages, tools)
        places: dict[str, str] = {}

        def mark(place: str) -> str:
            places[probe := PROBE.format(len(places))] = place
            return probe

        def renamed(entry: Json, place: str) -> Json:
            return entry | {"function": entry["function"] | {"name": mark(place)}}

        tools = tools and [renamed(tool, "`tools`") for tool in tools]
        marked = [dict(message) for message in messages]
        for message in marked:
            place = f"a message with the role `{message['role'][:64]}`"
            # Many templates write a turn's calls in place of its words.
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [renamed(call, "`tool_calls`") for call in calls]
            elif message["content"]:
                message["content"] = mark(place)
            if message.get("name") and _names_matter(message["role"], messages):
                message["name"] = mark(f"the `name` of {place}")
        written = set(re.findall(PROBE.format(r"\d+"), self._render(marked, tools)))
        if lost := [place for probe, place in places.items() if probe not in written]:
            raise RequestError(
                f"The model's chat template has no place for {lost[0]}, so these messages cannot "
                "be read as they were sent.",
                self.body.prompt_field,
            )
        return text

    def _render(self, messages: list[Json], tools: list[Json] | None) -> str:
        goes_on = bool(self.body.continue_final_message)
        opens_answer = not goes_on and self.body.add_generation_prompt is not False
        ending = {"continue_final_message": goes_on, "add_generation_prompt": opens_answer}
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, **ending, **self.variables
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            message = f"The chat template refuses these messages: {str(error)[:500]}"
            raise RequestError(message, self.body.prompt_field) from error


def _names_matter(role: str, messages: list[Json]) -> bool:
    """Return whether the names on the turns of `role` tell their speakers apart.

    Agent frameworks name every turn, even where that says no more than the role does.
    """
    names = {m["name"].lower() for m in messages if m["role"] == role and m.get("name")}
    if role == "assistant":
        return len(names) > 1
    # A result's name only repeats that of its call.
    return role != "tool" and names != {role}


def _with_one_system_prompt(messages: list[Json]) -> list[Json]:
    system = [message for message in messages if message["role"] == "system"]
    joined: Json = {name: value for message in system for name, value in message.items()}
    joined["content"] = "\n\n".join(message["content"] for message in system)
    return [joined, *(message for message in messages if message["role"] != "system")]
