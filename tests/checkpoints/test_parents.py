"""An adapter goes on the model that it was trained on, and an unclear one is refused."""

import copy
import json

import pytest
import tiny
import torch
from oracles import close, load
from saved_inputs import (
    IDS,
    assert_reads,
    edit_json,
    pool_of,
    save_adapter,
    write_adapter,
)

from mediator_hf import CheckpointError, OptionError, add, merge
from mediator_hf.checkpoints import open_pool, read_metadata

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """Save a base, its chat version, and an adapter that was trained on the chat version."""
    folder, base = tmp_path_factory.mktemp("family"), tiny.base_model(num_hidden_layers=1)
    chat = tiny.fine_tuned(base, "chat")
    tiny.save(base, folder / "Tiny-1B")
    tiny.save(chat, folder / "Tiny-1B-Instruct")
    return folder, save_adapter(chat, folder / "lora")


def claiming(family, claim):
    folder, _ = family
    edit_json(folder / "lora" / "adapter_config.json", base_model_name_or_path=claim)
    return str(folder / "Tiny-1B"), {"math": folder / "lora", "chat": folder / "Tiny-1B-Instruct"}


@pytest.mark.parametrize(
    ("claim", "parent", "kinds"),
    [
        ("unsloth/tiny-1b-instruct-unsloth-bnb-4bit", "chat", ["adapter_base"]),
        ("lab/Tiny-1B-Instruct-GPTQ-Int4", "chat", ["adapter_base"]),
        ("/gone/models--lab--Tiny-1B-Instruct/snapshots/0123", "chat", ["adapter_base"]),
        ("unsloth/Tiny-1B-bnb-4bit", "base", ["adapter_base"]),
    ],
)
def test_an_adapter_finds_its_parent_by_name(family, claim, parent, kinds):
    found = read_metadata(*claiming(family, claim))
    assert found.inputs["math"].parent == parent
    assert [note.kind for note in found.notes if "math" in note.experts] == kinds


@pytest.mark.parametrize("claim", ["/elsewhere/run-7", "lab/Tiny-1B-Instruct-bnb-4bit-poems"])
def test_an_adapter_that_may_be_of_either_model_is_refused(family, claim):
    with pytest.raises(CheckpointError, match=r"math: .*--adapter-base math=base"):
        read_metadata(*claiming(family, claim))
    assert read_metadata(*claiming(family, claim), adapter_base={"math": "base"}).notes


def test_weights_outrank_names_where_the_named_model_is_at_hand(family, tmp_path):
    chat = load(family[0] / "Tiny-1B-Instruct")
    base, experts = claiming(family, tiny.save(chat, tmp_path / "Tiny-1B", dtype=torch.bfloat16))
    assert read_metadata(base, experts).inputs["math"].parent == "chat"
    with pytest.raises(CheckpointError, match="whose weights are no input's"):
        read_metadata(base, {"math": experts["math"]})


def test_a_quantized_folder_says_what_it_was_made_from(family, tmp_path):
    config = {
        "quantization_config": {"load_in_4bit": True},
        "_name_or_path": "lab/Tiny-1B-Instruct",
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_metadata(*claiming(family, str(tmp_path))).inputs["math"].parent == "chat"


def test_an_unknown_parent_is_asked_for(family):
    base, experts = claiming(family, "lab/other-bnb-4bit")
    with pytest.raises(CheckpointError, match=r"math: .*--adapter-base math=EXPERT"):
        read_metadata(base, experts)
    with pytest.raises(CheckpointError, match=r"a quantized model, .* --base"):
        read_metadata(None, experts)
    base, experts = claiming(family, "unsloth/Tiny-1B-bnb-4bit")
    with pytest.raises(CheckpointError, match=r"which is not the base.*--base"):
        read_metadata(str(experts.pop("chat")), experts)


@pytest.mark.parametrize(
    ("chosen", "error", "message"),
    [
        ({"math": "cht"}, OptionError, "Did you mean 'chat'"),
        ({"math": "math"}, CheckpointError, "back to itself"),
        ({"chat": "base"}, CheckpointError, "chat: is a full model"),
    ],
)
def test_a_wrong_adapter_base_is_named(family, chosen, error, message):
    with pytest.raises(error, match=message):
        read_metadata(*claiming(family, None), adapter_base=chosen)


def test_adapters_stack(family, tmp_path):
    base, experts = claiming(family, "lab/other-bnb-4bit")
    second = save_adapter(copy.deepcopy(family[1]).merge_and_unload(), tmp_path, r=4)
    chosen = {"adapter_base": {"code": "math", "math": "chat"}}
    pool = pool_of(base, chosen, code=tmp_path, **experts)
    assert_reads(pool, "code", second)
    origin = pool.experts["code"].origin
    assert (origin.folder, origin.parent.folder) == (tmp_path, experts["math"])
    assert origin.parent.is_adapter
    assert (origin.parent.parent.folder, origin.parent.parent.is_adapter) == (
        experts["chat"],
        False,
    )


def test_merge_takes_adapter_base(family, tmp_path):
    base, experts = claiming(family, "lab/other-bnb-4bit")
    chosen = {"math": "chat"}
    merge(base=base, experts=experts, adapter_base=chosen, recipe="lossless", out=tmp_path / "out")
    close(load(tmp_path / "out")(IDS, route="math").logits, family[1](input_ids=IDS).logits)
    assert "adapter_base:\n  math: chat" in (tmp_path / "out" / "recipe.yaml").read_text()


@torch.no_grad()
def test_add_takes_the_folder_of_an_adapters_parent(family, tmp_path):
    base, experts = claiming(family, "lab/chat-bnb-4bit")
    adapter, first = experts.pop("math"), tmp_path / "first"
    merge(base=base, experts=experts, out=first)
    options = {"expert": "math", "source": adapter, "out": tmp_path / "out", "budget": 2}
    with pytest.raises(OptionError, match=r"exact weights of chat.*--adapter-base math=./FOLDER"):
        add(first, base=base, **options)
    add(first, adapter_base={"math": experts["chat"]}, **options)
    expected = family[1](input_ids=IDS).logits
    added, parent = load(tmp_path / "out")(IDS, route="math"), load(experts["chat"])(IDS)
    assert added.logits.dist(expected) < 0.3 * parent.logits.dist(expected)


def test_the_base_comes_from_metadata_that_agrees(clean, math, tmp_path):
    with pytest.raises(CheckpointError, match="no expert's metadata names its base"):
        read_metadata(None, {"math": math})
    (math / "README.md").write_text(f"---\nbase_model:\n- {clean.base}\nlicense: mit\n---\n")
    adapter = write_adapter(tmp_path / "code", base_model_name_or_path=clean.base + "/")
    found = read_metadata(None, {"math": math, "code": adapter, "qa": clean.experts["qa"]})
    assert found.base_source == clean.base
    assert open_pool(found).experts["math"].license == "mit"

    edit_json(adapter / "adapter_config.json", base_model_name_or_path=clean.experts["qa"])
    with pytest.raises(CheckpointError, match=r"disagree .*math names .*code names"):
        read_metadata(None, {"math": math, "code": adapter})
