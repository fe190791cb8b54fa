"""Recovers a conversation from token ids, and writes it out again in an expert's own form."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import groupby, product, takewhile
from os.path import commonprefix
from typing import Any, TypedDict

from jinja2 import TemplateError

PLACEHOLDER = "{prompt}"
# Stands for each turn's text when a template is rendered to find its markers.
PROBE = "Xqprobe"
ROLES = ("system", "user", "assistant")

Turns = tuple[tuple[str, str], ...]


class PromptForm(TypedDict):
    """How an expert's training prompts looked.

    `chat_template` is None for the tokenizer's own. If `chat` is true, the `wrapper` goes around
    each user turn; if not, the template was made from the wrapper and writes it itself.
    """

    chat_template: str | None
    wrapper: str | None
    chat: bool


@dataclass(frozen=True)
class Conversation:
    """`turns` are (role, text), and `reply` is as much of the last answer as has been written.

    `turns` are the user's and the assistant's, in any order, and end with the user's. `messages`
    are all the turns that were found, with the system prompt and any later system turns in place.

    `template` is the one whose markers were found, and is None for plain text. `thinking` is the
    `enable_thinking` that it was given, if that shows. `exact` says that nothing was left out.
    """

    turns: Turns
    system: str = ""
    reply: str = ""
    template: str | None = None
    wrapper: str | None = None
    thinking: bool | None = None
    exact: bool = False
    messages: Turns = ()


def unwrapped(text: str, wrapper: str) -> str | None:
    """What stands in the wrapper's placeholder, or None if the text is not in that wrapper."""
    before, *_, after = (part.strip() for part in wrapper.split(PLACEHOLDER))
    text = text.strip()
    if not (before or after) or not text.startswith(before) or not text.endswith(after):
        return None
    return text[len(before) : len(text) - len(after)].strip()


def rewrapped(turns: Turns, form: PromptForm) -> Turns:
    """As the form's template must be given them, so that the user's are wrapped just once."""
    if not (wrapper := form["wrapper"]):
        return turns
    around = wrapper if form["chat"] else PLACEHOLDER
    return tuple(
        (role, around.replace(PLACEHOLDER, unwrapped(text, wrapper) or text))
        if role == "user"
        else (role, text)
        for role, text in turns
    )


def with_system(system: str, turns: Turns) -> Turns:
    return (("system", system), *turns) if system else turns


def alternating(messages: Turns, wrapper: str | None) -> Turns:
    """One system prompt, and then the user and the assistant by turns, starting with the user."""
    system = "\n\n".join(text for role, text in messages if role == "system")
    spoken = (
        (role, (role == "user" and wrapper and unwrapped(text, wrapper)) or text)
        for role, text in messages
        if role != "system"
    )
    runs = groupby(spoken, key=lambda turn: turn[0])
    turns = tuple((role, "\n\n".join(text for _, text in run)) for role, run in runs)
    return with_system(system, turns[1:] if turns[0][0] == "assistant" else turns)


class Markers:
    """The text that a chat template puts between turns, found by rendering known ones."""

    def __init__(self, reader: "ConversationReader", template: str) -> None:
        def pieces(*roles: str, thinking: bool | None = None) -> list[str]:
            text = reader.render([(role, PROBE) for role in roles], template, thinking)
            return reader.normalised(text or "").split(PROBE)

        self.reader, self.template, self.opening, self.closing = reader, template, "", ""
        if len(found := pieces("user", "assistant", "user")) != 4:
            return
        start, to_reply, to_user, end = found
        # By whole special tokens, since <s> and </s> merely end alike.
        backwards: list[Any] = [reader.atoms(text)[::-1] for text in (start, to_user)]
        self.opening = "".join(commonprefix(backwards)[::-1])
        self.closing = "".join(commonprefix([reader.atoms(to_reply), reader.atoms(end)]))
        # After a default system prompt, even the first turn follows the end of another.
        if (ending := reader.special.match(end)) and self.opening.startswith(ending[0]):
            self.opening = self.opening.removeprefix(ending[0]).lstrip() or self.opening
        # The marker's leading space may be one that a tokenizer adds only after special tokens.
        again = pieces("user", "user")[1:2]
        if again and not again[0].endswith(self.opening) and self.opening.lstrip() in again[0]:
            self.opening = self.opening.lstrip()
        self.head, self.lead = start.removesuffix(self.opening), to_reply.removeprefix(self.closing)
        ends = {own: pieces("user", thinking=own)[-1] for own in (None, False, True)}
        self.before_answer = {own: text.removeprefix(self.closing) for own, text in ends.items()}
        before, between = [*pieces("system", "user"), ""][:2]
        self.around_system = before, between.removesuffix(self.opening)
        # Some templates mark a system prompt inside the first turn.
        self.inner_system = before.removeprefix(start) if before.startswith(start) else ""
        self.greeting = pieces("assistant", "user")[0].removeprefix(self.head)
        self.greeting = self.greeting.removesuffix(self.lead)

        # What ends each role's turn if the user is next, and else what leads to which role.
        self.endings = {"system": self.around_system[1]}
        self.endings["assistant"] = to_user.removesuffix(self.opening)
        if again and again[0].endswith(self.opening):
            self.endings["user"] = again[0].removesuffix(self.opening)
        self.gaps: dict[str, dict[str, str]] = {role: {} for role in ROLES}
        self.gaps["user"][self.closing] = "assistant"
        for role, following in product(ROLES, ("assistant", "system")):
            roles = ["user", *[role] * (role != "user"), following, "user"]
            if len(found := pieces(*roles)) == len(roles) + 1:
                gap = found[-3].removesuffix(self.lead if following == "assistant" else "")
                # A system turn that is written like an answer is read as one.
                if gap.strip() not in ("", *map(str.strip, self.gaps[role])):
                    self.gaps[role][gap] = following

    def found_in(self, text: str) -> bool:
        _, opened, last = text.rpartition(self.opening)
        # Ordinary words such as "Question:" are a marker only with their counterpart.
        return bool(opened and (self.closing in last or self.reader.special.search(opened)))

    def parse(self, text: str) -> Conversation:
        head, *exchanges = text.split(self.opening)
        messages, after = self._before_the_user(head), self.around_system[1]
        if self.inner_system and after and exchanges[0].startswith(self.inner_system):
            system, _, exchanges[0] = exchanges[0].removeprefix(self.inner_system).partition(after)
            messages.insert(0, ("system", system))
        for exchange in exchanges[:-1]:
            messages += self._turns("user", exchange)
        messages += self._turns("user", exchanges[-1], last=True)
        answer = messages.pop()[1] if messages[-1][0] == "assistant" else ""
        leads = {own: lead for own, lead in self.before_answer.items() if answer.startswith(lead)}
        thinking = max(leads, key=lambda own: len(leads[own]), default=None)
        reply = answer.removeprefix(leads.get(thinking, ""))
        turns = tuple(own for own in messages if own[0] != "system")
        early = takewhile(lambda own: own[0] != "user", messages)
        system = next((words for role, words in early if role == "system"), "")
        said = tuple(own for own in messages if own != ("system", ""))
        found = Conversation(turns, system, reply, self.template, thinking=thinking, messages=said)
        return replace(found, exact=self._accounts_for(text, found))

    def _before_the_user(self, head: str) -> list[tuple[str, str]]:
        """Any system prompt and greeting. The template's own default is neither."""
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
        """Splits a text that starts in a turn of `role`, and runs up to the user's next one.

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
        """Whether the template writes the text again, but for start tokens and padding."""
        reader, turns = self.reader, found.messages
        # Special tokens inside a turn are tool calls or roles that the markers do not cover.
        if any(map(reader.special.search, [found.reply, *(words for _, words in turns)])):
            return False
        again = reader.normalised(reader.render(turns, self.template, found.thinking) or "")
        head, _, body = text.partition(self.opening)
        own_head, _, own_body = again.partition(self.opening)
        heads = head, own_head, self.head
        head, own_head, default = (reader.special.sub("", own).lstrip() for own in heads)
        allowed = "", own_head, own_head.removeprefix(default).lstrip()
        return body == own_body + found.reply and head in allowed


class ConversationReader:
    """Knows the tokenizer's chat template and the experts' forms."""

    def __init__(self, tokenizer: Any, forms: Iterable[PromptForm | None]) -> None:
        self.tokenizer = tokenizer
        known = [form for form in forms if form]
        own = tokenizer.chat_template
        self.default: str | None = own.get("default") if isinstance(own, dict) else own
        # A chat may hold a plain wrapper's markers, but not the other way round.
        ordered = sorted(known, key=lambda form: not form["chat"])
        templates = [self.default, *(form["chat_template"] for form in ordered)]
        self.templates = [template for template in dict.fromkeys(templates) if template]
        wrappers = {form["wrapper"] for form in known if form["wrapper"]}
        self.wrappers = sorted(wrappers, key=lambda wrapper: (-len(wrapper), wrapper))
        self.written_by = {own["chat_template"]: own["wrapper"] for own in known if not own["chat"]}
        added = tokenizer.added_tokens_decoder.values()
        specials = sorted((own.content for own in added if own.special), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        self._markers: tuple[date | None, list[Markers]] = None, []

    def atoms(self, text: str) -> Any:
        return re.findall(f"{self.special.pattern}|.", text, re.DOTALL)

    def words(self, text: str) -> str:
        return self.special.sub(" ", text).strip()

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def normalised(self, text: str) -> str:
        """As it comes back from token ids, since some tokenizers add or drop spaces."""
        return self.decode(self.encode(text))

    def render(
        self, turns: Iterable[tuple[str, str]], template: str, thinking: bool | None = None
    ) -> str | None:
        """None if the template refuses these turns."""
        messages = [{"role": role, "content": text} for role, text in turns]
        options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
        options |= {} if thinking is None else {"enable_thinking": thinking}
        try:
            return self.tokenizer.apply_chat_template(messages, **options)
        except (TemplateError, TypeError):
            return None

    def markers(self) -> list[Markers]:
        # Some templates write today's date.
        if self._markers[0] != date.today():
            found = (Markers(self, template) for template in self.templates)
            usable = [own for own in found if own.opening.strip() and own.closing.strip()]
            self._markers = date.today(), usable
        return self._markers[1]

    def parse(self, text: str) -> Conversation:
        """Text in no known form is a single user turn."""
        found = [markers.parse(text) for markers in self.markers() if markers.found_in(text)]
        return max(found, key=lambda own: own.exact, default=Conversation((("user", text),)))

    def content(self, conversation: Conversation) -> Conversation:
        """The words alone, without special tokens or a known wrapper."""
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

    def reformatted(self, ids: list[int], form: PromptForm | None) -> list[int]:
        """The prompt in `form`. It stays as it is unless all of it can be accounted for."""
        if form is None or (target := form["chat_template"] or self.default) is None:
            return ids
        text = self.decode(ids)
        found = self.parse(text)
        turns = rewrapped(found.messages, form)
        if not found.exact or (found.template == target and turns == found.messages):
            return ids
        regular = rewrapped(alternating(found.messages, form["wrapper"]), form)
        if regular != turns and not (form["chat"] and self._can_write(turns, target)):
            turns = regular
        if turns[0][0] == "system" and not self._has_system_role(target):
            turns = ("user", f"{turns[0][1]}\n\n{turns[1][1]}"), *turns[2:]
        written = self.render(turns, target, found.thinking)
        if not written or self.normalised(written) + found.reply == text:
            return ids
        # An answer that goes on keeps its own tokens, which its text alone may not give back.
        asked = text.removesuffix(found.reply)
        cut = bisect_left(range(len(ids)), len(asked), key=lambda n: len(self.decode(ids[:n])))
        if self.decode(ids[:cut]) == asked:
            return self._encode_as(written, form) + ids[cut:]
        return self._encode_as(written + found.reply, form)

    def _can_write(self, turns: Turns, template: str) -> bool:
        """Some templates refuse roles in an unusual order, and some lose or mislabel a turn."""
        probes = tuple((role, PROBE) for role, _ in turns)
        return self.parse(self.normalised(self.render(probes, template) or "")).messages == probes

    def _has_system_role(self, template: str) -> bool:
        """Some templates refuse a system prompt, and some leave it out."""
        return PROBE in (self.render([("system", PROBE), ("user", "a")], template) or "")

    def _encode_as(self, text: str, form: PromptForm) -> list[int]:
        """A plain prompt is split into tokens before its start token is added, which can matter."""
        start = self.tokenizer.bos_token
        if form["chat"] or not start or not text.startswith(start):
            return self.encode(text)
        return [self.tokenizer.bos_token_id, *self.encode(text.removeprefix(start))]
