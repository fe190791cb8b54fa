"""Split an answer into content, reasoning and tool calls, by the base family's conventions."""

import json
from collections.abc import Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from transformers.cli.serving.utils import get_response_template
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from mediator_hf.serving.structured.form import CALL, END_CALL

CONTENT, REASONING, TOOL_CALL = "content", "reasoning_content", "tool_calls"
# The kind of each field that templates name.
KINDS = {
    "content": CONTENT,
    "tool_calls": TOOL_CALL,
    **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), REASONING),
}


class Piece(NamedTuple):
    """Some content or reasoning, or one whole call of the tool `name`, with JSON as its text."""

    kind: str
    text: str
    name: str = ""


class Parser(Protocol):
    """What splits one answer's text as it arrives."""

    def feed(self, text: str, last: bool = False) -> list[Piece]:
        """Return the pieces that `text` completes. With `last`, return all that are left."""


@cache
def json_calls_template() -> Any:
    """Return the response template of an answer whose calls are JSON between <tool_call> marks."""
    calls = {"open_pattern": rf"\s*{CALL}", "close": END_CALL, "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": calls, "content": {"content": "text"}}
    # No prompt opens a call, so none need be read.
    return load_response_template({"start_anchor_pattern": "(?!)", "fields": fields})


def response_template(tokenizer: Any, text_config: Any) -> Any:
    """Return the tokenizer's response template, or transformers' for the family, or None."""
    # Some versions want the model here, and others its config.
    either = SimpleNamespace(config=text_config, model_type=text_config.model_type)
    template = get_response_template(tokenizer, either)
    return template and load_response_template(template)


class MessageParser:
    """A parser that takes an answer's text as it arrives, and returns `Piece`s.

    Everything is content from the first thing that cannot be parsed, such as a call that is cut
    short. Without `may_call`, a call counts as such a thing. `prompt` is the end of the prompt.
    """

    def __init__(
        self, template: Any, prompt: str, tools: list[dict[str, Any]] | None, may_call: bool
    ) -> None:
        self.may_call = may_call
        # The prompt may have opened the reasoning. In an expert's form it may have no such marks.
        prefix = prompt if template.start_anchor_re.search(prompt) else ""
        try:
            self.parser = ResponseParser(template, prefix=prefix, tools=tools)
        except ValueError:
            self.parser = ResponseParser(template, prefix="", tools=tools)
        # The text that no piece has accounted for yet.
        self.pending = ""
        # White space around reasoning and calls is layout.
        self.kind, self.at_start, self.space = CONTENT, False, ""

    def feed(self, text: str, last: bool = False) -> list[Piece]:
        """Return the pieces that `text` completes. With `last`, return all that are left."""
        self.pending += text
        pieces: list[Piece] = []
        if self.parser is not None:
            try:
                pieces.extend(self._pieces(self.parser.feed(text)))
                if last:
                    pieces.extend(self._pieces(self.parser.finalize()[1]))
                return pieces
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
                self.parser = None
        rest, self.pending = self.pending, ""
        return [*pieces, Piece(CONTENT, rest)] if rest else pieces

    def _pieces(self, events: list[dict[str, Any]]) -> Iterator[Piece]:
        for event in events:
            kind = KINDS.get(event["field"])
            if event["type"] == "region_chunk" and kind in (CONTENT, REASONING):
                self.pending = self.pending.partition(event["text"])[2]
                if text := self._trimmed(kind, event["text"]):
                    yield Piece(kind, text)
            elif event["type"] == "region_close" and kind != CONTENT:
                if kind == TOOL_CALL:
                    if not self.may_call:
                        raise ValueError("The request allows no calls.")
                    calls = event["value"]
                    calls = calls if isinstance(calls, list) else [calls]
                    # All are read before any is passed on, since a later one may be malformed.
                    yield from [_call(call) for call in calls]
                self.pending, self.at_start, self.space = "", True, ""

    def _trimmed(self, kind: str, text: str) -> str:
        """Strip the space that opens a region, and hold back any that may end the reasoning."""
        self.at_start |= kind != self.kind
        self.kind = kind
        text = text.lstrip() if self.at_start else self.space + text
        self.at_start &= not text
        kept = text.rstrip() if kind == REASONING else text
        self.space = text[len(kept) :]
        return kept


def _call(call: dict[str, Any]) -> Piece:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if not isinstance(name, str):
        raise TypeError("A tool's name is a string.")
    return Piece(
        TOOL_CALL, arguments if isinstance(arguments, str) else json.dumps(arguments), name
    )
