"""Run the scripts in examples/ on tiny models."""

import ast
import runpy
import sys
from pathlib import Path

import hub_stand_in
import peft
import published
import pytest
import tiny
import torch
from paths import ROOT
from transformers import AutoModelForCausalLM

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("math", "code"):
        Path(f"{name}.txt").write_text("\n".join(tiny.prompts(name, 12)))

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / script))

    return run


def stock_answer(expert, ids, length):
    model = AutoModelForCausalLM.from_pretrained(published.pool().experts[expert])
    output = model.generate(torch.tensor([ids]), max_new_tokens=length)
    return tiny.tokenizer().decode(output[0, len(ids) :], skip_special_tokens=True)


def test_merge_and_push(run, tmp_path):
    pool = published.pool()
    math, code = pool.experts.values()
    with hub_stand_in.running(tmp_path) as hub:
        run("merge_and_push.py", pool.base, math, "math.txt", code, "code.txt", "me/both")
        model = AutoModelForCausalLM.from_pretrained("me/both")
    assert hub.repositories["me/both"].private
    assert model.config.expert_names == ["math", "code", "base"]


def test_pipeline_chat(run):
    questions = [tiny.prompts(name)[0] for name in ("math", "code")]
    messages = run("pipeline_chat.py", published.merged(), *questions)["messages"]
    for turn, expert in ((1, "math"), (3, "code")):
        ids = tiny.tokenizer().apply_chat_template(messages[:turn], add_generation_prompt=True)
        assert messages[turn]["content"] == stock_answer(expert, ids["input_ids"], 48)


def test_steer_routes(run, capsys):
    folder, prompt = published.merged(), tiny.prompts("math")[0]
    run("steer_routes.py", folder, prompt)
    lines = (line.split(": ", 1) for line in capsys.readouterr().out.splitlines()[-5:])
    shown = {label: ast.literal_eval(value) for label, value in lines}
    math, code = (stock_answer(n, tiny.tokenizer().encode(prompt), 24) for n in ("math", "code"))
    assert (shown["routed"], shown["forced"], shown["by row"]) == ([math], [code], [math, code])


def test_merge_adapters(run):
    ids, expected = torch.arange(4, 20)[None], {}
    for seed, name in enumerate(("math", "code")):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        tuned = peft.get_peft_model(
            AutoModelForCausalLM.from_pretrained(published.pool().base), config
        )
        tuned.save_pretrained(name)
        expected[name] = tuned(ids).logits
    report = run("merge_adapters.py", "math", "math.txt", "code", "code.txt")["report"]
    assert report.experts[0].tensors_by_encoding == {"factors": 6}
    model = AutoModelForCausalLM.from_pretrained("merged-adapters")
    for name, logits in expected.items():
        torch.testing.assert_close(model(ids, route=name).logits, logits, atol=1e-4, rtol=0)
