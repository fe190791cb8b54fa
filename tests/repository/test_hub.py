"""Pushing, loading back and refreshing, with the real client against a loopback stand-in."""

import copy
import io
import json
import pickle
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import hub_stand_in
import published
import pytest
import tiny
import torch
import yaml
from huggingface_hub import ModelCard, snapshot_download
from oracles import close, load
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    dynamic_module_utils,
    pipeline,
)

import mediator_hf
from mediator_hf.cli import main
from mediator_hf.repository.publish import hub as hub_client
from mediator_hf.repository.publish.hub import push_folder
from mediator_hf.runtime import loading

STRANGER = """
import json, sys
sys.modules["mediator_hf"] = None
from transformers import AutoModelForCausalLM
AutoModelForCausalLM.from_pretrained("me/licensed", trust_remote_code=True).push_to_hub("me/pushed")
try:
    AutoModelForCausalLM.from_pretrained("me/mixed", trust_remote_code=True)
except OSError as error:
    print("REFUSED", error)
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


RELEASED_CODE = """
cached_route call_inputs config_checks configuration_mediator delta delta_factors delta_grid
delta_int4 delta_sparse delta_whole early_exit errors experts framing int4_kernel modeling_mediator
repository router router_gaussian router_mlp routes steered_modules steering stopping terms
"""
EXTRAS = {
    "LICENSE": b"MIT",
    "NOTICE.txt": b"Built with others' work.",
    "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
}


def first_release(folder, entry=b""):
    """A merge with the first release's file names, and an entry file that imports none of them."""
    shutil.copytree(published.merged(), folder, ignore=shutil.ignore_patterns("*.py"))
    for name in RELEASED_CODE.split():
        (folder / f"{name}.py").write_bytes(entry if name == "modeling_mediator" else b"# old\n")
    (folder / "handler.py").write_text("# the owner's own\n")
    return folder


def pickled(model):
    """All that the model holds. Classes go by name, since routed ones cannot be pickled."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return value.__name__ if isinstance(value, type) else None

    Pickler(file := io.BytesIO()).dump(model)
    return file.getvalue()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_stranger_runs_whatever_was_pushed_or_refreshed(hub, tmp_path):
    mediator_hf.merge(out=tmp_path / "out", push_to_hub="me/merged", **published.options())
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    hub.add("me/licensed", tmp_path / "out", **EXTRAS)
    own, other = (
        min(f.glob("*.safetensors")) for f in (tmp_path / "out", published.merged("paper"))
    )
    hub.add("me/mixed", tmp_path / "out", **{own.name: other.read_bytes()})
    hub.add("me/refreshed", outdated(tmp_path / "old"))
    assert mediator_hf.refresh("me/refreshed") == ["retired.py", "routes.py"]

    local = contents(tmp_path / "out")
    assert hub.repositories["me/merged"].files.keys() == local.keys()
    snippet = published.snippet(hub.repositories["me/merged"].files["README.md"].decode())
    snippets = [snippet.replace("me/merged", f"me/{n}") for n in ("merged", "pushed", "refreshed")]
    assert len(set(snippets)) == 3
    done = subprocess.run(
        [sys.executable, "-c", STRANGER],
        input=json.dumps(snippets),
        env=hub.environment(tmp_path / "stranger") | {"HF_TOKEN": hub_stand_in.TOKEN},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    pushed = hub.repositories["me/pushed"].files
    assert pushed.keys() >= {name for name in local | EXTRAS if "safetensors" not in name}
    assert "## Experts" in pushed["README.md"].decode()
    for name in ("merged", "pushed", "refreshed"):
        assert mediator_hf.inspect(f"me/{name}", verify=True).verified_files > 30
    assert "REFUSED The repository is damaged: model-00001" in done.stdout
    example = json.loads(re.search(r'"content": (".*")}', snippet)[1])
    inputs = AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(
        [{"role": "user", "content": example}],
        add_generation_prompt=True,
        return_tensors="pt",
    )
    expected = model.generate(**inputs, max_new_tokens=32).tolist()
    assert done.stdout.count(f"RESULT {expected}\n") == 3


@pytest.mark.parametrize("subfolder", ["", "v1/merged"])
def test_a_loaded_model_needs_neither_token_nor_hub(hub, tmp_path, monkeypatch, subfolder):
    folder = shutil.copytree(published.merged(), tmp_path / "repository" / subfolder)
    extras = {f"{subfolder}/{name}".lstrip("/"): content for name, content in EXTRAS.items()}
    hub.add("me/secret", tmp_path / "repository", "next", **extras)
    # As on the Hub, there is a main branch. transformers 5.17 looks there for an adapter.
    hub.repositories["me/secret"].commit({})
    hub.repositories["me/secret"].private = True
    monkeypatch.delenv("HF_TOKEN")
    location = {"revision": "next", "subfolder": subfolder, "cache_dir": tmp_path / "cache"}
    model = AutoModelForCausalLM.from_pretrained("me/secret", token=hub_stand_in.TOKEN, **location)

    hub.requests.clear()
    twin = copy.deepcopy(model)
    for own in (model, twin):
        assert b"me/secret" in (state := pickled(own))
        assert hub_stand_in.TOKEN.encode() not in state
    twin.generate(torch.tensor([[5, 6]]), max_new_tokens=2)
    twin.save_pretrained(tmp_path / "saved")
    assert hub.requests == []
    for name in ("README.md", "report.json", "tokenizer.json"):
        assert (tmp_path / "saved" / name).read_bytes() == (folder / name).read_bytes()
    assert {name: (tmp_path / "saved" / name).read_bytes() for name in EXTRAS} == EXTRAS

    # The Auto classes of transformers 5.17 must be told separately not to ask for an adapter.
    offline = {"local_files_only": True}
    AutoModelForCausalLM.from_pretrained("me/secret", **offline, adapter_kwargs=offline, **location)
    assert hub.requests == []


def test_a_model_without_its_side_files_runs_but_is_not_copied(hub, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise hub_stand_in.Refusal(403, "Forbidden")

    hub.add("me/merged", published.merged())
    monkeypatch.setattr(loading, "snapshot_download", refuse)
    model = AutoModelForCausalLM.from_pretrained("me/merged")
    assert model.reader.tokenizer.chat_template == tiny.CHATML
    with pytest.raises(mediator_hf.OutputError, match=r"Nothing was pushed.*Forbidden"):
        model.push_to_hub("me/copy")
    assert "me/copy" not in hub.repositories
    with pytest.raises(mediator_hf.OutputError, match=r"weights are saved.*licence"):
        model.save_pretrained(tmp_path / "saved")


def test_damage_on_the_hub_is_named(hub):
    shard = next(published.merged().glob("*.safetensors")).name
    hub.add("me/merged", published.merged(), **{shard: b"cut short"})
    with pytest.raises(mediator_hf.RepositoryError, match=f"{shard} is truncated"):
        AutoModelForCausalLM.from_pretrained("me/merged")


@pytest.mark.parametrize("in_save", [False, True])
def test_a_model_pushes_its_side_files(hub, tmp_path, in_save):
    hub.add("me/merged", published.merged(), **EXTRAS)
    model = AutoModelForCausalLM.from_pretrained("me/merged")
    if in_save:
        model.save_pretrained(tmp_path / "saved")
        model.save_pretrained(tmp_path / "saved", push_to_hub=True, repo_id="me/copy")
    else:
        model.push_to_hub("me/copy")
    source, pushed = (hub.repositories[name].files for name in ("me/merged", "me/copy"))
    assert pushed.keys() >= {name for name in source if "safetensors" not in name}
    assert '"me/copy"' in pushed["README.md"].decode()
    assert mediator_hf.inspect("me/copy", verify=True).verified_files == len(pushed) - 1
    assert AutoModelForCausalLM.from_pretrained("me/copy").config.shard_ids


def test_merging_hub_ids_at_a_revision_credits_and_pins_them(hub, tmp_path, capsys):
    inputs = published.pool()
    mit, gemma = ({"README.md": f"---\nlicense: {n}\n---\n".encode()} for n in ("mit", "gemma"))
    hub.add("lab/base", inputs.base, **mit, LICENSE=b"Terms")
    hub.add("lab/tuned", inputs.experts["math"], **mit)
    commit = hub.add("lab/tuned", inputs.experts["code"], "v2", **gemma)
    models = ["--base", "lab/base", "--expert", "math=lab/tuned", "--expert", "code=lab/tuned@v2"]
    output = ["--out", str(tmp_path / "out"), "--push-to-hub", "both", "--private"]
    assert main(["merge", "--recipe", "lossless", *models, *output]) == 0
    assert "The licences differ (mit for base, math; gemma for code)" in capsys.readouterr().out

    pushed = hub.repositories["me/both"]
    card = ModelCard(pushed.files["README.md"].decode())
    assert pushed.private and pushed.files["LICENSE"] == b"Terms"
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
    own = ["LICENSE", "handler.py", "router.py", "onnx/model.safetensors", "onnx/tokenizer.model"]
    own += ["tokenizer_notes.md", "reward.model"]
    hub.add("me/merged", folder, **dict.fromkeys(old + own, b"earlier"))
    push_folder(folder, "me/merged", private=False)
    files = hub.repositories["me/merged"].files
    assert files.keys() == {*contents(folder), *own}
    assert [name for name in files if files[name] == b"earlier"] == own


@pytest.mark.parametrize("entry", [b"", b"\xff", b"from .missing import name\n"])
def test_the_first_releases_code_is_removed(hub, tmp_path, entry):
    folder = first_release(tmp_path / "old", entry)
    for name in ("me/pushed", "me/refreshed"):
        hub.add(name, folder)
    push_folder(published.merged(), "me/pushed", private=False)
    mediator_hf.refresh("me/refreshed")
    mediator_hf.refresh(folder)
    expected = {*contents(published.merged()), "handler.py"}
    for files in (contents(folder), *(own.files for own in hub.repositories.values())):
        assert files.keys() == expected
    (folder / "router.py").write_text("# the owner's own\n")
    assert mediator_hf.refresh(folder) == []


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


@pytest.mark.parametrize(
    ("kind", "part"), [("private", "base"), ("gated", "math"), ("private", "cached")]
)
def test_restricted_weights_go_public_only_when_allowed(hub, tmp_path, kind, part):
    inputs = published.pool()
    hub.add("lab/base", inputs.base)
    hub.add("lab/math", inputs.experts["math"])
    name = "lab/base" if part == "base" else "lab/math"
    setattr(hub.repositories[name], kind, True)
    math = snapshot_download("lab/math") if part == "cached" else "lab/math"
    options = {"base": "lab/base", "experts": {"math": math}, "recipe": "average"}
    options |= {"out": tmp_path / "out", "overwrite": True}
    with pytest.raises(
        mediator_hf.OutputError, match=rf"{name}\) is {kind}.*--allow-private-inputs"
    ):
        mediator_hf.merge(**options, push_to_hub="open")
    assert "me/open" not in hub.repositories and not (tmp_path / "out").exists()
    if part == "base":
        mediator_hf.merge(**options, push_to_hub="closed", private=True)
        mediator_hf.merge(**options, push_to_hub="closed")
        mediator_hf.merge(**options, push_to_hub="open", allow_private_inputs=True)
        assert [hub.repositories[f"me/{n}"].private for n in ("closed", "open")] == [True, False]


def test_a_push_outlives_dropped_connections_and_sends_each_shard_once(hub, monkeypatch):
    monkeypatch.setattr(hub_client, "RETRY_PAUSES", (0, 0, 0))
    folder = published.merged()
    hub.add("me/merged", folder, **{"model.safetensors": b"earlier"})
    hub.faults = [("/repos/create", None), ("/commit/", None), ("/commit/", 502)]
    push_folder(folder, "me/merged", private=False)
    assert not hub.faults and hub.repositories["me/merged"].files.keys() == contents(folder).keys()
    uploads = [path for path in hub.requests if path.startswith("/upload/")]
    assert len(uploads) == len(list(folder.glob("*.safetensors")))

    hub.faults = [("/commit/", None)] * 4
    with pytest.raises(mediator_hf.OutputError, match="intact in"):
        push_folder(folder, "me/merged", private=False)


@pytest.mark.parametrize(
    ("path", "headers", "seconds"),
    [
        ("/repos/create", {"RateLimit": '"api";r=0;t=280'}, 281),
        ("/commit/", {"Retry-After": "120"}, 121),
        ("/commit/", {}, 300),
    ],
)
def test_a_push_waits_until_the_rate_limit_ends(hub, monkeypatch, path, headers, seconds):
    monkeypatch.setattr(hub_client, "time", SimpleNamespace(sleep=(pauses := []).append))
    hub.faults = [(path, 429, headers)]
    push_folder(published.merged(), "me/merged", private=False)
    assert pauses == [seconds]
    assert hub.repositories["me/merged"].files.keys() == contents(published.merged()).keys()


def crediting(folder, part):
    """A merge whose report says that one of its parts came from lab/input."""
    shutil.copytree(published.merged(), folder)
    report = json.loads((folder / "report.json").read_bytes())
    report["router"]["encoder"] = {"bytes": 1} if part == "encoder" else None
    entries = {"base": report["base"], "expert": report["experts"][1]}
    entries.get(part, report["router"]["encoder"])["source"] = "lab/input@0123"
    (folder / "report.json").write_text(json.dumps(report))
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("kind", "part"), [("private", "base"), ("gated", "expert"), ("private", "encoder")]
)
def test_a_loaded_merge_of_restricted_weights_goes_public_only_when_allowed(
    hub, tmp_path, kind, part
):
    model = crediting(tmp_path / "merged", part)
    for name in ("lab/input", "me/public"):
        hub.add(name, tmp_path / "nothing")
    setattr(hub.repositories["lab/input"], kind, True)
    for push in (
        lambda: model.push_to_hub("new"),
        lambda: model.push_to_hub("public", private=True),
        lambda: model.save_pretrained(tmp_path / "new", push_to_hub=True),
        lambda: model.save_pretrained(tmp_path / "new", True, None, True, repo_id="me/public"),
    ):
        with pytest.raises(mediator_hf.OutputError, match=rf"lab/input\) is {kind}.*allow_private"):
            push()
    assert not hub.blobs and "me/new" not in hub.repositories
    if part == "base":
        model.save_pretrained(tmp_path / "closed", push_to_hub=True, private=True)
        model.push_to_hub("closed")
        model.push_to_hub("open", allow_private_inputs=True)
        hub.repositories["lab/input"].private = False
        model.push_to_hub("public")
        pushed = [hub.repositories[f"me/{name}"] for name in ("closed", "open", "public")]
        assert [repository.private for repository in pushed] == [True, False, False]
        assert all("model.safetensors" in repository.files for repository in pushed)


def test_a_trainer_does_not_publish_restricted_weights(hub, tmp_path):
    hub.add("lab/input", tmp_path / "nothing")
    hub.repositories["lab/input"].gated = True
    arguments = TrainingArguments(tmp_path / "tuned", use_cpu=True, report_to=[])
    trainer = Trainer(crediting(tmp_path / "merged", "base"), arguments)
    trainer.save_model()
    with pytest.raises(mediator_hf.OutputError, match="is gated, but me/tuned would be public"):
        trainer.push_to_hub()
    assert not hub.repositories["me/tuned"].files


def test_nor_does_a_pipeline(hub, tmp_path):
    hub.add("lab/input", tmp_path / "nothing")
    hub.repositories["lab/input"].private = True
    model = crediting(tmp_path / "merged", "base")
    chat = pipeline("text-generation", model, tokenizer=tiny.tokenizer())
    with pytest.raises(mediator_hf.OutputError, match="is private, but me/open would be public"):
        chat.push_to_hub("open")
    assert not hub.repositories["me/open"].files
    chat.push_to_hub("closed", private=True)
    assert "model.safetensors" in hub.repositories["me/closed"].files


@pytest.mark.parametrize("revision", [None, "next"])
def test_a_model_replaces_an_older_merge_in_one_commit(hub, revision):
    hub.add("me/merged", published.merged("paper"), **{"notes.txt": b"mine"})
    model, repository = load(published.merged()), hub.repositories["me/merged"]
    for size in ("50GB", "1MB", "50GB"):
        commits = len(repository.commits)
        model.push_to_hub("me/merged", max_shard_size=size, revision=revision)
        files = repository.commits[repository.branches[revision or "main"]]
        listed = json.loads(files["checksums.json"])["files"]
        assert files.keys() == {*listed, "checksums.json", "notes.txt"}
        assert len(repository.commits) == commits + 1
        close(load("me/merged", revision=revision).state_dict(), model.state_dict(), 0)


@pytest.mark.parametrize("entry", ["configuration_mediator.py", "modeling_mediator.py"])
def test_a_download_of_the_code_that_was_cut_off_is_finished(hub, tmp_path, monkeypatch, entry):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    hub.add("me/merged", published.merged())
    copied = tmp_path / "modules" / dynamic_module_utils.get_cached_module_file("me/merged", entry)
    whole = sorted(copied.parent.glob("[!_]*.py"))
    # Whichever file the download had not reached.
    for missing in whole:
        missing.unlink()
        dynamic_module_utils.get_cached_module_file("me/merged", entry)
        assert missing.exists(), f"{entry} must import {missing.name} itself"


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
