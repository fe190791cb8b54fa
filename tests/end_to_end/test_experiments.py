"""The script of the paper's experiments runs every part on tiny models, and resumes."""

import importlib
import json
import sysconfig
from functools import partial

import pytest
import tiny
import torch
from paths import ROOT

from mediator_hf.evaluation import result_cache
from mediator_hf.evaluation.tables import Comparison

EXTRAS = {
    "math": {"answer": "7"},
    "gsmplus": {"answer": "7"},
    "code": {"tests": ["assert f(1)"], "setup": ""},
    "humaneval": {"test": "def check(f): assert f(1)", "entry_point": "f"},
}


def write_data(folder):
    folder.mkdir()
    for task in ("math", "code", "qa", "chat", "winogrande", "mmlu", "humaneval", "gsmplus"):
        for seed, split in enumerate(("train", "test")):
            rows = []
            for prompt in tiny.prompts(task, 8, seed):
                response = " " + prompt[::-1]
                turns = {"user": prompt, "assistant": response}
                choices = {"choices": [response, " no"]}
                row = {"prompt": prompt, "response": response} | EXTRAS.get(task, choices)
                messages = [{"role": role, "content": text} for role, text in turns.items()]
                rows.append({"messages": messages} if task == "chat" else row)
            (folder / f"{task}.{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.slow
def test_every_experiment_runs_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    experiments = importlib.import_module("experiments")
    # The router's head need not converge here, and it is most of the time.
    monkeypatch.setattr("mediator_hf.routing.mlp.MOST_ROUNDS", 1)
    monkeypatch.setattr("mediator_hf.evaluation.generation.TIMED_TOKENS", 2)
    # The main table has every model, so fewer will do in these.
    for part in ("unseen", "mixed", "speed"):
        pool = experiments.MIXED if part == "mixed" else experiments.LIGHT
        rows = partial(experiments.named, names=("base", "auto"), pool=pool)
        monkeypatch.setattr(experiments.PARTS[part], "rows", rows)
    names = ("math", "code", "qa", "chat", "all", "math-bare")
    pool = tiny.make_pool(tmp_path / "experts", names=names, dtype=torch.bfloat16)
    write_data(tmp_path / "data")
    folders = [tmp_path / "data", tmp_path / "experts", tmp_path / "work"]
    argv = [*map(str, folders), sysconfig.get_path("scripts"), "--size", "check", "--run-code"]
    argv += ["--base", pool.base, "--chat", pool.experts["chat"], "--budget", "0.5"]

    status, printed = experiments.main(argv), capsys.readouterr()
    assert status == 0, printed.err[-3000:]
    assert printed.out.count("## ") == len(experiments.PARTS)
    stored = (tmp_path / "work/results/check-main.json").read_bytes()
    models = Comparison.model_validate_json(stored).models
    assert list(models) == list(experiments.MAIN_ROWS)
    fidelity = {name: entry.evaluation.scores("fidelity") for name, entry in models.items()}
    assert fidelity["math"]["math"].value == pytest.approx(100)
    assert fidelity["base"]["math"].value == pytest.approx(0, abs=0.01)
    ours, theirs = (fidelity[name]["code"].value for name in ("ties", "mergekit-ties"))
    assert ours == pytest.approx(theirs, abs=3)

    monkeypatch.delattr(result_cache, "merge")
    monkeypatch.delattr(result_cache, "load_model")
    assert experiments.main([*argv, "--parts", "layers"]) == 0
    assert capsys.readouterr().out in printed.out
