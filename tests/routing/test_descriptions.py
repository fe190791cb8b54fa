"""Merging with one line for each expert, given or taken from its card, in place of prompts."""

import shutil

import hub_stand_in
import pytest
import tiny
from oracles import QUICK, load
from routers import beside_router, nearest, recipe_of

from mediator_hf import OptionError, add, dry_run, inspect, merge, refit
from mediator_hf.checkpoints.descriptions import card_description
from mediator_hf.checkpoints.sources import locate
from mediator_hf.cli import main
from mediator_hf.compression.member import Member
from mediator_hf.job.batches import split_samples
from mediator_hf.options import load_options

LINES = {"math": "12 + 7 = 19, 3 * 4 - 5", "code": "(); {[]} <_>. ::#"}
TRAINER_CARD = """# my-run

This model is a fine-tuned version of [a/b](https://huggingface.co/a/b) on an unknown dataset.
It achieves the following results on the evaluation set:
- Loss: 1.2

## Model description

More information needed
"""


@pytest.fixture(scope="module")
def models(tiny_pool):
    pool = tiny_pool("llama")
    return {"base": pool.base, "experts": {name: pool.experts[name] for name in LINES}}


@pytest.fixture(scope="module")
def described(models, tmp_path_factory):
    """The folder, and the prompts that each member was calibrated on."""
    out, calibrate, seen = tmp_path_factory.mktemp("described") / "out", Member._calibrate, {}

    def watched(member):
        samples = split_samples(member.job, member.name)[0]
        seen[member.name] = [tiny.tokenizer().decode(own.prompt) for own in samples[:3]]
        return calibrate(member)

    flags = [f"--base={models['base']}", f"--budget={beside_router(0.2)}", f"--out={out}"]
    flags += ["--calibration-tokens=64", r"--template=Ticket: {prompt}\nReply:"]
    flags += [f"--expert={name}={path}" for name, path in models["experts"].items()]
    flags += [f"--describe={name}={line}" for name, line in LINES.items()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Member, "_calibrate", watched)
        assert main(["merge", *flags]) == 0
    return out, seen


def test_descriptions_alone_give_a_router_and_calibrated_deltas(described):
    out, calibrated_on = described
    assert nearest(load(out), [*LINES.values()]) == [*LINES]
    assert calibrated_on["math"] != calibrated_on["code"]
    assert all(text.startswith("Ticket: ") for name in LINES for text in calibrated_on[name])
    assert load_options(out / "recipe.yaml").describe == LINES


def test_the_report_claims_no_figure_that_needs_prompts(described):
    report = inspect(described[0])
    assert report.router.accuracy is None
    assert [(own.description, own.fidelity) for own in report.experts] == [
        (line, None) for line in LINES.values()
    ]
    assert "No prompts of math, code were held out" in str(report)
    assert f"math: {LINES['math']}" in str(report)


def test_a_given_template_is_said_to_be_stored(described):
    card = (described[0] / "README.md").read_text()
    assert r'| math | "Ticket: {prompt}\\nReply:" |' in card
    assert any("wrappers of math, code are stored" in note for note in inspect(described[0]).notes)


def test_experts_that_are_described_alike_are_named_until_that_is_mended(described, tmp_path):
    def confusable(report):
        return [note.experts for note in report.warnings if note.kind == "confusable"]

    same = refit(described[0], describe={"code": LINES["math"]}, out=tmp_path / "same")
    assert confusable(same) == [("math", "code")]
    mended = refit(
        tmp_path / "same",
        prompts={"code": tiny.prompts("code")},
        describe={"code": LINES["code"]},
        out=tmp_path / "new",
    )
    assert confusable(mended) == []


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


def test_a_hub_experts_card_supplies_the_line(models, tmp_path):
    card = {"README.md": f"Sums such as {LINES['math']}".encode()}
    with hub_stand_in.running(tmp_path / "home") as hub:
        hub.add("lab/math", models["experts"]["math"], **card)
        experts = models["experts"] | {"math": "lab/math"}
        options = models | {"experts": experts, "prompts": {"code": tiny.prompts("code")}}
        report = merge(**options, **QUICK, recipe="lossless", out=tmp_path / "out")
    line = "Sums such as 12 + 7 = 19, 3 4 - 5"
    assert report.experts[0].description == recipe_of(tmp_path / "out")["describe"]["math"] == line
    assert [note.experts for note in report.notes if note.kind == "described"] == [("math",)]
    assert nearest(load(tmp_path / "out"), [line]) == ["math"]
    report = refit(tmp_path / "out", describe={"math": "sums"}, out=tmp_path / "better")
    assert not [note for note in report.notes if note.kind == "described"]


def test_an_added_expert_can_be_described_by_its_card(described, tiny_pool, tmp_path):
    source = shutil.copytree(tiny_pool("llama").experts["qa"], tmp_path / "qa")
    newcomer = {"expert": "qa", "source": source, "out": tmp_path / "out"}
    with pytest.raises(OptionError, match="or --describe qa="):
        add(described[0], **newcomer)
    (source / "README.md").write_text("ABC DEF GHI JKL")
    assert add(described[0], **newcomer).experts[-1].description == "ABC DEF GHI JKL"
    assert nearest(load(tmp_path / "out"), ["ABC DEF GHI JKL", *LINES.values()]) == ["qa", *LINES]


@pytest.mark.parametrize(
    "given",
    [
        {"describe": {"math": "sums"}},
        {"prompts": {"base": tiny.prompts("qa")}},
        {"router": "centre"},
    ],
)
def test_an_expert_with_nothing_to_route_by_is_named(given, models):
    with pytest.raises(OptionError, match=r"none for (math, )?code, and no card says"):
        dry_run(**models, **given, recipe="lossless")


def test_a_router_from_cards_must_fit_the_budget_too(models, tmp_path):
    expert = shutil.copytree(models["experts"]["math"], tmp_path / "math")
    options = {"base": models["base"], "experts": {"math": expert}, "budget": 0.03}
    dry_run(**options)
    (expert / "README.md").write_text("It solves sums and equations.")
    with pytest.raises(OptionError, match="too little for the router"):
        dry_run(**options)
