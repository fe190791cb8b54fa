"""Write an answer as a chat or text completion, whole or as a stream of events."""

import time
from collections.abc import AsyncIterator
from typing import Any

from .answer import Answer
from .errors import Failure
from .fields import Json
from .parsing import CONTENT, REASONING, TOOL_CALL, Piece
from .route_fields import route_fields


class Reply:
    """An answer in the form of one endpoint. A caller uses either `whole` or `events`.

    Attributes:
        head: The fields that every reply and every chunk has: those `about` the version, and
            those of the route.
        last_event: The text that ends a stream.
    """

    last_event = ""

    def __init__(self, request_id: str, about: Json, body: Any, answer: Answer) -> None:
        self.id, self.body, self.answer, self.created = request_id, body, answer, int(time.time())
        self.head = about | route_fields(answer.generation, bool(body.explain_route))

    async def whole(self) -> Json:
        """Wait for the whole answer, and return the reply's JSON."""
        raise NotImplementedError

    def events(self) -> AsyncIterator[Json]:
        """Yield the JSON of each event of a stream."""
        raise NotImplementedError

    def failure(self, failure: Failure) -> list[Json]:
        """Return the events that end a stream that has failed."""
        return [failure.body]

    def call_id(self, index: int) -> str:
        """Return the id of this reply's tool call number `index`."""
        return f"{self.id}_tool_call_{index}"


class CompletionReply(Reply):
    """The reply of /v1/completions."""

    whole_object = chunk_object = "text_completion"
    last_event = "data: [DONE]\n\n"

    async def whole(self) -> Json:
        choice = self._choice([piece async for piece in self.answer.pieces()])
        reply = self._envelope(choice, self.answer.finish_reason)
        return reply | {"object": self.whole_object, "usage": self._usage()}

    async def events(self) -> AsyncIterator[Json]:
        async for delta in self._deltas():
            yield self._envelope(delta, self.answer.finish_reason)
        if self.body.stream_options and self.body.stream_options.include_usage:
            yield self._envelope({}, None) | {"choices": [], "usage": self._usage()}

    def _choice(self, pieces: list[Piece]) -> Json:
        return {"text": "".join(piece.text for piece in pieces)}

    async def _deltas(self) -> AsyncIterator[Json]:
        async for piece in self.answer.pieces():
            yield {"text": piece.text}
        yield {"text": ""}

    def _envelope(self, choice: Json, finish_reason: str | None) -> Json:
        choices = [{"index": 0, **choice, "finish_reason": finish_reason}]
        about = {"id": self.id, "object": self.chunk_object, "created": self.created}
        return about | self.head | {"choices": choices}

    def _usage(self) -> Json:
        read, written = len(self.answer.generation.prompt), self.answer.length
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


class ChatReply(CompletionReply):
    """The reply of /v1/chat/completions, which has a message in the place of the text."""

    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _choice(self, pieces: list[Piece]) -> Json:
        def of(kind: str) -> list[Piece]:
            return [piece for piece in pieces if piece.kind == kind]

        message: Json = {
            "role": "assistant",
            "content": "".join(piece.text for piece in of(CONTENT)),
        }
        if reasoning := of(REASONING):
            message["reasoning_content"] = "".join(piece.text for piece in reasoning)
        if calls := of(TOOL_CALL):
            message["tool_calls"] = [self._call(*numbered) for numbered in enumerate(calls)]
        return {"message": message}

    async def _deltas(self) -> AsyncIterator[Json]:
        yield {"delta": {"role": "assistant"}}
        calls = 0
        async for piece in self.answer.pieces():
            if piece.kind == TOOL_CALL:
                yield {"delta": {"tool_calls": [{"index": calls, **self._call(calls, piece)}]}}
                calls += 1
            else:
                yield {"delta": {piece.kind: piece.text}}
        yield {"delta": {}}

    def _call(self, index: int, piece: Piece) -> Json:
        function = {"name": piece.name, "arguments": piece.text}
        return {"id": self.call_id(index), "type": "function", "function": function}
