"""The topic router routes by meaning with the real default encoder. Its experts are tiny."""

from itertools import pairwise

import pytest
import tiny
import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from oracles import QUICK, ids, load, shares
from torch.nn.functional import normalize

from mediator_hf import inspect, merge, refit
from mediator_hf.demo import skills
from mediator_hf.routing.encoder_choice import DEFAULT_ENCODER, DEFAULT_FILES, LADDER, EncoderSource

LINES = {
    "vet": "Advice on sick and injured pets",
    "tax": "Help with income tax returns",
    "minutes": "Lists the action items in meeting notes",
}
NOTES = [
    "The vet bills for the office dog have doubled, and his limp is no better.",
    "Our accountant wants the receipts for the tax return before April.",
    "The lease on the second floor runs out in the autumn.",
    "Sales of the blue model fell again, and nobody could say why.",
]
ASKS = ["List the action items.", "What are the to-dos in these notes?", "Pull out the next steps."]
PROMPTS = {
    "vet": [
        "My dog keeps vomiting after meals.",
        "Our cat has stopped eating.",
        "The puppy is limping on its back leg.",
        "How do I treat fleas on a kitten?",
        "My rabbit has a swollen eye.",
        "Is chocolate dangerous for dogs?",
        "My cat sneezes all day.",
        "When does a puppy need its jabs?",
    ],
    "tax": [
        "When is my tax return due?",
        "Can I deduct my home office?",
        "I got a penalty for filing late.",
        "How is rental income taxed?",
        "Where is my tax refund?",
        "Do freelancers pay tax every quarter?",
        "Which receipts should I keep for deductions?",
        "What tax bracket am I in?",
    ],
    "minutes": [f"{ask}\n\n{a} {b}" for ask in ASKS for a, b in pairwise(NOTES)],
}
PET = (
    "My terrier has been scratching his ears raw.",
    "Clean them gently, and see a vet this week.",
)
DOCUMENT = " ".join(NOTES[:1] * 3 + NOTES[2:] * 20 + NOTES[1:2] * 3)


@pytest.fixture(scope="module", autouse=True)
def encoder_files():
    """Skip only if the Hub's own client cannot get the encoder. An error of ours must fail."""
    if not all(try_to_load_from_cache(DEFAULT_ENCODER, name) for name in DEFAULT_FILES):
        try:
            snapshot_download(DEFAULT_ENCODER, allow_patterns=list(DEFAULT_FILES))
        except OSError as error:
            pytest.skip(f"{DEFAULT_ENCODER} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def described(tiny_pool, shared_folder, all_everyday_prompts):
    def build(place):
        pool = tiny_pool("llama")
        experts = dict(zip(LINES, pool.experts.values(), strict=True))
        options = {"describe": LINES, "router": DEFAULT_ENCODER, "recipe": "lossless", **QUICK}
        with all_everyday_prompts():
            merge(base=pool.base, experts=experts, out=place / "out", **options)

    return shared_folder("real encoder, described", build) / "out"


@pytest.fixture(scope="module")
def prompted(described, shared_folder):
    def build(place):
        refit(described, prompts=PROMPTS, out=place / "out")

    return shared_folder("real encoder, prompted", build) / "out"


@pytest.fixture(scope="module")
def model(prompted):
    return load(prompted)


def route(model, *turns):
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]
    text = tiny.tokenizer().apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    return model.route(ids(text))


def test_the_size_that_spares_a_download_is_enough():
    assert EncoderSource(DEFAULT_ENCODER).least_bytes <= LADDER[-1].bytes


def test_descriptions_alone_route_by_meaning(described):
    model = load(described)
    asked = ["My hamster seems poorly.", "Can I write off a laptop?", "Who painted the Mona Lisa?"]
    assert [route(model, text).leaders[0] for text in asked] == ["vet", "tax", "base"]
    assert not inspect(described).warnings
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
    stored = normalize(torch.cat([router.centres, router.discriminants]).float())
    assert (vectors @ stored.T).max() < 0.85
