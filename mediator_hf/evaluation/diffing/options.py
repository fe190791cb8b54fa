"""Validate the options of `diff`, among them the limits beyond which it fails a pipeline."""

import re
from fractions import Fraction
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

Kind = Literal["broken", "fixed", "moved", "reweighted", "answer"]
# These are the ways in which a row can change, in the order in which they are listed.
KINDS: tuple[Kind, ...] = get_args(Kind)
# These can fail a pipeline.
Limited = Literal["broken", "moved", "reweighted", "answer"]

Count = Annotated[int, Field(ge=1)]


def allowed_rows(limit: str, rows: int) -> int:
    """Return how many of so many `rows` a limit such as "3" or "2.5%" allows."""
    return int(Fraction(limit[:-1]) * rows / 100) if limit.endswith("%") else int(limit)


class DiffOptions(BaseModel):
    """These are the options. `fail_on` maps a kind of change to the most rows that may have it."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    chat: bool = False
    routes_only: bool = False
    fail_on: dict[Limited, str] = {}
    limit: Count | None = None
    max_new_tokens: Count = 64
    batch_size: Count = 8
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"

    @field_validator("fail_on")
    @classmethod
    def _are_limits(cls, limits: dict[str, str]) -> dict[str, str]:
        for kind, limit in limits.items():
            if not re.fullmatch(r"\d{1,9}|\d{1,2}(\.\d{1,9})?%", limit, re.ASCII):
                raise ValueError(
                    f"the limit on {kind} is a number of rows or a share below 100%, such as 3 or "
                    f"2.5%; got {limit[:40]!r}"
                )
        return limits

    @model_validator(mode="after")
    def _can_fail(self) -> "DiffOptions":
        if self.routes_only and "answer" in self.fail_on:
            raise ValueError("--fail-on answer needs answers, and --routes-only writes none")
        return self
