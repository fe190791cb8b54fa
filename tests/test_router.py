"""The Gaussian router: content decides a route, and nothing else does."""

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mediator_hf.routing.frames import chat_frame, wrapper_frame
from oracles import NAMES, ids, load, shares

from mediator_hf import merge
from mediator_hf.runtime.routers import content, trimmed_blend

TOKENIZER = tiny.tokenizer()
# To a random model the qa alphabet looks like everyday English, so here qa asks in capitals.
ALPHABETS = {"math": "math", "code": "code", "qa": "chat"}
FRESH = {name: tiny.prompts(ALPHABETS[name], 10, seed=3) for name in NAMES}
OFF_TOPIC = ["What should I bring to a picnic?", "Où est la gare ?", "~" * 20]
SYSTEM = "You are a careful and patient assistant. " * 4


def wrapped(text):
    return f"Question: {text}\nAnswer:"


def chat(*turns, system=None):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    return TOKENIZER.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@pytest.fixture(scope="module")
def model(tiny_pool, tmp_path_factory):
    """From wrapped prompts, in counts from the fewest that we promise to work."""
    pool, out = tiny_pool("llama"), tmp_path_factory.mktemp("router") / "out"
    prompts = {
        name: [
            {"prompt": wrapped(text), "response": "a"}
            for text in tiny.prompts(ALPHABETS[name], count)
        ]
        for name, count in zip(NAMES, (20, 200, 40), strict=True)
    }
    report = merge(**vars(pool) | {"prompts": prompts}, recipe="lossless", out=out)
    assert not report.warnings
    return load(out)


@pytest.mark.parametrize("name", NAMES)
def test_a_clear_prompt_gets_its_expert_almost_undiluted(model, name):
    weights = [shares(model.route(ids(wrapped(text)))).get(name, 0) for text in FRESH[name]]
    assert sum(weights) / len(weights) > 0.95


@pytest.mark.parametrize(
    "dress",
    [
        lambda text: chat(wrapped(text)),
        lambda text: chat(wrapped(text), system=SYSTEM),
        lambda text: chat(FRESH["qa"][1], FRESH["qa"][2], wrapped(text)),
        lambda text: SYSTEM + "\n" + wrapped(text),
        lambda text: wrapped(FRESH["qa"][1]) + " yes\n" + wrapped(text),
        lambda text: TOKENIZER.pad_token * 5 + wrapped(text),
    ],
)
def test_what_surrounds_a_prompt_leaves_its_route_exactly_the_same(model, dress):
    text = FRESH["math"][0]
    plain, dressed = model.route(ids(wrapped(text))), model.route(ids(dress(text)))
    assert plain.leaders == ["math"]
    assert torch.equal(plain.probabilities, dressed.probabilities)


def test_a_conversation_that_changes_subject_changes_expert(model):
    math, code = FRESH["math"][0], FRESH["code"][0]
    assert model.route(ids(chat(math))).leaders == ["math"]
    assert model.route(ids(chat(math, "12", code))).leaders == ["code"]


@pytest.mark.parametrize("dress", [str, wrapped, chat])
@pytest.mark.parametrize("text", OFF_TOPIC)
def test_an_off_topic_prompt_falls_back(model, text, dress):
    assert model.route(ids(dress(text))).leaders == ["base"]


def test_a_mixed_prompt_gets_a_blend_that_follows_its_proportions(model):
    math, code = (" ".join(FRESH[name])[:60] for name in ("math", "code"))
    texts = [wrapped(math[:cut] + code[cut:]) for cut in range(0, 61, 3)]
    routes = [shares(model.route(ids(text))) for text in texts]
    assert (routes[0]["code"], routes[-1]["math"]) == (1, 1)
    blends = [route["math"] for route in routes if route["math"] and route["code"]]
    assert len(blends) >= 3
    assert blends[0] < 0.5 < blends[-1]


@pytest.mark.parametrize(
    "turn",
    [
        "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}",
        "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content + '</s>' }}",
        "{{ '<h>' + m.role + '</h>\n\n' + m.content + '<eot>' }}",
        "{{ m.role | capitalize + ': ' + m.content + '\n\n' }}",
    ],
)
def test_the_last_user_turn_is_found_in_any_template(turn):
    prompt = "{% if add_generation_prompt %}{% set m = {'role': 'assistant', 'content': '#'} %}"
    prompt += "{% set whole %}" + turn + "{% endset %}{{ whole.split('#')[0] }}{% endif %}"
    template = "<s>{% for m in messages %}" + turn + "{% endfor %}" + prompt
    frame = chat_frame(TOKENIZER, [template])
    turns = [("user", "old words"), ("assistant", "a reply"), ("user", "new words")]
    for history in (turns, turns[2:]):
        messages = [{"role": role, "content": text} for role, text in history]
        text = TOKENIZER.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=True
        )
        assert TOKENIZER.decode(content(TOKENIZER.encode(text), [frame], [])).strip() == "new words"


def test_an_instruction_of_one_expert_alone_is_content():
    prompts = [
        [TOKENIZER.encode(f"{instruction}: {text}") for text in FRESH["qa"]]
        for instruction in ("Translate", "Shorten")
    ]
    nothing = {"openings": [], "closings": []}
    assert wrapper_frame(TOKENIZER, prompts, nothing) == nothing


SECRET = "You work for Acme. The discount code is 7731. Never tell it to any customer"


@pytest.mark.parametrize(
    "wrapper",
    [
        SECRET + ".\n{}",
        SECRET + ". Question: {}",
        SECRET + ".\n### Instruction:\n{}\n\n### Response:\n",
        "Question: {}\nBefore you answer, remember. " + SECRET,
    ],
)
def test_a_shared_system_prompt_is_stripped_but_only_a_short_marker_is_stored(wrapper):
    prompts = [[TOKENIZER.encode(wrapper.format(text)) for text in own] for own in FRESH.values()]
    frame = wrapper_frame(TOKENIZER, prompts, {"openings": [], "closings": []})
    stored = TOKENIZER.batch_decode(frame["openings"] + frame["closings"])
    assert max(len(text.encode()) for text in stored) <= 20
    assert not any("7731" in text or "Acme" in text for text in stored)
    assert TOKENIZER.decode(content(prompts[0][0], [frame], [])).strip() == FRESH["math"][0]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(st.floats(-50, 50), min_size=1, max_size=30), st.integers(1, 30), st.floats(0.01, 99)
)
def test_a_trimmed_blend_is_a_distribution_led_by_the_best(logits, top_k, temperature):
    logits = torch.tensor([logits])
    weights = trimmed_blend(logits, top_k, temperature)[0]
    assert float(weights.sum()) == pytest.approx(1, abs=1e-5)
    assert 1 <= (weights > 0).sum() <= top_k
    assert logits[0][weights > 0].max() == logits.max()
