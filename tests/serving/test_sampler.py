"""A batch picks for each row what transformers' processors and torch.multinomial pick for it."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from mediator_hf import OptionError
from mediator_hf.serving.engines.engine import Generation
from mediator_hf.serving.engines.transformers.sampler import Sampler, next_tokens
from mediator_hf.serving.engines.transformers.sequence import Sequence

CPU, VOCABULARY = torch.device("cpu"), 40
# They are in generate()'s order, and the last four apply only when sampling.
STOCK = {
    "sequence_bias": transformers.SequenceBiasLogitsProcessor,
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "no_repeat_ngram_size": transformers.NoRepeatNGramLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
SETTINGS = st.fixed_dictionaries(
    {"do_sample": st.sampled_from([True, True, False])},
    optional={
        "sequence_bias": st.just([[[3], 4.0], [[5], -2.0]]),
        "repetition_penalty": st.sampled_from([0.5, 3.0]),
        "no_repeat_ngram_size": st.integers(1, 2),
        "temperature": st.sampled_from([0.3, 2.0]),
        "top_k": st.sampled_from([1, 3, 10, 1000]),
        "top_p": st.sampled_from([0.0, 0.4, 0.9]),
        "min_p": st.sampled_from([0.2, 1.0]),
    },
)
PROMPTS = st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=8)


def sampler(chosen, prompt=(1,), seed=0):
    generation = Generation(list(prompt), None, 9, [], chosen, [], seed)
    return Sampler(Sequence(generation, CPU, lambda output: None), CPU)


def alone(chosen, prompt, seed, steps):
    """Return the tokens that generate() would pick from the scores [steps, vocabulary]."""
    ids, generator = torch.tensor([prompt]), torch.Generator().manual_seed(seed)
    names = list(STOCK)[: None if chosen["do_sample"] else -4]
    for scores in steps[:, None]:
        for name in filter(chosen.__contains__, names):
            scores = STOCK[name](chosen[name])(ids, scores)
        drawn = torch.multinomial(scores.softmax(-1), 1, generator=generator)
        ids = torch.cat([ids, drawn if chosen["do_sample"] else scores.argmax(1, True)], dim=1)
    return ids[0, len(prompt) :].tolist()


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(SETTINGS, PROMPTS, st.integers(0, 99)), min_size=1, max_size=5))
def test_a_seeded_row_picks_what_it_would_alone(rows):
    unseeded = sampler({"do_sample": True, "top_k": 7}, seed=None)
    samplers = [unseeded, *(sampler(*row) for row in rows)]
    generator = torch.Generator().manual_seed(len(rows))
    scores = 2 * torch.randn(4, len(samplers), VOCABULARY, generator=generator)
    _, *found = zip(*(next_tokens(samplers, step.clone()) for step in scores), strict=True)
    for number, row in enumerate(rows):
        assert list(found[number]) == alone(*row, scores[:, number + 1])


def test_rows_without_a_seed_draw_apart_and_in_proportion():
    samplers = [sampler({"do_sample": True}, seed=None) for _ in range(1000)]
    samplers[0].sequence.generator.manual_seed(0)
    tokens = next_tokens(samplers, torch.tensor([0.7, 0.3, 0]).log().repeat(1000, 1))
    assert [tokens.count(token) for token in range(3)] == pytest.approx([700, 300, 0], rel=0.15)


def test_a_row_fails_alone():
    drawing = {"do_sample": True, "top_k": 3, "top_p": 0.5}
    samplers = [
        sampler(drawing | {"suppress_tokens": list(range(VOCABULARY))}),
        sampler(drawing | {"temperature": 1e-40}),
        sampler(drawing | {"sequence_bias": [[[VOCABULARY], 1.0]]}),
        sampler(drawing | {"temperature": 1e300}),
        sampler(drawing),
    ]
    scores = 9.0 * torch.arange(VOCABULARY).repeat(len(samplers), 1)
    banned, overflowed, unknown, _, good = next_tokens(samplers, scores)
    assert isinstance(banned, OptionError) and isinstance(overflowed, OptionError)
    assert isinstance(unknown, ValueError) and good == VOCABULARY - 1
    with pytest.raises(ValueError, match="top_k"):
        sampler({"do_sample": True, "top_k": -1})
