"""A message's parts are read in every usual shape, and one that cannot be read is an error."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from mediator_hf import DataError
from mediator_hf.prompts import read_examples

CALL = {"name": "tide", "arguments": {"port": "Brest"}}
TOOL = {"name": "tide", "parameters": {"type": "object"}}
PLAIN = {
    "tools": [TOOL],
    "messages": [
        {"role": "system", "content": "You help sailors."},
        {"role": "user", "content": "When is high tide?"},
        {"role": "assistant", "reasoning_content": "Look it up.", "tool_calls": [CALL, CALL]},
        {"role": "tool", "content": "14:05"},
        {"role": "assistant", "content": "At five past two."},
    ],
}


def turn(role, *parts):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in parts]}


def typed(calls, result="text"):
    return {
        "tools": [{"type": "function", "value": json.dumps(TOOL)}],
        "messages": [
            turn("system", ("text", "You help sailors.")),
            turn("user", ("image_url", "chart.png"), ("text", "When is "), ("text", "high tide?")),
            turn("assistant", ("reasoning", "Look it up."), *(("tool_call", c) for c in calls)),
            turn("tool", (result, "14:05")),
            turn("assistant", ("text", "At five past two.")),
        ],
    }


@pytest.mark.parametrize(
    "row",
    [
        typed([json.dumps(CALL)] * 2),
        typed([CALL, CALL], "tool_result"),
        typed([json.dumps([CALL, CALL])]),
        typed([{"type": "function", "function": CALL}] * 2),
    ],
)
def test_parts_with_a_value_read_as_plain_turns_do(row):
    assert read_examples([row]) == read_examples([PLAIN])


def test_chats_with_such_parts_stay_apart_in_parquet(tmp_path):
    asked = [f"Is berth {number} free?" for number in range(6)]
    rows = [{"messages": [turn("user", ("text", text))]} for text in asked]
    rows[0]["messages"][0]["content"] = [{"type": "text", "text": asked[0]}]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, tmp_path / "chats.parquet")
    read = read_examples(tmp_path / "chats.parquet")
    assert sorted(example.messages[0]["content"] for example in read) == asked


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "Text ", "content": "Ahoy"}],
        [{"type": "input_text", "text": "Ahoy"}, {"type": "text", "text": None}],
        [{"type": "text", "text": {"value": "Ahoy", "annotations": []}}],
        [{"text": "Ahoy"}, {"inline_data": {"data": "AAAA"}}],
        [{"type": "refusal", "refusal": "Ahoy"}],
        {"type": "text", "value": "Ahoy"},
    ],
)
def test_other_shapes_of_text(content):
    [example] = read_examples([[{"role": "user", "content": content}]])
    assert example.messages == ({"role": "user", "content": "Ahoy"},)


def test_a_chat_in_which_the_user_says_nothing_is_a_row_with_no_prompt():
    silent = [turn("user", ("text", " ")), turn("assistant", ("text", "Yes?"))]
    assert read_examples([silent, "Ahoy"]) == read_examples(["Ahoy"])


def test_parts_in_columns_of_their_own():
    texts = {"system": "Be brief.", "prompt": "Ahoy", "response": "Hello"}
    [example] = read_examples([{k: [{"type": "text", "value": v}] for k, v in texts.items()}])
    assert [(turn["role"], turn["content"]) for turn in example.messages] == list(
        zip(("system", "user", "assistant"), texts.values(), strict=True)
    )


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([{"type": "text", "body": "Ahoy"}], "type 'text' with the fields type, body"),
        (["Ahoy", {"type": "signal", "value": "flags"}], "type 'signal'"),
        (["Sum it up.", {"type": "document", "source": {"data": "A log"}}], "type 'document'"),
        ([{"words": "Ahoy"}], "the fields words"),
        ([{"type": "text", "value": ["Ahoy"]}], "holds a list, not text"),
        ([{"type": "image_url", "value": "chart.png"}], "but no text"),
        ([{"type": "tool_call", "value": "tide(Brest)"}], "needs the name of its function"),
    ],
)
def test_a_part_that_cannot_be_read_is_an_error(parts, cause):
    with pytest.raises(DataError, match=f"item 2: .*{cause}"):
        read_examples(["Ahoy", [{"role": "user", "content": parts}]])
