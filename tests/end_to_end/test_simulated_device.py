"""Merges and merged models give the CPU's results on a device that is as strict as a real one."""

import itertools
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock, patch

import pytest
import simulated_device
import tiny
import torch
from interpreter import INTERPRETED, mend_interpreter
from oracles import (
    GREEDY,
    MIXED,
    batch,
    close,
    load,
    packed_row,
    random_delta,
    slow,
    with_random_deltas,
)
from packed_merges import PACKED, relative_error
from routers import beside_router
from saved_inputs import save_adapter
from simulated_device import NAME, DeviceTensor, Refused, calls, counts
from torch.nn.attention import SDPBackend, sdpa_kernel

import mediator_hf.baselines.registration
from mediator_hf import add, devices, dry_run, inspect, merge, refit, tune
from mediator_hf.baselines import training
from mediator_hf.checkpoints import meta_model
from mediator_hf.checkpoints.model import streaming
from mediator_hf.compression.calibration import moments, sensitivity
from mediator_hf.job import batches, context, distributed, work
from mediator_hf.kernels import gpu
from mediator_hf.recipe_table import READ_BY, RECIPES
from mediator_hf.runtime import deltas, products, route_passes, routed_layers
from mediator_hf.runtime.routes import Route, resolve_route
from mediator_hf.serving.engines.engine import Generation
from mediator_hf.serving.engines.transformers.sampler import Sampler, next_tokens

pytest_plugins = ["merge_fixtures"]
ENCODINGS = [*PACKED, "whole"]
FAMILIES = ("llama", "gpt2", "mixtral")


def in_worker(check, arguments, like):
    simulated_device.install()
    DeviceTensor.is_cuda = like == "cuda"
    # These take any subclass of Tensor for a quantiser's.
    routed_layers.type = route_passes.type = simulated_device.real_type
    # The CPU gets the device's float32 and attention, since a last digit can change a plan.
    with (
        patch.multiple(gpu, triton_kernels=lambda: None, failed=False),
        patch.object(torch.cpu, "get_capabilities", dict, create=True),
        patch.object(streaming, "meta_model", lambda config, **_: meta_model(config)),
        sdpa_kernel(SDPBackend.MATH),
        tempfile.TemporaryDirectory() as folder,
        torch.no_grad(),
    ):
        check(Path(folder), *arguments)


@pytest.fixture(scope="module")
def simulate():
    """simulate(check, *arguments) calls check(folder, *arguments) where the device exists."""
    # A fork saves importing torch again, but is safe only with one thread and no real accelerator.
    can_fork = sys.platform == "linux" and not torch.accelerator.is_available()
    start = multiprocessing.get_context("fork" if can_fork else "spawn")
    with ProcessPoolExecutor(1, start, torch.set_num_threads, (1,)) as worker:
        yield lambda check, *arguments, like="mps": worker.submit(
            in_worker, check, arguments, like
        ).result()


def answered(name):
    return [{"prompt": text, "response": text[:8]} for text in tiny.prompts(name, 12)]


def small_merge(folder, family="llama", recipe="auto", **options):
    """Return the options of a merge of two fine-tunes with one layer."""
    base, names = tiny.base_model(family, num_hidden_layers=1), ("math", "code")
    usual = {"calibration_tokens": 64, "steps": 1, "budget": 0.6, "routed_layers": [0]}
    given = {key: value for key, value in usual.items() if recipe in READ_BY[key]}
    given |= {"recipe": recipe, "prompts": {name: answered(name) for name in names}}
    experts = {name: tiny.save(tiny.fine_tuned(base, name), folder / name) for name in names}
    return given | {"base": tiny.save(base, folder / "base"), "experts": experts} | options


def outputs(model):
    """Return the logits of each expert and of the router's choice, and its probabilities."""
    inputs = {key: value.to(model.device) for key, value in batch(side="right").items()}
    routed = hasattr(model.config, "expert_names") and hasattr(model, "route")
    requests = [{"route": name} for name in model.config.expert_names] if routed else []
    if not routed or model.router is not None:
        requests.append({})
    found = [model(**inputs, **request).logits.cpu() for request in requests]
    if routed and model.router is not None:
        found.append(model.route(**inputs).probabilities)
    return found


def assert_same_on_both(folder, write, *arguments, **options):
    write(*arguments, **options, out=folder / "cpu", device="cpu")
    calls.clear()
    write(*arguments, **options, out=folder / NAME)
    assert calls.total() > 20, "the default device must be the accelerator"
    expected = outputs(load(folder / "cpu", dtype=torch.float32))
    close(outputs(load(folder / NAME, dtype=torch.float32).to(NAME)), expected, 1e-3)
    on_cpu, on_device = inspect(folder / "cpu"), inspect(folder / NAME)
    # The self-check turns its errors into warnings.
    assert [note.kind for note in on_device.details] == [note.kind for note in on_cpu.details]
    for expert, reference in zip(on_device.experts, on_cpu.experts, strict=True):
        assert expert.fidelity == pytest.approx(reference.fidelity, abs=0.1)


def check_refusals(folder):
    here, host = torch.eye(2, device=NAME), torch.eye(2)
    for refused in (
        lambda: here + host,
        lambda: host @ here,
        lambda: torch.cat([here, host]),
        lambda: torch.tensor(1.0).add_(here.sum()),
        lambda: host[here.long()],
        lambda: here.index_select(0, torch.tensor([0])),
        lambda: here.numpy(),
        lambda: here.double(),
        lambda: torch.randn(2, device=NAME, generator=torch.Generator()),
        lambda: torch.linalg.eigh(here),
        lambda: torch.linalg.svd(here),
        lambda: here.to_sparse_csr(),
    ):
        for inferring in (False, True):
            with pytest.raises(Refused), torch.inference_mode(inferring):
                refused()
    assert (here * torch.tensor(2.0))[torch.tensor([1])].tolist() == [[0, 2]]
    assert host.copy_(here + 1).tolist() == [[2, 1], [1, 2]]


def test_the_device_refuses_what_a_real_one_would(simulate):
    simulate(check_refusals)


def check_without_for_linalg(folder):
    with patch.object(sensitivity, "for_linalg", torch.Tensor.float):
        merge(**small_merge(folder), out=folder / "out")


@pytest.mark.slow
def test_a_merge_fails_if_it_factorises_on_the_device(simulate):
    with pytest.raises(Refused, match=r"mps lacks .*eigh"):
        simulate(check_without_for_linalg)


def check_merge(folder, family, recipe, options):
    assert_same_on_both(folder, merge, **small_merge(folder, family, recipe, **options))


@pytest.mark.parametrize(
    ("recipe", "family", "like"),
    [
        ("auto", "llama", "mps"),
        *(slow(recipe, "llama", "mps") for recipe in RECIPES if recipe != "auto"),
        *(
            slow(recipe, family, "mps")
            for recipe in ("auto", "paper", "lossless", "bitdelta")
            for family in FAMILIES[1:]
            # It refuses stacked experts.
            if (recipe, family) != ("bitdelta", "mixtral")
        ),
        slow("twin", "llama", "cuda"),
    ],
)
def test_a_recipe(simulate, recipe, family, like):
    simulate(check_merge, family, recipe, {}, like=like)


VARIANTS = {
    "no responses": {"prompts": {name: tiny.prompts(name, 12) for name in ("math", "code")}},
    "no prompts": {"prompts": {}},
    "descriptions": {"prompts": {}, "describe": {"math": "sums", "code": "brackets"}},
    "fidelity": {"fidelity": 90},
    "vllm": {"target": "vllm"},
    "llama.cpp": {"target": "llama.cpp"},
    "bfloat16": {"dtype": "bfloat16", "budget": 1.0},
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_an_option_of_auto(simulate, variant):
    simulate(check_merge, "llama", "auto", VARIANTS[variant])


@pytest.mark.slow
def test_a_sentence_encoder(simulate, tiny_encoder):
    simulate(check_merge, "llama", "auto", {"router": tiny_encoder, "budget": beside_router(0.8)})


def check_early_stop(folder, recipe):
    with patch.multiple(training, STEPS=2, STEPS_BETWEEN_CHECKS=1):
        check_merge(folder, "llama", recipe, {"steps": None})


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["btx", "wemoe"])
def test_training_that_stops_early(simulate, recipe):
    simulate(check_early_stop, recipe)


def check_long_text(folder):
    """Make sums wait on disk and leave wide moments unformed, as in a large model."""
    given = small_merge(folder, calibration_tokens=256, centre="base")
    sparse = load(given["base"])
    for parameter in sparse.parameters():
        parameter.view(-1)[::37] += 0.3
    given["experts"]["code"] = tiny.save(sparse, folder / "sparse")
    with patch.object(batches, "BATCH_TOKENS", 80), patch.object(moments, "WIDEST_FORMED", 64):
        assert_same_on_both(folder, merge, **given)
    assert "sparse:" in (folder / NAME / "config.json").read_text()


@pytest.mark.slow
def test_several_batches_and_a_sparse_delta(simulate):
    simulate(check_long_text)


def check_autocast(folder, family, recipe):
    def is_native(device):
        return device.type == NAME

    given = small_merge(folder, family, recipe, **VARIANTS["no responses"])
    with (
        patch.multiple(devices, has_native_bfloat16=is_native, SMALLEST_IN_BFLOAT16=0),
        patch.object(context, "has_native_bfloat16", is_native),
        patch.object(batches, "WRITTEN_TOKENS", 8),
    ):
        reports = [merge(**given, out=folder / name, device=name) for name in ("cpu", NAME)]
    on_cpu, on_device = ([expert.fidelity for expert in report.experts] for report in reports)
    assert on_device == pytest.approx(on_cpu, abs=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "family"), [*(("auto", family) for family in FAMILIES), ("bitdelta", "llama")]
)
def test_products_in_bfloat16_keep_as_much(simulate, recipe, family):
    simulate(check_autocast, family, recipe, like="cuda")


def check_adapters(folder, recipe, options):
    given = small_merge(folder, recipe=recipe, **options)
    base = load(given["base"])
    save_adapter(base, folder / "adapter", r=16, target_modules="all-linear")
    given["experts"]["code"] = folder / "adapter"
    assert_same_on_both(folder, merge, **given)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "options"),
    [("auto", {}), ("auto", {"target": "vllm", "max_rank": 8}), ("lossless", {}), ("lora", {})],
)
def test_an_adapter_beside_a_fine_tune(simulate, recipe, options):
    simulate(check_adapters, recipe, options)


def check_dry_run(folder):
    with patch.object(work, "PROBE_WIDTH", 16):
        estimate = dry_run(**small_merge(folder))
    assert estimate.device == NAME
    assert estimate.seconds > 0


@pytest.mark.slow
def test_a_dry_run(simulate):
    simulate(check_dry_run)


def check_changes(folder, family, recipe):
    given, first = small_merge(folder, family, recipe), folder / "first"
    merge(**given, out=first, device="cpu")
    source = tiny.save(tiny.fine_tuned(load(given["base"]), "qa"), folder / "qa")
    new = {"expert": "qa", "source": source, "base": given["base"], "prompts": answered("qa")}
    if recipe == "auto":
        assert_same_on_both(folder / "added", add, first, **new, calibration_tokens=64)
    prompts = {"math": answered("math"), "code": answered("chat")}
    assert_same_on_both(folder / "refitted", refit, first, prompts=prompts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "family"), [*(("auto", family) for family in FAMILIES), ("paper", "llama")]
)
def test_add_and_refit(simulate, recipe, family):
    simulate(check_changes, family, recipe)


def check_tuning(folder):
    merge(**small_merge(folder), out=folder / "first", device="cpu")
    rows = [{"prompt": t, "response": "12", "answer": "12"} for t in tiny.prompts("qa", 20)]
    options = {"tasks": {"math": rows}, "steps": 2, "max_new_tokens": 10}
    assert_same_on_both(folder, tune, folder / "first", **options)


@pytest.mark.slow
def test_tune(simulate):
    simulate(check_tuning)


def check_full_device(folder):
    given, first = small_merge(folder, recipe="lossless"), folder / "first"
    calls.clear()
    with patch.object(distributed, "free_memory", lambda device: 1000):
        merge(**given, out=first)
        refit(first, prompts={"code": answered("chat")}, out=folder / "second")
    assert not calls[torch.ops.aten.mm.default]


@pytest.mark.slow
def test_a_device_without_room_is_passed_over(simulate):
    simulate(check_full_device)


def check_running(folder, merged):
    def results(model):
        def moved(inputs):
            return {key: value.to(model.device) for key, value in inputs.items()}

        steps = GREEDY | {"max_new_tokens": 2, "output_logits": True}
        steps |= {"return_dict_in_generate": True, **moved(batch())}
        found = [model(**moved(packed_row()), route=MIXED).logits, model.route(**batch()).weights]
        for options in ({}, {"route": "math"}, {"route": MIXED, "num_beams": 2}):
            found += model.generate(**steps, **options).logits
        return [tensor.cpu() for tensor in found]

    expected = results(load(merged, fast_kernels=False))
    for on_host in (False, True):
        # torch's 4-bit kernel rounds, and has a test of its own.
        with patch.object(products, "int4_matrix_works", lambda *_: False):
            close(results(load(merged, deltas_on_host=on_host).to(NAME)), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_merged_model_runs(simulate, tiny_merge, tmp_path, encoding, family):
    merged = tiny_merge("lossless", family)
    if encoding != "whole":
        merged = with_random_deltas(merged, tmp_path / "copy", encoding, tiny.base_model(family))[0]
    simulate(check_running, merged)


def check_counting(folder):
    here, host = torch.eye(2, device=NAME), torch.tensor([0])
    mask = here > 0
    for operation, launches, syncs in (
        (lambda: here.T[0, None].expand(2, 2), 0, 0),
        (lambda: here @ here + 1, 2, 0),
        (lambda: host.to(NAME, non_blocking=True), 1, 0),
        (lambda: host.to(NAME), 1, 1),
        (lambda: torch.tensor([1], device=NAME), 1, 1),
        (lambda: here[host], 1, 1),
        (lambda: here[mask], 1, 1),
        (lambda: here.cpu(), 1, 1),
        (lambda: here.tolist(), 0, 1),
        (lambda: bool(here[0, 0]), 0, 1),
    ):
        counts.clear()
        operation()
        assert (counts["launches"], counts["syncs"]) == (launches, syncs)


def test_the_device_counts_launches_and_waits(simulate):
    simulate(check_counting)


def one_layer(merged, **options):
    """Load a merge without its later layers, since the device and the interpreter are slow."""
    model = load(merged, **options)
    body = model.backbone.base_model
    del (body.h if hasattr(body, "h") else body.layers)[1:]
    return model


def by_layer(config):
    """Return a route of one row that has every expert, with other coefficients in each layer."""
    shape = 1, config.num_hidden_layers + 1, len(config.experts)
    return Route(config.expert_names, torch.rand(shape, generator=torch.manual_seed(0)) - 0.3, [0])


def step(model, context, **inputs):
    """Return the logits of three rows of two tokens, and what was counted on the way."""
    inputs["input_ids"] = torch.arange(40, 46).view(3, 2).to(model.device)
    counts.clear()
    with model.running(context):
        logits = model.backbone(**inputs, use_cache=False).logits
    counted = counts.copy()
    return logits.cpu().float(), counted


def check_launches(folder, merged):
    model = one_layer(merged).to(NAME)
    config, (_, plain) = model.config, step(model, None)
    config.experts[1].unknown_tokens[:] = [[7, 9]]
    modules = [module for module in model.backbone.modules() if hasattr(module, "site")]
    projections = sum(module.site.linear for module in modules)
    vectors = sum(len(module.site.tensors) for module in modules if not module.site.linear)
    routes = [resolve_route(rows, config, 3) for rows in (["math", "code", "code"], MIXED)]
    routes.append(Route.joined([routes[1].select([0, 1]), by_layer(config)]))
    added, kernels = set(), simulated_device.triton_kernels()
    with patch.object(gpu, "triton_kernels", lambda: kernels):
        for route, lengths in itertools.product(routes, (None, [1, 3, 2])):
            kept = torch.tensor([1]).to(NAME)
            context = model.route_context(route, generating=True)
            context.set_routes(route, lengths, [1])
            _, (_, later) = (step(model, context, logits_to_keep=kept) for _ in range(2))
            assert later["syncs"] == plain["syncs"]
            added.add(later["launches"] - plain["launches"])
    # A norm that scales afterwards takes one more, and hiding tokens and picking positions five.
    assert len(added) == 1 and 2 * projections < added.pop() <= 2 * (projections + vectors) + 5


@pytest.mark.parametrize(("encoding", "family"), [("int4", "qwen2"), ("grid", "gpt2")])
def test_any_routes_add_two_launches_a_projection_and_no_wait(simulate, packed, encoding, family):
    simulate(check_launches, packed(encoding, family)[0], like="cuda")


def check_triton(folder, merged):
    mend_interpreter()
    kernels = simulated_device.triton_kernels(import_module("mediator_hf.kernels.triton_kernels"))
    model, reference = one_layer(merged).to(NAME), one_layer(merged, fast_kernels=False)
    route = Route.joined([resolve_route(MIXED[1:], model.config, 2), by_layer(model.config)])
    context = model.route_context(route, generating=True)
    with patch.object(gpu, "triton_kernels", lambda: kernels):
        close(step(model, context)[0], step(reference, reference.route_context(route))[0])
        assert context.banks and not gpu.failed
        if model.config.text_config.model_type != "mixtral":
            # As for a CUDA graph, nothing but a tensor on the device says that the routes moved.
            context.layout.index_on(model.device).copy_(torch.tensor([2, 0, 0]))
            moved = reference.route_context(route.select([2, 0, 0]))
            close(step(model, context)[0], step(reference, moved)[0])


@pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")
@pytest.mark.parametrize(
    ("encoding", "family"),
    [
        ("int4", "qwen2"),
        ("grid", "gpt2"),
        ("whole", "gpt2"),
        ("sparse", "llama"),
        ("factors", "mixtral"),
    ],
)
def test_a_model_in_the_triton_kernels(simulate, tiny_merge, packed, encoding, family):
    merged = tiny_merge("lossless", family) if encoding == "whole" else packed(encoding, family)[0]
    simulate(check_triton, merged, like="cuda")


def check_failing_triton(folder, merged):
    model, reference = one_layer(merged).to(NAME), one_layer(merged, fast_kernels=False)
    route = resolve_route(MIXED, model.config, 3)
    expected, _ = step(reference, reference.route_context(route))
    broken = MagicMock()
    broken.__getitem__.side_effect = RuntimeError("Failed to find C compiler.")
    kernels = SimpleNamespace(shrink=broken, expand=broken, add_rows=broken)
    # The first launch is an embedding's, unless that is left to torch.
    for lookup in (mediator_hf.kernels.apply_lookup, lambda *_: None):
        with (
            patch.multiple(
                gpu, triton_kernels=lambda: kernels, failed=False, logging=(log := Mock())
            ),
            patch.object(mediator_hf.kernels, "apply_lookup", lookup),
        ):
            close(step(model, model.route_context(route))[0], expected)
        [warning] = log.get_logger().warning.call_args_list
        assert "C compiler" in warning.args[0]
    assert broken.__getitem__.call_count == 2


def test_a_model_goes_on_when_triton_cannot_launch(simulate, packed):
    simulate(check_failing_triton, packed("int4", "qwen2")[0], like="cuda")


def check_heavy_deltas(folder):
    cases = itertools.product([("grid", 1), ("grid", 0), ("int4", 45)], [(70, 50), (64, 96)])
    for number, ((encoding, rank), shape) in enumerate(cases):
        spec, stored, dense = random_delta(encoding, shape, rank=rank)
        delta, transposed = (
            deltas.Delta.from_spec(spec, torch.Size(shape), **stored),
            number % 3 == 0,
        )
        matrix = (dense if transposed else dense.T).double()
        x = torch.randn(products.MOST_INT4_TOKENS + 1, len(matrix), generator=torch.manual_seed(0))
        x_here = x.bfloat16().to(NAME)
        product = products.int4_product(delta, transposed, x_here)
        for tokens in (2, len(x)):
            calls.clear()
            found, expected = product.multiply(x_here[:tokens]), x[:tokens].double() @ matrix
            assert relative_error(found.cpu(), expected) < 0.01
            # Nothing but unpacking masks bits.
            assert bool(calls[torch.ops.aten.bitwise_and.Scalar]) == (tokens > 2)
            assert found.dtype == torch.bfloat16


def test_without_triton_only_a_long_prompt_unpacks_and_it_stays_in_16_bits(simulate):
    simulate(check_heavy_deltas)


def check_sampling(folder):
    def counted(rows):
        samplers = []
        for row in range(rows):
            settings = {"do_sample": row > 0, "temperature": 0.5 + row, "top_k": 3 + row}
            settings |= {"top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1}
            generation = Generation([row] * (1 + row), None, 9, [], settings, [], None)
            sequence = SimpleNamespace(
                generation=generation, tokens=generation.prompt, generator=None, matcher=None
            )
            samplers.append(Sampler(sequence, torch.device(NAME)))
        scores = (50 * torch.eye(rows, 20)).to(NAME)
        counts.clear()
        assert next_tokens(samplers, scores) == list(range(rows))
        return dict(counts)

    assert counted(2) == counted(9)
    assert counts["syncs"] == 1


def test_sampling_waits_once_and_does_not_grow_with_the_batch(simulate):
    simulate(check_sampling)
