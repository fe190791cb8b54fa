import functools
import itertools
import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, MixtralForCausalLM

import mediator_hf.baselines.registration
from mediator_hf import CheckpointError, OptionError
from mediator_hf.baselines import pcb
from mediator_hf.baselines.btx import imbalance
from mediator_hf.baselines.ties import ties
from mediator_hf.baselines.training import best_step, entropy, prompt_entropy, response_loss
from mediator_hf.evaluation.likelihood import predictions
from mediator_hf.prompts import Sample
from mediator_hf.recipe_table import READ_BY

BASELINES = ("average", "ties", "pcb", "adamerging", "twin", "lora", "btx", "wemoe")
TOKENIZER = tiny.tokenizer()
IDS = torch.tensor([TOKENIZER.encode("12+34 56*7 (x) nation")])
load = AutoModelForCausalLM.from_pretrained


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    @functools.cache
    def made(family="llama", dtype=torch.float32):
        pool = tiny.make_pool(tmp_path_factory.mktemp(family), family, dtype=dtype)
        pool.prompts = {
            name: [{"prompt": prompt, "response": " " + prompt} for prompt in prompts[:10]]
            for name, prompts in pool.prompts.items()
        }
        return pool

    return made


@pytest.fixture(scope="module")
def merged(pool, tmp_path_factory):
    @functools.cache
    def made(recipe, family="llama", dtype=torch.float32, **options):
        out = tmp_path_factory.mktemp(recipe) / "out"
        quick = {"steps": 2, "calibration_tokens": 100}
        options = {key: quick[key] for key in quick if recipe in READ_BY[key]} | options
        mediator_hf.merge(out=out, recipe=recipe, **vars(pool(family, dtype)), **options)
        return out

    return made


def weights(folder):
    return dict(load(folder).named_parameters())


def base_and_vectors(pool):
    base, experts = weights(pool.base), list(map(weights, pool.experts.values()))
    return base, {name: torch.stack([own[name] - base[name] for own in experts]) for name in base}


def stock_model(pool, tensors):
    model = load(pool.base)
    for name, parameter in model.named_parameters():
        parameter.copy_(tensors[name])
    return model


def training_rows(pool):
    return [
        Sample(TOKENIZER.encode(row["prompt"]), [*TOKENIZER.encode(row["response"]), 0])
        for row in itertools.chain(*pool.prompts.values())
    ]


def mean_entropy(model, samples):
    logits = [model(torch.tensor([sample.prompt])).logits[0] for sample in samples]
    return float(torch.distributions.Categorical(logits=torch.cat(logits)).entropy().mean())


def mean_loss(model, samples):
    total = 0.0
    for sample in samples:
        ids, labels = sample.prompt + sample.response, [-100] * len(sample.prompt) + sample.response
        loss = model(torch.tensor([ids]), labels=torch.tensor([labels])).loss
        total += float(loss) * len(sample.response)
    return total / sum(len(sample.response) for sample in samples)


@pytest.mark.parametrize("recipe", BASELINES)
@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.float32), ("gpt2", torch.bfloat16)])
def test_a_batch_generates_as_its_rows_do_alone(merged, recipe, family, dtype):
    folder = merged(recipe, family, dtype)
    assert load(folder).dtype == dtype
    model, info = load(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values())
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")

    def written(prompts, **options):
        inputs = tokenizer(prompts, return_tensors="pt", padding=True)
        return model.generate(**inputs, max_new_tokens=4, min_new_tokens=4, **options)[:, -4:]

    prompts = ["12+34 56*78 90-1", "(;)"]
    for options in ({}, {"num_beams": 2}):
        solo = torch.cat([written([prompt], **options) for prompt in prompts])
        assert written(prompts, **options).equal(solo)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_average_is_the_mean_under_the_stock_names_on_disk(pool, merged, family):
    experts = [load_file(f"{own}/model.safetensors") for own in pool(family).experts.values()]
    expected = {name: sum(own[name] for own in experts) / 3 for name in experts[0]}
    torch.testing.assert_close(load_file(merged("average", family) / "model.safetensors"), expected)


def test_ties_by_hand():
    vectors = torch.tensor([[4.0, -3, 1, 0.5], [2, 1, -5, 0.1], [-1, 0.5, 0.2, 0.1]])
    # Kept: [4, -3, 0, 0], [2, 0, -5, 0] and [-1, 0.5, 0, 0].
    assert ties(vectors, 0.5).tolist() == [3, -3, -5, 0]


@pytest.mark.parametrize("options", [{}, {"density": 0.5, "scale": 0.7}])
def test_ties_equals_mergekits(pool, merged, tmp_path, options):
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    each = {"density": options.get("density", 0.2), "weight": 1.0}
    configuration = MergeConfiguration(
        merge_method="ties",
        base_model=pool().base,
        models=[{"model": expert, "parameters": each} for expert in pool().experts.values()],
        parameters={"lambda": options.get("scale", 1.0)},
    )
    run_merge(configuration, str(tmp_path), MergeOptions(quiet=True, write_model_card=False))
    torch.testing.assert_close(weights(merged("ties", **options)), weights(tmp_path))


def pcb_by_hand(pool, scale):
    base, vectors = base_and_vectors(pool)
    tau = torch.cat([own.flatten(1) for own in vectors.values()], 1).double()
    count, size = tau.shape

    def scaled(x):
        return (x - x.amin(1, True)) / (x.amax(1, True) - x.amin(1, True))

    def at(x, share):
        return x.sort().values[:, int(share * size), None]

    a = tau.abs().clamp(at(tau.abs(), 0.0001), at(tau.abs(), 0.9999))
    b = (count * scaled(a) ** 2).exp() * (tau * tau.sum(0)).tanh()
    s = scaled(b.maximum(at(b, 0.9)))
    change = (s * scale * tau.sign() * a).sum(0) / s.sum(0).clamp(min=1e-12)
    return torch.cat([own.flatten() for own in base.values()]) + change.float()


def share_that_differs(folder, expected):
    actual = torch.cat([own.flatten() for own in weights(folder).values()])
    return float(((actual - expected).abs() > 1e-3).float().mean())


def test_pcb_follows_its_formula_over_the_whole_model(pool, merged, monkeypatch):
    # An entry exactly at the cut may fall on either side.
    assert share_that_differs(merged("pcb", scale=1.2), pcb_by_hand(pool(), 1.2)) < 1e-4
    monkeypatch.setattr(pcb, "SAMPLED_ENTRIES", 100_000)
    assert share_that_differs(merged("pcb", scale=1.3), pcb_by_hand(pool(), 1.3)) < 0.03


def test_pcb_uses_the_scale_that_its_search_reports(merged):
    assert pcb.best_scale(lambda scale: abs(scale - 1.45)) == 1.4
    assert pcb.best_scale(lambda scale: -scale) == 2.2
    report = mediator_hf.Report.model_validate_json((merged("pcb") / "report.json").read_text())
    scale = float(report.notes[-1].split()[-1].rstrip("."))
    torch.testing.assert_close(weights(merged("pcb")), weights(merged("pcb", scale=scale)))


def test_packed_losses_equal_those_of_separate_rows(pool):
    model, samples = load(pool().base), training_rows(pool())[::4]
    job = SimpleNamespace(device=torch.device("cpu"))
    assert float(response_loss(model, samples, job)) == pytest.approx(mean_loss(model, samples))
    assert float(prompt_entropy(model, samples, job)) == pytest.approx(mean_entropy(model, samples))


def test_adamerging_starts_at_task_arithmetic_and_adam_moves_each_weight(pool, merged):
    base, vectors = base_and_vectors(pool())
    start = {name: base[name] + 0.3 * vectors[name].sum(0) for name in base}
    torch.testing.assert_close(weights(merged("adamerging", steps=0)), start)
    for name, tensor in weights(merged("adamerging", steps=1)).items():
        moved = (tensor - start[name]).flatten()[:, None]
        changes = torch.linalg.lstsq(vectors[name].flatten(1).T, moved).solution
        # Adam's first step is the learning rate, whatever the size of the gradient.
        assert changes.abs().flatten().tolist() == pytest.approx([0.01] * 3, abs=1e-3)


@pytest.mark.parametrize(
    ("recipe", "objective"),
    [("adamerging", mean_entropy), ("wemoe", mean_entropy), ("btx", mean_loss)],
)
def test_training_lowers_the_objective(pool, merged, recipe, objective):
    before, after = (
        objective(load(merged(recipe, steps=steps, calibration_tokens=1000)), training_rows(pool()))
        for steps in (0, 20)
    )
    assert after < before - 0.0005


@pytest.mark.parametrize(("lowest_at", "kept", "last"), [(0, 0, 5), (11, 10, 15), (99, 50, 50)])
def test_training_goes_back_to_the_step_with_the_lowest_loss(lowest_at, kept, last):
    position, taken = torch.zeros(()), []

    def steps():
        for step in range(1, 51):
            taken.append(position.add_(1).item())
            yield step

    assert best_step(steps(), [position], lambda: abs(position.item() - lowest_at)) == kept
    assert (position.item(), taken[-1]) == (kept, last)


@pytest.mark.parametrize("recipe", ["adamerging", "wemoe"])
def test_by_default_training_stops_before_it_does_harm(pool, tmp_path, monkeypatch, recipe):
    # Lower entropy happens to help these tiny models, so the objective is reversed.
    for module in ("training", "wemoe"):
        monkeypatch.setattr(f"mediator_hf.baselines.{module}.entropy", lambda x: -entropy(x))

    def loss(steps):
        out = tmp_path / str(steps)
        mediator_hf.merge(out=out, recipe=recipe, steps=steps, **vars(pool()))
        return mean_loss(load(out), training_rows(pool()))

    walk = itertools.pairwise(map(loss, range(0, 50, 5)))
    assert loss(None) == next(own for own, following in walk if following > own)


@pytest.mark.parametrize(("recipe", "scale", "rank"), [("twin", 0.3, None), ("lora", 0, 32)])
def test_low_rank_baselines_equal_a_hand_merged_model(pool, merged, recipe, scale, rank):
    def truncated(matrix):
        if matrix.ndim == 1:
            return matrix
        u, s, v = torch.linalg.svd(matrix, full_matrices=False)
        kept = rank or min(matrix.shape) // 10
        return u[:, :kept] * s[:kept] @ v[:kept]

    model = load(merged(recipe))
    assert model.config.expert_names == ["math", "code", "qa"]
    route, (base, vectors) = model.route(IDS), base_and_vectors(pool())
    if recipe == "twin":
        torch.testing.assert_close(route.weights, route.probabilities)
    expected = {}
    for name, own in vectors.items():
        shared = scale * own.sum(0)
        parts = torch.stack([truncated(vector - shared) for vector in own])
        expected[name] = base[name] + shared + torch.tensordot(route.weights[0], parts, 1)
    by_hand = stock_model(pool(), expected)(IDS).logits
    torch.testing.assert_close(model(IDS, route=route).logits, by_hand, atol=5e-3, rtol=0)
    # In bare text, only the last position has the route of the whole.
    torch.testing.assert_close(model(IDS).logits[:, -1], by_hand[:, -1], atol=5e-3, rtol=0)


@pytest.mark.parametrize("top_k", [1, 2])
def test_btx_equals_a_stock_mixtral_with_the_same_gates(pool, merged, top_k):
    model, experts = load(merged("btx", top_k=top_k)), list(map(weights, pool().experts.values()))
    config = tiny.base_model("mixtral", num_local_experts=3, num_experts_per_tok=top_k).config
    config.update({"tie_word_embeddings": True, "rms_norm_eps": 1e-6})
    config.rope_parameters = model.config.text_config.rope_parameters
    mixtral = MixtralForCausalLM(config).eval()

    def stacked(name, *parts):
        mlp = name.partition("experts")[0]
        return torch.stack([torch.cat([own[f"{mlp}{p}.weight"] for p in parts]) for own in experts])

    for name, parameter in mixtral.named_parameters():
        if name.endswith("gate_up_proj"):
            parameter.copy_(stacked(name, "gate_proj", "up_proj"))
        elif name.endswith("down_proj"):
            parameter.copy_(stacked(name, "down_proj"))
        elif name.endswith("gate.weight"):
            parameter.copy_(model.backbone.get_parameter(name))
        else:
            parameter.copy_(sum(own[name] for own in experts) / 3)
    torch.testing.assert_close(model(IDS).logits, mixtral(IDS).logits, atol=1e-4, rtol=0)


def test_the_load_balancing_term_by_hand():
    logits = torch.tensor([[math.log(3), 0.0], [0.0, math.log(3)]])
    assert float(imbalance(logits, 1)) == pytest.approx(1)
    assert float(imbalance(logits[:1], 1)) == pytest.approx(2 * 0.75)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_wemoe_holds_the_weights_that_the_prompt_gave(pool, merged, family):
    model, (base, vectors) = load(merged("wemoe", family)), base_and_vectors(pool(family))
    prompt, response = IDS[0, :6].tolist(), IDS[0, 6:].tolist()
    expected = stock_model(pool(family), {n: base[n] + 0.3 * vectors[n].sum(0) for n in base})

    def set_weights(name, mlp, inputs):
        if inputs[0].shape[1] == 1:
            return
        mean = model.backbone.get_submodule(name).gate(inputs[0][0, :6]).mean(0)
        assert 1e-3 < (mean - 0.3).abs().max() < 0.1
        for own, parameter in mlp.named_parameters(name):
            parameter.copy_(base[own] + torch.tensordot(mean, vectors[own], 1))

    for name in model.config.mlps:
        expected.get_submodule(name).register_forward_pre_hook(functools.partial(set_weights, name))
    logits, close = expected(IDS).logits[0], {"atol": 1e-4, "rtol": 0}
    labels = torch.tensor([[-100] * 6 + response])
    torch.testing.assert_close(model(IDS, labels=labels).logits[0], logits, **close)
    (scored,) = predictions(model, prompt, [response])
    torch.testing.assert_close(scored, logits[5:].log_softmax(-1), **close)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (own.generate(IDS[:, :6], **options).logits for own in (model, expected))
    torch.testing.assert_close(ours, theirs, **close)


def test_gated_repositories_run_without_this_package(merged, tmp_path):
    script = f"""
import os, sys
sys.modules["mediator_hf"] = None
os.environ["HF_MODULES_CACHE"] = {str(tmp_path)!r}
import torch, transformers
for folder in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    print(model.generate(torch.tensor({IDS.tolist()}), max_new_tokens=4).tolist())
"""
    folders = [merged("btx"), merged("wemoe")]
    run = subprocess.run([sys.executable, "-c", script, *folders], capture_output=True, text=True)
    expected = [str(load(folder).generate(IDS, max_new_tokens=4).tolist()) for folder in folders]
    assert run.stdout.splitlines() == expected, run.stderr


@pytest.mark.parametrize("recipe", ["pcb", "adamerging", "btx", "wemoe"])
def test_those_that_learn_ask_for_prompts_but_need_no_responses(pool, tmp_path, recipe):
    options = {"recipe": recipe, "base": pool().base, "experts": pool().experts}
    options |= {"out": tmp_path / "out", "calibration_tokens": 40}
    with pytest.raises(OptionError, match="--prompts"):
        mediator_hf.merge(**options)
    prompts = {name: tiny.prompts(name, 4) for name in pool().experts}
    mediator_hf.merge(prompts=prompts, steps=None if recipe == "pcb" else 1, **options)
    assert load(tmp_path / "out")(IDS).logits.isfinite().all()


@pytest.mark.parametrize("recipe", ["btx", "wemoe"])
def test_gates_refuse_a_model_that_is_already_a_mixture(merged, recipe):
    with pytest.raises(CheckpointError, match="mixtral"):
        merged(recipe, "mixtral")
