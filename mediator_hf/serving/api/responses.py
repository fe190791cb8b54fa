"""Write an answer in the form of OpenAI's Responses API."""

from collections.abc import AsyncGenerator, Iterator
from itertools import count
from typing import Any

from .errors import Failure
from .fields import Json
from .logprobs import chat_logprobs
from .parsing import CONTENT, REASONING, TOOL_CALL, Piece
from .replies import Reply

TEXT_TYPES = {CONTENT: "output_text", REASONING: "reasoning_text"}


class ResponseReply(Reply):
    """The reply of /v1/responses, whose output is a list of items.

    `output` holds the finished items, and `open` the pieces of the one that is being written.
    `logprobs` has the entries of that one's tokens.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        [self.answer] = self.answers
        self.logprobs: list[Json] = []
        self.output: list[Json] = []
        self.open: list[Piece] = []
        self.numbers = count()

    async def whole(self) -> Json:
        async for _ in self.events():
            pass
        return self._response(self._outcome)

    @property
    def _outcome(self) -> str:
        return "incomplete" if self.answer.finish_reason == "length" else "completed"

    async def events(self) -> AsyncGenerator[Json, None]:
        yield self._event("created", response=self._response("queued"))
        yield self._event("in_progress", response=self._response("in_progress"))
        async for piece in self.answer.pieces():
            for event in self._add(piece):
                yield event
        for event in self._finish():
            yield event

    def failure(self, failure: Failure) -> list[Json]:
        code = "server_error" if failure.status >= 500 else "invalid_prompt"
        error = {"code": code, "message": failure.message}
        return [
            self._event("", **error) | {"type": "error"},
            self._event("failed", response=self._response("failed") | {"error": error}),
        ]

    def _add(self, piece: Piece) -> Iterator[Json]:
        """Add a piece to the open item, or to a new one, and yield the events that say so."""
        if self.open and (piece.kind == TOOL_CALL or piece.kind != self.open[0].kind):
            yield from self._close()
        if not self.open:
            item = self._item(piece._replace(text=""), "in_progress")
            yield self._event("output_item.added", output_index=len(self.output), item=item)
            if piece.kind == CONTENT:
                yield self._part_event(
                    "content_part.added", piece, part=_part(piece._replace(text=""), [])
                )
        self.open.append(piece)
        if piece.text:
            scores = self._scores(piece)
            yield self._part_event(f"{_stem(piece)}.delta", piece, delta=piece.text, **scores)

    def _scores(self, piece: Piece) -> Json:
        """Take the tokens read since the last call, and return their field if they are content."""
        entries = chat_logprobs(self.answer.take_scores(), self.vocabulary)
        self.logprobs += entries
        return {"logprobs": entries} if piece.kind == CONTENT else {}

    def _close(self, status: str = "completed") -> Iterator[Json]:
        """Move the open item to the output, and yield the events that say so."""
        whole = self.open[0]._replace(text="".join(piece.text for piece in self.open))
        done: Json = {"text": whole.text}
        if whole.kind == CONTENT:
            done["logprobs"] = self.logprobs
        if whole.kind == TOOL_CALL:
            done = {"name": whole.name, "arguments": whole.text}
        yield self._part_event(f"{_stem(whole)}.done", whole, **done)
        if whole.kind == CONTENT:
            yield self._part_event("content_part.done", whole, part=_part(whole, self.logprobs))
        item = self._item(whole, status)
        yield self._event("output_item.done", output_index=len(self.output), item=item)
        self.output.append(item)
        self.open, self.logprobs = [], []

    def _finish(self) -> Iterator[Json]:
        if not self.open:
            yield from self._add(Piece(CONTENT, ""))
        self._scores(self.open[0])
        # A call is passed on only when it is whole.
        yield from self._close("completed" if self.open[0].kind == TOOL_CALL else self._outcome)
        yield self._event(self._outcome, response=self._response(self._outcome))

    def _item_id(self, piece: Piece) -> str:
        if piece.kind == TOOL_CALL:
            return self.call_id(sum(item["type"] == "function_call" for item in self.output))
        return f"{'msg' if piece.kind == CONTENT else 'rs'}_{self.id}_{len(self.output)}"

    def _item(self, piece: Piece, status: str) -> Json:
        item = {"id": self._item_id(piece), "status": status}
        if piece.kind == TOOL_CALL:
            call = {"call_id": item["id"], "name": piece.name, "arguments": piece.text}
            return {"type": "function_call", **item, **call}
        content = [_part(piece, self.logprobs)] if status != "in_progress" else []
        if piece.kind == REASONING:
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _event(self, event: str, /, **fields: Any) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self.numbers), **fields}

    def _part_event(self, event: str, piece: Piece, /, **fields: Any) -> Json:
        fields |= {"item_id": self._item_id(piece), "output_index": len(self.output)}
        if piece.kind != TOOL_CALL:
            fields["content_index"] = 0
        return self._event(event, **fields)

    def _response(self, status: str) -> Json:
        body = self.body
        response = {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            **self.about,
            **self.routes[0],
            "status": status,
            "output": list(self.output),
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "tools": [{"type": "function", **tool["function"]} for tool in body.tools or ()],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
        }
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if status in ("completed", "incomplete"):
            read, written = len(self.answer.generation.prompt), self.answer.length
            response["usage"] = {
                "input_tokens": read,
                "output_tokens": written,
                "total_tokens": read + written,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            }
        return response


def _stem(piece: Piece) -> str:
    """Return the start of the names of the events about this kind of piece."""
    return TEXT_TYPES.get(piece.kind, "function_call_arguments")


def _part(piece: Piece, logprobs: list[Json]) -> Json:
    part: Json = {"type": TEXT_TYPES[piece.kind], "text": piece.text}
    return part | {"annotations": [], "logprobs": logprobs} if piece.kind == CONTENT else part
