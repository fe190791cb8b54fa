"""A model card gives the one sentence that says what its model is for."""

import pytest

from mediator_hf.checkpoints.descriptions import card_description
from mediator_hf.checkpoints.sources import locate

TRAINER_CARD = """# my-run

This model is a fine-tuned version of [a/b](https://huggingface.co/a/b) on an unknown dataset.
It achieves the following results on the evaluation set:
- Loss: 1.2

## Model description

More information needed
"""


@pytest.mark.parametrize(
    ("card", "line"),
    [
        ("---\ndescription: Answers billing questions for shops.\n---\nSome other words here.", 0),
        ("# Title\n\n![badge](x.png)\n\nAnswers **billing**\nquestions for [shops](a/b). More.", 0),
        (
            "```\nnot this line of code\n```\n<!-- nor this long comment -->\n"
            + "Answers billing questions for shops.",
            0,
        ),
        (TRAINER_CARD + "\nAnswers billing\x1b questions\x07 for shops.", 0),
        ("---\ndescription: [a, b, c, d]\n---\n", None),
        (TRAINER_CARD, None),
        ("<!--" * 25_000, None),
        ("\n" * 100_000, None),
        ("\udcff is not UTF-8 text", None),
        (None, None),
    ],
    ids=range(10),
)
def test_a_card_gives_its_first_sentence_of_prose(card, line, tmp_path):
    if card is not None:
        (tmp_path / "README.md").write_text(card, errors="surrogateescape")
    expected = None if line is None else "Answers billing questions for shops."
    assert card_description(locate(str(tmp_path))) == expected


@pytest.mark.parametrize(
    "line",
    [
        "Answers questions on U.S. Federal tax law.",
        "Answers tax questions for people in the U.S.",
        "Explains non-U.S. Visa rules (e.g. The Schengen code) to Ph.D. students.",
        "Support for Acme Inc. Routers, modems etc. and their firmware.",
        "Writes like Dr. Seuss or J. R. R. Tolkien.",
        "Writes servers in Node.js.",
        "It is fine-tuned on a medical dataset.",
        "A fine-tuned version of lab/Base-7B for drafting contracts.",
        "Répond aux questions de droit fiscal.",
    ],
)
def test_a_description_is_one_whole_sentence(line, tmp_path):
    card = f"This is a LoRA adapter. {line} It achieves the following results:"
    (tmp_path / "README.md").write_text(card, encoding="utf-8")
    assert card_description(locate(str(tmp_path))) == line


@pytest.mark.parametrize(
    "sentence",
    [
        "This model is a fine-tuned version of Zorro on an unknown dataset.",
        "This model is a finetuned version of [lab/base](https://a.b/c) on the generator dataset.",
        "It achieves the following results on the evaluation set:",
        "This is a LoRA adapter for Llama-3.2-1B-Instruct.",
        "This repository contains the weights of our fine tuned Mistral 7B model.",
        "This is a merge of pre-trained language models created using mergekit.",
        "This model was trained using AutoTrain. For more information, please visit AutoTrain.",
        "Trained for 3 epochs with a learning rate of 2e-4. Released under the MIT license.",
        "This model card has been generated automatically. You should probably proofread it.",
    ],
)
def test_a_sentence_that_could_be_about_any_model_is_passed_over(sentence, tmp_path):
    (tmp_path / "README.md").write_text(f"---\ndescription: '{sentence}'\n---\n{sentence}")
    assert card_description(locate(str(tmp_path))) is None
    (tmp_path / "README.md").write_text(f"{sentence}\n\nIt translates recipes into French.")
    assert card_description(locate(str(tmp_path))) == "It translates recipes into French."


def test_a_long_sentence_is_cut_between_words(tmp_path):
    (tmp_path / "README.md").write_text("refunds " * 10_000)
    assert card_description(locate(str(tmp_path))) == " ".join(["refunds"] * 37)
