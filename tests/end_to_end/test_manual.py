"""Check that the manual's links lead somewhere, and that the names in it are the package's."""

import argparse
import builtins
import functools
import importlib
import json
import re
import shlex
from collections import Counter

import pytest
import torch
from markdown_it import MarkdownIt
from oracles import load
from paths import FORMATS, ROOT
from transformers import CONFIG_MAPPING

import mediator_hf
from mediator_hf import cli
from mediator_hf.runtime import errors

MARKDOWN = MarkdownIt("commonmark").enable("table")
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDE = [page for page in (ROOT / "docs").glob("*.md") if page.stem != "contributing"]
COMMANDS = ROOT / "docs/reference/commands.md"
MODEL = ROOT / "docs/reference/model.md"
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")


@functools.cache
def tokens(page):
    return MARKDOWN.parse(page.read_text(encoding="utf-8"))


def inline(blocks, kind):
    return [child for block in blocks for child in block.children or () if child.type == kind]


@functools.cache
def sections(page):
    """Return the tokens from each heading to the next, by the anchor that GitHub gives it."""
    found, seen, section = {}, Counter(), []
    for index, token in enumerate(tokens(page)):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens(page)[index + 1].children)
            anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            section = found[f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor] = []
            seen[anchor] += 1
        section.append(token)
    return found


def table_rows(section):
    """Return each row of the section's tables, as the code spans in each of its cells."""
    rows = []
    for index, token in enumerate(section):
        if token.type == "tr_open" and section[index + 1].type == "td_open":
            rows.append([])
        elif token.type == "td_open":
            rows[-1].append([span.content for span in inline([section[index + 1]], "code_inline")])
    return rows


def first_column(section):
    return [span for row in table_rows(section) for span in row[0]]


@functools.cache
def parser_flags():
    """Return each verb's flags."""
    actions = cli.build_parser()._actions
    [verbs] = [action for action in actions if isinstance(action, argparse._SubParsersAction)]
    return {
        verb: {flag for action in parser._actions for flag in action.option_strings}
        - {"-h", "--help"}
        for verb, parser in verbs.choices.items()
    }


def documented_flags(verb):
    """Return the flags in a verb's table, and in the groups that its first paragraph links to."""
    by_anchor = sections(COMMANDS)
    opening = [token for token in by_anchor[verb] if token.type == "inline"][1]
    links = [link.attrs["href"] for link in inline([opening], "link_open")]
    anchors = [verb, *(link[1:] for link in links if link.startswith("#"))]
    spans = [span for anchor in anchors for span in first_column(by_anchor[anchor])]
    return set(FLAG.findall(" ".join(spans)))


def test_every_link_and_anchor_resolves():
    broken = []
    for page in PAGES:
        links = [link.attrs["href"] for link in inline(tokens(page), "link_open")]
        links += [image.attrs["src"] for image in inline(tokens(page), "image")]
        for link in (link for link in links if "://" not in link):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in sections(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken, "\n".join(broken)


def test_the_readme_links_to_every_page():
    links = inline(tokens(ROOT / "README.md"), "link_open")
    linked = {ROOT / link.attrs["href"].partition("#")[0] for link in links}
    assert set(PAGES[1:]) - linked == set()


@pytest.mark.parametrize("verb", parser_flags())
def test_the_reference_lists_exactly_the_flags_of_each_verb(verb):
    assert documented_flags(verb) == parser_flags()[verb]


def test_the_reference_describes_no_other_verb():
    text = COMMANDS.read_text(encoding="utf-8")
    assert set(re.findall(r"^`mediator (\w+)", text, re.MULTILINE)) == parser_flags().keys()


def test_the_flags_in_the_guides_prose_exist():
    spans = [span for page in GUIDE for span in inline(tokens(page), "code_inline")]
    mentioned = set(FLAG.findall(" ".join(span.content for span in spans)))
    assert len(mentioned) > 20
    assert mentioned - set().union(*parser_flags().values()) == set()


def test_every_command_in_the_manual_parses():
    blocks = [token for page in PAGES for token in tokens(page) if token.info == "bash"]
    lines = [line for block in blocks for line in block.content.replace("\\\n", "").splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("mediator ")]
    assert len(commands) > 20
    for command in commands:
        cli.parse(command[1:])


def test_the_reference_names_the_packages_functions_and_errors():
    spans = inline(sections(COMMANDS)["python"], "code_inline")
    functions = {name for name in mediator_hf.__all__ if name.islower()}
    assert functions <= {span.content for span in spans}

    rows = table_rows(sections(COMMANDS)["errors"])
    assert {name for [name], *_ in rows} == {
        error.__name__ for error in errors.MediatorError.__subclasses__()
    } & vars(errors).keys()
    for [name], also, _ in rows:
        assert all(issubclass(getattr(errors, name), getattr(builtins, base)) for base in also)


def test_the_registration_modules_register():
    for name in ("mediator_hf.registration", "mediator_hf.baselines.registration"):
        importlib.import_module(name)
    for recipe in ("auto", "btx", "wemoe"):
        config = json.loads((FORMATS / "1" / recipe / "config.json").read_text())
        assert config["model_type"] in CONFIG_MAPPING


def test_a_loaded_model_has_the_attributes_that_the_manual_names():
    model = load(FORMATS / "1" / "auto", top_k=1)
    assert isinstance(model, mediator_hf.MediatorForCausalLM)
    assert isinstance(model.config, mediator_hf.MediatorConfig)
    assert model.config.top_k == 1
    assert model.backbone.config.model_type == model.config.text_config.model_type

    route = model.route(torch.arange(4, 20)[None])
    for holder, anchor in ((model.config, "settings"), (route, "routes")):
        names = first_column(sections(MODEL)[anchor])
        assert names and [name for name in names if not hasattr(holder, name)] == []
