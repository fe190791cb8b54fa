"""`mediator diff` finds the routes and answers that changed, and fails a pipeline on request."""

import json
import shutil
import weakref

import hub_stand_in
import pytest
import speaking
from mixes import stock_mix, with_mixes
from paths import FORMATS
from stored import edited

import mediator_hf
from mediator_hf import DataError, MediatorForCausalLM, OptionError, RepositoryError
from mediator_hf.cli import main
from mediator_hf.evaluation.diffing.changes import Diff, ModelChanges, Outcome, RowDiff

NAMES = ("math", "code", "qa")
CHATS = {name: speaking.chat(name) for name in NAMES}
ROWS = [{"messages": CHATS[name], "expert": name} for name in NAMES]
SAME = ModelChanges([], [], [], [], router=False, centre=False)


def diff(old, new, rows=ROWS, **options):
    return mediator_hf.diff(old, new, rows, **speaking.LENGTH | options)


def written(path, rows=ROWS):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def stock_answer(model, form, messages, **settings):
    """Return what a stock model writes after a conversation in the form of the expert `form`."""
    prompt = speaking.encoded(speaking.expert_prompt(form, messages))
    [tokens] = speaking.answers(model, prompt, do_sample=False, **settings)
    return speaking.TOKENIZER.decode(tokens, skip_special_tokens=True)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The merge as `edited` writes it, so that its edited copies have the same centre."""
    return edited(speaking.merged(), tmp_path_factory.mktemp("diff") / "old", lambda *_: None)


@pytest.fixture(scope="module")
def without_code(tmp_path_factory):
    out = tmp_path_factory.mktemp("diff") / "without-code"
    mediator_hf.remove(speaking.merged(), expert="code", out=out)
    return out


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(MediatorForCausalLM, "from_pretrained", None)


@pytest.fixture
def generated(monkeypatch):
    """The number of rows in each call of generate()."""
    sizes, real = [], MediatorForCausalLM.generate

    def counting(model, ids, **options):
        sizes.append(len(ids))
        return real(model, ids, **options)

    monkeypatch.setattr(MediatorForCausalLM, "generate", counting)
    return sizes


def test_a_version_is_the_same_as_itself_and_writes_nothing(old, generated):
    result = diff(old, old, fail_on={"answer": 0, "moved": 0, "broken": 0})
    assert (result.model, result.changed(), result.failures, generated) == (SAME, [], [], [])
    assert [row.new.topic for row in result.rows] == list(NAMES)
    assert result.rates == ((3, 3), (3, 3))


def test_a_removed_expert_breaks_its_rows_and_an_added_one_fixes_them(without_code):
    removal = diff(speaking.merged(), without_code)
    assert removal.model == ModelChanges([], ["code"], [], [], router=True, centre=False)
    assert [row.changes for row in removal.rows] == [[], ["broken", "moved", "answer"], []]
    [row] = removal.changed()
    assert (row.place, row.old.topic) == ("item 2", "code")
    # The expert's own repetition penalty applies.
    assert row.old.answer == stock_answer(speaking.stock("code"), "code", CHATS["code"])
    heir = row.new.topic
    assert row.new.answer == stock_answer(speaking.stock(heir), heir, CHATS["code"])

    addition = diff(without_code, speaking.merged(), routes_only=True)
    assert addition.model.added == ["code"]
    assert [row.changes for row in addition.rows] == [[], ["fixed", "moved"], []]
    assert "answer" not in addition.counts


def test_a_replaced_expert_changes_only_its_own_answers(old, tmp_path, generated):
    def give_math_the_deltas_of_qa(config, tensors):
        for key in [key for key in tensors if key.startswith("experts.2.")]:
            tensors[key.replace("experts.2.", "experts.0.")] = tensors[key].clone()

    new = edited(old, tmp_path / "new", give_math_the_deltas_of_qa)
    chats = [speaking.chat("math", turns) for turns in (2, 1, 3)]
    rows = [*chats, *chats, CHATS["qa"]]
    result = diff(old, new, rows, batch_size=2)
    assert result.model == ModelChanges([], [], ["math"], [], router=False, centre=False)
    assert [row.changes for row in result.rows] == [["answer"]] * 6 + [[]]
    for row, chat in zip(result.rows, chats * 2, strict=False):
        assert row.old.answer == stock_answer(speaking.stock("math"), "math", chat)
        as_qa = stock_answer(speaking.stock("qa"), "math", chat, no_repeat_ngram_size=0)
        assert row.new.answer == as_qa
    assert generated == [2, 1, 2, 1]


def test_a_tuned_topic_is_reweighted(old, tmp_path):
    coefficients = {"math": [1.2, 0.0, 0.9, 1.1], "qa": -0.3}
    new = with_mixes(old, tmp_path / "new", math={"lead": "math", "coefficients": coefficients})
    result = diff(old, new)
    assert result.model.mixes == ["math"]
    assert [row.changes for row in result.rows] == [["reweighted", "answer"], [], []]
    mixed = stock_mix({name: speaking.stock(name) for name in speaking.EXPERTS}, coefficients)
    assert result.rows[0].new.answer == stock_answer(mixed, "math", CHATS["math"])
    assert "0.80 math + 0.50 base - 0.30 qa" in str(result)


@pytest.mark.parametrize("part", ["centre", "setting", "form"])
def test_a_change_outside_the_deltas_is_not_taken_for_none(part, old, tmp_path):
    def change(config, tensors):
        if part == "centre":
            tensors["backbone.model.norm.weight"].neg_()
        elif part == "setting":
            config["experts"][0]["sampling"]["repetition_penalty"] = 0.2
        else:
            config["experts"][0]["prompt_form"] = None

    # Only the base answers with the centre, since a lossless merge keeps its experts whole.
    rows = ["What should I cook for dinner tonight?"] if part == "centre" else ROWS[:1]
    result = diff(old, edited(old, tmp_path / "new", change), rows)
    assert result.rows[0].changes == ["answer"]
    assert result.model.centre == (part == "centre")


def test_only_one_model_is_in_memory_at_a_time(without_code, monkeypatch):
    loaded, real = [], MediatorForCausalLM.from_pretrained

    def load(*arguments, **options):
        assert all(earlier() is None for earlier in loaded)
        model = real(*arguments, **options)
        loaded.append(weakref.ref(model.backbone))
        return model

    monkeypatch.setattr(MediatorForCausalLM, "from_pretrained", load)
    diff(speaking.merged(), without_code)
    assert len(loaded) == 3


def test_hub_revisions_are_compared(without_code, tmp_path):
    with hub_stand_in.running(tmp_path / "home") as hub:
        hub.add("me/merged", speaking.merged())
        hub.add("me/merged", without_code, branch="next")
        result = diff("me/merged@main", "me/merged@next", routes_only=True)
    assert (result.model.removed, result.model.centre) == (["code"], False)
    assert [row.place for row in result.changed("broken")] == ["item 2"]


def test_a_migrated_version_answers_as_its_earlier_format_did(tmp_path):
    earlier = FORMATS / "2" / "auto"
    migrated = shutil.copytree(earlier, tmp_path / "migrated")
    MediatorForCausalLM.from_pretrained(earlier).save_pretrained(migrated)
    result = diff(earlier, migrated, ["12 + 7 = 19", "What is for dinner?"])
    assert (result.model.replaced, result.changed()) == ([], [])
    assert all(row.old.answer for row in result.rows)


def test_an_answer_stops_at_the_end_of_the_context(old, tmp_path):
    new = edited(old, tmp_path / "new", lambda _, t: t["backbone.model.norm.weight"].neg_())
    [row] = diff(old, new, ["7" * 480], max_new_tokens=10**6).rows
    assert 0 < len(row.old.answer) < 200


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ([], 0),
        (["broken"], 3),
        (["broken=1"], 0),
        (["moved=33%"], 3),
        (["moved=33.4%"], 0),
        (["reweighted", "moved=1"], 0),
        (["reweighted", "moved"], 3),
    ],
)
def test_the_exit_status_follows_the_limits(flags, status, without_code, tmp_path, capsys):
    command = ["diff", str(speaking.merged()), str(without_code), "--routes-only", "--json"]
    command += ["--file", written(tmp_path / "rows.jsonl")]
    assert main([*command, *(f"--fail-on={flag}" for flag in flags)]) == status
    output = capsys.readouterr()
    printed = json.loads(output.out)
    assert printed["counts"] == {"broken": 1, "fixed": 0, "moved": 1, "reweighted": 0}
    assert (printed["rows"], printed["right"]) == (3, {"old": 3, "new": 2})
    [row] = printed["changed"]
    assert row["place"].endswith("rows.jsonl, line 2") and row["old"]["weights"] == {"code": 1}
    assert bool(printed["failures"]) == ("1 of 3 rows" in output.err) == (status == 3)


def test_a_limit_takes_the_same_rows_in_every_run(old):
    rows = [f"{number} + 1" for number in range(30)]
    runs = [[row.place for row in diff(old, old, rows, limit=4).rows] for _ in range(2)]
    assert runs[0] == runs[1] != [f"item {number}" for number in range(1, 5)]
    assert len(set(runs[0])) == 4


@pytest.mark.usefixtures("no_loading")
@pytest.mark.parametrize(
    ("rows", "options", "error", "cause"),
    [
        (ROWS, {"fail_on": {"brokn": 0}}, OptionError, "Did you mean 'broken'"),
        (ROWS, {"fail_on": {"moved": 0.05}}, OptionError, "a number of rows or a share"),
        (ROWS, {"fail_on": {"moved": "100%"}}, OptionError, "below 100%"),
        (ROWS, {"fail_on": {"answer": 0}, "routes_only": True}, OptionError, "writes none"),
        (["1 + 1"], {"fail_on": {"broken": 0}}, DataError, "needs labels"),
        ([{"prompt": "1", "expert": "maths"}], {}, DataError, "item 1: .*Did you mean 'math'"),
        (["1", "7" * 512], {}, DataError, "item 2: the prompt has 512 tokens"),
        (ROWS, {"max_new_tokens": 0}, OptionError, "max_new_tokens"),
    ],
)
def test_bad_input_is_refused_before_any_model_loads(rows, options, error, cause, old):
    with pytest.raises(error, match=cause):
        diff(old, old, rows, **options)


@pytest.mark.usefixtures("no_loading")
def test_a_missing_file_is_named_before_any_model_loads(old, tmp_path):
    ignore = shutil.ignore_patterns("router.safetensors")
    with pytest.raises(RepositoryError, match=r"lacks router\.safetensors"):
        diff(shutil.copytree(old, tmp_path / "old", ignore=ignore), old)


def test_the_text_is_short_and_safe_for_a_terminal():
    def outcome(number, answer):
        name = f"expert-{number}"
        return Outcome(name, name, {name: 1.0}, 0.5, f"\x1b[2J{number}\n" * 50, None, answer)

    start = "\x1b]0;title\x07" * 40
    rows = [
        RowDiff(f"f, line {n}", None, None, outcome(n, f"{start}yes"), outcome(n + 1, f"{start}\n"))
        for n in range(1000)
    ]
    names = [f"expert-{number}" for number in range(1000)]
    text = str(Diff("a", "b", ModelChanges(names, [], [], [], True, False), rows, 64, {}))
    lines = text.splitlines()
    assert all(line.isprintable() and len(line) <= 110 for line in lines) and len(lines) < 100
    assert 'yes"' in text and '\\n"' in text and "and 990 more, which --json lists" in text
