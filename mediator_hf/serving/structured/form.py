"""Describe the form that an answer must have, and write it as a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
# With free white space, a model that is unsure can write it for ever.
SPACING = {
    "whitespace_flexible": False,
    "item_separator": r",( |\n[ \t]{0,20})?",
    "key_separator": ": ?",
}


class Schema(NamedTuple):
    """A JSON `schema`. If it `is_lenient`, keywords that cannot be enforced are passed over."""

    schema: dict[str, Any]
    is_lenient: bool = False

    @property
    def lark(self) -> str:
        options = SPACING | {"lenient": self.is_lenient, "coerce_one_of": self.is_lenient}
        return f"%json {json.dumps(self.schema | {'x-guidance': options})}"


class Thinking(Enum):
    """Whether an answer starts with reasoning, which no schema applies to."""

    NEVER = auto()
    MAYBE = auto()
    BEGUN = auto()

    @classmethod
    def after(cls, prompt_end: str, can_think: bool) -> "Thinking":
        """Return what follows a prompt. A template may open the reasoning, or close it unused."""
        if prompt_end.rstrip().endswith(THINK):
            return cls.BEGUN
        return cls.MAYBE if can_think and not prompt_end.rstrip().endswith(END_THINK) else cls.NEVER


@dataclass(frozen=True)
class AnswerForm:
    """What a request's field `param` demands of its answer.

    Attributes:
        content: The schema of the content, if the answer may be JSON.
        free_text: True if the answer may be any text, which calls may follow.
        calls: The schema of the arguments of each tool that may be called, by its name.
    """

    param: str
    content: Schema | None = None
    free_text: bool = False
    calls: dict[str, Schema] = field(default_factory=dict)
    several_calls: bool = False
    thinking: Thinking = Thinking.NEVER

    @property
    def leaves_choice(self) -> bool:
        """True if the model decides whether to call a tool."""
        return bool(self.calls) and (self.free_text or self.content is not None)

    def breaks_calls(self, stop: str) -> bool:
        """Return whether a stop string is in the marks around a call, and so would cut each one."""
        marks = [CALL + call_head(name) for name in self.calls]
        return bool(marks) and any(stop in text for text in (*marks, f"}}\n{END_CALL}"))

    def lark(self, special_id: Callable[[str], int | None], end_tokens: Sequence[int]) -> str:
        """Return the grammar, in which one of `end_tokens` may follow a whole answer.

        `special_id` gives the id of a mark that is a special token, which no text can match.
        """

        def mark(text: str) -> str:
            return _literal(text) if (token := special_id(text)) is None else f"<[{token}]>"

        def text_through(rule: str, text: str) -> list[str]:
            """Define `rule` as any text up to and including the first such mark."""
            if special_id(text) is None:
                return [f"{rule}[lazy]: ANY {mark(text)}"]
            # Spelt with ordinary tokens, the mark would be read as one and not be held to a form.
            spelt = re.escape(text).replace("/", r"\/")
            return [
                f"{rule}: {rule.upper()} {mark(text)}",
                f"{rule.upper()}: ANY & ~/(?s:.*){spelt}(?s:.*)/",
            ]

        rules, answers = ["ANY: /(?s:.*)/"], []
        if self.content is not None:
            answers.append('" "? content')
            rules.append(f"content: {self.content.lark}")
        if self.free_text:
            answers += ["ANY" if special_id(CALL) is None else "TO_CALL", "to_call calls"]
            rules += text_through("to_call", CALL)
        elif self.calls:
            answers.append(f"{mark(CALL)} calls")
        if self.calls:
            more = f' ("\\n" {mark(CALL)} call)*' if self.several_calls else ""
            heads = (_literal(call_head(name)) for name in self.calls)
            one_of = " | ".join(f"{head} arguments{at}" for at, head in enumerate(heads))
            rules.append(f"calls: call{more}")
            rules.append(f'call: ({one_of}) "}}\\n" {mark(END_CALL)}')
            rules += [f"arguments{at}: {s.lark}" for at, s in enumerate(self.calls.values())]
        start = f"({' | '.join(answers)})"
        if self.thinking is not Thinking.NEVER:
            rules += text_through("thought", END_THINK)
            thought = 'thought "\\n"? "\\n"?'
            if self.thinking is Thinking.MAYBE:
                thought = f"({mark(THINK)} {thought})?"
            start = f"{thought} {start}"
        if end_tokens:
            start += f" <[{','.join(map(str, end_tokens))}]>?"
        return "\n".join([f"start: {start}", *rules])


def call_head(name: str) -> str:
    """Return what a call has between its opening mark and its arguments."""
    return f'\n{{"name": {json.dumps(name)}, "arguments": '


def _literal(text: str) -> str:
    return json.dumps(text)
