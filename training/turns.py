"""Generate users' turns of many shapes, in which the place of the request is known."""

import random
import re
from itertools import chain
from typing import NamedTuple

from texts import dialogues, needs, read

from mediator_hf.job.everyday import everyday_prompts
from mediator_hf.routing.public_text import follow_ups, instructions, paraphrases

SYMBOL = re.compile(r"<<(\w+)>>")
# These stand around the request until the whole turn has been written.
START, STOP = "\ue000", "\ue001"
# This is how often a request is put in each kind of wrapper.
WRAPPERS = {
    "retrieval": 5,
    "notes": 5,
    "email": 4,
    "quotation": 6,
    "aside": 4,
    "foreign": 2,
    "prose": 2,
}
PLAIN_PASTING = (
    *(f"<<request>>{gap}<<passage>>" for gap in ("\n\n", "\n\n", "\n", ": ", ":\n")),
    *(f"<<passage>>{gap}<<request>>" for gap in ("\n\n", "\n\n", "\n", " ")),
)
# A new request may point back at the conversation, and still be a new one.
BACK_REFERENCES = ("too", "as well", "there", "that day", "for then", "while I'm there", "instead")


class Turn(NamedTuple):
    """The request is `text[start:stop]`, and `kind` is one of the finder's kinds of turn."""

    text: str
    start: int
    stop: int
    kind: str


def with_slips(text: str, draw: random.Random) -> str:
    """Return a text in which about half of the longer words lose or swap a letter."""

    def slipped(found: re.Match[str]) -> str:
        word, at = found[0], draw.randrange(1, len(found[0]) - 1)
        dropped, swapped = word[:at] + word[at + 1 :], word[at + 1] + word[at]
        return draw.choice((word, word, dropped, word[:at] + swapped + word[at + 2 :]))

    return re.sub("[a-z]{4,}", slipped, text.lower())


class TurnWriter:
    """A writer expands the grammar in training/text, where <<name>> stands for one of a list."""

    def __init__(self, seed: int | str) -> None:
        self.draw = random.Random(seed)
        foreign = [texts for code, texts in read("languages").items() if code != "en"]
        help_pages, prose = read("passages_help"), read("passages_prose")
        self.foreign = foreign
        self.passages = help_pages["passages"] + prose["passages"]
        self.long = read("long_requests")["requests"]
        pasting = read("pasting")
        # The other wordings are left for the weigher, which must see the finder on new text.
        tasks = [text for texts in pasting["tasks"].values() for text in texts[::2]]
        self.instructions = [
            *read("long_requests")["instructions"],
            *tasks,
            *chain(*instructions()),
        ]
        self.pasted = pasting["texts"][::2]
        self.short = [*needs(), *everyday_prompts(), *(t for g in paraphrases() for t in g)]
        self.short += read("requests_more")["requests"] * 3
        self.statements = [text for text in needs() if text[0].isupper() and text[-1] == "."]
        self.later = [*follow_ups(), *(text for texts in foreign for text in texts["follow_ups"])]
        replies: list[str] = []
        for dialogue in dialogues("dialogues_booking", "dialogues_help"):
            for at, (text, domain) in enumerate(dialogue):
                if domain is None:
                    replies.append(text)
                else:
                    (self.later if at and domain == dialogue[at - 2][1] else self.short).append(
                        text
                    )
        openings = (re.match(r"[\w' ]{2,20}[.!,](?= )", text) for text in self.later)
        self.acknowledgements = [found[0] for found in openings if found]
        cut = (part for text in self.passages for part in re.split(r"(?<=[.!?]) ", text))
        self.grammar = read("applications") | read("people")
        self.whole = {**read("wrappers_apps"), **read("wrappers_people")}
        self.grammar |= {
            "passage": self.passages,
            "sentence": [*prose["sentences"] * 4, *cut, *replies],
            "subject": prose["subjects"],
            "title": help_pages["titles"],
            "record": help_pages["records"],
            "name": prose["names"],
            "date": prose["dates"],
            "number": [str(int(1.2**power)) for power in range(70)],
        }

    def turn(self) -> Turn:
        draw = self.draw
        shape = draw.choices(("bare", "wrapped", "pasted", "note"), (28, 54, 13, 5))[0]
        if shape == "note":
            return Turn(self.expanded("<<notes_alone>>"), 0, 0, "note")
        kind = "follow-up" if draw.random() < (0.3 if shape == "bare" else 0.05) else "request"
        request = draw.choice(self.later) if kind == "follow-up" else self.request(shape == "bare")
        if shape == "pasted":
            kind, request = "request", draw.choice(self.instructions)
        elif kind == "request" and draw.random() < 0.1:
            request = re.sub(r"(?=[.?]?$)", f" {draw.choice(BACK_REFERENCES)}", request, count=1)
        text = f"{START}{self.retyped(request) or request}{STOP}"
        if shape == "bare" and draw.random() < 0.2:
            # A new request often comes right after an answer to the assistant.
            text = f"{draw.choice(self.acknowledgements)} {text}"
        if shape != "bare":
            text = self.wrapped(text, "pasted" if shape == "pasted" else None)
            if draw.random() < 0.12:
                text = self.wrapped(text, draw.choice(("notes", "retrieval", "email")))
        text = self.respaced(text)
        start, stop = text.index(START), text.index(STOP) - 1
        return Turn(text.replace(START, "").replace(STOP, ""), start, stop, kind)

    def request(self, is_bare: bool) -> str:
        draw = self.draw
        sources = self.short, self.long, draw.choice(self.foreign)["requests"]
        return draw.choice(draw.choices(sources, (5, 4, 1) if is_bare else (16, 2, 1))[0])

    def wrapped(self, request: str, symbol: str | None = None) -> str:
        draw = self.draw
        symbol = symbol or draw.choices(list(WRAPPERS), list(WRAPPERS.values()))[0]
        if symbol == "foreign":
            texts = draw.choice(self.foreign)
            if request.isascii() and draw.random() < 0.8:
                request = f"{START}{self.retyped(draw.choice(texts['requests']))}{STOP}"
            layout = draw.choice(texts["wrappers"])
            layout = re.sub("<<passage>>", lambda _: draw.choice(texts["passages"]), layout)
        elif symbol == "prose":
            # Nothing but its own words marks the request in this paragraph.
            sides = (" ".join(draw.sample(self.passages, draw.randint(1, 2))) for _ in range(2))
            layout = " <<request>> ".join(sides)
        elif symbol == "pasted":
            layout = draw.choice(PLAIN_PASTING if draw.random() < 0.5 else self.grammar[symbol])
            if draw.random() < 0.6:
                layout = layout.replace("<<passage>>", "<<own_words>>")
            if ">>:" in layout:
                request = re.sub(f"[.?!:]{STOP}", STOP, request)
        elif symbol in self.whole and draw.random() < 0.55:
            layout = draw.choice(self.whole[symbol])
        else:
            layout = f"<<{symbol}>>"
        before, after = self.expanded(layout).split("<<request>>")
        if symbol == "aside" and before.endswith(". ") and draw.random() < 0.3:
            before = before[:-2] + ", "
        return before + request + after

    def expanded(self, text: str) -> str:
        return SYMBOL.sub(lambda found: self.symbol(found[1]), text)

    def symbol(self, name: str) -> str:
        draw = self.draw
        if name == "request":
            return "<<request>>"
        if name == "own_words":
            # Only the instruction beside them shows that these are no request.
            joined = " ".join(draw.sample(self.statements, draw.randint(2, 4)))
            return draw.choice((draw.choice(self.pasted), joined))
        if name == "question" or (name == "sentence" and draw.random() < 0.15):
            return self.retyped(draw.choice(self.short))
        if name == "passage" and draw.random() < 0.6:
            # Most are cut short, which is quicker to learn from, and a few are very long.
            if draw.random() < 0.05:
                return draw.choice((" ", "\n\n")).join(draw.sample(self.passages, 8))
            sentences = re.split(r"(?<=[.!?]) ", draw.choice(self.passages))
            return " ".join(sentences[draw.randrange(len(sentences)) :][:2])
        return self.expanded(draw.choice(self.grammar[name]))

    def retyped(self, text: str) -> str:
        """Return a text with the case and the last mark that another person might give it."""
        chance = self.draw.random()
        if chance < 0.2:
            return re.sub(r"[.?!,]", "", text.lower()) if len(text) < 90 else text.lower()
        if chance < 0.27:
            return text.rstrip(".?!")
        if chance < 0.4 and text[-1].isalnum():
            return text[0].upper() + text[1:] + self.draw.choice(".?")
        return text

    def respaced(self, text: str) -> str:
        """Change some line breaks, or the spaces in JSON, as clients do."""
        chance = self.draw.random()
        if chance < 0.1:
            return text.replace("\n\n", "\n")
        if chance < 0.15:
            return re.sub("\n+", "\n\n", text)
        if chance > 0.5:
            return re.sub(r'(?<="[:,])\s+(?=")', "", text)
        if chance < 0.2:
            return re.sub(r"(?<=[.?!:,\"])\n+", " ", text)
        return text
