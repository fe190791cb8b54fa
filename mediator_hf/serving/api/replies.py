"""Write answers as a chat or text completion, whole or as a stream of events."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from mediator_hf.serving.concurrency import all_of, interleaved
from mediator_hf.serving.version import Version

from .answer import Answer
from .errors import Failure
from .fields import Json
from .logprobs import TextLogprobs, chat_logprobs
from .parsing import CONTENT, REASONING, TOOL_CALL, Piece
from .route_fields import route_fields


class Reply:
    """A request's `answers` in the form of one endpoint. A caller uses `whole` or `events`.

    Each of the request's prompts has `body.answer_count` answers in a row.

    Attributes:
        about: The fields that name the version.
        routes: For each answer, the fields that name its route.
        last_event: The text that ends a stream.
    """

    last_event = ""

    def __init__(self, request_id: str, version: Version, body: Any, answers: list[Answer]) -> None:
        self.id, self.body, self.answers, self.created = request_id, body, answers, int(time.time())
        self.about, self.vocabulary = version.about, version.preparer.vocabulary
        self.routes = [route_fields(a.generation, bool(body.explain_route)) for a in answers]

    async def whole(self) -> Json:
        """Wait for all the answers, and return the reply's JSON."""
        raise NotImplementedError

    def events(self) -> AsyncGenerator[Json, None]:
        """Yield the JSON of each event of a stream."""
        raise NotImplementedError

    def failure(self, failure: Failure) -> list[Json]:
        """Return the events that end a stream that has failed."""
        return [failure.body]

    def call_id(self, number: int, index: int = 0) -> str:
        """Return the id of tool call `number` in the answer with this `index`."""
        return f"{self.id}_tool_call_{number}" + (f"_{index}" if index else "")


class ChoicesReply(Reply):
    """A reply that has a choice for each answer."""

    whole_object: str
    chunk_object: str
    last_event = "data: [DONE]\n\n"

    async def whole(self) -> Json:
        choices = await all_of([self._whole_choice(index) for index in range(len(self.answers))])
        return self._envelope(0, choices) | {"object": self.whole_object, "usage": self._usage()}

    async def events(self) -> AsyncGenerator[Json, None]:
        streams = [self._chunks(index) for index in range(len(self.answers))]
        async with aclosing(interleaved(streams)) as chunks:
            async for chunk in chunks:
                yield chunk
        if self.body.stream_options and self.body.stream_options.include_usage:
            yield self._envelope(0, []) | {"usage": self._usage()}

    async def _choice(self, index: int) -> Json:
        """Read a whole answer, and return the fields that its choice has in this endpoint."""
        raise NotImplementedError

    def _deltas(self, index: int) -> AsyncGenerator[Json, None]:
        """Yield the same for each chunk of an answer."""
        raise NotImplementedError

    async def _whole_choice(self, index: int) -> Json:
        choice = self._numbered(index, await self._choice(index))
        has_several_prompts = len(self.answers) > self.body.answer_count
        return choice | self.routes[index] if has_several_prompts else choice

    async def _chunks(self, index: int) -> AsyncGenerator[Json, None]:
        async for delta in self._deltas(index):
            yield self._envelope(index, [self._numbered(index, delta)])

    def _numbered(self, index: int, fields: Json) -> Json:
        reason = self.answers[index].finish_reason
        return {"index": index, "logprobs": None, **fields, "finish_reason": reason}

    def _envelope(self, index: int, choices: list[Json]) -> Json:
        head = {"id": self.id, "object": self.chunk_object, "created": self.created}
        return head | self.about | self.routes[index] | {"choices": choices}

    def _usage(self) -> Json:
        read = sum(len(a.generation.prompt) for a in self.answers[:: self.body.answer_count])
        written = sum(answer.length for answer in self.answers)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


class CompletionReply(ChoicesReply):
    """The reply of /v1/completions."""

    whole_object = chunk_object = "text_completion"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # A long prompt's scores are slow to write, so they take one thread and not the event loop.
        self.echoing = asyncio.Lock()

    async def _choice(self, index: int) -> Json:
        deltas = [delta async for delta in self._deltas(index)]
        choice: Json = {"text": "".join(delta["text"] for delta in deltas)}
        if parts := [delta["logprobs"] for delta in deltas if "logprobs" in delta]:
            choice["logprobs"] = {n: [cell for part in parts for cell in part[n]] for n in parts[0]}
        return choice

    async def _deltas(self, index: int) -> AsyncGenerator[Json, None]:
        answer, logprobs = self.answers[index], None
        generation = answer.generation
        if generation.logprobs is not None:
            logprobs = TextLogprobs(self.vocabulary, generation.prompt)

        def delta(text: str) -> Json:
            if logprobs is None:
                return {"text": text}
            return {"text": text, "logprobs": logprobs.of_answer(answer.take_scores())}

        if self.body.echo:
            echo = {"text": (text := generation.asked["prompt"])}
            if logprobs is not None:
                scored = text, generation.sent[0], answer.prompt_scores
                async with self.echoing:
                    echo["logprobs"] = await asyncio.to_thread(logprobs.of_prompt, *scored)
            yield echo
        async for piece in answer.pieces():
            yield delta(piece.text)
        yield delta("")


class ChatReply(ChoicesReply):
    """The reply of /v1/chat/completions, which has a message in the place of the text."""

    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    async def _choice(self, index: int) -> Json:
        pieces = [piece async for piece in self.answers[index].pieces()]

        def of(kind: str) -> list[Piece]:
            return [piece for piece in pieces if piece.kind == kind]

        message: Json = {
            "role": "assistant",
            "content": "".join(piece.text for piece in of(CONTENT)),
        }
        if reasoning := of(REASONING):
            message["reasoning_content"] = "".join(piece.text for piece in reasoning)
        if calls := of(TOOL_CALL):
            message["tool_calls"] = [self._call(index, *numbered) for numbered in enumerate(calls)]
        return {"message": message} | self._logprobs(index)

    async def _deltas(self, index: int) -> AsyncGenerator[Json, None]:
        yield {"delta": {"role": "assistant"}}
        calls = 0
        async for piece in self.answers[index].pieces():
            delta: Json = {piece.kind: piece.text}
            if piece.kind == TOOL_CALL:
                delta = {"tool_calls": [{"index": calls, **self._call(index, calls, piece)}]}
                calls += 1
            yield {"delta": delta} | self._logprobs(index)
        yield {"delta": {}} | self._logprobs(index)

    def _logprobs(self, index: int) -> Json:
        """Return the field for the tokens that have been read since the last call, if wanted."""
        answer = self.answers[index]
        if answer.generation.logprobs is None:
            return {}
        entries = chat_logprobs(answer.take_scores(), self.vocabulary)
        return {"logprobs": {"content": entries, "refusal": None}}

    def _call(self, index: int, number: int, piece: Piece) -> Json:
        function = {"name": piece.name, "arguments": piece.text}
        return {"id": self.call_id(number, index), "type": "function", "function": function}
