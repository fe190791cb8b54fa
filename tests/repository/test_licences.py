"""The inputs' licences travel with a merge, and its card says only what is true."""

import json
import shutil
from pathlib import Path

import published
import pytest
import tiny
import yaml
from huggingface_hub import ModelCard
from paths import FORMATS
from published import read_card

from mediator_hf import add, export, inspect, merge, remove
from mediator_hf.cli import main

ACME = {"license": "other", "license_name": "acme", "license_link": "LICENSE"}


def licensed(folder, name, card, **files):
    pool = published.pool()
    shutil.copytree(pool.experts.get(name, pool.base), folder / name)
    (folder / name / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")
    for file, text in files.items():
        (folder / name / file).write_text(text)
    return str(folder / name)


def merged(folder, base, math, recipe="average"):
    report = merge(base=base, experts={"math": math}, recipe=recipe, out=folder / "out")
    return report, ModelCard(read_card(folder / "out")).data.to_dict()


def test_a_shared_custom_licence_reaches_the_card_and_an_export(tmp_path):
    base = licensed(tmp_path, "base", ACME, **{"LICENSE": "Be kind.", "USE_POLICY.md": "No harm."})
    math = licensed(tmp_path, "math", ACME, **{"LICENSE": "Be kind.\r\n", "Notice.txt": "By us."})
    report, _ = merged(tmp_path, base, math, "lossless")
    assert not report.warnings
    export(tmp_path / "out", expert="math", out=tmp_path / "stock")
    expected = {"LICENSE": "Be kind.", "USE_POLICY.md": "No harm.", "NOTICE-of-math.txt": "By us."}
    for folder in (tmp_path / "out", tmp_path / "stock"):
        assert ModelCard(read_card(folder)).data.to_dict().items() >= ACME.items()
        assert {p.name: p.read_text() for p in folder.glob("[LNU]*")} == expected


@pytest.mark.parametrize(
    ("card", "text", "differ"),
    [
        (ACME | {"license_name": "zenith"}, None, True),
        (ACME, "Pay us.", True),
        ({"license": "other"}, "Pay us.", True),
        ({}, "Pay us.", True),
        ({"license": "other", "license_link": "https://example.org/terms"}, None, True),
        (ACME | {"license_link": "https://example.org/terms"}, None, False),
        ({}, "Be kind.", False),
    ],
)
def test_custom_licences_are_told_apart(tmp_path, card, text, differ):
    base = licensed(tmp_path, "base", ACME, LICENSE="Be kind.")
    math = licensed(tmp_path, "math", card, **{"license.md": text} if text else {})
    report, metadata = merged(tmp_path, base, math)
    assert len(report.warnings) == len(report.find("licences")) == differ
    assert (metadata["license"], "license_name" in metadata) == ("other", not differ)
    if text == "Pay us.":
        assert (tmp_path / "out" / "LICENSE-of-math.md").read_text() == text
        assert "](LICENSE-of-math.md)" in read_card(tmp_path / "out")
    assert ("(https://example.org/terms)" in read_card(tmp_path / "out")) == ("https" in str(card))


def test_no_licence_is_claimed_for_an_expert_that_states_none(tmp_path):
    base = licensed(tmp_path, "base", {"license": "mit"})
    _, metadata = merged(tmp_path, base, licensed(tmp_path, "math", {}))
    assert "license" not in metadata
    assert "No licence is stated for math" in read_card(tmp_path / "out")


@pytest.mark.slow
def test_an_added_experts_licence_stays_while_its_weights_may(tmp_path):
    source = licensed(tmp_path, "math", ACME, LICENSE="Pay us.")
    prompts = tiny.prompts("chat", 8)
    add(published.merged("auto"), expert="new", source=source, prompts=prompts, out=tmp_path / "a")
    assert inspect(tmp_path / "a").experts[-1].license_link == "LICENSE-of-new"
    remove(tmp_path / "a", expert="new", out=tmp_path / "b")
    assert (tmp_path / "b" / "LICENSE-of-new").read_text() == "Pay us."

    experts = {"math": source, "code": published.pool().experts["code"]}
    merge(**published.options(experts=experts, prompts=None), out=tmp_path / "c")
    remove(tmp_path / "c", expert="math", out=tmp_path / "d")
    assert [len(list((tmp_path / name).glob("LICENSE*"))) for name in "cd"] == [1, 0]


def test_control_characters_stay_text(tmp_path, capsys):
    odd = "mit\x1b[2J\x1b]0;title\x07\x9b\r\u202e\ud800"
    base = licensed(tmp_path, "base", {"license": odd})
    math = licensed(tmp_path, "math", dict.fromkeys(ACME, odd) | {"license": "other"})
    out = str(tmp_path / "out")
    flags = ["--recipe=average", f"--base={base}", f"--expert=math={math}", f"--out={out}"]
    assert main(["merge", *flags]) == main(["inspect", out]) == 0
    shown = capsys.readouterr().out + read_card(Path(out))
    assert "mit [2J" in shown and shown.replace("\n", "").isprintable()


def test_the_card_admits_to_the_wrapper_that_an_older_router_holds(tmp_path):
    remove(FORMATS / "1/auto", expert="math", out=tmp_path)
    assert json.loads((tmp_path / "config.json").read_bytes())["router"]["frames"]
    assert "up to 20 bytes" in read_card(tmp_path)
    assert "No prompt wrapper" not in read_card(tmp_path)
