"""Read an engine's tokens as the pieces of a message."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

from mediator_hf.serving.engines.engine import Generation

from .parsing import CONTENT, TOOL_CALL, MessageParser, Piece
from .text import AnswerText


class Answer:
    """One answer under way. Call `start`, and then read `pieces` once.

    Attributes:
        parser: It finds reasoning and tool calls. Without one, all the text is content.
        one_call: If true, the answer ends with its first call of a tool.
        length: The number of tokens that have been read.
        finish_reason: Why the answer ended, in OpenAI's words, or None until it has.
    """

    def __init__(
        self,
        generation: Generation,
        tokens: AsyncGenerator[int, None],
        text: AnswerText,
        parser: MessageParser | None,
        one_call: bool,
    ) -> None:
        self.generation, self.tokens, self.text = generation, tokens, text
        self.parser, self.one_call, self.called = parser, one_call, False
        self.next_token: int | None = None
        self.first_token_time: float | None = None
        self.length = 0
        self.finish_reason: str | None = None

    async def start(self) -> None:
        """Wait for the first token, so that an engine's refusal can still set the status."""
        self.next_token = await anext(self.tokens, None)
        self.first_token_time = time.monotonic()

    async def pieces(self) -> AsyncIterator[Piece]:
        """Yield the message as it is written, and set `finish_reason` at its end."""
        ended = False
        while (token := self.next_token) is not None:
            self.length += 1
            ended = token in self.generation.end_tokens
            # A parser keeps special tokens, and would take the end token for content.
            if not (ended and self.parser):
                for piece in self._split(self.text.feed(token)):
                    yield piece
            if ended := ended or self.text.stopped or (self.one_call and self.called):
                break
            self.next_token = await anext(self.tokens, None)
        await self.tokens.aclose()
        for piece in self._split(self.text.flush(), last=True):
            yield piece
        if ended or self.text.stopped:
            self.finish_reason = "tool_calls" if self.called else "stop"
        else:
            self.finish_reason = "length"

    def _split(self, text: str, last: bool = False) -> Iterator[Piece]:
        if not self.parser:
            if text:
                yield Piece(CONTENT, text)
            return
        for piece in self.parser.feed(text, last):
            if self.one_call and self.called:
                return
            self.called |= piece.kind == TOOL_CALL
            yield piece
