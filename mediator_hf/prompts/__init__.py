"""Read experts' prompts from files, Hub data sets and lists, and turn them into token ids.

`rows.py` streams a source's rows, `example.py` makes an `Example` of each, `loading.py` draws a
sample of those, and `encoding.py` encodes it. `labelled.py` reads rows that name their expert.
"""

from .encoding import Sample, encode, encode_all
from .example import Example
from .labelled import LabelledExample, read_labelled
from .loading import load_prompts, read_examples, summaries
from .rows import read_rows
from .source import PromptSource

__all__ = [
    "Example",
    "LabelledExample",
    "PromptSource",
    "Sample",
    "encode",
    "encode_all",
    "load_prompts",
    "read_examples",
    "read_labelled",
    "read_rows",
    "summaries",
]
