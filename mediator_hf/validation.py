"""Turn pydantic's findings into one OptionError that a person can act on."""

import difflib
import os
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.wording import some

MAX_PROBLEMS_SHOWN = 20
MAX_LISTED = 50

Model = TypeVar("Model", bound=BaseModel)


def user_path(given: str | os.PathLike[str]) -> Path:
    """Expand a leading ~. As in a shell, and unlike in pathlib, an unknown ~user stays."""
    return Path(os.path.expanduser(given))  # noqa: PTH111


def _location(value: object) -> object:
    if isinstance(value, str | os.PathLike):
        # Shells leave the ~ of NAME=~/folder alone, and pathlib would drop a leading "./".
        return os.path.expanduser(value)  # noqa: PTH111
    return value


Location = Annotated[str, Field(min_length=1, max_length=4096), BeforeValidator(_location)]
"""A location is a local path or a Hub id."""


def choice(given: object, allowed: Iterable[str]) -> str:
    """Say that `given` is not allowed, what is, and what was probably meant."""
    by_lower_case = {name.lower(): name for name in allowed}
    nearest = difflib.get_close_matches(str(given).lower()[:100], by_lower_case, n=1)
    hint = f". Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""
    names = some(by_lower_case.values(), MAX_LISTED)
    return escaped(f"{reprlib.repr(given)} is not one of {names}{hint}")


def escaped(text: str) -> str:
    """Escape control characters, which a terminal would obey, so that the user can see them."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _describe(problem: Mapping[str, Any], model: type[BaseModel], nested: type[BaseModel]) -> str:
    *parents, last = [str(part) for part in problem["loc"] if part != "[key]"] or [""]
    key = ".".join([*parents, last])[:100]
    match problem["type"]:
        case "extra_forbidden":
            cause = "unknown option; " + choice(last, (nested if parents else model).model_fields)
        case "literal_error":
            allowed = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "")
            cause = choice(problem["input"], allowed.split(", "))
        case "value_error":
            cause = str(problem["ctx"]["error"])
        case "missing":
            cause = "this option is required"
        case _ if problem["input"] is None:
            cause = "it has no value"
        case _:
            cause = f"{problem['msg']}, got {reprlib.repr(problem['input'])}"
    return escaped(f"{key}: {cause}" if key else cause)


def validated(
    model: type[Model], values: object, origin: str = "", nested: type[BaseModel] | None = None
) -> Model:
    """Build `model`, or report every problem at once. `nested` is the model of inner mappings."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
    lines = [_describe(found, model, nested or model) for found in problems[:MAX_PROBLEMS_SHOWN]]
    if len(problems) > len(lines):
        lines.append(f"and {len(problems) - len(lines)} more")
    if len(lines) == 1:
        raise OptionError(f"{origin}: {lines[0]}" if origin else lines[0])
    heading = f"{len(problems)} problems in {origin or 'the options'}:"
    raise OptionError("\n  ".join([heading, *lines]))
