"""The `mediator` command: its start, its flags and its errors."""

import json
import subprocess
import sys

import pytest
import tiny
from paths import ROOT
from transformers import AutoTokenizer

import mediator_hf
from mediator_hf.cli import build_parser, main
from mediator_hf.commands.merge import given_options
from mediator_hf.options import load_options
from mediator_hf.public_names import HOMES


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    return tiny.make_pool(tmp_path_factory.mktemp("pool"), names=("math", "code"), layers=1)


@pytest.fixture(scope="module")
def flags(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    flags = ["--base", pool.base, "--recipe", "lossless", "--calibration-tokens", "128"]
    for name, expert in pool.experts.items():
        (folder / f"{name}.txt").write_text("\n".join(pool.prompts[name]))
        flags += ["--expert", f"{name}={expert}", "--prompts", f"{name}={folder / name}.txt"]
    return flags


@pytest.fixture(scope="module")
def merged(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("merged") / "model"
    assert main(["merge", *flags, "--top-k", "1", "--out", str(out)]) == 0
    return out


LAUNCH = """
import sys
from _mediator_launcher import main

assert main(["merge", "--help"]) == 0
assert main(["merge", "--out", "o", "--expert", "a=b", "--recipe", "papre"]) == 1
import mediator_hf

assert issubclass(mediator_hf.OptionError, mediator_hf.MediatorError)
assert mediator_hf.heap._may_tune_allocator
print("Heavy:", *sys.modules.keys() & {"torch", "transformers", "datasets", "matplotlib"})
"""


def test_help_and_a_mistyped_flag_import_nothing_heavy():
    done = subprocess.run([sys.executable, "-c", LAUNCH], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "--budget" in done.stdout and "Did you mean 'paper'" in done.stderr
    assert done.stdout.endswith("Heavy:\n")


def test_every_public_name_has_a_home():
    assert sorted(HOMES) == sorted(mediator_hf.__all__)
    assert all(getattr(mediator_hf, name).__name__ == name for name in HOMES)


def test_flags_mean_the_same_as_keywords():
    typed = ["merge", "--expert", "a=x=y", "--recipe", "paper", "--routed-layers", "2, 0"]
    typed += ["--template", r"Q: {prompt}\nA:", "--chat", "--density", "0.1"]
    typed += ["--adapter-base", "a=base"]
    assert load_options(**given_options(build_parser().parse_args(typed))) == load_options(
        experts={"a": "x=y"},
        recipe="paper",
        routed_layers=[0, 2],
        template="Q: {prompt}\nA:",
        chat=True,
        density=0.1,
        adapter_base={"a": "base"},
    )


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("", "COMMAND"),
        ("marge", "invalid choice"),
        ("merge --expert a=b", "--out is required"),
        ("merge --out o", "experts: this option is required"),
        ("merge --out o --expert math", "NAME=LOCATION"),
        ("merge --out o --expert a=b --expert a=c", "given twice"),
        ("merge --out o --expert a=b --recipe papre", "Did you mean 'paper'"),
        ("merge --out o --expert a=b --private", "--push-to-hub"),
        ("merge --out o --expert a=./gone --base ./gone", "gone"),
        ("merge --out o --expert a=b --adapter-base b", "NAME=EXPERT"),
        ("merge --out o --expert a=b --adapter-base c=a", "'c' is not one of a"),
        ("merge gone.yaml --out o", "gone.yaml"),
        ("route ./gone text", "neither a folder nor"),
    ],
)
def test_expected_errors_are_short(typed, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(typed.split()) != 0
    printed = capsys.readouterr()
    assert cause in printed.err
    assert len(printed.err.splitlines()) <= 3
    assert not printed.out
    assert not list(tmp_path.iterdir())


def test_merge_passes_its_flags_on(merged):
    assert json.loads((merged / "config.json").read_text())["top_k"] == 1


def test_a_dry_run_writes_nothing(flags, tmp_path, capsys):
    assert main(["merge", *flags, "--dry-run", "--out", str(tmp_path / "out")]) == 0
    assert "disk" in capsys.readouterr().out.lower()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["math", "code"])
def test_route_lists_the_right_expert_first(merged, pool, name, capsys):
    assert main(["route", str(merged), pool.prompts[name][0]]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:5]]
    assert rows[0][:2] == [name, "1.000"]
    assert sorted(row[0] for row in rows) == ["base", "code", "math"]


def test_route_with_chat_shows_the_model_the_templated_prompt(merged, monkeypatch):
    route, seen = mediator_hf.MediatorForCausalLM.route, []

    def watched(model, ids):
        seen.append(ids[0])
        return route(model, ids)

    monkeypatch.setattr(mediator_hf.MediatorForCausalLM, "route", watched)
    assert main(["route", str(merged), "1+1", "--chat"]) == 0
    text = AutoTokenizer.from_pretrained(merged).decode(seen[0])
    assert text == "<|im_start|>user\n1+1<|im_end|>\n<|im_start|>assistant\n"


def test_route_refuses_a_plain_model_and_an_empty_prompt(merged, pool, capsys):
    assert main(["route", pool.base, "text"]) == 1
    assert "not a routed Mediator model" in capsys.readouterr().err
    assert main(["route", str(merged), ""]) == 1
    assert "empty" in capsys.readouterr().err
