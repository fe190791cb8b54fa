"""An expert, a blend or the centre is exported as the stock checkpoint that it stands for."""

import published
import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import mediator_hf
from mediator_hf.cli import main

load = AutoModelForCausalLM.from_pretrained
IDS = torch.randint(4, tiny.VOCABULARY_SIZE, (4, 48), generator=torch.Generator().manual_seed(0))


def tensors(folder):
    return load_file(f"{folder}/model.safetensors")


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "mixtral"])
def test_a_lossless_expert_comes_back_as_it_was_saved(family, tmp_path):
    merged, original = published.merged(family=family, routed=False), published.pool(family)
    assert main(["export", str(merged), "--expert", "code", "--out", str(tmp_path)]) == 0
    torch.testing.assert_close(tensors(tmp_path), tensors(original.experts["code"]), rtol=0, atol=0)
    assert not list(tmp_path.glob("*.py"))
    assert "auto_map" not in (tmp_path / "config.json").read_text()
    assert torch.equal(load(tmp_path)(IDS).logits, load(original.experts["code"])(IDS).logits)


def test_a_blend_and_the_centre(tmp_path):
    pool, export = published.pool(), ["export", str(published.merged()), "--out", str(tmp_path)]
    assert main([*export, "--expert", "math=3", "--expert", "code"]) == 0
    math, code = map(tensors, pool.experts.values())
    by_hand = {name: 0.75 * math[name] + 0.25 * code[name] for name in math}
    torch.testing.assert_close(tensors(tmp_path), by_hand)
    assert main([*export, "--centre"]) == 1
    assert main([*export, "--centre", "--overwrite"]) == 0
    torch.testing.assert_close(tensors(tmp_path), tensors(pool.base), rtol=0, atol=0)


def test_a_learnt_mix_is_exported_with_its_coefficients_by_layer(tmp_path):
    pool, coefficients = published.pool(), torch.tensor([1.5, -0.5, 0.0, 0.25], requires_grad=True)
    route = mediator_hf.Route(["code"], coefficients.view(1, -1, 1), [0])
    mediator_hf.export(published.merged(), expert=route, out=tmp_path)
    base, code = tensors(pool.base), tensors(pool.experts["code"])
    for name, exported in tensors(tmp_path).items():
        layer = int(name.split(".")[2]) if ".layers." in name else -1
        by_hand = base[name] + coefficients[layer] * (code[name] - base[name])
        torch.testing.assert_close(exported, by_hand)


@pytest.mark.parametrize("recipe", ["paper", "auto"])
def test_a_compressed_expert_matches_the_routed_model(recipe, tmp_path):
    mediator_hf.export(published.merged(recipe), expert="math", out=tmp_path)
    routed = load(published.merged(recipe))(IDS, route="math").logits
    torch.testing.assert_close(load(tmp_path)(IDS).logits, routed, atol=1e-4, rtol=0)


def test_an_expert_keeps_its_dtype_end_token_template_and_vocabulary(tmp_path):
    base, chat_tokenizer = tiny.base_model(), tiny.tokenizer()
    chat = tiny.fine_tuned(base, "chat")
    chat_tokenizer.add_tokens(["<tool>"])
    chat.resize_token_embeddings(len(chat_tokenizer), mean_resizing=False)
    chat_tokenizer.eos_token = tiny.IM_END
    chat.generation_config.eos_token_id = end = chat_tokenizer.eos_token_id
    chat_tokenizer.chat_template = "[{{ messages[0].content }}{{ eos_token }}"
    half = {"dtype": torch.bfloat16}
    experts = {
        "math": tiny.save(tiny.fine_tuned(base, "math"), tmp_path / "math", **half),
        "chat": tiny.save(chat, tmp_path / "chat", chat_tokenizer, **half),
    }
    inputs = {"base": tiny.save(base, tmp_path / "base", **half), "experts": experts}
    mediator_hf.merge(out=tmp_path / "out", recipe="lossless", chat_template_from="math", **inputs)
    turn = [{"role": "user", "content": "hi"}]
    mediator_hf.export(tmp_path / "out", format="peft", out=tmp_path / "peft")
    adapters = tmp_path / "peft" / "adapters"
    template = (adapters / "chat" / "chat_template.jinja").read_text()
    shared = AutoTokenizer.from_pretrained(tmp_path / "peft" / "base")
    rendered = shared.apply_chat_template(turn, chat_template=template, tokenize=False)
    assert rendered == f"[hi{tiny.IM_END}"
    assert not (adapters / "math" / "chat_template.jinja").exists()
    for name, stop, unknown in (("chat", end, None), ("math", 0, [tiny.VOCABULARY_SIZE])):
        out = tmp_path / f"exported-{name}"
        mediator_hf.export(tmp_path / "out", expert=name, out=out)
        model, (ours, original) = (
            load(out),
            map(AutoTokenizer.from_pretrained, [out, experts[name]]),
        )
        assert model.dtype == torch.bfloat16
        assert model.generation_config.eos_token_id == [stop]
        assert model.config.eos_token_id == ours.eos_token_id == stop
        assert model.generation_config.suppress_tokens == unknown
        assert ours.apply_chat_template(turn) == original.apply_chat_template(turn)
        beside = GenerationConfig.from_pretrained(adapters / name)
        assert (beside.eos_token_id, beside.suppress_tokens) == ([stop], unknown)
