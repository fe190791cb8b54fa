"""Cut a text into spans, each scored under the route of a prefix that holds none of its answer."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from .conversations import PLACEHOLDER, ConversationReader

SENTENCE_END = re.compile(r"[.?!:\n。？！][\"')\]]*\s*\Z")  # noqa: RUF001
# Text without punctuation is cut after this many tokens.
LONGEST_SENTENCE = 64
# A character takes at most this many byte tokens.
CHARACTER_TOKENS = 4


class Span(NamedTuple):
    """The positions from `start` up to the next span take the route of the first `read` tokens."""

    start: int
    read: int
    is_sentence: bool = False


class Mark(NamedTuple):
    """A template or a wrapper writes its `opening` before a prompt, and its `closing` after it.

    The words `system` open a system prompt, and `before_answer` may follow the closing.
    """

    opening: str
    closing: str
    system: str = ""
    before_answer: str = ""
    is_chat: bool = False

    @property
    def strength(self) -> tuple[bool, bool]:
        return self.is_chat, bool(self.opening)


def known_marks(reader: ConversationReader, frames: Sequence[Any]) -> list[Mark]:
    """Return the marks of the templates, of the wrappers, and of a router's `frames`."""
    marks = [
        Mark(
            markers.opening.strip(),
            markers.closing.lstrip(),
            reader.words(markers.around_system[0]),
            markers.before_answer[None],
            markers.template not in reader.written_by,
        )
        for markers in reader.markers()
    ]
    ends = [(parts[0], parts[-1]) for parts in (w.split(PLACEHOLDER) for w in reader.wrappers)]
    for frame in frames:
        openings = [*map(reader.decode, frame["openings"])] or [""]
        ends += [(first, reader.decode(last)) for first in openings for last in frame["closings"]]
    return marks + [Mark(first.strip(), last.lstrip(" ")) for first, last in ends if last.strip()]


def next_prompt(reader: ConversationReader, mark: Mark, text: str, at: int) -> slice | None:
    """Return the characters of the first prompt that `mark` encloses after the character `at`.
    If the mark has no opening, the slice is empty and lies at the prompt's end."""
    if (opened := text.find(mark.opening, at)) < 0:
        return None
    start = opened + len(mark.opening)
    if (closed := text.find(mark.closing, start)) >= 0:
        # An earlier opening may be a part of the answer before.
        start = text.rfind(mark.opening, at, closed) + len(mark.opening) if at else start
        stop = closed + len(mark.closing)
        stop += len(mark.before_answer) if text.startswith(mark.before_answer, stop) else 0
    elif reader.special.search(mark.opening):
        # The turn is the text's last, and no answer has been opened.
        ending = reader.special.search(text, start)
        stop = ending.start() if ending else len(text)
    else:
        return None
    if not mark.opening:
        return slice(stop, stop)
    head = reader.words(text[:opened])
    includes_head = at == 0 and (not head or (mark.system and head.startswith(mark.system)))
    return slice(0 if includes_head else start, stop)


def marked_prompts(reader: ConversationReader, marks: list[Mark], text: str) -> Iterator[slice]:
    """Read from the left, so that nothing in an answer changes how its prompt was read."""
    at = 0
    while found := {mark: p for mark in marks if (p := next_prompt(reader, mark, text, at))}:
        mark, prompt = min(found.items(), key=lambda item: item[1].start)
        yield prompt
        # From here on, a weaker kind of mark is just something that an answer says.
        at, marks = prompt.stop, [m for m in found if m.strength >= mark.strength]


def ends_in_prompt(reader: ConversationReader, marks: list[Mark], ids: list[int]) -> bool:
    """Return whether the last token lies in a marked prompt, and so belongs to no answer."""
    before = len(reader.decode(ids[:-1]))
    prompts = marked_prompts(reader, marks, reader.decode(ids))
    return any(prompt.start < prompt.stop > before for prompt in prompts)


def masked_spans(reader: ConversationReader, ids: list[int], scored: list[bool]) -> list[Span]:
    """Return a span for each run of masked words that a scored token follows."""
    spans, start = [], 0
    for is_scored, run in groupby(scored):
        stop = start + len([*run])
        # Collators also mask end tokens, where those double as padding.
        if not is_scored and stop < len(ids) and reader.words(reader.decode(ids[start:stop])):
            spans.append(Span(start, stop))
        start = stop
    return spans


def marked_spans(reader: ConversationReader, marks: list[Mark], ids: list[int]) -> list[Span]:
    """Return a span for each prompt that a chat template or a wrapper marks."""

    # Part of a character spoils the text of all the byte tokens before it, line breaks included.
    def texts_near(count: int) -> Iterator[str]:
        return (reader.decode(ids[: max(0, count - less)]) for less in range(CHARACTER_TOKENS))

    text = next((t for t in texts_near(len(ids)) if not t.endswith("\ufffd")), reader.decode(ids))

    def tokens_up_to(character: int) -> int:
        def covers(count: int) -> bool:
            return any(start.startswith(text[:character]) for start in texts_near(count))

        return bisect_left(range(len(ids)), True, key=covers)

    prompts = marked_prompts(reader, marks, text)
    return [Span(max(0, tokens_up_to(p.start) - 1), tokens_up_to(p.stop)) for p in prompts]


def sentence_spans(reader: ConversationReader, ids: list[int]) -> list[Span]:
    """A sentence's last token predicts the next sentence, so each span starts at such a token."""
    spans = [Span(0, 0, is_sentence=True)]
    for read in range(1, len(ids) + 1):
        ending = reader.decode(ids[max(0, read - CHARACTER_TOKENS) : read])
        if SENTENCE_END.search(ending) or read - spans[-1].read >= LONGEST_SENTENCE:
            spans.append(Span(read - 1, read, is_sentence=True))
    return spans


def spans_of(
    reader: ConversationReader,
    marks: list[Mark],
    ids: list[int],
    scored: list[bool],
    pads: set[Any],
) -> list[Span]:
    """Return one sequence's spans in order. Any `pads` at its end are padding unless `scored`."""
    end = len(ids)
    while end and ids[end - 1] in pads and not any(scored[end - 1 : end]):
        end -= 1
    masked = masked_spans(reader, ids, scored)
    spans = marked_spans(reader, marks, ids[: masked[0].start] if masked else ids) + masked
    if spans:
        spans = sentence_spans(reader, ids[: spans[0].start]) + spans
    else:
        # The last position predicts what generate() would write next.
        last = [Span(read - 1, read) for read in (end, len(ids)) if read]
        spans = sentence_spans(reader, ids[:end]) + last
    # Of two spans that start together, the later one counts.
    return [*{span.start: span for span in spans}.values()]
