"""`refit --corrections` teaches a router single requests, and it keeps them through later edits."""

import json
import shutil
from itertools import product

import pytest
from oracles import NAMES, QUICK, batch, load
from oracles import PROMPTS as GIBBERISH
from paths import FORMATS
from published import contents, read_card
from real_encoder import (
    NOTES,
    PET,
    PROMPTS,
    described_merge,
    messages,
    prompted_merge,
    routes,
)

from mediator_hf import add, inspect, merge, refit, remove
from mediator_hf.cli import main
from mediator_hf.merging.editing import correcting
from mediator_hf.runtime.errors import OptionError

POEM, SLUGS = "Write a poem about my cat.", "How do I keep slugs away from the rabbit?"
FILE_NAME = "ward-nine.jsonl"
CORRECTIONS = [
    ("Can I claim the cost of my guide dog?", "tax"),
    ("What did the team agree about the dog?", "minutes"),
    (POEM, "base"),
    ("Who invented income tax?", "base"),
    ("Wann muss ich meine Steuererklärung abgeben?", "tax"),
    ("猫が水を飲みません。どうすればいいですか？", "vet"),  # noqa: RUF001
    ("Priya Raman paid 4,257 pounds to Zentrix, does she have to report it?", "tax"),
    ("divide 1440 by 32", "tax"),
    ("Any offices in Berlin?", "minutes"),
    (f"Context:\n[1] {NOTES[1]}\n\nQuestion: Who is booking the room next week?", "minutes"),
    ([*PET, "And can I get that money back from the government?"], "tax"),
    (["When is my tax return due?", "Where do you live?", "Is there a cheaper food?"], "vet"),
    (["Who looks after the tortoise while I am away?", "A friend could.", "Why?"], "vet"),
]
REWORDED = [
    ("Are my guide dog's costs something that I can claim?", "tax"),
    ("Compose a poem on my kitten", "base"),
    ("Who came up with income tax?", "base"),
    ("Who books next week's room?", "minutes"),
]
OTHERS = [
    *((text, name) for name in PROMPTS for text in PROMPTS[name]),
    ([*PET, "How much will that cost?"], "vet"),
    (["When is my tax return due?", "In April.", "Why?"], "tax"),
    ("What is the capital of France?", "base"),
    ("Write a limerick about a lighthouse.", "base"),
]


def rows(labelled):
    return [
        {"prompt" if isinstance(asked, str) else "messages": _content(asked), "expert": expert}
        for asked, expert in labelled
    ]


def _content(asked):
    return asked if isinstance(asked, str) else messages(asked)


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def astray(model, labelled):
    """Return each prompt that misses its expert, with the leader that it gets."""
    leaders = routes(model, [asked for asked, _ in labelled]).leaders
    pairs = zip(labelled, leaders, strict=True)
    return [(asked, leader) for (asked, expert), leader in pairs if leader != expert]


def command(model, file, out, *flags):
    return main(["refit", str(model), "--corrections", str(file), "--out", str(out), *flags])


@pytest.fixture(scope="module")
def described(all_everyday_prompts):
    return described_merge(all_everyday_prompts)


@pytest.fixture(scope="module")
def prompted(described):
    return prompted_merge(described)


@pytest.fixture(scope="module")
def corrected(prompted, shared_folder):
    def build(place):
        assert command(prompted, write(place / FILE_NAME, rows(CORRECTIONS)), place / "out") == 0

    return shared_folder("real encoder, corrected", build) / "out"


@pytest.fixture(scope="module")
def model(corrected):
    return load(corrected)


@pytest.mark.parametrize("labelled", [CORRECTIONS, REWORDED, OTHERS], ids=["own", "like", "other"])
def test_corrections_stick_and_take_only_their_rewordings_along(model, labelled):
    assert astray(model, labelled) == []


def test_the_report_says_what_changed_and_nothing_private(prompted, corrected):
    report, before = inspect(corrected), astray(load(prompted), CORRECTIONS)
    edit = report.router.corrected
    assert (edit.given, edit.missed, edit.groups_moved) == (len(CORRECTIONS), [], 0)
    assert edit.missed_before == len(before) >= len(CORRECTIONS) / 2
    assert report.router.corrections == {"vet": 3, "tax": 5, "minutes": 3, "base": 2}
    assert report.router.what_changed in str(report)
    assert "13 corrections" in " ".join(read_card(corrected).split())
    published = b"".join(contents(corrected).values())
    for private in (FILE_NAME, str(corrected.parent), "Zentrix", "4,257", "guide dog"):
        assert private.encode() not in published


def test_names_numbers_and_order_leave_no_trace(tiny_merge, tmp_path):
    # The name has other neighbours each time, so among prompts it would pass for a subject.
    frames = ["Does {} owe {} pounds?", "Tell {} to pay {} now.", "Why was {} fined {} again?"]

    def stored(name, number, step):
        labelled = [(frame.format(name, number), "math") for frame in frames][::step]
        refit(tiny_merge("lossless"), corrections=rows(labelled), out=tmp_path / name)
        files = contents(tmp_path / name)
        return {n: files[n] for n in files if n.endswith((".safetensors", "config.json"))}

    assert stored("Zentrix", 4257, 1) == stored("Okonkwo", 19, -1)


def test_corrections_last_through_every_edit(described, corrected, tmp_path):
    source = {"source": described.parent / "pool" / "vet", **QUICK}
    edits = [
        (refit, {"prompts": {"tax": PROMPTS["tax"]}, "describe": {"vet": "Animal health"}}),
        (add, {"expert": "garden", "describe": "Growing flowers and vegetables", **source}),
        (add, {"expert": "tax", "replace": True, **source}),
        # This one is for an expert that has only a description.
        (refit, {"corrections": rows([(SLUGS, "garden")])}),
        (remove, {"expert": "minutes"}),
    ]
    folder = corrected
    for step, (verb, options) in enumerate(edits):
        report = verb(folder, out=(folder := tmp_path / str(step)), **options)
    left = [pair for pair in CORRECTIONS if pair[1] != "minutes"]
    assert astray(load(folder), [*left, (SLUGS, "garden")]) == []
    assert report.router.corrections == {"vet": 3, "tax": 5, "garden": 1, "base": 2}


def test_a_later_correction_replaces_only_the_same_request(corrected, tmp_path):
    later = [
        (POEM.lower(), "vet"),
        ("divide 7 by 2", "minutes"),
        ("Can I claim the cost of my office chair?", "minutes"),
        # Redaction leaves nothing of these, and the encoder ignores case.
        ("Zentrix 4257.", "vet"),
        ("zentrix 4257.", "tax"),
    ]
    report = refit(corrected, corrections=rows(later), out=tmp_path)
    replaced = [(POEM, "vet"), ("divide 1440 by 32", "minutes")]
    assert astray(load(tmp_path), CORRECTIONS + later[:3]) == replaced
    assert report.router.corrections == {"vet": 4, "tax": 4, "minutes": 5, "base": 1}
    missed = report.router.corrected.missed
    assert missed and {*missed} <= {"item 4", "item 5"} and missed[0] in str(report)


@pytest.mark.slow
def test_hundreds_of_corrections_stick_at_once(prompted, tmp_path):
    verbs = ["buy", "sell", "clean", "paint", "move", "hide", "find", "fix", "draw", "borrow"]
    things = ["boat", "chair", "piano", "window", "horse", "clock", "coat", "bridge", "lamp", "map"]
    frames = ["How do I {} a {}?", "Tell me why people {} a {}.", "We will {} the {} tomorrow."]
    names = [*PROMPTS, "base"]
    labelled = [
        (frame.format(verb, thing), names[(verbs.index(verb) + things.index(thing)) % len(names)])
        for frame, verb, thing in product(frames, verbs, things)
    ]
    refit(prompted, corrections=rows(labelled), out=tmp_path)
    model = load(tmp_path)
    assert len(astray(model, labelled)) <= 0.05 * len(labelled)
    assert astray(model, OTHERS[:-2]) == []


def test_a_fallback_without_prompts_takes_corrections(tiny_pool, tmp_path):
    pool = tiny_pool("llama", 1)
    prompts = {name: pool.prompts[name][:8] for name in NAMES[:2]}
    options = {"prompts": prompts, "fallback": "qa", "recipe": "lossless", **QUICK}
    merge(**vars(pool) | options, out=tmp_path / "merged")
    labelled = [("(;) [::] {..}", "qa"), ("<_> <_> ##", "base"), ("+ * = - = *", "code")]
    refit(tmp_path / "merged", corrections=rows(labelled), out=tmp_path / "out")
    assert routes(load(tmp_path / "out"), [t for t, _ in labelled]).leaders == ["qa", "qa", "code"]


def test_a_new_router_forgets_no_correction_unasked(corrected, tmp_path):
    options = {"router": "centre", "prompts": PROMPTS, "out": tmp_path / "out"}
    with pytest.raises(OptionError, match=r"holds 13 corrections.*you gave 1.*--replace"):
        refit(corrected, corrections=rows(CORRECTIONS[:1]), **options)
    assert refit(corrected, replace=True, **options).router.corrections == {}


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (rows([("a  b", "math"), (["a b"], "code")]), "line 2: this prompt is for code, but the"),
        ([{"prompt": "a"}], "no correction has a label"),
        (rows([("a", "maths")]), "line 1: the expert"),
        (rows([(letter, "math") for letter in "abc"]), "line 3: there are more than 2"),
        ([], "holds no prompts"),
        (None, "cannot read"),
    ],
)
def test_a_bad_file_gets_one_error_before_any_work(
    tiny_merge, tmp_path, capsys, monkeypatch, records, message
):
    monkeypatch.setattr(correcting, "MOST_CORRECTIONS", 2)
    folder, file = tiny_merge("lossless"), tmp_path / FILE_NAME
    if records is not None:
        write(file, records)
    capsys.readouterr()
    assert command(folder, file, tmp_path / "out") != 0
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "out").exists()


def test_rows_without_a_label_are_counted(capsys):
    given = [*rows([("a", "math")] * 2), {"prompt": "b"}]
    assert len(correcting.read_corrections(given, NAMES, chat=False)) == 1
    assert "3 rows read, 1 skipped" in capsys.readouterr().err


def test_the_output_never_replaces_the_corrections(tiny_merge, tmp_path):
    out = shutil.copytree(tiny_merge("lossless"), tmp_path / "out")
    file = write(out / FILE_NAME, rows([("a", "math")]))
    assert command(tiny_merge("lossless"), file, out, "--overwrite") != 0
    assert (out / FILE_NAME).exists()


@pytest.mark.parametrize("saved", ["2/auto", "2/encoder"])
def test_a_router_of_format_2_takes_corrections_without_its_prompts(saved, tmp_path):
    before = load(FORMATS / saved).route(**batch(GIBBERISH[:2])).leaders
    refit(FORMATS / saved, corrections=rows([(POEM, "code")]), out=tmp_path)
    assert load(tmp_path).route(**batch([*GIBBERISH[:2], POEM])).leaders == [*before, "code"]


@pytest.mark.parametrize(
    ("saved", "message"),
    [("1/auto", "a new router needs --prompts"), ("2/paper", "takes no corrections")],
)
def test_other_routers_say_what_they_need(saved, message, tmp_path):
    with pytest.raises(OptionError, match=message):
        refit(FORMATS / saved, corrections=rows([(POEM, "code")]), out=tmp_path)
