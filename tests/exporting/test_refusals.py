"""An export refuses bad options and damaged merges, and then writes nothing."""

import json
import shutil

import published
import pytest

import mediator_hf
from mediator_hf.cli import main


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "choose one of"),
        ("--centre --expert math", "choose one of"),
        ("--format peft --expert math", "choose one of"),
        ("--expert maht", "The experts are: math, code, base"),
        ("--expert math=most", "NAME=WEIGHT"),
        ("--expert math=-1", "from 0 up"),
        ("--expert math --expert math", "given twice"),
        ("--expert math --rank 4", "are for --format peft"),
        ("--format peft --rank 0", "at least 1"),
        ("--format peft --accept-loss tower", "takes only deltas"),
    ],
)
def test_bad_choices(flags, message, tmp_path, capsys):
    assert main(["export", str(published.merged()), "--out", str(tmp_path / "x"), *flags.split()])
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_an_export_cannot_replace_its_input_or_leave_its_folder(tmp_path):
    merged = shutil.copytree(published.merged(), tmp_path / "merged")
    with pytest.raises(mediator_hf.OutputError, match="is or contains the input"):
        mediator_hf.export(merged, centre=True, out=merged, overwrite=True)
    config = json.loads((merged / "config.json").read_bytes())
    config["experts"][0]["name"] = "../../../outside"
    (merged / "config.json").write_text(json.dumps(config))
    with pytest.raises(mediator_hf.RepositoryError, match="names the expert"):
        mediator_hf.export(merged, format="peft", out=tmp_path / "out")
    assert list(tmp_path.iterdir()) == [merged]


def test_a_damaged_tokenizer_is_named(tmp_path):
    merged = shutil.copytree(published.merged(), tmp_path / "merged")
    (merged / "tokenizer.json").write_text("{}")
    with pytest.raises(mediator_hf.RepositoryError, match="cannot read the tokenizer of"):
        mediator_hf.export(merged, centre=True, out=tmp_path / "out")
