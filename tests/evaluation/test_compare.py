"""`mediator evaluate` and `mediator compare` print scores, and redo only what has changed."""

import json

import pytest
import tiny
from routers import save_encoder

from mediator_hf.cli import main
from mediator_hf.evaluation import result_cache


@pytest.fixture
def pool(tiny_pool, tmp_path):
    whole = tiny_pool("llama")
    experts = {name: whole.experts[name] for name in ("math", "code")}
    pool = tiny.TinyPool(whole.base, experts, {name: whole.prompts[name] for name in experts})
    for name in pool.experts:
        for seed, split in enumerate(("train", "test")):
            rows = [{"prompt": p, "response": p[::-1]} for p in tiny.prompts(name, 20, seed)]
            (tmp_path / f"{name}.{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return pool


@pytest.fixture
def scoring(pool, tmp_path):
    flags = ["--base", pool.base, "--limit", "3"]
    for name, expert in pool.experts.items():
        flags += ["--expert", f"{name}={expert}", "--task", f"{name}={tmp_path}/{name}.test.jsonl"]
    return flags


@pytest.fixture
def compare(pool, scoring, tmp_path):
    prompts = [f"--prompts={name}={tmp_path}/{name}.train.jsonl" for name in pool.experts]
    return ["compare", "--work", str(tmp_path / "work"), *scoring, *prompts]


def test_evaluate_prints_a_table_and_writes_json(pool, scoring, tmp_path, capsys):
    path = tmp_path / "scores.json"
    assert main(["evaluate", pool.experts["math"], *scoring, "--json", str(path)]) == 0
    tasks = json.loads(path.read_text())["tasks"]
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert "100.0 [100.0, 100.0]" in lines["math"]
    loss = tasks["code"]["scores"]["loss"]["interval"]
    assert "{value:.3f} [{low:.3f}, {high:.3f}]".format(**loss) in lines["code"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--json", "{}/math.test.jsonl"], "not a task"),
        (["--json", "{}/missing/scores.json"], "existing folder"),
        (["--task", "qa={}/qa.jsonl"], "qa.jsonl"),
        (["--route", "math"], "only a Mediator model"),
        (["--metrics", "los"], "Did you mean 'loss'"),
    ],
)
def test_evaluate_names_what_is_wrong(pool, scoring, tmp_path, capsys, flags, message):
    assert main(["evaluate", pool.base, *scoring, *(flag.format(tmp_path) for flag in flags)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("no_self_check")
def test_compare_resumes_and_redoes_only_what_changed(compare, tmp_path, monkeypatch, capsys):
    built, loaded, merge, load = [], [], result_cache.merge, result_cache.load_model

    def counted_merge(**options):
        built.append(options["recipe"])
        if built == ["lossless", "ties"]:
            raise KeyboardInterrupt
        merge(**options)

    monkeypatch.setattr("mediator_hf.evaluation.generation.TIMED_TOKENS", 2)
    monkeypatch.setattr(result_cache, "merge", counted_merge)
    monkeypatch.setattr(
        result_cache, "load_model", lambda *args: loaded.append(args) or load(*args)
    )
    argv = [*compare, "--recipes", "lossless,ties", "--top-k", "1", "--calibration-tokens", "64"]
    assert main(argv) == 130
    assert main(argv) == 0
    assert (built, len(loaded)) == (["lossless", "ties", "ties"], 5)
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert lines["ties"].split()[1] == "1.00x" and lines["ties"].endswith("*")
    models = json.loads((tmp_path / "work/comparison.json").read_text())["models"]
    assert list(models) == ["base", "math", "code", "lossless", "ties"]
    assert models["lossless"]["evaluation"]["tasks"]["code"]["routes"] == {"code": 3}
    assert models["lossless"]["size"] > 3 and models["lossless"]["tokens_per_second"] > 0

    assert main([*argv, "--density", "0.5", "--by-task"]) == 0
    assert (built[3:], len(loaded)) == (["ties"], 6)
    assert "code fidelity" in capsys.readouterr().out
    assert main([*argv, "--limit", "2"]) == 0
    assert (built[4:], len(loaded)) == ([], 11)


def test_a_changed_encoder_is_merged_again(pool, tmp_path, monkeypatch):
    monkeypatch.setattr(result_cache, "merge", lambda out, **_: None)
    cache = result_cache.ResultCache(tmp_path / "work", pool.base)
    encoder = save_encoder(tmp_path / "encoder")
    options = {"experts": pool.experts, "prompts": pool.prompts, "router": encoder}
    first = cache.build(**options)
    assert cache.build(**options) == first
    save_encoder(encoder, num_hidden_layers=1)
    assert cache.build(**options) != first


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--recipes", "average,tie"], "Did you mean 'ties'"),
        (["--recipes", "average", "--budget", "0.1"], "no chosen recipe reads it"),
        (["--recipe", "ties"], "--recipes"),
        (["--other", "math=elsewhere"], "would be named 'math'"),
        (["--task", "qa=missing.jsonl"], "missing.jsonl"),
    ],
)
def test_compare_refuses_bad_input_before_any_work(compare, tmp_path, capsys, flags, message):
    assert main([*compare, *flags]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "work").exists()
