"""Experts' prompts: from files, Hub data sets and lists to token ids."""

from .encoding import Sample, encode, encode_all
from .example import Example
from .loading import load_prompts, read_examples, summaries
from .rows import read_rows
from .source import PromptSource

__all__ = [
    "Example",
    "PromptSource",
    "Sample",
    "encode",
    "encode_all",
    "load_prompts",
    "read_examples",
    "read_rows",
    "summaries",
]
