"""With `expert_memory`, a model loads experts on demand, and is otherwise the same model."""

import copy
import gc
import mmap
import re
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import desks
import hub_stand_in
import peft
import published
import pytest
import stored
import torch
from desks import NAMES, expert_bytes, loaded, stock
from oracles import (
    GREEDY,
    MIXED,
    assert_rows_match,
    batch,
    close,
    load,
    slow,
    stock_experts,
    with_random_deltas,
)
from paths import FORMATS
from transformers import BitsAndBytesConfig

from mediator_hf import ExpertError, OptionError, Route, inspect
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.runtime import footprints, paging

ONE = batch(["12+3 (aei)"])


def paged(folder=None, room=2, **options):
    return load(folder or desks.merged(), expert_memory=room * expert_bytes(), **options)


@torch.no_grad()
def assert_answers(model, *names):
    for name in names:
        close(model(**ONE, route=name).logits, stock(name)(**ONE).logits)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(desks.merged(), tmp_path / "merged")


@contextmanager
def only_new_objects():
    """Let `tensor_memory` see only what is made in the block, and let no cycle be collected."""
    gc.collect()
    gc.freeze()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        gc.unfreeze()


def test_an_expert_is_loaded_when_it_is_used_and_the_least_used_is_dropped():
    model = paged()
    assert loaded(model) == set() and not any("experts." in key for key in model.state_dict())
    assert_answers(model, "desk-3", "desk-3", "desk-5", "base")
    assert loaded(model) == {"desk-3", "desk-5"}
    assert_answers(model, "desk-7", "desk-5")
    assert loaded(model) == {"desk-3", "desk-5"}


def test_full_fine_tunes_and_the_router_work_as_without_a_bound(
    tiny_merge, tiny_pool, lossless_model
):
    model = load(tiny_merge("lossless"), expert_memory="1GB")
    assert_rows_match(model, stock_experts(tiny_pool("llama")))
    assert model.generate(**batch(), **GREEDY).equal(lossless_model.generate(**batch(), **GREEDY))


def test_threads_that_need_more_than_the_bound_take_turns():
    model = paged()
    with ThreadPoolExecutor(5) as threads:
        answers = list(threads.map(lambda name: model.generate(**ONE, route=name, **GREEDY), NAMES))
    assert all(
        a.equal(stock(n).generate(**ONE, **GREEDY)) for n, a in zip(NAMES, answers, strict=True)
    )


@pytest.mark.parametrize("kernels", ["1", "0"], ids=["kernels", "shipped"])
@pytest.mark.parametrize(
    ("family", "encoding"),
    [
        *(("llama", encoding) for encoding in ("factors", "int4", "grid", "sparse")),
        *(slow(family, e) for family in ("mixtral", "gpt2") for e in ("factors", "int4", "grid")),
    ],
)
def test_the_tensors_of_experts_and_all_that_is_derived_stay_within_the_bound(
    tiny_merge, tiny_pool, tmp_path, family, encoding, kernels, monkeypatch
):
    monkeypatch.setenv("MEDIATOR_KERNELS", kernels)
    monkeypatch.setattr(footprints, "OBJECT_BYTES", 0)
    source, base = tiny_merge("lossless", family), load(tiny_pool(family).base)
    folder, models = with_random_deltas(source, tmp_path / "random", encoding, base)
    with pytest.raises(OptionError, match="at least that") as refusal:
        load(folder, expert_memory=1, top_k=1, fallback_blend=None)
    least = re.search(r"can take (\S+)\.", str(refusal.value))[1]
    model = load(folder, expert_memory=least, top_k=1, fallback_blend=None)
    with only_new_objects():
        for name in ("math", "code", "qa"):
            model.generate(**ONE, route=name, max_new_tokens=2)
            on_disk = stored.expert_file(folder, name).stat().st_size
            assert on_disk / 2 < desks.tensor_memory() <= model.experts.memory.limit
        close(model(**ONE, route="qa").logits, models["qa"](**ONE).logits, 1e-3)
    assert model.experts.memory.drops == 2


@torch.no_grad()
def test_the_kernel_reads_an_adapter_where_it_was_loaded():
    model = paged()
    assert_answers(model, "desk-0")
    with only_new_objects():
        model(**ONE, route="desk-1")
        in_memory = desks.tensor_memory()
    assert in_memory == sum(
        each.nbytes for pair in desks.factors("desk-1").values() for each in pair
    )


def test_an_expert_that_is_cast_is_never_all_in_memory_twice(monkeypatch):
    model = load(published.merged(), expert_memory="1GB", dtype="bfloat16")
    blocks, peaks, make_block = weakref.WeakSet(), [], mmap.mmap

    def counted(*args, **kwargs):
        blocks.add(block := make_block(*args, **kwargs))
        peaks.append(sum(map(len, blocks)))
        return block

    monkeypatch.setattr(mmap, "mmap", counted)
    assert model.experts.delta(0, "0").tensor.dtype == torch.bfloat16
    in_float32 = stored.expert_file(published.merged(), model.config.expert_names[0]).stat().st_size
    assert 0.45 * in_float32 < max(peaks) < 0.75 * in_float32


def test_a_bound_must_hold_what_the_router_can_blend(tiny_merge):
    folder, options = tiny_merge("lossless"), {"fallback_blend": None}
    one = load(folder, expert_memory="1GB", top_k=1, **options).experts
    room = max(page.nbytes for page in one.pages.values())
    model = load(folder, expert_memory=room, top_k=1, **options)
    assert model.generate(**ONE, **GREEDY).shape[1] > ONE["input_ids"].shape[1]
    for setting in ({"top_k": 2} | options, {"top_k": 1, "fallback_blend": {"math": 1, "qa": 1}}):
        with pytest.raises(OptionError, match="the experts of one route can take"):
            load(folder, expert_memory=room, **setting)
    with pytest.raises(OptionError, match="needs 3 experts at once"):
        model(**batch(), route=MIXED)


def flip(path):
    content = path.read_bytes()
    path.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])


FAULTS = {
    "missing": lambda path: path.unlink(),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "no whole header": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
    "its hash is not": flip,
    "cannot be read": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_damaged_file_fails_only_its_own_calls_until_it_is_mended(folder, tmp_path, fault):
    FAULTS[fault](path := stored.expert_file(folder, "desk-1"))
    model = paged(folder)
    for route in ("desk-1", {"desk-0": 1, "desk-1": 1}):
        with pytest.raises(ExpertError, match=f"'desk-1' cannot be loaded: {path.name} .*{fault}"):
            model.generate(**ONE, route=route, **GREEDY)
    with pytest.raises(ExpertError, match="'desk-1' cannot be saved"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    assert_answers(model, "desk-0", "desk-2", "desk-3")
    shutil.rmtree(path, ignore_errors=True)
    shutil.copy(desks.merged() / path.name, path)
    assert_answers(model, "desk-1")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, key: tensors[key].fill_(torch.nan), "NaN"),
        (lambda tensors, key: tensors.pop(key), "lacks the delta"),
        (lambda tensors, key: tensors.update({key: tensors[key][1:].clone()}), "lacks the delta"),
        (lambda tensors, key: tensors.update({f"{key}2": torch.ones(1)}), "not part of this model"),
    ],
)
def test_a_file_with_the_right_hash_is_still_checked(tmp_path, change, message):
    def edit(config, tensors):
        change(tensors, min(key for key in tensors if key.startswith("experts.0.")))

    with pytest.raises(ExpertError, match=message):
        paged(stored.edited(desks.merged(), tmp_path / "copy", edit))(**ONE, route="desk-0")


def test_only_the_files_that_are_needed_are_downloaded_from_the_commit_that_was_opened(tmp_path):
    def downloaded():
        return {path.rpartition("/")[2] for path in hub.requests if "/expert-" in path}

    with hub_stand_in.running(tmp_path) as hub:
        hub.add("me/desks", desks.merged())
        hub.repositories["me/desks"].private = True
        model = paged("me/desks")
        assert downloaded() == set()
        hub.add("me/desks", published.merged())
        assert_answers(model, "desk-4")
        assert downloaded() == {stored.expert_file(desks.merged(), "desk-4").name}
        hub.faults += [("/expert-", 403)]
        with pytest.raises(ExpertError, match=r"'desk-5' .* could not be downloaded"):
            model(**ONE, route="desk-5")
        assert_answers(model, "desk-5")

        model.push_to_hub("me/copy")
        pushed = {name for name in hub.repositories["me/copy"].files if name.startswith("expert-")}
        assert pushed == {path.name for path in desks.merged().glob("expert-*")}
        assert_answers(load("me/copy"), "desk-11")


def test_a_command_downloads_only_the_experts_of_a_large_merge_that_it_uses(tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "MOST_LOADED_AT_ONCE", len(NAMES) - 1)
    with hub_stand_in.running(tmp_path) as hub:
        hub.add("me/desks", desks.merged())
        assert_answers(MergedRepository("me/desks").load(), "desk-4")
    asked = {path.rpartition("/")[2] for path in hub.requests if "/expert-" in path}
    assert asked == {stored.expert_file(desks.merged(), "desk-4").name}


def test_a_saved_copy_has_every_expert_and_keeps_its_figures(tmp_path):
    model = paged()
    model.save_pretrained(tmp_path)
    close(stored.read_tensors(tmp_path), stored.read_tensors(desks.merged()), 0)
    assert inspect(tmp_path).warnings == inspect(desks.merged()).warnings
    assert "expert_memory" not in (tmp_path / "config.json").read_text() and not loaded(model)


@torch.no_grad()
def test_a_cast_reaches_the_experts_that_are_loaded_later_and_a_save_in_place(tmp_path):
    folder = shutil.copytree(published.merged(), tmp_path / "merged")
    model = load(folder, expert_memory="1GB")
    model(**ONE, route="math")
    model.bfloat16().save_pretrained(folder)
    load(published.merged()).bfloat16().save_pretrained(tmp_path / "unpaged")
    close(stored.read_tensors(folder), stored.read_tensors(tmp_path / "unpaged"), 0)
    assert inspect(folder).warnings == inspect(tmp_path / "unpaged").warnings
    for name, path in published.pool().experts.items():
        assert model(**ONE, route=name).logits.equal(load(path).bfloat16()(**ONE).logits)


@pytest.mark.parametrize(("on_host", "place"), [(True, "cpu"), (False, "meta")])
def test_experts_that_are_loaded_later_follow_a_move(on_host, place):
    model = paged(room=4, deltas_on_host=on_host)
    assert_answers(model, "desk-0")
    model.to("meta")
    tensor = str(model.config.tensor_names.index("model.layers.0.self_attn.q_proj.weight"))
    assert {model.experts.delta(n, tensor).left.device.type for n in (0, 1)} == {place}


def test_a_copy_has_a_memory_of_its_own():
    model = paged(room=1)
    assert_answers(model, "desk-0")
    assert_answers(copied := copy.deepcopy(model), "desk-1")
    assert (loaded(model), loaded(copied)) == ({"desk-0"}, {"desk-1"})


def test_gradients_are_right_though_an_expert_was_dropped_before_the_backward_pass():
    model = paged(room=1).train()
    model.gradient_checkpointing_enable()
    references = [copy.deepcopy(stock(name)) for name in NAMES[:2]]
    labelled = ONE | {"labels": ONE["input_ids"]}
    sum(model(**labelled, route=name).loss for name in NAMES[:2]).backward()
    sum(reference(**labelled).loss for reference in references).backward()
    for name, parameter in model.backbone.named_parameters():
        close(parameter.grad, sum(each.get_parameter(name).grad for each in references))


def test_a_route_that_learns_loads_only_the_experts_that_it_names():
    def gradient(model):
        coefficients = torch.tensor([[0.0, 0.5]], requires_grad=True)
        route = Route(["desk-2", "desk-9"], coefficients, [0])
        model(**ONE, labels=ONE["input_ids"], route=route).loss.backward()
        return coefficients.grad

    close(gradient(paged()), gradient(load(desks.merged())))


@torch.no_grad()
def test_a_new_centre_replaces_the_folded_weights():
    model, whole = paged(fold_cache=1), load(desks.merged())
    assert_answers(model, "desk-0")
    halved = {key: tensor / 2 for key, tensor in model.state_dict().items()}
    for each in (model, whole):
        each.load_state_dict(halved, strict=False)
    close(model(**ONE, route="desk-0").logits, whole(**ONE, route="desk-0").logits)


def with_adapter(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


@torch.no_grad()
def test_an_adapter_is_merged_unless_experts_that_store_a_tensor_whole_would_lose_it():
    adapted = with_adapter(paged())
    expected = [adapted(**ONE, route=name).logits for name in NAMES[:3]]
    model = adapted.merge_and_unload()
    close([model(**ONE, route=name).logits for name in NAMES[:3]], expected)
    with pytest.raises(OptionError, match="would lose this change"):
        with_adapter(load(published.merged(), expert_memory="1GB")).merge_and_unload()


@torch.no_grad()
@pytest.mark.parametrize("placement", ["quantised", "disk"])
def test_the_centre_may_be_quantised_or_offloaded(tmp_path, placement):
    options = {
        "quantised": {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)},
        "disk": {"device_map": {"": "disk"}, "offload_folder": tmp_path},
    }[placement]
    model, whole = paged(**options), load(desks.merged(), **options)
    for name in NAMES[:3]:
        close(model(**ONE, route=name).logits, whole(**ONE, route=name).logits)


def test_a_large_merge_is_loaded_on_demand_unless_all_of_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(paging, "MOST_LOADED_AT_ONCE", len(NAMES) - 1)
    model, whole = load(desks.merged()), load(desks.merged(), expert_memory="all")
    assert_answers(model, *NAMES[:5])
    assert loaded(model) == {*NAMES[:5]}
    with pytest.raises(OptionError, match="expert_memory='all'"):
        model.load_state_dict(whole.state_dict())


def test_an_earlier_format_is_paged_once_it_has_been_saved_again(tmp_path):
    with pytest.raises(OptionError, match="save_pretrained"):
        load(FORMATS / "2/auto", expert_memory="1GB")
    (old := load(FORMATS / "2/auto")).save_pretrained(tmp_path)
    close(load(tmp_path, expert_memory="1GB")(**ONE).logits, old(**ONE).logits)
