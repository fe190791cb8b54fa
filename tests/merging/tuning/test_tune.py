"""`tune` finds what answers a topic best, says when it cannot, and leaves all else alone."""

import json
from types import SimpleNamespace

import mixes
import pytest
import tiny
import torch
from mixes import rows
from oracles import batch, ids, load, slow
from paths import FORMATS
from stored import edited, read_config

import mediator_hf
from mediator_hf import DataError, OptionError, RepositoryError, cli, evaluate, inspect, tune
from mediator_hf.job.everyday import everyday_prompts
from mediator_hf.merging.tuning import judging, new_topics
from mediator_hf.merging.tuning.cost import memory_bytes
from mediator_hf.merging.tuning.folding import FoldingModel
from mediator_hf.merging.tuning.verdict import verdict
from mediator_hf.runtime.errors import MediatorError

QUICK = {"steps": 2, "max_new_tokens": 4}


def answer(model, topic, **options):
    prompt = ids(tiny.prompts(topic, 1, seed=9)[0])
    output = model.generate(prompt, max_new_tokens=4, do_sample=False, **options)
    return tiny.tokenizer().decode(output[0, prompt.shape[1] :], skip_special_tokens=True)


def written(path, given):
    path.write_text("".join(json.dumps(row) + "\n" for row in given))
    return path


def kinds(report):
    return {(note.kind, *note.experts) for note in report.details}


def test_new_prompts_get_the_better_answers_and_the_experts_stay_as_they_were():
    before, after = load(mixes.untuned()), load(mixes.tuned())
    assert [answer(before, topic) for topic in ("math", "code", "qa")] == ["10", "23", "45"]
    assert [answer(after, t) for t in ("math", "code", "qa", "chat")] == ["45", "23", "45", "23"]
    assert answer(after, "math", route="math") == "10"
    assert answer(after, "qa", route="legal") == answer(after, "qa", route="topic:legal") == "23"
    route = after.route(ids(tiny.prompts("chat", 1, seed=9)[0]))
    assert (route.topics, route.leaders) == (["legal"], ["code"]) and route.confidences[0] > 0.5
    # A topic keeps its own expert's form and end token, whoever has the largest coefficient.
    assert after.config.mixes["math"]["lead"] == "math"
    for path in mixes.untuned().glob("[em]*.safetensors"):
        assert path.read_bytes() == (mixes.tuned() / path.name).read_bytes()


def test_the_report_and_the_card_show_each_gain_and_nothing_of_the_rows():
    report = inspect(mixes.tuned(), verify=True)
    assert list(report.topics) == ["math", "legal"]
    score = report.topics["math"].score
    assert (score.metric, score.rows, score.before) == ("exact_match", 20, 0)
    assert 0 < score.gain.low < score.gain.value == score.after
    task = {"math": rows("math", "45", count=60)[40:]}
    found = evaluate(mixes.tuned(), tasks=task, max_new_tokens=4).scores("exact_match")["math"]
    assert score.gain.low <= found.value <= score.gain.high
    [note] = report.find("untuned")
    assert note.text.startswith("qa stays as it was: it answers all 20 held-out rows rightly")
    card = (mixes.tuned() / "README.md").read_text()
    assert f"| exact_match | 20 | 0.0 | {score.after} | +{score.after} " in card
    assert "(mixes.png)" in card and "likely to be smaller" in card
    assert f"exact_match from 0.0 to {score.after}" in str(report)
    published = "".join(
        p.read_text() for p in mixes.tuned().iterdir() if p.suffix in (".md", ".json", ".yaml")
    )
    assert not any(row["prompt"] in published for row in rows("math", "") + rows("chat", ""))


def test_learning_finds_a_mix_that_no_plain_candidate_equals(tmp_path, real_pictures):
    # Half of the responses are those of one expert, and half those of another.
    tasks = {"base": rows("chat", "10", "45", marked=False)}
    plain = tune(mixes.untuned(), tasks=tasks, out=tmp_path / "plain", steps=0).topics.get("base")
    report = tune(mixes.untuned(), tasks=tasks, out=tmp_path / "learnt", steps=8, max_experts=2)
    learnt = report.topics["base"]
    assert learnt.score is None and learnt.loss.after < (
        plain.loss.after if plain else learnt.loss.before
    )
    assert learnt.coefficients.keys() == {"math", "qa"}
    assert any(isinstance(given, list) for given in learnt.coefficients.values())
    assert not read_config(tmp_path / "learnt")["fallback_blend"]
    assert (tmp_path / "learnt" / "mixes.png").read_bytes().startswith(b"\x89PNG")


def test_rows_that_no_step_would_read_judge_the_mix(tmp_path):
    tasks = {"math": rows("math", "45", count=60)}
    entry = tune(mixes.untuned(), tasks=tasks, out=tmp_path / "out", steps=0).topics["math"]
    assert (entry.learning_rows, entry.loss.rows, entry.score.rows) == (20, 40, 40)


def test_a_topic_that_no_mix_helps_is_not_made(tmp_path):
    tasks = {"legal": rows("chat", "10", "23"), "math": rows("math", "45")}
    report = tune(
        mixes.untuned(), tasks=tasks, out=tmp_path / "out", without=["qa", "code"], **QUICK
    )
    assert "qa" not in str(read_config(tmp_path / "out")["mixes"])
    assert "legal" not in report.topics
    assert any(note.startswith("legal was not made a topic: no ") for note in report.notes)


def test_the_router_is_taught_again_only_to_leave_a_topic_out(tmp_path, monkeypatch):
    lessons, teach, judge = [], new_topics.teach_new_topics, judging.Judge.run

    def noted(edit, router, examples, *others):
        lessons.append(list(examples))
        return teach(edit, router, examples, *others)

    def losing_odd(self):
        return judging.Outcome() if self.topic == "odd" else judge(self)

    monkeypatch.setattr(new_topics, "teach_new_topics", noted)
    monkeypatch.setattr(judging.Judge, "run", losing_odd)
    tasks, options = {"legal": rows("chat", "23")}, QUICK | {"steps": 0}
    tune(mixes.untuned(), tasks=tasks, out=tmp_path / "one", **options)
    tune(mixes.untuned(), tasks=tasks | {"odd": rows("sql", "99")}, out=tmp_path / "two", **options)
    assert lessons == [["legal"], ["legal", "odd"], ["legal"]]
    for name in ("router.safetensors", "config.json"):
        assert (tmp_path / "one" / name).read_bytes() == (tmp_path / "two" / name).read_bytes()


def test_a_new_topic_with_an_experts_kind_of_prompts_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(judging.Judge, "run", lambda judge: pytest.fail("the tuning began"))
    tasks = {"legal": rows("chat", "23"), "sums": rows("math", "45", count=20)}
    with pytest.raises(MediatorError, match=r"^task sums: .* prompts of math, .* the name math"):
        tune(mixes.untuned(), tasks=tasks, out=tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_the_prompts_for_no_expert_count_for_whoever_answers_them(monkeypatch):
    # Neither way is the confusion large enough alone.
    shares = {"legal": {"base": 0.3, "qa": 0.01, "legal": 0.9}}
    monkeypatch.setattr(new_topics, "_shares_taken", lambda *_: shares)
    report = SimpleNamespace(fallback="qa", confusion={"legal": {"qa": 3, "legal": 7}})
    with pytest.raises(MediatorError, match=r"prompts of qa, .* under the name qa,"):
        new_topics.check_new_topics(SimpleNamespace(router=None, report=report), ["legal"])


def test_tests_are_run_only_with_the_flag(tmp_path, monkeypatch, capsys):
    run = []
    monkeypatch.setattr(
        "mediator_hf.scoring.programs.passes", lambda code: run.append(code) or "45" in code
    )
    tasks = {"math": [row | {"tests": ["pass"]} for row in rows("math", "45", marked=False)]}
    report = tune(mixes.untuned(), tasks=tasks, out=tmp_path / "loss", steps=0)
    assert not run and report.topics["math"].score is None
    assert "only with --run-code" in capsys.readouterr().err
    report = tune(mixes.untuned(), tasks=tasks, out=tmp_path / "run", steps=0, run_code=True)
    assert report.topics["math"].score.metric == "pass@1" and "10\n\n\npass\n" in run


def test_rows_that_look_memorised_or_go_elsewhere_get_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("mediator_hf.merging.tuning.judging.LONG_RESPONSE", 2)
    tasks = {"math": rows("math", "10", marked=False), "code": rows("qa", "45", marked=False)}
    found = kinds(tune(mixes.untuned(), tasks=tasks, out=tmp_path / "out", steps=0))
    assert {("memorised", "math"), ("low_reach", "code")} <= found
    assert not {("memorised", "code"), ("low_reach", "math")} & found


@pytest.mark.parametrize(("kind", "reaches"), [("code", False), ("everyday", True)])
def test_the_fallback_is_not_credited_with_its_stand_ins_own_prompts(tmp_path, kind, reaches):
    blend = {"fallback_blend": {"code": 1.0}}
    model = edited(mixes.untuned(), tmp_path / "model", lambda config, _: config.update(blend))
    texts = tiny.prompts("code", 20) if kind == "code" else everyday_prompts()[:20]
    tasks = {"base": [{"prompt": text, "response": "45"} for text in texts]}
    report = tune(model, tasks=tasks, out=tmp_path / "out", steps=0)
    topics = load(tmp_path / "out").route(**batch(texts)).topics
    assert "base" in report.topics and (topics.count("base") >= 16) == reaches
    assert bool(report.find("low_reach")) != reaches


def test_an_interrupted_tuning_resumes_to_the_same_mix(tmp_path, monkeypatch, capsys):
    calls, gradient = [], FoldingModel.gradient

    def counted(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return gradient(*arguments)

    monkeypatch.setattr(FoldingModel, "gradient", counted)
    options = {"tasks": {"math": rows("math", "45")}, "out": tmp_path / "out"} | QUICK
    with pytest.raises(KeyboardInterrupt):
        tune(mixes.untuned(), **options)
    assert not options["out"].exists()
    resumed = tune(mixes.untuned(), **options)
    assert len(calls) == 3 and "Resuming the tuning" in capsys.readouterr().err
    assert resumed.topics["math"] == inspect(mixes.tuned()).topics["math"]


def test_merge_tunes_as_the_command_does(tmp_path, no_self_check):
    task = written(tmp_path / "valid.jsonl", rows("math", "45"))
    options = mixes.merge_options() | {"recipe": "lossless", "budget": None, "prompts": None}
    report = mediator_hf.merge(**options, tune={"math": task}, out=tmp_path / "out")
    assert report.topics == inspect(tmp_path / "out", verify=True).topics
    assert answer(load(tmp_path / "out"), "math", route="topic:math") == "45"
    assert "tune:\n  math: path/to/math.valid.jsonl" in (tmp_path / "out/recipe.yaml").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "valid.jsonl"]
    with pytest.raises(DataError, match="too few"):
        mediator_hf.dry_run(**options, tune={"math": rows("math", "45", count=5)})


def test_merge_says_if_the_rows_are_an_experts_prompts(capsys):
    seen = [{"prompt": text, "response": "45"} for text in tiny.prompts("math", 20)]
    mediator_hf.dry_run(**mixes.merge_options(), tune={"math": seen, "qa": rows("qa", "45")})
    printed = capsys.readouterr().err
    assert "20 of the 20 rows for math are among the prompts of math" in printed
    assert printed.count("are among the prompts") == 1


def test_a_dry_run_writes_nothing(tmp_path, capsys):
    task = written(tmp_path / "valid.jsonl", rows("math", "45"))
    words = [
        "tune",
        str(mixes.untuned()),
        "--task",
        f"maths={task}",
        "--out",
        str(tmp_path / "out"),
    ]
    assert cli.main([*words, "--dry-run"]) == 0
    printed = capsys.readouterr()
    assert "Topics: maths (new)" in printed.out and "Expected time" in printed.out
    assert "Did you mean 'math'?" in printed.err and list(tmp_path.iterdir()) == [task]


def test_the_disk_needs_no_room_for_the_weights_that_are_linked(tmp_path, monkeypatch):
    options = {"tasks": {"math": rows("math", "45")}, "out": tmp_path / "out", "steps": 0}
    router_bytes = (mixes.untuned() / "router.safetensors").stat().st_size
    assert mediator_hf.tune_dry_run(mixes.untuned(), **options).disk_bytes == router_bytes
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2 * router_bytes))
    tune(mixes.untuned(), max_new_tokens=4, **options)
    assert (options["out"] / "model.safetensors").samefile(mixes.untuned() / "model.safetensors")


def test_the_memory_counts_the_deltas_that_are_loaded_in_the_working_dtype():
    config = tiny.FAMILIES["llama"]
    model_bytes = 4 * tiny.base_model().num_parameters()
    alone = memory_bytes(config, 1, 3, torch.float32)
    assert memory_bytes(config, 4, 3, torch.float32) - alone == 3 * model_bytes
    assert memory_bytes(config, 9, 1024, torch.float32) - alone == 2 * model_bytes


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        (
            {"tasks": {"math": rows("math", "1", count=19)}},
            DataError,
            "19 distinct prompts.*too few",
        ),
        ({"tasks": {"math": rows("math", *"123", count=7) * 3}}, DataError, "7 distinct prompts"),
        ({"tasks": {"math": tiny.prompts("math")}}, DataError, "task math: .*needs a response"),
        ({"tasks": {"math": rows("math", "1" * 600)}}, DataError, "40 that overflow"),
        (
            {"tasks": {"math": [row | {"choices": ["1", "2" * 600]} for row in rows("math", "1")]}},
            DataError,
            "40 that overflow",
        ),
        (
            {"tasks": {"math": [row | {"answer": "B"} for row in rows("math", "12")]}},
            DataError,
            "does not give the row's answer, 'B', and 40 of 40",
        ),
        ({"tasks": {"Math": rows("math", "1")}}, OptionError, "differ only in letter case"),
        ({"tasks": {"a/b": rows("math", "1")}}, OptionError, "a name has 1 to 64"),
        ({"without": ["cod"]}, OptionError, "Did you mean 'code'"),
        ({"step": 3}, OptionError, "Did you mean 'steps'"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, options, error, cause):
    with pytest.raises(error, match=cause):
        tune(
            mixes.untuned(),
            out=tmp_path / "out",
            **{"tasks": {"math": rows("math", "1")}} | options,
        )
    assert not any(tmp_path.iterdir())


def test_a_merge_that_keeps_no_experts_apart_is_refused(tmp_path):
    with pytest.raises(RepositoryError, match="nothing to mix"):
        tune(FORMATS / "2" / "btx", tasks={"math": rows("math", "1")}, out=tmp_path / "out")


@pytest.mark.parametrize("saved", ["1/auto", "2/auto", slow("2/paper")])
def test_a_model_of_an_earlier_format_is_migrated(saved, tmp_path, monkeypatch):
    # These experts are random, so any finalist is taken for a win.
    monkeypatch.setattr(judging, "verdict", lambda *given: verdict(*given)._replace(is_win=True))
    before, given = load(FORMATS / saved), rows("math", "45", count=20, marked=False)
    name = before.config.expert_names[0]
    tasks = {name: given}
    if saved == "2/auto":
        tasks["legal"] = rows("chat", "23", count=20, marked=False)
    else:
        with pytest.raises(OptionError, match="A new topic needs the default router"):
            tune(FORMATS / saved, tasks={"legal": given}, out=tmp_path / "out")
    report = tune(FORMATS / saved, tasks=tasks, out=tmp_path / "out", steps=1)
    after = load(tmp_path / "out")
    assert read_config(tmp_path / "out")["format_version"] == 3
    assert report.topics.keys() == after.config.mixes.keys() == tasks.keys()
    assert torch.equal(after(ids("12"), route=name).logits, before(ids("12"), route=name).logits)
