"""The default router routes by meaning with the real default encoder. Its experts are tiny."""

import pytest
import tiny
import torch
from oracles import load, shares
from real_encoder import (
    LINES,
    NOTES,
    PET,
    PROMPTS,
    described_merge,
    messages,
    prompted_merge,
    routes,
)

from mediator_hf import inspect, refit
from mediator_hf.demo import skills
from mediator_hf.routing.encoder_choice import DEFAULT_ENCODER, LADDER, EncoderSource
from mediator_hf.runtime.conversation_routing import MAX_TURNS, directions
from mediator_hf.runtime.conversations import Prompt

DOCUMENT = " ".join(NOTES[:1] * 3 + NOTES[2:] * 20 + NOTES[1:2] * 3)
RASH = "My dog has a rash on his belly, what can I put on it?"
TAXES = "Income tax is due in January, and late returns are fined. The allowance fell this year."
REMINDER = "<system-reminder>The todo list is empty. Do not mention this.</system-reminder>"
WRAPPED = {
    "passages": f"Context:\n[1] {TAXES}\n[2] {NOTES[1]}\n\nQuestion: {RASH}",
    "search results": f"{RASH}\n\nHere are some search results:\n{TAXES}",
    "note": f"{RASH}\n\n<system-reminder>The user's tax plan is Pro.</system-reminder>",
    "email": f"Subject: help\n\nDear team,\n\n{RASH}\n\nKind regards,\nAnna Berg\nTax adviser",
    "quotation": f'My friend asked "When is my tax return due?" but my question differs. {RASH}',
    "ruled out": f"This is not about my tax return. {RASH}",
    "middle of a paragraph": f"{TAXES} {NOTES[0]} {RASH} {NOTES[2]} {TAXES}",
    "middle of a long turn": f"{DOCUMENT * 3}\n\nQuestion: {RASH}\n\n{DOCUMENT * 3}",
}


@pytest.fixture(scope="module")
def described(all_everyday_prompts):
    return described_merge(all_everyday_prompts)


@pytest.fixture(scope="module")
def prompted(described):
    return prompted_merge(described)


@pytest.fixture(scope="module")
def model(prompted):
    return load(prompted)


def route(model, *turns):
    return routes(model, [turns])


def test_the_size_that_spares_a_download_is_enough(described):
    assert EncoderSource(DEFAULT_ENCODER).least_bytes <= LADDER[-1].bytes


def test_descriptions_alone_route_by_meaning(described):
    model = load(described)
    asked = ["My hamster seems poorly.", "Can I write off a laptop?", "Who painted the Mona Lisa?"]
    assert [route(model, text).leaders[0] for text in asked] == ["vet", "tax", "base"]
    assert not [text for text in inspect(described).warnings if "budget of 60" not in text]
    assert "Apache License" in (described / "LICENSE-router.txt").read_text()


@pytest.mark.parametrize(
    ("leader", "turns"),
    [
        ("vet", PET[:1]),
        ("tax", ["Does the government want a cut of what I make from my lodger?"]),
        ("tax", ["wen is teh tax retrun deu"]),
        ("vet", [*PET, "How much will that cost?"]),
        ("vet", [*PET, "On Friday?", "Friday is fine.", "Thanks. Anything else I should do?"]),
        ("tax", [*PET, "Thanks. Also, I have missed the deadline for my tax return."]),
        ("tax", [*PET, "Is a pension taxed as income?", "Mostly, yes.", "Why?"]),
        ("base", [*PET, "Who won the football World Cup in 2010?"]),
        ("base", ["What is the capital of France?"]),
        ("base", ["Write a limerick about a lighthouse."]),
        ("base", ["Wo ist der nächste Bahnhof?"]),
        ("base", ["hello"]),
    ],
    ids=lambda value: value if isinstance(value, str) else value[-1][:20],
)
def test_a_conversation_reaches_its_expert_and_no_other(model, leader, turns):
    assert shares(route(model, *turns))[leader] == 1


@pytest.mark.parametrize(
    "layout",
    ["Make a list of the action items in this.\n\n{}", "{}\n\nWhat are this meeting's next steps?"],
)
def test_an_instruction_outranks_the_subject_of_a_long_document(model, layout):
    assert route(model, layout.format(DOCUMENT)).leaders == ["minutes"]


@pytest.mark.parametrize("kind", WRAPPED)
def test_a_request_is_found_in_its_wrapper(model, kind):
    [reason] = route(model, WRAPPED[kind]).reasons
    assert reason.leader == "vet" and "rash" in reason.read


@pytest.mark.parametrize("count", [1, MAX_TURNS + 1])
@pytest.mark.parametrize("note", [REMINDER, " \n"])
def test_a_clients_notes_are_no_new_request(model, note, count):
    turns = [PROMPTS["tax"][0], "In April.", RASH, *["One moment.", note] * count]
    [reason] = route(model, *turns).reasons
    assert (reason.leader, reason.turn) == ("vet", 2)


def test_a_blank_turn_falls_back(model):
    assert routes(model, ["", " \n\t"]).leaders == ["base", "base"]


def test_a_result_on_another_subject_leaves_the_route_with_the_caller(model):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "search"}}]}
    sent = [*messages(RASH), call, {"role": "tool", "content": PROMPTS["tax"][0]}]
    tokenizer = tiny.tokenizer()
    written = tokenizer.apply_chat_template(sent, tokenize=False, add_generation_prompt=True)
    ids = tokenizer.encode(written)
    found = model.route_prompts([Prompt(ids, sent), Prompt(ids)])
    torch.testing.assert_close(found.probabilities, routes(model, [RASH] * 2).probabilities)


def test_neighbours_in_a_batch_do_not_move_a_route(model):
    asked = [RASH, "", [*PET, "Why?"], WRAPPED["passages"], "hello", PROMPTS["tax"][0], RASH]
    together, alone = routes(model, asked), [routes(model, [each]) for each in asked]
    assert list(together.reasons) == [each.reasons[0] for each in alone]
    probabilities = torch.cat([each.probabilities for each in alone])
    torch.testing.assert_close(together.probabilities, probabilities, atol=1e-4, rtol=0)


def test_a_route_says_what_was_read(model):
    [reason] = route(model, *PET, "How much will that cost?").reasons
    assert (reason.turn, reason.fell_back) == (0, False)
    assert "scratching" in reason.read and "follow it up" in reason.why


def test_the_reported_examples_work(model, prompted):
    examples = inspect(prompted).router.examples
    assert [route(model, examples[name]).leaders[0] for name in LINES] == [*LINES]


def test_an_expert_gets_no_example_that_only_shares_its_nouns(described, tmp_path):
    queries = [prompt for prompt, _ in skills.examples("sql", 30, 0)[0]]
    lines = {"minutes": "SQL"}
    report = refit(described, prompts={"minutes": queries}, describe=lines, out=tmp_path)
    assert report.router.held_out("minutes").share > 0.9
    assert report.router.examples.get("minutes") in (None, "SQL")


def test_no_stored_direction_is_a_prompt(model):
    router = model.router
    vectors = router.place(router.encoder([*PROMPTS["vet"], *PROMPTS["tax"]]))
    stored = directions(torch.cat([router.centroids, router.weights[:, 0, : router.size]]))
    assert (vectors @ stored.T).max() < 0.85


def test_a_misspelt_request_is_shown_as_it_was_typed(model):
    typed = ["wehn is my incmoe txa retrun due", "my pupy keeps scrathcing his eras"]
    found = routes(model, [[text] for text in typed])
    assert found.leaders == ["tax", "vet"]
    assert [reason.read for reason in found.reasons] == typed
