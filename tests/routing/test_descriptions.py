"""One line for each expert, given or taken from its card, can take the place of prompts."""

import shutil

import hub_stand_in
import pytest
import tiny
from oracles import QUICK, load
from routers import beside_router, nearest, recipe_of

from mediator_hf import OptionError, add, dry_run, inspect, merge, refit
from mediator_hf.cli import main
from mediator_hf.compression.expert import ExpertCompressor
from mediator_hf.job.batches import split_samples
from mediator_hf.options import load_options

LINES = {"math": "12 + 7 = 19, 3 * 4 - 5", "code": "(); {[]} <_>. ::#"}

pytestmark = pytest.mark.usefixtures("no_self_check")


@pytest.fixture(scope="module")
def models(tiny_pool):
    pool = tiny_pool("llama")
    return {"base": pool.base, "experts": {name: pool.experts[name] for name in LINES}}


@pytest.fixture(scope="module")
def described(models, tmp_path_factory):
    """Return the folder, and the prompts that each expert was calibrated on."""
    out, seen = tmp_path_factory.mktemp("described") / "out", {}
    calibrate = ExpertCompressor._calibrate

    def watched(expert):
        samples = split_samples(expert.job, expert.name)[0]
        seen[expert.name] = [tiny.tokenizer().decode(sample.prompt) for sample in samples[:20]]
        return calibrate(expert)

    flags = [f"--base={models['base']}", f"--budget={beside_router(0.2)}", f"--out={out}"]
    flags += ["--calibration-tokens=64", r"--template=Ticket: {prompt}\nReply:"]
    flags += [f"--expert={name}={path}" for name, path in models["experts"].items()]
    flags += [f"--describe={name}={line}" for name, line in LINES.items()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ExpertCompressor, "_calibrate", watched)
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
    assert [(entry.description, entry.fidelity) for entry in report.experts] == [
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
        return [note.experts for note in report.find("confusable")]

    same = refit(described[0], describe={"code": LINES["math"]}, out=tmp_path / "same")
    assert confusable(same) == [("math", "code")]
    mended = refit(
        tmp_path / "same",
        prompts={"code": tiny.prompts("code", 12)},
        describe={"code": LINES["code"]},
        out=tmp_path / "new",
    )
    assert confusable(mended) == []


def test_a_hub_experts_card_supplies_the_line(models, tmp_path):
    card = {"README.md": f"Sums such as {LINES['math']}".encode()}
    with hub_stand_in.running(tmp_path / "home") as hub:
        hub.add("lab/math", models["experts"]["math"], **card)
        experts = models["experts"] | {"math": "lab/math"}
        options = models | {"experts": experts, "prompts": {"code": tiny.prompts("code", 12)}}
        report = merge(**options, **QUICK, recipe="lossless", out=tmp_path / "out")
    line = "Sums such as 12 + 7 = 19, 3 4 - 5"
    assert report.experts[0].description == recipe_of(tmp_path / "out")["describe"]["math"] == line
    assert [note.experts for note in report.find("described")] == [("math",)]
    assert nearest(load(tmp_path / "out"), [line]) == ["math"]
    report = refit(tmp_path / "out", describe={"math": "sums"}, out=tmp_path / "better")
    assert not report.find("described")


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
