"""Share merges of tiny experts whose router reads with the real default encoder."""

from itertools import pairwise

import pytest
import tiny
from huggingface_hub import snapshot_download, try_to_load_from_cache
from oracles import QUICK, batch
from sharing import shared_folder

from mediator_hf import merge, refit
from mediator_hf.routing.encoder_choice import DEFAULT_ENCODER, DEFAULT_FILES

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


def require_encoder():
    """Skip only if the Hub's own client cannot get the encoder. An error of ours must fail."""
    if not all(try_to_load_from_cache(DEFAULT_ENCODER, name) for name in DEFAULT_FILES):
        try:
            snapshot_download(DEFAULT_ENCODER, allow_patterns=list(DEFAULT_FILES))
        except OSError as error:
            pytest.skip(f"{DEFAULT_ENCODER} cannot be downloaded: {error}")


def described_merge(all_everyday_prompts):
    """Return a merge that knows its experts by their `LINES`. Its inputs are in `../pool`."""
    require_encoder()

    def build(place):
        pool = tiny.make_pool(place / "pool", names=LINES, layers=1)
        # The encoder is dozens of times as large as a tiny model.
        options = {"describe": LINES, "router": DEFAULT_ENCODER, "budget": 60, **QUICK}
        with all_everyday_prompts():
            merge(base=pool.base, experts=pool.experts, out=place / "out", **options)

    return shared_folder("real encoder, described", build) / "out"


def prompted_merge(described):
    """Return the `described` merge once it has also learnt the `PROMPTS`."""

    def build(place):
        refit(described, prompts=PROMPTS, out=place / "out")

    return shared_folder("real encoder, prompted", build) / "out"


def messages(turns):
    """Return the messages of one text, or of a dialogue that starts with the user's."""
    turns = [turns] if isinstance(turns, str) else turns
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]


def routes(model, conversations):
    """Route the conversations in one batch, from their token ids."""
    write = tiny.tokenizer().apply_chat_template
    texts = [write(messages(c), tokenize=False, add_generation_prompt=True) for c in conversations]
    return model.route(**batch(texts))
