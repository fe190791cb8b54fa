"""A report's notes and warnings, as records for programs and as sentences for people."""

import json
import shutil

import pytest
import yaml
from paths import FORMATS
from pydantic import ValidationError

from mediator_hf import Report, inspect, remove
from mediator_hf.notes import Note

FORMAT_1 = FORMATS / "1" / "auto"


FORMAT_1 = FORMATS / "1" / "auto"


def test_notes_keep_their_kind_and_experts_whatever_they_say(tiny_merge, tmp_path):
    folder = shutil.copytree(tiny_merge("lossless"), tmp_path / "merged")
    report = Report.model_validate_json((folder / "report.json").read_bytes())
    report.drop_notes(lambda note: True)
    report.add_warnings(Note("code is weak at math.", "low_fidelity", ["code"]))
    report.add_notes(Note("Il manque des jetons.", "added_tokens", ["math"]))
    (folder / "report.json").write_text(report.model_dump_json())
    [note] = inspect(folder).find("added_tokens")
    assert (note.text, note.experts) == ("Il manque des jetons.", ("math",))
    assert inspect(folder).notes == [note.text]

    remove(folder, expert="math", out=tmp_path / "fewer")
    left = inspect(tmp_path / "fewer")
    assert [note.kind for note in left.details] == ["removed", "stale_figures", "low_fidelity"]
    assert json.loads(left.to_json())["warnings"] == ["code is weak at math."]


def test_a_report_of_bare_sentences_opens_and_forgets_a_removed_expert(tmp_path):
    saved = json.loads((FORMAT_1 / "report.json").read_text())
    assert "details" not in saved
    report = inspect(FORMAT_1)
    (on_math, on_code), [exposed] = report.find("low_fidelity"), report.find("exposes_prompts")
    assert report.warnings == [*saved["warnings"], exposed.text]
    assert on_math.experts == ("math",)
    left = remove(FORMAT_1, expert="math", out=tmp_path / "a")
    assert left.warnings == [on_code.text, exposed.text]


def test_a_bare_sentence_belongs_to_its_subject_not_to_every_word():
    notes = ["Kept the chat template of base.", "math ships its own modelling code; it is unused."]
    experts = [{"name": name} for name in ("chat", "code", "math")]
    saved = {"recipe": "auto", "base": {"name": "base"}, "model_bytes": 1, "experts": experts}
    report = Report.model_validate(saved | {"notes": notes})
    assert [note.experts for note in report.details] == [(), ("math",)]
    assert yaml.safe_load(yaml.safe_dump(report.model_dump()))["notes"] == notes


def test_a_report_is_saved_as_sentences_with_their_details():
    report = Report(recipe="auto", base={"name": "base"}, experts=[], model_bytes=1)
    report.add_warnings(Note("Careful.", "licences", ["base"]))
    report.add_notes(Note("Fine.", "added"))
    saved = json.loads(report.model_dump_json())
    assert (saved["notes"], saved["warnings"]) == (["Fine."], ["Careful."])
    assert saved["details"] == [
        {"text": "Fine.", "kind": "added", "experts": []},
        {"text": "Careful.", "kind": "licences", "experts": ["base"]},
    ]
    again = Report.model_validate(saved)
    assert again == report and again.warnings == ["Careful."]


@pytest.mark.parametrize("damage", [{"notes": "text"}, {"warnings": [1]}, {"details": [{}]}])
def test_damaged_notes_are_refused(damage):
    with pytest.raises(ValidationError, match=next(iter(damage))):
        Report(recipe="auto", base={"name": "base"}, experts=[], model_bytes=1, **damage)


@pytest.mark.parametrize("is_marked", [False, True])
def test_a_quantised_copy_is_warned_of_once(tiny_merge, tmp_path, is_marked):
    folder = shutil.copytree(tiny_merge("lossless"), tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes"}
    (folder / "config.json").write_text(json.dumps(config))
    if is_marked:
        (folder / "report.json").write_text(inspect(folder).model_dump_json())
    assert len(inspect(folder).find("quantized")) == 1
