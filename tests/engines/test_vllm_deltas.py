"""Stock vLLM applies deltas of every encoding to every tensor, as dense stock models show."""

import functools
import json
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import every_encoding
import openai
import pytest
import tiny
import torch
import transformers
from engine_agreement import FLOAT32_FLAGS, routed_command
from every_encoding import ROUTES, scales_of, stock_model
from in_vllm import answers
from servers import reload
from serving import MEDIATOR, server

import mediator_hf

pytestmark = pytest.mark.usefixtures("no_self_check")

# vLLM takes only heads of 32 channels or more. Two workers both hold the one head of keys.
SIZES = {"vocab_size": tiny.VOCABULARY_SIZE, "bos_token_id": 0, "eos_token_id": 0}
SIZES |= {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 512, "initializer_range": 0.1, "pad_token_id": 1}
DECODER = SIZES | {"intermediate_size": 256, "num_key_value_heads": 1, "head_dim": 32}
CONFIGS = {
    # It has a tied head, and biases on layers whose outputs the workers sum.
    "llama": transformers.LlamaConfig(**DECODER, tie_word_embeddings=True, attention_bias=True),
    # It has a norm for each head.
    "qwen3": transformers.Qwen3Config(**DECODER, tie_word_embeddings=False),
    # Its norms scale by one more than their weight, and in vLLM its embedding is its head.
    "gemma2": transformers.Gemma2Config(**DECODER, attn_logit_softcapping=None),
    # Its checkpoint has queries, keys and values in one tensor.
    "phi3": transformers.Phi3Config(**DECODER, original_max_position_embeddings=512),
    # It has transposed weights, positions, and norms with biases, and no LoRA in vLLM.
    "gpt2": transformers.GPT2Config(**SIZES),
    # vLLM runs it through transformers' own class.
    "smollm3": transformers.SmolLM3Config(**DECODER),
}
# This is longer than a block of the prefix cache, and is read in parts beside other routes.
IDS = list(range(20, 170))
TOLERANCE = 1e-3


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def build(family):
        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_config(CONFIGS[family]).eval()
        # Fresh norms and biases are all alike, and would hide one that was put in another's place.
        for vector in (parameter for parameter in base.parameters() if parameter.ndim == 1):
            vector.data += 0.05 * torch.randn_like(vector)
        home = tmp_path_factory.mktemp(family)
        merged, models = every_encoding.merge_of(base, home)
        mediator_hf.export(merged, out=home / "export", format="vllm")
        return SimpleNamespace(merged=merged, export=home / "export", models=models)

    return build


@contextmanager
def served(export, *flags, **environment):
    command = routed_command("vllm", export, *FLOAT32_FLAGS["vllm"], "--served-name=merged", *flags)
    with server(command, **environment) as client:
        yield client


def top_score(client, route):
    """Return the highest log-probability after IDS."""
    options = {"prompt": IDS, "max_tokens": 1, "temperature": 0, "logprobs": 1}
    reply = client.completions.create(model="merged", **options, extra_body={"route": route})
    return reply.choices[0].logprobs.token_logprobs[0]


@torch.no_grad()
def expected(models, route):
    return float(stock_model(models, route)(torch.tensor([IDS])).logits[0, -1].log_softmax(0).max())


def assert_routes_are_exact(client, models):
    wanted = [expected(models, route) for route in ROUTES]
    assert torch.tensor(wanted).sort().values.diff().min() > 2 * TOLERANCE
    # The second round finds every route's prompt in the prefix cache.
    for _ in range(2):
        with ThreadPoolExecutor(len(ROUTES)) as threads:
            found = list(threads.map(functools.partial(top_score, client), ROUTES))
        assert found == pytest.approx(wanted, abs=TOLERANCE)


@pytest.fixture(scope="module")
def in_vllm():
    """Call `answers` in one other process, since importing vLLM takes longer than starting it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda export, **options: process.submit(
            answers, export, IDS, [*map(scales_of, ROUTES)], **options
        ).result()


@torch.no_grad()
def assert_answers_are_exact(rounds, models):
    assert [reply.num_cached_tokens for reply in rounds[0]] == [0] * len(ROUTES)
    assert all(reply.num_cached_tokens for reply in rounds[1])
    for route, *replies in zip(ROUTES, *rounds, strict=True):
        for written in (reply.outputs[0] for reply in replies):
            logits = stock_model(models, route)(torch.tensor([IDS + written.token_ids])).logits
            rows = logits[0, len(IDS) - 1 : -1].log_softmax(-1)
            for row, found in zip(rows, written.logprobs, strict=True):
                wanted = pytest.approx(row[[*found]].tolist(), abs=TOLERANCE / 10)
                assert [entry.logprob for entry in found.values()] == wanted


@pytest.mark.parametrize("family", CONFIGS)
def test_experts_blends_and_mixes_are_exact(built, in_vllm, family):
    assert_answers_are_exact(in_vllm(built(family).export), built(family).models)


def test_they_are_exact_when_a_merge_is_served_and_compiled(built):
    """vLLM compiles the model unless a flag says otherwise."""
    merged, flags = built("gemma2").merged, ["--served-name=merged", "--kv-cache-memory-bytes=64M"]
    with server([*MEDIATOR, "serve", merged, "--engine=vllm", "--dtype=float32", *flags]) as client:
        assert_routes_are_exact(client, built("gemma2").models)


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2"])
def test_they_are_exact_under_tensor_parallelism(built, in_vllm, family):
    rounds = in_vllm(built(family).export, tensor_parallel_size=2)
    assert_answers_are_exact(rounds, built(family).models)


def test_they_are_exact_under_pipeline_parallelism(built, in_vllm):
    """On a CPU, vLLM makes a stage's buffers only while it compiles."""
    rounds = in_vllm(built("llama").export, pipeline_parallel_size=2, enforce_eager=False)
    assert_answers_are_exact(rounds, built("llama").models)


def test_they_are_exact_under_data_parallelism(built, official):
    with served(built("llama").export, "--data-parallel-size=2", **official) as client:
        assert_routes_are_exact(client, built("llama").models)


def test_a_damaged_expert_fails_alone_and_a_reload_meets_no_old_cache(built, tmp_path):
    export, models = (
        shutil.copytree(built("llama").export, tmp_path / "export"),
        built("llama").models,
    )
    fields = json.loads((export / "engine.json").read_text())
    experts = fields["experts"]
    path = export / "experts" / f"expert-{experts['qa']['id']}.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[:-1])
    with served(export) as client:
        with pytest.raises(openai.InternalServerError, match="expert qa cannot be") as failure:
            top_score(client, "qa")
        assert (failure.value.status_code, failure.value.code) == (503, "expert_unavailable")
        path.write_bytes(content)
        assert_routes_are_exact(client, models)

        experts["math"], experts["code"] = experts["code"], experts["math"]
        (export / "engine.json").write_text(json.dumps(fields))
        assert reload(client)[0] == 200
        assert_routes_are_exact(client, models | {"math": models["code"], "code": models["math"]})

        fields["capacity"]["max_rank"] *= 2
        (export / "engine.json").write_text(json.dumps(fields))
        status, reply = reload(client)
        assert status == 409 and "must be restarted" in reply["detail"]


def test_vllm_stops_if_it_does_not_hold_a_tensor_as_the_export_says(built, in_vllm, tmp_path):
    export = shutil.copytree(built("llama").export, tmp_path / "export")
    fields = json.loads((export / "engine.json").read_text())
    fields["capacity"]["tensors"]["model.layers.1.self_attn.o_proj.weight"]["transposed"] = True
    (export / "engine.json").write_text(json.dumps(fields))
    with pytest.raises(mediator_hf.OptionError, match=r"not hold model.layers.1.self_attn.o_proj"):
        in_vllm(export)
