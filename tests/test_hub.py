"""Pushing, loading back and refreshing, with the real client against a loopback stand-in."""

import json
import shutil
import subprocess
import sys

import hub_stand_in
import published
import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

import mediator_hf
from mediator_hf.cli import main
from mediator_hf.repository.hub import push_folder

STRANGER = """
import json, sys
sys.modules["mediator_hf"] = None
for snippet in json.load(sys.stdin):
    exec(snippet)
    assert type(model).__module__.startswith("transformers_modules")
    print("RESULT", output.tolist())
"""


@pytest.fixture
def hub(tmp_path):
    with hub_stand_in.running(tmp_path / "home") as server:
        yield server


def outdated(folder):
    """A merge whose code is another release's: one file differs and one more is imported."""
    shutil.copytree(published.merged(), folder)
    (folder / "retired.py").write_text("raise ImportError('too old')\n")
    with (folder / "routes.py").open("a") as file:
        file.write("from .retired import anything\n")
    (folder / "handler.py").write_text("# the owner's own\n")
    return folder


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_stranger_runs_whatever_was_pushed_or_refreshed(hub, tmp_path):
    mediator_hf.merge(out=tmp_path / "out", push_to_hub="me/merged", **published.options())
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    model.push_to_hub("me/pushed")
    hub.add("me/refreshed", outdated(tmp_path / "old"))
    assert mediator_hf.refresh("me/refreshed") == ["retired.py", "routes.py"]

    local = contents(tmp_path / "out")
    assert hub.repositories["me/merged"].files.keys() == local.keys()
    assert hub.repositories["me/pushed"].files.keys() >= {
        n for n in local if "safetensors" not in n
    }
    assert "## Experts" in hub.repositories["me/pushed"].files["README.md"].decode()
    snippet = published.snippet(hub.repositories["me/merged"].files["README.md"].decode())
    snippets = [snippet.replace("me/merged", f"me/{n}") for n in ("merged", "pushed", "refreshed")]
    assert len(set(snippets)) == 3
    done = subprocess.run(
        [sys.executable, "-c", STRANGER],
        input=json.dumps(snippets),
        env=hub.environment(tmp_path / "stranger"),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    inputs = AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(
        [{"role": "user", "content": "What is 12 times 3?"}],
        add_generation_prompt=True,
        return_tensors="pt",
    )
    expected = model.generate(**inputs, max_new_tokens=32).tolist()
    assert done.stdout.count(f"RESULT {expected}\n") == 3


def test_merging_hub_ids_at_a_revision_credits_and_pins_them(hub, tmp_path, capsys):
    inputs = published.pool()
    mit, gemma = ({"README.md": f"---\nlicense: {n}\n---\n".encode()} for n in ("mit", "gemma"))
    hub.add("lab/base", inputs.base, **mit)
    hub.add("lab/tuned", inputs.experts["math"], **mit)
    commit = hub.add("lab/tuned", inputs.experts["code"], "v2", **gemma)
    models = ["--base", "lab/base", "--expert", "math=lab/tuned", "--expert", "code=lab/tuned@v2"]
    output = ["--out", str(tmp_path / "out"), "--push-to-hub", "both", "--private"]
    assert main(["merge", "--recipe", "lossless", *models, *output]) == 0
    assert "The licences differ (mit for base, math; gemma for code)" in capsys.readouterr().out

    pushed = hub.repositories["me/both"]
    card = ModelCard(pushed.files["README.md"].decode())
    assert pushed.private
    assert (card.data.base_model, card.data.license) == (["lab/base", "lab/tuned"], "other")
    assert f"[lab/tuned](https://huggingface.co/lab/tuned/tree/{commit})" in card.text
    assert yaml.safe_load(pushed.files["recipe.yaml"])["experts"]["code"] == f"lab/tuned@{commit}"

    hub.requests.clear()
    assert mediator_hf.inspect("me/both@main").experts[1].source == f"lab/tuned@{commit}"
    assert not any(request.endswith(".safetensors") for request in hub.requests)

    mediator_hf.export("me/both", expert="code", out=tmp_path / "code")
    exported, own = map(
        AutoModelForCausalLM.from_pretrained, [tmp_path / "code", inputs.experts["code"]]
    )
    torch.testing.assert_close(exported.state_dict(), own.state_dict(), rtol=0, atol=0)
    assert ModelCard.load(tmp_path / "code/README.md").data.license == "other"


def test_a_second_push_removes_the_first_ones_files_only(hub):
    folder = published.merged()
    old = ["model.safetensors", "model-00009-of-00009.safetensors", "tokenizer.model"]
    old += ["modeling_btx.py", "modeling_gated.py"]
    own = ["LICENSE", "handler.py", "onnx/model.safetensors"]
    hub.add("me/merged", folder, **dict.fromkeys(old + own, b"earlier"))
    push_folder(folder, "me/merged", private=False)
    files = hub.repositories["me/merged"].files
    assert files.keys() == {*contents(folder), *own}
    assert [name for name in files if files[name] == b"earlier"] == own


@pytest.mark.parametrize(
    ("repo", "token", "role", "message"),
    [
        ("me/a b", hub_stand_in.TOKEN, "write", "not a repository name"),
        ("me/new", "", "write", "needs a Hub login"),
        ("me/new", "mistyped", "write", "refuses your token"),
        ("me/new", hub_stand_in.TOKEN, "read", "read-only"),
        ("others/new", hub_stand_in.TOKEN, "write", "you can write to me, lab"),
        ("lab/base", hub_stand_in.TOKEN, "write", "holds a model that is not a merge"),
    ],
)
def test_a_hopeless_push_stops_before_the_inputs_are_read(
    hub, tmp_path, monkeypatch, repo, token, role, message
):
    hub.add("lab/base", published.pool().base)
    hub.role = role
    monkeypatch.setenv("HF_TOKEN", token)
    missing = str(tmp_path / "missing")
    with pytest.raises(mediator_hf.MediatorError, match=message):
        mediator_hf.merge(
            out=tmp_path / "out", base=missing, experts={"a": missing}, push_to_hub=repo
        )
    assert list(hub.repositories) == ["lab/base"]


def test_a_private_push_never_lands_in_a_public_repository(hub):
    hub.add("me/open", published.merged())
    with pytest.raises(mediator_hf.OutputError, match="exists and is public"):
        push_folder(published.merged("paper"), "me/open", private=True)
    assert not hub.blobs


def test_a_failed_push_keeps_the_merge_and_says_so(hub, tmp_path):
    hub.full = True
    with pytest.raises(mediator_hf.OutputError, match=r"\A.*StorageLimitReached.* intact in .*\Z"):
        mediator_hf.merge(out=tmp_path / "out", push_to_hub="me/new", **published.options())
    assert contents(tmp_path / "out") == contents(published.merged())


def test_refresh_changes_only_the_shipped_code(tmp_path, capsys):
    folder = outdated(tmp_path / "old")
    assert main(["refresh", str(folder)]) == 0
    assert contents(folder) == contents(published.merged()) | {"handler.py": b"# the owner's own\n"}
    (folder / "routes.py").unlink()
    assert main(["refresh", str(folder)]) == main(["refresh", str(folder)]) == 0
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "Updated retired.py, routes.py.",
        "Updated routes.py.",
        "The code is already current.",
    ]


def test_refresh_commits_to_the_named_branch(hub, tmp_path):
    old = outdated(tmp_path / "old")
    main_commit, _ = hub.add("me/merged", old), hub.add("me/merged", old, "next")
    mediator_hf.refresh("me/merged@next")
    repository = hub.repositories["me/merged"]
    assert repository.branches["main"] == main_commit
    assert "retired.py" not in repository.commits[repository.branches["next"]]
    assert not any(request.endswith(".safetensors") for request in hub.requests)
    assert mediator_hf.refresh("me/merged@next") == []


def test_refresh_leaves_stock_models_and_newer_formats_alone(tmp_path):
    with pytest.raises(mediator_hf.RepositoryError, match="not a routed Mediator model"):
        mediator_hf.refresh(published.pool().base)
    folder = outdated(tmp_path / "new")
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(mediator_hf.RepositoryError, match="Upgrade"):
        mediator_hf.refresh(folder)
    assert (folder / "retired.py").exists()
