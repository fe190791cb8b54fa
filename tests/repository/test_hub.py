"""A merge is pushed with the real client, against a loopback stand-in for the Hub."""

from types import SimpleNamespace

import hub_stand_in
import published
import pytest
import torch
import yaml
from huggingface_hub import ModelCard, snapshot_download
from published import contents
from transformers import (
    AutoModelForCausalLM,
)

import mediator_hf
from mediator_hf.cli import main
from mediator_hf.repository.publish import hub as hub_client
from mediator_hf.repository.publish.hub import push_folder


@pytest.fixture
def hub(tmp_path):
    with hub_stand_in.running(tmp_path / "home") as server:
        yield server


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
    exported, original = map(
        AutoModelForCausalLM.from_pretrained, [tmp_path / "code", inputs.experts["code"]]
    )
    torch.testing.assert_close(exported.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert ModelCard.load(tmp_path / "code/README.md").data.license == "other"


def test_a_second_push_removes_the_first_ones_files_only(hub):
    folder = published.merged()
    old = [
        "expert-0123456789abcdef.safetensors",
        "model-00009-of-00009.safetensors",
        "tokenizer.model",
    ]
    old += ["modeling_btx.py", "modeling_gated.py"]
    owners = [
        "LICENSE",
        "handler.py",
        "router.py",
        "expert-notes.safetensors",
        "onnx/model.safetensors",
        "onnx/tokenizer.model",
    ]
    owners += ["tokenizer_notes.md", "reward.model"]
    hub.add("me/merged", folder, **dict.fromkeys(old + owners, b"earlier"))
    push_folder(folder, "me/merged", private=False)
    files = hub.repositories["me/merged"].files
    assert files.keys() == {*contents(folder), *owners}
    assert [name for name in files if files[name] == b"earlier"] == owners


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
        push_folder(published.merged(), "me/open", private=True)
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
    earlier = [
        "model.safetensors.index.json",
        *(path.name for path in folder.glob("*.safetensors")),
    ]
    hub.add("me/merged", folder, **dict.fromkeys(earlier, b"earlier"))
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


def test_a_rate_limit_does_not_make_the_inputs_be_looked_up_again(hub, monkeypatch):
    monkeypatch.setattr(hub_client, "time", SimpleNamespace(sleep=(pauses := []).append))
    inputs = {f"desk{number}": f"lab/desk{number}" for number in range(6)}
    for hub_id in inputs.values():
        hub.add(hub_id, published.pool().base)
    hub.faults = [(hub_id, 429, {"Retry-After": "7"}) for hub_id in inputs.values()]
    assert not hub_client.must_stay_private("me/out", inputs)
    assert pauses == [8] * 6 and sum("lab/desk" in path for path in hub.requests) == 12


def test_a_failed_push_keeps_the_merge_and_says_so(hub, tmp_path):
    hub.full = True
    with pytest.raises(mediator_hf.OutputError, match=r"\A.*StorageLimitReached.* intact in .*\Z"):
        mediator_hf.merge(out=tmp_path / "out", push_to_hub="me/new", **published.options())
    assert contents(tmp_path / "out") == contents(published.merged())
