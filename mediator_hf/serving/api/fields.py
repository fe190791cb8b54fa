"""Hold every object in a request to one rule: a field is read, asks for nothing, or is refused."""

import json
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, model_validator

Json = dict[str, Any]


class FieldFault(ValueError):
    """A check of a whole object has found fault with its field `name`, which it also names."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


class Fields(BaseModel):
    """An object whose declared fields the server obeys. Any other must be null, or be listed.

    Attributes:
        neutral: For each field that the server does not read, the values that ask for what the
            server does anyway.
        labels: The fields that only describe the object, so that no value changes the answer.
    """

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    neutral: ClassVar[dict[str, list[Any]]] = {}
    labels: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="after")
    def _refuse_unread(self) -> Self:
        unread = self.model_extra or {}
        refused = [
            name
            for name, value in unread.items()
            if value is not None and name not in self.labels and not self._is_neutral(name, value)
        ]
        if refused:
            raise FieldFault(refused[0][:64], "; ".join(map(self._refusal, refused[:4])))
        unread.clear()
        return self

    def _is_neutral(self, name: str, value: Any) -> bool:
        # To Python, 0 equals False, but a `logprobs` of 0 asks for something.
        return any(
            value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
            for neutral in self.neutral.get(name, ())
        )

    def _refusal(self, name: str) -> str:
        if allowed := " or ".join(map(json.dumps, self.neutral.get(name, ()))):
            return f"`{name}` is supported only as {allowed}"
        return f"`{name[:64]}` is not supported"
