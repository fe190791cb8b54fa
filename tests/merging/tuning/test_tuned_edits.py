"""Every edit keeps a tuned topic right, or says that it must be tuned again."""

import mixes
import pytest
import tiny
from oracles import ids, load
from stored import read_config

from mediator_hf import OptionError, add, cli, evaluate, inspect, refit, remove, score_routes, tune

LEGAL = tiny.prompts("chat", 1, seed=9)[0]


def topic_of(folder, text=LEGAL):
    return load(folder).route(ids(text)).topics[0]


def dropped(report):
    return {note.experts[0] for note in report.find("dropped_mix") if note.is_warning}


def users_of(expert):
    stored = read_config(mixes.tuned())["mixes"].items()
    return {topic for topic, mix in stored if expert in (mix["lead"], *mix["coefficients"])}


def test_removing_an_expert_drops_the_mixes_that_it_was_in(tmp_path):
    report = remove(mixes.tuned(), expert="code", out=tmp_path / "out")
    assert "legal" in users_of("code") == dropped(report)
    left = {"math", "legal"} - users_of("code")
    assert read_config(tmp_path / "out")["mixes"].keys() == report.topics.keys() == left
    assert topic_of(tmp_path / "out") != "legal" and "legal" not in report.router.confusion


@pytest.mark.parametrize(("name", "left"), [("topic:math", "legal"), ("legal", "math")])
def test_a_mix_can_be_removed_alone(tmp_path, name, left):
    report = remove(mixes.tuned(), expert=name, out=tmp_path / "out")
    assert list(report.topics) == [left] and len(report.experts) == 3 and not dropped(report)
    assert (topic_of(tmp_path / "out") == "legal") == (left == "legal")
    with pytest.raises(OptionError, match="only a tuned topic"):
        remove(mixes.tuned(), expert="topic:qa", out=tmp_path / "other")


def test_a_barred_expert_does_not_stay_in_the_earlier_mix(tmp_path):
    options = {"tasks": {"math": mixes.rows("math", "45")}, "without": ["qa"], "steps": 1}
    assert "math" in users_of("qa")
    with pytest.raises(OptionError, match=r"math has qa in it, .* --expert topic:math"):
        tune(mixes.tuned(), out=tmp_path / "out", **options)
    remove(mixes.tuned(), expert="topic:math", out=tmp_path / "dropped")
    tune(tmp_path / "dropped", out=tmp_path / "out", max_new_tokens=4, **options)
    assert "qa" not in str(read_config(tmp_path / "out")["mixes"].get("math"))


def test_adding_keeps_the_mixes_and_replacing_drops_them(tmp_path, no_self_check):
    source, quick = mixes.merge_options()["experts"]["qa"], {"allow_distant": True}
    quick |= {"source": source, "prompts": tiny.prompts("sql", 20)}
    add(mixes.tuned(), expert="sql", out=tmp_path / "added", **quick)
    before, after = (load(folder) for folder in (mixes.tuned(), tmp_path / "added"))
    assert topic_of(tmp_path / "added") == "legal"
    assert after(ids("1"), route="legal").logits.equal(before(ids("1"), route="legal").logits)
    report = add(mixes.tuned(), expert="code", replace=True, out=tmp_path / "replaced", **quick)
    assert dropped(report) == users_of("code") and topic_of(tmp_path / "replaced") != "legal"
    with pytest.raises(OptionError, match="has a tuned topic called legal"):
        add(mixes.tuned(), expert="legal", out=tmp_path / "clash", **quick)


def test_refit_teaches_a_new_topic_as_it_does_an_expert(tmp_path):
    asked = "Who may sign the contract for the house?"
    assert topic_of(mixes.tuned(), asked) != "legal"
    report = refit(
        mixes.tuned(),
        corrections=[{"prompt": asked, "expert": "legal"}],
        prompts={"legal": tiny.prompts("chat", 40)},
        describe={"legal": "questions of law"},
        out=tmp_path / "out",
    )
    assert topic_of(tmp_path / "out", asked) == topic_of(tmp_path / "out") == "legal"
    assert report.topics == inspect(mixes.tuned()).topics
    assert "legal.jsonl" not in (tmp_path / "out" / "recipe.yaml").read_text()
    prompts = mixes.merge_options()["prompts"]
    with pytest.raises(OptionError, match=r"a new router needs .* for legal too"):
        refit(mixes.tuned(), router="centre", prompts=prompts, out=tmp_path / "other")


def test_a_changed_form_of_the_lead_is_warned_of(tmp_path):
    prompts = {"math": tiny.prompts("math", 20)}
    report = refit(mixes.tuned(), prompts=prompts, template="Q: {prompt}\nA:", out=tmp_path / "out")
    assert [note.experts for note in report.find("stale_mix")] == [("math",)]


def test_a_copy_with_changed_weights_keeps_the_mixes_but_not_their_gains(tmp_path):
    model = load(mixes.tuned())
    model.get_input_embeddings().weight.data += 0.01
    model.save_pretrained(tmp_path)
    assert read_config(tmp_path)["mixes"] == read_config(mixes.tuned())["mixes"]
    assert (
        not inspect(tmp_path).topics and "exact_match" not in (tmp_path / "README.md").read_text()
    )


def test_routes_and_scores_name_the_topic(capsys):
    [row] = score_routes(mixes.tuned(), [{"prompt": LEGAL, "expert": "legal"}]).rows
    assert row.right and row.runner_up != "legal"
    assert cli.main(["route", str(mixes.tuned()), LEGAL]) == 0
    assert "\ntopic legal, with confidence" in capsys.readouterr().out
    tasks = {"legal": mixes.rows("chat", "23", count=3), "qa": mixes.rows("qa", "23", count=3)}
    found = evaluate(mixes.tuned(), tasks=tasks, route={"qa": "topic:legal"}, max_new_tokens=4)
    assert [task.routes for task in found.tasks.values()] == [{"legal": 3}] * 2
    assert [score.value for score in found.scores("exact_match").values()] == [100, 100]
