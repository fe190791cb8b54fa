"""Split an answer that was held to a form into reasoning, content and calls.

A family's own parser would not do, since it looks for its marks inside the strings of the JSON.
"""

import json
from collections.abc import Callable, Iterator

from mediator_hf.serving.api.parsing import CONTENT, REASONING, TOOL_CALL, Piece

from .form import CALL, END_CALL, END_THINK, THINK, AnswerForm, Thinking, call_head

# It only finds the end of the arguments, which are passed on as they were written.
SKIPPER = json.JSONDecoder(parse_int=str, parse_float=str)


class FormParser:
    """A parser that takes an answer's text as it arrives, and returns `Piece`s.

    `stage` is the method that reads the `pending` text. It leaves what it cannot yet be sure of.
    """

    def __init__(self, form: AnswerForm) -> None:
        self.form, self.pending, self.last, self.has_thought = form, "", False, False
        first = {Thinking.NEVER: self._answer, Thinking.MAYBE: self._opening}
        self.stage: Callable[[], Iterator[Piece]] = first.get(form.thinking, self._thought)

    def feed(self, text: str, last: bool = False) -> list[Piece]:
        """Return the pieces that `text` completes. With `last`, return all that are left."""
        self.pending, self.last = self.pending + text, last
        return [piece for piece in self.stage() if piece.text]

    def _go_to(self, stage: Callable[[], Iterator[Piece]]) -> Iterator[Piece]:
        self.stage = stage
        return stage()

    def _may_become(self, mark: str) -> bool:
        return not self.last and mark.startswith(self.pending)

    def _text_before(self, mark: str) -> str:
        """Take the text up to a mark, or up to where one may have begun, less its last spaces."""
        end = self.pending.find(mark)
        if end < 0 and self.last:
            text, self.pending = self.pending, ""
            return text
        if end < 0:
            starts = range(max(len(self.pending) - len(mark), 0), len(self.pending) + 1)
            end = next(at for at in starts if mark.startswith(self.pending[at:]))
        text = self.pending[:end].rstrip()
        self.pending = self.pending[len(text) :]
        return text

    def _opening(self) -> Iterator[Piece]:
        if self.pending.startswith(THINK):
            self.pending = self.pending.removeprefix(THINK)
            yield from self._go_to(self._thought)
        elif not self._may_become(THINK):
            yield from self._go_to(self._answer)

    def _thought(self) -> Iterator[Piece]:
        text = self._text_before(END_THINK)
        yield Piece(REASONING, text if self.has_thought else text.lstrip())
        self.has_thought |= bool(text)
        if END_THINK in self.pending:
            self.pending = self.pending.partition(END_THINK)[2]
            yield from self._go_to(self._answer)

    def _answer(self) -> Iterator[Piece]:
        self.pending = self.pending.lstrip()
        if self.pending:
            is_json = self.form.content is not None and not self.pending.startswith(CALL[0])
            yield from self._go_to(self._json if is_json else self._text)

    def _json(self) -> Iterator[Piece]:
        text, self.pending = self.pending, ""
        yield Piece(CONTENT, text)

    def _text(self) -> Iterator[Piece]:
        yield Piece(CONTENT, self._text_before(CALL))
        if CALL in self.pending:
            yield from self._go_to(self._calls)

    def _calls(self) -> Iterator[Piece]:
        while END_CALL in self.pending and (call := self._call()):
            yield call
        if self.last:
            # As for any other answer, a call that is cut short is content.
            yield Piece(CONTENT, self.pending.lstrip())

    def _call(self) -> Piece | None:
        """Take the call that starts the pending text, if it is whole."""
        text, closing = self.pending.lstrip().removeprefix(CALL), f"}}\n{END_CALL}"
        for name in self.form.calls:
            if text.startswith(head := call_head(name)):
                try:
                    _, end = SKIPPER.raw_decode(text, len(head))
                except (ValueError, RecursionError):
                    return None
                if text.startswith(closing, end):
                    self.pending = text[end + len(closing) :]
                    return Piece(TOOL_CALL, text[len(head) : end], name)
        return None
