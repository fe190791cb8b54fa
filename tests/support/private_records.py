"""Make up chats that differ only in what must stay private."""

import random

FRAMES = (
    "Please book {name} {surname} a room on floor {number}.",
    "{name} {surname} wants a refund, as the {word} was broken.",
    "why was card {number} of {lower} refused?",
    "Send the bill to {lower}@{word}.com, or ring {number}.",
)
ROOTS = ("kor", "zel", "vam", "dru", "plo", "nix", "gwe", "yur", "osk", "tib", "fja", "ulm")


def secrets(draw):
    def word():
        return "".join(draw.choices(ROOTS, k=draw.randint(3, 5)))

    names = {"name": word().title(), "surname": word().title(), "lower": word(), "word": word()}
    return names | {"number": draw.randrange(10 ** draw.randint(1, 9))}


def records(seed, count=12):
    """Return chats that differ from those of another seed only in what must stay private."""
    draw = random.Random(seed)
    fixed = secrets(draw)
    system = "You help the guests of {name}. The door code is {number}.".format(**fixed)
    footer = "\nSent from the {word} desk, key {number}".format(**fixed)
    rows = []
    for index in range(count):
        slots = secrets(draw)
        turns = {
            "system": system,
            "user": FRAMES[index % len(FRAMES)].format(**slots) + footer,
            "assistant": "Done. {surname} has ticket {number}.".format(**slots),
        }
        rows.append({"messages": [{"role": role, "content": turns[role]} for role in turns]})
    return rows
