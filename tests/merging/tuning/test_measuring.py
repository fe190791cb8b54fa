"""What tuning measures on folded weights is what stock models with those weights give."""

from types import SimpleNamespace

import families
import pytest
import speaking
import tiny
import torch
from mixes import BY_LAYER, stock_mix
from oracles import close, load, slow, stock_experts, with_random_deltas
from torch.nn.functional import cross_entropy

from mediator_hf.job.resume_cache import ResumeCache
from mediator_hf.merging.tuning.folding import FoldingModel
from mediator_hf.merging.tuning.measuring import Measurer
from mediator_hf.merging.tuning.options import load_tune_options
from mediator_hf.merging.tuning.task import read_tasks
from mediator_hf.merging.tuning.writing import greedy_answers
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.storage.tensors import StoredWeights
from mediator_hf.runtime.routes import mix_route, resolve_route

TOKENIZER = tiny.tokenizer()
TEXTS = tiny.gibberish("qa", 20, seed=3)


def measurer(folder, scratch, **options):
    folding = FoldingModel(load(folder, **options), StoredWeights(MergedRepository(folder)))
    return Measurer(folding, ResumeCache(scratch, scratch), "")


def task_rows(given):
    options = load_tune_options(tasks={"math": given})
    return read_tasks(options, TOKENIZER, tiny.FAMILIES["llama"])[0].rows


def nats(model, prompt, response):
    ids = torch.tensor([prompt + response])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)
    return model(ids, labels=labels).loss.item() * len(response)


@pytest.mark.parametrize("encoding", ["whole", "int4", slow("grid")])
def test_the_loss_and_its_gradient_are_the_stock_models(
    tiny_merge, tiny_pool, tmp_path, monkeypatch, encoding
):
    # The larger tensors then have several blocks, of which the last is short.
    monkeypatch.setattr("mediator_hf.merging.tuning.folding.BLOCK_ENTRIES", 1500)
    folder, stock = tiny_merge("lossless"), stock_experts(tiny_pool("llama"))
    if encoding != "whole":
        folder, stock = with_random_deltas(folder, tmp_path / "random", encoding, stock["base"])
    rows = task_rows([{"prompt": text, "response": text[:5]} for text in TEXTS])[:3]
    measured, coefficients = measurer(folder, tmp_path), BY_LAYER["coefficients"]

    def loss(changes):
        model = stock_mix(stock, coefficients | changes)
        total = sum(nats(model, row.sample.prompt, [*row.sample.response, 0]) for row in rows)
        return total / sum(len(row.sample.response) + 1 for row in rows)

    # Another mix is folded in first, and must leave no trace.
    measured.loss({"lead": "qa", "coefficients": {"qa": 2.0}}, rows)
    assert measured.loss(BY_LAYER, rows) == pytest.approx(loss({}), rel=1e-4)
    gradient = measured.gradient(BY_LAYER, rows, ["math", "code"])
    for layer in (1, 3):
        step = [0.005 * (number == layer) for number in range(4)]
        ends = [loss({"code": [0.5 + sign * each for each in step]}) for sign in (1, -1)]
        assert float(gradient[layer, 1]) == pytest.approx((ends[0] - ends[1]) / 0.01, abs=0.01)
    assert all(weight.grad is None for weight in measured.model.parameters())


def test_bfloat16_weights_keep_changes_that_are_smaller_than_their_rounding(tiny_merge):
    model = load(tiny_merge("lossless")).bfloat16().requires_grad_(False)
    centre = {name: weight.clone() for name, weight in model.backbone.named_parameters()}
    name = "model.layers.0.mlp.up_proj.weight"
    folding = FoldingModel(model, SimpleNamespace(centre=centre.__getitem__))
    index = str(model.config.tensor_names.index(name))
    delta = model.experts.delta(model.config.expert_names.index("math"), index).dense(centre[name])
    share = float(2**-11 * centre[name].norm() / delta.norm())
    folding.follow(mix_route({"lead": "math", "coefficients": {"math": share}}, model.config))

    def kept(weight):
        return float(((weight - centre[name]) * delta).sum() / delta.square().sum()) / share

    assert kept((centre[name] + share * delta).bfloat16()) < 0.6
    assert kept(model.backbone.get_parameter(name)) == pytest.approx(1, abs=0.15)
    folding.unfold()
    assert torch.equal(model.backbone.get_parameter(name), centre[name])


@pytest.mark.parametrize("recipe", ["lossless", "auto"])
def test_experts_that_load_on_demand_give_the_same_gradient_unloaded(tiny_merge, tmp_path, recipe):
    rows = task_rows([{"prompt": text, "response": text[:5]} for text in TEXTS])[:3]
    (tmp_path / "paged").mkdir()
    whole = measurer(tiny_merge(recipe), tmp_path)
    paged = measurer(tiny_merge(recipe), tmp_path / "paged", expert_memory="1GB")
    close(*(each.gradient(BY_LAYER, rows, ["math", "code", "qa"]) for each in (paged, whole)))
    assert paged.loss(BY_LAYER, rows) == pytest.approx(whole.loss(BY_LAYER, rows))
    assert paged.model.experts.memory.loads == 0


def test_the_gradient_allows_for_a_centre_that_is_not_the_base(tiny_merge, tmp_path):
    measured = measurer(tiny_merge("auto"), tmp_path)
    assert any(measured.config.expert("base").deltas)
    rows = task_rows([{"prompt": text, "response": text[:5]} for text in TEXTS])[:3]
    mixes = [{"lead": "math", "coefficients": {"math": value}} for value in (0.5, 0.51, 0.49)]
    slope = (measured.loss(mixes[1], rows) - measured.loss(mixes[2], rows)) / 0.02
    close(measured.gradient(mixes[0], rows, ["math"]).sum(), torch.tensor(slope), 5e-3)


@pytest.mark.parametrize("family", [slow("gpt2"), slow("mixtral"), slow("qwen3_5_text"), "mamba"])
def test_other_families_learn_and_write_as_their_experts_do(family, tmp_path, no_self_check):
    pool = families.pool_of(families.tiny_model(family), tmp_path)
    families.merge_lossless(pool, tmp_path / "merged")
    measured, stock = measurer(tmp_path / "merged", tmp_path), load(pool.experts["math"])
    rows = task_rows([{"prompt": text, "response": text[:5]} for text in TEXTS])[:2]
    mix, base = {"lead": "math", "coefficients": {"math": 1.0}}, load(pool.base)
    for row in rows:
        ids = torch.tensor([row.sample.prompt + row.sample.response + [0]])
        logits = stock(ids).logits[0, len(row.sample.prompt) - 1 : -1]
        cross_entropy(logits, ids[0, -len(logits) :], reduction="sum").backward()
    pairs = zip(stock.parameters(), base.parameters(), strict=True)
    slope = sum((ours.grad * (ours - theirs)).sum() for ours, theirs in pairs)
    slope /= sum(len(row.sample.response) + 1 for row in rows)
    close(measured.gradient(mix, rows, ["math"]).sum(), slope, 1e-3)
    prompts, items = [row.sample.prompt for row in rows], [row.item for row in rows]
    route = measured.folding.follow(mix_route(mix, measured.config).repeated(2))
    options = {"max_new_tokens": 10, "eos_token_id": None, "do_sample": False}
    written = [stock.generate(torch.tensor([p]), **options)[0, len(p) :] for p in prompts]
    expected = TOKENIZER.batch_decode(written, skip_special_tokens=True)
    assert greedy_answers(measured.model, route, items, prompts, [], 10) == expected


def test_a_conversation_is_scored_in_the_form_of_the_lead_expert(tmp_path):
    chats = [speaking.chat("math", seed=seed) for seed in range(20)]
    rows = task_rows([{"messages": [*c, {"role": "assistant", "content": "12"}]} for c in chats])[
        :1
    ]
    measured, messages = measurer(speaking.merged(), tmp_path), rows[0].item.example.messages[:-1]
    for lead, reply in (("math", " 12"), ("code", "12")):
        route = mix_route({"lead": lead, "coefficients": {"chat": 1.0}}, measured.config)
        prompt = TOKENIZER.encode(speaking.expert_prompt(lead, messages))
        expected = nats(speaking.stock("chat"), prompt, [*TOKENIZER.encode(reply), 0])
        assert measured.fits(route, rows)[0].nats == pytest.approx(expected, rel=1e-4)


def test_the_likeliest_choice_is_the_stock_models(tiny_merge, tiny_pool, tmp_path):
    choices = [" 1", " (", " A"]
    rows = task_rows(
        [{"prompt": t, "response": choices[len(t) % 3], "choices": choices} for t in TEXTS]
    )
    measured, stock = (
        measurer(tiny_merge("lossless"), tmp_path),
        load(tiny_pool("llama").experts["qa"]),
    )
    expected = {
        row.key: min(choices, key=lambda c: nats(stock, row.sample.prompt, TOKENIZER.encode(c)))
        == row.item.response
        for row in rows
    }
    assert len(set(expected.values())) == 2
    assert measured.marks(resolve_route("qa", measured.config, 1), rows, set(), 1) == expected


def test_writing_does_not_copy_the_head_for_each_row(tiny_merge, tmp_path):
    measured = measurer(tiny_merge("lossless"), tmp_path)
    rows = task_rows([{"prompt": text, "response": "1", "answer": "1"} for text in TEXTS])
    with torch.profiler.profile(record_shapes=True) as seen:
        measured.marks(resolve_route("qa", measured.config, 1), rows, set(), 1)
    head = list(measured.model.get_output_embeddings().weight.T.shape)
    shapes = [shape for event in seen.events() for shape in event.input_shapes]
    assert head in shapes and [len(rows), *head] not in shapes


def test_answers_that_end_at_different_times_are_those_of_each_row_alone(lossless_model, tiny_pool):
    stock, names = stock_experts(tiny_pool("llama")), ["math", "code", "qa", "base"]
    rows = task_rows([{"prompt": text, "response": "a"} for text in TEXTS])[:4]
    prompts = [row.sample.prompt for row in rows]

    def written(ends):
        options = {"max_new_tokens": 20, "eos_token_id": ends, "do_sample": False}
        return [
            stock[name].generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
            for name, prompt in zip(names, prompts, strict=True)
        ]

    endless = written(None)
    ends = [endless[0][2], endless[2][11]]
    expected = [[token for token in tokens if token not in ends] for tokens in written(ends)]
    assert len({len(tokens) // 8 for tokens in expected}) > 1
    route, items = resolve_route(names, lossless_model.config, 4), [row.item for row in rows]
    found = greedy_answers(lossless_model, route, items, prompts, ends, 20)
    assert found == TOKENIZER.batch_decode(expected, skip_special_tokens=True)
