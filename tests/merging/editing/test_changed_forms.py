"""refit keeps an expert's prompt form unless it is told another, and new weights bring theirs."""

import json

import pytest
import tiny
from oracles import NAMES, QUICK
from routers import shallow_pool

from mediator_hf import add, merge, refit

QUESTION, TICKET, SHORT = "Question: {prompt}\nAnswer:", "Ticket {prompt} =>", "Q: {prompt}\nA:"
NEWER_TEMPLATE = "{% for m in messages %}User: {{ m.content }}\n{% endfor %}Bot:"
BARE = tiny.prompts("math", 4)
WRAPPED = [SHORT.format(prompt=text) for text in BARE]
CHATS = [[{"role": "user", "content": text}] for text in BARE]
STORED = {
    "math": (False, QUESTION),
    "code": (True, None),
    "qa": (True, TICKET),
    "base": (True, None),
}


def forms(folder):
    config = json.loads((folder / "config.json").read_text())
    return {expert["name"]: expert["prompt_form"] for expert in config["experts"]}


def kinds(folder):
    return {name: (form["chat"], form["wrapper"]) for name, form in forms(folder).items()}


def noted(report):
    return report.find("prompt_form")


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    home = tmp_path_factory.mktemp("forms")
    pool, out = shallow_pool(home, NAMES), home / "out"
    prompts = {
        name: {"rows": tiny.prompts(name, 4), "chat": STORED[name][0], "template": STORED[name][1]}
        for name in NAMES
    }
    merge(**pool, prompts=prompts, **QUICK, budget=0.4, centre="base", out=out)
    assert kinds(out) == STORED
    return out


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = NEWER_TEMPLATE
    model = tiny.fine_tuned(tiny.base_model(num_hidden_layers=1), "newer")
    return tiny.save(model, tmp_path_factory.mktemp("newer"), tokenizer)


@pytest.mark.parametrize(
    ("prompts", "router"), [(BARE, None), (CHATS, None), (WRAPPED, None), (WRAPPED, "centre")]
)
def test_refit_keeps_every_form(merged, prompts, router, tmp_path):
    report = refit(merged, prompts=dict.fromkeys(STORED, prompts), router=router, out=tmp_path)
    assert forms(tmp_path) == forms(merged)
    told = [note.experts[0] for note in noted(report) if "keeps its prompt form" in note.text]
    assert told == (["math", "code", "qa"] if prompts is WRAPPED else [])


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ({"template": SHORT}, {"math": (False, SHORT), "qa": (False, SHORT)}),
        ({"chat": True}, {"math": (True, None)}),
        ({"chat": True, "template": SHORT}, {"math": (True, SHORT), "qa": (True, SHORT)}),
    ],
)
def test_refits_flags_change_the_forms_of_the_named_experts(merged, flags, changes, tmp_path):
    given = {"prompts": {"math": BARE, "base": BARE}, "describe": {"qa": "capital letters"}}
    report = refit(merged, **given, **flags, out=tmp_path)
    assert kinds(tmp_path) == STORED | changes
    assert [note.experts[0] for note in noted(report)] == [*changes]


@pytest.mark.parametrize(
    ("name", "prompts", "form", "change"),
    [
        ("math", CHATS, (True, None), "from plain text in a wrapper to chat"),
        ("math", WRAPPED, (False, SHORT), "its wrapper"),
        ("code", WRAPPED, (False, SHORT), "from chat to plain text in a wrapper"),
        ("qa", CHATS, (True, None), "from chat in a wrapper to chat"),
        ("math", None, STORED["math"], None),
        ("qa", None, STORED["qa"], None),
    ],
)
@pytest.mark.usefixtures("no_self_check")
def test_new_weights_take_the_form_of_their_prompts(
    merged, newer, name, prompts, form, change, tmp_path
):
    out = tmp_path / "out"
    report = add(merged, expert=name, source=newer, prompts=prompts, replace=True, out=out)
    assert kinds(out) == STORED | {name: form}
    assert (forms(out)[name]["chat_template"] == NEWER_TEMPLATE) == form[0]
    said = [note.text for note in noted(report)]
    assert said == ([f"The prompt form of {name} changed {change}."] if change else [])
