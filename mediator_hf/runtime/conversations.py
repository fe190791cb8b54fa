"""Read a prompt as a conversation, and write it out again in an expert's form."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import groupby, product, takewhile
from os.path import commonprefix
from typing import Any, NamedTuple, Self, TypedDict

from .tool_markers import Frame, ToolMarkers

PLACEHOLDER = "{prompt}"
# This stands for each turn's text when a template is rendered to find its markers.
PROBE = "Xqprobe"
ROLES = ("system", "user", "assistant")
# A tool's result has one of the first roles. An answer that calls a tool is given the last.
RESULT_ROLES, CALL = ("tool", "ipython"), "call"
# These are the values that a template's `enable_thinking` can have, where None leaves it unset.
THINKING = (None, False, True)

# Each turn is a role and a text.
Turns = tuple[tuple[str, str], ...]
Messages = Sequence[Mapping[str, Any]]


class Prompt(NamedTuple):
    """A prompt is its token `ids`, with the `messages` that made them if the caller has those."""

    ids: list[int]
    messages: Messages | None = None


class PromptForm(TypedDict):
    """A form says how an expert's training prompts looked.

    `chat_template` is None for the tokenizer's own. If `chat` is true, the `wrapper` goes around
    each user turn. If not, the template was made from the wrapper and writes it itself.
    """

    chat_template: str | None
    wrapper: str | None
    chat: bool


@dataclass(frozen=True)
class Conversation:
    """A conversation is what a prompt says, without the markers of its template.

    Attributes:
        turns: The user's and the assistant's turns, up to the user's last. An answer that calls a
            tool is left out with its words, and so is any that comes before that tool's result.
        system: The system prompt that comes before the user's first turn.
        reply: As much of the last answer as has been written.
        template: The chat template that it was written in, or None for plain text.
        wrapper: The known wrapper that its user turns were in, if any.
        thinking: The `enable_thinking` that the template was given, if that shows.
        exact: True if `messages` and `reply` account for the whole prompt.
        messages: All the turns that were found, with the system's in their places.
        has_tools: True if the prompt shows tools' schemas, calls or results. It is not `exact`.
    """

    turns: Turns
    system: str = ""
    reply: str = ""
    template: str | None = None
    wrapper: str | None = None
    thinking: bool | None = None
    exact: bool = False
    messages: Turns = ()
    has_tools: bool = False

    @classmethod
    def of(cls, messages: Iterable[tuple[str, str]], template: str | None) -> Self:
        """Return the conversation of turns with any roles. A tool's result is no part of it."""
        messages = tuple(("system" if r == "developer" else r, text) for r, text in messages)
        turns: list[tuple[str, str]] = []
        answers: list[tuple[str, str]] = []
        for role, text in messages:
            if role == "assistant":
                answers.append((role, text))
            elif role == "user":
                turns += *answers, (role, text)
            if role in ("user", *RESULT_ROLES):
                answers = []
        early = takewhile(lambda turn: turn[0] != "user", messages)
        system = next((text for role, text in early if role == "system"), "")
        said = tuple(turn for turn in messages if turn != ("system", ""))
        has_tools = any(role in (*RESULT_ROLES, CALL) for role, _ in messages)
        return cls(tuple(turns), system, template=template, messages=said, has_tools=has_tools)


def text_of(message: Mapping[str, Any]) -> str:
    """Return a message's words. Its content may be a text, a list of parts, or missing."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(p.get("text", "") for p in content)


def unwrapped(text: str, wrapper: str) -> str | None:
    """Return what stands in the wrapper's placeholder, or None if the text is not so wrapped."""
    before, *_, after = (part.strip() for part in wrapper.split(PLACEHOLDER))
    text = text.strip()
    if not (before or after) or not text.startswith(before) or not text.endswith(after):
        return None
    return text[len(before) : len(text) - len(after)].strip()


def rewrapped(turns: Turns, form: PromptForm) -> Turns:
    """Return the turns to give the form's template, so that the user's are wrapped just once."""
    if not (wrapper := form["wrapper"]):
        return turns
    around = wrapper if form["chat"] else PLACEHOLDER
    return tuple(
        (role, around.replace(PLACEHOLDER, unwrapped(text, wrapper) or text))
        if role == "user"
        else (role, text)
        for role, text in turns
    )


def alternating(messages: Turns, wrapper: str | None) -> Turns:
    """Join the messages into one system prompt and strict turns, starting with the user's."""
    spoken = []
    for role, text in messages:
        if role == "user" and wrapper:
            text = unwrapped(text, wrapper) or text
        if role != "system":
            spoken.append((role, text))
    runs = groupby(spoken, key=lambda turn: turn[0])
    turns = tuple((role, "\n\n".join(text for _, text in run)) for role, run in runs)
    turns = turns[1:] if turns[0][0] == "assistant" else turns
    system = "\n\n".join(text for role, text in messages if role == "system")
    return (("system", system), *turns) if system else turns


class Markers:
    """Markers are the text that a chat template puts between turns. They are found by trying it.

    Attributes:
        head: What comes before the first `opening`, such as a default system prompt.
        opening, closing: What stands before and after a user's turn. Both are empty if unknown.
        lead: What stands between the `closing` and an earlier answer.
        before_answer: The same for the answer to be written, by the value of `enable_thinking`.
        around_system: What stands before and after a system prompt.
        inner_system: What opens a system prompt inside the first turn, in templates that do so.
        greeting: What opens an assistant's turn that comes before the user's first.
        endings: By role, what ends a turn if the user is next.
        gaps: By role, each text that leads on to a turn that is not the user's, with its role.
        tools: The markers of tools' schemas, calls and results.
    """

    def __init__(self, reader: "ConversationReader", template: str) -> None:
        self.reader, self.template, self.opening, self.closing = reader, template, "", ""
        if len(pieces := self._pieces("user", "assistant", "user")) != 4:
            return
        start, to_reply, to_user, end = pieces
        # Compare whole special tokens, since <s> and </s> merely end alike.
        backwards: list[Any] = [reader.atoms(text)[::-1] for text in (start, to_user)]
        self.opening = "".join(commonprefix(backwards)[::-1])
        self.closing = "".join(commonprefix([reader.atoms(to_reply), reader.atoms(end)]))
        # After a default system prompt, even the first turn follows the end of another.
        if (ending := reader.special.match(end)) and self.opening.startswith(ending[0]):
            self.opening = self.opening.removeprefix(ending[0]).lstrip() or self.opening
        # The marker's leading space may be one that a tokenizer adds only after special tokens.
        again = "".join(self._pieces("user", "user")[1:2])
        if not again.endswith(self.opening) and self.opening.lstrip() in again:
            self.opening = self.opening.lstrip()
        self.head, self.lead = start.removesuffix(self.opening), to_reply.removeprefix(self.closing)
        self.before_answer = {
            thinking: self._pieces("user", thinking=thinking)[-1].removeprefix(self.closing)
            for thinking in THINKING
        }
        before, between = [*self._pieces("system", "user"), ""][:2]
        self.around_system = before, between.removesuffix(self.opening)
        self.inner_system = before.removeprefix(start) if before.startswith(start) else ""
        greeting = self._pieces("assistant", "user")[0]
        self.greeting = greeting.removeprefix(self.head).removesuffix(self.lead)
        self.endings = {"system": self.around_system[1]}
        self.endings["assistant"] = to_user.removesuffix(self.opening)
        if again.endswith(self.opening):
            self.endings["user"] = again.removesuffix(self.opening)
        self.gaps = self._gaps()

    @cached_property
    def tools(self) -> ToolMarkers:
        reader = self.reader

        def write(messages: Messages, **variables: Any) -> str:
            return reader.normalised(reader.written(messages, self.template, **variables))

        ends = self.opening, self.closing, self.lead
        return ToolMarkers(
            write, self.template, Frame(*ends, self.endings, self.gaps, reader.special)
        )

    def _pieces(self, *roles: str, thinking: bool | None = None) -> list[str]:
        """Return what the template writes before, between and after turns with these roles."""
        text = self.reader.render_probes(roles, self.template, thinking)
        return self.reader.normalised(text).split(PROBE)

    def _gaps(self) -> dict[str, dict[str, str]]:
        gaps = {"system": {}, "user": {self.closing: "assistant"}, "assistant": {}}
        for role, following in product(ROLES, ("assistant", "system")):
            roles = ["user"] if role == "user" else ["user", role]
            if len(pieces := self._pieces(*roles, following, "user")) == len(roles) + 3:
                gap = pieces[-3].removesuffix(self.lead if following == "assistant" else "")
                # A system turn that is written like an answer is read as one.
                if gap.strip() not in ("", *map(str.strip, gaps[role])):
                    gaps[role][gap] = following
        return gaps

    def found_in(self, text: str) -> bool:
        """Return whether the text seems to be written in this template."""
        _, opened, last = text.rpartition(self.opening)
        # Ordinary words such as "Question:" are a marker only with their counterpart.
        return bool(opened and (self.closing in last or self.reader.special.search(opened)))

    def could_split(self, text: str) -> bool:
        """Return whether `parse` might take a part of this turn's text for a marker."""
        gaps = (gap for by_role in self.gaps.values() for gap in by_role)
        marks = {mark.strip() for mark in (self.opening, self.inner_system, *gaps)} - {""}
        return any(mark in text for mark in marks) or bool(self.reader.special.search(text))

    def parse(self, whole: str) -> Conversation | None:
        """Split a text into its turns, or return None if it is not in this template.

        Here, `exact` says whether all is accounted for once the tools have been taken out.
        """
        if self.opening not in whole or not self.found_in(text := self.tools.removed(whole)):
            return None
        head, *exchanges = text.split(self.opening)
        messages, after = self._before_the_user(head), self.around_system[1]
        if self.inner_system and after and exchanges[0].startswith(self.inner_system):
            system, _, exchanges[0] = exchanges[0].removeprefix(self.inner_system).partition(after)
            messages.insert(0, ("system", system))
        for exchange in exchanges[:-1]:
            messages += self._turns("user", exchange)
        messages += self._turns("user", exchanges[-1], last=True)
        answer = messages.pop()[1] if messages[-1][0] == "assistant" else ""
        leads = {key: lead for key, lead in self.before_answer.items() if answer.startswith(lead)}
        thinking = max(leads, key=lambda key: len(leads[key]), default=None)
        reply = answer.removeprefix(leads.get(thinking, ""))
        # The calls that are left are those that got no result.
        messages = [
            (CALL if role == "assistant" and self.tools.is_call(words) else role, words)
            for role, words in messages
        ]
        found = replace(Conversation.of(messages, self.template), reply=reply, thinking=thinking)
        has_tools = found.has_tools or text != whole
        return replace(found, exact=self._accounts_for(text, found), has_tools=has_tools)

    def _before_the_user(self, head: str) -> list[tuple[str, str]]:
        """Return any system prompt and greeting. The template's default is neither."""
        words, (before, after) = self.reader.words, self.around_system
        if words(head) in (unsaid := ("", words(self.head))):
            return []
        if self.greeting.strip():
            earlier, marked, greeting = head.partition(self.greeting)
            if marked and words(earlier) in unsaid:
                return self._turns("assistant", greeting)
        elif self.reader.special.search(ending := self.endings["assistant"]):
            # Nothing marks the start of an answer here, but a token marks its end.
            has_system = after.strip() and after in head
            if head.endswith(ending) and not has_system:
                return self._turns("assistant", head.removeprefix(self.head))
        # SentencePiece puts a space before plain text.
        system = (head.split(before, 1)[-1] if before else head).removeprefix(" ")
        return self._turns("system", system)

    def _turns(self, role: str, text: str, last: bool = False) -> list[tuple[str, str]]:
        """Split a text that starts in a turn of `role`, and runs up to the user's next one.

        In the `last` such text, all that follows the start of an answer is that answer.
        """
        turns, at = [], 0
        while not (last and role == "assistant"):
            gaps = self.gaps[role]
            ending = "" if last and role == "user" else self.endings.get(role, "")
            # A turn lacks its ending if the text only looks like this template's.
            end = rf"(?P<end>(?:{re.escape(ending)})?\Z)"
            marks = [end, *map(re.escape, sorted(gaps, key=len, reverse=True))]
            found = next(re.compile("|".join(marks)).finditer(text, at))
            lead = self.lead if role == "assistant" else ""
            turns.append((role, text[at : found.start()].removeprefix(lead)))
            if found["end"] is not None:
                return turns
            role, at = gaps[found[0]], found.end()
        return [*turns, (role, text[at:])]

    def _accounts_for(self, text: str, found: Conversation) -> bool:
        """Return whether the template writes the text again, but for start tokens and padding."""
        reader, turns = self.reader, found.messages
        # Special tokens inside a turn are tool calls or roles that the markers do not cover.
        if any(map(reader.special.search, [found.reply, *(words for _, words in turns)])):
            return False
        again = reader.normalised(reader.render(turns, self.template, found.thinking))
        head, _, body = text.partition(self.opening)
        new_head, _, new_body = again.partition(self.opening)
        heads = head, new_head, self.head
        head, new_head, default = (reader.special.sub("", part).lstrip() for part in heads)
        allowed = "", new_head, new_head.removeprefix(default).lstrip()
        return body == new_body + found.reply and head in allowed


class ConversationReader:
    """A reader knows the tokenizer's `default` chat template, and the forms of the experts."""

    def __init__(self, tokenizer: Any, forms: Iterable[PromptForm | None]) -> None:
        self.tokenizer = tokenizer
        known = [form for form in forms if form]
        saved = tokenizer.chat_template
        self.default: str | None = saved.get("default") if isinstance(saved, dict) else saved
        # transformers uses this in place of the default when tools are offered.
        self.tool_use: str | None = saved.get("tool_use") if isinstance(saved, dict) else None
        # A chat may hold a plain wrapper's markers, but not the other way round.
        ordered = sorted(known, key=lambda form: not form["chat"])
        templates = [self.default, *(form["chat_template"] for form in ordered)]
        self.templates = [template for template in dict.fromkeys(templates) if template]
        wrappers = {form["wrapper"] for form in known if form["wrapper"]}
        self.wrappers = sorted(wrappers, key=lambda wrapper: (-len(wrapper), wrapper))
        # This maps each template that was made from a wrapper to that wrapper.
        self.written_by = {f["chat_template"]: f["wrapper"] for f in known if not f["chat"]}
        added = tokenizer.added_tokens_decoder.values()
        specials = sorted((t.content for t in added if t.special), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        self._markers: tuple[date | None, list[Markers]] = None, []

    def atoms(self, text: str) -> Any:
        """Split a text into special tokens and single characters."""
        return re.findall(f"{self.special.pattern}|.", text, re.DOTALL)

    def words(self, text: str) -> str:
        """Return a text without its special tokens."""
        return self.special.sub(" ", text).strip()

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def normalised(self, text: str) -> str:
        """Return a text as it comes back from token ids. Some tokenizers add or drop spaces."""
        return self.decode(self.encode(text))

    def render(
        self, turns: Iterable[tuple[str, str]], template: str, thinking: bool | None = None
    ) -> str:
        """Return the turns as a prompt in the template, or "" if the template refuses them."""
        messages = [{"role": role, "content": text} for role, text in turns]
        variables = {} if thinking is None else {"enable_thinking": thinking}
        return self.written(messages, template, **variables)

    def written(self, messages: Messages, template: str, **variables: Any) -> str:
        """Return any messages as a prompt in the template, or "" if the template refuses them."""
        if variables.get("tools") and template == self.default:
            template = self.tool_use or template
        options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
        try:
            return self.tokenizer.apply_chat_template(messages, **options | variables)
        except Exception:  # A template is a program, and may fail in any way.
            return ""

    def render_probes(
        self, roles: Iterable[str], template: str, thinking: bool | None = None
    ) -> str:
        """Render a turn of each role that says only PROBE, to see what the template adds."""
        return self.render([(role, PROBE) for role in roles], template, thinking)

    def markers(self) -> list[Markers]:
        """Return the markers of each known template that has any."""
        # Some templates write today's date.
        if self._markers[0] != date.today():
            found = (Markers(self, template) for template in self.templates)
            usable = [each for each in found if each.opening.strip() and each.closing.strip()]
            self._markers = date.today(), usable
        return self._markers[1]

    def read(self, prompt: Prompt) -> Conversation:
        """Return the conversation that a prompt holds.

        Its messages decide wherever token ids would lose the roles. Otherwise it is read from its
        ids, as generate() must read it, since a template may trim, join or leave out turns.
        """
        if not prompt.messages or self.default is None or self._is_plain_chat(prompt.messages):
            return self.parse(self.decode(prompt.ids))
        turns = ((CALL if m.get("tool_calls") else m["role"], text_of(m)) for m in prompt.messages)
        found = Conversation.of(turns, self.default)
        if found.has_tools:
            seen = replace(self.parse(self.decode(prompt.ids)), exact=False, has_tools=True)
            return seen if self._keeps_roles(seen, found) else found
        roles = [role for role, _ in found.messages if role != "system"]
        if {*roles} <= {*ROLES} and roles[-1:] == ["user"]:
            for thinking in THINKING:
                if self.encode(self.render(found.messages, self.default, thinking)) == prompt.ids:
                    return replace(found, thinking=thinking, exact=True)
        return found

    def _is_plain_chat(self, messages: Messages) -> bool:
        """Return whether the messages have no tool turns, and no text that looks like a marker."""
        if any(m["role"] not in (*ROLES, "developer") or m.get("tool_calls") for m in messages):
            return False
        markers = self._default_markers()
        return not any(each.could_split(text_of(m)) for each in markers for m in messages)

    def _default_markers(self) -> list[Markers]:
        return [markers for markers in self.markers() if markers.template == self.default]

    def _keeps_roles(self, seen: Conversation, sent: Conversation) -> bool:
        """Return whether what was `seen` in the ids has the turns of the messages that were `sent`.

        A template may add to a user's turn, and rewrite an answer. So answers are compared only if
        a result could have passed for one.
        """

        def said(role: str) -> list[list[str]]:
            return [[self.words(text) for r, text in c.turns if r == role] for c in (seen, sent)]

        (read, asked), answers = said("user"), said("assistant")
        if len(read) != len(asked) or not all(map(str.endswith, read, asked)):
            return False
        results = [text for role, text in sent.messages if role in RESULT_ROLES]
        return answers[0] == answers[1] or not any(
            markers.could_split(text) or markers.tools.could_end(text)
            for markers, text in product(self._default_markers(), results)
        )

    def parse(self, text: str) -> Conversation:
        """Split a text into turns. Text in no known form is a single user turn."""
        found = filter(None, (markers.parse(text) for markers in self.markers()))
        # A template that knows no tools may account for all, by taking a result for a user's turn.
        plain = Conversation((("user", text),))
        best = max(found, key=lambda each: (each.has_tools, each.exact), default=plain)
        return replace(best, exact=False) if best.has_tools else best

    def content(self, conversation: Conversation) -> Conversation:
        """Return a conversation's words alone, without special tokens or a known wrapper."""
        turns, used = [], self.written_by.get(conversation.template)
        for role, text in conversation.turns:
            text = self.words(text)
            for wrapper in self.wrappers if role == "user" else ():
                if inner := unwrapped(text, wrapper):
                    text, used = inner, wrapper
                    break
            turns.append((role, text))
        system = self.words(conversation.system)
        return replace(conversation, turns=tuple(turns), system=system, wrapper=used)

    def reformatted(
        self, ids: list[int], form: PromptForm | None, messages: Messages | None = None
    ) -> list[int]:
        """Return a prompt's ids in `form`. They stay as they are unless all is accounted for."""
        if form is None or (target := form["chat_template"] or self.default) is None:
            return ids
        found = self.read(Prompt(ids, messages))
        turns = rewrapped(found.messages, form)
        if not found.exact or (found.template == target and turns == found.messages):
            return ids
        regular = rewrapped(alternating(found.messages, form["wrapper"]), form)
        if regular != turns and not (form["chat"] and self._can_write(turns, target)):
            turns = regular
        if turns[0][0] == "system" and not self._has_system_role(target):
            turns = ("user", f"{turns[0][1]}\n\n{turns[1][1]}"), *turns[2:]
        text, written = self.decode(ids), self.render(turns, target, found.thinking)
        if not written or self.normalised(written) + found.reply == text:
            return ids
        # An answer that goes on keeps its tokens, which its text alone may not give back.
        asked = text.removesuffix(found.reply)
        cut = bisect_left(range(len(ids)), len(asked), key=lambda n: len(self.decode(ids[:n])))
        if self.decode(ids[:cut]) == asked:
            return self._encode_as(written, form) + ids[cut:]
        return self._encode_as(written + found.reply, form)

    def _can_write(self, turns: Turns, template: str) -> bool:
        """Return whether a template keeps turns in this order, and mislabels none."""
        probes = tuple((role, PROBE) for role, _ in turns)
        return self.parse(self.normalised(self.render(probes, template))).messages == probes

    def _has_system_role(self, template: str) -> bool:
        """Return whether a template writes a system prompt. Some refuse it, and some drop it."""
        return PROBE in self.render([("system", PROBE), ("user", "a")], template)

    def _encode_as(self, text: str, form: PromptForm) -> list[int]:
        """Encode a plain prompt before its start token is added, since that can change its ids."""
        start = self.tokenizer.bos_token
        if form["chat"] or not start or not text.startswith(start):
            return self.encode(text)
        return [self.tokenizer.bos_token_id, *self.encode(text.removeprefix(start))]
