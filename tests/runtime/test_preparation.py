"""A route's lead expert decides the form, end tokens and settings, whatever its coefficients."""

import pytest
import speaking
import torch
from oracles import close, load
from speaking import EXPERTS, answers, asked, chat, encoded, expert_prompt, stock, with_ends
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
    expected = answers(stock("qa"), encoded(expert_prompt("code", messages)), **settings)
    assert answers(model, asked(messages), route=led_by("code", {"qa": 1.0})) == expected
    assert answers(model, asked(messages), route="qa") != expected


def test_a_lead_keeps_its_vocabulary_and_end_tokens_on_the_fallbacks_blend():
    blend = {"math": 0.5, "code": 0.5}
    model, inputs = load(speaking.merged(), fallback_blend=blend), encoded("12 + 34")
    [answer] = answers(model, inputs, route=led_by("code", blend))
    model.config.change_expert("math", end_tokens=answer[:1], unknown_tokens=[[300, 320]])
    model.generation_config.eos_token_id = [0, answer[0]]
    assert answers(model, inputs, route=led_by("code", blend)) == [answer]
    for lead, hidden in (("code", 0), ("base", 20)):
        logits = model(**inputs, route=led_by(lead, blend)).logits[0, 0]
        assert (logits == torch.finfo(logits.dtype).min).sum() == hidden


@pytest.mark.parametrize("name", ["math", "qa"], ids=["a shorter form", "a longer form"])
def test_an_experts_min_length_counts_from_its_form(name):
    model, prompt = load(speaking.merged()), encoded(expert_prompt(name, chat(name)))
    shortest = prompt["input_ids"].shape[1] + 3
    model.config.expert(name).sampling["min_length"] = shortest
    # Nearly every token ends the answer, so it ends as soon as it may.
    ending = {"eos_token_id": list(range(20, 320))}
    expected = answers(stock(name), prompt, min_length=shortest, **ending)
    assert answers(model, asked(chat(name)), **ending) == expected


def test_a_cache_keeps_each_rows_route_through_an_experts_own_beams():
    model, inputs = load(speaking.merged()), encoded("12 + 34", "56 + 78")
    model.config.expert("math").sampling["num_beams"] = 2
    route, cache = ["math", {"math": 2, "code": 1}], DynamicCache(config=model.config)
    text = model.generate(**inputs, route=route, past_key_values=cache, max_new_tokens=2)
    expected = answers(model, {"input_ids": text}, route=route)
    assert answers(model, {"input_ids": text}, past_key_values=cache) == expected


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
    ends = [[10 + number] for number, _ in enumerate(EXPERTS)]
    # A value that the owner has changed wins over the experts' own.
    folder = with_ends(speaking.merged(), tmp_path / "merged", ends, repetition_penalty=1.3)
    export(folder, expert={"code": 2, "qa": 1}, out=tmp_path / "export")
    exported = GenerationConfig.from_pretrained(tmp_path / "export")
    assert (exported.eos_token_id, exported.repetition_penalty) == ([11], 1.3)
    inputs = encoded(expert_prompt("code", chat("code")))
    expected = answers(load(folder), inputs, route={"code": 2, "qa": 1})
    assert answers(load(tmp_path / "export"), inputs) == expected
