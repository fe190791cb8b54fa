"""Sequences packed into a row give what each gives alone."""

import pytest
import tiny
import torch
from oracles import (
    MIXED,
    NAMES,
    PROMPTS,
    assert_packed_rows_match,
    batch,
    blend,
    close,
    ids,
    load,
    packed_row,
    slow,
    stock_experts,
    with_random_deltas,
)

from mediator_hf import RouteError

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "mixtral", slow("qwen2")])
@pytest.mark.parametrize("encoding", ["whole", "int4", slow("sparse")])
def test_each_sequence_is_its_stock_blend(tiny_merge, tiny_pool, tmp_path, family, encoding):
    folder, experts = tiny_merge("lossless", family), stock_experts(tiny_pool(family))
    if encoding != "whole":
        base = tiny.base_model(family)
        folder, experts = with_random_deltas(folder, tmp_path / "copy", encoding, base)
    assert_packed_rows_match(load(folder), experts)


def test_the_router_reads_each_sequence(lossless_model):
    route = lossless_model.route(**packed_row())
    assert len(set(route.leaders)) == 3
    close(route.weights, lossless_model.route(**batch()).weights, 1e-6)
    alone = torch.cat([lossless_model(ids(prompt)).logits for prompt in PROMPTS], dim=1)
    close(lossless_model(**packed_row()).logits, alone)
    ends = torch.tensor([ids(prompt).shape[1] for prompt in PROMPTS]).cumsum(0) - 1
    close(lossless_model(**packed_row(), route=route).logits[:, ends], alone[:, ends])


@pytest.mark.parametrize("kept", [1, 30, torch.tensor([40, 0, 3])])
def test_the_head_follows_the_positions_that_it_is_given(lossless_model, kept):
    every = lossless_model(**packed_row(), route=MIXED).logits
    expected = every[:, -kept:] if isinstance(kept, int) else every[:, kept]
    close(lossless_model(**packed_row(), route=MIXED, logits_to_keep=kept).logits, expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_several_padded_rows(lossless_model, tiny_pool, side):
    rows, experts = [packed_row(), packed_row(PROMPTS[:2])], stock_experts(tiny_pool("llama"))
    rows = [row | {"attention_mask": torch.ones_like(row["input_ids"])} for row in rows]
    pad = torch.nn.utils.rnn.pad_sequence
    inputs = {key: pad([row[key][0] for row in rows], True, 0, side) for key in rows[0]}
    prompts, real = [*PROMPTS, *PROMPTS[:2]], inputs["attention_mask"].bool()
    by_row = ["math"] * 3 + ["qa"] * 2
    for route, meant in ((["math", "qa"], by_row), ([*MIXED, "qa", "math"],) * 2):
        alone = [blend(experts, r)(ids(p)).logits[0] for p, r in zip(prompts, meant, strict=True)]
        close(lossless_model(**inputs, route=route).logits[real], torch.cat(alone))
    with pytest.raises(RouteError, match="3 rows"):
        lossless_model(**inputs, route=MIXED)


def test_answers_are_hidden_from_the_router(lossless_model):
    answers = [ids(tiny.prompts(name, 9, seed=3)[0] * 4) for name in NAMES[::-1]]
    sequences = [torch.cat([ids(p), a], dim=1) for p, a in zip(PROMPTS, answers, strict=True)]
    labels = [sequence.clone() for sequence in sequences]
    for row, prompt in zip(labels, PROMPTS, strict=True):
        row[:, : ids(prompt).shape[1]] = -100
    alone = [lossless_model(s, labels=row).logits for s, row in zip(sequences, labels, strict=True)]
    assert not torch.allclose(alone[0], lossless_model(sequences[0]).logits, atol=1e-2)
    positions = torch.cat([torch.arange(sequence.shape[1]) for sequence in sequences])[None]
    inputs = {"input_ids": torch.cat(sequences, dim=1), "position_ids": positions}
    close(lossless_model(**inputs, labels=torch.cat(labels, dim=1)).logits, torch.cat(alone, dim=1))
    # As a flattening collator writes them when everything is scored.
    flattened = inputs["input_ids"].masked_fill(positions == 0, -100)
    close(lossless_model(**inputs, labels=flattened).logits, lossless_model(**inputs).logits)


def test_padding_is_never_seen_whatever_its_positions(lossless_model):
    tokens, mask = torch.arange(10, 18)[None], torch.tensor([[0, 1, 1, 1, 0, 1, 1, 1]])
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3]])
    found = lossless_model(tokens, mask, positions, route=["math", "qa"]).logits
    for part, route in ((slice(1, 4), "math"), (slice(5, 8), "qa")):
        alone = lossless_model(tokens[:, part], position_ids=positions[:, part], route=route)
        close(found[:, part], alone.logits)
    with pytest.raises(RouteError, match="inside a sequence"):
        lossless_model(tokens, mask, torch.tensor([[0, 0, 1, 2, 9, 3, 0, 1]]), route="qa")


def test_positions_that_merely_repeat_are_not_packing(lossless_model, tiny_pool):
    tokens = torch.arange(10, 18)[None]
    inputs = {"attention_mask": torch.ones_like(tokens), "position_ids": tokens // 2 - 5}
    expected = load(tiny_pool("llama").experts["qa"])(tokens, **inputs).logits
    close(lossless_model(tokens, **inputs, route="qa").logits, expected)
