"""A tuned topic's mix is exported, and served by every engine, with its layers' coefficients."""

import asyncio

import mixes
import pytest
import tiny
from mixes import BY_LAYER, stock_mix, with_mixes
from oracles import NAMES, close, ids, load, stock_experts, with_random_deltas
from peft import PeftModel
from servers import in_process

from mediator_hf import cli, export
from mediator_hf.exporting.manifest import Manifest
from mediator_hf.serving.api.requests import CompletionBody
from mediator_hf.serving.engines.llama_cpp.engine import LlamaServer
from mediator_hf.serving.export_preparation import ExportPreparer

PROMPT = tiny.prompts("math", 1, seed=7)[0]


@pytest.fixture(scope="module")
def low_rank(tiny_merge, tiny_pool, tmp_path_factory):
    """A merge with low-rank deltas and a mix for math, and the stock models that it holds."""
    place, base = tmp_path_factory.mktemp("tuned"), load(tiny_pool("llama").base)
    folder, stock = with_random_deltas(tiny_merge("lossless"), place / "random", "factors", base)
    return with_mixes(folder, place / "tuned", math=BY_LAYER), stock


def test_a_mix_is_written_as_a_stock_checkpoint(tiny_merge, tiny_pool, tmp_path):
    folder = with_mixes(tiny_merge("lossless"), tmp_path / "tuned", math=BY_LAYER)
    words = ["export", str(folder), "--expert", "topic:math", "--out", str(tmp_path / "out")]
    assert cli.main(words) == 0
    expected = stock_mix(stock_experts(tiny_pool("llama")), BY_LAYER["coefficients"])
    close(load(tmp_path / "out")(ids(PROMPT)).logits, expected(ids(PROMPT)).logits)


def test_peft_runs_the_adapter_of_a_mix(low_rank, tmp_path):
    folder, stock = low_rank
    assert "topic.math" in str(export(folder, format="peft", out=tmp_path / "out"))
    model = PeftModel.from_pretrained(
        load(tmp_path / "out/base"), tmp_path / "out/adapters/topic.math"
    )
    expected = stock_mix(stock, BY_LAYER["coefficients"])(ids(PROMPT)).logits
    close(model(ids(PROMPT)).logits, expected, 1e-3)
    assert load(tmp_path / "out/router").route(ids(PROMPT)).topics == ["math"]


def test_the_other_engines_are_asked_for_a_mix_by_name(low_rank, tmp_path):
    export(low_rank[0], format="vllm", out=(out := tmp_path / "out"))
    preparer = ExportPreparer(["merged"], out, "The engine", 256)

    def scales(**fields):
        body = CompletionBody(prompt=PROMPT, **fields)
        return asyncio.run(preparer.prepare(body)).adapter_scales("The engine")

    assert scales() == scales(model="topic:math") == scales(route="topic:math") == {"topic.math": 1}
    assert scales(route="math") == {"math": 1}
    manifest = Manifest(engine="llama.cpp", adapters=[*NAMES, "topic.math"], probes=[])
    sent = LlamaServer("", "", manifest).scales(scales())
    assert [entry["id"] for entry in sent if entry["scale"]] == [3]


def test_the_server_answers_with_a_mix_and_names_its_topic():
    with in_process(load(mixes.tuned())) as client:

        def reply(topic, model="merged"):
            prompt = tiny.prompts(topic, 1, seed=9)[0]
            found = client.completions.create(model=model, prompt=prompt, max_tokens=4)
            return found.choices[0].text, found.expert, getattr(found, "topic", None)

        assert [entry.id for entry in client.models.list()][-2:] == ["topic:legal", "topic:math"]
        assert reply("math") == reply("code", model="topic:math") == ("45", "math", "math")
        assert reply("math", model="math") == ("10", "math", None)
        assert reply("chat") == ("23", "code", "legal")
