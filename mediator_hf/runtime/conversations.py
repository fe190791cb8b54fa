"""Recovers a conversation from token ids, and writes it out again in an expert's own form."""

import re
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

    `template` is the one whose markers were found, and is None for plain text.
    """

    turns: Turns
    system: str = ""
    reply: str = ""
    template: str | None = None
    wrapper: str | None = None


def unwrapped(text: str, wrapper: str) -> str | None:
    """What stands in the wrapper's placeholder, or None if the text is not in that wrapper."""
    before, *_, after = (part.strip() for part in wrapper.split(PLACEHOLDER))
    text = text.strip()
    if not (before or after) or not text.startswith(before) or not text.endswith(after):
        return None
    return text[len(before) : len(text) - len(after)].strip()


class Markers:
    """The text that a chat template puts between turns, found by rendering known ones."""

    def __init__(self, reader: "ConversationReader", template: str) -> None:
        def pieces(*roles: str) -> list[str]:
            text = reader.render([(role, PROBE) for role in roles], template)
            return reader.normalised(text or "").split(PROBE)

        self.template, self.opening, self.closing = template, "", ""
        if len(found := pieces("user", "assistant", "user")) != 4:
            return
        start, to_reply, to_user, end = found
        # By whole special tokens, since <s> and </s> merely end alike.
        backwards: list[Any] = [reader.atoms(text)[::-1] for text in (start, to_user)]
        self.opening = "".join(commonprefix(backwards)[::-1])
        self.closing = "".join(commonprefix([reader.atoms(to_reply), reader.atoms(end)]))
        self.head = start.removesuffix(self.opening)
        self.around_reply = to_reply.removeprefix(self.closing), to_user.removesuffix(self.opening)
        self.before_answer = end.removeprefix(self.closing)
        before, between, *_ = [*pieces("system", "user"), "", ""]
        self.around_system = before, between.removesuffix(self.opening)

    @property
    def usable(self) -> bool:
        return bool(self.opening.strip() and self.closing.strip())

    def parse(self, text: str) -> Conversation:
        head, *exchanges = text.split(self.opening)
        turns, answer = [], ""
        for exchange in exchanges:
            words, _, answer = exchange.partition(self.closing)
            reply = answer.removeprefix(self.around_reply[0]).removesuffix(self.around_reply[1])
            turns += [("user", words), ("assistant", reply)]
        before, after = self.around_system
        system = head.split(before, 1)[-1] if before else head
        return Conversation(
            tuple(turn for turn in turns[:-1] if turn != ("assistant", "")),
            system="" if head.endswith(self.head) and self.head else system.removesuffix(after),
            reply=answer.removeprefix(self.before_answer),
            template=self.template,
        )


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

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def normalised(self, text: str) -> str:
        """As it comes back from token ids, since some tokenizers add or drop spaces."""
        return self.decode(self.encode(text))

    def render(self, turns: Iterable[tuple[str, str]], template: str) -> str | None:
        messages = [{"role": role, "content": text} for role, text in turns]
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=True
            )
        except (TemplateError, TypeError):
            return None

    def markers(self) -> list[Markers]:
        # Some templates write today's date.
        if self._markers[0] != date.today():
            found = (Markers(self, template) for template in self.templates)
            self._markers = date.today(), [own for own in found if own.usable]
        return self._markers[1]

    def parse(self, text: str) -> Conversation:
        """Text in no known form is a single user turn."""
        for markers in self.markers():
            _, opened, last = text.rpartition(markers.opening)
            # Ordinary words such as "Question:" are a marker only with their counterpart.
            if opened and (markers.closing in last or self.special.search(opened)):
                return markers.parse(text)
        return Conversation((("user", text),))

    def content(self, conversation: Conversation) -> Conversation:
        """The words alone, without special tokens or a known wrapper."""
        turns, used = [], self.written_by.get(conversation.template)
        for role, text in conversation.turns:
            text = self.special.sub(" ", text).strip()
            for wrapper in self.wrappers if role == "user" else ():
                if inner := unwrapped(text, wrapper):
                    text, used = inner, wrapper
                    break
            turns.append((role, text))
        system = self.special.sub(" ", conversation.system).strip()
        return replace(conversation, turns=tuple(turns), system=system, wrapper=used)

    def reformatted(self, ids: list[int], form: PromptForm | None) -> list[int]:
        """The prompt in `form`. It stays as it is unless all of it can be accounted for."""
        if form is None:
            return ids
        found, target = self.parse(self.decode(ids)), form["chat_template"] or self.default
        wrapper = form["wrapper"] if form["chat"] else None
        if found.template is None or target is None or (found.template == target and not wrapper):
            return ids
        system = self.special.sub("", found.system).strip() and found.system
        opening = [("system", system)] if system else []
        again = self.render([*opening, *found.turns], found.template)
        # Special tokens inside a turn are tool calls or roles that the markers do not cover.
        if again is None or any(self.special.search(text) for _, text in [*opening, *found.turns]):
            return ids
        if not self.decode(ids).endswith(self.normalised(again + found.reply)):
            return ids
        turns = [
            (role, self._rewrapped(text, form) if role == "user" else text)
            for role, text in found.turns
        ]
        text = self.render([*opening, *turns], target)
        if text is None and system:
            # Some templates have no system role.
            text = self.render([("user", f"{system}\n\n{turns[0][1]}"), *turns[1:]], target)
        return ids if text is None else self.encode(text + found.reply)

    @staticmethod
    def _rewrapped(text: str, form: PromptForm) -> str:
        if not (wrapper := form["wrapper"]):
            return text
        words = unwrapped(text, wrapper) or text
        return wrapper.replace(PLACEHOLDER, words) if form["chat"] else words
