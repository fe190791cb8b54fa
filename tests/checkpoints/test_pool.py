"""A pool reads each input exactly as transformers would load it."""

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from mediator_hf.checkpoints import meta_model, open_pool, read_metadata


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
