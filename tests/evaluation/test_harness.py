"""Under lm-evaluation-harness, a merge scores as the expert of each context does."""

import json
import runpy
import sys

import pytest
import tiny
import yaml
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from mediator_hf.evaluation.harness import MediatorLM

# The long choice is from the other expert's domain, and would turn a router that saw it.
ROWS = [
    {"prompt": prompt, "choices": [" 12", " " + 6 * other], "label": 0}
    for prompt, other in zip(tiny.prompts("math", 4, 1), tiny.prompts("code", 4, 1), strict=True)
]


@pytest.fixture
def models(tiny_merge, tiny_pool):
    return str(tiny_merge("lossless", top_k=1)), tiny_pool("llama").experts["math"]


def requests(kind, arguments):
    return [Instance(kind, {}, args, index) for index, args in enumerate(arguments)]


def test_the_adapter_scores_as_the_contexts_expert_does_and_the_stock_one_does_not(models):
    merged, expert = models
    ours, stock = MediatorLM(merged, device="cpu"), HFLM(merged, device="cpu")
    oracle = HFLM(expert, device="cpu")
    pairs = requests("loglikelihood", [(r["prompt"], c) for r in ROWS for c in r["choices"]])
    expected, greedy = zip(*oracle.loglikelihood(pairs), strict=True)
    assert ours.loglikelihood(pairs) == [
        (pytest.approx(total, abs=1e-2), flag) for total, flag in zip(expected, greedy, strict=True)
    ]
    assert [total for total, _ in stock.loglikelihood(pairs)] != pytest.approx(expected, abs=1e-2)
    settings = {"until": ["\n"], "max_gen_toks": 6}
    prompts = requests("generate_until", [(row["prompt"], settings) for row in ROWS])
    assert ours.generate_until(prompts) == oracle.generate_until(prompts)


def test_long_texts_are_windowed_as_by_the_stock_adapter(models):
    ours, stock = (kind(models[1], device="cpu", max_length=16) for kind in (MediatorLM, HFLM))
    texts = requests("loglikelihood_rolling", [(row["choices"][1],) for row in ROWS[:2]])
    assert ours.loglikelihood_rolling(texts) == pytest.approx(stock.loglikelihood_rolling(texts))
    pair = requests("loglikelihood", [(ROWS[0]["prompt"] * 2, " 12")])
    assert ours.loglikelihood(pair)[0] == pytest.approx(stock.loglikelihood(pair)[0], abs=1e-4)


def test_the_harness_command_runs_a_local_task(models, tmp_path, monkeypatch):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    task = {
        "task": "local_choice",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(tmp_path / "rows.jsonl")},
            "cache_dir": str(tmp_path / "cache"),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "task.yaml").write_text(yaml.safe_dump(task))
    # datasets would otherwise report the use of its json loader over the network.
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    argv = ["harness", "--model", "mediator", "--model_args", f"pretrained={models[0]}"]
    argv += ["--tasks", str(tmp_path / "task.yaml"), "--output_path", str(tmp_path / "out")]
    monkeypatch.setattr(sys, "argv", [*argv, "--device", "cpu"])
    # Indexing the harness's own thousands of tasks takes many seconds.
    from lm_eval import tasks

    manager = tasks.TaskManager
    monkeypatch.setattr(
        tasks, "TaskManager", lambda *args, **kw: manager(*args, **kw, include_defaults=False)
    )
    runpy.run_module("lm_eval", run_name="__main__")
    (saved,) = (tmp_path / "out").rglob("results*.json")
    # The short choice is always the likelier.
    assert json.loads(saved.read_text())["results"]["local_choice"]["acc,none"] == 1


def test_choices_that_stand_in_the_context_are_scored_by_one_expert(models):
    merged, expert = models
    pairs = [(row["prompt"] + choice, " 7") for row in ROWS for choice in row["choices"]]
    ours, oracle = MediatorLM(merged, device="cpu"), HFLM(expert, device="cpu")
    apart = requests("loglikelihood", pairs)
    expected = pytest.approx([total for total, _ in oracle.loglikelihood(apart)], abs=1e-2)
    assert [total for total, _ in ours.loglikelihood(apart)] != expected
    together = [
        Instance("loglikelihood", {}, pair, 0, ("blanks", at // 2, 1))
        for at, pair in enumerate(pairs)
    ]
    assert [total for total, _ in ours.loglikelihood(together)] == expected
