"""Read the parts that a message's content is made of. No part is dropped in silence."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mediator_hf.runtime.errors import DataError

from .columns import fold, is_blank, listed, text_of
from .tool_calls import CALL_PARTS, RESULT_PARTS, calls_of, first_of, part_of

MAX_PARTS = 10_000
TEXT_KEYS = ("text", "value", "content")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
REASONING_PARTS = ("reasoning", "thinking", "reasoning_text", "redacted_thinking")
# A merged model reads text only, so it never gets these.
MEDIA_PARTS = (
    *("image", "image_url", "image_file", "input_image", "video", "video_url", "input_video"),
    *("audio", "audio_url", "input_audio", "output_audio"),
    *("inline_data", "inlineData", "file_data", "fileData"),
)


@dataclass
class Parts:
    """This holds the contents of one message's parts, by kind."""

    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Mapping[str, Any]] = field(default_factory=list)


def is_parts(content: object) -> bool:
    """Return whether a turn's content is a list of parts. Too long a list is refused."""
    if isinstance(content, list) and len(content) > MAX_PARTS:
        raise DataError(f"a turn has more than {MAX_PARTS:,} parts")
    return isinstance(content, list) and all(isinstance(part, Mapping | str) for part in content)


def is_text_part(part: object) -> bool:
    """Return whether a value is a part with nothing but text, and so cannot be other data."""
    if not isinstance(part, Mapping):
        return False
    keys = {key for key in part if part[key] is not None} - {"type"}
    if part.get("type") in TEXT_PARTS:
        return len(keys) == 1 and keys <= {*TEXT_KEYS}
    return keys == {"text"}


def is_typed_parts(cell: object) -> bool:
    """Return whether a cell is a list of text and media parts, and not one of turns or answers."""
    kinds = (*TEXT_PARTS, *MEDIA_PARTS)
    return (
        isinstance(cell, list)
        and bool(cell)
        and all(isinstance(part, Mapping) and part.get("type") in kinds for part in cell)
        and not any(part.keys() & {"role", "from", "speaker", "author", "sender"} for part in cell)
    )


def read_parts(content: list[Any]) -> Parts:
    """Sort a message's parts by kind. Images and sound are left out from beside its text."""
    parts, has_media = Parts(), False
    texts: list[str] = []
    thoughts: list[str] = []
    for part in content:
        if isinstance(part, str):
            texts.append(text_of(part, "content"))
        elif call := part_of(part, CALL_PARTS):
            parts.calls += calls_of(call)
        elif result := part_of(part, RESULT_PARTS):
            parts.results.append(result)
        elif (kind := _kind(part)) in MEDIA_PARTS:
            has_media = True
        elif kind in REASONING_PARTS or part.get("thought") is True:
            thoughts.append(_text(part, kind) or "")
        elif (text := _text(part, kind)) is not None:
            texts.append(text)
        elif any(not is_blank(part[key]) for key in part if key != "type"):
            raise DataError(
                f"cannot read a message part of type {listed([kind])!r} with the fields "
                f'{listed(part)}; write text as {{"type": "text", "text": ...}}'
            )
    parts.text = text_of("".join(texts), "content")
    parts.reasoning = text_of("".join(thoughts), "reasoning")
    if has_media and not (parts.text.strip() or parts.calls or parts.results):
        raise DataError(
            "a message holds images or sound but no text, and a merge reads text only; give it "
            "some text, or remove the row"
        )
    return parts


def _kind(part: Mapping[str, Any]) -> str:
    """Return a part's type. Gemini and Bedrock give it as the part's key."""
    keyed = (kind for kind in (*TEXT_PARTS, *MEDIA_PARTS) if not is_blank(part.get(kind)))
    return fold(part["type"]) if part.get("type") else next(keyed, "text")


def _text(part: Mapping[str, Any], kind: str) -> str | None:
    """Return a part's text. Under an unknown type, a `value` may as well be a file's name."""
    is_known = kind in (*TEXT_PARTS, *REASONING_PARTS)
    text = first_of(part, (*TEXT_KEYS, kind) if is_known else ("text",))
    # OpenAI's Assistants API keeps the text beside its annotations.
    text = first_of(text, TEXT_KEYS) if isinstance(text, Mapping) else text
    return None if text is None else text_of(text, "content")
