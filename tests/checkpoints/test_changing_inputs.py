"""No result mixes two versions of an input, or is kept for an input that has been replaced."""

import os
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from oracles import load
from saved_inputs import IDS, edit_json, pool_of, save_adapter

from mediator_hf import CheckpointError, add, evaluate, merge
from mediator_hf.evaluation.evaluator import Evaluator, evaluator
from mediator_hf.evaluation.result_cache import ResultCache
from mediator_hf.job.resume_cache import ResumeCache
from mediator_hf.merging.editing.add import Addition

QUERY = "model.layers.0.self_attn.q_proj.weight"
ROWS = [{"prompt": text, "response": text[:6]} for text in tiny.prompts("math", 2)]


@pytest.fixture
def pool(tiny_pool):
    return tiny_pool("llama")


@pytest.fixture
def tuned(pool, tmp_path):
    return Path(shutil.copytree(pool.experts["math"], tmp_path / "tuned"))


def overwrite(path, data):
    """Write other contents of the same size, and put the file's times back."""
    before = path.stat()
    assert len(data) == before.st_size
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def retrain(folder, pool):
    data = Path(pool.experts["qa"], "model.safetensors").read_bytes()
    overwrite(folder / "model.safetensors", data)


def once_after(monkeypatch, owner, method, action):
    """Call `action` when `method` has returned for the first time."""
    original = getattr(owner, method)

    def patched(*arguments, **keywords):
        monkeypatch.setattr(owner, method, original)
        result = original(*arguments, **keywords)
        action()
        return result

    monkeypatch.setattr(owner, method, patched)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin", "adapter"])
def test_a_read_fails_once_its_file_has_other_contents(pool, tuned, tmp_path, file):
    if file == "adapter":
        save_adapter(load(pool.base), tuned := tmp_path / "lora", trained_on=pool.base)
        file = "adapter_model.safetensors"
    elif file.endswith(".bin"):
        torch.save(load(tuned).state_dict(), tuned / file)
        (tuned / "model.safetensors").unlink()
    expert, data = pool_of(pool.base, sums=tuned).experts["sums"], (tuned / file).read_bytes()
    first = expert.read(QUERY)
    (tuned / file).write_bytes(data)
    assert expert.read(QUERY).equal(first)
    for spoilt in (data[:-9] + b"retrained", data[:100]):
        (tuned / file).write_bytes(spoilt)
        with pytest.raises(CheckpointError, match=f"sums: {file} changed"):
            expert.read(QUERY)


CHANGES = {
    "model.safetensors": retrain,
    "config.json": lambda folder, _: edit_json(folder / "config.json", rms_norm_eps=0.1),
    "tokenizer.json": lambda folder, _: (folder / "tokenizer.json").write_text("{"),
    "chat_template.jinja": lambda folder, _: (folder / "chat_template.jinja").unlink(),
}


@pytest.mark.parametrize("file", CHANGES)
def test_a_change_during_a_merge_is_named(pool, tuned, tmp_path, monkeypatch, file):
    once_after(monkeypatch, ResumeCache, "put", lambda: CHANGES[file](tuned, pool))
    with pytest.raises(CheckpointError, match=f"sums: {file} changed"):
        merge(base=pool.base, experts={"sums": tuned}, recipe="average", out=tmp_path / "out")
    assert [*tmp_path.iterdir()] == [tuned]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_resume_goes_by_contents(pool, tuned, tmp_path, monkeypatch, capsys, is_replaced):
    def interrupt():
        raise KeyboardInterrupt

    options = {"base": pool.base, "experts": {"sums": tuned}, "recipe": "average"}
    once_after(monkeypatch, ResumeCache, "put", interrupt)
    with pytest.raises(KeyboardInterrupt):
        merge(**options, out=tmp_path / "out")
    (tuned / "trainer_state.json").write_text("{}")
    if is_replaced:
        retrain(tuned, pool)
    else:
        (tuned / "model.safetensors").touch()
    merge(**options, out=tmp_path / "out")
    assert ("Starting afresh" if is_replaced else "Resuming") in capsys.readouterr().err
    torch.testing.assert_close(load(tmp_path / "out")(IDS).logits, load(tuned)(IDS).logits)


@pytest.mark.parametrize("changed", ["expert", "model"])
def test_a_change_during_add_is_named(tiny_merge, pool, tuned, tmp_path, monkeypatch, changed):
    model = Path(shutil.copytree(tiny_merge("auto"), tmp_path / "model"))

    def grow(addition):
        folder = tuned if changed == "expert" else model
        edit_json(folder / "generation_config.json", repetition_penalty=1.2)

    monkeypatch.setattr(Addition, "grow", grow)
    with pytest.raises(CheckpointError, match=r"(sums|model): generation_config\.json changed"):
        add(model, expert="sums", source=tuned, prompts=tiny.prompts("chat"), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_cached_scores_follow_an_adapters_parent(pool, tuned, tmp_path):
    save_adapter(load(tuned), tmp_path / "lora", trained_on=str(tuned))

    def loss():
        with evaluator(tasks={"sums": ROWS}, base=tuned) as prepared:
            cache = ResultCache(tmp_path / "work", str(tuned))
            entry = cache.measure(prepared, tmp_path / "lora", timed=False)
        return entry.evaluation.scores("loss")["sums"].value

    first = loss()
    retrain(tuned, pool)
    fresh = evaluate(tmp_path / "lora", tasks={"sums": ROWS}, base=tuned).scores("loss")["sums"]
    assert loss() == fresh.value != first


def test_cached_predictions_and_merges_follow_the_expert(pool, tuned, tmp_path):
    inputs = {"base": pool.base, "experts": {"sums": tuned}}

    def results():
        scored = evaluate(tuned, tasks={"sums": ROWS}, cache=tmp_path / "cache", **inputs)
        assert scored.scores("fidelity")["sums"].value == pytest.approx(100)
        return ResultCache(tmp_path / "work", pool.base).build(recipe="average", **inputs)

    first = results()
    retrain(tuned, pool)
    assert results() != first


def test_a_change_during_scoring_is_named(pool, tuned, monkeypatch):
    once_after(monkeypatch, Evaluator, "_score_task", lambda: retrain(tuned, pool))
    with pytest.raises(CheckpointError, match=r"model\.safetensors changed"):
        evaluate(tuned, tasks={"sums": ROWS})
