"""Read an engine's tokens as the pieces of a message."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

from mediator_hf.serving.engines.engine import ScoredToken
from mediator_hf.serving.preparation import Prepared

from .parsing import CONTENT, TOOL_CALL, Piece
from .requests import Body, ConversationBody
from .text import AnswerText


class Answer:
    """One answer under way. Call `start`, and then read `pieces` once.

    Attributes:
        parser: It finds reasoning and tool calls. Without one, all the text is content.
        one_call: If true, the answer ends with its first call of a tool.
        length: The number of tokens that have been read.
        prompt_scores: The prompt's tokens but the first, if the request wants them scored.
        finish_reason: Why the answer ended, in OpenAI's words, or None until it has.
    """

    def __init__(
        self, body: Body, generation: Prepared, tokens: AsyncGenerator[int, None], tokenizer: Any
    ) -> None:
        self.generation, self.tokens = generation, tokens
        self.parser = generation.new_parser() if generation.new_parser else None
        chat = body if isinstance(body, ConversationBody) else None
        self.text = AnswerText(
            tokenizer,
            generation.stop,
            keep_stop=bool(body.include_stop_str_in_output),
            # A parser's marks may be special tokens.
            skip_special_tokens=self.parser is None,
            continues=generation.prompt if chat is None or chat.continue_final_message else (),
        )
        self.one_call, self.called = chat is not None and chat.parallel_tool_calls is False, False
        self.next_token: int | None = None
        self.first_token_time: float | None = None
        self.length = 0
        self.prompt_scores: list[ScoredToken] = []
        self.finish_reason: str | None = None
        self._scores: list[ScoredToken] = []
        # lm-eval counts on a score for every token of a text. A message has no end token.
        self._scores_end_token = chat is None

    async def start(self) -> None:
        """Wait for the first token, so that an engine's refusal can still set the status."""
        if self.generation.max_new_tokens:
            self.next_token = await anext(self.tokens, None)
            self.first_token_time = time.monotonic()

    async def pieces(self) -> AsyncIterator[Piece]:
        """Yield the message as it is written, and set `finish_reason` at its end."""
        ended = False
        while (token := self.next_token) is not None:
            self.length += 1
            ended = token in self.generation.end_tokens
            if isinstance(token, ScoredToken) and (self._scores_end_token or not ended):
                self._scores.append(token)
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

    def take_scores(self) -> list[ScoredToken]:
        """Return the scored tokens that have been read since the last call."""
        scores, self._scores = self._scores, []
        return scores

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
