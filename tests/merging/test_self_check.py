"""A merge is refused when an expert does not come out as it went in."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import tiny
import torch
from oracles import QUICK, load
from peft import LoraConfig, get_peft_model

import mediator_hf
from mediator_hf import CheckpointError
from mediator_hf.checkpoints.adapters.lora_checkpoint import AdapterWeights
from mediator_hf.job.resume_cache import ResumeCache
from mediator_hf.merging import self_check
from mediator_hf.runtime import routed_modules


@pytest.fixture(scope="module")
def base(tiny_pool):
    return tiny_pool("llama").base


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    get_peft_model(load(base), config).save_pretrained(folder := tmp_path_factory.mktemp("lora"))
    return folder


def findings(report, kind="self_check"):
    return [note.text for note in report.find(kind)]


def merged(base, experts, tmp_path, **options):
    options = {"recipe": "lossless"} | options
    return mediator_hf.merge(base=base, experts=experts, out=tmp_path / "merged", **options)


def test_heavy_compression_is_no_finding(tiny_pool, adapter, tmp_path):
    pool = tiny_pool("llama")
    experts = {"math": pool.experts["math"], "lora": adapter}
    report = merged(
        pool.base, experts, tmp_path, recipe="auto", budget=0.2, dtype="bfloat16", **QUICK
    )
    assert findings(report) == findings(report, "unchecked") == []


def skip_adapters(monkeypatch):
    monkeypatch.setattr(AdapterWeights, "read", lambda self, name: self._parent.read(name))
    monkeypatch.setattr(AdapterWeights, "factors", lambda self, name: None)


def refused(pattern):
    return pytest.raises(CheckpointError, match=f"(?s){pattern}")


@pytest.fixture
def no_work(monkeypatch):
    """Fail the test if the merge finishes any piece of its work."""
    monkeypatch.setattr(ResumeCache, "put", lambda _, name, *__: pytest.fail(f"{name} was done"))


def test_a_wrongly_applied_adapter_is_refused_at_once(
    base, adapter, tmp_path, monkeypatch, no_work
):
    skip_adapters(monkeypatch)
    with refused("math differs.*% from the original and.*--accept-loss self_check$"):
        merged(base, {"math": adapter}, tmp_path)
    assert not any(tmp_path.iterdir())


def test_an_added_expert_is_checked_too(tiny_merge, base, adapter, tmp_path, monkeypatch):
    model = tiny_merge("auto")
    skip_adapters(monkeypatch)
    options = {"source": adapter, "base": base, "prompts": tiny.prompts("chat", 8)}
    with refused("^chat differs"):
        mediator_hf.add(model, expert="chat", out=tmp_path / "more", **options)
    assert not any(tmp_path.iterdir())


def test_a_delta_that_the_runtime_loses_is_written_only_with_a_warning(
    tiny_pool, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(routed_modules, "tied_names", lambda model: {})
    pool, out = tiny_pool("llama"), tmp_path / "merged"
    with refused("from the reloaded model"):
        merged(pool.base, {"qa": pool.experts["qa"]}, tmp_path)
    assert not out.exists()
    merged(pool.base, {"qa": pool.experts["qa"]}, tmp_path, accept_loss="self_check")
    assert "Resuming" in capsys.readouterr().err
    [warning] = json.loads((out / "report.json").read_text())["warnings"]
    assert "from the reloaded model" in warning
    assert "from the reloaded model" in (out / "README.md").read_text()
    assert "accept_loss:\n- self_check" in (out / "recipe.yaml").read_text()


@pytest.mark.parametrize(
    ("positions", "factor", "is_refused"),
    [([0, -1], -50, False), (slice(8), -50, True), ([0], torch.nan, True)],
)
def test_in_16_bits_a_few_positions_may_differ(
    base, adapter, tmp_path, monkeypatch, positions, factor, is_refused
):
    routed_logits = self_check.SelfCheck._routed_logits

    def spoiled(*arguments):
        logits = routed_logits(*arguments)
        logits[positions] *= factor
        return logits

    monkeypatch.setattr(self_check, "LARGEST_IN_FLOAT32", 0)
    monkeypatch.setattr(self_check.SelfCheck, "_routed_logits", spoiled)
    with refused("from the reloaded model") if is_refused else nullcontext():
        merged(base, {"qa": adapter}, tmp_path, dtype="bfloat16")


def test_a_token_that_only_the_expert_keeps_whole_is_refused(tiny_pool, tmp_path, no_work):
    pool, tokenizer = tiny_pool("llama"), tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["a"]})
    tuned = tiny.save(load(pool.experts["qa"]), tmp_path / "qa", tokenizer)
    with refused("The tokenizer of qa splits.*--accept-loss tokenizer$"):
        merged(pool.base, pool.experts | {"qa": tuned}, tmp_path)


def test_a_warning_quotes_nothing_of_the_prompts(tiny_pool, tmp_path):
    pool, tokenizer = tiny_pool("llama"), tiny.tokenizer()
    tokenizer.add_tokens(["<Quuxley>"])
    (model := load(pool.experts["qa"])).resize_token_embeddings(321, mean_resizing=False)
    experts = {"math": pool.experts["math"], "qa": tiny.save(model, tmp_path / "qa", tokenizer)}
    prompts = {
        name: [{"prompt": f"{text} <Quuxley>", "response": "7"} for text in tiny.prompts(name, 8)]
        for name in experts
    }
    report = merged(pool.base, experts, tmp_path, prompts=prompts, accept_loss="tokenizer", **QUICK)
    assert findings(report, "tokenizer") == [
        "math does not read text as it does alone. Some of its own prompts get other tokens in "
        "the merge."
    ]


def test_a_template_that_the_merge_cannot_write_is_refused(tiny_pool, tmp_path, no_work):
    pool, experts = tiny_pool("llama"), {}
    # The first has no marks by which a conversation could be read back and put in another form.
    templates = {"math": "{% for m in messages %}{{ m.content }}{% endfor %}", "qa": tiny.CHATML}
    for name, template in templates.items():
        (tokenizer := tiny.tokenizer()).chat_template = template
        experts[name] = tiny.save(load(pool.experts[name]), tmp_path / name, tokenizer)
    with refused(r"^qa does not.*it gets <\|im_start\|>.*--accept-loss chat_template$"):
        merged(pool.base, experts, tmp_path, chat_template_from="math")


def test_what_could_not_be_compared_is_said(base, adapter, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1))
    before, after = findings(merged(base, {"math": adapter}, tmp_path), "unchecked")
    assert "free memory" in before and "free memory" in after


def test_tools_that_only_the_experts_template_writes_need_that_template(tiny_pool, tmp_path):
    pool, tokenizer = tiny_pool("llama"), tiny.tokenizer()
    tokenizer.chat_template = "{% if tools %}{{ tools | tojson }}{% endif %}" + tiny.CHATML
    tuned = tiny.save(load(pool.experts["qa"]), tmp_path / "qa", tokenizer)
    experts = {"math": pool.experts["math"], "qa": tuned}
    with refused("^qa does not get every conversation.*--chat-template-from qa"):
        merged(pool.base, experts, tmp_path)
    assert not merged(pool.base, experts, tmp_path, chat_template_from="qa").warnings


def test_templates_may_differ_in_their_default_system_prompt(tiny_pool, tmp_path):
    pool, experts = tiny_pool("llama"), {}
    opening = (
        "{% set given = messages[0].role == 'system' %}<|im_start|>system\n"
        "{{ messages[0].content if given else 'I am NAME.' }}{{ tools | tojson if tools }}"
        "<|im_end|>\n{% set messages = messages[1:] if given else messages %}"
    )
    for name in ("math", "qa"):
        (tokenizer := tiny.tokenizer()).chat_template = opening.replace("NAME", name) + tiny.CHATML
        experts[name] = tiny.save(load(pool.experts[name]), tmp_path / name, tokenizer)
    assert not merged(pool.base, experts, tmp_path).warnings


def test_a_template_that_leaves_out_the_system_prompt_is_no_loss(tiny_pool, tmp_path):
    pool, tokenizer = tiny_pool("llama"), tiny.tokenizer()
    tokenizer.chat_template = tiny.CHATML.replace(
        "messages", "messages if message.role != 'system'"
    )
    terse = tiny.save(load(pool.experts["qa"]), tmp_path / "qa", tokenizer)
    assert not merged(pool.base, {"math": pool.experts["math"], "qa": terse}, tmp_path).warnings


def test_an_adapter_with_a_padded_embedding_is_compared(base, tmp_path):
    (model := load(base)).resize_token_embeddings(384, mean_resizing=False)
    config = LoraConfig(target_modules=["v_proj"], modules_to_save=["embed_tokens", "lm_head"])
    get_peft_model(model, config).save_pretrained(tmp_path / "wide")
    report = merged(base, {"wide": tmp_path / "wide"}, tmp_path)
    assert findings(report) == findings(report, "unchecked") == []


def test_a_merge_that_cannot_be_reloaded_is_refused(base, adapter, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(f"no {tmp_path}/file here")

    monkeypatch.setattr(self_check.SelfCheck, "_routed_logits", fail)
    with refused(r"^The merge could not be reloaded and checked: no \.\.\. here\."):
        merged(base, {"math": adapter}, tmp_path)
    assert not (tmp_path / "merged").exists()
