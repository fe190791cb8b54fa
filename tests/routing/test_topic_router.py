"""The topic router, reading with a tiny centre: content decides a route, and nothing else does."""

from dataclasses import replace

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import NAMES, QUICK, batch, ids, load, shares
from torch.nn.functional import normalize

from mediator_hf import merge, refit
from mediator_hf.routing.clusters import GROUP, group_sums
from mediator_hf.runtime.conversations import Conversation
from mediator_hf.runtime.excerpts import WINDOW, excerpts, known_words, with_repairs
from mediator_hf.runtime.gaussian_router import trimmed_blend
from mediator_hf.runtime.topic_router import SMALLEST_SHARE, blend, blend_towards_fallback
from mediator_hf.runtime.topic_tracking import FORM_LOGITS, form_logits

SEEDED = settings(max_examples=100, deadline=None, derandomize=True)
TOKENIZER = tiny.tokenizer()
# To a random model the qa alphabet looks like everyday English, so here qa asks in capitals.
ALPHABETS = {"math": "math", "code": "code", "qa": "chat"}
FRESH = {name: tiny.prompts(ALPHABETS[name], 10, seed=3) for name in NAMES}
# Other languages mean nothing to a random model, so they are tested with the real encoder.
OFF_TOPIC = ["What should I bring to a picnic?", "~" * 20]
SYSTEM = "You are a careful and patient assistant. " * 4


def wrapped(text):
    return f"Question: {text}\nAnswer:"


def chat(*turns, system=None):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    return TOKENIZER.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@pytest.fixture(scope="module")
def folder(tiny_pool, tmp_path_factory):
    """From wrapped prompts, in counts from the fewest that we promise to work."""
    pool, out = tiny_pool("llama"), tmp_path_factory.mktemp("router") / "out"
    prompts = {
        name: [wrapped(text) for text in tiny.prompts(ALPHABETS[name], count)]
        for name, count in zip(NAMES, (5, 200, 40), strict=True)
    }
    report = merge(**vars(pool) | {"prompts": prompts}, **QUICK, recipe="lossless", out=out)
    assert not report.warnings
    return out


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


@pytest.mark.parametrize("name", NAMES)
def test_a_clear_prompt_gets_its_expert_almost_undiluted(model, name):
    weights = [shares(model.route(ids(wrapped(text)))).get(name, 0) for text in FRESH[name]]
    assert sum(weights) / len(weights) > 0.95


@pytest.mark.parametrize(
    "dress",
    [
        lambda text: chat(wrapped(text)),
        lambda text: chat(wrapped(text), system=SYSTEM),
        lambda text: SYSTEM + "\n\n" + wrapped(text),
        chat,
        str,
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


@settings(SEEDED, max_examples=15)
@given(st.lists(st.text(max_size=60), min_size=1, max_size=4))
def test_any_conversation_gets_a_route_that_its_neighbours_do_not_move(model, turns):
    text = chat(*turns[: len(turns) - 1 + len(turns) % 2])
    alone, among = model.route(ids(text)), model.route(**batch([FRESH["code"][0] * 9, text]))
    assert torch.equal(alone.weights[0], among.weights[1])
    assert alone.reasons[0] == among.reasons[1]
    for values in (alone.weights, alone.probabilities):
        assert values.min() >= 0 and float(values.sum()) == pytest.approx(1, abs=1e-4)


def test_experts_that_differ_only_by_system_prompt_are_told_apart(folder, tmp_path):
    systems = {
        "math": "Be a pirate.\n\nSay arr.",
        "code": "Answer in 3 words, for Acme",
        "qa": None,
    }

    def row(name, text):
        told = [{"role": "system", "content": systems[name]}] if systems[name] else []
        return {"messages": [*told, {"role": "user", "content": text}]}

    prompts = {name: [row(name, text) for text in tiny.prompts("chat", 40)] for name in NAMES}
    refit(folder, prompts=prompts, replace=True, out=tmp_path / "out")
    model, text = load(tmp_path / "out"), FRESH["qa"][0]
    for name, system in systems.items():
        assert shares(model.route(ids(chat(text, system=system))))[name] == 1
    # As the templates of Gemma and Mistral pass it.
    assert model.route(ids(chat(f"{systems['math']}\n\n{text}"))).leaders == ["math"]
    assert b"pirate" not in b"".join(own.read_bytes() for own in (tmp_path / "out").iterdir())


@SEEDED
@given(st.integers(GROUP, 70), st.integers(1, 20), st.integers(0, 99))
def test_every_stored_centre_is_a_sum_of_several_prompts(count, most, seed):
    vectors = normalize(torch.randn(count, 128, generator=torch.Generator().manual_seed(seed)))
    members = group_sums(vectors, most) @ torch.linalg.pinv(vectors)
    torch.testing.assert_close(members, members.round(), atol=1e-3, rtol=0)
    assert members.round().sum(0).tolist() == [1] * count
    assert len(members) <= most and members.round().sum(1).min() >= GROUP


@pytest.mark.parametrize(
    ("others_wrapped", "form", "lead"),
    [
        (True, {"template": "chat"}, FORM_LOGITS),
        (True, {"template": "chat", "wrapper": "Q: {prompt}"}, -FORM_LOGITS),
        (True, {}, 0),
        (False, {"template": "chat"}, 0),
    ],
)
def test_a_form_counts_only_where_it_sets_a_general_expert_apart(model, others_wrapped, form, lead):
    first, *rest = model.router.topics
    topics, wrapped = [replace(first, general=True), *rest], NAMES[1:] * others_wrapped
    logits = form_logits(Conversation((), **form), topics, wrapped)
    assert (logits[0] - logits[1:]).tolist() == [lead] * 3 and logits.max() == 0


def test_similar_prompts_share_a_centre():
    kinds = torch.eye(16)[:3]
    noise = 0.1 * torch.randn(3 * GROUP, 16, generator=torch.Generator().manual_seed(0))
    centres = normalize(group_sums(normalize(kinds.repeat(GROUP, 1) + noise), 3))
    assert (centres @ kinds.T).amax(0).min() > 0.95


@SEEDED
@given(st.text(max_size=3 * WINDOW), st.integers(1, 50))
def test_a_turn_of_any_length_is_read_in_a_few_short_excerpts(text, repeats):
    found = [own.text for own in excerpts(text * repeats)]
    assert 1 <= len(found) == len(set(found)) <= 5
    assert max(map(len, found)) <= 2 * WINDOW + 1


@pytest.mark.parametrize("layout", ["{ask}\n\n{document}", "{document}\n{ask}"])
def test_an_instruction_at_either_end_is_read_alone(layout):
    text = layout.format(ask="Shorten this.", document="The tide came in. " * 500 + "It went out.")
    assert [own.text for own in excerpts(text) if own.apart] == ["Shorten this."]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("my pacrel", "my parcel"),
        ("my parrcel", "my parcel"),
        ("my prcl", "my parcel"),
        ("my parsel", "my parcel"),
        ("the Parcels", "the Parcels"),
        ("MY PACREL", "my parcel"),
        ("Pacrel lost", "parcel lost"),
        ("my PRCL at Parsel", "my PRCL at Parsel"),
        ("Zanzibar's 42", "Zanzibar's 42"),
    ],
)
def test_slips_of_spelling_are_repaired(typed, meant):
    words = known_words({"Ġthe": 0, "Ġparce": 1, "Ġparcel": 2, "cel": 3}, {"the": 0, "parcel": 1})
    read = with_repairs(excerpts(typed), words)
    assert [own.text for own in read] == list(dict.fromkeys([typed, meant]))


@SEEDED
@given(
    st.lists(st.floats(-50, 50), min_size=1, max_size=30),
    st.floats(-50, 50),
    st.integers(1, 30),
    st.floats(0.01, 99),
)
def test_a_blend_is_led_by_the_best_and_leaves_out_weak_experts(logits, floor, top_k, temperature):
    logits = torch.tensor(logits)
    weights = blend(logits, floor, top_k, temperature)
    assert float(weights.sum()) == pytest.approx(1, abs=1e-5)
    assert 1 <= (weights > 0).sum() <= top_k
    assert logits[weights.argmax()] == pytest.approx(float(logits.max()), abs=1e-3)
    assert ((logits <= floor) & (weights > 0)).sum() <= 1
    assert weights[weights > 0].min() >= SMALLEST_SHARE * 2 / max(2, top_k) - 1e-6


@pytest.mark.parametrize(
    ("fallback", "margin", "expected"),
    [
        ([0.5, 0.5, 0.0], 9.0, [1.0, 0.0, 0.0]),
        ([0.5, 0.5, 0.0], 2.0, [0.75, 0.25, 0.0]),
        ([0.0, 0.0, 1.0], 2.0, [1.0, 0.0, 0.0]),
        ([0.0, 0.5, 0.5], 2.0, [1.0, 0.0, 0.0]),
    ],
)
def test_only_an_expert_of_the_fallbacks_blend_is_moved_towards_it(fallback, margin, expected):
    assert (
        blend_towards_fallback(torch.eye(3)[0], torch.tensor(fallback), margin, 4.0).tolist()
        == expected
    )


@SEEDED
@given(
    st.lists(st.floats(-50, 50), min_size=1, max_size=30), st.integers(1, 30), st.floats(0.01, 99)
)
def test_a_trimmed_blend_is_a_distribution_led_by_the_best(logits, top_k, temperature):
    logits = torch.tensor([logits])
    weights = trimmed_blend(logits, top_k, temperature)[0]
    assert float(weights.sum()) == pytest.approx(1, abs=1e-5)
    assert 1 <= (weights > 0).sum() <= top_k
    assert logits[0][weights > 0].max() == logits.max()
