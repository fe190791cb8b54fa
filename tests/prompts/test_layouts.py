"""The ways in which people store prompts give the same examples as the plainest one."""

import gzip
import json
import tracemalloc

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import tiny

from mediator_hf.prompts import Example, PromptSource, encode, read_examples
from mediator_hf.runtime.errors import DataError
from mediator_hf.scoring.tasks import read_task


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


SYSTEM, USER, REPLY = turn("system", "Be brief"), turn("user", "Hi"), turn("assistant", "Yo")
CHAT = Example(messages=(USER, REPLY))


@pytest.mark.parametrize(
    ("row", "layout", "expected"),
    [
        ({"instruction": "", "input": "x", "output": "o"}, {}, Example("x", "o")),
        ({"input": "x", "output": "o"}, {}, Example("x", "o")),
        ({"question": "q", "context": "c"}, {}, Example("q\n\nc")),
        ({"question": "q", "context": ["c", "d"]}, {}, Example("q\n\nc\n\nd")),
        ({"prompt": "p", "input": "x", "context": "c"}, {}, Example("p\n\nx\n\nc")),
        ({"body": "p", "input": 7}, {"column": "body"}, Example("p\n\n7")),
        ({"q": "p", "input": "x"}, {"column": "input", "response_column": "q"}, Example("x", "p")),
        ({"prompt": "Sort b, a", "input": "b, a"}, {}, Example("Sort b, a")),
        ({"instruction": "Add 2 to", "input": "2"}, {}, Example("Add 2 to\n\n2")),
        ({"system": "s", "prompt": "p"}, {"template": "Q: {prompt}"}, Example("s\n\nQ: p")),
        ({"user": "Hi", "bot": "Yo"}, {}, Example("Hi", "Yo")),
        ({"user": "ann", "text": "Hi", "model": "v2"}, {}, Example("Hi")),
        ({"prompt": "p", "response": json.dumps([USER])}, {}, Example("p", json.dumps([USER]))),
        ({"system": "Be brief", "prompt": "Hi"}, {"chat": True}, Example(messages=(SYSTEM, USER))),
        ({"system": "Be brief", "messages": [USER]}, {}, Example(messages=(SYSTEM, USER))),
        ({"system": "Be brief", "messages": [SYSTEM, USER]}, {}, Example(messages=(SYSTEM, USER))),
        ({"messages": [USER], "context": "c"}, {}, Example(messages=(turn("user", "Hi\n\nc"),))),
        (
            {"instruction": "Hi", "history": [["Hi", "Yo"]]},
            {"chat": True},
            Example(messages=(USER, REPLY, USER)),
        ),
        ({"input": [USER], "output": "Yo"}, {}, CHAT),
        ([turn("Customer", "Hi"), turn("Agent", "Yo")], {}, CHAT),
        ([turn("A", "Hi"), turn("B", "Yo")], {}, CHAT),
        ([USER, turn("tutor", "Yo")], {}, CHAT),
        ([turn("bot", "Yo"), turn("Ann", "Hi")], {}, Example(messages=(REPLY, USER))),
        ([{"speaker": "prompter", "text": "Hi"}, {"type": "ai", "content": "Yo"}], {}, CHAT),
        ([{"assistant": "Yo", "human": "Hi"}], {}, CHAT),
        ([("user", "Hi"), ("assistant", "Yo")], {}, CHAT),
        ({"messages": {"role": ["user", "assistant"], "content": ["Hi", "Yo"]}}, {}, CHAT),
        ({"messages": str([USER, REPLY])}, {}, CHAT),
    ],
)
def test_a_row_is_read_whole(row, layout, expected):
    assert read_examples([row], **layout) == [expected]


ROWS = [{"prompt": "a b", "response": "c"}, {"prompt": "d", "response": None}]
CHATS = [{"messages": [USER, REPLY]}, {"messages": [SYSTEM, USER]}]


@pytest.mark.parametrize("rows", [ROWS, CHATS], ids=["plain", "chat"])
def test_data_stored_by_column_or_under_a_key(rows, tmp_path):
    frame, expected = pandas.DataFrame(rows), read_examples(rows)
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    texts = [frame.to_json(orient=orient) for orient in ("columns", "index", "split", "table")]
    texts += map(json.dumps, [columns, {"version": 1, "data": rows}, {"test": [], "train": rows}])
    for text in texts:
        assert read_examples(write(tmp_path, "p.json", text)) == expected, text
    for text in (json.dumps(rows), json.dumps(rows, indent=1), json.dumps(columns)):
        assert read_examples(write(tmp_path, "p.jsonl", text)) == expected, text
    table = pyarrow.Table.from_pylist(rows)
    held = [columns, {"rows": columns}, frame, frame.convert_dtypes(), table, table.to_pandas()]
    for source in [*held, datasets.Dataset.from_list(rows)]:
        assert read_examples(source) == expected
    assert read_examples(write(tmp_path, "p.csv", frame.to_csv())) == expected


@pytest.mark.parametrize("row", [CHATS[0], {"prompt": [USER], "completion": [REPLY]}])
def test_a_file_of_one_conversation_is_not_taken_for_columns(row, tmp_path):
    assert read_examples(write(tmp_path, "p.json", json.dumps(row))) == [CHAT]
    tagged = write(tmp_path, "p.json", '{"body": "a", "tags": ["b", "c"]}')
    assert read_examples(tagged, column="body") == [Example("a")]


ARGUMENTS, SCHEMA = {"city": "Oslo"}, {"type": "object"}
FUNCTION = {"name": "weather", "arguments": ARGUMENTS}
AS_JSON = FUNCTION | {"arguments": json.dumps(ARGUMENTS)}
CALL = {"id": "c1", "type": "function", "function": FUNCTION}
CALLING, RESULT = turn("assistant", "", tool_calls=[CALL]), turn("tool", "9", tool_call_id="c1")
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
WITH_IDS = {
    "transformers": [CALLING, RESULT],
    "openai": [turn("assistant", None, tool_calls=[CALL | {"function": AS_JSON}]), RESULT],
    "json text": [{"role": "assistant", "tool_calls": json.dumps([CALL])}, RESULT],
    "langchain": [
        {"type": "ai", "tool_calls": [{"name": "weather", "args": ARGUMENTS, "id": "c1"}]},
        {"type": "tool", "content": 9, "tool_call_id": "c1"},
    ],
    "anthropic": [
        turn(
            "assistant", [{"type": "tool_use", "id": "c1", "name": "weather", "input": ARGUMENTS}]
        ),
        turn("user", [{"type": "tool_result", "tool_use_id": "c1", "content": [{"text": "9"}]}]),
    ],
    "responses": [
        {"type": "function_call", "id": "fc", "call_id": "c1", **AS_JSON},
        {"type": "function_call_output", "call_id": "c1", "output": "9"},
    ],
}
WITHOUT_IDS = {
    "functions": [turn("assistant", None, function_call=AS_JSON), turn("function", "9")],
    "sharegpt": [
        {"from": "function_call", "value": json.dumps(FUNCTION)},
        {"from": "observation", "value": "9"},
    ],
    "gemini": [
        {"role": "model", "parts": [{"functionCall": {"name": "weather", "args": ARGUMENTS}}]},
        {"role": "user", "parts": [{"functionResponse": {"response": 9}}]},
    ],
}
TOOLS = [[TOOL], json.dumps([TOOL["function"]]), [{"name": "weather", "input_schema": SCHEMA}]]
SHOWING = "{{ tools | tojson }}{{ messages | tojson }}"


@pytest.mark.parametrize("spelling", WITH_IDS | WITHOUT_IDS)
def test_tool_calls_reach_the_template_whole(spelling):
    tokenizer, expected = tiny.tokenizer(), [CALLING, RESULT]
    if spelling in WITHOUT_IDS:
        call = {"type": "function", "function": FUNCTION}
        expected = [turn("assistant", "", tool_calls=[call]), turn("tool", "9")]
    for tools in TOOLS:
        turns = [USER, *(WITH_IDS | WITHOUT_IDS)[spelling], REPLY, USER]
        [example] = read_examples([{"messages": turns, "tools": tools}])
        assert tokenizer.decode(encode(example, tokenizer, SHOWING).prompt) == (
            tokenizer.apply_chat_template(
                [USER, *expected, REPLY, USER], [TOOL], chat_template=SHOWING, tokenize=False
            )
        )


@pytest.mark.parametrize(
    "written",
    [
        "{% if m.tool_calls %}{{ f.name }} {{ f.arguments | tojson }}{% endif %}",
        "{% if m.tool_calls %}{{ f.name + ' ' + f.arguments }}{% endif %}",
        "{% if m.content is not string %}{{ f.name + ' ' + f.arguments }}{% endif %}",
    ],
    ids=["arguments as a mapping", "arguments as text", "no content"],
)
def test_a_call_in_reply_is_the_response_as_the_template_writes_it(written):
    template = (
        "{% for m in messages %}{% set f = m.tool_calls and m.tool_calls[0].function %}"
        f"{{{{ m.content or '' }}}}{written}{tiny.IM_END}\n{{% endfor %}}"
    )
    tokenizer, rows = tiny.tokenizer(), [[USER, *WITH_IDS["openai"], REPLY]]
    end = tokenizer.convert_tokens_to_ids(tiny.IM_END)
    sample = encode(read_examples(rows)[0], tokenizer, template, end)
    assert tokenizer.decode(sample.response) == f'weather {{"city": "Oslo"}}{tiny.IM_END}'
    [item] = read_task(PromptSource(rows=rows), None, 0).values()
    assert json.loads(item.response) == [FUNCTION]


def test_parquet_does_not_give_one_call_the_arguments_of_another(tmp_path):
    other = CALL | {"function": {"name": "add", "arguments": {"a": 1}}}
    rows = [
        {"messages": [USER, CALLING | {"tool_calls": [call]}, RESULT]} for call in (CALL, other)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "p.parquet")
    assert read_examples(tmp_path / "p.parquet") == read_examples(rows)


@pytest.mark.parametrize(
    "rows",
    [
        [('"Hello', "a"), ("plain", "b"), ('A nail of 5"', "c")],
        [("one", '"a'), ("two", 'b"')],
        [('"Hello', "a"), ("plain", 'b"')],
        [('"Hello', 'a"'), ("plain", "b")],
        [('"Hello" she said', "a"), ('"never closed', "b")],
    ],
)
def test_a_tsv_with_stray_quotes_is_read_as_typed(rows, tmp_path):
    text = "prompt\tresponse\n" + "".join(f"{prompt}\t{reply}\n" for prompt, reply in rows)
    examples = read_examples(write(tmp_path, "p.tsv", text))
    assert sorted((example.prompt, example.response) for example in examples) == sorted(rows)


def test_a_quoted_cell_of_a_tsv_keeps_its_lines_and_tabs(tmp_path):
    rows = [{"prompt": "a\nb", "response": 'def f():\n\treturn "x"\n'}]
    text = pandas.DataFrame(rows).to_csv(sep="\t", index=False)
    assert read_examples(write(tmp_path, "p.tsv", text)) == read_examples(rows)


@pytest.mark.parametrize("title", ["Report\n\n", "Report,,\n", "# By Ann, today, here\n", "A,,B\n"])
def test_a_title_above_the_header_is_passed_over(title, tmp_path):
    path = write(tmp_path, "p.csv", f"{title}id,prompt,response\n1,a,b\n")
    assert read_examples(path) == [Example("a", "b")]


def parquet(column):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({"prompt": column}), sink, compression="zstd")
    return sink.getvalue().to_pybytes()


REFUSED = {
    "line 2: a quote opens here and closes on line 4": ("p.tsv", 'prompt\n"a\nb\n5"\nc\n'),
    "line 2: a quote opens here": ("p.tsv", 'prompt\tanswer\n"a\tb\nc\nd"\te\n'),
    "line 3: a quote opens here": ("p.csv", 'prompt,answer\nx,y\n"a,b\nc,d\n5",e\n'),
    "no prompt among the columns why, label": ("p.csv", "why,label\nhow,question\nwho,text\n"),
    "line 1: a Markdown fence": ("p.csv", "```csv\nprompt,id\na,1\n```\n"),
    "columns differ in length": ("p.json", '{"prompt": ["a", "b"], "response": ["c"]}'),
    "none of the roles a, b, c": ("p.json", json.dumps([[turn(role, "x") for role in "abc"]])),
    "needs the name": ("p.json", json.dumps([[USER, turn("assistant", "", tool_calls=[{}])]])),
    "item 1: nested more than 64 deep": ("p.json", "[" * 100_000),
    "item 2: nested more than 64 deep": ("p.json", '["a", ' + '{"a":' * 100_000),
    "'context' is nested": ("p.jsonl", f'{{"prompt": "a", "context": {"[" * 99}{"]" * 99}}}'),
    "item 1: not valid JSON .*overflow": ("p.json", f"[{'9' * 5000}]"),
    "null in place of NaN": ("p.json", '[{"prompt": "a", "input": NaN}]'),
    "more than 10,000 columns": ("p.csv", "prompt" + "," * 20_000),
    "repeats or blank": ("p.txt.gz", gzip.compress(b"\n" * 1_000_000)),
    "more than it has bytes": ("p.parquet", parquet(pyarrow.nulls(1_000_000, "string"))),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_doubtful_or_oversized_file_is_refused_in_little_memory(cause, tmp_path):
    path = write(tmp_path, *REFUSED[cause])
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=f"{path.name}.*{cause}"):
            read_examples(path)
        assert tracemalloc.get_traced_memory()[1] < 30_000_000
    finally:
        tracemalloc.stop()
