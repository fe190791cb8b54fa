"""What the server sends for the playground. tests/browser runs the page itself."""

import copy
import json
import re
from contextlib import closing

import pytest
import servers
from mixes import with_mixes
from oracles import load
from servers import Scripted, fetch, in_process

from mediator_hf.serving import playground
from mediator_hf.serving.api.access import Access
from mediator_hf.serving.api.keys import LimitedKey

ACCESS = Access(keys=("main",), limited=(LimitedKey("app", "limited", ("math", "base")),))
MIXES = {
    "qa": {"lead": "qa", "coefficients": {"qa": [1.0, 0.5, 0.5, 1.0], "code": -0.25}},
    "sums": {"lead": "math", "coefficients": {"math": 1.5}},
}


@pytest.fixture(scope="module")
def folder(tiny_merge, tmp_path_factory):
    return with_mixes(tiny_merge("auto"), tmp_path_factory.mktemp("playground") / "merged", **MIXES)


@pytest.fixture(scope="module")
def guarded(folder):
    with in_process(load(folder), Scripted(), access=ACCESS) as client:
        yield client


def summary(client, key):
    status, text = fetch(client, "/playground/merge", Authorization=f"Bearer {key}")
    assert status == 200
    return json.loads(text)


def test_the_page_needs_no_key_and_the_merge_does(guarded):
    status, page = fetch(guarded, "/")
    addresses = re.findall(r'(?:src|href)="([^#"]+)"', page)
    assert status == 200 and len(addresses) >= 3
    assert {fetch(guarded, f"/{address}")[0] for address in addresses} == {200}
    assert fetch(guarded, "/playground/merge")[0] == 401
    for name in ("summary.py", "../summary.py", "..%2Fsummary.py", "../merge"):
        assert fetch(guarded, f"/playground/static/{name}")[0] == 404


def test_every_file_has_its_type_and_may_load_only_from_the_server(guarded):
    types = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg"}
    for path in playground.STATIC.iterdir():
        with closing(servers.connection(guarded)) as link:
            link.request("GET", f"/playground/static/{path.name}")
            reply = link.getresponse()
            assert reply.read() == path.read_bytes()
        assert reply.getheader("Content-Type").startswith(types[path.suffix[1:]])
        rules = dict(
            r.split(" ", 1) for r in reply.getheader("Content-Security-Policy").split("; ")
        )
        assert rules["default-src"] == rules["frame-ancestors"] == "'none'"
        assert {rules[name] for name in rules if name.endswith("-src")} == {"'none'", "'self'"}


def test_the_summary_has_the_reports_figures_and_the_mixes(guarded, folder):
    report, found = json.loads((folder / "report.json").read_text()), summary(guarded, "main")
    entries = {entry["name"]: entry for entry in found["entries"]}
    assert list(entries) == ["math", "code", "qa", "base", "sums"]
    for expert in report["experts"]:
        entry, counts = entries[expert["name"]], report["router"]["confusion"][expert["name"]]
        assert (entry["bytes"], entry["fidelity"]) == (expert["bytes"], expert["fidelity"])
        assert entry["held_out"] == [counts[expert["name"]], sum(counts.values())]
    assert entries["qa"]["mix"] == {"qa": 0.75, "code": -0.25}
    assert (entries["sums"]["is_expert"], entries["base"]["is_fallback"]) == (False, True)
    assert (found["bytes"], found["warnings"]) == (report["total_bytes"], report["warnings"])


def test_an_example_is_a_prompt_and_never_the_description(guarded, monkeypatch):
    report = copy.deepcopy(guarded.app.version.report)
    lines = ['Sums, such as "What is 2 + 2?"', "Programs.", "Facts."]
    for expert, line in zip(report["experts"], lines, strict=True):
        expert["description"] = report["router"]["examples"][expert["name"]] = line
    report["router"]["examples"]["qa"] = "Who wrote Emma?"
    monkeypatch.setattr(guarded.app.version, "report", report)
    examples = [entry["example"] for entry in summary(guarded, "main")["entries"]]
    assert examples[:3] == ["What is 2 + 2?", None, "Who wrote Emma?"]


def test_a_limited_key_learns_of_no_other_expert(guarded):
    found = summary(guarded, "limited")
    assert [entry["name"] for entry in found["entries"]] == ["math", "base", "sums"]
    assert not re.search(r"\b(code|qa)\b", json.dumps(found))
    assert (found["bytes"], found["held_out"], found["warnings"]) == (None, None, [])


@pytest.mark.parametrize("report", [None, {"experts": 3}])
def test_a_merge_with_no_usable_report_still_lists_its_experts(report, guarded, monkeypatch):
    monkeypatch.setattr(guarded.app.version, "report", report)
    entries = summary(guarded, "main")["entries"]
    assert [(entry["name"], entry["bytes"]) for entry in entries[:2]] == [
        ("math", None),
        ("code", None),
    ]
