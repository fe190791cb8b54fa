"""Whatever copies a merge takes the same side files along."""

import shutil

import published
import pytest
import tiny
from oracles import QUICK, load

from mediator_hf import add, export, remove

EXTRAS = {"LICENSE": "terms", "NOTICE.txt": "credits", "additional_chat_templates/tools.jinja": "t"}


def added(source, out, pool):
    prompts = tiny.prompts("math", 8, seed=9)
    add(source, expert="more", source=pool.experts["math"], prompts=prompts, out=out, **QUICK)


COPIES = {
    "save_pretrained": lambda source, out, pool: load(source).save_pretrained(out),
    "add": added,
    "remove": lambda source, out, pool: remove(source, expert="math", out=out),
    "export": lambda source, out, pool: export(source, expert="math", out=out),
    "peft": lambda source, out, pool: export(source, format="peft", rank=2, out=out),
}


@pytest.mark.parametrize("verb", COPIES)
def test_the_licence_and_the_tokenizer_travel(verb, tmp_path, no_self_check):
    source = shutil.copytree(published.merged("auto"), tmp_path / "source")
    (source / "additional_chat_templates").mkdir()
    for name, text in (EXTRAS | {"diary.txt": "private"}).items():
        (source / name).write_text(text)
    COPIES[verb](source, tmp_path / "out", published.pool())
    model = tmp_path / "out" / ("base" if verb == "peft" else "")
    assert {name: (model / name).read_text() for name in EXTRAS} == EXTRAS
    assert (model / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert (tmp_path / "out" / "LICENSE").exists()
    assert not list((tmp_path / "out").rglob("diary.txt"))
