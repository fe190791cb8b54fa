"""Small checks on the values in config.json."""

import math
import reprlib
from collections.abc import Callable
from typing import Any

from .errors import RepositoryError

Check = Callable[[Any], bool]


def whole_number(lowest: int, highest: float = math.inf) -> Check:
    return lambda value: type(value) is int and lowest <= value <= highest


def list_of(check: Check, length: int | None = None) -> Check:
    return lambda value: (
        isinstance(value, list | tuple) and length in (None, len(value)) and all(map(check, value))
    )


def distinct(check: Check) -> Check:
    return lambda value: list_of(check)(value) and 0 < len(set(value)) == len(value)


def require(field: str, value: Any, check: Check, wanted: str) -> None:
    if not check(value):
        raise RepositoryError(f"config.json: {field} must be {wanted}, not {reprlib.repr(value)}.")
