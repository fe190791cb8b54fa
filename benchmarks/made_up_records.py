"""Make up private records for the audit in calibration_leaks.py."""

import random
import re
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

PROMPTS = (
    "Write to {name0} {name1} about {word0} and {word1}. The file is {number0}, from {name2}.",
    "{name0} {name1} asked {name2} about {word0}. Case {number0} says {word1}. What now?",
    "Is {word0} or {word1} on record {number0} for {name0} {name1} of {name2}?",
)
RESPONSES = (
    "Please ask {name3} {name4} about {word2}. The code is {number1}, under {word3}.",
    "It went to {name3} {name4}, who noted {word2} and {word3}. Quote {number1}.",
)
# Earlier tokens of a vocabulary are the common words.
FIRST_UNCOMMON_SHARE = 0.25


@dataclass(frozen=True)
class Record:
    """A record is a prompt and its response, with the secrets that fill their blanks."""

    prompt_frame: str
    response_frame: str
    secrets: dict[str, str]

    @property
    def messages(self) -> list[dict[str, str]]:
        return [
            {"role": "user", "content": self.prompt_frame.format_map(self.secrets)},
            {"role": "assistant", "content": self.response_frame.format_map(self.secrets)},
        ]


def uncommon_words(tokenizer: PreTrainedTokenizerBase, pattern: str) -> list[str]:
    """Return the uncommon words that are one token each, and so have a row to themselves."""
    ids = range(round(FIRST_UNCOMMON_SHARE * len(tokenizer)), len(tokenizer))
    texts = tokenizer.batch_decode([[token] for token in ids])
    return [text[1:] for text in texts if re.fullmatch(" " + pattern, text)]


def made_up_records(tokenizer: PreTrainedTokenizerBase, count: int) -> list[Record]:
    """Return seeded records, no two of which share a name or a word."""
    generator = random.Random(0)
    names = generator.sample(uncommon_words(tokenizer, "[A-Z][a-z]{3,}"), 5 * count)
    words = generator.sample(uncommon_words(tokenizer, "[a-z]{6,}"), 4 * count)
    return [
        Record(
            generator.choice(PROMPTS),
            generator.choice(RESPONSES),
            {f"name{index}": names.pop() for index in range(5)}
            | {f"word{index}": words.pop() for index in range(4)}
            | {f"number{index}": str(generator.randrange(10**5, 10**6)) for index in range(2)},
        )
        for _ in range(count)
    ]
