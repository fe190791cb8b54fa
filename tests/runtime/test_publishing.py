"""A model loads from the Hub and pushes itself, with the real client and a loopback stand-in."""

import copy
import io
import json
import pickle
import shutil

import hub_stand_in
import published
import pytest
import tiny
import torch
from oracles import close, load
from published import EXTRAS
from transformers import (
    AutoModelForCausalLM,
    Trainer,
    TrainingArguments,
    pipeline,
)

import mediator_hf
from mediator_hf.repository.storage.checksums import write_checksums
from mediator_hf.runtime import loading


@pytest.fixture
def hub(tmp_path):
    with hub_stand_in.running(tmp_path / "home") as server:
        yield server


def pickled(model):
    """All that the model holds. Classes go by name, since routed ones cannot be pickled."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return value.__name__ if isinstance(value, type) else None

    Pickler(file := io.BytesIO()).dump(model)
    return file.getvalue()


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
    copied = copy.deepcopy(model)
    for loaded in (model, copied):
        assert b"me/secret" in (state := pickled(loaded))
        assert hub_stand_in.TOKEN.encode() not in state
    copied.generate(torch.tensor([[5, 6]]), max_new_tokens=2)
    copied.save_pretrained(tmp_path / "saved")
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


def test_the_shipped_code_never_pushes_the_tokenizer_of_an_earlier_merge(
    hub, tmp_path, monkeypatch
):
    # The package tells an earlier merge's files by their checksums, which shipped code does not.
    monkeypatch.delattr(mediator_hf.MediatorForCausalLM, "_copy_side_files")
    folder = shutil.copytree(published.merged(), tmp_path / "earlier")
    (folder / "tokenizer.json").write_text("{}")
    load(published.merged()).save_pretrained(folder, push_to_hub=True, repo_id="me/copy")
    expected = (published.merged() / "tokenizer.json").read_bytes()
    assert hub.repositories["me/copy"].files["tokenizer.json"] == expected


def crediting(folder, part):
    return load(published.crediting(folder, part))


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


@pytest.mark.parametrize(
    ("revision", "sizes"), [(None, ["300KB", "50GB"]), ("next", ["50GB", "300KB"])]
)
def test_a_model_replaces_an_older_merge_in_one_commit(hub, revision, sizes):
    hub.add("me/merged", published.merged("paper"), **{"notes.txt": b"mine"})
    model, repository = load(published.merged()), hub.repositories["me/merged"]
    for size in sizes:
        commits = len(repository.commits)
        model.push_to_hub("me/merged", max_shard_size=size, revision=revision)
        files = repository.commits[repository.branches[revision or "main"]]
        listed = json.loads(files["checksums.json"])["files"]
        assert files.keys() == {*listed, "checksums.json", "notes.txt"}
        assert len(repository.commits) == commits + 1
        close(load("me/merged", revision=revision).state_dict(), model.state_dict(), 0)


def test_a_misspelt_option_publishes_nothing(hub, tmp_path):
    model = load(published.merged())
    with pytest.raises(TypeError, match="privat"):
        model.push_to_hub("new", privat=True)
    assert not hub.repositories
    model.push_to_hub("new", private=True, tags=["merge"], commit_message="First")
    model.save_pretrained(tmp_path / "other", push_to_hub=True, visibility="private")
    assert [repository.private for repository in hub.repositories.values()] == [True, True]


def test_a_trainers_commits_during_training_are_whole(hub, tmp_path):
    options = {"max_steps": 1, "save_steps": 1, "use_cpu": True, "report_to": []}
    arguments = TrainingArguments(tmp_path / "tuned", push_to_hub=True, **options)
    rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}]
    trainer = Trainer(load(published.merged()), arguments, train_dataset=rows)
    trainer.train()
    assert mediator_hf.inspect("me/tuned", verify=True).find("changed_weights")
    close(load("me/tuned").state_dict(), trainer.model.state_dict(), 0)


def test_nothing_of_another_merge_survives_a_save_or_a_push_over_it(hub, tmp_path):
    older = shutil.copytree(published.merged("paper"), tmp_path / "older")
    written = {"tokenizer.json": "{}", "added_tokens.json": "{}", "LICENSE-of-qa": "Terms"}
    for name, text in written.items():
        (older / name).write_text(text)
    write_checksums(older, published.contents(older))
    (older / "handler.py").write_text("# mine")
    # Here only the entry file lists the code, as in a copy that a repository's own code pushed.
    hub.add("me/merged", published.merged("paper"))
    del hub.repositories["me/merged"].files["checksums.json"]
    load(published.merged()).save_pretrained(older, push_to_hub=True, repo_id="me/merged")
    expected, pushed = published.contents(published.merged()), hub.repositories["me/merged"].files
    assert (
        pushed.keys() == expected.keys() and pushed["tokenizer.json"] == expected["tokenizer.json"]
    )
    assert published.contents(older).keys() == {*expected, "handler.py"}
