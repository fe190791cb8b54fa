"""forward() without route=: no answer chooses its scorer, and no cached prefix fixes a route.

The oracles are stock models with blended weights, on the routes of prompts written out here.
"""

import copy

import pytest
import speaking
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import GREEDY, NAMES, PROMPTS, batch, blend, close, ids, load, shares, stock_experts
from paths import FORMATS
from transformers import DynamicCache, StaticCache

from mediator_hf import RouteError
from mediator_hf.runtime import scoring

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

MATH, CODE, QA = PROMPTS
# Long enough to turn a router that read them.
ANSWERS = {name: " ".join(tiny.prompts(name, 3, seed=3)) for name in NAMES}
SENTENCES = [f"{MATH}?", f" {ANSWERS['qa'][:50]}!", f" {QA}\n", "123 45+6"]
FORMAT_1 = FORMATS / "1"


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module", params=["centre", "encoder", "paper", "gaussian 1", "paper 1"])
def model(request):
    if request.param.endswith("1"):
        recipe = "paper" if "paper" in request.param else "auto"
        return load(FORMAT_1 / recipe, dtype=torch.float32)
    if request.param == "encoder":
        # The kernel rounds a pass of one token in its own way, which would look like a leak.
        return load(request.getfixturevalue("with_encoder"), fast_kernels=False)
    return request.getfixturevalue("lossless_model" if request.param == "centre" else "paper_model")


def joined(pieces):
    return torch.cat([ids(piece) for piece in pieces], dim=1)


def turn(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def on_route_of(model, prompt, text, **options):
    return model(text, route=model.route(prompt), **options)


def assert_answers_follow_prompts(model, pieces, logits):
    """`pieces` are prompts and answers by turns."""
    text = joined(pieces)
    for count in range(1, len(pieces), 2):
        prompt, stop = joined(pieces[:count]), joined(pieces[: count + 1]).shape[1]
        answer = slice(prompt.shape[1] - 1, stop)
        close(logits[:, answer], on_route_of(model, prompt, text).logits[:, answer])


@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(st.text("ae1+(). \n?", min_size=2, max_size=30), st.booleans())
def test_no_logit_of_bare_text_depends_on_a_later_token(model, start, labelled):
    texts = [joined([start, answer]) for answer in ANSWERS.values()]
    first, *others = (model(text, labels=text if labelled else None).logits for text in texts)
    for other in others:
        close(other[:, : ids(start).shape[1]], first[:, : ids(start).shape[1]])


def test_each_sentence_is_scored_by_the_experts_of_the_text_before_it(lossless_model, tiny_pool):
    model, experts, text = lossless_model, stock_experts(tiny_pool("llama")), joined(SENTENCES)
    reads = [joined(SENTENCES[:count]).shape[1] for count in range(1, 5)]
    routes = [model.route(text[:, :read]) for read in (0, *reads)]
    assert len({route.leaders[0] for route in routes}) > 1
    layers = {"output_hidden_states": True}
    stock = [blend(experts, shares(route))(text, **layers) for route in routes]
    chosen = [sum(read <= place + 1 for read in reads) for place in range(text.shape[1])]
    logits = torch.stack([stock[n].logits[:, place] for place, n in enumerate(chosen)], 1)
    states = torch.stack([stock[n].hidden_states[1][:, place] for place, n in enumerate(chosen)], 1)
    output = model(text, labels=text, **layers)
    close((output.logits, output.hidden_states[1]), (logits, states))
    close(output.loss, torch.nn.functional.cross_entropy(logits[0, :-1], text[0, 1:]))
    for kept in (1, 12, torch.tensor([30, 0, 3])):
        expected = logits[:, -kept:] if isinstance(kept, int) else logits[:, kept]
        close(model(text, logits_to_keep=kept).logits, expected)


def test_attentions_are_those_of_each_positions_route(tiny_merge):
    model, text = load(tiny_merge("lossless"), attn_implementation="eager"), joined(SENTENCES)
    found, first = model(text, output_attentions=True).attentions, ids(SENTENCES[0]).shape[1] - 1
    for prompt, rows in ((text[:, :0], slice(first)), (text, slice(-1, None))):
        expected = on_route_of(model, prompt, text, output_attentions=True).attentions
        close(found[2][:, :, rows], expected[2][:, :, rows])


def test_each_answer_of_a_chat_is_scored_on_the_route_of_its_own_prompt(model):
    system = "<|im_start|>system\nBe kind. Be brief.<|im_end|>\n"
    pieces = [system + turn(MATH), ANSWERS["code"] + "<|im_end|>\n", turn(ANSWERS["qa"]), MATH]
    text = joined(pieces)
    logits = model(text).logits
    assert_answers_follow_prompts(model, pieces, logits)
    close(model(text, labels=text).logits, logits)
    prompt = ids(pieces[0])
    close(model(prompt).logits, on_route_of(model, prompt, prompt).logits)


@pytest.mark.parametrize("expert", ["math", "code"], ids=["wrapper", "another template"])
def test_an_experts_own_form_marks_its_prompt(expert):
    model, messages = load(speaking.merged()), speaking.chat(expert)
    pieces = [speaking.expert_prompt(expert, messages), f" {ANSWERS['qa']}. {ANSWERS['qa']}"]
    assert model.route(ids(pieces[0])).leaders == [expert]
    answer = slice(ids(pieces[0]).shape[1] - 1, None)
    expected = speaking.stock(expert)(joined(pieces)).logits
    close(model(joined(pieces)).logits[:, answer], expected[:, answer])


def test_masked_labels_mark_each_prompt(model):
    pieces = [MATH, " " + ANSWERS["code"], " " + ANSWERS["qa"] * 2, " " + MATH]
    masked = [
        ids(piece).fill_(-100) if n % 2 == 0 else ids(piece) for n, piece in enumerate(pieces)
    ]
    logits = model(joined(pieces), labels=torch.cat(masked, dim=1)).logits
    assert_answers_follow_prompts(model, pieces, logits)


def test_padding_neighbours_and_packing_change_nothing(model):
    texts = ["".join(SENTENCES), turn(CODE) + ANSWERS["math"], QA]
    alone = [model(ids(text)).logits[0] for text in texts]
    for side in ("left", "right"):
        inputs = batch(texts, side)
        close(model(**inputs).logits[inputs["attention_mask"].bool()], torch.cat(alone))
    real = inputs["attention_mask"].bool()
    for pad in (0, 1):
        unmasked = inputs["input_ids"].masked_fill(~real, pad)
        close(model(unmasked).logits[real], torch.cat(alone))
    positions = torch.cat([torch.arange(len(logits)) for logits in alone])[None]
    close(model(joined(texts), position_ids=positions).logits[0], torch.cat(alone))


def test_a_long_text_takes_a_bounded_number_of_passes(paper_model, monkeypatch):
    monkeypatch.setattr(scoring, "MOST_ROUTES", 2)
    text, passes = ids("? ".join(tiny.prompts("math", 8) + tiny.prompts("qa", 8))), []
    hook = paper_model.backbone.lm_head.register_forward_hook(lambda *_: passes.append(1))
    try:
        logits = paper_model(text).logits
    finally:
        hook.remove()
    assert 2 < len(passes) <= 2 + len(paper_model.config.expert_names)
    close(paper_model(text[:, :200]).logits[:, :-1], logits[:, :199])


def test_gradients_reach_the_centre_through_every_pass(paper_model):
    model, text = copy.deepcopy(paper_model), joined([SENTENCES[0], " ae"])
    cut, weight = ids(SENTENCES[0]).shape[1] - 1, model.backbone.model.layers[0].mlp.up_proj.weight
    with torch.enable_grad():
        first, second = (on_route_of(model, text[:, :n], text).logits[0] for n in (0, cut + 1))
        logits = torch.cat([first[:cut], second[cut:-1]])
        losses = (
            torch.nn.functional.cross_entropy(logits, text[0, 1:]),
            model(text, labels=text).loss,
        )
        close(*(torch.autograd.grad(loss, weight) for loss in losses))


PREFIXES = {
    "chat": ("<|im_start|>system\nAB CD<|im_end|>\n", turn(ANSWERS["math"])),
    "bare": (f"{QA}\n", f"{ANSWERS['math']}? {ANSWERS['math']}"),
}


@pytest.mark.parametrize("kind", PREFIXES)
def test_a_cached_prefix_gives_the_answer_of_no_cache(model, kind):
    prefix, rest = map(ids, PREFIXES[kind])
    text, filled = torch.cat([prefix, rest], dim=1), DynamicCache(config=model.config)
    model(prefix, past_key_values=filled)
    logits = model(rest, past_key_values=(cache := copy.deepcopy(filled))).logits
    close(logits, model(text).logits[:, prefix.shape[1] :])
    expected = model.generate(text, **GREEDY)
    for place in range(text.shape[1], expected.shape[1]):
        assert logits[0, -1].argmax() == expected[0, place]
        logits = model(expected[:, place, None], past_key_values=cache).logits
    assert torch.equal(model.generate(text, past_key_values=filled, **GREEDY), expected)


def test_a_turn_that_is_fed_token_by_token_is_routed(lossless_model):
    model, (prefix, rest) = lossless_model, (ids(PREFIXES["chat"][0]), ids(turn(MATH)))
    model(prefix, past_key_values=(cache := StaticCache(config=model.config, max_cache_len=99)))
    logits = [model(token[None], past_key_values=cache).logits for token in rest.T]
    close(logits[-1], model(torch.cat([prefix, rest], dim=1)).logits[:, -1:])


def test_the_tokens_of_a_cache_follow_its_rows_and_its_length(paper_model):
    model, inputs = paper_model, batch([MATH, CODE + CODE])
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    cache = model(**inputs, position_ids=positions, use_cache=True).past_key_values
    cache.reorder_cache(torch.tensor([1, 0]))
    cache.crop(-3)
    rest = ids(ANSWERS["qa"]).expand(2, -1)
    text = torch.cat([inputs["input_ids"].flip(0)[:, :-3], rest], dim=1)
    mask, count = (text != 1).long(), rest.shape[1]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(rest, mask, positions[:, -count:], past_key_values=cache).logits
    close(logits, model(text, mask, positions).logits[:, -count:])


def test_new_tokens_that_cannot_follow_a_caches_route_are_refused(paper_model):
    model, (prefix, rest) = paper_model, map(ids, PREFIXES["bare"])
    mask = torch.ones(1, prefix.shape[1] + rest.shape[1], dtype=torch.long)
    cache = model(prefix, use_cache=True).past_key_values
    with pytest.raises(RouteError, match="Pass the whole conversation"):
        model.generate(rest, attention_mask=mask, past_key_values=cache, **GREEDY)
    with pytest.raises(RouteError, match="cannot be routed"):
        model(inputs_embeds=torch.zeros(1, 3, 64), past_key_values=cache)
