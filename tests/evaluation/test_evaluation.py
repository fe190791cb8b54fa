import json
import math
from dataclasses import replace

import published
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, MambaConfig

import mediator_hf
from mediator_hf import CheckpointError, DataError, OptionError, RouteError
from mediator_hf.evaluation import programs, references
from mediator_hf.evaluation.answers import end_of_answer, matches, program
from mediator_hf.evaluation.evaluator import evaluate
from mediator_hf.evaluation.likelihood import predictions
from mediator_hf.evaluation.models import LoadedModel
from mediator_hf.evaluation.results import Evaluation
from mediator_hf.evaluation.scores import Score, difference, mean, wilson
from mediator_hf.evaluation.tasks import Item, read_task
from mediator_hf.prompts import Example, PromptSource

TOKENIZER = tiny.tokenizer()


def rows_of(name, count=5, responses=None):
    pairs = zip(
        tiny.prompts(name, count, 1), tiny.prompts(responses or name, count, 2), strict=True
    )
    return [{"prompt": prompt, "response": " " + response} for prompt, response in pairs]


def by_hand(model, prompt, response, **options):
    """Log-probabilities from the prompt's last position on, and the response's ids."""
    opening, tokens = TOKENIZER.encode(prompt), TOKENIZER.encode(response)
    with torch.no_grad():
        logits = model(torch.tensor([opening + tokens]), **options).logits
    return logits[0, len(opening) - 1 :].log_softmax(-1), tokens


def total(model, prompt, response):
    predicted, tokens = by_hand(model, prompt, response)
    return sum(float(predicted[at, token]) for at, token in enumerate(tokens))


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    return tiny.make_pool(tmp_path_factory.mktemp("pool"), names=("math", "code"))


@pytest.fixture(scope="module")
def merged(pool, tmp_path_factory):
    out = tmp_path_factory.mktemp("merged") / "lossless"
    mediator_hf.merge(out=out, recipe="lossless", top_k=1, calibration_tokens=64, **vars(pool))
    return out


def test_loss_and_fidelity_follow_their_definitions(pool):
    base, expert, other = map(
        AutoModelForCausalLM.from_pretrained, [pool.base, *pool.experts.values()]
    )
    rows = rows_of("math")

    def divergence(model):
        pairs = [[by_hand(own, **row)[0] for own in (expert, model)] for row in rows]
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


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        (" 9 * 2 = $18.\nThe answer is 18.", "18", True),
        (" The answer is 17. Or is it 18", "18", False),
        (" 3 boxes cost $1,200.00", "Some reasoning.\n#### 1200", True),
        (" so 20-18", "-18", False),
        (" #### -18", "-18", True),
        (" 180", "18", False),
        (" The answer is 12.", "1/2", False),
        (" The answer is 1/2.", "1", False),
        (" The answer is 0.5", "1/2", True),
        (" I do not know", "18", False),
        (" The Beatles.\nThey came from Liverpool.", "beatles", True),
        (" Paris, Texas", "Paris", False),
        (" ", "A", False),
    ],
)
def test_final_answers(text, answer, right):
    assert matches(text, answer) is right


def test_an_answer_ends_where_the_model_starts_something_else():
    text = " 4\nQuestion: 3+3\nAnswer: 6"
    assert text[: end_of_answer(Item(Example("Question: 2+2\nAnswer:")), text)] == " 4"
    body = "    return x\n\n# note\ndef other():\n    broken("
    item = Item(Example("def f(x):\n"), tests="assert f(1) == 1", completes_prompt=True)
    assert programs.passes(program(item, body[: end_of_answer(item, body)]))
    whole = replace(item, completes_prompt=False)
    assert programs.passes(program(whole, " def f(x):\n    return x"))
    assert programs.passes(program(whole, "Here:\n```python\nf = abs\n```\nDone."))
    assert not programs.passes(program(whole, "f = str"))


@pytest.mark.parametrize(
    "code", ["raise SystemExit(0)", "import os; os._exit(0)", "bytes(2 << 30)", "input()", "(:"]
)
def test_programs_that_do_not_reach_their_end_fail(code):
    assert not programs.passes(code)


def test_an_endless_program_is_stopped():
    assert not programs.passes("import time\nwhile True: time.sleep(1)", seconds=0.2)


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


def test_intervals():
    assert (wilson(0, 10).low, wilson(0, 10).high) == pytest.approx((0, 27.75), abs=0.01)
    assert (wilson(81, 263).low, wilson(81, 263).high) == pytest.approx((25.53, 36.62), abs=0.01)
    values = torch.randn(400, generator=torch.Generator().manual_seed(0))
    first, second = (
        Score(rows={str(row): (value + shift, 1) for row, value in enumerate(values.tolist())})
        for shift in (0.01, 0)
    )
    interval = mean([first])
    assert interval.high - interval.low == pytest.approx(3.92 * float(values.std()) / 20, rel=0.1)
    # The two intervals overlap almost wholly, yet every row favours the first.
    paired = difference([first], [second])
    assert (paired.low, paired.high) == pytest.approx((0.01, 0.01)) and paired.excludes_zero
    with pytest.raises(DataError, match="same rows"):
        difference([first], [Score(rows={"0": (1, 1)})])


def test_intervals_of_few_rows_cover_the_truth():
    samples = torch.randn(400, 5, generator=torch.Generator().manual_seed(0)).tolist()
    scores = [Score(rows={str(at): (x, 1) for at, x in enumerate(own)}) for own in samples]
    # A plain percentile bootstrap misses about 16% of the time.
    assert 0.02 < sum(mean([score]).excludes_zero for score in scores) / 400 < 0.09


def test_a_few_more_right_answers_are_no_win():
    def right(count):
        return [Score(rows={str(at): (100 * (at < count), 1) for at in range(12)}, is_share=True)]

    assert mean(right(4)).high == pytest.approx(wilson(4, 12).high)
    assert difference(right(0), right(0)).high == pytest.approx(19.8, abs=0.1)
    assert difference(right(4), right(0)).value == pytest.approx(100 / 3)
    assert not difference(right(4), right(0)).excludes_zero
    assert difference(right(8), right(0)).excludes_zero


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


def test_a_model_without_a_router_asks_for_the_flag():
    with pytest.raises(RouteError, match="--route"):
        evaluate(published.merged(routed=False), tasks={"math": rows_of("math")})


def test_a_model_with_missing_tensors_is_refused(tmp_path):
    model = tiny.base_model()
    state = {key: value for key, value in model.state_dict().items() if "up_proj" not in key}
    with pytest.raises(CheckpointError, match="lacks 3 tensors"):
        evaluate(tiny.save(model, tmp_path, state_dict=state), tasks={"math": rows_of("math")})


def test_one_row_is_no_evidence_of_a_difference():
    first, second = (Score(rows={"only": (value, 1.0)}) for value in (1.0, 2.0))
    assert difference([first], [second]).value == -1
    assert not difference([first], [second]).excludes_zero
    assert Score.model_validate_json(first.model_dump_json()) == first


def test_a_task_skips_empty_rows_as_a_prompts_file_does():
    rows = rows_of("math")
    clean, gappy = (PromptSource(rows=own) for own in (rows, [None, *rows]))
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
