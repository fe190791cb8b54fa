"""A pool reads each input exactly as transformers would load it."""

from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from saved_inputs import edit_json, notes_of, pool_of, rewrite, write_adapter
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from mediator_hf.checkpoints import meta_model, open_pool, read_metadata

UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_reads_what_transformers_loads(tmp_path, family):
    inputs = tiny.make_pool(tmp_path, family, names=["math"])
    pool = open_pool(read_metadata(inputs.base, inputs.experts))
    stock = AutoModelForCausalLM.from_pretrained(inputs.experts["math"])
    parameters = dict(stock.named_parameters())

    assert list(pool.shapes) == list(parameters)
    for name, parameter in parameters.items():
        assert pool.shapes[name] == parameter.shape
        assert torch.equal(pool.experts["math"].read(name), parameter)
        assert not torch.equal(pool.base.read(name), parameter)
    assert pool.model_bytes == 4 * stock.num_parameters()
    assert pool.config.tie_word_embeddings == stock.config.tie_word_embeddings
    assert len(pool.tokenizer) == pool.config.vocab_size == tiny.VOCABULARY_SIZE
    assert pool.experts["math"].end_tokens == pool.generation_config.eos_token_id == [0]
    assert pool.experts["math"].unknown_tokens == []

    empty = meta_model(pool.config)
    assert [name for name, p in empty.named_parameters() if p.is_meta] == list(parameters)
    assert not any(buffer.is_meta for buffer in empty.buffers())


def test_equal_tensors_are_tied_whatever_the_config_says(clean, math):
    rewrite(math, extra={"lm_head.weight": load_file(math / "model.safetensors")[EMBEDDING]})
    edit_json(math / "config.json", tie_word_embeddings=False)
    pool = pool_of(clean.base, math=math)
    assert pool.config.tie_word_embeddings
    assert "lm_head.weight" not in pool.shapes


def test_reading_leaves_no_file_mapped(clean, math):
    maps = Path("/proc/self/maps")
    if not maps.exists():
        pytest.skip("needs Linux")
    # Other tests may still hold models of the shared folders, so this reads a copy of its own.
    pool = pool_of(clean.base, math=math)
    tensors = [pool.experts["math"].read(name) for name in pool.shapes]
    assert tensors
    assert str(math) not in maps.read_text()


def test_the_survey_estimates_sizes(clean):
    found = read_metadata(clean.base, clean.experts, dtype="bfloat16")
    model = tiny.base_model()
    assert found.model_bytes == open_pool(found).model_bytes == 2 * model.num_parameters()
    layer = sum(parameter.numel() for parameter in model.model.layers[0].parameters())
    assert found.largest_layer_bytes == 4 * layer
    assert found.download_bytes == 0


def test_a_leftover_adapter_config_is_ignored(clean, math):
    (math / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    stored = load_file(math / "model.safetensors")[UP]
    assert torch.equal(pool_of(clean.base, math=math).experts["math"].read(UP), stored)


def test_an_adapter_gives_its_factors(clean, tmp_path):
    found = read_metadata(clean.base, {"math": write_adapter(tmp_path / "math")})
    expert = open_pool(found).experts["math"]
    left, right = expert.factors(UP)
    assert found.adapters == {"math"}
    assert (left.shape, right.shape) == ((128, 2), (2, 64))
    assert torch.equal(left @ right, torch.full((128, 64), 4.0))
    assert expert.factors(EMBEDDING) is None


def test_the_commonest_template_is_kept_unless_one_is_chosen(clean, math):
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = tiny.IM_END
    tokenizer.chat_template = "\n {{ messages[0].content + eos_token }}"
    tokenizer.save_pretrained(math)
    experts = clean.experts | {"math": math}
    chat = [{"role": "user", "content": "hi"}]

    pool = open_pool(read_metadata(clean.base, experts))
    assert pool.tokenizer.chat_template == tiny.CHATML
    assert "template of base. A different one is used by math" in pool.notes[0].text

    pool = open_pool(read_metadata(clean.base, experts, chat_template_from="math"))
    rendered = pool.tokenizer.apply_chat_template(chat, tokenize=False)
    assert rendered == tokenizer.apply_chat_template(chat, tokenize=False)
    assert pool.tokenizer.eos_token == tiny.EOS


def test_end_tokens_follow_their_text(clean, tmp_path):
    experts = {}
    for name in ("math", "code"):
        tokenizer, model = tiny.tokenizer(), tiny.base_model()
        tokenizer.add_special_tokens({"eos_token": f"<end of {name}>"})
        model.resize_token_embeddings(321, mean_resizing=False)
        experts[name] = tiny.save(model, tmp_path / name, tokenizer)
    GenerationConfig(eos_token_id=[3, 320]).save_pretrained(experts["code"])
    pool = open_pool(read_metadata(clean.base, experts))
    math, code = pool.experts.values()

    assert (pool.base.end_tokens, math.end_tokens, code.end_tokens) == ([0], [320, 0], [321, 3])
    assert pool.generation_config.eos_token_id == [0, 3, 320, 321]
    assert pool.base.unknown_tokens == [(320, 322)]
    assert (math.unknown_tokens, code.unknown_tokens) == ([(321, 322)], [(320, 321)])
    owned = load_file(tmp_path / "code" / "model.safetensors")[EMBEDDING][320]
    for checkpoint in (pool.base, math, code):
        assert torch.equal(checkpoint.read(EMBEDDING)[321], owned)


def test_a_token_without_a_row_is_left_out(clean, math):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(math)
    pool = pool_of(clean.base, math=math)
    assert len(pool.tokenizer) == pool.config.vocab_size == tiny.VOCABULARY_SIZE
    [note] = notes_of(pool, "added_tokens")
    assert note.text == "math has no embedding rows for its added tokens '[PAD]'."


def test_no_local_path_reaches_the_results(clean, math, tmp_path):
    adapter = write_adapter(tmp_path / "code", base_model_name_or_path=str(tmp_path / "gone"))
    tokenizer = AutoTokenizer.from_pretrained(math)
    tokenizer.pad_token = None
    tokenizer.save_pretrained(math)
    pool = open_pool(read_metadata(str(math), {"code": adapter}))
    for part in (pool.config, pool.tokenizer, pool.generation_config):
        part.save_pretrained(tmp_path / "out")
    written = [file.read_text() for file in (tmp_path / "out").iterdir()]
    notes = [note.text for note in pool.notes]
    assert str(tmp_path) not in "".join([*written, *notes, str(pool.config.to_dict())])
    assert any("code knows its base by another name" in note for note in notes)
    assert pool.tokenizer.pad_token == tiny.EOS
