"""Labelled rows are read from files and lists, and become what a router is given."""

import copy
import json

import pytest
import tiny

from mediator_hf import DataError
from mediator_hf.prompts import read_labelled

NAMES = ["math", "Code"]
ASK = {"role": "user", "content": "add"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "sum", "arguments": "{}"}}]}
RESULT = {"role": "tool", "content": "seven"}
ANSWER = {"role": "assistant", "content": "done"}


def test_a_list_is_read_as_a_file_is(tmp_path):
    rows = [
        {"expert": " MATH", "kind": "sums", "prompt": "a"},
        {"Label": "code", "prompt": "b"},
        {"expert": "Base", "prompt": "c"},
        {"expert": None, "prompt": "d"},
    ]
    (tmp_path / "rows.csv").write_text("expert,kind,prompt\n MATH,sums,a\ncode,,b\nBase,,c\n,,d\n")
    expected = [("math", "sums", "a"), ("Code", None, "b"), ("base", None, "c"), (None, None, "d")]
    for source, place in ((rows, "item 4"), (tmp_path / "rows.csv", "rows.csv, line 5")):
        read = read_labelled(source, NAMES)
        assert [(row.expert, row.kind, row.example.prompt) for row in read] == expected
        assert read[-1].place.endswith(place)


def test_labels_and_kinds_are_the_same_however_they_are_typed():
    typed = [("math", "Café talk"), ("\uff4dath", "cafe\u0301 talk"), ("Math", "CAFÉ\xa0TALK")]
    read = read_labelled([{"expert": e, "kind": k, "prompt": "a"} for e, k in typed], NAMES)
    assert [(row.expert, row.kind) for row in read] == [("math", "Café talk")] * 3


@pytest.mark.parametrize(
    ("rows", "cause"),
    [([], "the list holds no prompts"), (["a", {"expert": "x", "prompt": "b"}], "item 2: the ex")],
)
def test_a_bad_list_is_refused(rows, cause):
    with pytest.raises(DataError, match=cause):
        read_labelled(rows, NAMES)


def test_a_conversation_runs_to_its_last_result_and_never_holds_its_answer():
    turns = [{"role": "developer", "content": "be brief"}, ASK, CALL, RESULT, ANSWER]
    [row], tokenizer = read_labelled([{"messages": turns}], NAMES), tiny.tokenizer()
    ids, messages = row.prompt(tokenizer)
    assert [turn["role"] for turn in messages] == ["system", "user", "assistant", "tool"]
    assert "seven" in tokenizer.decode(ids) and "done" not in tokenizer.decode(ids)


def test_calls_and_results_reach_the_router_under_a_template_that_refuses_them():
    tokenizer = copy.deepcopy(tiny.tokenizer())
    refusal = "{% if 'tool' in messages | map(attribute='role') %}{{ raise_exception('no') }}"
    tokenizer.chat_template = refusal + "{% endif %}" + tokenizer.chat_template
    rows = read_labelled([{"messages": [ASK, CALL, RESULT]}, {"messages": [ASK]}], NAMES)
    with_tools, bare = (row.prompt(tokenizer) for row in rows)
    assert with_tools.ids == bare.ids and len(with_tools.messages) == 3


def logged(text, expert=None):
    return json.dumps({"expert": expert, "routed_to": "math", "prompt": text}, ensure_ascii=False)


def test_a_log_that_is_cut_at_any_byte_loses_only_that_line(tmp_path, caplog):
    first, cut, last = (logged(text).encode() for text in ("a", "é {🦉}", "c"))
    for length in range(1, len(cut)):
        for rest, expected in ((b"", ["a"]), (b"\n" + last, ["a", "c"])):
            caplog.clear()
            (tmp_path / "log.jsonl").write_bytes(first + b"\n" + cut[:length] + rest)
            read = read_labelled(tmp_path / "log.jsonl", NAMES)
            assert [row.example.prompt for row in read] == expected
            assert "line 2" in caplog.text


@pytest.mark.parametrize("line", [logged("b").replace("null", "math"), logged("b", "math")[:-4]])
def test_a_broken_line_with_a_label_is_never_left_out(tmp_path, line):
    (tmp_path / "log.jsonl").write_text(f"{logged('a')}\n{line}")
    with pytest.raises(DataError, match="line 2: not valid JSON"):
        read_labelled(tmp_path / "log.jsonl", NAMES)


def test_a_long_log_keeps_every_label_and_its_latest_requests(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("mediator_hf.prompts.labelled.MAX_ROWS", 4)
    lines = [logged(text, "math" if text in "bf" else None) for text in "abcdefg"]
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    read = read_labelled(tmp_path / "log.jsonl", NAMES)
    assert [row.example.prompt for row in read] == [*"befg"] and "has 7 rows" in caplog.text
    for rows in ([json.loads(logged("a", "math"))] * 5, [*"abcde"]):
        with pytest.raises(DataError, match="more than 4 rows"):
            read_labelled(rows, NAMES)
