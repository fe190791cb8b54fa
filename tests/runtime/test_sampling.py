"""Each row is sampled as its leading expert would be, unless the caller chose otherwise."""

import copy

import pytest
import speaking
import torch
from oracles import close, load
from speaking import (
    LENGTH,
    SYSTEMS,
    TOKENIZER,
    answers,
    asked,
    chat,
    encoded,
    expert_answer,
    expert_answers,
    expert_prompt,
    stock,
)
from transformers import GenerationConfig, pipeline

from mediator_hf import OptionError

CHOICES = [
    {},
    {"do_sample": False},
    {"do_sample": True},
    {"do_sample": True, "temperature": 1.0},
    {"do_sample": True, "top_k": 3, "min_p": 0.2},
    {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0},
]
SCORED = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}


@pytest.fixture(scope="module")
def model():
    return load(speaking.merged())


def first_draw(model, inputs, **options):
    """The probabilities with which each row's first token is drawn."""
    return model.generate(**inputs, **SCORED, **options).scores[0].softmax(-1)


@pytest.mark.parametrize("name", speaking.SAMPLING)
def test_the_experts_settings_matter(name):
    """Otherwise the comparisons below would prove nothing."""
    neutral = CHOICES[1] | CHOICES[-1]
    assert expert_answers(name, chat(name)) != expert_answers(name, chat(name), **neutral)


@pytest.mark.parametrize("choice", CHOICES, ids=str)
@pytest.mark.parametrize("name", SYSTEMS)
def test_a_row_has_its_experts_settings_under_the_callers(model, name, choice):
    inputs, expected = asked(chat(name)), expert_answers(name, chat(name), **choice)
    assert answers(model, inputs, **choice) == expected
    config = GenerationConfig(**LENGTH, **choice)
    before = config.to_dict()
    assert answers(model, inputs, generation_config=config) == expected
    assert config.to_dict() == before


def test_changes_to_the_models_own_config_are_choices():
    model, inputs = load(speaking.merged()), asked(chat("code"))
    copied = copy.deepcopy(model.generation_config)
    copied.update(**LENGTH)
    assert answers(model, inputs, generation_config=copied) == expert_answers("code", chat("code"))
    model.generation_config.repetition_penalty = 0.5
    assert answers(model, inputs) == expert_answers("code", chat("code"), repetition_penalty=0.5)


@pytest.mark.parametrize("choice", [*CHOICES, {"do_sample": True, "top_k": None}], ids=str)
def test_each_row_of_a_batch_is_drawn_as_it_would_be_alone(model, choice):
    def favour(ids, scores):
        return scores + torch.linspace(-2, 2, scores.shape[1])

    chats = {name: chat(name, 1 + index % 2) for index, name in enumerate(SYSTEMS)}
    options = choice | {"logits_processor": [favour]}
    together = first_draw(model, asked(*chats.values()), **options)
    for row, (name, messages) in zip(together, chats.items(), strict=True):
        alone = first_draw(stock(name), encoded(expert_prompt(name, messages)), **options)[0]
        if "do_sample" not in choice and name != "chat":
            alone = (alone == alone.max()).float()
        close(row, alone)


def test_greedy_rows_stay_greedy_beside_a_sampled_one(model):
    names = ["code", "chat", "qa"]
    drawn = answers(model, asked(*map(chat, names)), num_return_sequences=2)
    assert drawn[:2] == 2 * expert_answers("code", chat("code"))
    assert drawn[4:] == 2 * expert_answers("qa", chat("qa"))
    assert drawn[2] != drawn[3]
    with pytest.raises(OptionError, match="Pass do_sample="):
        answers(model, asked(*map(chat, names)), num_beams=2)


def test_allowed_tokens_outrank_one_rows_ban_on_them(model):
    # The prompt has this token, so qa's no_repeat_ngram_size bans it.
    start = TOKENIZER.convert_tokens_to_ids("<|im_start|>")
    only = {"prefix_allowed_tokens_fn": lambda *_: [start], "max_new_tokens": 2}
    assert answers(model, asked(chat("qa"), chat("code")), **only) == [[start, start]] * 2


def test_a_blend_has_its_leaders_settings(model):
    route, inputs = {"math": 0.4, "code": 0.6}, encoded("()()")
    expected = first_draw(model, inputs, route=route, repetition_penalty=1.8)
    close(first_draw(model, inputs, route=route), expected, 1e-7)
    assert not torch.allclose(
        first_draw(model, inputs, route=route, repetition_penalty=1.0), expected
    )


@pytest.mark.parametrize("at_start", [False, True], ids=["in the call", "in pipeline()"])
@pytest.mark.parametrize("choice", [{}, CHOICES[1], CHOICES[3], CHOICES[-1]], ids=str)
def test_a_pipeline_leaves_the_settings_to_the_expert(choice, at_start):
    generator = pipeline("text-generation", str(speaking.merged()), **(choice if at_start else {}))
    for name in SYSTEMS:
        expected = expert_answer(name, chat(name), **choice)
        torch.manual_seed(0)
        (output,) = generator(chat(name), **LENGTH, **({} if at_start else choice))
        reply = output["generated_text"][-1]["content"]
        assert reply == TOKENIZER.decode(expected, skip_special_tokens=True)
