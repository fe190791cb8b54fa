"""Recovers a conversation from token ids, and writes it out again in an expert's own form."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from os.path import commonprefix
from typing import Any, TypedDict

from jinja2 import TemplateError

PLACEHOLDER = "{prompt}"
# Stands for each turn's text when a template is rendered to find its markers.
PROBE = "Xqprobe"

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


def unwrapped(text: str, wrapper: str) -> str | None:
    """What stands in the wrapper's placeholder, or None if the text is not in that wrapper."""
    before, *_, after = (part.strip() for part in wrapper.split(PLACEHOLDER))
    text = text.strip()
    if not (before or after) or not text.startswith(before) or not text.endswith(after):
        return None
    return text[len(before) : len(text) - len(after)].strip()


def rewrapped(text: str, form: PromptForm) -> str:
    """A user's turn as the form's template must be given it, so that it is wrapped just once."""
    if not (wrapper := form["wrapper"]):
        return text
    words = unwrapped(text, wrapper) or text
    return wrapper.replace(PLACEHOLDER, words) if form["chat"] else words


def with_system(system: str, turns: Turns) -> Turns:
    return (("system", system), *turns) if system else turns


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
        self.head = start.removesuffix(self.opening)
        self.around_reply = to_reply.removeprefix(self.closing), to_user.removesuffix(self.opening)
        ends = {own: pieces("user", thinking=own)[-1] for own in (None, False, True)}
        self.before_answer = {own: text.removeprefix(self.closing) for own, text in ends.items()}
        before, between = [*pieces("system", "user"), ""][:2]
        self.around_system = before, between.removesuffix(self.opening)
        # Some templates mark a system prompt inside the first turn.
        self.inner_system = before.removeprefix(start) if before.startswith(start) else ""

    def found_in(self, text: str) -> bool:
        _, opened, last = text.rpartition(self.opening)
        # Ordinary words such as "Question:" are a marker only with their counterpart.
        return bool(opened and (self.closing in last or self.reader.special.search(opened)))

    def parse(self, text: str) -> Conversation:
        head, *exchanges = text.split(self.opening)
        (before, after), system, answer = self.around_system, "", ""
        if self.reader.words(head) not in ("", self.reader.words(self.head)):
            system = (head.split(before, 1)[-1] if before else head).removesuffix(after)
            # SentencePiece puts a space before plain text.
            system = system.removeprefix(" ")
        elif self.inner_system and after and exchanges[0].startswith(self.inner_system):
            system, _, exchanges[0] = exchanges[0].removeprefix(self.inner_system).partition(after)
        turns = []
        for number, exchange in enumerate(exchanges, 1):
            words, closed, answer = exchange.partition(self.closing)
            turns.append(("user", words))
            if closed and number < len(exchanges):
                lead, trail = self.around_reply
                turns.append(("assistant", answer.removesuffix(trail).removeprefix(lead)))
        leads = {own: lead for own, lead in self.before_answer.items() if answer.startswith(lead)}
        thinking = max(leads, key=lambda own: len(leads[own]), default=None)
        reply = answer.removeprefix(leads.get(thinking, ""))
        found = Conversation(tuple(turns), system, reply, self.template, thinking=thinking)
        return replace(found, exact=self._accounts_for(text, found))

    def _accounts_for(self, text: str, found: Conversation) -> bool:
        """Whether the template writes the text again, but for start tokens and padding."""
        reader, turns = self.reader, with_system(found.system, found.turns)
        # Special tokens inside a turn are tool calls or roles that the markers do not cover.
        if any(map(reader.special.search, [found.reply, *(words for _, words in turns)])):
            return False
        again = reader.normalised(reader.render(turns, self.template, found.thinking) or "")
        head, _, body = text.partition(self.opening)
        own_head, _, own_body = again.partition(self.opening)
        head, own_head = (reader.special.sub("", own).lstrip() for own in (head, own_head))
        return body == own_body + found.reply and head in ("", own_head)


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
        turns = tuple(
            (role, rewrapped(words, form) if role == "user" else words)
            for role, words in found.turns
        )
        if not found.exact or (found.template == target and turns == found.turns):
            return ids
        if found.system and not self._has_system_role(target):
            turns = ("user", f"{found.system}\n\n{turns[0][1]}"), *turns[1:]
        else:
            turns = with_system(found.system, turns)
        written = self.render(turns, target, found.thinking)
        if not written or self.normalised(written) + found.reply == text:
            return ids
        # An answer that goes on keeps its own tokens, which its text alone may not give back.
        asked = text.removesuffix(found.reply)
        cut = bisect_left(range(len(ids)), len(asked), key=lambda n: len(self.decode(ids[:n])))
        if self.decode(ids[:cut]) == asked:
            return self._encode_as(written, form) + ids[cut:]
        return self._encode_as(written + found.reply, form)

    def _has_system_role(self, template: str) -> bool:
        """Some templates refuse a system prompt, and some leave it out."""
        return PROBE in (self.render([("system", PROBE), ("user", "a")], template) or "")

    def _encode_as(self, text: str, form: PromptForm) -> list[int]:
        """A plain prompt is split into tokens before its start token is added, which can matter."""
        start = self.tokenizer.bos_token
        if form["chat"] or not start or not text.startswith(start):
            return self.encode(text)
        return [self.tokenizer.bos_token_id, *self.encode(text.removeprefix(start))]
