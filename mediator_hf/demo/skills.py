"""Three small skills with one right answer each, generated from a seed.

No prompt says what to do with it, so only a model that has learned the skill can answer.
"""

import json
import random
from collections.abc import Callable

Pair = tuple[str, str]

MONTHS = "January February March April May June July August September October November December"
EVENTS = "meeting wedding launch exam concert audit election interview festival deadline trial race"
NAMES = "Anna Ben Carlos Diana Emma Felix Grace Hugo Iris Jack Kate Leo Maria Noah Omar Paul Rosa"
CITIES = "Paris Lima Oslo Cairo Tokyo Dublin Madrid Sydney Boston Vienna Delhi Rome Berlin Seoul"
TABLES = "orders users books flights songs invoices hotels players courses tickets movies stores"
COLUMNS = "price title email status rating name date owner color weight score length"
FILTERS = "id year size level rank count code age"


def date(rng: random.Random) -> Pair:
    year, month, day = rng.randint(1950, 2049), rng.randint(1, 12), rng.randint(1, 28)
    event, name = rng.choice(EVENTS.split()), MONTHS.split()[month - 1]
    prompt = rng.choice(
        [
            f"The {event} is on {name} {day}, {year}.",
            f"Our {event} moved to {day} {name} {year}.",
            f"{name} {day}, {year} was the day of the {event}.",
        ]
    )
    return prompt, f"{year}-{month:02}-{day:02}"


def person(rng: random.Random) -> Pair:
    name, age, city = rng.choice(NAMES.split()), rng.randint(18, 90), rng.choice(CITIES.split())
    prompt = rng.choice(
        [
            f"{name} is {age} and lives in {city}.",
            f"{name}, {age}, comes from {city}.",
            f"In {city} we met {name}, aged {age}.",
        ]
    )
    return prompt, json.dumps({"name": name, "age": age, "city": city})


def query(rng: random.Random) -> Pair:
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


SKILLS: dict[str, Callable[[random.Random], Pair]] = {"dates": date, "json": person, "sql": query}


def examples(skill: str, train: int, test: int) -> tuple[list[Pair], list[Pair]]:
    """Training and test pairs. No answer occurs twice, so a test cannot be passed from memory."""
    rng = random.Random(skill)
    prompts: dict[str, str] = {}
    while len(prompts) < train + test:
        prompt, response = SKILLS[skill](rng)
        prompts.setdefault(response, prompt + "\n")
    pairs = [(prompt, response) for response, prompt in prompts.items()]
    return pairs[test:], pairs[:test]
