"""Tiny merges for the publishing tests, each built once in a process. Copy one to change it."""

import atexit
import functools
import json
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
        chosen |= {"budget": beside_router(0.4), "calibration_tokens": 128}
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


EXTRAS = {
    "LICENSE": b"MIT",
    "NOTICE.txt": b"Built with others' work.",
    "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
}


def outdated(folder):
    """Return a merge with another release's code: one file differs and one more is imported."""
    shutil.copytree(merged(), folder)
    (folder / "retired.py").write_text("raise ImportError('too old')\n")
    with (folder / "routes.py").open("a") as file:
        file.write("from .retired import anything\n")
    (folder / "handler.py").write_text("# the owner's own\n")
    return folder


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def crediting(folder, part):
    """Return a merge whose report says that one of its parts came from lab/input."""
    shutil.copytree(merged(), folder)
    report = json.loads((folder / "report.json").read_bytes())
    report["router"]["encoder"] = {"bytes": 1} if part == "encoder" else None
    entries = {"base": report["base"], "expert": report["experts"][1]}
    entries.get(part, report["router"]["encoder"])["source"] = "lab/input@0123"
    (folder / "report.json").write_text(json.dumps(report))
    return folder
