"""Merge real checkpoints from the Hub, and compare the result with the originals."""

import pytest
import torch
from oracles import close, load
from torch.nn.functional import kl_div
from transformers import AutoTokenizer

from mediator_hf import merge

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
def test_smollm2_and_its_instruct_version(tmp_path):
    out = tmp_path / "merged"
    turns = [
        [
            {"role": "user", "content": f"What is the capital of {country}?"},
            {"role": "assistant", "content": f"It is {capital}."},
        ]
        for country, capital in [
            ("Spain", "Madrid"),
            ("Italy", "Rome"),
            ("Japan", "Tokyo"),
            ("Egypt", "Cairo"),
            ("Peru", "Lima"),
            ("Kenya", "Nairobi"),
            ("Norway", "Oslo"),
            ("Canada", "Ottawa"),
        ]
    ]
    prompts = {"chat": [{"messages": messages} for messages in turns]}
    options = {"recipe": "lossless", "calibration_tokens": 64}
    report = merge(base=BASE, experts={"chat": INSTRUCT}, prompts=prompts, out=out, **options)
    assert report.experts[0].fidelity > 99.9

    model, tokenizer = load(out, dtype=torch.float32), AutoTokenizer.from_pretrained(out)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    as_tensors = {"add_generation_prompt": True, "return_tensors": "pt"}
    inputs = tokenizer.apply_chat_template(question, **as_tensors)
    original = AutoTokenizer.from_pretrained(INSTRUCT).apply_chat_template(question, **as_tensors)
    assert torch.equal(inputs["input_ids"], original["input_ids"])
    for name, source in (("chat", INSTRUCT), ("base", BASE)):
        with torch.no_grad():
            expected = load(source, dtype=torch.float32)(**inputs).logits
            close(model(**inputs, route=name).logits, expected)

    answer = model.generate(**inputs, route="chat", max_new_tokens=20)[0]
    assert tokenizer.decode(answer).endswith("Paris.<|im_end|>")
    close(model.route(**inputs).weights.sum(), torch.tensor(1.0))


def conversations(topics):
    templates = [
        ("What is {}?", "In short, {} is a wide subject that people have studied for centuries."),
        ("How do I start to learn {}?", "Read a good book on {}, and then practise every day."),
        ("Write a line about {}.", "Sure! Here is one: nothing rewards patience as {} does."),
    ]
    return [
        [
            {"role": "user", "content": question.format(topic)},
            {"role": "assistant", "content": answer.format(topic)},
        ]
        for topic in topics.split()
        for question, answer in templates
    ]


def first_layers(source, folder):
    """Save a real checkpoint cut down to two layers, which is quick to merge."""
    load(source, num_hidden_layers=2).save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_auto_keeps_the_instruct_version_in_a_small_budget(tmp_path):
    base, expert = first_layers(BASE, tmp_path / "base"), first_layers(INSTRUCT, tmp_path / "chat")
    seen = conversations("algebra chess cooking music geology law painting sailing")
    out, budget = tmp_path / "merged", 0.03
    report = merge(
        base=base,
        experts={"chat": expert},
        prompts={"chat": [{"messages": messages} for messages in seen]},
        # With one expert, the default centre would be that expert and leave nothing to compress.
        centre="base",
        budget=budget,
        calibration_tokens=384,
        out=out,
    )
    on_disk = sum(path.stat().st_size for path in out.glob("*.safetensors"))
    assert on_disk <= (1 + budget) * (base / "model.safetensors").stat().st_size

    merged, teacher, untuned = (load(path, dtype=torch.float32) for path in (out, expert, base))
    tokenizer, lost = AutoTokenizer.from_pretrained(out), torch.zeros(2)
    for model in (merged, teacher, untuned):
        model.requires_grad_(False)
    for messages in conversations("astronomy gardening"):
        inputs = tokenizer.apply_chat_template(messages, return_tensors="pt")
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)
        inputs["logits_to_keep"] = inputs["input_ids"].shape[1] - len(prompt["input_ids"]) + 1
        expected = teacher(**inputs).logits.log_softmax(-1)
        for index, output in enumerate((merged(**inputs, route="chat"), untuned(**inputs))):
            actual = output.logits.log_softmax(-1)
            lost[index] += kl_div(actual, expected, log_target=True, reduction="sum")
    fidelity = 100 * (1 - float(lost[0] / lost[1]))
    assert fidelity > 90
    assert report.experts[0].fidelity == pytest.approx(fidelity, abs=3)
