"""The model card, its pictures, and `mediator inspect`."""

import ast
import importlib
import json
import shutil
from pathlib import Path

import matplotlib
import published
import pytest
import yaml
from huggingface_hub import ModelCard
from hypothesis import given, settings
from hypothesis import strategies as st
from published import MARKDOWN, cells, read_card

import mediator_hf
from mediator_hf.cli import main
from mediator_hf.notes import Note
from mediator_hf.repository.report import plots
from mediator_hf.repository.report.card import as_note, as_text, write_card
from mediator_hf.repository.report.report import ExpertReport, LayerReport, Report


def read_report(folder):
    return Report.model_validate_json((folder / "report.json").read_bytes())


@pytest.fixture
def folder(tmp_path):
    for name in ("config.json", "recipe.yaml", "report.json", "chat_template.jinja"):
        shutil.copy(published.merged("paper") / name, tmp_path)
    return tmp_path


@pytest.fixture
def average(tmp_path):
    inputs = published.pool()
    mediator_hf.merge(
        out=tmp_path / "out", recipe="average", base=inputs.base, experts=inputs.experts
    )
    return tmp_path / "out"


def test_the_card_holds_the_measurements_and_recipe_but_no_local_path():
    folder = published.merged("paper")
    card, report = read_card(folder), read_report(folder)
    metadata = ModelCard(card).data
    assert (metadata.pipeline_tag, metadata.base_model_relation) == ("text-generation", "merge")
    assert metadata.base_model is metadata.license is None
    for expert in report.experts:
        size = [f"{expert.bytes / 1e6:.2f}", f"{expert.bytes / report.model_bytes:.2%}"]
        row = [expert.name, "not on the Hub", "not stated", *size, f"{expert.fidelity:.1f}"]
        assert row in cells(card)
    assert report.warnings and all(warning in card for warning in report.warnings)
    (recipe,) = (token.content for token in MARKDOWN.parse(card) if token.info == "yaml")
    assert yaml.safe_load(recipe) == yaml.safe_load((folder / "recipe.yaml").read_bytes())
    assert str(Path(published.pool().base).parent) not in card
    for picture in ("conflict.png", "bytes.png"):
        assert f"]({picture})" in card and (folder / picture).exists()


@pytest.mark.parametrize("routed", [True, False])
def test_the_snippet_generates(routed, capsys):
    folder = published.merged(routed=routed)
    code = published.snippet(read_card(folder)).replace("path/to/this-model", str(folder))
    exec(code.replace("trust_remote_code=True", "trust_remote_code=False"), {})
    assert len(capsys.readouterr().out.split("assistant\n")[1]) > 5


def test_a_static_merge_is_shown_without_remote_code_router_or_pictures(average, capsys):
    card = read_card(average)
    assert not any(word in card for word in ("trust_remote_code", "route", ".png"))
    exec(published.snippet(card).replace("path/to/this-model", str(average)), {})
    assert "What is 12 times 3?" in capsys.readouterr().out
    assert main(["inspect", str(average)]) == 0
    assert "Recipe: average" in capsys.readouterr().out


def test_a_baseline_with_its_own_code_asks_for_trust(tmp_path):
    mediator_hf.merge(out=tmp_path, **published.options(recipe="btx", steps=0))
    importlib.import_module("mediator_hf.baselines.registration")
    card, ran = read_card(tmp_path), {}
    assert "trust_remote_code=True" in card and "route=" not in card
    code = published.snippet(card).replace("path/to/this-model", str(tmp_path))
    exec(code.replace("trust_remote_code=True", "trust_remote_code=False"), ran)
    assert ran["output"].shape[1] > ran["inputs"]["input_ids"].shape[1]


@pytest.mark.parametrize(
    ("licences", "tag", "differ"),
    [
        (["apache-2.0", "Apache-2.0", "apache-2.0"], "apache-2.0", False),
        (["apache-2.0", "apache-2.0", None], None, False),
        (["mit", "unknown", "mit"], None, False),
        (["apache-2.0", "mit", "mit"], "other", True),
        (["Our own terms"] * 3, "other", False),
        (["mit, gemma"] * 3, "other", False),
    ],
)
def test_licences(folder, licences, tag, differ):
    report = read_report(folder)
    report.drop_notes(lambda note: True)
    for parent, licence in zip([report.base, *report.experts], licences, strict=True):
        parent.license = licence
    write_card(folder, report)
    write_card(folder, report)
    assert ModelCard(read_card(folder)).data.license == tag
    assert len(report.warnings) == differ
    assert ("apache-2.0 for base; mit for math, code" in read_card(folder)) == differ


def test_text_from_the_inputs_stays_text(folder):
    odd = "<b>x</b> | [a](b) *c* __d__ `e` {{ 1 + 1 }} &amp;\n---\nlicense: mit"
    report = read_report(folder)
    report.experts[0].license = odd
    report.add_notes(Note(f"math adds the tokens {odd}"))
    report.experts[0].description = report.router.examples["math"] = odd
    write_card(folder, report)
    card = read_card(folder)
    (code,) = (token.content for token in MARKDOWN.parse(card) if token.info == "python")
    assert odd in [node.value for node in ast.walk(ast.parse(code)) if type(node) is ast.Constant]
    assert ModelCard(card).data.license is None
    assert ["math", "not on the Hub", " ".join(odd.split())] in [row[:3] for row in cells(card)]
    assert cells(card)[1] == ["math", *[" ".join(odd.split())] * 2]
    assert not any(tag in MARKDOWN.render(card) for tag in ("<b>", "<a ", "<em>", "<strong>"))


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.text("ab1 \n\\`*_[]()<>|~&$#!:/;-é", min_size=1))
def test_any_text_survives_a_table_cell(text):
    table = f"| a | b |\n|---|---|\n| {as_text(text)} | end |"
    assert cells(table)[1] == [" ".join(text.split()), "end"]
    assert as_note(text) == as_text(text)


def test_commands_in_notes_are_code_and_nothing_else_is(folder):
    report, commands = read_report(folder), ["mediator refit", "mediator refit --router a/b_c-v2"]
    quoted = "`rm x` and `mediator <b>` and *c*"
    report.add_warnings(Note(f"Give `{commands[0]}` more, as {quoted} says."))
    report.add_notes(Note(f"math adds the tokens {quoted}. Run `{commands[1]}`."))
    report.experts[0].description = "Explains `mediator merge` to people."
    write_card(folder, report)
    page = MARKDOWN.render(read_card(folder))
    quoted = quoted.replace("<b>", "&lt;b&gt;")
    assert f"<li>Give <code>{commands[0]}</code> more, as {quoted} says.</li>" in page
    assert f"<li>math adds the tokens {quoted}. Run <code>{commands[1]}</code>.</li>" in page
    assert "<td>Explains `mediator merge` to people.</td>" in page


def test_an_example_stands_for_a_missing_description_which_only_the_report_asks_for(folder):
    report = read_report(folder)
    report.drop_notes(lambda note: True)
    report.router.examples = {"math": "What is *2*?", "code": "Sort a list."}
    assert "--describe" not in str(report)
    report.router.kind = "trained"
    write_card(folder, report)
    assert cells(read_card(folder))[:3] == [
        ["Expert", "A prompt that reaches it"],
        ["math", "What is *2*?"],
        ["code", "Sort a list."],
    ]
    report.experts[1].description = "Python"
    write_card(folder, report)
    assert cells(read_card(folder))[1:3] == [
        ["math", 'Prompts like "What is *2*?"', "What is *2*?"],
        ["code", "Python", "Sort a list."],
    ]
    assert "describe" not in read_card(folder)
    assert 'no description of math. To give one, pass --describe math="one line"' in str(report)
    report.experts[0].description = "Sums"
    assert "--describe" not in str(report)


def test_the_pictures_are_small_and_do_not_depend_on_the_users_settings(folder, real_pictures):
    def written():
        write_card(folder, read_report(folder))
        return [(folder / name).read_bytes() for name in ("README.md", "conflict.png", "bytes.png")]

    _, *pictures = usual = written()
    assert all(data.startswith(b"\x89PNG") and len(data) < 40_000 for data in pictures)
    with matplotlib.rc_context({"font.size": 30, "savefig.facecolor": "red"}):
        assert written() == usual
        assert matplotlib.rcParams["font.size"] == 30
    assert read_card(folder) == read_card(published.merged("paper"))


def test_the_bars_are_the_reports_figures():
    expert = ExpertReport(name="a", bytes=3e6, bytes_by_part={"attention": 1e6, "mlp": 2e6})
    layers = [LayerReport(conflict=0.5, bytes=3e6), LayerReport(conflict=0.25)]
    base = ExpertReport(name="base")
    report = Report(recipe="paper", base=base, experts=[expert], model_bytes=10**7, layers=layers)
    conflict, deltas = plots.conflict_figure(report).axes
    assert [bar.get_height() for bar in [*conflict.patches, *deltas.patches]] == [0.5, 0.25, 3, 0]
    colours = [matplotlib.colors.to_hex(bar.get_facecolor()) for bar in conflict.patches]
    assert colours == [plots.ROUTED, plots.SHARED]
    (stack,) = plots.bytes_figure(report).axes
    assert [(bar.get_x(), bar.get_width()) for bar in stack.patches] == [(0, 1), (1, 2)]


def test_inspect_needs_no_weights(folder, capsys):
    report = read_report(folder)
    assert main(["inspect", str(folder), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    weights = sum(file.stat().st_size for file in published.merged("paper").glob("*.safetensors*"))
    assert found["total_bytes"] == weights
    assert found["size"] == weights / found["model_bytes"]
    assert found["settings"]["fallback"] == "base"
    assert [layer["routed"] for layer in found["layers"]] == [x.routed for x in report.layers]
    assert found["router"]["confusion"] == report.router.confusion

    assert main(["inspect", str(folder)]) == 0
    shown = capsys.readouterr().out
    assert str(report) in shown
    header, _, first, *_ = shown[shown.index("held-out prompts of") :].splitlines()
    columns = header.replace("held-out prompts of", "").split()[1::2]
    counts = [str(report.router.confusion["math"].get(name, 0)) for name in columns]
    assert first.split() == ["math", *counts]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("report.json", None, "has no report.json"),
        ("report.json", "{", "cannot read report.json"),
        ("report.json", "{}", "report.json is damaged: recipe"),
        ("config.json", None, "has no config.json"),
        ("config.json", '{"model_type": "mediator", "format_version": 99}', "Upgrade mediator-hf"),
    ],
)
def test_inspect_names_the_damaged_file(folder, name, content, message):
    (folder / name).unlink()
    if content:
        (folder / name).write_text(content)
    with pytest.raises(mediator_hf.RepositoryError, match=message):
        mediator_hf.inspect(folder)
