"""Experts' prompts: from files, Hub data sets and lists to token ids."""

from mediator_hf.prompts.encoding import Sample, encode, encode_all
from mediator_hf.prompts.example import Example
from mediator_hf.prompts.loading import load_prompts, read_examples, summaries
from mediator_hf.prompts.rows import read_rows
from mediator_hf.prompts.source import PromptSource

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
