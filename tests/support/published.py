"""Tiny merges for the publishing tests, each built once in a process. Copy one to change it."""

import atexit
import functools
import re
import shutil
import tempfile
from pathlib import Path

import tiny
from markdown_it import MarkdownIt
from routers import beside_router

import mediator_hf

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@functools.cache
def _home():
    home = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    return home


@functools.cache
def pool(family="llama"):
    return tiny.make_pool(_home() / family, family, names=("math", "code"))


def options(family="llama", **changes):
    inputs = pool(family)
    usual = {"base": inputs.base, "experts": inputs.experts, "prompts": inputs.prompts}
    return usual | {"recipe": "lossless", "calibration_tokens": 64} | changes


def merged(recipe="lossless", family="llama", routed=True):
    out = _home() / f"{family}-{recipe}-{routed}"
    if out.exists():
        return out
    chosen = options(family, recipe=recipe, **({} if routed else {"prompts": None}))
    if recipe == "auto":
        chosen |= {"budget": beside_router(0.4), "calibration_tokens": 256}
    mediator_hf.merge(out=out, **chosen)
    return out


def snippet(card):
    return re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]


def read_card(folder):
    return (folder / "README.md").read_text(encoding="utf-8")


def cells(markdown):
    rows = []
    for token in MARKDOWN.parse(markdown):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline" and token.level == 4:
            rows[-1].append("".join(child.content for child in token.children))
    return rows
