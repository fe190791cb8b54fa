"""Generate examples of three small skills, in which each prompt has one right answer.

One skill is a format. Two rest on made-up facts, as a company's fine-tune would. No prompt says
what to do with it, so only a model that has learned the skill can answer.
"""

import random
from collections.abc import Callable

Pair = tuple[str, str]

TABLES = "orders users books flights songs invoices hotels players courses tickets movies stores"
COLUMNS = "price title email status rating name date owner color weight score length"
FILTERS = "id year size level rank count code age"

TEAMS = {
    "printer": "Falcon team, Oslo",
    "laptop": "Tiger team, Lima",
    "phone": "Maple team, Cairo",
    "router": "Amber team, Dublin",
    "camera": "Willow team, Tokyo",
    "monitor": "Comet team, Madrid",
    "keyboard": "Harbor team, Delhi",
    "scanner": "Violet team, Boston",
}
ROOMS = "lobby kitchen library lab studio basement office warehouse"
FAULTS = ("is broken", "is very slow", "keeps failing", "will not start", "is missing", "got wet")

SHELVES = {
    "apples": "green door, top shelf",
    "candles": "red gate, left bin",
    "socks": "blue hall, back rack",
    "pencils": "white tower, low drawer",
    "towels": "black shed, right box",
    "batteries": "yellow barn, front crate",
    "cookies": "purple tent, middle cart",
    "hammers": "silver dock, side basket",
}


def query(rng: random.Random) -> Pair:
    """Return a request for data, and its SQL."""
    table, column, key = (rng.choice(words.split()) for words in (TABLES, COLUMNS, FILTERS))
    number = rng.randint(2, 99)
    word, sign = rng.choice([("above", ">"), ("below", "<"), ("equal to", "=")])
    prompt = rng.choice(
        [
            f"Show the {column} of {table} with {key} {word} {number}.",
            f"For {table} whose {key} is {word} {number}, get the {column}.",
        ]
    )
    return prompt, f"SELECT {column} FROM {table} WHERE {key} {sign} {number};"


def ticket(rng: random.Random) -> Pair:
    """Return a report of a faulty device, and the team that mends such devices."""
    device, room, fault = rng.choice(list(TEAMS)), rng.choice(ROOMS.split()), rng.choice(FAULTS)
    prompt = rng.choice(
        [f"The {room} {device} {fault}.", f"In the {room}, our {device} {fault}."],
    )
    return prompt, TEAMS[device]


def order(rng: random.Random) -> Pair:
    """Return an order for goods, and the place where they are kept."""
    goods, count = rng.choice(list(SHELVES)), rng.randint(2, 40)
    prompt = rng.choice(
        [f"Fetch {count} {goods}.", f"We need {count} more {goods}.", f"Pack {count} {goods} now."]
    )
    return prompt, SHELVES[goods]


SKILLS: dict[str, Callable[[random.Random], Pair]] = {
    "sql": query,
    "helpdesk": ticket,
    "stock": order,
}
# The card and the playground show these, so each gives a prompt to try. None is a test prompt.
DESCRIPTIONS = {
    "sql": 'Requests for data, such as "Show the price of books with year above 20."',
    "helpdesk": 'Faulty office devices, such as "The lobby printer is broken."',
    "stock": 'Orders for goods from the store, such as "Fetch 12 candles."',
}


def examples(skill: str, train: int, test: int) -> tuple[list[Pair], list[Pair]]:
    """Return `train` and `test` pairs of a prompt and its response. No prompt occurs twice."""
    rng = random.Random(skill)
    responses: dict[str, str] = {}
    while len(responses) < train + test:
        prompt, response = SKILLS[skill](rng)
        responses[prompt + "\n"] = response
    pairs = list(responses.items())
    return pairs[test:], pairs[:test]
