"""The report and the card say what a user would find of a router."""

import json
import re

import published
import pytest
import tiny
from oracles import NAMES, load
from paths import FORMATS
from published import cells, read_card
from routers import chances

from mediator_hf import inspect, refit
from mediator_hf.repository.report.router_report import Rate, RouterReport
from mediator_hf.routing.rewording import template_numbers
from mediator_hf.runtime.conversations import Conversation

FORMAT_1 = FORMATS / "1"


@pytest.fixture
def source(tiny_merge):
    return tiny_merge("lossless")


@pytest.mark.parametrize(("hits", "total"), [(0, 10), (3, 7), (81, 263), (40, 40)])
def test_the_interval_ends_where_the_score_test_rejects(hits, total):
    low, high = Rate(hits, total).interval
    assert low < high and low <= hits / total + 1e-9 <= high + 2e-9
    for end in (low, high):
        assert (hits / total - end) ** 2 == pytest.approx(
            3.8415 * end * (1 - end) / total, 1e-4, 1e-9
        )


@pytest.mark.parametrize("fillings", [("cat", "dog", "up"), ("猫", "it is so", "so is the end")])
def test_prompts_that_fill_one_template_are_held_out_together(fillings):
    def numbers(*frames):
        texts = [frame.format(word) for frame in frames for word in fillings]
        return template_numbers([Conversation((("user", text),)) for text in texts])

    assert numbers("Spell {} aloud.", "Do translate: {}") == [0, 0, 0, 1, 1, 1]
    assert numbers("{}を翻訳して。", "{}の意味は何ですか") == [0, 0, 0, 1, 1, 1]
    # Holding out the only template would leave nothing to learn from.
    assert numbers("Please spell {} out loud.") == [0, 1, 2]


def warnings(kind="trained", fallback="base", confusion=None, **fields):
    report = RouterReport(
        kind=kind, bytes=0, fallback=fallback, confusion=confusion or {}, **fields
    )
    return {(note.kind, *note.experts): note.text for note in report.warnings()}


def test_only_the_confusable_pair_is_named():
    confusion = {"a": {"a": 14, "b": 6}, "b": {"b": 20}, "c": {"c": 19, "a": 1}}
    [(key, note)] = warnings(confusion=confusion, alike=[("a", "c")]).items()
    assert key == ("confusable", "a", "b") and "30% of a's go to b" in note


def test_going_to_a_fallback_with_no_prompts_is_falling_back():
    assert [*warnings(fallback="chat", confusion={"a": {"a": 10, "chat": 10}})] == [
        ("falls_back", "a")
    ]


def test_a_remedy_names_only_options_that_the_router_takes():
    figures = {"confusion": {"a": {"a": 5, "base": 5}}, "off_topic": {"a": 6, "base": 4}}
    topic, published_router = (
        " ".join(warnings(kind, **figures).values()) for kind in ("trained", "mlp")
    )
    for option in ("--describe", "--prompts base="):
        assert option in topic and option not in published_router


def test_the_remedy_for_experts_that_get_the_same_prompts_works(source, tmp_path):
    def confusable(report):
        return report.find("confusable")

    same = {"math": tiny.prompts("math", 12), "code": tiny.prompts("math", 12, seed=3)}
    [warning] = confusable(refit(source, prompts=same, replace=True, out=tmp_path / "same"))
    assert warning.experts == ("math", "code") and "system prompt" in warning.text
    told = {
        name: [
            [
                {"role": "system", "content": f"You are the {name} desk."},
                {"role": "user", "content": text},
            ]
            for text in texts
        ]
        for name, texts in same.items()
    }
    assert not confusable(refit(tmp_path / "same", prompts=told, out=tmp_path / "told"))


def test_a_rate_that_rests_on_a_system_prompt_says_so(source, tmp_path, all_everyday_prompts):
    system = {"role": "system", "content": "You are the code desk."}
    told = [[system, {"role": "user", "content": t}] for t in tiny.prompts("math", 20, 3)]
    with all_everyday_prompts():
        report = refit(source, prompts={"code": told}, replace=True, out=tmp_path / "told")
    [warning] = report.find("needs_system")
    assert warning.experts == ("code",) and report.router.held_out("code").share > 0.9
    assert "reach it without that" in warning.text
    assert "of everyday prompts that have it" in warning.text
    assert (
        warning.text
        in refit(tmp_path / "told", describe={"qa": "Why"}, out=tmp_path / "b").warnings
    )


def test_repeats_of_a_prompt_are_held_out_as_one(source, tmp_path):
    texts = tiny.prompts("qa", 12)
    repeats = [variant for text in texts for variant in (text, text.upper(), f"{text} !")]
    longer = [
        [
            {"role": "user", "content": text},
            {"role": "assistant", "content": "Yes."},
            {"role": "user", "content": "Go on."},
        ]
        for text in texts
    ]
    report = refit(source, prompts={"qa": [*repeats, *longer]}, out=tmp_path)
    assert report.router.held_out("qa").total == len(texts)


@pytest.mark.parametrize("recipe", ["lossless", "paper"])
def test_each_expert_has_both_rates_with_intervals(recipe, tiny_merge):
    folder = tiny_merge(recipe)
    router = json.loads((folder / "report.json").read_text())["router"]
    lines, card = str(inspect(folder)).splitlines(), cells(read_card(folder))
    assert lines[0].startswith("expert")
    for name, line in zip(NAMES, lines[2:], strict=False):
        rates = re.findall(r"(\d+)% \((\d+) to (\d+)\) of (\d+)", line)
        for rate, counts in zip(
            rates, (router["confusion"][name], router["off_topic"]), strict=True
        ):
            share, low, high, total = map(int, rate)
            assert total == sum(counts.values()) >= 8 and low <= share <= high
            assert share == pytest.approx(100 * counts.get(name, 0) / total, abs=0.51)
        expected = [name, *("{}% ({} to {}) of {}".format(*rate) for rate in rates)]
        assert expected in [[row[0], row[1], row[-1]] for row in card]


def test_the_published_routers_off_topic_rate_is_what_a_user_would_find():
    folder = published.merged("paper")
    # Of two experts, one always has the half that this router asks for.
    assert inspect(folder).router.taken("base").hits == 0
    assert "only 0% of the everyday prompts fall back" in read_card(folder)
    assert load(folder).router.kind == "mlp"


def test_the_card_leads_with_purposes_and_examples_that_arrive(with_encoder, tmp_path, capsys):
    lines = {"qa": "What is the weather like today?", "math": "12 + 7 = 19"}
    refit(with_encoder, describe=lines, out=tmp_path)
    card = read_card(tmp_path)
    assert re.search(r"\n# .*\n\n\| Expert \| What it is for \|", card)
    rows = cells(card)[1:4]
    for name, row in zip(NAMES, rows, strict=True):
        assert row[:2] == [name, lines.get(name, "-")]
    assert rows[1] == ["code", "-", "-"]
    examples = {name: example for name, _, example in rows if example != "-"}
    found = chances(tmp_path, [*examples.values()])
    assert [max(found, key=lambda n: found[n][row]) for row in range(len(examples))] == [*examples]
    code = published.snippet(card).replace("path/to/this-model", str(tmp_path))
    capsys.readouterr()
    exec(code.replace("trust_remote_code=True", "trust_remote_code=False"), {})
    assert capsys.readouterr().out.startswith(str([*examples][:1]))
    assert "No prompt wrapper is stored" in card


@pytest.mark.parametrize("recipe", ["auto", "paper", "btx", "wemoe"])
def test_a_format_1_report_opens_with_its_own_figures(recipe):
    saved, report = (
        json.loads((FORMAT_1 / recipe / "report.json").read_text()),
        inspect(FORMAT_1 / recipe),
    )
    assert all(note in str(report) for note in [*saved["notes"], *saved["warnings"]])
    assert "off-topic" not in str(report)
    if saved["router"]:
        assert json.loads(report.to_json())["router"]["confusion"] == saved["router"]["confusion"]
