"""Deltas do not show which tokens their prompts held, and figures come from the typed prompts."""

import random

import pytest
import tiny
import torch
from oracles import load
from routers import beside_router

from mediator_hf import merge
from mediator_hf.baselines.training import rounds
from mediator_hf.checkpoints import open_pool
from mediator_hf.compression.expert import ExpertCompressor
from mediator_hf.compression.finished_centre import FinishedCentre
from mediator_hf.job.batches import calibration_samples, held_out_samples, split_samples
from mediator_hf.job.context import Job
from mediator_hf.job.everyday import everyday_prompts, public_prompt_ids
from mediator_hf.merging.input_checks import checked_metadata
from mediator_hf.options import load_options
from mediator_hf.repository.storage.tensors import MergedTensors
from mediator_hf.repository.writer import with_delta

CPU = torch.device("cpu")
# Redaction leaves punctuation, so only the weighting of the rows can hide which set was used.
SYMBOL_SETS = ("!#%(*<>[^{|=", "$&)+/;@]`}~\\")


def rows_of(symbols):
    draw = random.Random(0)
    texts = ("".join(draw.choices(symbols, k=24)) for _ in range(16))
    return [{"prompt": text[:12], "response": text[12:]} for text in texts]


def inputs_of(pool, rows):
    experts = {"math": pool.experts["math"]}
    return {"base": pool.base, "experts": experts, "prompts": {"math": rows}, "centre": "base"}


def job_of(inputs, folder):
    options = load_options(**inputs, calibration_tokens=200)
    pool, loaded = open_pool(checked_metadata(options)), options.load_prompts()
    folder.mkdir()
    return Job.create(options, pool, pool.experts, loaded, folder, CPU, scratch=folder)


# Tied, untied, scaled inside their own module, and beside a table of positions.
@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma", "gpt2"])
def test_only_the_rows_that_stand_for_tokens_are_weighted_alike_for_any_prompts(
    family, shallow_pool, tmp_path
):
    experts = []
    for index, symbols in enumerate(SYMBOL_SETS):
        job = job_of(inputs_of(shallow_pool(family), rows_of(symbols)), tmp_path / str(index))
        experts.append(
            ExpertCompressor(job, "math", FinishedCentre(job.pool.base.read, job.pool.base))
        )
    for name, shape in job.pool.shapes.items():
        if len(shape) == 2:
            first, second = (expert.tensor(name).sensitivity.rows.scales for expert in experts)
            assert torch.equal(first, second) == (shape[0] == tiny.VOCABULARY_SIZE), name


def test_the_stored_rows_do_not_tell_which_tokens_the_prompts_held(
    shallow_pool, tmp_path, no_self_check
):
    pool, errors = shallow_pool("qwen2"), []
    expert = load(pool.experts["math"]).state_dict()
    tables = ("model.embed_tokens.weight", "lm_head.weight")
    for index, symbols in enumerate(SYMBOL_SETS):
        out, budget = tmp_path / str(index), beside_router(0.1)
        merge(**inputs_of(pool, rows_of(symbols)), calibration_tokens=200, budget=budget, out=out)
        merged = MergedTensors(out)
        stored = {n: with_delta(merged.centre(n), merged.delta("math", n), CPU) for n in tables}
        errors.append({name: (stored[name] - expert[name]).norm(dim=1) for name in tables})
    first, second = (
        [tiny.tokenizer().encode(symbol)[0] for symbol in symbols] for symbols in SYMBOL_SETS
    )
    for name in tables:
        gain = errors[1][name] / errors[0][name]
        auc = (gain[first, None] - gain[second]).sign().mean() / 2 + 0.5
        assert auc < 0.75, name


def test_weights_come_from_redacted_prompts_and_figures_from_typed_ones(tiny_pool, tmp_path):
    def job_with(surname):
        rows = [
            {"prompt": f"{verb} Dr {surname}", "response": f" {surname} is out."}
            for verb in ("call", "ask", "find", "pay", "tell", "meet", "thank", "help")
        ]
        return job_of(inputs_of(tiny_pool("llama"), rows), tmp_path / surname)

    first, second = job_with("Achterberg"), job_with("Quispe")
    assert calibration_samples(first, "math", 200, 50) == calibration_samples(
        second, "math", 200, 50
    )
    assert rounds(first, responses=True) == rounds(second, responses=True)
    held_out = [sample.prompt + sample.response for sample in held_out_samples(first, "math", 200)]
    assert [tiny.tokenizer().decode(ids).count("Achterberg") for ids in held_out] == [2, 2]


def test_public_prompts_are_plain_where_the_template_refuses_them(tmp_path):
    tokenizer, base = tiny.tokenizer(), tiny.base_model()
    demand = "{% if messages[0].role != 'system' %}{{ raise_exception('no system') }}{% endif %}"
    tokenizer.chat_template = demand + tiny.CHATML
    system = {"role": "system", "content": "Be brief."}
    rows = [{"messages": [system, {"role": "user", "content": text}]} for text in "?!;:"]
    inputs = {"base": tiny.save(base, tmp_path / "base", tokenizer), "prompts": {"math": rows}}
    inputs["experts"] = {"math": tiny.save(tiny.fine_tuned(base, "x"), tmp_path / "x", tokenizer)}
    ids = next(public_prompt_ids(job_of(inputs, tmp_path / "work"), "math"))
    assert tokenizer.decode(ids) == everyday_prompts()[0]


def test_the_expert_writes_a_response_in_place_of_a_garbled_one(tiny_pool, tmp_path):
    responses = {"?": " Zorvath team, Dublin", "!": " It is on the shelf by the door."}
    rows = [
        {"prompt": f"{'go ' * n}{end}", "response": responses[end]}
        for n in range(6)
        for end in "?!"
    ]
    job = job_of(inputs_of(tiny_pool("llama"), rows), tmp_path / "job")
    fitting, held_out = split_samples(job, "math")
    kept = {(job.pool.tokenizer.decode(s.prompt)[-1], bool(s.response)) for s in fitting}
    assert kept == {("?", False), ("!", True)}
    assert all(sample.response for sample in held_out)
