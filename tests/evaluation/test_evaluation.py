"""evaluate() gives the scores that their definitions give when worked out by hand."""

import json
import math

import hub_stand_in
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, MambaConfig

from mediator_hf import CheckpointError, DataError, OptionError, RouteError
from mediator_hf.evaluation import references
from mediator_hf.evaluation.evaluator import evaluate
from mediator_hf.evaluation.models import LoadedModel
from mediator_hf.evaluation.results import Evaluation
from mediator_hf.prompts import PromptSource
from mediator_hf.scoring import programs
from mediator_hf.scoring.likelihood import predictions
from mediator_hf.scoring.tasks import read_task

TOKENIZER = tiny.tokenizer()


def rows_of(name, count=5, responses=None):
    pairs = zip(
        tiny.prompts(name, count, 1), tiny.prompts(responses or name, count, 2), strict=True
    )
    return [{"prompt": prompt, "response": " " + response} for prompt, response in pairs]


def by_hand(model, prompt, response, **options):
    """Return log-probabilities from the prompt's last position on, and the response's ids."""
    opening, tokens = TOKENIZER.encode(prompt), TOKENIZER.encode(response)
    with torch.no_grad():
        logits = model(torch.tensor([opening + tokens]), **options).logits
    return logits[0, len(opening) - 1 :].log_softmax(-1), tokens


def total(model, prompt, response):
    predicted, tokens = by_hand(model, prompt, response)
    return sum(float(predicted[at, token]) for at, token in enumerate(tokens))


@pytest.fixture
def pool(tiny_pool):
    return tiny_pool("llama")


@pytest.fixture
def merged(tiny_merge):
    return tiny_merge("lossless", top_k=1)


def test_loss_and_fidelity_follow_their_definitions(pool):
    base, expert, other = map(
        AutoModelForCausalLM.from_pretrained,
        [pool.base, pool.experts["math"], pool.experts["code"]],
    )
    rows = rows_of("math")

    def divergence(model):
        pairs = [[by_hand(each, **row)[0] for each in (expert, model)] for row in rows]
        return sum(float((p.exp() * (p - q)).sum()) for p, q in pairs)

    scores = (
        evaluate(
            pool.experts["code"],
            tasks={"math": rows},
            experts={"math": pool.experts["math"]},
            base=pool.base,
        )
        .tasks["math"]
        .scores
    )
    tokens = sum(len(TOKENIZER.encode(row["response"])) for row in rows)
    assert scores["loss"].value == pytest.approx(-sum(total(other, **r) for r in rows) / tokens)
    expected = 100 * (1 - divergence(other) / divergence(base))
    assert scores["fidelity"].value == pytest.approx(expected, abs=0.1)


def test_references_are_computed_once_until_an_expert_changes(pool, tmp_path, monkeypatch):
    expert = tiny.save(tiny.fine_tuned(tiny.base_model(), "math"), tmp_path / "expert")
    options = {"tasks": {"math": rows_of("math")}, "experts": {"math": expert}, "base": pool.base}
    options["cache"] = tmp_path / "cache"
    assert evaluate(expert, **options).scores("fidelity")["math"].value == pytest.approx(100)
    with monkeypatch.context() as patch:
        patch.delattr(references, "predictions")
        assert abs(evaluate(pool.base, **options).scores("fidelity")["math"].value) < 0.01
    tiny.save(tiny.fine_tuned(tiny.base_model(), "other"), expert)
    assert evaluate(expert, **options).scores("fidelity")["math"].value == pytest.approx(100)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma", "mamba"])
def test_choices_that_share_a_prompt_get_the_predictions_of_separate_runs(family):
    if family == "mamba":
        config = MambaConfig(vocab_size=320, hidden_size=16, num_hidden_layers=1)
        model = AutoModelForCausalLM.from_config(config).eval()
    else:
        model = tiny.base_model(family, **({"sliding_window": 4} if family == "gemma" else {}))
    prompt, choices = "12+34 56*78", [" a", " sister nation", "(x)"]
    shared = predictions(model, TOKENIZER.encode(prompt), list(map(TOKENIZER.encode, choices)))
    for predicted, choice in zip(shared, choices, strict=True):
        torch.testing.assert_close(predicted, by_hand(model, prompt, choice)[0], atol=1e-3, rtol=0)


def test_accuracy_counts_the_likeliest_choice():
    model, rows = tiny.base_model(), []
    for index, prompt in enumerate(tiny.prompts("qa", 4)):
        choices = [" 12", " ()", " ABC", " %&"]
        ranked = sorted(choices, key=lambda choice: -total(model, prompt, choice))
        rows.append({"prompt": prompt, "choices": choices, "response": ranked[index == 0]})
    assert (
        evaluate(LoadedModel(model, TOKENIZER), tasks={"qa": rows}).scores("accuracy")["qa"].value
        == 75
    )


def test_a_mediator_model_routes_on_the_prompt_alone(pool, merged):
    # Long responses from the other expert's domain would turn a router that saw them.
    rows = [row | {"response": row["response"] * 6} for row in rows_of("math", responses="code")]
    rows = [row | {"choices": [row["response"], " 1"]} for row in rows]
    options = {
        "tasks": {"math": rows},
        "experts": {"math": pool.experts["math"]},
        "base": pool.base,
    }
    routed = evaluate(merged, **options)
    assert routed.tasks["math"].routes == {"math": 5}
    assert routed.scores("fidelity")["math"].value == pytest.approx(100, abs=0.01)
    assert Evaluation.model_validate_json(routed.model_dump_json()) == routed
    forced = evaluate(merged, route="base", **options)
    assert forced.tasks["math"].routes == {"base": 5}
    assert forced.scores("fidelity")["math"].value == pytest.approx(0, abs=0.01)


def test_a_merge_on_the_hub_is_fetched_with_its_experts(merged, tmp_path):
    tasks = {"math": rows_of("math", 1)}
    with hub_stand_in.running(tmp_path) as hub:
        hub.add("lab/merged", merged)
        assert evaluate("lab/merged", tasks=tasks) == evaluate(merged, tasks=tasks)


def test_conversations_use_the_experts_template_even_where_the_model_has_none(pool):
    bare = tiny.tokenizer()
    bare.chat_template = None
    rows = [
        {"messages": [{"role": "user", "content": p}, {"role": "assistant", "content": "AB"}]}
        for p in tiny.prompts("chat", 3)
    ]
    expert = LoadedModel(AutoModelForCausalLM.from_pretrained(pool.experts["math"]), bare)
    result = evaluate(
        expert, tasks={"chat": rows}, experts={"chat": pool.experts["math"]}, base=pool.base
    )
    assert result.scores("fidelity")["chat"].value == pytest.approx(100)


def test_an_adapter_scores_as_peft_runs_it(pool, tmp_path):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(pool.base), config).eval()
    adapted.save_pretrained(tmp_path)
    (row,) = rows_of("math", 1)
    loss = evaluate(tmp_path, tasks={"math": [row]}).scores("loss")["math"].value
    assert loss * len(TOKENIZER.encode(row["response"])) == pytest.approx(-total(adapted, **row))


def test_exact_match_in_batches_is_that_of_solo_greedy_runs():
    model, rows = tiny.base_model(), []
    for prompt in tiny.prompts("qa", 4):
        ids = torch.tensor([TOKENIZER.encode(prompt)])
        written = model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
        rows.append(
            {"prompt": prompt, "answer": TOKENIZER.decode(written, skip_special_tokens=True)}
        )
    rows[0]["answer"] = "something else"
    model.generation_config.do_sample = True
    result = evaluate(
        LoadedModel(model, TOKENIZER), tasks={"qa": rows}, max_new_tokens=8, batch_size=3
    )
    assert result.scores("exact_match")["qa"].value == 75


def test_rows_longer_than_the_context_are_cut():
    rows = [{"prompt": "1+2 " * 200, "response": "3*4 " * 200, "answer": "7"}]
    loaded = LoadedModel(tiny.base_model("gpt2"), TOKENIZER)
    scores = evaluate(loaded, tasks={"math": rows}, max_new_tokens=2).tasks["math"].scores
    assert math.isfinite(scores["loss"].value) and "exact_match" in scores


def test_code_runs_only_when_allowed_and_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(
        "mediator_hf.evaluation.evaluator.write_answers",
        lambda loaded, items, *args, **options: [" f = abs"] * len(items),
    )
    rows = [{"prompt": "f", "response": "x", "tests": [f"assert f(-1) == {n}"]} for n in (1, 2)]
    loaded = LoadedModel(tiny.base_model(), TOKENIZER)
    assert not evaluate(loaded, tasks={"code": rows}).scores("pass@1")
    assert programs.WARNING not in caplog.text
    assert (
        evaluate(loaded, tasks={"code": rows}, run_code=True).scores("pass@1")["code"].value == 50
    )
    assert programs.WARNING in caplog.text


def test_subsets_depend_on_the_seed_and_not_on_the_files_order(tmp_path):
    rows, path = rows_of("math", 30), tmp_path / "task.jsonl"
    path.write_text("\n".join(map(json.dumps, reversed(rows))))

    def subset(source, limit, seed):
        return list(read_task(PromptSource.model_validate(source), limit, seed).values())

    assert subset(rows, 5, 0) == subset(path, 10, 0)[:5] != subset(rows, 5, 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tasks": {"t": ["just a prompt"]}}, DataError, "item 1: nothing to score"),
        (
            {"tasks": {"t": [{"prompt": "p", "answer": 0, "choices": ["a"]}]}},
            DataError,
            "right one",
        ),
        ({"tasks": {"t": []}}, DataError, "no rows"),
        ({"metrics": ["accuracy"]}, DataError, "none of the chosen metrics"),
        ({"metrics": ["loss", "accuracy"]}, DataError, "columns needed for accuracy"),
        ({"metrics": ["pass@1"]}, OptionError, "--run-code"),
        ({"metrics": ["fidelity"]}, OptionError, "--expert"),
        ({"experts": {"maths": "x"}}, OptionError, "Did you mean 'math'"),
        ({"limit": 0}, OptionError, "limit"),
        ({"device": "abacus"}, OptionError, "abacus"),
        ({"route": "poetry"}, RouteError, "poetry"),
    ],
)
def test_bad_input_names_its_cause(merged, options, error, message):
    with pytest.raises(error, match=message):
        evaluate(merged, **{"tasks": {"math": rows_of("math")}} | options)


def test_a_model_without_a_router_asks_for_the_flag(tiny_merge):
    with pytest.raises(RouteError, match="--route"):
        evaluate(tiny_merge("lossless", prompts=None), tasks={"math": rows_of("math")})


def test_a_model_with_missing_tensors_is_refused(tmp_path):
    model = tiny.base_model()
    state = {key: value for key, value in model.state_dict().items() if "up_proj" not in key}
    with pytest.raises(CheckpointError, match="lacks 3 tensors"):
        evaluate(tiny.save(model, tmp_path, state_dict=state), tasks={"math": rows_of("math")})


def test_a_task_skips_empty_rows_as_a_prompts_file_does():
    rows = rows_of("math")
    clean, gappy = (PromptSource(rows=given) for given in (rows, [None, *rows]))
    assert read_task(gappy, None, 0) == read_task(clean, None, 0)


def test_inputs_that_only_a_merge_reads_are_scored(pool, tmp_path):
    from saved_inputs import rewrite, save_adapter

    chat = AutoModelForCausalLM.from_pretrained(pool.experts["math"])
    adapted = save_adapter(chat, tmp_path / "lora")
    rewrite(tiny.save(chat, tmp_path / "compiled"), lambda key: f"_orig_mod.{key}")
    (row,) = rows_of("math", 1)
    options = {"tasks": {"math": [row]}, "base": pool.base, "experts": {"math": tmp_path / "lora"}}
    options["adapter_base"] = {"math": pool.experts["math"]}
    for name, original in {"lora": adapted, "compiled": chat}.items():
        loss = evaluate(tmp_path / name, **options).scores("loss")["math"].value
        assert loss * len(TOKENIZER.encode(row["response"])) == pytest.approx(
            -total(original, **row)
        )
