"""Find the answer, or the program, in what a model wrote."""

import re
import string
from decimal import Decimal
from fractions import Fraction
from typing import Any

from . import programs
from .tasks import Item

# A repository's own sampling settings must not decide a score.
GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
}
NUMBER = r"(?<![\w.])-?\$?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:/[1-9]\d*)?"
# Spreadsheets, and JSON's writers, put very large and very small numbers in this form.
SCIENTIFIC = r"(?<![\w.])-?\d+(?:\.\d+)?[eE][-+]\d{1,3}(?!\w)"
MARKER = r"(?i)####|answer is:?|\\boxed\{"


def end_of_answer(item: Item, text: str) -> int | None:
    """Return where a model that does not stop has gone on to something else, if it has."""
    if item.completes_prompt and item.example.messages is None:
        found = re.search(r"\n[^\s#]", "\n" + text)
    elif label := re.match(r"\w+:", item.example.prompt or ""):
        found = re.search("\n" + label[0], text)
    else:
        return None
    return found.start() if found else None


def answer_text(
    tokenizer: Any, item: Item, prompt: list[int], written: list[int]
) -> tuple[str, bool]:
    """Return the answer in the tokens `written`, and whether they go on to something else."""
    # Some tokenizers drop a leading space, which may be a program's indentation.
    before, whole = (
        tokenizer.decode(tokens, skip_special_tokens=True)
        for tokens in (prompt[-4:], prompt[-4:] + written)
    )
    text = whole[len(before) :]
    end = end_of_answer(item, text)
    return text[:end], end is not None


def _number(text: str) -> Fraction:
    above, _, below = text.replace(",", "").replace("$", "").partition("/")
    # It goes through Decimal, since int() refuses the thousands of digits that a model may write.
    return Fraction(Decimal(above)) / Fraction(Decimal(below or 1))


def _words(text: str) -> list[str]:
    words = text.casefold().translate(str.maketrans("", "", string.punctuation)).split()
    return [word for word in words if word not in ("a", "an", "the")] or words or text.split()


def matches(text: str, answer: str) -> bool:
    """Return whether a model's text gives the answer.

    A number is the first after a marker such as "answer is", or else the last in the text.
    Anything else is the first line after the marker, less case, articles and punctuation.
    """
    answer = answer.rpartition("####")[2].strip()
    marker = re.search(MARKER, text)
    rest = text[marker.end() :] if marker else text
    if re.fullmatch(f"{NUMBER}|{SCIENTIFIC}", answer):
        numbers = re.findall(f"{SCIENTIFIC}|{NUMBER}", rest)
        return bool(numbers) and _number(numbers[0 if marker else -1]) == _number(answer)
    return _words(answer) in (_words(rest.strip().partition("\n")[0]), _words(text))


def program(item: Item, text: str) -> str:
    """Return the written code, followed by the row's tests."""
    fenced = re.search(r"```[^\n]*\n(.*?)(?:```|\Z)", text, re.DOTALL)
    if item.completes_prompt and item.example.messages is None:
        code = (item.example.prompt or "") + text
    else:
        code = (fenced[1] if fenced else text).lstrip()
    return f"{code}\n\n{item.tests}\n"


def is_right(item: Item, text: str) -> bool:
    """Return whether a text gives one of the row's answers, or else passes its tests."""
    if item.answers:
        return any(matches(text, answer) for answer in item.answers)
    return programs.passes(program(item, text))
