"""One merge of real checkpoints from the Hub."""

import torch
from oracles import close, load
from transformers import AutoTokenizer

from mediator_hf import merge

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"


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
    own = AutoTokenizer.from_pretrained(INSTRUCT).apply_chat_template(question, **as_tensors)
    assert torch.equal(inputs["input_ids"], own["input_ids"])
    for name, source in (("chat", INSTRUCT), ("base", BASE)):
        with torch.no_grad():
            expected = load(source, dtype=torch.float32)(**inputs).logits
            close(model(**inputs, route=name).logits, expected)

    answer = model.generate(**inputs, route="chat", max_new_tokens=20)[0]
    assert tokenizer.decode(answer).endswith("Paris.<|im_end|>")
    close(model.route(**inputs).weights.sum(), torch.tensor(1.0))
