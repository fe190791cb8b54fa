"""A pool of more adapters than one page of the router holds is merged, edited and described."""

import errno
import json
import os
import shutil

import hub_stand_in
import published
import pytest
import stored
import tiny
import torch
from oracles import QUICK, batch, close, load
from peft import PeftModel
from routers import nearest, recipe_of
from safetensors.torch import load_file, save_file

from mediator_hf import (
    OptionError,
    RepositoryError,
    RouteError,
    add,
    dry_run,
    inspect,
    merge,
    refit,
    remove,
)
from mediator_hf.checkpoints import input_loader, open_pool, read_metadata
from mediator_hf.checkpoints.weights.tensor_files import TensorFiles
from mediator_hf.cli import main
from mediator_hf.merging import preflight
from mediator_hf.merging.self_check import checked_origins
from mediator_hf.repository.publish.hub import push_folder
from mediator_hf.repository.report import plots
from mediator_hf.repository.report.card import write_card
from mediator_hf.runtime.router_files import PAGE_TOPICS

NAMES = [f"task{number}" for number in range(PAGE_TOPICS + 2)]
DESCRIPTIONS = {"README.md", "recipe.yaml", "report.json", "bytes.png", "conflict.png"}
SMALL_FILES = {"config.json", "checksums.json", *DESCRIPTIONS}
MODULE = "model.layers.0.self_attn.q_proj"


def save_adapter(folder, rank=2, **settings):
    generator = torch.Generator().manual_seed(int.from_bytes(folder.name.encode()) % 2**63)
    down, up = 0.3 * torch.randn(2, rank, 64, generator=generator)
    factors = {"lora_A": down.clone(), "lora_B": up.T.contiguous()}
    folder.mkdir(parents=True)
    tensors = {f"base_model.model.{MODULE}.{role}.weight": factors[role] for role in factors}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    rows = [{"prompt": text, "response": "a"} for text in prompts_of(folder.name)]
    (folder / "prompts.json").write_text(json.dumps(rows))
    return folder


def prompts_of(name):
    """Return prompts whose words all recur, so that redaction leaves them."""
    words = tiny.gibberish(name, 1)[0].split()[:2]
    return [" ".join(words[n >> at & 1] for at in range(4)) for n in range(1, 9)]


@pytest.fixture(scope="module")
def home(shared_folder):
    def build(place):
        base = tiny.save(tiny.base_model(num_hidden_layers=1), place / "base")
        for name in NAMES:
            save_adapter(place / "adapters" / name)
        save_adapter(place / "newcomer", rank=12)
        merge(
            base=base,
            experts_from=place / "adapters",
            out=place / "merged",
            router="centre",
            **QUICK,
        )

    return shared_folder("many experts", build)


@pytest.fixture
def merged(home, tmp_path):
    return shutil.copytree(home / "merged", tmp_path / "merged")


def grow(home, merged, out, **options):
    given = {"expert": "newcomer", "prompts": home / "newcomer" / "prompts.json"} | options
    return add(merged, source=home / "newcomer", base=home / "base", out=out, **QUICK, **given)


def assert_is_the_adapter(model, name, home, adapter):
    alone = PeftModel.from_pretrained(load(home / "base"), adapter)
    with torch.no_grad():
        close(model(**batch(), route=name).logits, alone(**batch()).logits)


def changed(before, after):
    old, new = published.contents(before), published.contents(after)
    return {name for name in new if old.get(name) != new[name]}


def test_by_default_every_adapter_is_stored_as_it_is_and_is_routed_to(home):
    model, report = load(home / "merged"), inspect(home / "merged", verify=True)
    assert model.config.expert_names == [*NAMES, "base"]
    assert report.size > 1.15 and "budget" not in recipe_of(home / "merged")
    assert_is_the_adapter(model, NAMES[-1], home, home / "adapters" / NAMES[-1])
    found = nearest(model, [prompts_of(name)[0] for name in NAMES])
    assert found[PAGE_TOPICS:] == NAMES[PAGE_TOPICS:]
    assert sum(map(str.__eq__, found, NAMES)) > 0.8 * len(NAMES)


def test_adding_writes_one_expert_and_one_page_and_removing_undoes_it(home, merged, tmp_path):
    grow(home, merged, grown := tmp_path / "grown")
    own = {stored.expert_file(grown, "newcomer").name, "router-00001.safetensors"}
    assert changed(merged, grown) - SMALL_FILES == own
    kept = [path for path in grown.glob("*.safetensors") if path.name not in own]
    assert len(kept) == len(NAMES) + 2 and all(p.samefile(merged / p.name) for p in kept)
    assert inspect(grown, verify=True).shown_experts[0].name == "newcomer"
    model = load(grown)
    assert_is_the_adapter(model, "newcomer", home, home / "newcomer")
    assert set(nearest(model, prompts_of("newcomer"))) == {"newcomer"}
    remove(grown, expert="newcomer", out=tmp_path / "less")
    assert changed(merged, tmp_path / "less") <= DESCRIPTIONS | {"checksums.json"}


def test_a_replacement_is_all_that_a_push_sends(home, merged, tmp_path, no_self_check):
    with hub_stand_in.running(tmp_path / "home") as hub:
        push_folder(merged, "me/pool", private=False)
        hub.requests.clear()
        options = {"expert": NAMES[3], "replace": True, "prompts": None, "push_to_hub": "me/pool"}
        grow(home, merged, out := tmp_path / "out", **options)
    shard = stored.expert_file(out, NAMES[3])
    assert changed(merged, out) - SMALL_FILES == {shard.name}
    assert sum(path.startswith("/upload/") for path in hub.requests) == 1
    on_hub, local = hub.repositories["me/pool"].files, published.contents(out)
    assert on_hub.keys() == local.keys()
    assert {name for name in local if on_hub[name] != local[name]} == {
        "README.md",
        "checksums.json",
    }


def rot(path):
    """Flip a bit as a failing disk does, which leaves the file's times alone."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return path.name


def test_damage_to_a_file_that_an_edit_does_not_read_still_shows(merged, tmp_path, monkeypatch):
    name = rot(stored.expert_file(merged, NAMES[-1]))
    remove(merged, expert=NAMES[0], out=tmp_path / "linked")
    with pytest.raises(RepositoryError, match=name):
        inspect(tmp_path / "linked", verify=True)

    def across_disks(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", across_disks)
    with pytest.raises(RepositoryError, match=name):
        remove(merged, expert=NAMES[0], out=tmp_path / "copied")
    remove(merged, expert=NAMES[-1], out=tmp_path / "copied")
    assert inspect(tmp_path / "copied", verify=True).verified_files


def test_the_card_and_inspect_stay_short_and_can_show_all(home, capsys):
    def named_in(text):
        return {name for name in NAMES if f"{name} " in text}

    card = published.read_card(home / "merged")
    assert len(card.splitlines()) < 180 and "20 of the 66 experts" in card
    assert main(["inspect", str(home / "merged")]) == 0
    shown = capsys.readouterr().out
    assert len(shown.splitlines()) < 130 and "61 more are like the last" in shown
    assert main(["inspect", str(home / "merged"), "--all"]) == 0
    assert named_in(capsys.readouterr().out) == {*NAMES} != named_in(shown)
    (stack,) = plots.bytes_figure(inspect(home / "merged")).axes
    assert len(stack.patches) == 20


def test_the_card_names_only_the_commonest_places_where_prompts_strayed(merged):
    report = inspect(merged)
    report.router.confusion = {NAMES[0]: {name: at + 1 for at, name in enumerate(NAMES)}}
    write_card(merged, report)
    assert "| task65: 66, task64: 65, " in (card := published.read_card(merged))
    assert ", task58: 59 and 57 more |" in card


def test_a_route_and_errors_list_only_some_experts(home, tmp_path, capsys):
    assert main(["route", str(home / "merged"), prompts_of(NAMES[-1])[0]]) == 0
    table = capsys.readouterr().out.split("\n\n")[0].splitlines()
    assert (table[2].split()[0], len(table), table[-1]) == (NAMES[-1], 23, "and 47 more")
    with pytest.raises(OptionError, match="task19 and 46 more too"):
        refit(home / "merged", router="centre", out=tmp_path / "out")
    model = load(home / "merged")
    model.router = None
    with pytest.raises(RouteError, match="task19 and 47 more"):
        model.route(batch()["input_ids"])


def test_a_refit_needs_no_room_for_the_experts_that_it_links_to(merged, tmp_path, monkeypatch):
    def no_room(out, needed_bytes):
        raise OSError(needed_bytes)

    monkeypatch.setattr(preflight, "check_free_disk", no_room)
    router_bytes = sum(path.stat().st_size for path in merged.glob("router*.safetensors"))
    with pytest.raises(OSError, match=f"^{router_bytes}$"):
        refit(merged, describe={NAMES[0]: "sums"}, out=tmp_path / "out")


@pytest.mark.parametrize(("alpha", "dtype"), [(4, "bfloat16"), (3, "float32")])
def test_lossless_keeps_an_adapter_in_16_bits_unless_its_scale_would_round(
    home, tmp_path, no_self_check, alpha, dtype
):
    adapter = save_adapter(tmp_path / "narrow", lora_alpha=alpha)
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    save_file({key: tensor.bfloat16() for key, tensor in tensors.items()}, path)
    merge(base=home / "base", experts={"narrow": adapter}, recipe="lossless", out=tmp_path / "out")
    model = load(tmp_path / "out")
    assert {*model.config.expert("narrow").deltas} == {None, f"factors:2:{dtype}"}
    assert_is_the_adapter(model, "narrow", home, adapter)


def test_more_adapters_read_no_more_of_the_base(home, tmp_path, monkeypatch):
    reads, read = [], TensorFiles.read
    monkeypatch.setattr(TensorFiles, "read", lambda *given: reads.append(given[1]) or read(*given))
    totals = []
    for count in (17, 21):
        experts = {name: home / "adapters" / name for name in NAMES[:count]}
        merge(base=home / "base", experts=experts, out=tmp_path / str(count))
        totals.append(sum(key.startswith(("model.", "backbone.")) for key in reads))
        reads.clear()
    assert totals[0] == totals[1] > 0


def test_adapters_share_one_reading_of_a_tokenizer_and_one_check_of_a_design(
    home, tmp_path, monkeypatch
):
    experts = {name: str(save_adapter(tmp_path / name)) for name in NAMES[:10]}
    experts["scaled"] = str(save_adapter(tmp_path / "scaled", use_rslora=True))
    experts["templated"] = str(save_adapter(tmp_path / "templated"))
    tokenizer, loads, load_tokenizer = tiny.tokenizer(), [], input_loader.load_tokenizer
    for name, folder in experts.items():
        tokenizer.chat_template = tiny.CHATML + " " * (name == "templated")
        tokenizer.save_pretrained(folder)
    monkeypatch.setattr(
        input_loader, "load_tokenizer", lambda *a: loads.append(a) or load_tokenizer(*a)
    )
    pool = open_pool(read_metadata(str(home / "base"), experts))
    assert len(loads) == 3
    assert pool.experts["templated"].chat_template == tiny.CHATML + " "
    assert list(checked_origins(pool.experts)) == [*NAMES[:8], "scaled", "templated"]


def test_a_budget_that_cannot_serve_so_many_is_named_before_any_work(home, tmp_path, capsys):
    dora = save_adapter(tmp_path / "dora", use_dora=True)
    with pytest.raises(OptionError, match=r"66 experts are no plain LoRA .* --fidelity 99"):
        dry_run(base=home / "base", experts=dict.fromkeys(NAMES, dora))
    dry_run(base=home / "base", experts={n: home / "adapters" / n for n in NAMES}, budget=0.1)
    assert "the 66 adapters take about" in capsys.readouterr().err
