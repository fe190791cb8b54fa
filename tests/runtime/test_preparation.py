"""A route's lead expert decides the form, end tokens and settings, whatever its coefficients."""

import pytest
import speaking
import torch
from oracles import close, load
from speaking import MEMBERS, answers, asked, chat, encoded, own_prompt, stock, with_ends
from transformers import DynamicCache, GenerationConfig

from mediator_hf import Route, export

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.fixture(scope="module")
def model():
    return load(speaking.merged())


def led_by(lead, coefficients):
    names = list(dict.fromkeys([lead, *coefficients]))
    return Route(names, torch.tensor([[coefficients.get(name, 0.0) for name in names]]), [0])


def test_the_lead_need_not_have_the_largest_coefficient(model):
    messages = chat("math")
    # The weights are qa's, but the form and the repetition penalty are code's.
    settings = {"repetition_penalty": 1.8, "no_repeat_ngram_size": 0}
    expected = answers(stock("qa"), encoded(own_prompt("code", messages)), **settings)
    assert answers(model, asked(messages), route=led_by("code", {"qa": 1.0})) == expected
    assert answers(model, asked(messages), route="qa") != expected


def test_a_route_that_is_passed_back_keeps_its_leads(model):
    inputs = asked(chat("code"), chat("math"))
    route = model.route(**inputs)
    assert route.leaders == [reason.leader for reason in route.reasons] == ["code", "math"]
    assert answers(model, inputs, route=route) == answers(model, inputs)


@pytest.mark.parametrize(
    "other",
    [led_by("base", {"chat": 0.5}), led_by("base", {"chat": 1.0, "qa": -0.25})],
    ids=["rescaled", "with a negative part"],
)
def test_a_cache_is_kept_only_for_the_same_coefficients(model, other):
    inputs, cache = encoded("12 + 34 and 56"), DynamicCache(config=model.config)
    scored = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 2}
    with torch.no_grad():
        first = led_by("base", {"chat": 1.0})
        model(inputs["input_ids"][:, :-1], past_key_values=cache, route=first)
    found = model.generate(**inputs, past_key_values=cache, route=other, **scored)
    close(found.logits, model.generate(**inputs, route=other, **scored).logits)


def test_an_export_ends_and_samples_as_the_merge_does(tmp_path):
    ends = [[10 + number] for number, _ in enumerate(MEMBERS)]
    # A value that the owner has changed wins over the experts' own.
    folder = with_ends(speaking.merged(), tmp_path / "merged", ends, repetition_penalty=1.3)
    export(folder, expert={"code": 2, "qa": 1}, out=tmp_path / "export")
    exported = GenerationConfig.from_pretrained(tmp_path / "export")
    assert (exported.eos_token_id, exported.repetition_penalty) == ([11], 1.3)
    inputs = encoded(own_prompt("code", chat("code")))
    expected = answers(load(folder), inputs, route={"code": 2, "qa": 1})
    assert answers(load(tmp_path / "export"), inputs) == expected
