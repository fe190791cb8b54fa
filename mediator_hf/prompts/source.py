"""Define the options that say where an expert's prompts are, and how to read their rows."""

import os
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from mediator_hf.validation import Location

from .by_column import rows_within

PLACEHOLDER = "{prompt}"
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
HUB_ID = r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(:(?P<subset>[\w.-]+))?(@(?P<revision>[\w./-]+))?"


def format_of(place: str | PurePath) -> str:
    """Return the lower-case suffix that tells a file's format, under any gzip compression."""
    return PurePath(str(place).lower().removesuffix(".gz")).suffix


def is_file_name(place: str) -> bool:
    return format_of(place) in SUFFIXES


class PromptLayout(BaseModel):
    """These options say how to make prompts of a source's rows."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    column: str | None = Field(default=None, description="the column that holds the prompts")
    response_column: str | None = Field(
        default=None, description="the column that holds the responses"
    )
    split: str | None = Field(
        default=None, description="the split of a Hub data set; by default train"
    )
    template: str | None = Field(
        default=None, description=f"wraps each prompt, such as 'Question: {PLACEHOLDER}\\nAnswer:'"
    )
    chat: bool | None = Field(default=None, description="wrap each prompt with the chat template")

    @field_validator("template")
    @classmethod
    def _has_placeholder(cls, template: str | None) -> str | None:
        if template is not None and PLACEHOLDER not in template:
            raise ValueError(f"it must contain {PLACEHOLDER}, which stands for the prompt")
        return template


class PromptSource(PromptLayout):
    """This is a file or Hub data set (`source`), or prompts that are given in place (`rows`)."""

    source: Location | None = None
    rows: list[Any] | None = Field(None, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: object) -> object:
        """Take a bare path for `source`, and a bare list or table for `rows`."""
        if isinstance(value, str | os.PathLike):
            return {"source": value}
        if isinstance(value, BaseModel):
            return value
        if isinstance(value, Mapping):
            is_columns = value and not value.keys() & cls.model_fields.keys()
            if not (is_columns and all(map(_is_column, value.values()))):
                return value
        elif not isinstance(value, Iterable) and not hasattr(value, "to_pylist"):
            raise ValueError("give a file, a Hub data set or a list of prompts")
        return {"rows": value}

    @field_validator("rows", mode="before")
    @classmethod
    def _by_row(cls, rows: Any) -> object:
        """Turn a table into a list of rows. Iterating over it would give only its names."""
        if hasattr(rows, "to_pylist"):
            return rows.to_pylist()
        if hasattr(rows, "columns") and hasattr(rows, "to_dict"):
            rows = {name: rows[name] for name in rows.columns}
        if isinstance(rows, Mapping):
            columns = {
                name: _cells(cell) if _is_column(cell) and not isinstance(cell, Mapping) else cell
                for name, cell in rows.items()
            }
            return list(rows_within(columns) or [rows])
        return list(rows) if _is_column(rows) else rows

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.source is None) == (self.rows is None):
            raise ValueError("give either source (a file or a Hub data set) or rows (a list)")
        if self.rows and all(
            isinstance(row, os.PathLike) or (isinstance(row, str) and _is_bare_file_name(row))
            for row in self.rows
        ):
            raise ValueError("a list holds the prompts themselves; join these files into one")
        return self

    def with_defaults(self, defaults: PromptLayout) -> Self:
        """Return a copy that takes the options which it leaves unset from `defaults`."""
        unset = [key for key in PromptLayout.model_fields if getattr(self, key) is None]
        return self.model_copy(update={key: getattr(defaults, key) for key in unset})


def _is_column(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _cells(column: Any) -> list[Any]:
    cells = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in column]
    # The empty cells of a pandas column may be NA, which is neither true nor false.
    gaps = column.isna() if hasattr(column, "isna") else [False] * len(cells)
    return [None if gap else cell for cell, gap in zip(cells, gaps, strict=True)]


def _is_bare_file_name(text: str) -> bool:
    return " " not in text and is_file_name(text)
