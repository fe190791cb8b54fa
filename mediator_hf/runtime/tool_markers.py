"""Find how a chat template writes tools' schemas, calls and results, and take them out of a text.

A *round* is a call and its results. Many templates give a call no marker, or leave out the words
that come with it, so a round counts from the end of the user's turn to the end of its last result.
"""

import json
import re
from collections.abc import Callable, Iterator
from itertools import product
from os.path import commonprefix
from typing import Any, NamedTuple

# These stand for a turn's text, a result, and a name. Some templates want ids of nine characters.
TEXT, RESULT, NAME = "Xqtext", "Xqresult", "Xqtoolnym"
USER, ANSWER, SYSTEM = ({"role": role, "content": TEXT} for role in ("user", "assistant", "system"))
TOOL = {"role": "tool", "content": RESULT, "name": NAME, "tool_call_id": NAME}
# These two differ at both ends, so all that surrounds both in a prompt is the template's own.
ARGUMENTS = {"type": "object", "properties": {"x": {"type": "string", "description": "y"}}}
ONE_TOOL = {
    "type": "function",
    "function": {"name": "a", "description": "b", "parameters": ARGUMENTS | {"required": ["x"]}},
}
OTHER_TOOL = {"function": {"parameters": {}, "description": "c", "name": "d"}, "type": "function"}
NO_FURTHER_TOOL = r'(?!\{\s*"(?:type": "function|function)")'

# This takes messages and a template's variables, and returns the prompt, or "" if they are refused.
Write = Callable[..., str]


class Frame(NamedTuple):
    """A frame holds the markers of a plain chat that matter here. `Markers` describes them."""

    opening: str
    closing: str
    lead: str
    endings: dict[str, str]
    gaps: dict[str, dict[str, str]]
    special: re.Pattern[str]


def common_suffix(*texts: str) -> str:
    return commonprefix([text[::-1] for text in texts])[::-1]


def pattern_of(marker: str) -> str:
    """Return a pattern for a marker, in which names, ids and counters may differ."""
    return re.sub(r"\d+", r"\\d{1,9}", re.escape(marker)).replace(NAME, r'[^\s"<>]{0,128}?')


class Change(NamedTuple):
    """Where tools are offered, `before`, the schemas and `after` take the place of `plain`.

    `after` is None if only the template's own words change. A change `in_head` starts no later than
    the user's first turn.
    """

    plain: str
    before: str
    after: re.Pattern[str] | None
    in_head: bool

    def undone(self, text: str, opening: str) -> str:
        """Return the text without this change. `opening` is what starts a user's turn."""
        kept: list[str] = []
        at = 0
        limit = text.find(opening) + len(self.before) if self.in_head else len(text)
        while (start := text.find(self.before, at, limit)) >= 0:
            end = start + len(self.before)
            if self.after:
                if not (found := self.after.search(text, end)):
                    break
                if not self.in_head:
                    start = text.rfind(self.before, start, found.start())
                if opening in text[start + len(self.before) : found.start()]:
                    break
                end = found.end()
            kept += text[at:start], self.plain
            at = end
        return "".join(kept) + text[at:]


def changes(write: Write, opening: str, system: list[Any], variables: Any) -> Iterator[Change]:
    """Yield what offering tools changes in a chat that starts with the `system` messages."""
    chat = [*system, USER, ANSWER, USER]
    offered = (write(chat, tools=[tool], **variables) for tool in (ONE_TOOL, OTHER_TOOL))
    versions = [text.split(TEXT) for text in (write(chat), *offered)]
    if len({*map(len, versions)}) > 1:
        return
    in_head = True
    for plain, one, other in zip(*versions, strict=True):
        before, after = commonprefix([one, other]), None
        if one != other:
            end = common_suffix(one[len(before) :], other[len(before) :])
            after = re.compile(re.escape(end) + NO_FURTHER_TOOL)
        # What comes earlier is left out, since it may hold a date or a setting that varies.
        shared = len(commonprefix([plain, before]).partition(opening)[0])
        if one != plain and re.search(r"\w", before[shared:]):
            yield Change(plain[shared:], before[shared:], after, in_head)
        in_head = in_head and opening not in plain


def call(content: str | None, arguments: Any) -> dict[str, Any]:
    function = {"name": NAME, "arguments": arguments}
    calls = [{"id": NAME, "type": "function", "function": function}]
    return {"role": "assistant", "content": content, "tool_calls": calls}


class Rounds:
    """These are the markers of the calls and results that `write` produces.

    Attributes:
        call: A pattern that an answer holds if it calls a tool, or None if calls do not show.
        start: A pattern for the start of a result or of a user's turn, or None if results cannot
            be told from other turns.
        asked: A pattern for the end of a user's turn.
        end: A pattern for what follows a result, with one group for each of `onward`.
        onward: What would follow the user's turn if there were no round. None means that another
            result follows.
    """

    def __init__(self, write: Write, frame: Frame, plain: str) -> None:
        self.frame = frame
        self.call: re.Pattern[str] | None = None
        self.start: re.Pattern[str] | None = None
        if (probed := self._probed(write)) is None:
            return
        calling, one, other = probed
        if one[0] != other[0]:
            marker = commonprefix([one[0], other[0]]).rpartition(TEXT)[2]
            marker = marker.removeprefix(frame.closing).removeprefix(frame.lead).strip()
            if re.search(r"\w", marker.replace(NAME, "")):
                self.call = re.compile(pattern_of(marker.rstrip('{" ')))
        gaps = (common_suffix(one[at], other[at]).rpartition(TEXT)[2] for at in (0, 2))
        if not (opener := "|".join(filter(None, (self._opener(gap, plain) for gap in gaps)))):
            return
        self.start = re.compile(f"(?P<result>{opener})|{re.escape(frame.opening)}")
        to_call = one[0].partition(TEXT)[2]
        asked = re.escape(commonprefix([frame.closing, to_call]).rstrip() or frame.closing)
        if (ending := frame.endings.get("user", "")).strip():
            asked += f"|{re.escape(ending)}(?={opener})"
        self.asked = re.compile(asked)
        # A call's words may be written after its results, where they would pass for what follows.
        self._find_ends(write, calling | {"content": calling["content"] and ""}, between=one[1])

    def _probed(self, write: Write) -> tuple[Any, list[str], list[str]] | None:
        """Return a call, and the text around three results, for calls with and without arguments.

        Some templates want arguments as JSON, or write a call only if it has no content.
        """
        usable = []
        for content, spelt in product((TEXT, None), (dict, json.dumps)):
            calls = [call(content, spelt(arguments)) for arguments in ({"x": 1}, {})]
            chats = ([USER, each, TOOL, TOOL, each, TOOL, ANSWER, USER] for each in calls)
            one, other = (write(chat).split(RESULT) for chat in chats)
            if len(one) == len(other) == 4:
                usable.append((calls[0], one, other))
                if one != other:
                    return usable[-1]
        return next(iter(usable), None)

    def _opener(self, gap: str, plain: str) -> str | None:
        """Return a pattern for the part of the `gap` before a result that no `plain` chat has."""
        ending = self.frame.endings["assistant"]
        # If a result is written just like another turn, only the end of its call can mark it.
        markers = [re.sub(r"^[^\w<\[]+", "", gap)]
        if ending and (ending := ending.strip() or ending) in gap:
            rest = gap.partition(ending)[2]
            is_token = self.frame.special.match(rest.lstrip())
            markers.insert(0, rest.lstrip() if is_token else ending + rest)
        for marker in markers:
            # Punctuation proves nothing, since any turn may start with it.
            if not re.search(pattern_of(re.sub(r"\W+\Z", "", marker)), plain):
                return pattern_of(marker.rstrip('" \n'))
        return None

    def _find_ends(self, write: Write, calling: Any, between: str) -> None:
        def following(*turns: Any, **variables: Any) -> str:
            text = write([USER, calling, TOOL, *turns], **variables)
            return text.partition(RESULT)[2].partition(TEXT)[0]

        frame, to_answer = self.frame, following(ANSWER, USER)
        onward: dict[str, str | None] = {commonprefix([following(), to_answer]): frame.closing}
        for gap, role in frame.gaps["user"].items():
            if role == "system":
                onward[following(SYSTEM, USER)] = gap
        onward[following(USER)] = frame.opening
        onward |= {between: None, to_answer: frame.closing + frame.lead}
        # A result is quoted only if it is a string, and spaces beside an empty one may be lost.
        ends = sorted((end for end in onward if end.lstrip('" \n')), key=len, reverse=True)
        patterns = [pattern_of(end.lstrip('" \n')) for end in ends]
        last = following(add_generation_prompt=False).lstrip('" \n')
        self.end = re.compile("|".join(f"({p})" for p in [*patterns, rf"{pattern_of(last)}\Z"]))
        self.onward = [*map(onward.get, ends), frame.closing]

    def removed(self, text: str) -> str:
        """Return the text as it would be if each user's turn had been answered with no round."""
        cuts = {start: (end, onward) for start, end, onward in self._cuts(text)}
        kept: list[str] = []
        at = 0
        for start, (end, onward) in cuts.items():
            kept += text[at:start], onward
            at = end
        return "".join(kept) + text[at:]

    def _cuts(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Yield for each round where the user's turn ends, where the round does, and what follows.

        A result is skipped whole, so only its own end can close it, whatever other markers it has.
        """
        at = text.find(self.frame.opening) + len(self.frame.opening)
        while self.start and (asked := self.asked.search(text, at)):
            at, onward = asked.start(), None
            while onward != self.frame.opening:
                if not (found := self.start.search(text, at)):
                    return
                at, onward = found.end(), None if found["result"] else self.frame.opening
                while onward is None:
                    if not (ended := self.end.search(text, at)):
                        return
                    at, onward = ended.end(), self.onward[(ended.lastindex or 0) - 1]
                if found["result"]:
                    yield asked.start(), at, onward


class ToolMarkers:
    """These are all the ways in which one chat template writes tools."""

    def __init__(self, write: Write, template: str, frame: Frame) -> None:
        self.opening = frame.opening
        # A template may have a switch that moves the schemas.
        switches = [{name: False} for name in sorted({*re.findall(r"\btools_\w+", template)})]
        self.layouts = [
            [*changes(write, frame.opening, system, variables)]
            for variables, system in product([{}, *switches], ([], [SYSTEM]))
        ]

        def offering(chat: list[Any], **variables: Any) -> str:
            return self.without_schemas(write(chat, tools=[ONE_TOOL], **variables))

        middles = [ANSWER], [ANSWER, ANSWER], [ANSWER, SYSTEM]
        plain = "".join(write([USER, *middle, USER]) for middle in middles)
        self.rounds = [Rounds(each, frame, plain) for each in (offering, write)]

    def without_schemas(self, text: str) -> str:
        """Return the text as it would be if no tools had been offered."""
        for layout in self.layouts:
            if any(each.after and each.undone(text, self.opening) != text for each in layout):
                for change in reversed(layout):
                    text = change.undone(text, self.opening)
                break
        return text

    def removed(self, text: str) -> str:
        """Return the text without its schemas and its rounds."""
        text = self.without_schemas(text)
        for rounds in self.rounds:
            text = rounds.removed(text)
        return text

    def is_call(self, answer: str) -> bool:
        return any(rounds.call and rounds.call.search(answer) for rounds in self.rounds)

    def could_end(self, result: str) -> bool:
        """Return whether a part of this result's text might be taken for its end."""
        ends = (found for r in self.rounds if r.start for found in r.end.finditer(result))
        return any(found[0] for found in ends)
