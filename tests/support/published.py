"""Tiny merges for the publishing tests, each built once in a run. Copy one to change it."""

import functools
import json
import re
import shutil

import tiny
from markdown_it import MarkdownIt
from routers import beside_router
from sharing import shared_folder

import mediator_hf

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@functools.cache
def pool(family="llama"):
    names = ("math", "code")
    home = shared_folder(("published pool", family), lambda at: tiny.make_pool(at, family, names))
    experts = {name: str(home / name) for name in names}
    return tiny.TinyPool(str(home / "base"), experts, {name: tiny.prompts(name) for name in names})


def options(family="llama", **changes):
    inputs = pool(family)
    usual = {"base": inputs.base, "experts": inputs.experts, "prompts": inputs.prompts}
    return usual | {"recipe": "lossless", "calibration_tokens": 64} | changes


def merged(recipe="lossless", family="llama", routed=True):
    name = f"{family}-{recipe}-{routed}"

    def build(place):
        chosen = options(family, recipe=recipe, **({} if routed else {"prompts": None}))
        if recipe == "auto":
            chosen |= {"budget": beside_router(0.4), "calibration_tokens": 128}
        mediator_hf.merge(out=place / name, **chosen)

    return shared_folder(("published merge", name), build) / name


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
