"""One answer under way: an engine's tokens, read as the pieces of a message."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from .engine import Generation
from .parsing import CONTENT, TOOL_CALL, MessageParser, Piece
from .text import Detokenizer, StopStrings


class Answer:
    def __init__(
        self,
        generation: Generation,
        tokens: AsyncGenerator[int, None],
        tokenizer: Any,
        parser: MessageParser | None,
        keep_stop: bool,
    ) -> None:
        self.generation, self.tokens, self.parser = generation, tokens, parser
        # A parser's marks may be special tokens.
        self.text = Detokenizer(tokenizer, skip_special_tokens=parser is None)
        self.stop = StopStrings(generation.stop, cut=not keep_stop)
        # So may parts of a stop string, which the text would then lack.
        self.spelling = Detokenizer(tokenizer, skip_special_tokens=False)
        self.spelt_stop = StopStrings(generation.stop, cut=False)
        self.next_token: int | None = None
        self.first_token_time: float | None = None
        self.length = 0
        self.finish_reason: str | None = None

    async def start(self) -> None:
        """Wait for the first token, so that an engine's refusal can still set the status."""
        self.next_token = await anext(self.tokens, None)
        self.first_token_time = time.monotonic()

    async def pieces(self) -> AsyncIterator[Piece]:
        ended = called = False
        while (token := self.next_token) is not None:
            self.length += 1
            ended = token in self.generation.end_tokens
            if not (ended and self.parser):
                for piece in self._split(self.stop.feed(self.text.feed(token))):
                    called |= piece.kind == TOOL_CALL
                    yield piece
            if self.generation.stop:
                self.spelt_stop.feed(self.spelling.feed(token))
            if ended := ended or self.stop.found or self.spelt_stop.found:
                break
            self.next_token = await anext(self.tokens, None)
        await self.tokens.aclose()
        for piece in self._split(self.stop.feed(self.text.flush()) + self.stop.flush(), last=True):
            called |= piece.kind == TOOL_CALL
            yield piece
        self.finish_reason = "tool_calls" if called else "stop" if ended else "length"

    def _split(self, text: str, last: bool = False) -> list[Piece]:
        if self.parser:
            return self.parser.feed(text, last)
        return [Piece(CONTENT, text)] if text else []
