"""What the verbs say about prompts and budgets before they start work."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from transformers import AutoTokenizer

from mediator_hf import DataError, add, dry_run, merge, refit, score_routes
from mediator_hf.cli import main

ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != loop.index is odd %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
)
TEXTS = [f"{number}+1=" for number in range(60)]


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def strict_copy(folder, out):
    """Its template refuses some conversations, and its tokenizer outgrows its embedding."""
    shutil.copytree(folder, out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    tokenizer.add_tokens(["<fill>"], special_tokens=True)
    tokenizer.chat_template = ALTERNATING + tiny.CHATML
    tokenizer.save_pretrained(out)
    return str(out)


@pytest.fixture(scope="module")
def models(tiny_pool, tmp_path_factory):
    pool, home = tiny_pool("llama"), tmp_path_factory.mktemp("strict")
    experts = {"math": strict_copy(pool.experts["math"], home / "math")}
    return {"base": strict_copy(pool.base, home / "base"), "experts": experts}


@pytest.fixture(scope="module")
def merged(models, tmp_path_factory):
    out = tmp_path_factory.mktemp("strict") / "merged"
    options = {"budget": 0.5, "calibration_tokens": 64, "router": "centre"}
    merge(**models, **options, prompts={"math": TEXTS[:8]}, out=out)
    return out


@pytest.fixture
def no_weights(monkeypatch):
    """A merge that gets as far as the weights stops there."""

    def stop(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("mediator_hf.checkpoints.sources.Source.fetch_weights", stop)


FAULTS = {
    r"refuses .*p.jsonl, line 41: roles must alternate": [{"role": "user", "content": "a"}] * 2,
    r"'<fill>' \(id 320\) in .*p.jsonl, line 41 has no embedding row": {"prompt": "a <fill>"},
    r"'<fill>' .*line 41": {"prompt": "a", "response": "<fill>"},
}


@pytest.mark.parametrize("cause", FAULTS)
def test_one_bad_row_is_named_before_any_weights(cause, models, tmp_path, no_weights):
    prompts = {"math": written(tmp_path / "p.jsonl", [*TEXTS[:40], FAULTS[cause], *TEXTS[40:]])}
    for verb in (dry_run, merge):
        with pytest.raises(DataError, match=f"prompts for math: .*{cause}"):
            verb(**models, prompts=prompts, recipe="lossless", out=tmp_path / "out")


@pytest.mark.parametrize("cause", list(FAULTS)[:2], ids=["template", "token"])
def test_the_other_verbs_name_it_too(cause, models, merged, tmp_path):
    path, out = written(tmp_path / "p.jsonl", [*TEXTS[:40], FAULTS[cause]]), tmp_path / "out"
    for name in ("math", "base"):
        with pytest.raises(DataError, match=cause):
            refit(merged, prompts={name: path}, out=out)
    with pytest.raises(DataError, match=cause):
        add(merged, expert="new", source=models["experts"]["math"], prompts=path, out=out)
    with pytest.raises(DataError, match=r"line 41: .*(must alternate|'<fill>')"):
        score_routes(merged, path)
    assert not out.exists()


def test_a_described_expert_with_a_rowless_token_is_refused(models, merged, tmp_path):
    expert = Path(shutil.copytree(models["experts"]["math"], tmp_path / "math"))
    (expert / "chat_template.jinja").write_text("<fill>" + tiny.CHATML)
    with pytest.raises(DataError, match=r"'<fill>' .* the chat template of math"):
        dry_run(base=models["base"], experts={"math": expert}, describe={"math": "sums"})
    with pytest.raises(DataError, match=r"'<fill>' .* the description of math"):
        refit(merged, describe={"math": "sums with <fill>"}, out=tmp_path / "out")


def test_a_token_is_accepted_if_an_expert_has_its_row(models, tmp_path):
    expert = Path(shutil.copytree(models["experts"]["math"], tmp_path / "math"))
    config = json.loads((expert / "config.json").read_text())
    (expert / "config.json").write_text(json.dumps(config | {"vocab_size": 321}))
    options = {"experts": {"math": expert}, "prompts": {"math": ["<fill>", *TEXTS]}}
    assert dry_run(base=models["base"], recipe="lossless", **options).output_bytes


@pytest.mark.parametrize("last", ["--dry-run", "--overwrite"], ids=["dry run", "merge"])
def test_each_source_says_how_it_was_read(last, models, tmp_path, no_weights, capsys):
    rows = [{"id": 1, "Question": text, "context": "c", "answer": "a"} for text in TEXTS[:5]]
    path = written(tmp_path / "p.jsonl", [rows[0], {"id": 2, "question": ""}, *rows])
    flags = ["--base", models["base"], "--expert", f"math={models['experts']['math']}", last]
    main(["merge", *flags, "--prompts", f"math={path}", "--out", str(tmp_path / "out")])
    assert capsys.readouterr().err.splitlines()[0] == (
        f"Prompts for math, from {path}: 7 rows read, 1 skipped for having no prompt (the first is "
        "line 2); columns used: question, context, answer; 5 distinct prompts kept."
    )


def test_a_budget_that_looks_like_a_percentage_is_warned_of(models, tmp_path, no_weights, capsys):
    recipe, out = tmp_path / "recipe.yaml", str(tmp_path / "out")
    recipe.write_text(json.dumps(models | {"budget": 15}))
    for flags, count in (([], 1), (["--budget", "15.0"], 1), (["--budget", "1"], 0)):
        assert main(["merge", str(recipe), *flags, "--out", out]) == 130
        assert capsys.readouterr().err.count("Warning: A budget of") == count
    with pytest.raises(KeyboardInterrupt):
        merge(**models, budget=15, out=out)
    assert "means 15 models" in capsys.readouterr().err
    assert "For 15%, give 0.15." in str(dry_run(recipe))
